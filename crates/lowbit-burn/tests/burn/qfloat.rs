use crate::*;
use burn::tensor::DType;
use burn::tensor::quantization::{QuantScheme, QuantValue, ScaleDtype};
use lowbit_burn::{QuantizedTensor, matmul, quantize};
use lowbit_conformance::expect_quantized;

fn of(value: QuantValue) -> QuantScheme {
    QuantScheme::default().with_value(value)
}

#[test]
fn burns_tensors_mean_the_same_here_and_can_be_multiplied() {
    let (x, w) = (random([3, 96], 1, &gpu()), random([16, 96], 2, &gpu()));
    for value in [QuantValue::E4M3, QuantValue::E5M2, QuantValue::E2M1] {
        for scheme in [of(value), of(value).per_block([32], ScaleDtype::F32)] {
            let theirs = w.clone().quantize_dynamic(&scheme);
            let expected = values(&theirs.clone().dequantize());
            let ours = QuantizedTensor::from_burn(theirs).unwrap();
            assert_eq!(values(&ours.dequantize(DType::F32).unwrap()), expected, "{scheme:?}");
            let y = matmul(x.clone(), &ours).unwrap();
            assert_product(&values(&y), &values(&x), &expected, 96, &[]);
            assert_eq!(values(&ours.to_burn().unwrap().dequantize()), expected);
        }
    }
}

#[test]
fn transposed_and_ragged_tensors_of_burns_are_repacked() {
    let theirs = random([24, 40], 3, &gpu()).quantize_dynamic(&of(QuantValue::E2M1));
    let expected = theirs.clone().dequantize();
    for (theirs, expected) in
        [(theirs.clone().transpose(), expected.clone().transpose()), (theirs, expected)]
    {
        let ours = QuantizedTensor::from_burn(theirs).unwrap();
        assert_eq!(values(&ours.dequantize(DType::F32).unwrap()), values(&expected));
        assert_eq!(values(&ours.to_burn().unwrap().dequantize()), values(&expected));
    }
}

#[test]
fn our_tensors_mean_the_same_to_burn() {
    let w = random([128, 128], 4, &gpu());
    for scheme in [Scheme::FP8_TENSOR, Scheme::FP8_ROW, Scheme::FP8_GROUP, Scheme::FP8_BLOCK] {
        let theirs = quantize(w.clone(), scheme).unwrap().to_burn().unwrap();
        assert_eq!(values(&theirs.dequantize()), rounded(&w, scheme), "{scheme}");
    }
}

/// Burn's WGSL kernels cannot read one-byte scales, so these go through its own serialisation.
#[test]
fn one_byte_scales_survive_burns_saving_and_loading() {
    let w = random([6, 96], 5, &gpu());
    for scheme in [Scheme::MXFP8, Scheme::MXFP4, Scheme::NVFP4] {
        let data = quantize(w.clone(), scheme).unwrap().to_burn().unwrap().into_data();
        let back = QuantizedTensor::from_burn(Tensor::<2>::from_data(data, &gpu())).unwrap();
        assert_eq!(back.scheme(), scheme);
        expect_quantized(&back.to_lowbit().unwrap(), &values(&w)).unwrap();
    }
}

#[test]
fn what_has_no_equal_is_refused() {
    let w = random([32, 320], 6, &gpu());
    let import = |tensor| QuantizedTensor::from_burn(tensor);
    assert_refused(import(w.clone()), &["f32 is not quantized"]);
    assert_refused(import(w.clone().quantize_dynamic(&of(QuantValue::Q8S))), &["Q8S"]);
    let blocks = of(QuantValue::E4M3).per_block([32], ScaleDtype::F32);
    assert_refused(import(w.clone().quantize_dynamic(&blocks).transpose()), &["transpose it"]);
    let on_flex = random([32, 32], 6, &Device::flex()).quantize_dynamic(&of(QuantValue::E4M3));
    assert_refused(import(on_flex), &["Flex", "integers"]);

    let export = |scheme| quantize(w.clone(), scheme).unwrap().to_burn();
    assert_refused(export(Scheme::MXFP6), &["no e2m3"]);
    assert_refused(export(Scheme::FP8_ROW), &["255"]);
    assert_refused(export(Scheme::FP8_GROUP), &["whole words and blocks", "[32, 320]"]);
}
