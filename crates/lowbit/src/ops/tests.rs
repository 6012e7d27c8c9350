//! Lavapipe plays a hardware WebGPU adapter here. `tests/tests/simulated` covers CUDA and HIP.

use super::cast::Cast;
use super::matmul::Matmul;
use crate::backend::Device;
use crate::error::Result;
use crate::gpu::Gpu;
use crate::memory::DeviceKind;
use crate::tensor::Tensor;
use lowbit_formats::{DType, Scheme};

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

#[test]
fn the_host_takes_over_a_write_into_rows_and_leaves_the_others_alone() -> Result<()> {
    let device = as_hardware();
    let row = device.tensor(&[2.0f32; 8], [1, 8])?;
    let prepare = || Cast::new(&row, DType::E4M3).prepare();
    let mut cache = device.tensor_from_bytes(&[0x38; 24], DType::E4M3, [3, 8])?;
    prepare()?.run(&[(&row).into()], &mut [cache.rows_mut(0..1)?])?;

    let verdicts = device.gpu()?.verdicts.as_ref().unwrap();
    verdicts.lock().values_mut().for_each(|verdict| *verdict = Some("planted".into()));
    prepare()?.run(&[(&row).into()], &mut [cache.rows_mut(2..3)?])?;
    assert_eq!(cache.to_bytes()?, [[0x40; 8], [0x38; 8], [0x40; 8]].concat());
    assert_eq!(device.fallbacks(), ["planted"]);
    Ok(())
}
