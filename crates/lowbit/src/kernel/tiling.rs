//! Choosing a tiling for a user's kernel. Such a kernel has no known answers, so a stand-in checks
//! the matrix instruction and the plane operations for it.

use crate::backend::Device;
use crate::error::{Error, Result};
use crate::launch_unchecked;
use crate::runtime::self_check::samples::{random, tensor};
use crate::runtime::self_check::{Finding, compare};
use crate::runtime::{Launcher, Writing};
use lowbit_formats::{DType, Format};
use lowbit_kernels::ops::tile_check::{DEPTH, WIDTH, tile_check};
use lowbit_kernels::tile::Tiling;

impl Launcher<'_> {
    /// The layout of tiles with `rows` rows on this device, for a kernel that stages these formats.
    /// It has the chip's matrix instruction and plane operations if they pass a self-check.
    ///
    /// # Errors
    /// [`Error::Shape`] if `rows` is not 16, 32, 64 or 128.
    pub fn tiling(&self, rows: usize, formats: &[Format]) -> Result<Tiling> {
        let target = self.target(formats);
        let tiling =
            |target| Tiling::new(target, rows).map_err(|error| Error::Shape(error.to_string()));
        let (fastest, plainest) = (tiling(target)?, tiling(target.with_planes(1))?.in_f32());
        let describe = || format!("the product of tiles with {rows} rows");
        let passes = fastest == plainest
            || self.gpu.passes(|| fastest, describe, |device| trial(device, fastest))?;
        Ok(if passes { fastest } else { plainest })
    }
}

/// Every sum is a small integer, so it is exact in any order and in bf16.
fn trial(device: &Device, tiling: Tiling) -> Result<Finding> {
    let integer = |stream, place| (random(stream, place) % 5) as f32 - 2.0;
    let (x, w) = (|row, k| integer(1, row * DEPTH + k), |row, k| integer(2, row * DEPTH + k));
    let product = |row, col| (0..DEPTH).map(|k| x(row, k) * w(col, k)).sum::<f32>();
    let shape = [tiling.rows(), DEPTH];
    let expected = tensor(DType::F32, &shape, |place| {
        let products = (0..WIDTH).map(|col| product(place / DEPTH, col));
        let weighted = products.clone().enumerate().map(|(j, it)| it * (w(j, place % DEPTH) + 1.0));
        weighted.sum::<f32>() + products.fold(f32::MIN, f32::max)
    })?;

    let (gpu, target) = (device.launcher()?, tiling.target());
    let upload = |stream, shape: &[usize]| {
        tensor(DType::BF16, shape, |place| integer(stream, place))?.mirrored(device)
    };
    let (x, w) = (upload(1, &shape)?, upload(2, &[WIDTH, DEPTH])?);
    let mut y = device.zeros(DType::F32, shape)?;
    let (x, w) = (gpu.any_view((&x).into(), target)?, gpu.any_view((&w).into(), target)?);
    let output = gpu.any_view_mut(&mut y.output()?, Writing::BY_VALUE, target)?;
    let grid = gpu.grid(1, tiling.units())?;
    // SAFETY: the kernel touches memory only through views, which keep inside their tensors.
    let launched: Result<()> =
        unsafe { launch_unchecked!(grid, tile_check::TileCheck, x, w, output; tiling) };
    launched?;
    compare(&[y], &[expected], |sum| (sum + 0.0).to_bits())
}
