//! Views of quantized tensors, gathering their rows, and writing rows in place.

use crate::Suite;
use crate::check::*;
use crate::random::Random;
use crate::reference::{Blocks, Float};
use crate::views::View;
use lowbit::{Cache, DType, Device, Operand, Overflow, Quantized, ScatterRows, Scheme};

pub(crate) fn add(suite: &mut Suite) {
    suite.add("rows/views of mxfp6", views);
    for (scheme, cols, to) in [(Scheme::NVFP4, 80, DType::BF16), (Scheme::MXFP6, 37, DType::F16)] {
        suite.add(format!("rows/gather from {scheme}"), async move |device| {
            let values = varied(1, 9 * cols);
            let (table, blocks) = quantized(device, &values, &[9, cols], scheme)?;
            let rows = table.gather_rows(&device.tensor(&INDICES, [3, 2])?.transpose()?, to)?;
            expect_nearest(&rows, &gathered(&blocks.dequantize(), cols), Overflow::Saturate).await
        });
    }
    suite.add("rows/gather from bf16", async |device| {
        let mut values = varied(1, 9 * 24);
        values[3] = f32::NEG_INFINITY;
        let (table, held) = from_values(device, &values, DType::BF16, &[9, 24])?;
        let rows = table.gather_rows(&device.tensor(&INDICES, [3, 2])?.transpose()?, DType::F32)?;
        expect_values(&rows, &gathered(&held, 24)).await
    });
    // Rows of three one-byte scales share words, and a row of 2,200 is longer than a team.
    for (scheme, cols) in [(Scheme::MXFP6, 75), (Scheme::FP8_ROW, 2200), (Scheme::FP8_GROUP, 208)] {
        suite.add(format!("rows/append to {scheme}"), async move |device| {
            append(device, scheme, cols).await
        });
    }
    suite.add("rows/append under the scales of fp8-block", append_across_blocks);
    suite.add("rows/scatter to pages of fp8-row", scatter_to_pages);
    suite.add("rows/scatter to a view of bf16", scatter_to_a_view);
    suite.add("rows/out of reach of nvfp4", beyond_a_global_scale);
    for element in [DType::E4M3, DType::E5M2] {
        suite.add(format!("rows/out of reach of one scale over {element}"), async move |device| {
            beyond_one_scale(device, element).await
        });
    }
}

/// Values whose size changes every 16, so that neighbouring scales differ.
fn varied(seed: u64, len: usize) -> Vec<f32> {
    let values = Random::new(seed).normals(len).into_iter().enumerate();
    values
        .map(|(i, value)| value * [1.0, 0.03, 7.0, 0.4, 2.5][(i / 16 + seed as usize) % 5])
        .collect()
}

/// The reference's quantization on a device, with dense scales. It compiles no quantizing kernel.
fn quantized(
    device: &Device,
    values: &[f32],
    shape: &[usize],
    scheme: Scheme,
) -> Outcome<(Quantized, Blocks)> {
    let blocks = Blocks::quantize(values, shape, scheme);
    let codes = from_codes(device, &blocks.codes, scheme.element(), shape)?;
    let scales =
        from_values(device, &blocks.scales, scheme.scale_dtype(), &scheme.scale_shape(shape))?.0;
    let global = blocks.global.map(|global| device.tensor(&[global], [])).transpose()?;
    Ok((Quantized::from_parts(scheme, &codes, &scales, global.as_ref())?, blocks))
}

async fn views(device: &Device) -> Outcome {
    let (whole, blocks) = quantized(device, &varied(1, 30 * 100), &[10, 3, 100], Scheme::MXFP6)?;
    let view =
        whole.reshape([2, 5, 3, 100])?.permute(&[0, 2, 1, 3])?.slice(2, 1..4)?.slice(3, 32..64)?;
    let (all, places) = (blocks.dequantize(), indices(&[2, 3, 3, 32], &[1500, 100, 300, 1], 332));
    let expected: Vec<_> = places.into_iter().map(|place| all[place]).collect();
    expect_values(&view.dequantize(DType::F32)?, &expected).await
}

/// For a table of 9 rows. They are read transposed.
const INDICES: [u32; 6] = [8, 9, 0, 3, u32::MAX, 3];

