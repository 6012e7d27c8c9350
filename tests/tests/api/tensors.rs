//! Views and transfers.

use crate::devices;
use lowbit::*;

#[test]
fn bytes_are_viewed_as_any_type_with_no_copy() -> Result<()> {
    for device in devices() {
        let bytes = device
            .tensor(&[0x00u8, 0x00, 0x80, 0x3F, 0x72, 0x40, 0x00, 0x00, 0, 0, 0, 0], [1, 12])?;
        let shapes = [DType::F32, DType::BF16, DType::E5M2Fnuz, DType::E3M2, DType::E2M1]
            .map(|dtype| bytes.view(dtype).unwrap().shape()[1]);
        assert_eq!(shapes, [3, 6, 12, 16, 24]);
        assert_eq!(bytes.view(DType::F32)?.to_vec::<f32>()?[0], 1.0);
        assert_eq!(bytes.view(DType::E4M3Fnuz)?.to_vec::<E4M3Fnuz>()?[5].to_f32(), 1.0);
        let pair = bytes.slice(1, 4..5)?.view(DType::E2M1)?;
        assert_eq!(pair.cast(DType::F32)?.to_vec::<f32>()?, [1.0, 6.0]);
        assert_eq!(pair.to_vec::<E2M1x2>()?[0].to_bits(), 0x72);
    }
    let (device, source) = (Device::offline(Target::WGSL), [0u8; 64]);
    device.tensor(&source, [4, 16])?.view(DType::BF16)?.transpose()?.slice(0, 1..3)?;
    assert_eq!(device.take_sources(), []);
    Ok(())
}

#[test]
fn narrow_scalars_are_packed_on_the_device() -> Result<()> {
    let values = [0.125, -7.5, 1.0, 2.25, -0.5].map(E2M3::from_f32);
    for device in devices() {
        let tensor = device.tensor(&values, [5])?;
        assert_eq!(tensor.to_bytes()?, [0xC1, 0x8F, 0x44, 0x24]);
        assert_eq!(tensor.to_vec::<E2M3>()?, values);
        assert_eq!(tensor.slice(0, 1..4)?.to_vec::<E2M3>()?, values[1..4]);
        assert_eq!(tensor.slice(0, 0..1)?.to_bytes()?, [0x01]);
    }
    Ok(())
}

#[test]
fn views_read_back_in_their_own_order() -> Result<()> {
    for device in devices() {
        let tensor = device.tensor(&[0u8, 1, 2, 3, 4, 5], [1, 2, 3])?;
        assert_eq!(tensor.permute(&[2, 0, 1])?.to_vec::<u8>()?, [0, 3, 1, 4, 2, 5]);
        assert_eq!(tensor.transpose()?.reshape([2, 3])?.slice(0, 1..2)?.to_vec::<u8>()?, [4, 2, 5]);
        assert_eq!(tensor.slice(2, 2..3)?.broadcast(&[1, 2, 2])?.to_vec::<u8>()?, [2, 2, 5, 5]);
    }
    Ok(())
}

#[test]
fn a_scalar_tensor_casts_and_quantizes() -> Result<()> {
    for device in devices() {
        let scalar = device.tensor(&[-3.0f32], [])?;
        assert_eq!(scalar.cast(DType::E2M1)?.to_bytes()?, [0x0D]);
        assert_eq!(
            scalar.quantize(Scheme::FP8_TENSOR)?.dequantize(DType::F32)?.to_vec::<f32>()?,
            [-3.0]
        );
    }
    Ok(())
}

#[test]
fn quantized_tensors_move_between_devices_whole() -> Result<()> {
    let [host, gpu] = devices();
    let values = lowbit_conformance::Random::new(1).normals(3 * 50);
    for scheme in [Scheme::NVFP4, Scheme::MXFP6] {
        let moved =
            host.tensor(&values, [3, 50])?.quantize(scheme)?.to_device(&gpu)?.to_device(&host)?;
        lowbit_conformance::expect_quantized(&moved, &values).unwrap();
    }
    Ok(())
}

#[test]
fn quantizing_takes_the_codes_and_scales_and_no_more() -> Result<()> {
    for (_, scheme) in Scheme::PRESETS {
        let quantized =
            Device::offline(Target::SM_90A).zeros(DType::BF16, [576, 1536])?.quantize(scheme)?;
        let allocated = quantized.codes().buffer().size() + quantized.scales().buffer().size();
        assert!(allocated <= quantized.size_bytes() + 256, "{scheme} takes {allocated}");
    }
    Ok(())
}

#[test]
fn a_product_writes_no_copy_of_its_weights() -> Result<()> {
    for (target, (_, scheme)) in [Target::WGSL, Target::SM_89]
        .into_iter()
        .flat_map(|target| Scheme::PRESETS.map(|preset| (target, preset)))
    {
        let device = Device::offline(target);
        let weights = device.zeros(DType::BF16, [1536, 500])?.quantize(scheme)?;
        let x = device.zeros(DType::BF16, [64, 500])?.quantize(Scheme::FP8_ROW)?;
        device.take_sources();
        x.matmul(&weights)?;
        let names: Vec<_> = device.take_sources().into_iter().map(|source| source.name).collect();
        assert!(
            names.len() == 1 && names[0].contains("product"),
            "{scheme} on {target} runs {names:?}"
        );
    }
    Ok(())
}
