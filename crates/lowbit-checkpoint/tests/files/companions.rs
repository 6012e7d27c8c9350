//! Tensors beside a quantized weight: which stop the read, and which `dequantize` removes.

use crate::reading::{bare, fp8};
use crate::*;

fn scalar(name: &str) -> Stored<'_> {
    (name, "F32", &[1], singles(&[2.0]))
}

fn beside<'a>(names: &[&'a str]) -> Vec<Stored<'a>> {
    let scalars = names.iter().map(|name| scalar(name));
    [fp8(&[1, 1]), scalar("a.weight_scale")].into_iter().chain(scalars).collect()
}

#[test]
fn only_known_companions_are_let_through() -> Result<()> {
    for name in [
        "a.foo",
        "a.svdquant_lora_a",
        "a.input_rotation",
        "a.bias_scale",
        "a.weight.absmax",
        "a.weight_quantizer.svdquant_lora_b",
    ] {
        assert_refused(bare(&beside(&[name]), "a.weight"), &[name, "cannot apply"]);
    }
    let known = ["a.bias", "a.activation_scale", "a.k_scale", "a.norm.foo", "ab.foo", "foo"];
    assert_eq!(bare(&beside(&known), "a.weight")?, [3.0]);

    let stacked = |other| {
        let codes = ("experts.up", "F8_E4M3", &[1, 1, 1][..], vec![0x3C]);
        bare(&[codes, scalar("experts.up_scale_inv"), scalar(other)], "experts.up")
    };
    assert_eq!(stacked("experts.up_bias")?, [3.0]);
    assert_refused(stacked("experts.up_foo"), &["experts.up_foo", "cannot apply"]);
    Ok(())
}

#[test]
fn what_lowbit_wrote_beside_an_ordinary_parameter_keeps_opening() -> Result<()> {
    // As lowbit lays out a file: the widest types first, and a padded header.
    let file = |name: &str| {
        let mut header = json!({
            name: {"data_offsets": [0, 4], "dtype": "F32", "shape": [1]},
            "a.weight_scale": {"data_offsets": [4, 8], "dtype": "F32", "shape": [1]},
            "a.weight": {"data_offsets": [8, 9], "dtype": "F8_E4M3", "shape": [1, 1]},
        })
        .to_string()
        .into_bytes();
        header.resize(256, b' ');
        [256u64.to_le_bytes().into(), header, singles(&[2.0, 2.0]), vec![0x3C]].concat()
    };
    let alone = |name| values(&Scratch::new().put("in", file(name)), "a.weight");
    assert_eq!(alone("a.alpha")?, [3.0]);
    assert_refused(alone("a.pre_quant_scale"), &["cannot apply"]);

    let groups = json!({"group_0": {"format": "float-quantized"}});
    let mut config = json!({"quant_method": "compressed-tensors", "config_groups": groups});
    let in_model = |config: &Value, bytes: Vec<u8>| {
        let scratch = Scratch::new();
        let folder = scratch.model(config.clone(), &[]);
        scratch.put("model/model.safetensors", bytes);
        values(&folder, "a.weight")
    };
    assert_eq!(in_model(&config, file("a.layer_scale"))?, [3.0]);
    assert_refused(in_model(&config, file("a.pre_quant_scale")), &["cannot apply"]);
    assert_refused(in_model(&config, safetensors(&beside(&["a.foo"]))), &["a.foo"]);
    config["version"] = json!("0.21.0");
    assert_refused(in_model(&config, file("a.foo")), &["a.foo"]);
    Ok(())
}

#[test]
fn dequantizing_removes_calibrated_scales_and_keeps_parameters() -> Result<()> {
    let scales =
        ["a.input_scale", "a.output_scale", "a.weight_quantizer._amax", "attention.k_scale"];
    let parameters = [scalar("a.bias"), ("norm.k_scale", "F32", &[2], singles(&[1.0, 2.0]))];
    let scratch = Scratch::new();
    let input = scratch
        .model(json!({"quant_method": "fp8"}), &[beside(&scales), parameters.into()].concat());
    let opened = Checkpoint::open(&input)?;
    assert_eq!(Vec::from_iter(opened.calibration_scales()?.iter().map(|it| it.name)), scales);

    dequantize(&input, &scratch.path("out"))?;
    let output = Checkpoint::open(scratch.path("out"))?;
    let names: Vec<_> = output.entries().map(|entry| entry.name).collect();
    assert_eq!(names, ["a.bias", "norm.k_scale", "a.weight"]);
    Ok(())
}
