//! The manual's example kernels, and the checks of their results.

#[allow(dead_code, reason = "its `main`")]
#[path = "../../../crates/lowbit/examples/attention.rs"]
pub mod attention;
#[allow(dead_code, reason = "its `main`")]
#[path = "../../../crates/lowbit/examples/rmsnorm.rs"]
pub mod rmsnorm;
#[allow(dead_code, reason = "its `main`")]
#[path = "../../../crates/lowbit/examples/swiglu.rs"]
pub mod swiglu;
#[allow(dead_code, reason = "its `main`")]
#[path = "../../../crates/lowbit/examples/tile.rs"]
pub mod tile;

mod instruction;
pub mod products;
pub mod vocabulary;

use lowbit::*;
use lowbit_conformance::{Random, expect_quantized_near};

const SHAPE: [usize; 2] = [37, 200];

pub fn check_swiglu(devices: &[Device]) -> Result<()> {
    let (gate, up) = (Random::new(1).normals(37 * 200), Random::new(2).normals(37 * 200));
    let silu = |x: f64| x / (1.0 + (-x).exp());
    let expected: Vec<_> = gate
        .iter()
        .zip(&up)
        .map(|(&gate, &up)| (silu(gate.into()) * f64::from(up)) as f32)
        .collect();
    for device in devices {
        let (gate, up) = (device.tensor(&gate, SHAPE)?, device.tensor(&up, SHAPE)?);
        for result in [
            swiglu::swiglu::<E2M1>(&gate, &up, Scheme::MXFP4)?,
            swiglu::swiglu::<E4M3Fnuz>(&gate, &up, Scheme::FP8_GROUP)?,
        ] {
            expect_quantized_near(&result, &expected, 1e-5)
                .unwrap_or_else(|failure| panic!("{device}: {failure}"));
            assert!(
                expect_quantized_near(
                    &result,
                    &expected.iter().map(|value| value * 1.1).collect::<Vec<_>>(),
                    1e-5
                )
                .is_err()
            );
        }
    }
    Ok(())
}

pub fn check_rmsnorm(devices: &[Device]) -> Result<()> {
    let (x, weight) = (Random::new(3).normals(37 * 200), Random::new(4).normals(200));
    let normalise = |row: &[f32]| {
        let rms =
            (row.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>() / 200.0 + 1e-5).sqrt();
        row.iter()
            .zip(&weight)
            .map(|(&value, &weight)| (f64::from(value) / rms) as f32 * weight)
            .collect::<Vec<_>>()
    };
    let expected: Vec<_> = x.chunks(200).flat_map(normalise).collect();
    for device in devices {
        let result = rmsnorm::rmsnorm::<E4M3>(
            &device.tensor(&x, SHAPE)?,
            &device.tensor(&weight, [200])?,
            1e-5,
        )?;
        expect_quantized_near(&result, &expected, 1e-5)
            .unwrap_or_else(|failure| panic!("{device}: {failure}"));
    }
    Ok(())
}

pub fn check_tile(device: &Device) -> Result<()> {
    let (x, w) = (Random::new(5).integers(70 * 96, 4), Random::new(6).integers(130 * 96, 4));
    let dot = |i: usize| (0..96).map(|k| x[i / 130 * 96 + k] * w[i % 130 * 96 + k]).sum::<f32>();
    let upload = |values: &[f32], scheme| {
        Device::host().tensor(values, [values.len() / 96, 96])?.quantize(scheme)?.to_device(device)
    };
    let (codes, weights) = (upload(&x, Scheme::MXFP8)?, upload(&w, Scheme::MXFP4)?);
    let product = tile::product::<E4M3, E2M1>(&codes, &weights)?.to_vec::<f32>()?;
    assert!(product == (0..70 * 130).map(dot).collect::<Vec<_>>(), "{device}");
    Ok(())
}

pub fn check_attention(device: &Device) -> Result<()> {
    let error = attention::largest_error::<E2M1>(device, Scheme::NVFP4)?;
    assert!(error < 1e-4, "{device}: {error}");
    Ok(())
}

/// Gives how many of the devices have a matrix instruction.
pub fn check_instruction(devices: &[Device]) -> Result<usize> {
    let (x, w) = (Random::new(5).integers(16 * 64, 7), Random::new(6).integers(16 * 64, 7));
    let dot = |i: usize| (0..64).map(|k| x[i / 16 * 64 + k] * w[i % 16 * 64 + k]).sum::<f32>();
    let mut multiplied = 0;
    for device in devices {
        let upload = |values: &[f32]| device.tensor(values, [16, 64])?.cast(DType::BF16);
        if let Some(product) = instruction::multiply(&upload(&x)?, &upload(&w)?)? {
            assert_eq!(product.to_vec::<f32>()?, (0..256).map(dot).collect::<Vec<_>>(), "{device}");
            multiplied += 1;
        }
    }
    Ok(multiplied)
}
