//! Known inputs, made on the host.

use crate::backend::Device;
use crate::error::Result;
use crate::tensor::{Layout, Quantized, Spec, Tensor, Types, Value};
use lowbit_formats::random::random_bits;
use lowbit_formats::{DType, Overflow, Scheme};

/// Scales whose products and quotients have to be rounded, and some that leave f32's normal range.
pub(crate) const AWKWARD_SCALES: &[f32] = &[0.375, 1.0, 13.0, 0.007, 3e-39, 2e36];
/// Sizes, strides and offsets that differ by a multiple of this are aligned alike.
pub(crate) const PERIOD: usize = 128;

/// `size`, or if that is over `limit`, a size near the limit that is just as ragged.
pub(crate) fn shortened(size: usize, limit: usize) -> usize {
    if size > limit { limit + size % PERIOD } else { size }
}

/// A view of so many rows and columns, which is aligned, strided or transposed as `like` is. It has
/// no more than two axes, and no more than `like`.
pub(crate) fn view_like(like: &Layout, rows: usize, cols: usize) -> Result<Layout> {
    let row_stride = like.row_axes().first().map_or(like.cols(), |&(_, stride)| stride);
    let strides = match like.col_stride() {
        1 => [cols + row_stride.wrapping_sub(cols) % PERIOD, 1],
        _ if like.is_transposed() => [1, rows],
        _ => [2 * cols, 2],
    };
    let absent = 2usize.saturating_sub(like.shape().len());
    Layout::strided(&[rows, cols][absent..], &strides[absent..], like.offset() % PERIOD)
}

/// Fixed random bits, for a place in one of several streams.
pub(crate) fn random(stream: u32, place: usize) -> u32 {
    random_bits(place as u32, stream, 0)
}

/// A tensor whose value at each row-major place is `value` of it, rounded to `dtype`.
pub(crate) fn tensor(
    dtype: DType,
    shape: &[usize],
    value: impl Fn(usize) -> f32,
) -> Result<Tensor> {
    let values: Vec<_> = (0..shape.iter().product()).map(value).collect();
    let mut flat = Device::host().zeros(dtype, [values.len()])?;
    flat.output()?.writer()?.overflow(Overflow::NonFinite).values(0, 0, &values)?;
    flat.with_layout(Layout::dense(shape)?)
}

/// Scales of a type for codes of this shape, picked from `choices`.
pub(crate) fn scales(
    dtype: DType,
    scheme: Scheme,
    shape: &[usize],
    choices: &[f32],
) -> Result<Tensor> {
    let pick = |place| choices[random(9, place) as usize % choices.len()];
    tensor(dtype, &scheme.scale_shape(shape), pick)
}

/// `codes`, with any scales that `types` has. A whole-tensor scale may divide, so it is the first choice.
pub(crate) fn scaled(codes: Tensor, types: Types, choices: &[f32]) -> Result<Value> {
    let Some((scheme, dtype)) = types.scheme.zip(types.scales) else { return Ok(codes.into()) };
    let scales = scales(dtype, scheme, codes.shape(), choices)?;
    let global = types.global.map(|dtype| tensor(dtype, &[], |_| choices[0])).transpose()?;
    Ok(Quantized::assemble(scheme, codes, scales, global).into())
}

/// New memory for a kernel to write, with rows `pitch` apart. If `placed`, a row comes before them.
pub(crate) fn output(
    device: &Device,
    dtype: DType,
    [rows, cols]: [usize; 2],
    pitch: usize,
    placed: bool,
) -> Result<Tensor> {
    let first = usize::from(placed);
    let layout = Layout::pitched([first + rows, cols], pitch)?;
    device.uncleared(&Spec::with_layout(dtype, layout))?.slice(0, first..first + rows)
}

/// Views that are dense, transposed, misaligned, one row and one axis.
#[cfg(test)]
pub(crate) fn views(device: &Device) -> Result<Vec<Tensor>> {
    let mut views = Vec::new();
    for (dtype, shape) in [
        (DType::F32, [3000, 4096]),
        (DType::BF16, [20, 70_001]),
        (DType::E2M3, [5, 48]),
        (DType::E4M3, [1, 3]),
    ] {
        let dense = device.zeros(dtype, shape)?;
        views.extend([dense.transpose()?, dense.slice(1, 1..shape[1])?, dense.slice(0, 0..1)?]);
        views.extend([dense.flattened_if(true)?.into_owned(), dense]);
    }
    Ok(views)
}
