//! Causal attention over a quantized cache, for one head, with an online softmax. `lowbit::Attention`
//! is the same idea with heads, batches, pages and split caches.

use lowbit::cubecl::{self, prelude::*};
use lowbit::kernel::tile::{self, Tile, Tiling};
use lowbit::kernel::{View, ViewMut};
use lowbit::{DType, Device, E4M3, Element, Format, Quantized, Scheme, Tensor};

/// The size of a head, and the queries and keys that a cube takes at a time.
pub const HEAD: usize = 64;
const QUERIES: usize = 16;
const KEYS: usize = 16;

#[cube(launch, create_dummy_kernel)]
fn attention_kernel<E: Element>(
    q: &View<f32>,
    k: &View<E>,
    v: &View<E>,
    out: &mut ViewMut<f32>,
    #[comptime] tiling: Tiling,
) {
    let i = CUBE_POS;
    let shape = tiling.shape(KEYS, HEAD);
    let queries = q.tile(i, 0usize, tiling.shape(QUERIES, HEAD));
    let scale = 1.0f32 / f32::sqrt(q.cols as f32);
    // The queries are the last tokens of the cache.
    let first_position = k.rows - q.rows + i * QUERIES;

    let mut maximum = Tile::filled(-1.0e30f32, 1usize, tiling);
    let mut total = Tile::zeros(1usize, tiling);
    let mut sums = Tile::zeros(HEAD, tiling);
    for j in 0..usize::min(first_position + QUERIES, k.rows).div_ceil(KEYS) {
        let scores = tile::mma(&queries, &k.tile(j, 0usize, shape)).map_indexed(|row, col, dot| {
            select(j * KEYS + col <= first_position + row, dot * scale, -2.0e30f32)
        });
        // Weights are taken against the largest score so far. When that rises, earlier sums shrink.
        let raised = maximum.zip(&scores.row_max(), |old, new| old.max(new));
        let decay = maximum.zip(&raised, |old, new| f32::exp(old - new));
        let weights = scores.zip(&raised, |score, top| f32::exp(score - top));
        maximum.assign(&raised);
        total.update(&decay, |total, decay| total * decay);
        total.update(&weights.row_sum(), |total, added| total + added);
        sums.update(&decay, |sum, decay| sum * decay);
        let values = v.tile(j, 0usize, shape.transposed());
        tile::mma_tile_into(&mut sums, &weights, &values, Format::F32);
    }
    out.store(i, 0usize, &sums.zip(&total, |sum, total| sum / total));
}

/// Attention of `q`, which is `[queries, HEAD]`, over `k` and `v`, which are `[tokens, HEAD]`.
pub fn attention<E: Element>(q: &Tensor, k: &Quantized, v: &Quantized) -> lowbit::Result<Tensor> {
    let gpu = q.device().launcher()?;
    let mut out = gpu.device().zeros(DType::F32, q.shape())?;
    let tiling = gpu.tiling(QUERIES, &[E::FORMAT])?;
    let grid = gpu.grid_of_tiles(&out, tiling, HEAD)?;
    let (q, k, v) = (gpu.view(q)?, gpu.view(k)?, gpu.view(v)?);
    lowbit::launch!(grid, attention_kernel::<E>, q, k, v, gpu.view_mut(&mut out)?, tiling)?;
    Ok(out)
}

/// The largest difference from plain f64 arithmetic, for 40 queries over 100 tokens.
pub fn largest_error<E: Element>(device: &Device, scheme: Scheme) -> lowbit::Result<f64> {
    let wave = |rows: usize, step: f32| {
        let values: Vec<_> = (0..rows * HEAD).map(|i| (i as f32 * step).sin() * 2.0).collect();
        device.tensor(&values, [rows, HEAD])
    };
    let q = wave(40, 0.73)?;
    let (k, v) = (wave(100, 0.71)?.quantize(scheme)?, wave(100, 1.9)?.quantize(scheme)?);
    let found = attention::<E>(&q, &k, &v)?.to_vec::<f32>()?;

    let read = |it: &Quantized| it.dequantize(DType::F32)?.to_vec::<f32>();
    let (q, k, v) = (q.to_vec::<f32>()?, read(&k)?, read(&v)?);
    let error = |(place, &found): (usize, &f32)| {
        let (row, col) = (place / HEAD, place % HEAD);
        let dot = |key| (0..HEAD).map(|i| f64::from(q[row * HEAD + i] * k[key * HEAD + i])).sum();
        let weights = (0..=60 + row).map(|key| (key, f64::exp(dot(key)).powf(0.125)));
        let sum: f64 = weights.clone().map(|(key, it)| it * f64::from(v[key * HEAD + col])).sum();
        (sum / weights.map(|(_, it)| it).sum::<f64>() - f64::from(found)).abs()
    };
    Ok(found.iter().enumerate().map(error).max_by(f64::total_cmp).unwrap_or_default())
}

/// Runs on the device that the first argument names, or on the first wgpu adapter.
pub fn main() -> lowbit::Result<()> {
    let device = Device::parse(&std::env::args().nth(1).unwrap_or("wgpu".into()))?;
    let error = largest_error::<E4M3>(&device, Scheme::MXFP8)?;
    assert!(error < 1e-4, "attention on {device} is off by {error:e}");
    println!("attention on {device} is within {error:.1e} of f64");
    Ok(())
}
