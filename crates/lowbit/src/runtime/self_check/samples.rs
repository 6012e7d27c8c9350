//! Known inputs, made on the host.

use crate::backend::Device;
use crate::error::Result;
use crate::tensor::{Layout, Scaling, Tensor};
use lowbit_formats::random::random_bits;
use lowbit_formats::{Block, DType, Global, Scale, Scheme};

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
    flat.output()?.writer()?.values(0, 0, &values)?;
    flat.with_layout(Layout::dense(shape)?)
}

/// All that a kernel is compiled to know of some scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ScaleType {
    dtype: DType,
    block: Block,
    global: Option<(DType, Global)>,
    inverted: bool,
}

impl ScaleType {
    pub(crate) fn of(scaling: &Scaling) -> Self {
        let Scaling { ref scales, block, ref global, inverted } = *scaling;
        let global = global.as_ref().map(|(global, convention)| (global.dtype(), *convention));
        Self { dtype: scales.dtype(), block, global, inverted }
    }

    /// Such scales for codes of this shape, picked from `choices`. What divides is the first choice.
    pub(crate) fn sample(self, shape: &[usize], choices: &[f32]) -> Result<Scaling> {
        let choices = if self.inverted { &choices[..1] } else { choices };
        let pick = |place| choices[random(9, place) as usize % choices.len()];
        let shape = Scheme::new(DType::E4M3, self.block, Scale::F32)?.scale_shape(shape);
        let global =
            |(dtype, convention)| tensor(dtype, &[], |_| choices[0]).map(|it| (it, convention));
        Ok(Scaling {
            scales: tensor(self.dtype, &shape, pick)?,
            block: self.block,
            global: self.global.map(global).transpose()?,
            inverted: self.inverted,
        })
    }
}
