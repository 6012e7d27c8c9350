//! Products.

use super::quantize::{WIDE, schemes};
use crate::Suite;
use crate::check::*;
use crate::products::{Held, Side, exact_sums, expect_close, expect_exact, products};
use crate::random::Random;
use crate::reference::{Float, Product};
use crate::views::View;
use lowbit::{DType, Device, Matmul, Scheme};

const FP8: [DType; 4] = [DType::E4M3, DType::E5M2, DType::E4M3Fnuz, DType::E5M2Fnuz];

pub(crate) fn add(suite: &mut Suite) {
    use Held::*;
    let pairs = FP8.into_iter().chain(WIDE).flat_map(|x| FP8.map(|w| (x, w)));
    for (x, w) in pairs {
        suite.add(format!("matmul/{x} by {w} is exact on integers"), async move |device| {
            integers(device, x, w, &[[37, 70, 272]]).await
        });
    }
    for (x, w) in [
        (DType::E4M3, DType::E4M3),
        (DType::E5M2, DType::E5M2),
        (DType::E4M3Fnuz, DType::E5M2Fnuz),
        (DType::BF16, DType::E5M2),
    ] {
        suite.add(format!("matmul/every code of {w} by {x}"), async move |device| {
            every_code(device, x, w).await
        });
    }
    let shapes = [
        [1, 1, 1],
        [1, 67, 300],
        [2, 130, 17],
        [3, 5, 1500],
        [16, 34, 129],
        [70, 1, 64],
        [290, 134, 80],
        [0, 4, 32],
        [4, 0, 32],
        [3, 6, 0],
    ];
    for x in [DType::E4M3, DType::BF16] {
        suite.add(format!("matmul/{x} by e4m3 in ragged and empty shapes"), async move |device| {
            integers(device, x, DType::E4M3, &shapes).await
        });
    }
    let mut combinations = vec![
        (Plain(DType::F32), In(Scheme::FP8_BLOCK)),
        (Plain(DType::F32), In(Scheme::MXFP4)),
        (Plain(DType::F16), In(Scheme::MXFP6)),
        (Plain(DType::F16), In(Scheme::FP8_GROUP)),
        (In(Scheme::FP8_GROUP), In(Scheme::FP8_BLOCK)),
        (In(Scheme::MXFP8), In(Scheme::MXFP4)),
        (In(Scheme::FP8_ROW), In(Scheme::NVFP4)),
    ];
    combinations.extend(
        Scheme::PRESETS
            .iter()
            .flat_map(|&(_, scheme)| [(Plain(DType::BF16), In(scheme)), (In(scheme), In(scheme))]),
    );
    for (x, w) in combinations {
        suite.add(format!("matmul/{x} by {w}"), async move |device| {
            scaled(device, (&[35, 400], x), (&[134, 400], w), View::Dense).await
        });
    }
    for (name, scheme) in Scheme::PRESETS {
        suite.add(format!("matmul/one row by {name}"), async move |device| {
            scaled(device, (&[704], Plain(DType::BF16)), (&[134, 704], In(scheme)), View::Dense)
                .await
        });
    }
    for (output, held) in WIDE.into_iter().zip([Scheme::FP8_ROW, Scheme::NVFP4, Scheme::FP8_TENSOR])
    {
        suite.add(format!("matmul/alpha, beta and bias into {output}"), async move |device| {
            epilogue(device, In(held), output).await
        });
    }
    suite.add("matmul/C is not read when beta is zero", unread_c);
    suite.add("matmul/leading axes broadcast", batches);
    suite.add("matmul/fast accumulation", fast_accumulation);
    suite.add("matmul/subnormal f16 keeps to the bound", subnormals);
    for (x, w) in [
        (In(Scheme::FP8_ROW), Scheme::FP8_ROW),
        (In(Scheme::FP8_GROUP), Scheme::FP8_BLOCK),
        (Plain(DType::BF16), Scheme::MXFP4),
    ] {
        suite.add(format!("matmul/groups of {x} by {w}"), async move |device| {
            groups(device, x, In(w)).await
        });
    }
    for seed in 0..8 {
        suite.add(format!("matmul/random views {seed}"), async move |device| {
            random_views(device, seed).await
        });
    }
}

