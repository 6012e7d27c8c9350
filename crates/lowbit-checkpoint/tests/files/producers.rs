//! The layouts of DeepSeek V4, Quark, MLX and ModelOpt, with values worked out by hand.

use crate::reading::{PAIR, bare, fp8};
use crate::writing::json_at;
use crate::*;

fn in_model(config: Value, tensors: &[Stored]) -> Result<Vec<f32>> {
    values(&Scratch::new().model(config, tensors), "a.weight")
}

fn deepseek(side: usize) -> Value {
    json!({"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [side, side]})
}

#[test]
fn deepseek_v4_has_fp8_layers_and_fp4_experts() -> Result<()> {
    let dense = |dtype, bytes| [fp8(&[2, 256]), ("a.scale", dtype, &[1, 2][..], bytes)];
    for tensors in [
        dense("F8_E8M0", vec![126, 129]),
        dense("U8", vec![126, 129]),
        dense("F32", singles(&[0.5, 4.0])),
    ] {
        assert_eq!(in_model(deepseek(128), &tensors)?[383..385], [0.75, 6.0]);
    }
    let small = [fp8(&[64, 32]), ("a.scale", "F8_E8M0", &[2, 1], vec![126, 129])];
    assert_eq!(in_model(deepseek(32), &small)?[1023..1025], [0.75, 6.0]);

    let expert = |scales, shape: &'static [usize]| -> [Stored; 2] {
        let exponents = [127, 128][..shape[1]].to_vec();
        [("a.weight", "I8", &[1, 32], vec![PAIR; 32]), (scales, "F8_E8M0", shape, exponents)]
    };
    for scales in ["a.scale", "a.weight_scale_inv"] {
        assert_eq!(
            in_model(deepseek(128), &expert(scales, &[1, 2]))?[30..34],
            [0.5, -6.0, 1.0, -12.0]
        );
    }

    // E8M0 marks the layout where there is no config, and a float `scale` does not.
    assert_eq!(bare(&expert("a.scale", &[1, 2]), "a.weight")?[31..33], [-6.0, 1.0]);
    assert_refused(
        bare(&dense("F32", singles(&[0.5, 4.0])), "a.weight"),
        &["ambiguous", "a.scale"],
    );
    // One scale for 32 bytes is MXINT8.
    assert_refused(bare(&expert("a.scale", &[1, 1]), "a.weight"), &["does not fit"]);
    Ok(())
}

#[test]
fn the_method_mxfp8_has_exponents_in_weight_scale_inv() -> Result<()> {
    let config = || json!({"quant_method": "mxfp8"});
    let tensors = [fp8(&[2, 64]), ("a.weight_scale_inv", "U8", &[2, 2], vec![126, 127, 128, 129])];
    let w = in_model(config(), &tensors)?;
    assert_eq!([w[31], w[32], w[64], w[127]], [0.75, 1.5, 3.0, 6.0]);
    assert_refused(in_model(config(), &tensors[..1]), &["missing its scale"]);
    Ok(())
}

fn quark(weight: Value) -> Value {
    json!({"quant_method": "quark", "global_quant_config": {"weight": weight}})
}

fn quark_mx(dtype: &str) -> Value {
    quark(json!({"dtype": dtype, "qscheme": "per_group", "group_size": 32, "ch_axis": -1}))
}

fn mx_bytes(shape: &[usize], codes: Vec<u8>, exponent: u8) -> [Stored<'_>; 2] {
    [("a.weight", "U8", shape, codes), ("a.weight_scale", "U8", &[1, 1], vec![exponent])]
}

#[test]
fn quark_has_mx_nvfp4_and_fp8() -> Result<()> {
    let fp4 = mx_bytes(&[1, 16], vec![PAIR; 16], 128);
    assert_eq!(in_model(quark_mx("fp4"), &fp4)?[..2], [1.0, -12.0]);
    assert_eq!(bare(&fp4, "a.weight")?[..2], [1.0, -12.0]);

    // The six-bit codes 8, 31, 40 and 1.
    let fp6 = mx_bytes(&[1, 24], [0xC8, 0x87, 0x06].repeat(8), 128);
    assert_eq!(in_model(quark_mx("fp6_e2m3"), &fp6)?[..4], [2.0, 15.0, -2.0, 0.25]);
    assert_eq!(in_model(quark_mx("fp6_e3m2"), &fp6)?[..4], [1.0, 56.0, -1.0, 0.125]);
    assert_refused(bare(&fp6, "a.weight"), &["ambiguous", "E3M2"]);

    let nvfp4: [Stored; 3] = [
        ("a.weight", "U8", &[1, 8], vec![PAIR; 8]),
        ("a.weight_scale", "F8_E4M3", &[1, 1], vec![0x3C]),
        ("a.weight_scale_2", "F32", &[], singles(&[2.0])),
    ];
    let stages = json!([{"dtype": "fp4"}, {"dtype": "fp8_e4m3", "is_scale_quant": true}]);
    assert_eq!(in_model(quark(stages), &nvfp4)?[..2], [1.5, -18.0]);

    let rows = [fp8(&[2, 2]), ("a.weight_scale", "F32", &[2], singles(&[2.0, 4.0]))];
    let mut mixed = quark_mx("fp4");
    let per_row = json!({"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 0});
    mixed["layer_quant_config"] = json!({"a": {"weight": per_row}});
    assert_eq!(in_model(mixed.clone(), &rows)?, [3.0, 3.0, 6.0, 6.0]);
    mixed["layer_quant_config"]["a"]["weight"]["ch_axis"] = json!(1);
    assert_refused(in_model(mixed, &rows), &["config.json", "ch_axis 1"]);
    Ok(())
}

#[test]
fn quarks_other_schemes_are_refused() {
    let fp4 = mx_bytes(&[1, 16], vec![PAIR; 16], 128);
    let with = |key: &str, value| {
        let mut config = quark_mx("fp4");
        config[key] = value;
        config
    };
    for (config, cause) in [
        (quark_mx("uint4"), "uint4"),
        (quark_mx("mx"), "\"mx\""),
        (quark(json!([{"dtype": "fp8_e4m3"}, {"dtype": "int4"}])), "several stages"),
        (quark(json!({"dtype": "fp4", "symmetric": false})), "asymmetric"),
        (quark(json!({"dtype": "fp4", "scale_format": "e5m3"})), "E5M3"),
        (with("algo_config", json!([{"name": "rotation", "r4": true}])), "rotation"),
        (with("export", json!({"weight_format": "fake_quantized"})), "fake_quantized"),
    ] {
        assert_refused(in_model(config, &fp4), &["config.json", cause]);
    }
    let minus_eight = mx_bytes(&[1, 16], vec![PAIR; 16], 0xF8);
    assert_refused(bare(&minus_eight, "a.weight"), &["signed exponents"]);
}

#[test]
fn a_models_file_is_read_as_its_folder_would_be() -> Result<()> {
    let (scratch, fp6) = (Scratch::new(), mx_bytes(&[1, 24], [0xC8, 0x87, 0x06].repeat(8), 128));
    let file = scratch.model(quark_mx("fp6_e3m2"), &fp6).join("model.safetensors");
    assert_eq!(values(&file, "a.weight")?[..2], [1.0, 56.0]);
    let stranger = scratch.put("model/other.safetensors", safetensors(&fp6));
    assert_refused(values(&stranger, "a.weight"), &["ambiguous"]);

    // Its scale is in another shard.
    let shard = scratch.put("model/model-00001-of-00002.safetensors", safetensors(&[fp8(&[1, 2])]));
    assert_refused(Checkpoint::open(shard)?.contents(), &["missing its scale"]);
    Ok(())
}

#[test]
fn mlx_layers_each_have_their_own_mode() -> Result<()> {
    let config = || json!({"group_size": 32, "bits": 4, "mode": "mxfp4"});
    let layer = |shape: &'static [usize], code, scale| -> [Stored; 2] {
        [
            ("a.weight", "U32", shape, vec![code; 4 * shape[1]]),
            ("a.scales", "U8", &[1, 1], vec![scale]),
        ]
    };
    for (tensors, expected) in [
        (layer(&[1, 4], PAIR, 128), [1.0, -12.0].repeat(16)),
        (layer(&[1, 8], 0x3C, 128), vec![3.0; 32]),
        (layer(&[1, 2], PAIR, 0x3C), [0.75, -9.0].repeat(8)),
    ] {
        assert_eq!(in_model(config(), &tensors)?, expected);
        assert_eq!(bare(&tensors, "a.weight")?, expected);
    }
    assert_refused(in_model(config(), &layer(&[1, 3], 0, 0)), &["a.scales", "no mode"]);
    assert_refused(in_model(config(), &layer(&[1, 4], 0, 0)[..1]), &["missing", "a.scales"]);
    let affine: [Stored; 3] = [
        ("a.weight", "U32", &[1, 4], vec![0; 16]),
        ("a.scales", "F32", &[1, 1], singles(&[1.0])),
        ("a.biases", "F32", &[1, 1], singles(&[1.0])),
    ];
    assert_refused(in_model(config(), &affine), &["a.weight", "affine"]);
    assert_refused(bare(&affine, "a.weight"), &["a.weight", "affine"]);
    Ok(())
}

#[test]
fn mlx_experts_have_an_amax_each_and_its_settings_are_removed() -> Result<()> {
    let tensors: [Stored; 3] = [
        ("a.weight", "U32", &[2, 1, 2], vec![PAIR; 16]),
        ("a.scales", "U8", &[2, 1, 1], vec![0x7E, 0x38]),
        ("a.global_scale", "F32", &[2], singles(&[21.0, 5376.0])),
    ];
    let (scratch, settings) =
        (Scratch::new(), json!({"group_size": 16, "bits": 4, "mode": "nvfp4"}));
    let input = scratch.model(Value::Null, &tensors);
    let config = json!({"quantization": settings, "quantize_activations": true, "vocab_size": 1});
    scratch.put("model/config.json", config.to_string());
    dequantize(&input, &scratch.path("out"))?;
    let (header, bytes) = stored(&scratch.path("out/model.safetensors"), "a.weight");
    assert_eq!(header["a.weight"]["shape"], json!([2, 1, 16]));
    assert_eq!(bytes, singles(&[[1.75, -21.0].repeat(8), [1.0, -12.0].repeat(8)].concat()));
    assert_eq!(json_at(scratch.path("out/config.json")), json!({"vocab_size": 1}));
    Ok(())
}

#[test]
fn modelopts_block_scales_keep_their_reduced_axes() -> Result<()> {
    let scales = ("a.weight_scale", "F32", &[2, 1, 2, 1][..], singles(&[1.0, 2.0, 4.0, 8.0]));
    let tensors = [fp8(&[192, 256]), scales];
    let config =
        |side| json!({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO", "group_size": side});
    for w in [in_model(config(128), &tensors)?, bare(&tensors, "a.weight")?] {
        assert_eq!(
            [w[127 * 256 + 127], w[128], w[128 * 256], w[192 * 256 - 1]],
            [1.5, 3.0, 6.0, 12.0]
        );
    }
    assert_refused(in_model(config(64), &tensors), &["no block of the config"]);
    Ok(())
}

#[test]
fn modelopts_awq_and_svdquant_are_refused_also_among_other_algorithms() -> Result<()> {
    let tensors = [fp8(&[1, 1]), ("a.weight_scale", "F32", &[], singles(&[2.0]))];
    let mixed = |algorithm| {
        let layers = json!({"a": {"quant_algo": "FP8"}, "b": {"quant_algo": algorithm}});
        json!({"quant_algo": "MIXED_PRECISION", "quantized_layers": layers})
    };
    assert_eq!(in_model(mixed("NVFP4"), &tensors)?, [3.0]);
    for algorithm in ["NVFP4_AWQ", "NVFP4_SVD", "W8A8_SQ_PER_CHANNEL"] {
        assert_refused(in_model(mixed(algorithm), &tensors), &[algorithm]);
        assert_refused(in_model(json!({"quant_algo": algorithm}), &tensors), &[algorithm]);
    }
    let stacked: [Stored; 2] = [
        ("experts.down_proj", "F8_E4M3", &[1, 1, 1], vec![0x38]),
        ("experts.down_proj_weight_scale", "F32", &[], singles(&[2.0])),
    ];
    let both = [tensors, stacked].concat();
    assert_refused(in_model(mixed("FP8"), &both), &["experts.down_proj_weight_scale"]);
    Ok(())
}
