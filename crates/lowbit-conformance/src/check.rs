//! Moving data to and from a device, and saying how it differs from what was expected.

use crate::reference::{Blocks, Float};
use crate::trace;
use lowbit::cubecl::future::block_on;
use lowbit::{DType, Device, Overflow, Quantized, Tensor};
use std::fmt;

/// Why a case failed.
#[derive(Clone, Debug)]
pub struct Failure(pub String);

/// The result of a case.
pub type Outcome<T = ()> = Result<T, Failure>;

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Failure {}

impl<E: Into<lowbit::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(error.into().to_string())
    }
}

/// Fails with a formatted message unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        match $condition {
            true => {}
            false => return Err($crate::Failure(format!($($message)*))),
        }
    };
}

pub(crate) use ensure;

/// `try_for_each`, for a check that waits.
pub(crate) trait TryEach: Iterator + Sized {
    async fn try_each(self, mut check: impl AsyncFnMut(Self::Item) -> Outcome) -> Outcome {
        for item in self {
            check(item).await?;
        }
        Ok(())
    }
}

impl<I: Iterator> TryEach for I {}

/// Says where a failure happened.
pub(crate) fn within<T>(context: impl fmt::Display, outcome: Outcome<T>) -> Outcome<T> {
    outcome.map_err(|failure| Failure(format!("{context}: {failure}")))
}

/// Uploads codes.
pub(crate) fn from_codes(
    device: &Device,
    codes: &[u32],
    dtype: DType,
    shape: &[usize],
) -> Outcome<Tensor> {
    Ok(device.tensor_from_bytes(&Float::of(dtype).pack(codes), dtype, shape)?)
}

/// Uploads values as `dtype`, and gives the values that it really holds.
pub(crate) fn from_values(
    device: &Device,
    values: &[f32],
    dtype: DType,
    shape: &[usize],
) -> Outcome<(Tensor, Vec<f32>)> {
    if dtype == DType::F32 {
        return Ok((device.tensor(values, shape)?, values.to_vec()));
    }
    let float = Float::of(dtype);
    let codes: Vec<_> =
        values.iter().map(|&value| float.nearest(value.into(), Overflow::NonFinite)).collect();
    Ok((
        from_codes(device, &codes, dtype, shape)?,
        codes.iter().map(|&code| float.value(code) as f32).collect(),
    ))
}

/// Downloads codes. Strides are followed here, so that reading runs no kernel of its own.
pub(crate) async fn codes(tensor: &Tensor) -> Outcome<Vec<u32>> {
    let (layout, float) = (tensor.layout(), Float::of(tensor.dtype()));
    let size = (layout.end() * float.bits as usize).div_ceil(8);
    let bytes = tensor.device().backend().read_async(tensor.buffer(), size).await?;
    let (all, places) = (
        float.unpack(&bytes, layout.end()),
        indices(layout.shape(), layout.strides(), layout.offset()),
    );
    let codes: Vec<_> = places.into_iter().map(|index| all[index]).collect();
    let by_class =
        |&code: &u32| if float.bits > 8 && float.value(code).is_nan() { u32::MAX } else { code };
    trace::exact_words(codes.iter().map(by_class));
    Ok(codes)
}

/// Downloads packed bytes. NaN must have one code in them, or be absent.
pub(crate) async fn packed(tensor: &Tensor) -> Outcome<Vec<u8>> {
    Ok(tensor.to_bytes_async().await.inspect(|bytes| trace::exact(bytes))?)
}

/// The place of each value of a view, in row-major order.
pub(crate) fn indices(shape: &[usize], strides: &[usize], offset: usize) -> Vec<usize> {
    shape.iter().zip(strides).fold(vec![offset], |starts, (&size, &stride)| {
        starts.iter().flat_map(|start| (0..size).map(move |i| start + i * stride)).collect()
    })
}

/// Downloads values.
pub(crate) async fn values(tensor: &Tensor) -> Outcome<Vec<f32>> {
    let float = Float::of(tensor.dtype());
    Ok(codes(tensor).await?.into_iter().map(|code| float.value(code) as f32).collect())
}

