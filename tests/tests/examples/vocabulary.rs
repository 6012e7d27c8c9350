//! Kernels on views and tiles, and the checks of their results against the host's operations.

use lowbit::cubecl::{self, prelude::*};
use lowbit::kernel::tile::{self, Tile, Tiling};
use lowbit::kernel::{IntView, IntViewMut, View, ViewMut, Writing};
use lowbit::{DType, Device, E2M1, E2M3, E4M3, E4M3Fnuz, E5M2, Element, Operand, Quantized};
use lowbit::{Result, Scheme, Spec, Tensor, bf16, f16};
use lowbit_conformance::Random;

#[cube(launch, create_dummy_kernel)]
pub fn negate_kernel<X: Element, Y: Element>(x: &View<X>, y: &mut ViewMut<Y>) {
    let run = y.run(ABSOLUTE_POS);
    y.write(&run, &x.read(&run).map(|value| f32::from_bits(value.to_bits() ^ 0x8000_0000)));
}

/// Writes `-x` to `y`.
pub fn negate<'a, X: Element, Y: Element>(
    x: impl Into<Operand<'a>>,
    mut y: lowbit::Output,
) -> Result<()> {
    let x = x.into();
    let gpu = x.device().launcher()?;
    lowbit::launch!(
        gpu.grid_of_runs(&y)?,
        negate_kernel::<X, Y>,
        gpu.view(x)?,
        gpu.view_mut(&mut y)?
    )
}

pub fn floats(tensor: &Tensor) -> Result<Vec<f32>> {
    tensor.to_device(&Device::host())?.cast(DType::F32)?.to_vec()
}

pub fn dequantized(tensor: &Quantized) -> Result<Vec<f32>> {
    tensor.to_device(&Device::host())?.dequantize(DType::F32)?.to_vec()
}

fn negated(values: &[f32]) -> Vec<f32> {
    values.iter().map(|value| -value).collect()
}

/// Runs read with their scales, and written with new ones, have the bits of the built-in operations.
pub fn check_runs(device: &Device) -> Result<()> {
    fn through<E: Element>(device: &Device, scheme: Scheme, shape: [usize; 2]) -> Result<()> {
        let values = Random::new(7).normals(shape[0] * shape[1]);
        let scheme = scheme.with_element(E::DTYPE)?;
        let mut codes = device.allocate(&Spec::quantized(scheme, shape)?)?.into_quantized()?;
        negate::<f32, E>(&device.tensor(&negated(&values), shape)?, codes.output()?)?;
        let (host, amax) = (Device::host(), 448.0f32 * 6.0);
        let (whole, amax) = (host.tensor(&values, shape)?, host.tensor(&[amax], [])?);
        let plain = lowbit::Quantize::new(&whole, scheme);
        let expected = if scheme.global().is_some() { plain.amax(&amax) } else { plain }.run()?;
        let found = codes.to_device(&host)?;
        assert_eq!(found.codes().to_bytes()?, expected.codes().to_bytes()?, "{scheme} on {device}");
        assert_eq!(found.scales().to_bytes()?, expected.scales().to_bytes()?, "{scheme}");

        let mut back = device.zeros(DType::F32, shape)?;
        negate::<E, f32>(&codes, back.output()?)?;
        assert_eq!(floats(&back)?, negated(&dequantized(&expected)?), "{scheme} on {device}");
        Ok(())
    }
    through::<E2M1>(device, Scheme::NVFP4, [5, 200])?;
    through::<E2M3>(device, Scheme::MXFP6, [5, 80])?;
    through::<E4M3Fnuz>(device, Scheme::FP8_ROW, [7, 40])
}

#[cube(launch, create_dummy_kernel)]
fn scatter_kernel<E: Element>(x: &View<f32>, to: &IntView, y: &mut ViewMut<E>, n: &mut IntViewMut) {
    let (row, col) = (ABSOLUTE_POS / x.cols, ABSOLUTE_POS % x.cols);
    if x.contains(row, col) {
        let place = to.at(0usize, col) as usize;
        y.set(row, place, x.at(row, col));
        n.set(row, place, col as u32);
    }
}

