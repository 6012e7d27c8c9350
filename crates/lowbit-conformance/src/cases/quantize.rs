//! Quantizing and dequantizing.

use super::cast::{boundaries, expect_unbiased};
use crate::Suite;
use crate::check::*;
use crate::random::Random;
use crate::reference::{Blocks, Float};
use crate::views::{View, random_shape};
use lowbit::{
    Block, DType, Device, Global, Overflow, Quantize, Quantized, Scale, ScaleRule, Scheme,
};

pub(crate) const WIDE: [DType; 3] = [DType::F32, DType::BF16, DType::F16];

/// The presets, then each other element, rule and convention at least once.
pub(crate) fn schemes() -> Vec<Scheme> {
    use {DType::*, ScaleRule::*};
    let tile = |rows, cols| Block::Tile { rows, cols };
    let others = [
        (E5M2, Block::Tensor, Scale::F32),
        (E4M3Fnuz, Block::Row, Scale::F32),
        (E5M2Fnuz, Block::Row, Scale::PowerOfTwo(RatioCeil)),
        (E4M3Fnuz, tile(1, 128), Scale::PowerOfTwo(RatioCeil)),
        (E5M2, tile(16, 64), Scale::F32),
        (E2M1, tile(1, 32), Scale::F32),
        (E5M2, tile(1, 32), Scale::E8M0(Ceil)),
        (E4M3Fnuz, tile(1, 32), Scale::E8M0(RatioCeil)),
        (E3M2, tile(1, 32), Scale::E8M0(Even)),
        (E2M1, tile(1, 32), Scale::E8M0(Even)),
        (E2M1, tile(1, 16), Scale::E4M3(Global::Divides)),
        (E2M3, tile(1, 16), Scale::E4M3(Global::Multiplies)),
    ];
    let others = others.into_iter().map(|(element, block, scale)| {
        Scheme::new(element, block, scale).expect("these make sense")
    });
    Scheme::PRESETS.into_iter().map(|(_, scheme)| scheme).chain(others).collect()
}

pub(crate) fn add(suite: &mut Suite) {
    for scheme in schemes() {
        suite.add(format!("quantize/{scheme} across the range of f32"), async move |device| {
            magnitudes(device, scheme).await
        });
    }
    for (name, scheme) in Scheme::PRESETS {
        suite.add(format!("quantize/{name} of ragged bf16"), async move |device| {
            let values = Random::new(1).normals(2 * 131 * 167);
            round_trip(device, &values, &[2, 131, 167], DType::BF16, View::Dense, scheme).await
        });
        suite.add(format!("quantize/{name} of nothing"), async move |device| {
            [&[0, 128][..], &[3, 0], &[0]]
                .iter()
                .try_each(async |shape| {
                    round_trip(device, &[], shape, DType::F32, View::Dense, scheme).await
                })
                .await
        });
    }
    for seed in 0..16 {
        suite.add(format!("quantize/random view {seed}"), async move |device| {
            random_view(device, seed).await
        });
    }
    for dtype in [DType::E4M3, DType::E5M2Fnuz, DType::E2M1] {
        suite
            .add(format!("quantize/near ties of {dtype} over given scales"), async move |device| {
                near_ties(device, dtype).await
            });
        suite.add(
            format!("quantize/every code of {dtype} times hard scales"),
            async move |device| every_product(device, dtype).await,
        );
    }
    for scheme in [Scheme::FP8_TENSOR, Scheme::FP8_BLOCK, Scheme::NVFP4] {
        suite.add(format!("quantize/{scheme} with delayed scaling"), async move |device| {
            delayed(device, scheme).await
        });
    }
    for scheme in [Scheme::FP8_TENSOR, Scheme::NVFP4] {
        suite.add(format!("quantize/{scheme} from a known amax"), async move |device| {
            known_amax(device, scheme).await
        });
    }
    let tall = Scheme::new(DType::E3M2, Block::Tile { rows: 64, cols: 32 }, Scale::F32)
        .expect("this makes sense");
    for scheme in Scheme::PRESETS.map(|(_, scheme)| scheme).into_iter().chain([tall]) {
        suite.add(format!("quantize/{scheme} along both axes"), async move |device| {
            both_ways(device, scheme).await
        });
    }
    for scheme in [Scheme::FP8_ROW, Scheme::MXFP8, Scheme::NVFP4] {
        for element in [DType::E4M3, DType::E5M2] {
            suite.add(
                format!("quantize/{scheme} of {element} to FNUZ and back"),
                async move |device| transcode(device, scheme.with_element(element)?).await,
            );
        }
    }
    for scheme in [Scheme::FP8_ROW, Scheme::MXFP4] {
        suite.add(format!("quantize/{scheme} stochastically"), async move |device| {
            stochastic(device, scheme).await
        });
    }
}

