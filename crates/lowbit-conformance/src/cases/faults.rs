//! Kinds of fault that libraries in this field have shipped, each as a small input with its answer
//! written out. These do not go through the reference.

use crate::Suite;
use crate::check::*;
use crate::trace::inexact;
use crate::views::View;
use lowbit::DType::{self, *};
use lowbit::{Block, Cast, Device, Global, Quantize, Quantized, Scale, ScaleRule, Scheme};

async fn decodes(device: &Device, dtype: DType, codes: &[u32], values: &[f32]) -> Outcome {
    expect_values(&from_codes(device, codes, dtype, &[codes.len()])?.cast(F32)?, values).await
}

async fn encodes(device: &Device, value: f32, dtype: DType, code: u32) -> Outcome {
    expect_codes(&device.tensor(&[value], [1])?.cast(dtype)?, &[code], |_| format!("{value:e}"))
        .await
}

async fn holds(tensor: &lowbit::Tensor, codes: &[u32]) -> Outcome {
    expect_codes(tensor, codes, |i| format!("place {i}")).await
}

fn quantize(device: &Device, values: &[f32], scheme: Scheme) -> Outcome<Quantized> {
    Ok(device.tensor(values, [1, values.len()])?.quantize(scheme)?)
}

pub(crate) fn add(suite: &mut Suite) {
    add_casts(suite);
    add_scales(suite);
    suite.add("fault/ragged blocks", ragged_blocks);
    suite.add("fault/strided views", strided_views);
    suite.add("fault/short accumulator", async |device| {
        let row = |rest: f32| [vec![128.0], vec![rest; 4095]].concat();

        let (x, _) = from_values(device, &row(0.5).repeat(4), E4M3, &[4, 4096])?;
        let (w, _) = from_values(device, &row(1.0), E4M3, &[1, 4096])?;
        let sums = inexact(values(&x.matmul(&w)?)).await?;
        ensure!(sums.iter().all(|sum| (sum - 18431.5).abs() <= 64.0), "the sums are {sums:?}");
        Ok(())
    });
    suite.add("fault/stochastic bias", async |device| {
        for (value, dtype, low) in [(1.125 * 2f32.powi(-14), E5M2, 0x04), (1.9375, E4M3, 0x3F)] {
            let rounded = codes(
                &Cast::new(&device.tensor(&[value; 10_000], [10_000])?, dtype)
                    .stochastic(1)
                    .run()?,
            )
            .await?;
            let count = |code| rounded.iter().filter(|&&rounded| rounded == code).count();
            let (down, up) = (count(low), count(low + 1));
            ensure!(
                down + up == 10_000 && down.abs_diff(up) < 400,
                "{value:e} went down {down} times and up {up}"
            );
        }
        Ok(())
    });
}

fn add_casts(suite: &mut Suite) {
    suite.add("fault/FNUZ read as OCP", async |device| {
        decodes(device, E4M3Fnuz, &[0x40, 0x7F], &[1.0, 240.0]).await?;
        decodes(device, E4M3, &[0x40, 0x7F], &[2.0, f32::NAN]).await
    });
    suite.add("fault/FNUZ NaN lost", async |device| {
        [E4M3Fnuz, E5M2Fnuz]
            .into_iter()
            .try_each(async |dtype| decodes(device, dtype, &[0x80], &[f32::NAN]).await)
            .await
    });
    suite.add("fault/negative underflow", async |device| {
        [(E4M3Fnuz, 0), (E5M2Fnuz, 0), (E4M3, 0x80), (E5M2, 0x80)]
            .into_iter()
            .try_each(async |(dtype, code)| encodes(device, -1e-7, dtype, code).await)
            .await
    });
    suite.add("fault/wrong limits", async |device| {
        let limits = [
            (E4M3, 0x7E, 448.0),
            (E5M2, 0x7B, 57344.0),
            (E4M3Fnuz, 0x7F, 240.0),
            (E5M2Fnuz, 0x7F, 57344.0),
            (E2M3, 0x1F, 7.5),
            (E3M2, 0x1F, 28.0),
            (E2M1, 0x7, 6.0),
        ];
        limits
            .into_iter()
            .try_each(async |(dtype, code, max)| {
                encodes(device, f32::MAX, dtype, code)
                    .await
                    .and(decodes(device, dtype, &[code], &[max]).await)
            })
            .await
    });
    suite.add("fault/specials decoded as normals", async |device| {
        decodes(device, E4M3, &[0x00, 0x01, 0x7F], &[0.0, 2f32.powi(-9), f32::NAN]).await
    });
    suite.add("fault/double rounding", async |device| {
        encodes(device, f32::from_bits(0x3F88_0001), E4M3, 0x39).await?;
        encodes(device, lowbit::formats::narrow_to_odd(1.0625 + 2f64.powi(-40)), E4M3, 0x39).await
    });
    suite.add("fault/overflow", async |device| encodes(device, 500.0, E4M3, 0x7E).await);
    suite.add("fault/oversized shift", async |device| {
        [E4M3, E5M2, E2M1]
            .into_iter()
            .try_each(async |dtype| encodes(device, 2.1e-22, dtype, 0).await)
            .await
    });
    suite.add("fault/E8M0 decoded by shifting", async |device| {
        decodes(device, E8M0, &[0x00, 0xFF], &[f32::MIN_POSITIVE / 2.0, f32::NAN]).await
    });
    suite.add("fault/nibble order", async |device| {
        let bytes = packed(&device.tensor(&[1.0f32, 6.0], [2])?.cast(E2M1)?).await?;
        ensure!(bytes == [0x72], "[1, 6] packed as {bytes:x?}");
        Ok(())
    });
}

