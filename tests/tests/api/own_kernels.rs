//! Kernels that use only the public interface, on every device and model.

use crate::examples::{self, rmsnorm, swiglu};
use lowbit::*;
use lowbit_conformance::kernel_devices;
use lowbit_tests::MachineCode;

#[test]
fn swiglu_conforms_everywhere() -> Result<()> {
    examples::check_swiglu(&kernel_devices()?)
}

#[test]
fn rmsnorm_conforms_everywhere() -> Result<()> {
    examples::check_rmsnorm(&kernel_devices()?)
}

#[test]
fn a_tile_multiplies_on_every_matrix_instruction() -> Result<()> {
    assert!(examples::check_instruction(&kernel_devices()?)? >= 6);
    Ok(())
}

#[test]
fn views_read_and_write_runs_and_values_with_the_bits_of_the_built_in_operations() -> Result<()> {
    let device = Device::parse("wgpu")?;
    examples::vocabulary::check_runs(&device)?;
    examples::vocabulary::check_values(&device)
}

#[test]
fn tiles_multiply_with_no_matrix_instruction() -> Result<()> {
    let device = Device::parse("wgpu")?;
    examples::vocabulary::check_tiles(&device)?;
    let within_default_limits = device.modelling(Target::WGSL)?;
    examples::check_tile(&within_default_limits)?;
    assert!(!examples::products::check_pipeline(&device)?);
    examples::products::check_epilogue(&within_default_limits)?;
    examples::check_attention(&within_default_limits)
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