/// Quantizes values that are held as `dtype`, and dequantizes them to it again.
pub(crate) async fn round_trip(
    device: &Device,
    values: &[f32],
    shape: &[usize],
    dtype: DType,
    view: View,
    scheme: Scheme,
) -> Outcome {
    let (tensor, values) = view.upload(device, values, dtype, shape)?;
    let (actual, expected) = (tensor.quantize(scheme)?, Blocks::quantize(&values, shape, scheme));
    let context = format!("{view:?} {shape:?} of {dtype} in {scheme}");
    within(&context, expect_blocks(&actual, &expected).await)?;
    within(
        format!("{context}, dequantized"),
        expect_nearest(&actual.dequantize(dtype)?, &expected.dequantize(), Overflow::Saturate)
            .await,
    )
}

/// Normal values times 2^`power`, with the precision of f32 or of bf16, which has many ties.
fn scaled(random: &mut Random, len: usize, power: i32) -> Vec<f32> {
    let mask = random.pick(&[u32::MAX, 0xFFFF_0000]);
    let value = |value: f32| {
        (f64::from(f32::from_bits(value.to_bits() & mask)) * 2f64.powi(power))
            .clamp(f32::MIN.into(), f32::MAX.into())
    };
    random.normals(len).into_iter().map(|normal| value(normal) as f32).collect()
}

async fn magnitudes(device: &Device, scheme: Scheme) -> Outcome {
    let (mut random, cols) = (Random::new(2), 256);
    let check = async |values: &[f32]| {
        round_trip(device, values, &[values.len() / cols, cols], DType::F32, View::Dense, scheme)
            .await
    };
    // One row for each binade, then rows whose amax is where some rule steps.
    let mut values: Vec<_> =
        (-152..=128).flat_map(|power| scaled(&mut random, cols, power)).collect();
    for step in [1.0f32, 1.5, 1.75, 1.875, 1.9375] {
        for amax in [step.next_down(), step, step.next_up()] {
            values.extend((0..cols).map(|i| amax * [1.0, -0.3, 0.0, -0.0][i % 4]));
        }
    }
    check(&values).await?;
    // Scales that span rows need whole tensors of one magnitude.
    for power in [-149, -135, -124, -115, -10, 0, 100, 127] {
        check(&scaled(&mut random, 3 * cols, power)).await?;
    }
    check(&vec![0.0; 3 * cols]).await?;
    for special in [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        let mut values = random.normals(3 * cols);
        values[random.below(3 * cols)] = special;
        check(&values).await?;
    }
    Ok(())
}

async fn random_view(device: &Device, seed: u64) -> Outcome {
    let mut random = Random::new(100 + seed);
    let (shape, scheme, dtype) =
        (random_shape(&mut random), random.pick(&schemes()), random.pick(&WIDE));
    let power = random.below(30) as i32 - 20;
    let mut values = scaled(&mut random, shape.iter().product(), power);
    for _ in 0..random.below(4) {
        let place = random.below(values.len());
        values[place] = random.pick(&[f32::NAN, f32::INFINITY, -0.0, 1e-41, 60_000.0]);
    }
    round_trip(device, &values, &shape, dtype, View::ALL[seed as usize % 4], scheme).await
}

/// Scales of every magnitude, with both signs, and those that are no divisor.
fn hard_scales(random: &mut Random) -> Vec<f32> {
    let specials =
        [0.0, f32::NAN, f32::INFINITY, 1e-45, f32::MIN_POSITIVE, f32::MAX, 1.0, 2f32.next_down()];
    (0..504u32)
        .map(|i| f32::from_bits((i / 2) << 23 | random.bits() & 0x807F_FFFF))
        .chain(specials)
        .collect()
}

