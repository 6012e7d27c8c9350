//! Kernels that use only the public interface, on every device and model.

#[allow(dead_code, reason = "its `main`")]
#[path = "../../../crates/lowbit/examples/rmsnorm.rs"]
mod rmsnorm;
#[allow(dead_code, reason = "its `main`")]
#[path = "../../../crates/lowbit/examples/swiglu.rs"]
mod swiglu;
#[allow(dead_code, reason = "its `main`")]
#[path = "../../../crates/lowbit/examples/tile.rs"]
mod tile;

use lowbit::*;
use lowbit_conformance::{Random, expect_quantized_near, kernel_devices};
use lowbit_tests::MachineCode;

const SHAPE: [usize; 2] = [37, 200];

#[test]
fn swiglu_conforms_everywhere() -> Result<()> {
    let (gate, up) = (Random::new(1).normals(37 * 200), Random::new(2).normals(37 * 200));
    let silu = |x: f64| x / (1.0 + (-x).exp());
    let expected: Vec<_> = gate
        .iter()
        .zip(&up)
        .map(|(&gate, &up)| (silu(gate.into()) * f64::from(up)) as f32)
        .collect();
    for device in kernel_devices()? {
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

#[test]
fn rmsnorm_conforms_everywhere() -> Result<()> {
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
    for device in kernel_devices()? {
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

#[test]
fn a_tile_multiplies_on_every_matrix_instruction() -> Result<()> {
    let (x, w) = (Random::new(5).integers(16 * 64, 7), Random::new(6).integers(16 * 64, 7));
    let dot = |i: usize| (0..64).map(|k| x[i / 16 * 64 + k] * w[i % 16 * 64 + k]).sum::<f32>();
    let mut multiplied = 0;
    for device in kernel_devices()? {
        let upload = |values: &[f32]| device.tensor(values, [16, 64])?.cast(DType::BF16);
        if let Some(product) = tile::multiply(&upload(&x)?, &upload(&w)?)? {
            assert_eq!(product.to_vec::<f32>()?, (0..256).map(dot).collect::<Vec<_>>(), "{device}");
            multiplied += 1;
        }
    }
    assert!(multiplied >= 6);
    Ok(())
}

#[test]
fn one_source_gets_each_vendors_instructions() -> Result<()> {
    for (target, instruction) in
        [(Target::SM_89, "F2FP.SATFINITE.E4M3"), (Target::GFX1201, "v_cvt_pk_fp8_f32")]
    {
        let device = Device::offline(target);
        let x = device.zeros(DType::BF16, [64, 4096])?;
        swiglu::swiglu::<E4M3>(&x, &x, Scheme::MXFP8)?;
        rmsnorm::rmsnorm::<E4M3>(&x, &device.zeros(DType::BF16, [4096])?, 1e-5)?;
        let codes: Vec<_> = device
            .take_sources()
            .iter()
            .map(|source| MachineCode::compile(&source.text, target))
            .collect();
        assert!(
            codes.len() == 2
                && codes.iter().all(|code| code.count(instruction) > 0 && code.spilled == 0),
            "{target}"
        );
    }
    Ok(())
}

#[test]
fn what_cannot_be_fused_is_a_typed_error() -> Result<()> {
    let [host, gpu] = crate::devices().map(|device| device.zeros(DType::F32, [2, 40_000]).unwrap());
    assert!(matches!(
        swiglu::swiglu::<E4M3>(&host, &host, Scheme::MXFP8),
        Err(Error::Unsupported { .. })
    ));
    assert!(matches!(rmsnorm::rmsnorm::<E4M3>(&host, &host, 1e-5), Err(Error::Unsupported { .. })));
    assert!(matches!(
        swiglu::swiglu::<E4M3>(&gpu, &host, Scheme::MXFP8),
        Err(Error::MixedDevices(..))
    ));
    assert!(matches!(swiglu::swiglu::<f32>(&gpu, &gpu, Scheme::MXFP8), Err(Error::Scheme(_))));
    for scheme in [Scheme::FP8_TENSOR, Scheme::FP8_ROW, Scheme::NVFP4] {
        assert!(
            matches!(swiglu::swiglu::<E4M3>(&gpu, &gpu, scheme), Err(Error::Scales(_))),
            "{scheme}"
        );
    }
    Ok(())
}
