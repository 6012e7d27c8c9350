//! The operands of a product, and the checks of its result.

use crate::check::*;
use crate::random::Random;
use crate::reference::{Blocks, Float, Product, error_bound, may_be_short};
use crate::trace::{self, inexact};
use crate::views::View;
use lowbit::{DType, Device, Matmul, MatmulPath, Operand, Overflow, Quantized, Scheme, Tensor};

/// How one side of a product is held.
#[derive(Clone, Copy)]
pub(crate) enum Held {
    Plain(DType),
    In(Scheme),
}

impl std::fmt::Display for Held {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Plain(dtype) => dtype.fmt(f),
            Self::In(scheme) => scheme.fmt(f),
        }
    }
}

/// An operand on the device, and the values that it stands for.
pub(crate) struct Side {
    plain: Tensor,
    quantized: Option<Quantized>,
    values: Vec<f32>,
}

impl Side {
    /// Uploads `values`. Quantizing is left to the reference, so that only the product is tested.
    pub(crate) fn new(
        device: &Device,
        values: &[f32],
        shape: &[usize],
        held: Held,
        view: View,
    ) -> Outcome<Self> {
        match held {
            Held::Plain(dtype) => view
                .upload(device, values, dtype, shape)
                .map(|(plain, values)| Self { plain, quantized: None, values }),
            Held::In(scheme) => Self::of_blocks(
                device,
                &Blocks::quantize(values, shape, scheme),
                shape,
                scheme,
                view,
            ),
        }
    }

    /// Small integers, with scales that are powers of two. Any product of these is exact.
    pub(crate) fn exact(
        device: &Device,
        random: &mut Random,
        shape: &[usize],
        held: Held,
    ) -> Outcome<Self> {
        let values = random.integers(shape.iter().product(), 3);
        let Held::In(scheme) = held else {
            return Self::new(device, &values, shape, held, View::Dense);
        };
        let code =
            |&value: &f32| Float::of(scheme.element()).nearest(value.into(), Overflow::Saturate);
        let count: usize = scheme.scale_shape(shape).iter().product();
        let scales = (0..count).map(|_| random.pick(&[0.5, 2.0, 4.0])).collect();
        let blocks = Blocks::from_codes(
            values.iter().map(code).collect(),
            shape,
            scheme,
            scales,
            scheme.global().map(|_| 0.25),
        );
        Self::of_blocks(device, &blocks, shape, scheme, View::Dense)
    }

    pub(crate) fn of_blocks(
        device: &Device,
        blocks: &Blocks,
        shape: &[usize],
        scheme: Scheme,
        view: View,
    ) -> Outcome<Self> {
        let element = |&code: &u32| Float::of(scheme.element()).value(code) as f32;
        let elements: Vec<_> = blocks.codes.iter().map(element).collect();
        let (plain, _) = view.upload(device, &elements, scheme.element(), shape)?;
        // A cache that is stored token by token has its scales that way too.
        let view = if view == View::TokenMajor { view } else { View::Dense };
        let (scales, _) =
            view.upload(device, &blocks.scales, scheme.scale_dtype(), &scheme.scale_shape(shape))?;
        let global = blocks.global.map(|global| device.tensor(&[global], [1])).transpose()?;
        let quantized = Some(Quantized::from_parts(scheme, &plain, &scales, global.as_ref())?);
        Ok(Self { plain, quantized, values: blocks.dequantize() })
    }

    /// The plain tensor, or the codes.
    pub(crate) fn tensor(&self) -> &Tensor {
        &self.plain
    }

    pub(crate) fn values(&self) -> &[f32] {
        &self.values
    }

    pub(crate) fn operand(&self) -> Operand<'_> {
        self.quantized.as_ref().map_or((&self.plain).into(), Into::into)
    }

    /// Row `row` of the matrix that a batch's place, in a result of leading shape `batch`, selects.
    pub(crate) fn row(&self, batch: &[usize], place: usize, row: usize) -> &[f32] {
        let shape = self.plain.shape();
        let (height, k) = (self.plain.layout().height(), self.plain.layout().cols());
        let (mut matrix, mut stride, mut rest) = (0, 1, place);
        for (&own, &size) in shape.iter().rev().skip(2).zip(batch.iter().rev()) {
            matrix += rest % size % own * stride;
            (stride, rest) = (stride * own, rest / size);
        }
        &self.values[(matrix * height + row) * k..][..k]
    }
}

/// The reference's sums for a result of this shape.
pub(crate) fn products(x: &Side, w: &Side, shape: &[usize]) -> Vec<Product> {
    let (m, n) = (x.plain.layout().height(), w.plain.layout().height());
    let batch = &shape[..shape.len() - x.plain.shape().len().min(2)];
    let output =
        |i: usize| Product::of(x.row(batch, i / n / m, i / n % m), w.row(batch, i / n / m, i % n));
    (0..shape.iter().product()).map(output).collect()
}

fn path_of(matmul: &Matmul) -> Outcome<MatmulPath> {
    Ok(matmul.path().inspect(trace::path)?)
}

/// Downloads sums that are exact but for the sign of zero, and for which value is not finite.
pub(crate) async fn exact_sums(result: &Tensor) -> Outcome<Vec<f32>> {
    let sums = inexact(values(result)).await?;
    let class = |sum: &f32| if sum.is_finite() { (sum + 0.0).to_bits() } else { u32::MAX };
    trace::exact_words(sums.iter().map(class));
    Ok(sums)
}

/// Checks that a product is exact.
pub(crate) async fn expect_exact(x: &Side, w: &Side) -> Outcome {
    let matmul = Matmul::new(x.operand(), w.operand());
    let result = matmul.run()?;
    let (actual, path) = (exact_sums(&result).await?, path_of(&matmul)?);
    for (i, (actual, expected)) in actual.iter().zip(products(x, w, result.shape())).enumerate() {
        let same =
            f64::from(*actual) == expected.sum || !actual.is_finite() && !expected.sum.is_finite();
        ensure!(
            same,
            "output {i} of {:?} is {actual}, not {} ({path})",
            result.shape(),
            expected.sum
        );
    }
    Ok(())
}

/// Checks that a product of `x` and `w` is within the documented bound, and the same when run again.
pub(crate) async fn expect_close(
    matmul: &Matmul<'_>,
    [x, w]: [&Side; 2],
    expected: impl FnOnce(&[usize]) -> Vec<Product>,
) -> Outcome {
    let types =
        [x, w].map(|side| (side.plain.dtype(), side.quantized.as_ref().map(Quantized::scheme)));
    let layout = x.plain.layout();
    let bound = error_bound(layout.cols(), may_be_short(x.plain.device(), layout.rows(), types));
    let (result, path) = (matmul.run()?, path_of(matmul)?);
    let (actual, output) = (inexact(values(&result)).await?, Float::of(result.dtype()));
    for (i, (&actual, expected)) in actual.iter().zip(expected(result.shape())).enumerate() {
        let slack = bound * expected.magnitude;
        let (low, high) = (output.round(expected.sum - slack), output.round(expected.sum + slack));
        ensure!(
            (low..=high).contains(&f64::from(actual)),
            "output {i} of {:?} is {actual}, not {} ({path})",
            result.shape(),
            expected.sum
        );
    }
    let again = matmul.run()?;
    ensure!(
        inexact(codes(&result)).await? == inexact(codes(&again)).await?,
        "a second run differs ({path})"
    );
    Ok(())
}