async fn near_ties(device: &Device, dtype: DType) -> Outcome {
    let (scheme, scales) = (Scheme::FP8_ROW.with_element(dtype)?, hard_scales(&mut Random::new(3)));
    let points = boundaries(dtype);
    let values: Vec<_> =
        scales.iter().flat_map(|scale| points.iter().map(move |point| point * scale)).collect();
    let shape = [scales.len(), points.len()];
    let (tensor, given) =
        (device.tensor(&values, shape)?, device.tensor(&scales, [scales.len(), 1])?);
    let actual = Quantize::new(&tensor, scheme).scales(&given, None).run()?;
    expect_blocks(&actual, &Blocks::with_scales(&values, &shape, scheme, scales, None)).await
}

async fn every_product(device: &Device, dtype: DType) -> Outcome {
    let (scheme, scales) = (Scheme::FP8_ROW.with_element(dtype)?, hard_scales(&mut Random::new(4)));
    let shape = [scales.len(), 256];
    let codes: Vec<_> =
        (0..256 * scales.len() as u32).map(|i| i % (1 << Float::of(dtype).bits)).collect();
    let actual = Quantized::from_parts(
        scheme,
        &from_codes(device, &codes, dtype, &shape)?,
        &device.tensor(&scales, [scales.len()])?,
        None,
    )?;
    let expected = Blocks::from_codes(codes, &shape, scheme, scales, None).dequantize();
    WIDE.into_iter()
        .try_each(async |to| {
            expect_nearest(&actual.dequantize(to)?, &expected, Overflow::Saturate).await
        })
        .await
}

/// Takes scales and an amax from one tensor, and quantizes a larger one with those scales.
async fn delayed(device: &Device, scheme: Scheme) -> Outcome {
    let (mut random, shape) = (Random::new(5), [140, 208]);
    let amax_of = |values: &[f32]| [values.iter().fold(0f32, |amax, value| amax.max(value.abs()))];
    let (first, second) = (random.normals(140 * 208), scaled(&mut random, 140 * 208, 1));
    let (earlier, amax) = Quantize::new(&device.tensor(&first, shape)?, scheme).run_with_amax()?;
    let expected = Blocks::quantize(&first, &shape, scheme);
    expect_blocks(&earlier, &expected).await?;
    expect_values(&amax, &amax_of(&first)).await?;

    let tensor = device.tensor(&second, shape)?;
    let (later, amax) = Quantize::new(&tensor, scheme)
        .scales(earlier.scales(), earlier.global_scale())
        .run_with_amax()?;
    expect_blocks(
        &later,
        &Blocks::with_scales(&second, &shape, scheme, expected.scales, expected.global),
    )
    .await?;
    expect_values(&amax, &amax_of(&second)).await
}

/// An amax above the tensor's own, below it, and so far below it that quotients overflow.
async fn known_amax(device: &Device, scheme: Scheme) -> Outcome {
    let (mut random, shape) = (Random::new(16), [40, 208]);
    for (power, known) in [(0, 77.7), (0, 1.3), (100, 1e-20), (0, 0.0)] {
        let values = scaled(&mut random, 40 * 208, power);
        let (tensor, amax) = (device.tensor(&values, shape)?, device.tensor(&[known], [])?);
        let quantize = Quantize::new(&tensor, scheme).amax(&amax);
        let expected = Blocks::with_amax(&values, &shape, scheme, Some(known));
        within(known, expect_blocks(&quantize.clone().run()?, &expected).await)?;
        let turned: Vec<_> =
            indices(&[208, 40], &[1, 208], 0).into_iter().map(|i| values[i]).collect();
        let expected = Blocks::with_amax(&turned, &[208, 40], scheme, Some(known));
        within(known, expect_blocks(&quantize.run_both_ways()?.1, &expected).await)?;
    }
    Ok(())
}