/// Single FP6 values, which straddle words, go to the middle of a tensor and leave the rest alone.
pub fn check_values(device: &Device) -> Result<()> {
    let (gpu, values) = (device.launcher()?, Random::new(8).integers(4 * 5, 7));
    let x = device.tensor(&values, [5, 4])?.transpose()?;
    let mut y = device.tensor(&[0.5f32; 6 * 7], [6, 7])?.cast(DType::E2M3)?;
    let (mut origins, to) = (device.zeros(DType::U32, [4, 5])?, [3u32, 0, 4, 1, 2]);
    let mut middle = y.rows_mut(1..5)?.slice(1, 1..6)?;
    lowbit::launch!(
        gpu.grid(1, 32)?,
        scatter_kernel::<E2M3>,
        gpu.view(&x)?,
        gpu.int_view(&device.tensor(&to, [5])?)?,
        gpu.view_mut_with(&mut middle, Writing::BY_VALUE)?,
        gpu.int_view_mut(&mut origins.output()?)?
    )?;
    let mut expected = [0.5; 6 * 7];
    for (place, &value) in values.iter().enumerate() {
        expected[(1 + place % 4) * 7 + 1 + to[place / 4] as usize] = value;
    }
    assert_eq!(floats(&y)?, expected, "{device}");
    assert_eq!(origins.to_vec::<u32>()?, [1, 3, 4, 0, 2].repeat(4), "{device}");
    Ok(())
}

#[cube(launch, create_dummy_kernel)]
fn product_kernel<X: Element, W: Element, Y: Element>(
    x: &View<X>,
    w: &View<W>,
    y: &mut ViewMut<Y>,
    #[comptime] tiling: Tiling,
    #[comptime] transposed: bool,
) {
    let (i, j) = y.tile_of_cube(32usize);
    let mut sums = Tile::zeros(32usize, tiling);
    for k in 0..x.cols.div_ceil(48usize) {
        let left = x.tile(i, k, tiling.shape(tiling.rows(), 48usize));
        if transposed {
            let right = w.tile(k, j, tiling.shape(48usize, 32usize).transposed());
            tile::mma_into(&mut sums, &left, &right);
        } else {
            tile::mma_into(&mut sums, &left, &w.tile(j, k, tiling.shape(32usize, 48usize)));
        }
    }
    y.store(i, j, &sums);
}

/// Products of integers are exact, whatever the types, the scales and the way round.
pub fn check_tiles(device: &Device) -> Result<()> {
    const SHAPE: [usize; 3] = [37, 70, 150];
    fn operand(device: &Device, seed: u64, shape: [usize; 2]) -> Result<Tensor> {
        // Rows and blocks differ in size, so that their scales do.
        let size = |place: usize| (1 << ((place / shape[1] + place % shape[1] / 16) % 3)) as f32;
        let integers = Random::new(seed).integers(shape[0] * shape[1], 2).into_iter().enumerate();
        device.tensor(&integers.map(|(place, it)| it * size(place)).collect::<Vec<_>>(), shape)
    }
    fn check<X: Element, W: Element, Y: Element>(
        device: &Device,
        rows: usize,
        [x_scheme, w_scheme, y_scheme]: [Option<Scheme>; 3],
        transposed: bool,
    ) -> Result<()> {
        let ([m, n, k], gpu, host) = (SHAPE, device.launcher()?, Device::host());
        let encode = |values: Tensor, dtype, scheme: Option<Scheme>| -> Result<lowbit::Value> {
            Ok(match scheme {
                Some(scheme) => {
                    values.quantize(scheme.with_element(dtype)?)?.to_device(device)?.into()
                }
                None => values.cast(dtype)?.to_device(device)?.into(),
            })
        };
        let (x, w) = (operand(&host, 1, [m, k])?, operand(&host, 2, [n, k])?);
        let expected = encode(x.matmul(&w)?, Y::DTYPE, y_scheme)?;
        let w = if transposed { w.transpose()? } else { w };
        let (x, w) = (encode(x, X::DTYPE, x_scheme)?, encode(w, W::DTYPE, w_scheme)?);
        let (mut y, tiling) = (device.allocate(&expected.spec())?, gpu.tiling(rows, &[])?);
        let (grid, x, w) = (gpu.grid_of_tiles(&y, tiling, 32)?, gpu.view(&x)?, gpu.view(&w)?);
        let output = gpu.view_mut(&mut y)?;
        lowbit::launch!(grid, product_kernel::<X, W, Y>, x, w, output, tiling, transposed)?;
        let values = |it| match it {
            lowbit::Value::Tensor(it) => floats(&it),
            lowbit::Value::Quantized(it) => dequantized(&it),
        };
        assert!(values(y)? == values(expected)?, "{} by {} on {device}", X::DTYPE, W::DTYPE);
        Ok(())
    }
    let powers = |scheme: Scheme| scheme.with_rule(lowbit::ScaleRule::Floor).ok();
    let (rows, groups) = (powers(Scheme::FP8_ROW), powers(Scheme::FP8_GROUP));
    check::<f16, E2M1, E4M3>(device, 32, [None, Some(Scheme::MXFP4), Some(Scheme::MXFP8)], false)?;
    check::<E5M2, E4M3, bf16>(device, 16, [groups, rows, None], false)?;
    check::<E4M3, E4M3Fnuz, f32>(device, 64, [rows, rows, None], true)
}
