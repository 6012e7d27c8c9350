//! Work that is past one dispatch, one loop or one index.

use super::quantize::round_trip;
use crate::Suite;
use crate::check::*;
use crate::products::{Held, Side, expect_exact};
use crate::random::Random;
use crate::trace::inexact;
use crate::views::View;
use lowbit::{DType, Device, Error, Overflow, Scheme, TestSettings};

pub(crate) fn add(suite: &mut Suite) {
    suite.add("limit/more groups than one axis takes", group_count);
    suite.add("limit/a row of 2^22 values with its maximum last", long_row);
    suite.add("limit/K of 2^18", long_sum);
    suite.add("limit/more than 2^31 values", index_overflow);
}

async fn group_count(device: &Device) -> Outcome {
    let device = &device.with_test_settings(TestSettings {
        poison_outputs: true,
        max_cubes_per_axis: Some(7),
        ..TestSettings::default()
    });
    let mut random = Random::new(10);
    for len in [7 * 2048 + 1, 49 * 2048 + 1] {
        let values = random.normals(len);
        expect_nearest(
            &device.tensor(&values, [len])?.cast(DType::E4M3)?,
            &values,
            Overflow::Saturate,
        )
        .await?;
    }
    for scheme in [Scheme::FP8_TENSOR, Scheme::FP8_ROW, Scheme::MXFP4] {
        round_trip(
            device,
            &random.normals(353 * 256),
            &[353, 256],
            DType::F32,
            View::Dense,
            scheme,
        )
        .await?;
    }
    let mut side = |rows| {
        Side::new(
            device,
            &random.integers(rows * 16, 7),
            &[rows, 16],
            Held::Plain(DType::E4M3),
            View::Dense,
        )
    };
    expect_exact(&side(300)?, &side(390)?).await
}

async fn long_row(device: &Device) -> Outcome {
    let len = 1 << 22;
    let mut values = vec![2.0f32; len];
    values[len - 1] = -896.0;
    let tensor = device.tensor(&values, [1, len])?;
    let mut expected = vec![0x38; len];
    expected[len - 1] = 0xFE;
    for scheme in [Scheme::FP8_ROW, Scheme::FP8_TENSOR] {
        let quantized = tensor.quantize(scheme)?;
        expect_values(quantized.scales(), &[2.0]).await?;
        ensure!(packed(quantized.codes()).await? == expected, "the codes of {scheme} differ");
    }
    // Rows that are each too long for one pass, and ragged.
    round_trip(
        device,
        &Random::new(11).normals(3 * 40_001),
        &[3, 40_001],
        DType::F32,
        View::Dense,
        Scheme::FP8_ROW,
    )
    .await
}

async fn long_sum(device: &Device) -> Outcome {
    let (mut random, k) = (Random::new(12), 1 << 18);
    let mut side = |rows: usize| {
        let values: Vec<_> = random.integers(rows * k, 2).iter().map(|value| value.abs()).collect();
        Side::new(device, &values, &[rows, k], Held::Plain(DType::E4M3), View::Dense)
    };
    let w = side(2)?;
    [1, 17].into_iter().try_each(async |m| expect_exact(&side(m)?, &w).await).await
}

async fn index_overflow(device: &Device) -> Outcome {
    let (rows, cols) = ((1 << 16) + 1, 1 << 15);
    let (row, values) = from_values(device, &Random::new(13).normals(cols), DType::BF16, &[cols])?;
    match row.broadcast(&[rows, cols]).and_then(|view| view.cast(DType::E2M1)) {
        Err(Error::Shape(_)) if usize::BITS == 32 => Ok(()),
        Err(Error::TooLarge { .. }) => Ok(()),
        // Only some devices can, so the result is no part of the digest.
        cast => {
            let last = cast?.slice(0, rows - 1..rows)?.contiguous()?;
            inexact(expect_nearest(&last, &values, Overflow::Saturate)).await
        }
    }
}
