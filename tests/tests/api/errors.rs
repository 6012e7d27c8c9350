//! Bad input gets an error that names the cause.

use crate::devices;
use lowbit::*;

#[track_caller]
pub fn refused<T: std::fmt::Debug, E: std::fmt::Display>(result: Result<T, E>, cause: &str) {
    let message = result.map_err(|error| error.to_string()).unwrap_err();
    assert!(message.contains(cause) && !message.contains('\n'), "{message}");
}

#[test]
fn shapes_that_do_not_fit_are_named() -> Result<()> {
    for device in devices() {
        let zeros = |shape: &[usize]| device.zeros(DType::F32, shape).unwrap();
        let (a, b) = (zeros(&[2, 8]), zeros(&[3, 8]));
        refused(device.tensor(&[0.0f32; 5], [2, 3]), "takes 6 values, but 5");
        refused(device.tensor_from_bytes(&[0; 5], DType::E2M1, [12]), "takes 6 bytes, but 5");
        refused(device.zeros(DType::F32, [usize::MAX, 2]), "too large");
        refused(a.matmul(&zeros(&[3, 9])), "K, are 8 and 9");
        refused(a.matmul(&zeros(&[8])), "B [..., N, K]");
        refused(zeros(&[2, 2, 8]).matmul(&zeros(&[3, 2, 8])), "do not broadcast");
        refused(Matmul::new(&a, &b).bias(&zeros(&[2])).run(), "bias has shape [2], but N is 3");
        refused(Matmul::new(&a, &b).plus(0.0, &zeros(&[3, 2])).run(), "C has shape [3, 2]");
        refused(a.reshape([5]), "cannot reshape");
        refused(a.slice(1, 4..9), "4..9 is not a range of axis 1");
        refused(a.permute(&[0, 0]), "not an order");
        refused(a.view(DType::E2M3), "not whole rows of e2m3");
        refused(zeros(&[]).quantize(Scheme::MXFP4), "at least one axis");
    }
    Ok(())
}

#[test]
fn types_that_do_not_fit_are_named() -> Result<()> {
    let device = Device::host();
    let (floats, bytes) = (device.zeros(DType::F32, [2, 8])?, device.zeros(DType::U8, [2, 8])?);
    refused(bytes.cast(DType::F32), "not u8");
    refused(floats.to_vec::<bf16>(), "must be f32, not bf16");
    refused(floats.cast(DType::E8M0)?.quantize(Scheme::FP8_ROW), "not e8m0");
    refused(Matmul::new(&floats, &floats).output(DType::E4M3).run(), "f32, f16 or bf16, not e4m3");
    refused(floats.quantize(Scheme::FP8_ROW)?.dequantize(DType::E5M2), "not e5m2");
    refused(floats.quantize(Scheme::FP8_ROW)?.transcode(DType::E5M2Fnuz), "same field widths");
    Ok(())
}

#[test]
fn a_scheme_that_makes_no_sense_says_which_part() {
    let tile = |rows, cols| Block::Tile { rows, cols };
    refused(Scheme::MXFP8.with_element(DType::BF16), "bf16 cannot be a scheme's element");
    refused(Scheme::MXFP8.with_element(DType::E8M0), "e8m0 cannot be");
    refused(Scheme::new(DType::E4M3, tile(1, 48), Scale::F32), "1x48");
    refused(Scheme::new(DType::E4M3, tile(0, 32), Scale::F32), "0x32");
    refused(
        Scheme::new(DType::E2M1, Block::Row, Scale::E8M0(ScaleRule::Floor)),
        "e8m0 scales need blocks",
    );
    refused(Scheme::NVFP4.with_rule(ScaleRule::Ceil), "nvfp4 has E4M3 scales");
    refused("mxfp5".parse::<Scheme>(), "expected one of fp8-tensor");
}

#[test]
fn scales_whose_blocks_disagree_with_their_codes_are_refused() -> Result<()> {
    let values = Device::host().zeros(DType::F32, [4, 64])?;
    let (mx, nv) = (values.quantize(Scheme::MXFP4)?, values.quantize(Scheme::NVFP4)?);
    refused(
        Quantized::from_parts(Scheme::MXFP4, mx.codes(), nv.scales(), None),
        "scales of shape [4, 2], not [4, 4]",
    );
    refused(
        Quantized::from_parts(Scheme::MXFP4, mx.codes(), &mx.scales().transpose()?, None),
        "not [2, 4]",
    );
    refused(
        Quantized::from_parts(Scheme::NVFP4, nv.codes(), nv.scales(), None),
        "needs one whole-tensor scale",
    );
    refused(
        Quantized::from_parts(Scheme::MXFP8, mx.codes(), mx.scales(), None),
        "codes must be e4m3, not e2m1",
    );
    refused(
        Quantize::new(&values, Scheme::MXFP4).scales(mx.scales(), None).run_both_ways(),
        "fit one axis",
    );
    Ok(())
}

#[test]
fn operands_on_different_devices_are_refused() -> Result<()> {
    let [a, b] = devices().map(|device| device.zeros(DType::F32, [2, 8]).unwrap());
    refused(a.matmul(&b), "different devices: host and wgpu:0");
    refused(Matmul::new(&b, &b).plus(1.0, &a.slice(1, 0..2)?).run(), "different devices");
    Ok(())
}

#[test]
fn an_allocation_past_the_limit_is_refused_and_the_device_still_works() -> Result<()> {
    let [host, gpu] = devices();
    let limit = gpu.info().max_buffer_bytes as usize;
    refused(
        gpu.zeros(DType::U8, [limit + 1]),
        &format!("bytes in one buffer is past the limit of {limit} on wgpu:0"),
    );
    for (device, cause) in [(host, "out of memory"), (gpu, "past the limit")] {
        let one = device.tensor(&[1.0f32], [1])?;
        refused(one.broadcast(&[1 << 23, 1 << 24])?.cast(DType::BF16), cause);
        refused(one.broadcast(&[1 << 23, 1 << 24])?.quantize(Scheme::FP8_TENSOR), cause);
        assert_eq!(one.cast(DType::E4M3)?.to_bytes()?, [0x38]);
    }
    Ok(())
}
