use crate::*;
use burn::nn::LinearConfig;
use burn::store::ModuleRecord;
use burn::tensor::DType;
use lowbit_burn::checkpoint::Checkpoint;
use lowbit_burn::{Fp8Linear, QuantizedLinear, QuantizedTensor, Recipe, lowbit, quantize};
use serde_json::json;

fn layer(scheme: Scheme, device: &Device) -> QuantizedLinear {
    QuantizedLinear::from_linear(&LinearConfig::new(150, 21).init(device), scheme).unwrap()
}

fn stored(layer: &QuantizedLinear) -> (Vec<f32>, Vec<f32>) {
    let weights = layer.weight.dequantize(DType::F32).unwrap();
    (values(&weights), values(&layer.bias.as_ref().unwrap().val()))
}

#[test]
fn a_quantized_layer_computes_what_its_rounded_weights_do() {
    for device in devices() {
        let (linear, x) =
            (LinearConfig::new(150, 21).init(&device), random([2, 3, 150], 1, &device));
        let w = rounded(&linear.weight.val().transpose(), Scheme::NVFP4);
        let bias = values(&linear.bias.as_ref().unwrap().val());
        let layer = QuantizedLinear::from_linear(&linear, Scheme::NVFP4).unwrap();
        assert_product(&values(&layer.forward(x.clone())), &values(&x), &w, 150, &bias);
        let y = layer.with_activations(Scheme::FP8_ROW).forward(x.clone());
        assert_product(&values(&y), &rounded(&x, Scheme::FP8_ROW), &w, 150, &bias);
    }
}

#[test]
fn records_and_moves_carry_a_layer_between_backends() {
    let [flex, gpu] = devices();
    for scheme in [Scheme::FP8_BLOCK, Scheme::MXFP6, Scheme::NVFP4] {
        for (from, to) in [(&flex, &gpu), (&gpu, &flex)] {
            let saved = layer(scheme, from);
            let bytes = saved.clone().into_record().into_bytes().unwrap();
            let record = ModuleRecord::from_bytes(bytes).unwrap().cast_to_module_dtype();
            let empty = QuantizedLinear::zeros(&LinearConfig::new(150, 21), scheme, to).unwrap();
            for moved in [empty.try_load_record(record).unwrap(), saved.clone().to_device(to)] {
                assert_eq!((moved.devices(), stored(&moved)), (vec![to.clone()], stored(&saved)));
            }
        }
    }
}

#[test]
fn a_record_of_another_format_or_shape_is_refused() {
    let device = Device::flex();
    let load = |scheme, inputs| {
        let empty =
            QuantizedLinear::zeros(&LinearConfig::new(inputs, 21), scheme, &device).unwrap();
        empty.try_load_record(layer(Scheme::FP8_ROW, &device).into_record())
    };
    assert!(load(Scheme::FP8_ROW, 150).is_ok());
    let other = Scheme::FP8_ROW.with_element(lowbit::DType::E5M2).unwrap();
    assert_refused(load(other, 150), &["lowbit1_e5m2_row_f32_21x150"]);
    // Padded rows of 149 and of 150 take the same words.
    assert_refused(load(Scheme::FP8_ROW, 149), &["21x149"]);
}

