//! Typed views: what they refuse, and what a scale that spans rows does.

use crate::examples::vocabulary::{dequantized, negate};
use lowbit::cubecl::{self, prelude::*};
use lowbit::kernel::tile::{self, Tile, Tiling};
use lowbit::kernel::{Run, Values, View, ViewMut};
use lowbit::{DType, Device, E2M1, E4M3, Error, Result, Scheme, Spec, Target};

#[test]
fn a_view_checks_its_element_its_device_and_its_owner() -> Result<()> {
    let device = Device::offline(Target::WGSL);
    let (gpu, mut x) = (device.launcher()?, device.zeros(DType::E5M2, [2, 32])?);
    assert!(matches!(gpu.view::<E4M3>(&x), Err(Error::Type { found: DType::E5M2, .. })));
    assert!(matches!(gpu.view_mut::<f32>(&mut x), Err(Error::Type { .. })));
    assert!(matches!(gpu.int_view(&x), Err(Error::Type { .. })));
    let elsewhere = Device::host().zeros(DType::F32, [2])?;
    assert!(matches!(gpu.view::<f32>(&elsewhere), Err(Error::MixedDevices(..))));
    // One launch cannot both read and write it, whichever view comes first.
    let read = gpu.view::<lowbit::E5M2>(&x)?;
    assert!(matches!(gpu.view_mut::<lowbit::E5M2>(&mut x), Err(Error::NotWritable(_))));
    drop(read);
    let written = gpu.view_mut::<lowbit::E5M2>(&mut x)?;
    assert!(matches!(gpu.view::<lowbit::E5M2>(&x), Err(Error::NotWritable(_))));
    drop(written);
    let _shared = x.clone();
    assert!(matches!(gpu.view_mut::<lowbit::E5M2>(&mut x), Err(Error::NotWritable(_))));
    let mut long_rows = device.allocate(&Spec::quantized(Scheme::FP8_ROW, [2, 4096])?)?;
    assert!(matches!(gpu.view_mut::<E4M3>(&mut long_rows), Err(Error::Scales(_))));
    Ok(())
}

#[test]
fn a_value_that_a_fixed_scale_cannot_reach_becomes_nan() -> Result<()> {
    let device = Device::parse("wgpu")?;
    let x = device.tensor(&[[-3.0f32; 16], [-5000.0; 16]].concat(), [2, 16])?;
    let [mut fp4, mut fp8, mut unscaled] = [Scheme::NVFP4, Scheme::FP8_TENSOR, Scheme::FP8_BLOCK]
        .map(|it| device.allocate(&Spec::quantized(it, [2, 16])?)?.into_quantized())
        .map(Result::unwrap);
    negate::<f32, E2M1>(&x, fp4.output()?)?;
    negate::<f32, E4M3>(&x, fp8.output()?)?;
    for values in [dequantized(&fp4)?, dequantized(&fp8)?] {
        assert!(values[..16] == [3.0; 16] && values[16..].iter().all(|it| it.is_nan()));
    }
    // Nobody has given these blocks a scale, and zero reaches nothing.
    negate::<f32, E4M3>(&x, unscaled.output()?)?;
    assert!(dequantized(&unscaled)?.iter().all(|it| it.is_nan()));
    Ok(())
}

#[test]
fn a_scale_that_is_a_power_of_two_reaches_the_amax_that_it_was_made_for() -> Result<()> {
    let (host, scheme) = (Device::host(), Scheme::FP8_TENSOR.with_rule(lowbit::ScaleRule::Floor)?);
    let mut y = lowbit::Quantized::zeros_with_amax(&host, scheme, [1, 1], 1.9)?;
    y.output()?.quantizer(lowbit::Overflow::NonFinite)?.row(0, &[1.9])?;
    assert_eq!(dequantized(&y)?, [1.875]);
    Ok(())
}

#[cube(launch, create_dummy_kernel)]
fn mistaken(
    x: &View<f32>,
    y: &mut ViewMut<E4M3>,
    #[comptime] tiling: Tiling,
    #[comptime] which: u32,
) {
    let (narrow, wide) = (tiling.shape(16usize, 16usize), tiling.shape(16usize, 32usize));
    if which == 0 {
        y.set(0usize, 0usize, 1.0f32);
    } else if which == 1 {
        y.write(&Run::new(0usize, 0usize, 32usize), &Values::zeros(16usize));
    } else if which == 2 {
        y.store(0usize, 0usize, &Tile::zeros(24usize, tiling));
    } else if which == 3 {
        let product = tile::mma(&x.tile(0usize, 0usize, narrow), &x.tile(0usize, 0usize, wide));
        y.store(0usize, 0usize, &product);
    } else if which == 4 {
        y.store(0usize, 0usize, &x.tile(0usize, 0usize, tiling.shape(32usize, 16usize)).to_tile());
    } else if which == 5 {
        y.store(0usize, 0usize, &Tile::zeros(16usize, tiling));
    } else if which == 6 {
        let _ = x.read(&x.run_of(0usize, 0usize));
    } else {
        let _ = x.tile(0usize, 0usize, tiling.shape(16usize, 2048usize));
    }
}

#[test]
fn a_kernel_that_breaks_a_rule_of_views_or_tiles_is_told_which() -> Result<()> {
    let rules = [
        "Writing::BY_VALUE",
        "a run of 32 is written with 16 values",
        "a multiple of 16, not 24",
        "not 16 by 16, 16 by 32",
        "16 rows, not 32",
        "but the cube has 8",
        "at least one value",
        "a tile of 16 by 2048 takes",
    ];
    for target in [Target::WGSL, Target::SM_89] {
        let device = Device::offline(target);
        let (gpu, x) = (device.launcher()?, device.zeros(DType::F32, [32, 32])?);
        let (mut y, tiling) = (device.zeros(DType::E4M3, [32, 32])?, gpu.tiling(16, &[])?);
        for (which, rule) in (0..).zip(rules) {
            let grid = gpu.grid(1, if which == 5 { 8 } else { tiling.units() })?;
            let (x, y) = (gpu.view(&x)?, gpu.view_mut(&mut y)?);
            let launched: Result<()> = lowbit::launch!(grid, mistaken, x, y, tiling, which);
            let message = launched.unwrap_err().to_string();
            assert!(message.contains(rule), "{target}: {message}");
        }
    }
    Ok(())
}

#[test]
fn a_large_allocation_is_cleared_on_the_device() -> Result<()> {
    let settings = lowbit::TestSettings { poison_outputs: true, ..Default::default() };
    let device = Device::parse("wgpu")?.with_test_settings(settings);
    let tensor = device.allocate(&Spec::new(DType::U32, [20_001])?)?.into_tensor()?;
    assert!(tensor.to_vec::<u32>()? == [0; 20_001]);
    Ok(())
}