async fn stochastic(device: &Device, scheme: Scheme) -> Outcome {
    for shape in [[100, 192], [100, 150]] {
        let values = Random::new(6).normals(shape[0] * shape[1]);
        let run = |device: &Device| {
            Quantize::new(&device.tensor(&values, shape)?, scheme).stochastic(9).run()
        };
        let (actual, nearest) = (run(device)?, Blocks::quantize(&values, &shape, scheme));
        let rounded = codes(actual.codes()).await?;
        let quotients: Vec<_> =
            values.iter().enumerate().map(|(i, value)| value / nearest.scale_of(i)).collect();
        expect_values(actual.scales(), &nearest.scales).await?;
        expect_unbiased(scheme.element(), &rounded, &quotients)?;
        ensure!(rounded != nearest.codes, "every value went to its nearest code");
        ensure!(
            rounded == codes(run(&Device::host())?.codes()).await?,
            "the host rounds differently"
        );
        let cast = lowbit::Cast::new(&Device::host().tensor(&quotients, shape)?, scheme.element())
            .stochastic(9)
            .run()?;
        ensure!(rounded == codes(&cast).await?, "the random bits do not follow the logical index");
    }
    Ok(())
}

async fn both_ways(device: &Device, scheme: Scheme) -> Outcome {
    let (shape, mut random) = ([2, 150, 528], Random::new(14));
    let mut values = random.normals(2 * 150 * 528);
    values[70_000] = f32::NAN;
    let (tensor, values) = from_values(device, &values, DType::BF16, &shape)?;
    let turned: Vec<_> =
        indices(&[2, 528, 150], &[150 * 528, 1, 528], 0).into_iter().map(|i| values[i]).collect();
    let expected = Blocks::quantize(&turned, &[2, 528, 150], scheme);
    let (rows, columns) = Quantize::new(&tensor, scheme).run_both_ways()?;
    within("along rows", expect_blocks(&rows, &Blocks::quantize(&values, &shape, scheme)).await)?;
    within("down columns", expect_blocks(&columns, &expected).await)?;
    within(
        "down columns alone",
        expect_blocks(&tensor.transpose()?.quantize(scheme)?, &expected).await,
    )
}

async fn transcode(device: &Device, scheme: Scheme) -> Outcome {
    let (ocp, shape) = (scheme.element(), [6, 80]);
    let fnuz = if ocp == DType::E4M3 { DType::E4M3Fnuz } else { DType::E5M2Fnuz };
    let mut random = Random::new(15);
    // Values from the largest code down to zero, and a block that is NaN.
    let mut spread: Vec<_> = (0..6 * 80).map(|i| random.normal() * 0.25f32.powi(i % 20)).collect();
    spread[100] = f32::NAN;
    let tensor = device.tensor(&spread, shape)?;
    let dequantized =
        async |quantized: &Quantized| values(&quantized.dequantize(DType::F32)?).await;
    let close = |a: &[f32], b: &[f32], slack: f32| {
        a.iter().zip(b).all(|(a, b)| (a - b).abs() <= slack || a.is_nan() && b.is_nan())
    };

    let original = tensor.quantize(scheme)?;
    let there = original.transcode_async(fnuz).await?;
    ensure!(there.scheme() == scheme.with_element(fnuz)?, "the scheme became {}", there.scheme());
    ensure!(
        close(&dequantized(&there).await?, &dequantized(&original).await?, 0.0),
        "values changed on the way to FNUZ"
    );
    ensure!(
        close(
            &dequantized(&there.transcode_async(ocp).await?).await?,
            &dequantized(&original).await?,
            0.0
        ),
        "values changed on the way back"
    );

    // These use FNUZ's top codes, which have no twin. Only the last bit of a subnormal may go.
    let full = tensor.quantize(scheme.with_element(fnuz)?)?;
    let expected = Blocks::quantize(&spread, &shape, full.scheme());
    let largest_scale = (0..spread.len()).map(|i| expected.scale_of(i)).fold(0.0, f32::max);
    let slack = 1.001 * largest_scale * Float::of(fnuz).magnitude(1) as f32;
    ensure!(
        close(
            &dequantized(&full.transcode_async(ocp).await?).await?,
            &expected.dequantize(),
            slack
        ),
        "a large value changed on the way to OCP"
    );
    Ok(())
}