fn gathered(table: &[f32], cols: usize) -> Vec<f32> {
    let row = |i: usize| table.chunks(cols).nth(INDICES[i] as usize);
    [0, 2, 4, 1, 3, 5].map(|i| row(i).map_or(vec![f32::NAN; cols], <[f32]>::to_vec)).concat()
}

/// Appends `counts` rows at a time to each matrix, and puts them in `values` too.
fn append_all(cache: &mut Cache, values: &mut [f32], counts: &[usize]) -> Outcome {
    let &[matrices, capacity, cols] = cache.storage().shape() else { unreachable!("a 3-D cache") };
    for &count in counts {
        let (start, device) = (cache.len(), cache.storage().device().clone());
        let mut new = varied(start as u64 + 2, matrices * count * cols);
        if count == 2 {
            new[cols + 5] = f32::NAN;
        }
        let (rows, held) = from_values(&device, &new, DType::BF16, &[matrices, count, cols])?;
        cache.append(&rows)?;
        for (matrix, new) in values.chunks_mut(capacity * cols).zip(held.chunks(count * cols)) {
            matrix[start * cols..][..new.len()].copy_from_slice(new);
        }
    }
    Ok(())
}

async fn expect_storage(storage: Operand<'_>, expected: &Blocks) -> Outcome {
    expect_blocks(storage.quantized().expect("the cache is quantized"), expected).await
}

/// Rows before and after the new ones keep their bits.
async fn append(device: &Device, scheme: Scheme, cols: usize) -> Outcome {
    let (shape, mut values) = ([2, 9, cols], varied(1, 18 * cols));
    let mut cache = Cache::with_len(quantized(device, &values, &shape, scheme)?.0, 1)?;
    append_all(&mut cache, &mut values, &[1, 2, 4])?;
    expect_storage(cache.storage(), &Blocks::quantize(&values, &shape, scheme)).await
}

async fn append_across_blocks(device: &Device) -> Outcome {
    let (scheme, shape, mut values) = (Scheme::FP8_BLOCK, [2, 131, 144], vec![0.0; 2 * 131 * 144]);
    let scales: Vec<_> = (1..=8).map(|i| 0.013 * i as f32).collect();
    let storage = Quantized::zeros_with_scales(scheme, shape, &device.tensor(&scales, [2, 2, 2])?)?;
    // It saturates, so it reads nothing back, which a browser could not wait for.
    let mut cache = Cache::with_len(storage, 125)?.saturating();
    append_all(&mut cache, &mut values, &[1, 4])?;
    expect_storage(cache.storage(), &Blocks::with_scales(&values, &shape, scheme, scales, None))
        .await
}

async fn scatter_to_pages(device: &Device) -> Outcome {
    const COLS: usize = 80;
    let (scheme, shape, mut values) = (Scheme::FP8_ROW, [8, 2, 2, COLS], varied(1, 32 * COLS));
    let mut cache = quantized(device, &values, &shape, scheme)?.0;
    // A sequence's length, count and pages, and the page and row that each of its new rows goes to.
    type Sequence = (u32, u32, [u32; 2], [Option<[usize; 2]>; 3]);
    let sequences: [Sequence; 7] = [
        (4, 3, [5, 1], [Some([5, 1]), Some([1, 0]), Some([1, 1])]),
        (1, 1, [0, u32::MAX], [Some([0, 0]), None, None]),
        (3, 0, [2, 2], [None; 3]),
        // Past the capacity, a page that does not exist, and a length that wraps if anything is added.
        (6, 3, [2, 3], [Some([3, 1]), None, None]),
        (3, 2, [8, 4], [None, Some([4, 0]), None]),
        (u32::MAX, 3, [2, 2], [None; 3]),
        // More new rows than tokens. Those that have a place are NaN.
        (2, 3, [6, 7], [None, Some([6, 0]), Some([6, 1])]),
    ];
    let (rows, mut held) =
        from_values(device, &varied(2, 42 * COLS), DType::BF16, &[7, 2, 3, COLS])?;
    held[36 * COLS..].fill(f32::NAN);
    for (row, new) in held.chunks(COLS).enumerate() {
        if let Some([page, line]) = sequences[row / 6].3[row % 3] {
            values[((page * 2 + row / 3 % 2) * 2 + line) * COLS..][..COLS].copy_from_slice(new);
        }
    }
    let lengths = device.tensor(&sequences.map(|it| it.0), [7])?;
    let counts = device.tensor(&sequences.map(|it| it.1), [7])?;
    let table = device.tensor(sequences.map(|it| it.2).as_flattened(), [7, 2])?;
    ScatterRows::new(&rows, &lengths).counts(&counts).pages(&table).run(cache.output()?)?;
    expect_blocks(&cache, &Blocks::quantize(&values, &shape, scheme)).await
}

