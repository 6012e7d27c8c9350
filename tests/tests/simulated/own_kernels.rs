//! Users' kernels: the manual's examples, and plain CubeCL with and without a race.

use crate::{examples, finding_on, on};
use lowbit::cubecl::{self, prelude::*};
use lowbit::{DType, Device, Layout};

fn the_examples_conform(chip: &str) {
    on(chip, |device| {
        let devices = std::slice::from_ref(device);
        examples::check_swiglu(devices)?;
        examples::check_rmsnorm(devices)?;
        assert_eq!(examples::check_instruction(devices)?, 1);
        examples::vocabulary::check_runs(device)?;
        examples::vocabulary::check_values(device)?;
        Ok(())
    });
}

#[test]
fn the_examples_conform_on_cuda() {
    the_examples_conform("sm_90a");
}

#[test]
fn the_examples_conform_on_hip() {
    the_examples_conform("gfx942");
}

fn tiles_multiply(chip: &str) {
    on(chip, |device| {
        assert!(device.launcher()?.tiling(16, &[])?.instruction().is_some());
        examples::vocabulary::check_tiles(device)?;
        examples::check_tile(device)?;
        examples::check_attention(device)?;
        assert_eq!(device.fallbacks(), [""; 0]);
        Ok(())
    });
}

#[test]
fn tiles_multiply_on_mma_sync() {
    tiles_multiply("sm_89");
}

#[test]
fn tiles_multiply_on_mfma() {
    tiles_multiply("gfx942");
}

#[test]
fn tiles_multiply_on_wmma() {
    tiles_multiply("gfx1201");
}

fn a_users_pipeline_multiplies(chip: &str) {
    on(chip, |device| {
        assert!(examples::products::check_pipeline(device)?);
        examples::products::check_epilogue(device)?;
        assert_eq!(device.fallbacks(), [""; 0]);
        Ok(())
    });
}

#[test]
fn a_users_pipeline_multiplies_on_cuda() {
    a_users_pipeline_multiplies("sm_90a");
}

#[test]
fn a_users_pipeline_multiplies_on_hip() {
    a_users_pipeline_multiplies("gfx942");
}

const UNITS: usize = 128;

/// Each unit takes the running sum of its plane, from the unit at the other end of the cube.
#[cube(launch)]
fn mirror(output: &mut [f32], #[comptime] waits: bool) {
    let mut shared = Shared::<[f32]>::new_slice(UNITS);
    let unit = UNIT_POS as usize;
    let one = select(plane_all(UNIT_POS < 1000), 1.0f32, 0.0f32);
    shared[unit] = plane_inclusive_sum(one);
    if waits {
        sync_cube();
    }
    output[unit] = shared[UNITS - 1 - unit];
}

fn mirrored(device: &Device, waits: bool) -> lowbit::Result<Vec<f32>> {
    let client = device.client().unwrap();
    let handle = client.empty(4 * UNITS);
    // SAFETY: the handle holds that many values.
    let output = unsafe { BufferArg::from_raw_parts(handle.clone(), UNITS) };
    mirror::launch(client, CubeCount::new_single(), CubeDim::new_1d(UNITS as u32), output, waits);
    device.wrap(handle, DType::F32, Layout::dense([UNITS])?)?.to_vec()
}

fn a_missing_barrier_is_found(chip: &str, plane: usize) {
    finding_on(chip, Default::default(), "with no barrier since", |device| {
        let expected: Vec<_> = (0..UNITS).rev().map(|unit| (unit % plane + 1) as f32).collect();
        assert_eq!(mirrored(device, true)?, expected);
        assert!(mirrored(device, false).is_err());
        Ok(())
    });
}

#[test]
fn a_missing_barrier_is_found_on_cuda() {
    a_missing_barrier_is_found("sm_89", 32);
}

#[test]
fn a_missing_barrier_is_found_on_hip() {
    a_missing_barrier_is_found("gfx942", 64);
}
