//! Products with a quantized result: what they launch, and what they refuse.

use lowbit::{Activation, DType, Device, Error, Matmul, Quantized, Result, Scheme, Target};
use lowbit_tests::MachineCode;

#[test]
fn a_large_product_quantizes_in_its_own_kernel_without_spills() -> Result<()> {
    for target in [Target::SM_89, Target::SM_90A, Target::GFX942] {
        let device = Device::offline(target);
        let x = device.zeros(DType::BF16, [4096, 4096])?;
        let w = x.quantize(Scheme::MXFP4)?;
        device.take_sources();
        Matmul::new(&x, &w).activation(Activation::Silu).quantize(Scheme::MXFP8).run().map(drop)?;
        let sources = device.take_sources();
        assert_eq!(sources.len(), 1, "{target}");
        assert_eq!(MachineCode::compile(&sources[0].text, target).spilled, 0, "{target}");
    }
    Ok(())
}

#[test]
fn a_scale_that_spans_rows_comes_from_the_caller_once() -> Result<()> {
    let host = Device::host();
    let x = host.tensor(&[1.0f32; 64], [2, 32])?;
    let into = |scheme| Matmul::new(&x, &x).quantize(scheme);
    for scheme in [Scheme::NVFP4, Scheme::FP8_TENSOR, Scheme::FP8_BLOCK] {
        assert!(matches!(into(scheme).run(), Err(Error::Scales(_))), "{scheme}");
        let bare = host.run(into(scheme).op(), &into(scheme).operands());
        assert!(matches!(bare, Err(Error::Scales(_))), "{scheme}");
        let mut rows = Quantized::zeros_with_amax(&host, scheme, [2, 2], 32.0)?;
        assert!(matches!(into(scheme).amax(32.0).run_into(rows.output()?), Err(Error::Scales(_))));
        let beyond = into(scheme).amax(1.0).run()?.dequantize(DType::F32)?.to_vec::<f32>()?;
        assert!(beyond.iter().all(|value| value.is_nan()), "{scheme}: {beyond:?}");
    }
    assert!(matches!(into(Scheme::MXFP8).amax(1.0).run(), Err(Error::Scales(_))));
    let narrowed = Matmul::new(&x, &x).output(DType::BF16).quantize(Scheme::MXFP8).run();
    assert!(matches!(narrowed, Err(Error::Type { .. })));
    Ok(())
}

#[test]
fn a_single_row_and_an_empty_result_are_quantized() -> Result<()> {
    for device in crate::devices() {
        let (x, w) = (device.tensor(&[1.0f32; 32], [32])?, device.tensor(&[0.5f32; 96], [3, 32])?);
        let row = Matmul::new(&x, &w).quantize(Scheme::MXFP4).run()?;
        assert_eq!(row.dequantize(DType::F32)?.to_vec::<f32>()?, [16.0; 3]);
        let none = device.zeros(DType::F32, [0, 32])?;
        assert_eq!(Matmul::new(&none, &w).quantize(Scheme::MXFP4).run()?.shape(), [0, 3]);
    }
    Ok(())
}
