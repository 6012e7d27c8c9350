//! Products.

use super::quantize::{WIDE, schemes};
use crate::Suite;
use crate::check::*;
use crate::random::Random;
use crate::reference::{Blocks, Float, Product, error_bound};
use crate::trace::{self, inexact};
use crate::views::View;
use lowbit::{DType, Device, Matmul, MatmulPath, Operand, Quantized, Scheme, Tensor};

const FP8: [DType; 4] = [DType::E4M3, DType::E5M2, DType::E4M3Fnuz, DType::E5M2Fnuz];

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
            Held::In(scheme) => {
                let blocks = Blocks::quantize(values, shape, scheme);
                let elements: Vec<_> = blocks
                    .codes
                    .iter()
                    .map(|&code| Float::of(scheme.element()).value(code) as f32)
                    .collect();
                let (plain, _) = view.upload(device, &elements, scheme.element(), shape)?;
                let (scales, _) = from_values(
                    device,
                    &blocks.scales,
                    scheme.scale_dtype(),
                    &scheme.scale_shape(shape),
                )?;
                let global =
                    blocks.global.map(|global| device.tensor(&[global], [1])).transpose()?;
                let quantized =
                    Some(Quantized::from_parts(scheme, &plain, &scales, global.as_ref())?);
                Ok(Self { plain, quantized, values: blocks.dequantize() })
            }
        }
    }

    pub(crate) fn operand(&self) -> Operand<'_> {
        self.quantized.as_ref().map_or((&self.plain).into(), Into::into)
    }

    /// Row `row` of the matrix that a batch's place, in a result of leading shape `batch`, selects.
    fn row(&self, batch: &[usize], place: usize, row: usize) -> &[f32] {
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
fn products(x: &Side, w: &Side, shape: &[usize]) -> Vec<Product> {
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
async fn exact_sums(result: &Tensor) -> Outcome<Vec<f32>> {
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

/// Checks that a product is within the documented bound, and the same when run again.
async fn expect_close(
    matmul: &Matmul<'_>,
    k: usize,
    expected: impl FnOnce(&[usize]) -> Vec<Product>,
) -> Outcome {
    let (result, path) = (matmul.run()?, path_of(matmul)?);
    let (actual, output) = (inexact(values(&result)).await?, Float::of(result.dtype()));
    for (i, (&actual, expected)) in actual.iter().zip(expected(result.shape())).enumerate() {
        let slack = error_bound(k, path.short_accumulator) * expected.magnitude;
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
    let (context, k) =
        (format!("{view:?} {:?} of {} by {:?} of {}", x.0, x.1, w.0, w.1), w.0[w.0.len() - 1]);
    let (x, w) = (side(x)?, side(w)?);
    within(
        context,
        expect_close(&Matmul::new(x.operand(), w.operand()), k, |shape| products(&x, &w, shape))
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
    expect_close(&matmul, k, |shape| {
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
                expect_close(&matmul, k, |_| (0..m * n).map(output).collect()).await,
            )
        })
        .await
}
