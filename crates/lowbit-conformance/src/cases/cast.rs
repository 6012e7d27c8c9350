//! Casts.

use crate::Suite;
use crate::check::*;
use crate::random::Random;
use crate::reference::Float;
use crate::trace::inexact;
use crate::views::{View, random_shape};
use lowbit::{Cast, DType, Device, Overflow};

const MODES: [Overflow; 2] = [Overflow::Saturate, Overflow::NonFinite];

/// Every float type but f32.
fn targets() -> impl Iterator<Item = DType> {
    DType::FLOATS.into_iter().filter(|&dtype| dtype != DType::F32)
}

pub(crate) fn add(suite: &mut Suite) {
    for dtype in targets() {
        suite.add(format!("cast/every code of {dtype}"), async move |device| {
            every_code(device, dtype, DType::F32).await
        });
        suite.add(format!("cast/midpoints of {dtype}"), async move |device| {
            midpoints(device, dtype).await
        });
        for from in targets().filter(|&from| from != dtype) {
            suite.add(format!("cast/every {from} to {dtype}"), async move |device| {
                every_code(device, from, dtype).await
            });
        }
    }
    use DType::*;
    suite.add("cast/ragged and empty lengths", lengths);
    for seed in 0..12 {
        suite.add(format!("cast/random view {seed}"), async move |device| {
            random_view(device, seed).await
        });
    }
    for dtype in [E4M3, E5M2Fnuz, E2M3, E2M1, E8M0, BF16] {
        suite.add(format!("cast/stochastic {dtype}"), async move |device| {
            stochastic(device, dtype).await
        });
    }
}

pub(crate) fn add_full(suite: &mut Suite) {
    for (dtype, overflow) in targets().flat_map(|dtype| MODES.map(|overflow| (dtype, overflow))) {
        if overflow == Overflow::Saturate || dtype.bits() >= 8 {
            suite.add(format!("full/every f32 to {dtype}, {overflow:?}"), async move |device| {
                every_f32(device, dtype, overflow).await
            });
        }
    }
}

async fn every_code(device: &Device, from: DType, to: DType) -> Outcome {
    let codes: Vec<u32> = (0..1 << from.bits()).collect();
    let values: Vec<_> = codes.iter().map(|&code| Float::of(from).value(code) as f32).collect();
    let cast = from_codes(device, &codes, from, &[codes.len()])?.cast(to)?;
    // A cast that loses nothing keeps infinity too.
    let lossless =
        to.bits() > from.bits() && to.bits() > 8 && (from, to) != (DType::E8M0, DType::F16);
    expect_nearest(&cast, &values, if lossless { Overflow::NonFinite } else { Overflow::Saturate })
        .await
}

/// Each value of a format, each midpoint, the f32 on both sides of them, and the specials.
pub(crate) fn boundaries(dtype: DType) -> Vec<f32> {
    let float = Float::of(dtype);
    let points = (0..=float.max_code).flat_map(|code| {
        [float.magnitude(code), (float.magnitude(code) + float.magnitude(code + 1)) / 2.0]
    });
    let near = points
        .map(|point| point as f32)
        .flat_map(|point| [point.next_down(), point, point.next_up()]);
    let specials = [
        0,
        1,
        0x007F_FFFF,
        0x0080_0000,
        0x7F7F_FFFF,
        0x7F80_0000,
        0x7F80_0001,
        0x7FC0_0000,
        0x7FFF_FFFF,
    ]
    .map(f32::from_bits);
    near.chain(specials).flat_map(|value| [value, -value]).collect()
}

async fn midpoints(device: &Device, dtype: DType) -> Outcome {
    let values = boundaries(dtype);
    let tensor = device.tensor(&values, [values.len()])?;
    MODES
        .into_iter()
        .try_each(async |overflow| {
            within(
                format!("{overflow:?}"),
                expect_nearest(
                    &Cast::new(&tensor, dtype).overflow(overflow).run()?,
                    &values,
                    overflow,
                )
                .await,
            )
        })
        .await
}

async fn lengths(device: &Device) -> Outcome {
    for len in (0..=35).chain([255, 1023, 1025, 4099, 70_001]) {
        let values = Random::new(len as u64).normals(len);
        for dtype in [DType::E4M3, DType::E2M3, DType::E2M1] {
            let cast = device.tensor(&values, [len])?.cast(dtype)?;
            let float = Float::of(dtype);
            let codes: Vec<_> = values
                .iter()
                .map(|&value| float.nearest(value.into(), Overflow::Saturate))
                .collect();
            ensure!(
                packed(&cast).await? == float.pack(&codes),
                "the packed bytes of {len} values of {dtype} differ"
            );
            let back: Vec<_> = codes.iter().map(|&code| float.value(code) as f32).collect();
            within(
                format!("{len} of {dtype} back"),
                expect_values(&cast.cast(DType::F32)?, &back).await,
            )?;
        }
    }
    Ok(())
}