/// One prepared operation serves each step, over a cache that is stored as `[B, T, H, D]`.
async fn scatter_to_a_view(device: &Device) -> Outcome {
    let upload = View::TokenMajor.upload(device, &varied(1, 24 * 20), DType::BF16, &[2, 3, 4, 20]);
    let ((mut cache, mut values), mut prepared) = (upload?, None);
    for step in 0..2 {
        let (new, ends) = (varied(2 + step as u64, 6 * 20), [1u32 + step, 3 + step]);
        let (rows, lengths) = (device.tensor(&new, [2, 3, 1, 20])?, device.tensor(&ends, [2])?);
        let scatter = ScatterRows::new(&rows, &lengths);
        let mut op = prepared.take().map_or_else(|| scatter.prepare(cache.spec()), Ok)?;
        op.run(&scatter.inputs(), &mut [cache.output()?])?;
        prepared = Some(op);
        for (line, new) in new.chunks(20).enumerate() {
            values[(line * 4 + ends[line / 3] as usize - 1) * 20..][..20].copy_from_slice(new);
        }
    }
    let rounded = values.iter().map(|&value| Float::of(DType::BF16).round(value.into()) as f32);
    expect_values(&cache, &rounded.collect::<Vec<_>>()).await
}

/// The values as the one row of a cache with this amax.
fn scattered(
    device: &Device,
    values: &[f32],
    scheme: Scheme,
    amax: f32,
    saturate: bool,
) -> Outcome<Quantized> {
    let shape = [1, 1, 1, values.len()];
    let mut cache = Quantized::zeros_with_amax(device, scheme, shape, amax)?;
    let (rows, lengths) = (device.tensor(values, shape)?, device.tensor(&[1u32], [1])?);
    let scatter = ScatterRows::new(&rows, &lengths);
    if saturate { scatter.saturate() } else { scatter }.run(cache.output()?)?;
    Ok(cache)
}

async fn beyond_a_global_scale(device: &Device) -> Outcome {
    // The whole-tensor scale is 1/64, so a block scale rounds to 448 up to an amax of 6 · 464 / 64.
    let (scheme, amax, mut values) = (Scheme::NVFP4, 42.0, varied(1, 80));
    (values[3], values[20], values[40]) = (43.49, -43.51, 1e30);
    let expected = |values: &[f32]| Blocks::with_amax(values, &[80], scheme, Some(amax));
    expect_blocks(&scattered(device, &values, scheme, amax, true)?, &expected(&values)).await?;
    let checked = scattered(device, &values, scheme, amax, false)?;
    (values[20], values[40]) = (f32::NAN, f32::NAN);
    expect_blocks(&checked, &expected(&values)).await
}

async fn beyond_one_scale(device: &Device, element: DType) -> Outcome {
    let (scheme, float) = (Scheme::FP8_TENSOR.with_element(element)?, Float::of(element));
    let (max, mut values) = (float.max() as f32, varied(1, 32));
    // The scale is 1/4, and these lie around the midpoint between the largest value and the next.
    let edge = (max + 2f32.powi(max.log2() as i32 - float.mantissa as i32 - 1)) / 4.0;
    let around =
        [edge.next_down(), edge, -edge, edge.next_up(), f32::MAX, f32::INFINITY, f32::NAN, -0.0];
    values[..8].copy_from_slice(&around);
    let code = |value: &f32| match float.nearest(f64::from(*value) * 4.0, Overflow::NonFinite) {
        code if float.value(code).is_finite() => code,
        _ => float.nan(),
    };
    let cache = scattered(device, &values, scheme, max / 4.0, false)?;
    let expected: Vec<_> = values.iter().map(code).collect();
    expect_codes(cache.codes(), &expected, |i| format!("{:e}", values[i])).await
}
