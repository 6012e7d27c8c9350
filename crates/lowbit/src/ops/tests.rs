//! Lavapipe plays a hardware WebGPU adapter here. `tests/tests/simulated` covers CUDA and HIP.

use super::{cast, quantize};
use crate::backend::Device;
use crate::error::Result;
use crate::gpu::Gpu;
use crate::memory::DeviceKind;
use crate::ops::cast::CastWork;
use crate::ops::matmul::Matmul;
use crate::ops::quantize::QuantizeWork;
use crate::tensor::Tensor;
use lowbit_formats::{DType, Overflow, Scheme};
use lowbit_kernels::isa::Target;

fn as_hardware() -> Device {
    let client = Device::parse("wgpu").unwrap().client().unwrap().clone();
    Device::from_backend(Gpu::new("wgpu".into(), client, DeviceKind::Gpu))
}

/// A cast, a quantization, a dequantization and two products, and the path of the last.
fn work(device: &Device) -> Result<(Vec<Vec<u8>>, &'static str)> {
    let values: Vec<_> = (0..20 * 48).map(|i| [6.0, -3.0, 1.5, 0.0, 2.0][i % 5]).collect();
    let x = device.tensor::<f32>(&values, [20, 48])?.cast(DType::BF16)?;
    let (w, row) = (x.quantize(Scheme::MXFP4)?, x.slice(0, 0..1)?);
    let results = [w.dequantize(DType::F32)?, row.matmul(&w)?, x.matmul(&w)?];
    Ok((
        results.iter().map(Tensor::to_bytes).collect::<Result<_>>()?,
        Matmul::new(&x, &w).path()?.kernel,
    ))
}

#[test]
fn a_sample_takes_the_kernel_that_the_callers_tensor_does() -> Result<()> {
    let device = Device::offline(Target::SM_90A);
    let (gpu, target) = (device.launcher()?, Target::SM_90A);
    for (dtype, shape) in [
        (DType::F32, [3000, 4096]),
        (DType::BF16, [20, 70_001]),
        (DType::E2M3, [5, 48]),
        (DType::E4M3, [1, 3]),
    ] {
        let dense = device.zeros(dtype, shape)?;
        let views = [
            dense.transpose()?,
            dense.slice(1, 1..shape[1])?,
            dense.slice(0, 0..1)?,
            dense.reshape([dense.len()])?,
            dense,
        ];
        for view in &views {
            let cast = |input| {
                let overflow = Some(Overflow::Saturate);
                let work = CastWork {
                    input,
                    scaling: None,
                    to: DType::F16,
                    overflow,
                    seed: None,
                    pitch: input.layout().cols(),
                };
                cast::self_check::Cast::of(&work, target)
            };
            assert_eq!(cast(&cast::self_check::sample(view)?), cast(view), "{:?}", view.layout());
            for (_, scheme) in Scheme::PRESETS {
                let kernel = |input| {
                    QuantizeWork::new(input, scheme)
                        .map(|work| quantize::self_check::Quantize::of(gpu, &work, false, target))
                };
                assert_eq!(
                    kernel(&quantize::self_check::sample(view, scheme)?)?,
                    kernel(view)?,
                    "{:?}",
                    view.layout()
                );
            }
        }
    }
    Ok(())
}

#[test]
fn a_webgpu_adapter_checks_each_kernel_and_the_host_takes_over_from_those_that_fail() -> Result<()>
{
    let (device, expected) = (as_hardware(), work(&Device::host())?.0);
    assert_eq!(work(&device)?, (expected.clone(), "tiled"));
    assert_eq!(device.fallbacks(), [""; 0]);

    let verdicts = device.gpu()?.verdicts.as_ref().unwrap();
    assert_eq!(verdicts.lock().len(), 5);
    verdicts.lock().values_mut().for_each(|verdict| *verdict = Some("planted".into()));
    assert_eq!(work(&device)?, (expected, "host"));
    Ok(())
}
