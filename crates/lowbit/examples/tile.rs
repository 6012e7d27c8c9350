//! A block-scaled product, `X·Wᵀ`, for any two formats. It runs on the chip's matrix instruction
//! where there is one.

use lowbit::cubecl::{self, prelude::*};
use lowbit::kernel::tile::{self, Tile, Tiling};
use lowbit::kernel::{View, ViewMut};
use lowbit::{DType, Device, E2M1, E4M3, Element, Quantized, Scheme, Tensor};

#[cube(launch, create_dummy_kernel)]
fn product_kernel<X: Element, W: Element>(
    x: &View<X>,
    w: &View<W>,
    y: &mut ViewMut<f32>,
    #[comptime] tiling: Tiling,
) {
    let (i, j) = y.tile_of_cube(64usize);
    let shape = tiling.shape(64usize, 32usize);
    let mut sums = Tile::zeros(64usize, tiling);
    for k in 0..x.cols.div_ceil(32usize) {
        tile::mma_into(&mut sums, &x.tile(i, k, shape), &w.tile(j, k, shape));
    }
    y.store(i, j, &sums);
}

/// The product of `x`, which is `[M, K]`, and `w`, which is `[N, K]`.
pub fn product<X: Element, W: Element>(x: &Quantized, w: &Quantized) -> lowbit::Result<Tensor> {
    let gpu = x.codes().device().launcher()?;
    let mut y = gpu.device().zeros(DType::F32, [x.shape()[0], w.shape()[0]])?;
    let tiling = gpu.tiling(64, &[X::FORMAT, W::FORMAT])?;
    let grid = gpu.grid_of_tiles(&y, tiling, 64)?;
    let (x, w) = (gpu.view(x)?, gpu.view(w)?);
    lowbit::launch!(grid, product_kernel::<X, W>, x, w, gpu.view_mut(&mut y)?, tiling)?;
    Ok(y)
}

/// Runs on the device that the first argument names, or on the first wgpu adapter.
pub fn main() -> lowbit::Result<()> {
    let device = Device::parse(&std::env::args().nth(1).unwrap_or("wgpu".into()))?;
    let x = device.tensor(&[2.0f32; 3 * 96], [3, 96])?.quantize(Scheme::MXFP8)?;
    let w = device.tensor(&[0.5f32; 2 * 96], [2, 96])?.quantize(Scheme::MXFP4)?;
    let y = product::<E4M3, E2M1>(&x, &w)?.to_vec::<f32>()?;
    assert_eq!(y, [96.0; 6]);
    println!("{y:?}");
    Ok(())
}