async fn random_view(device: &Device, seed: u64) -> Outcome {
    let mut random = Random::new(seed);
    let (shape, view) = (random_shape(&mut random), View::ALL[seed as usize % 4]);
    let signed: Vec<_> = DType::FLOATS.into_iter().filter(|&dtype| dtype != DType::E8M0).collect();
    let (from, to) = (random.pick(&signed), random.pick(&DType::FLOATS));
    let (tensor, values) =
        view.upload(device, &random.normals(shape.iter().product()), from, &shape)?;
    let context = format!("{view:?} {shape:?} of {from} to {to}");
    within(&context, expect_nearest(&tensor.cast(to)?, &values, Overflow::Saturate).await)?;
    within(&context, expect_values(&tensor.contiguous()?, &values).await)
}

/// Checks that each code is a neighbour of its value, and that the errors have no bias.
pub(crate) fn expect_unbiased(dtype: DType, codes: &[u32], values: &[f32]) -> Outcome {
    let float = Float::of(dtype);
    let (mut drift, mut variance) = (0.0, 0.0);
    for (&code, &value) in codes.iter().zip(values) {
        let magnitude = f64::from(value.abs()).clamp(float.magnitude(0), float.max());
        let (below, actual) = (float.floor(magnitude), float.value(code).abs());
        let (low, high) = (float.magnitude(below), float.magnitude(below + 1));
        ensure!(actual == low || actual == high && magnitude > low, "{value:e} became {actual:e}");
        ensure!(
            actual == 0.0 || dtype == DType::E8M0 || (float.value(code) < 0.0) == (value < 0.0),
            "{value:e} changed sign"
        );
        let chance = (magnitude - low) / (high - low);
        drift += f64::from(u8::from(actual == high)) - chance;
        variance += chance * (1.0 - chance);
    }
    ensure!(
        drift.abs() <= 4.5 * f64::sqrt(variance),
        "{drift:.0} too many roundings went up, with a variance of {variance:.0}"
    );
    Ok(())
}

async fn stochastic(device: &Device, dtype: DType) -> Outcome {
    let float = Float::of(dtype);
    let mut random = Random::new(7);
    // A quarter of the way up a step, where rounding to nearest would be far from unbiased.
    let mut value = |i: usize| {
        let code = random.below(float.max_code as usize + 1) as u32;
        let step =
            (float.magnitude(code + 1) - float.magnitude(code)) * [0.0, 0.25, 0.25, 0.01][i % 4];
        (float.magnitude(code) + step) as f32 * random.pick(&[1.0, -1.0])
    };
    let values: Vec<_> = (0..160 * 125).map(&mut value).collect();
    let run = async |device: &Device, view: View, seed| {
        let (tensor, _) = view.upload(device, &values, DType::F32, &[160, 125])?;
        codes(&Cast::new(&tensor, dtype).stochastic(seed).run()?).await
    };
    let seed = 0x1234_5678_9ABC_DEF0;
    let rounded = run(device, View::Dense, seed).await?;
    expect_unbiased(dtype, &rounded, &values)?;
    ensure!(
        rounded == run(&Device::host(), View::Dense, seed).await?,
        "the host rounds differently"
    );
    ensure!(
        rounded == run(device, View::Transposed, seed).await?,
        "a strided view rounds differently"
    );
    ensure!(
        rounded != run(device, View::Dense, seed ^ 1 << 40).await?,
        "the seed's top half is ignored"
    );
    Ok(())
}

async fn every_f32(device: &Device, dtype: DType, overflow: Overflow) -> Outcome {
    const SPAN: usize = 1 << 23;
    let float = Float::of(dtype);
    let bits = float.bits as usize;
    for first in (0..=u32::MAX).step_by(SPAN) {
        let values: Vec<_> = (first..=first + (SPAN as u32 - 1)).map(f32::from_bits).collect();
        let cast = Cast::new(&device.tensor(&values, [SPAN])?, dtype).overflow(overflow).run()?;
        // The wide types have many NaNs, which devices need not agree on.
        let has_nan = bits > 8 && values.iter().any(|value| value.is_nan());
        let bytes = if has_nan { inexact(packed(&cast)).await? } else { packed(&cast).await? };
        let expected = |i: usize| float.nearest(values[i].into(), overflow);
        // Within a binade the codes never step back, so each stretch of one code is found by bisection.
        let mut start = 0;
        while start < SPAN {
            let code = expected(start);
            let len = values[start..]
                .partition_point(|&value| float.nearest(value.into(), overflow) == code);
            let field = |i: usize| {
                let byte =
                    |at: usize| u32::from(bytes.get(i * bits / 8 + at).copied().unwrap_or(0));
                (byte(0) | byte(1) << 8) >> (i * bits % 8) & ((1 << bits) - 1)
            };
            let by_class = bits > 8 && float.value(code).is_nan();
            if let Some(i) = (start..start + len)
                .find(|&i| field(i) != code && !(by_class && float.value(field(i)).is_nan()))
            {
                ensure!(
                    false,
                    "bits {:#010x} gave {:#x} in place of {code:#x}",
                    values[i].to_bits(),
                    field(i)
                );
            }
            start += len;
        }
    }
    Ok(())
}
