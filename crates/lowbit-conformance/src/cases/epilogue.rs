//! Products with an activation, or with a quantized result.

use crate::Suite;
use crate::check::*;
use crate::products::{Held, Side, products};
use crate::random::Random;
use crate::reference::{Blocks, activated};
use crate::trace::inexact;
use lowbit::{Activation, DType, Device, Matmul, Quantized, Scheme};

pub(crate) fn add(suite: &mut Suite) {
    use Held::*;
    suite.add("matmul/epilogue: activations keep to their bound", activations);
    let fp8 = Plain(DType::E4M3);
    // The first two fill large tiles, the third has slices of K, and the last has long blocks.
    for (x, w, shape, scheme) in [
        (fp8, In(Scheme::FP8_ROW), [150, 200, 96], Scheme::MXFP8),
        (Plain(DType::BF16), In(Scheme::MXFP4), [150, 200, 96], Scheme::NVFP4),
        (fp8, fp8, [5, 71, 1040], Scheme::MXFP6),
        (fp8, fp8, [5, 300, 32], Scheme::FP8_ROW),
    ] {
        suite.add(format!("matmul/epilogue: {x} by {w} into {scheme}"), async move |device| {
            quantized(device, [x, w], shape, scheme).await
        });
    }
    suite.add("matmul/epilogue: a smooth activation is quantized as its f32 is", smooth);
    suite
        .add("matmul/epilogue: existing rows keep their scale and their neighbours", existing_rows);
}

/// The product is zero, so that C alone is the function's argument.
async fn activations(device: &Device) -> Outcome {
    let mut arguments: Vec<_> = (0..1024).map(|i| (i as f32 - 512.3) / 50.0).collect();
    let special =
        [f32::NAN, -f32::NAN, 0.0, 1e-20, 30.0, 86.0, 90.0, 1e20, f32::MAX, f32::INFINITY];
    let both_signs = special.iter().flat_map(|&value| [value, -value]);
    arguments.iter_mut().zip(both_signs).for_each(|(argument, value)| *argument = value);
    let (x, w) = (device.zeros(DType::F32, [1, 16])?, device.zeros(DType::F32, [1024, 16])?);
    let c = device.tensor(&arguments, [1, 1024])?;
    for activation in [Activation::Relu, Activation::Gelu, Activation::GeluTanh, Activation::Silu] {
        let result = Matmul::new(&x, &w).plus(1.0, &c).activation(activation).run()?;
        let bound = if activation == Activation::Relu { 0.0 } else { 2f64.powi(-19) };
        for (&x, actual) in arguments.iter().zip(inexact(values(&result)).await?) {
            let (x, actual) = (f64::from(x), f64::from(actual));
            let expected = activated(x, activation);
            let near = x.is_finite() && (actual - expected).abs() <= bound * x.abs();
            ensure!(
                near || actual == expected || actual.is_nan() && x.is_nan(),
                "{activation:?} of {x} is {actual}, not {expected}"
            );
        }
    }
    Ok(())
}

/// The f32 results are exact, so the reference knows every bit.
async fn quantized(
    device: &Device,
    [x, w]: [Held; 2],
    [m, n, k]: [usize; 3],
    scheme: Scheme,
) -> Outcome {
    let mut random = Random::new(21);
    let x = Side::exact(device, &mut random, &[m, k], x)?;
    let w = Side::exact(device, &mut random, &[n, k], w)?;
    let (bias, added) = from_values(device, &random.integers(n, 9), DType::F32, &[n])?;
    let sums = products(&x, &w, &[m, n]);
    let result =
        |i: usize| activated(sums[i].sum + f64::from(added[i % n]), Activation::Relu) as f32;
    let expected: Vec<_> = (0..m * n).map(result).collect();

    let product = Matmul::new(x.operand(), w.operand()).bias(&bias).activation(Activation::Relu);
    let amax = scheme.global().map(|_| expected.iter().copied().fold(0.0, f32::max));
    let actual = amax.into_iter().fold(product.quantize(scheme), |it, amax| it.amax(amax)).run()?;
    expect_blocks(&actual, &Blocks::with_amax(&expected, &[m, n], scheme, amax)).await
}

async fn smooth(device: &Device) -> Outcome {
    let (mut random, held) = (Random::new(22), Held::Plain(DType::E4M3));
    let x = Side::exact(device, &mut random, &[20, 32], held)?;
    let w = Side::exact(device, &mut random, &[150, 32], held)?;
    let product = Matmul::new(x.operand(), w.operand()).alpha(0.1).activation(Activation::Gelu);
    let plain = inexact(values(&product.run()?)).await?;
    let (scheme, shape) = (Scheme::FP8_GROUP, [20, 150]);
    let actual = product.quantize(scheme).run()?;
    inexact(expect_blocks(&actual, &Blocks::quantize(&plain, &shape, scheme))).await
}

/// A batch of two products goes into the middle rows of two matrices, under a scale that is too small.
async fn existing_rows(device: &Device) -> Outcome {
    let (mut random, held, [m, n]) = (Random::new(23), Held::Plain(DType::E4M3), [70, 40]);
    let x = Side::exact(device, &mut random, &[2, m, 32], held)?;
    let w = Side::exact(device, &mut random, &[2, n, 32], held)?;
    // A half keeps the results off zero, whose sign a sum does not fix.
    let bias = device.tensor(&vec![0.5f32; n], [n])?;
    let (scheme, shape, amax) = (Scheme::FP8_TENSOR, [2, m + 3, n], 28.0);
    let mut results = vec![0.0; shape.iter().product()];
    for (i, product) in products(&x, &w, &[2, m, n]).iter().enumerate() {
        results[i + (i / (m * n) * 3 + 1) * n] = product.sum as f32 + 0.5;
    }
    let saturated = Blocks::with_amax(&results, &shape, scheme, Some(amax));
    let mut marked = saturated.clone();
    // The scale is 1/16, and E4M3 rounds everything up to 464 to 448.
    let beyond = results.iter().map(|result| result.abs() * 16.0 > 464.0);
    marked
        .codes
        .iter_mut()
        .zip(beyond)
        .filter(|(_, beyond)| *beyond)
        .for_each(|(code, _)| *code = 0x7F);
    ensure!(marked.codes != saturated.codes, "no result is out of reach");

    let product = Matmul::new(x.operand(), w.operand()).bias(&bias).quantize(scheme);
    let mut rows = Quantized::zeros_with_amax(device, scheme, shape, amax)?;
    product.run_into(rows.rows_mut(1..1 + m)?)?;
    within("marked", expect_blocks(&rows, &marked).await)?;
    product.saturate().run_into(rows.rows_mut(1..1 + m)?)?;
    within("saturated", expect_blocks(&rows, &saturated).await)
}
