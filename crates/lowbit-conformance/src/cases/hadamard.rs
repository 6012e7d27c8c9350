//! The Hadamard rotation, alone and fused with quantizing. Each size compiles a kernel, so each case
//! takes one, and between them the cases pair runs in every way that a kernel does.

use crate::Suite;
use crate::check::*;
use crate::random::Random;
use crate::reference::{Blocks, rotate, rotate_exactly};
use crate::views::View;
use lowbit::{Cast, DType, Device, Hadamard, Quantize, Scheme};

#[derive(Clone, Copy, PartialEq)]
enum Signs {
    None,
    Forward,
    Inverse,
}

#[derive(Clone, Copy)]
struct Rotation {
    size: usize,
    signs: Signs,
}

impl Rotation {
    fn option(self) -> Hadamard {
        match self.signs {
            Signs::None => Hadamard::new(self.size),
            Signs::Forward => Hadamard::new(self.size).signs(5),
            Signs::Inverse => Hadamard::new(self.size).signs(5).inverse(),
        }
    }

    fn negated(self, block: &[f32], when: Signs) -> Vec<f32> {
        let negates = |col| self.signs == when && self.option().negates(col);
        let signed = |(col, &x): (usize, &f32)| if negates(col) && x != 0.0 { -x } else { x };
        block.iter().enumerate().map(signed).collect()
    }

    /// The contract's results, which are first held to its error bound against the definition.
    fn of(self, values: &[f32]) -> Outcome<Vec<f32>> {
        let (mut results, root) = (Vec::new(), (self.size as f64).sqrt());
        for block in values.chunks(self.size).map(|block| self.negated(block, Signs::Forward)) {
            let rotated: Vec<_> = rotate(&block).into_iter().map(|y| y + 0.0).collect();
            let magnitude = block.iter().map(|&x| f64::from(x).abs()).sum::<f64>() / root;
            let steps = f64::from(self.size.ilog2() + 3);
            let bound = steps * 2f64.powi(-24) * magnitude + root * 2f64.powi(-99);
            for (&y, exact) in rotated.iter().zip(rotate_exactly(&block)) {
                let close = (f64::from(y) - exact).abs() <= bound;
                ensure!(close || !y.is_finite(), "the reference gives {y} for {exact}");
            }
            results.extend(self.negated(&rotated, Signs::Inverse));
        }
        Ok(results)
    }
}

pub(crate) fn add(suite: &mut Suite) {
    use {DType::*, Signs::*};
    for (size, signs, from, view, to) in [
        (16, None, F16, View::Transposed, F16),
        (32, Forward, F32, View::Dense, F32),
        (64, Inverse, BF16, View::Pitched, BF16),
        (128, Forward, F32, View::Dense, F32),
    ] {
        suite.add(format!("hadamard/blocks of {size} alone"), async move |device| {
            let (rotation, shape) = (Rotation { size, signs }, [3, 15, 384]);
            let (x, held) = view.upload(device, &awkward(45 * 384), from, &shape)?;
            expect_values(&x.hadamard(rotation.option(), to)?, &rotation.of(&held)?).await
        });
    }
    for (scheme, size, signs, view, shape) in [
        (Scheme::MXFP4, 32, Forward, View::Dense, [37, 96]),
        (Scheme::MXFP8, 128, Inverse, View::Pitched, [37, 384]),
        (Scheme::NVFP4, 16, Forward, View::Transposed, [37, 144]),
        (Scheme::FP8_BLOCK, 32, None, View::Dense, [130, 160]),
        (Scheme::FP8_TENSOR, 32, None, View::Dense, [37, 96]),
        (Scheme::FP8_ROW, 32, Forward, View::Dense, [3, 33_024]),
    ] {
        suite.add(format!("hadamard/fused with {scheme}"), async move |device| {
            let (rotation, len) = (Rotation { size, signs }, shape[0] * shape[1]);
            // One huge value would hide all the others that share its scale.
            let plain = scheme.shares_scales_between_rows() || scheme == Scheme::FP8_ROW;
            let values = if plain { Random::new(3).normals(len) } else { awkward(len) };
            let (x, held) = view.upload(device, &values, BF16, &shape)?;
            let actual = Quantize::new(&x, scheme).hadamard(rotation.option()).run()?;
            expect_blocks(&actual, &Blocks::quantize(&rotation.of(&held)?, &shape, scheme)).await
        });
    }
    suite.add("hadamard/fused with stochastic fp8-group", stochastic);
}

/// Stretches of 128 values around the limit under which inputs count as zero, and of subnormals, of
/// cancelling values, of -0, of values whose sums overflow, and with infinity and NaN.
fn awkward(len: usize) -> Vec<f32> {
    let mut values = Random::new(2).normals(len);
    for (number, stretch) in values.chunks_mut(128).enumerate() {
        match number {
            1 => stretch.iter_mut().for_each(|x| *x *= 2f32.powi(-99)),
            2 => stretch.iter_mut().for_each(|x| *x *= f32::MIN_POSITIVE),
            3 => stretch
                .iter_mut()
                .for_each(|x| *x = 2f32.powi(-99) * (1.0 + x.abs() * 2f32.powi(-22))),
            4 => stretch.fill(-1.5),
            5 => stretch.fill(-0.0),
            6 => stretch.iter_mut().for_each(|x| *x *= 2f32.powi(125)),
            7 => stretch[9] = f32::INFINITY,
            8 => stretch[70] = f32::NAN,
            _ => {}
        }
    }
    values
}

/// The codes are those of a stochastic cast of the rotated values' quotients, which `cast/` judges.
async fn stochastic(device: &Device) -> Outcome {
    let (rotation, scheme, shape) =
        (Rotation { size: 64, signs: Signs::None }, Scheme::FP8_GROUP, [9, 192]);
    let values = Random::new(4).normals(9 * 192);
    let (x, rotated) = (device.tensor(&values, shape)?, rotation.of(&values)?);
    let (actual, amax) = Quantize::new(&x, scheme).hadamard(64).stochastic(9).run_with_amax()?;
    let nearest = Blocks::quantize(&rotated, &shape, scheme);
    expect_values(actual.scales(), &nearest.scales).await?;
    expect_values(&amax, &[rotated.iter().fold(0.0, |amax, y| y.abs().max(amax))]).await?;
    let quotients: Vec<_> =
        rotated.iter().enumerate().map(|(i, y)| y / nearest.scale_of(i)).collect();
    let cast = Cast::new(&Device::host().tensor(&quotients, shape)?, scheme.element())
        .stochastic(9)
        .run()?;
    expect_codes(actual.codes(), &codes(&cast).await?, |i| format!("value {i}")).await
}