async fn integers(device: &Device, x: DType, w: DType, shapes: &[[usize; 3]]) -> Outcome {
    shapes
        .iter()
        .try_each(async |&[m, n, k]| {
            let mut random = Random::new((m * n + k) as u64);
            let mut side = |rows, dtype| {
                // Minus zero is NaN to an FNUZ instruction.
                let values: Vec<_> = random
                    .integers(rows * k, 7)
                    .iter()
                    .map(|value| value * random.pick(&[1.0, -1.0]))
                    .collect();
                Side::new(device, &values, &[rows, k], Held::Plain(dtype), View::Dense)
            };
            expect_exact(&side(m, x)?, &side(n, w)?).await
        })
        .await
}

/// Each code alone in a row, against a permutation matrix, on either side.
async fn every_code(device: &Device, x: DType, w: DType) -> Outcome {
    let lone = |i: usize| {
        if i % 64 == i / 64 * 5 % 64 { Float::of(w).value(i as u32 / 64) as f32 } else { 0.0 }
    };
    let codes = Side::new(
        device,
        &(0..256 * 64).map(lone).collect::<Vec<_>>(),
        &[256, 64],
        Held::Plain(w),
        View::Dense,
    )?;
    let picks: Vec<_> = (0..64 * 64).map(|i| f32::from(i % 64 == i / 64 * 3 % 64)).collect();
    let picks = Side::new(device, &picks, &[64, 64], Held::Plain(x), View::Dense)?;
    expect_exact(&picks, &codes).await?;
    if x.bits() == 8 { expect_exact(&codes, &picks).await } else { Ok(()) }
}

/// Values whose blocks and rows differ in size, so that a scale in the wrong place shows.
fn uneven(random: &mut Random, shape: &[usize]) -> Vec<f32> {
    let cols = shape[shape.len() - 1];
    let size = |i: usize| {
        [1.0, 3.0, 0.3][(i % cols / 16 + i / cols) % 3]
            * [1.0, 0.2, 2.5][(i % cols / 128 + i / cols / 128) % 3]
    };
    random
        .normals(shape.iter().product())
        .iter()
        .enumerate()
        .map(|(i, value)| value * size(i))
        .collect()
}

async fn scaled(device: &Device, x: (&[usize], Held), w: (&[usize], Held), view: View) -> Outcome {
    let mut random = Random::new(8);
    let mut side = |(shape, held): (&[usize], Held)| {
        Side::new(device, &uneven(&mut random, shape), shape, held, view)
    };
    let context = format!("{view:?} {:?} of {} by {:?} of {}", x.0, x.1, w.0, w.1);
    let (x, w) = (side(x)?, side(w)?);
    within(
        context,
        expect_close(&Matmul::new(x.operand(), w.operand()), [&x, &w], |shape| {
            products(&x, &w, shape)
        })
        .await,
    )
}

async fn epilogue(device: &Device, held: Held, output: DType) -> Outcome {
    let (mut random, [m, n, k]) = (Random::new(9), [19, 45, 96]);
    let x = Side::new(device, &uneven(&mut random, &[m, k]), &[m, k], held, View::Dense)?;
    let w = Side::new(device, &uneven(&mut random, &[n, k]), &[n, k], held, View::Dense)?;
    let (c, c_values) =
        View::Transposed.upload(device, &random.integers(m * n, 50), output, &[m, n])?;
    let (bias, bias_values) = from_values(device, &random.integers(n, 50), DType::BF16, &[n])?;
    let matmul =
        Matmul::new(x.operand(), w.operand()).alpha(-0.3).plus(1.7, &c).bias(&bias).output(output);
    expect_close(&matmul, [&x, &w], |shape| {
        let finish = |(i, product): (usize, Product)| {
            let terms = [
                f64::from(-0.3f32) * product.sum,
                f64::from(1.7f32) * f64::from(c_values[i]),
                bias_values[i % n].into(),
            ];
            Product {
                sum: terms.iter().sum(),
                magnitude: 0.3 * product.magnitude + terms[1].abs() + terms[2].abs(),
            }
        };
        products(&x, &w, shape).into_iter().enumerate().map(finish).collect()
    })
    .await
}

async fn unread_c(device: &Device) -> Outcome {
    let (ones, _) = from_values(device, &[1.0; 4 * 32], DType::E4M3, &[4, 32])?;
    let c = device.tensor(&[f32::NAN; 16], [4, 4])?;
    expect_values(&Matmul::new(&ones, &ones).plus(0.0, &c).run()?, &[32.0; 16]).await
}