/// Users' records hold these names and words, so neither may change.
#[test]
fn version_one_of_the_record_opens() {
    #[derive(Module, Debug)]
    struct Parts {
        codes: burn::module::Param<Tensor<1, Int>>,
        scales: burn::module::Param<Tensor<1, Int>>,
        global: Option<burn::module::Param<Tensor<1, Int>>>,
    }
    #[derive(Module, Debug)]
    struct Written {
        lowbit1_e4m3_row_f32_2x2: Parts,
        lowbit1_e2m3_1x32_e8m0_2x2: Parts,
        lowbit1_e2m1_1x16_e4m3_2x2: Parts,
    }
    let device = Device::flex();
    let param = |words: &[u32]| {
        let tensor = Tensor::from_data(words, (&device, DType::U32));
        burn::module::Param::initialized(burn::module::ParamId::new(), tensor)
    };
    let parts = |rows: [u32; 2], pitch: usize, scales: &[u32], global: Option<f32>| Parts {
        codes: param(&rows.map(|first| [vec![first], vec![0; pitch - 1]].concat()).concat()),
        scales: param(scales),
        global: global.map(|global| param(&[global.to_bits()])),
    };
    // Each holds codes of 1, 2; -1, 0.5, with scales of 2 and 4 for its rows.
    let written = Written {
        lowbit1_e4m3_row_f32_2x2: parts([0x4038, 0x30B8], 4, &[0x4000_0000, 0x4080_0000], None),
        lowbit1_e2m3_1x32_e8m0_2x2: parts(
            [0x10 << 6 | 0x08, 0x04 << 6 | 0x28],
            12,
            &[0x8180],
            None,
        ),
        lowbit1_e2m1_1x16_e4m3_2x2: parts([0x42, 0x1A], 4, &[0x4038], Some(2.0)),
    };
    for scheme in [Scheme::FP8_ROW, Scheme::MXFP6, Scheme::NVFP4] {
        let empty = QuantizedTensor::zeros([2, 2], scheme, &device).unwrap();
        let loaded =
            empty.try_load_record(written.clone().into_record().allow_unused(true)).unwrap();
        assert_eq!(values(&loaded.dequantize(DType::F32).unwrap()), [2.0, 4.0, -4.0, 2.0]);
    }
}

#[test]
fn weights_take_their_packed_size() {
    let w = random([256, 1024], 2, &Device::flex());
    for (scheme, bits) in [(Scheme::MXFP8, 8.25), (Scheme::MXFP6, 6.25), (Scheme::MXFP4, 4.25)] {
        let quantized = quantize(w.clone(), scheme).unwrap();
        assert_eq!(quantized.size_bytes() as f64, 256.0 * 1024.0 * bits / 8.0);
        let record = quantized.clone().into_record().into_bytes().unwrap();
        assert!(record.len() < quantized.size_bytes() + 1024);
    }
}

#[test]
fn a_layer_loads_from_a_checkpoint_with_bf16_scales_and_a_bias() {
    let header = json!({
        "up.weight": {"dtype": "F8_E4M3", "shape": [2, 3], "data_offsets": [8, 14]},
        "up.weight_scale": {"dtype": "BF16", "shape": [2, 1], "data_offsets": [0, 4]},
        "up.bias": {"dtype": "BF16", "shape": [2], "data_offsets": [4, 8]},
    })
    .to_string();
    // Scales of 2 and 4, a bias of 1 and -1, and codes of 1, 2, 0; -1, 0.5, 1.
    let data = [0, 0x40, 0x80, 0x40, 0x80, 0x3F, 0x80, 0xBF, 0x38, 0x40, 0, 0xB8, 0x30, 0x38];
    let file = tempfile::NamedTempFile::new().unwrap();
    let length = (header.len() as u64).to_le_bytes();
    std::fs::write(&file, [&length, header.as_bytes(), &data].concat()).unwrap();
    let checkpoint = Checkpoint::open(&file).unwrap();
    let contents = checkpoint.contents().unwrap();
    for device in devices() {
        let layer = QuantizedLinear::from_checkpoint(&contents, "up", &device).unwrap();
        let y = layer.forward(Tensor::<2>::from_data([[1.0, 10.0, 100.0]], &device));
        assert_eq!(values(&y), [43.0, 415.0]);
        let missing = QuantizedLinear::from_checkpoint(&contents, "down", &device);
        assert_refused(missing, &["down.weight", "does not exist"]);
    }
}

#[test]
fn an_fp8_layer_and_burns_load_each_others_records() {
    let new = || LinearConfig::new(8, 4).init(&Device::flex());
    let plain = new();
    let fp8 = Fp8Linear::new(new(), Recipe::mx()).load_record(plain.clone().into_record());
    let back = new().load_record(fp8.into_record());
    assert_eq!(values(&back.weight.val()), values(&plain.weight.val()));
}