fn add_scales(suite: &mut Suite) {
    suite.add("fault/448 assumed for FNUZ", async |device| {
        let quantized = quantize(device, &[448.0], Scheme::FP8_ROW.with_element(E4M3Fnuz)?)?;
        expect_values(quantized.scales(), &[448.0 / 240.0])
            .await
            .and(holds(quantized.codes(), &[0x7F]).await)
    });
    suite.add("fault/zero block", async |device| {
        let values = [[3.0; 32], [0.0; 32], [-1.0; 32]].concat();
        let quantized = quantize(device, &values, Scheme::MXFP8)?;
        holds(quantized.scales(), &[0x78, 0x00, 0x77])
            .await
            .and(expect_values(&quantized.dequantize(F32)?, &values).await)
    });
    suite.add("fault/tiny block", async |device| {
        let quantized = quantize(device, &[f32::MIN_POSITIVE; 32], Scheme::MXFP8)?;
        holds(quantized.scales(), &[0x00]).await.and(holds(quantized.codes(), &[0x40; 32]).await)
    });
    suite.add("fault/ceiling by log2", async |device| {
        // The scale is 2048 over E4M3's top power of two, 256.
        let scheme = Scheme::FP8_GROUP.with_rule(ScaleRule::Ceil)?;
        expect_values(quantize(device, &[f32::from_bits(0x4480_0001)], scheme)?.scales(), &[8.0])
            .await?;
        let scheme = Scheme::FP8_GROUP.with_rule(ScaleRule::RatioCeil)?;
        expect_values(
            quantize(device, &[f32::from_bits(0x4480_0001) * 448.0], scheme)?.scales(),
            &[2048.0],
        )
        .await
    });
    suite.add("fault/amax narrowed", async |device| {
        holds(
            quantize(device, &[f32::from_bits(0x43FF_FFFF); 32], Scheme::MXFP8)?.scales(),
            &[0x7F],
        )
        .await
    });
    suite.add("fault/amax drops NaN", async |device| {
        let values: Vec<_> =
            (0..32 * 32).map(|i| if i % 32 == i / 32 { f32::NAN } else { 1.0 }).collect();
        let quantized = quantize(device, &values, Scheme::MXFP8)?;
        holds(quantized.scales(), &[0xFF; 32])
            .await
            .and(holds(quantized.codes(), &[0; 32 * 32]).await)
    });
    suite.add("fault/scale rounded afterwards", async |device| {
        let (value, scale) =
            (device.tensor(&[3.0f32], [1])?, device.tensor(&[2f32.powi(-7)], [1])?);
        holds(
            Quantize::new(&value, Scheme::FP8_TENSOR).scales(&scale, None).run()?.codes(),
            &[0x7C],
        )
        .await
    });
    suite.add("fault/reciprocal for division", async |device| {
        let value = device.tensor(&[f32::from_bits(0x3CC3_FFFF)], [1])?;
        let (scale, one) =
            (from_codes(device, &[0x07], E4M3, &[1])?, device.tensor(&[1.0f32], [1])?);
        expect_values(
            Quantize::new(&value, Scheme::NVFP4).scales(&scale, Some(&one)).run()?.codes(),
            &[1.5],
        )
        .await
    });
    suite.add("fault/global scale inverted", async |device| {
        let scheme =
            Scheme::new(E2M1, Block::Tile { rows: 1, cols: 16 }, Scale::E4M3(Global::Divides))?;
        let (codes, scales) =
            (from_codes(device, &[0x7], E2M1, &[1])?, from_codes(device, &[0x7E], E4M3, &[1])?);
        let quantized = Quantized::from_parts(
            scheme,
            &codes,
            &scales,
            Some(&device.tensor(&[3584.0f32], [1])?),
        )?;
        expect_values(&quantized.dequantize(F32)?, &[0.75]).await
    });
}

async fn ragged_blocks(device: &Device) -> Outcome {
    let quantized = |padding: f32| {
        let values: Vec<_> = (0..640 * 2048)
            .map(|i| if i < 576 * 2048 { (i % 1009) as f32 } else { padding })
            .collect();
        device.tensor(&values, [640, 2048])?.slice(0, 0..576)?.quantize(Scheme::FP8_BLOCK)
    };
    let (clean, dirty) = (quantized(0.0)?, quantized(f32::NAN)?);
    ensure!(
        clean.scales().shape() == [5, 16],
        "the scales have shape {:?}",
        clean.scales().shape()
    );
    expect_values(dirty.scales(), &[1008.0 / 448.0; 80]).await?;
    ensure!(
        packed(clean.codes()).await? == packed(dirty.codes()).await?,
        "the padding changed the codes"
    );
    Ok(())
}

async fn strided_views(device: &Device) -> Outcome {
    let transposed = device.tensor(&[[1.0f32; 32], [100.0; 32]].concat(), [2, 32])?.transpose()?;
    let (copy, _) = View::Dense.upload(device, &[1.0, 100.0].repeat(32), F32, &[32, 2])?;
    [Scheme::FP8_ROW, Scheme::MXFP8]
        .into_iter()
        .try_each(async |scheme| {
            let (actual, expected) = (transposed.quantize(scheme)?, copy.quantize(scheme)?);
            holds(actual.scales(), &codes(expected.scales()).await?)
                .await
                .and(holds(actual.codes(), &codes(expected.codes()).await?).await)
        })
        .await
}
