//! No result is read here, so under fusion these errors cannot come from running anything.

use crate::*;
use burn::nn::LinearConfig;
use burn::tensor::DType;
use burn::tensor::quantization::QuantScheme;
use lowbit_burn::{Fp8Linear, QuantizedLinear, Recipe, matmul, quantize};

#[test]
fn wrong_shapes_are_named_at_the_call_and_the_device_goes_on() {
    for device in devices() {
        let linear = LinearConfig::new(64, 8).init(&device);
        let layer = QuantizedLinear::from_linear(&linear, Scheme::MXFP4).unwrap();
        let x = random([2, 63], 1, &device);
        assert_refused(layer.try_forward(x.clone()), &["[2, 63]", "[8, 64]"]);
        let fp8 = Fp8Linear::new(linear, Recipe::row());
        assert_refused(fp8.try_forward(x.clone()), &["[2, 63]", "64"]);
        let batched = quantize(random([3, 8, 63], 2, &device), Scheme::MXFP4).unwrap();
        assert_refused(matmul(x, &batched), &["more axes"]);
        assert_refused(matmul(random([2, 1, 63], 3, &device), &batched), &["do not broadcast"]);
        assert_eq!(values(&layer.forward(random([2, 64], 4, &device))).len(), 16);
    }
}

#[test]
fn wrong_types_are_named_at_the_call() {
    let x = random([2, 64], 1, &Device::flex());
    assert_refused(quantize(x.clone().cast(DType::F64), Scheme::MXFP4), &["not f64"]);
    let theirs = x.clone().quantize_dynamic(&QuantScheme::default());
    assert_refused(quantize(theirs, Scheme::MXFP4), &["the input of quantize", "not qfloat"]);
    assert_refused(quantize(x, Scheme::MXFP4).unwrap().dequantize(DType::I32), &["not i32"]);
}

#[test]
fn mixed_devices_are_named_at_the_call() {
    let [flex, gpu] = devices().map(|device| random([2, 64], 1, &device));
    let api = if format!("{:?}", gpu.device()).contains("Cuda") { "Cuda" } else { "Wgpu" };
    let weights = quantize(gpu, Scheme::MXFP4).unwrap();
    assert_refused(matmul(flex, &weights), &["different devices", "Flex", api]);
}

#[test]
fn a_result_too_large_for_the_device_is_refused_at_the_call() {
    let tall = random([1 << 16, 32], 1, &gpu());
    let weights = quantize(tall.clone(), Scheme::MXFP4).unwrap();
    assert_refused(matmul(tall, &weights), &["past the limit"]);
}

#[test]
#[should_panic(expected = "their last axes, K, are 63 and 64")]
fn forward_panics_with_the_cause_as_burns_layers_do() {
    let layer = QuantizedLinear::zeros(&LinearConfig::new(64, 8), Scheme::MXFP4, &gpu()).unwrap();
    layer.forward(random([2, 63], 1, &gpu()));
}