async fn batches(device: &Device) -> Outcome {
    let (rows, blocks) = (Held::In(Scheme::FP8_ROW), Held::In(Scheme::FP8_BLOCK));
    scaled(device, (&[2, 1, 5, 144], rows), (&[3, 130, 144], blocks), View::Dense).await?;
    scaled(device, (&[3, 7, 144], blocks), (&[1, 10, 144], rows), View::Dense).await?;
    scaled(
        device,
        (&[144], Held::Plain(DType::F32)),
        (&[2, 3, 6, 144], Held::In(Scheme::MXFP4)),
        View::Dense,
    )
    .await
}

async fn random_views(device: &Device, seed: u64) -> Outcome {
    let mut random = Random::new(200 + seed);
    let [m, n, k] = [random.pick(&[4, 40, 150]), 150, 300].map(|most| 1 + random.below(most));
    let x = if seed.is_multiple_of(2) {
        Held::Plain(random.pick(&WIDE))
    } else {
        Held::In(random.pick(&schemes()))
    };
    scaled(
        device,
        (&[m, k], x),
        (&[n, k], Held::In(random.pick(&schemes()))),
        View::ALL[1 + seed as usize % 3],
    )
    .await
}

/// Whole sums that stay under 2^13 are exact even if they are never promoted.
async fn fast_accumulation(device: &Device) -> Outcome {
    let mut random = Random::new(16);
    let mut side = |rows: usize| {
        Side::new(
            device,
            &random.integers(rows * 640, 3),
            &[rows, 640],
            Held::Plain(DType::E4M3),
            View::Dense,
        )
    };
    let (x, w) = (side(70)?, side(40)?);
    let expected: Vec<_> =
        products(&x, &w, &[70, 40]).iter().map(|product| product.sum as f32).collect();
    let actual =
        exact_sums(&Matmul::new(x.operand(), w.operand()).fast_accumulation().run()?).await?;
    ensure!(actual == expected, "the sums differ");
    Ok(())
}

/// Matrix units line products up by their exponent fields, with no normalising. So the bound counts a
/// subnormal operand as the smallest normal one. Flushing it to zero is still far outside that.
async fn subnormals(device: &Device) -> Outcome {
    let (tiny, smallest_normal) = (2f32.powi(-24), 2f32.powi(-14));
    let weights = [vec![128.0], vec![-2f32.powi(-9); 31]].concat();
    let x = Side::new(device, &[tiny; 32], &[1, 32], Held::Plain(DType::F16), View::Dense)?;
    let w = Side::new(device, &weights, &[1, 32], Held::Plain(DType::E4M3), View::Dense)?;
    let magnitude = Product::of(&[smallest_normal; 32], &weights).magnitude;
    let expected = Product { magnitude, ..Product::of(&[tiny; 32], &weights) };
    expect_close(&Matmul::new(x.operand(), w.operand()), [&x, &w], |_| vec![expected]).await
}

async fn groups(device: &Device, x: Held, w: Held) -> Outcome {
    let (mut random, [count, n]) = (Random::new(17), [5, 134]);
    // Groups that are empty or ragged, that leave rows over, and that claim more than there are.
    let cases = [
        (400, 144, [0, 271, 1, 0, 128]),
        (400, 144, [9, 0, 150, 0, 0]),
        (400, 144, [0; 5]),
        (400, 144, [3, u32::MAX, 7, 0, 1]),
        (7, 1040, [2, 0, 1, 3, 0]),
    ];
    cases
        .into_iter()
        .try_each(async |(m, k, sizes)| {
            let x = Side::new(device, &uneven(&mut random, &[m, k]), &[m, k], x, View::Dense)?;
            let w = Side::new(
                device,
                &uneven(&mut random, &[count, n, k]),
                &[count, n, k],
                w,
                View::Dense,
            )?;
            let owners: Vec<_> = (0..count)
                .flat_map(|group| std::iter::repeat_n(group, sizes[group] as usize))
                .take(m)
                .collect();
            let output = |i: usize| match owners.get(i / n) {
                Some(&group) => Product::of(x.row(&[], 0, i / n), w.row(&[count], group, i % n)),
                None => Product::of(&[], &[]),
            };
            let on_device = device.tensor(&sizes, [count])?;
            let matmul = Matmul::new(x.operand(), w.operand()).groups(&on_device);
            within(
                format!("sizes {sizes:?}"),
                expect_close(&matmul, [&x, &w], |_| (0..m * n).map(output).collect()).await,
            )
        })
        .await
}