/// Checks a tensor's codes. NaN is compared by class in the wide types, and by code in the rest.
pub(crate) async fn expect_codes(
    tensor: &Tensor,
    expected: &[u32],
    describe: impl Fn(usize) -> String,
) -> Outcome {
    let (actual, float) = (codes(tensor).await?, Float::of(tensor.dtype()));
    ensure!(
        actual.len() == expected.len(),
        "{} values in place of {}",
        actual.len(),
        expected.len()
    );
    let same = |a: u32, b: u32| {
        a == b || float.bits > 8 && float.value(a).is_nan() && float.value(b).is_nan()
    };
    let mut wrong = (0..actual.len()).filter(|&i| !same(actual[i], expected[i]));
    match wrong.next() {
        None => Ok(()),
        Some(i) => Err(Failure(format!(
            "{} gave {} {:#x} in place of {:#x} ({} of {} differ)",
            describe(i),
            tensor.dtype(),
            actual[i],
            expected[i],
            1 + wrong.count(),
            actual.len(),
        ))),
    }
}

/// Checks that a tensor holds the nearest codes to `expected`.
pub(crate) async fn expect_nearest(
    tensor: &Tensor,
    expected: &[f32],
    overflow: Overflow,
) -> Outcome {
    let float = Float::of(tensor.dtype());
    let code = |&value: &f32| match tensor.dtype() {
        DType::F32 if value.is_finite() => value.to_bits(),
        _ => float.nearest(value.into(), overflow),
    };
    let codes: Vec<_> = expected.iter().map(code).collect();
    expect_codes(tensor, &codes, |i| {
        format!("value {i}, {:e} (bits {:#010x}),", expected[i], expected[i].to_bits())
    })
    .await
}

/// Checks that a tensor holds exactly these values.
pub(crate) async fn expect_values(tensor: &Tensor, expected: &[f32]) -> Outcome {
    expect_nearest(tensor, expected, Overflow::NonFinite).await
}

async fn global_scale(tensor: &Quantized) -> Outcome<Option<f32>> {
    let Some(global) = tensor.global_scale() else { return Ok(None) };
    Ok(Some(values(global).await?[0]))
}

/// Checks the codes and scales of a quantized tensor.
pub(crate) async fn expect_blocks(actual: &Quantized, expected: &Blocks) -> Outcome {
    let global = global_scale(actual).await?;
    ensure!(global == expected.global, "the global scale is {global:?}, not {:?}", expected.global);
    within("scales", expect_values(actual.scales(), &expected.scales).await)?;
    expect_codes(actual.codes(), &expected.codes, |i| {
        format!("value {i}, over scale {:e},", expected.scale_of(i))
    })
    .await
}

/// Checks a quantized tensor against the reference's quantization of `values`, in row-major order.
/// This is how a kernel that fuses quantization with other work is conformed.
pub fn expect_quantized(actual: &Quantized, values: &[f32]) -> Outcome {
    block_on(expect_blocks(actual, &Blocks::quantize(values, actual.shape(), actual.scheme())))
}

/// [`expect_quantized`], for a kernel whose own arithmetic may be off by a relative `tolerance`, as
/// `exp` and sums are. Each scale and code must be one that some values that close would give.
pub fn expect_quantized_near(actual: &Quantized, values: &[f32], tolerance: f32) -> Outcome {
    let (shape, scheme) = (actual.shape(), actual.scheme());
    let (scales, codes) =
        (block_on(self::values(actual.scales()))?, block_on(self::values(actual.codes()))?);
    ensure!(codes.len() == values.len(), "{} values in place of {}", codes.len(), values.len());
    let ends = [1.0 - tolerance, 1.0 + tolerance]
        .map(|factor| values.iter().map(|value| value * factor).collect::<Vec<_>>());
    let between = |what: &str, actual: &[f32], [a, b]: [Vec<f32>; 2]| {
        let fits = |i: usize| {
            (a[i].min(b[i])..=a[i].max(b[i])).contains(&actual[i])
                || actual[i].is_nan() && a[i].is_nan()
        };
        match (0..actual.len()).find(|&i| !fits(i)) {
            Some(i) => {
                Err(Failure(format!("{what} {i} is {}, not from {} to {}", actual[i], a[i], b[i])))
            }
            None => Ok(()),
        }
    };
    between(
        "scale",
        &scales,
        ends.each_ref().map(|values| Blocks::quantize(values, shape, scheme).scales),
    )?;
    let global = block_on(global_scale(actual))?;
    let elements = |values: &Vec<f32>| {
        let codes = Blocks::with_scales(values, shape, scheme, scales.clone(), global).codes;
        codes.into_iter().map(|code| Float::of(scheme.element()).value(code) as f32).collect()
    };
    between("code", &codes, ends.each_ref().map(elements))
}
