//! Nothing of the user's is lost, leaked or silently changed.

use crate::writing::{json_at, matrix, quantize};
use crate::*;
use lowbit::{Overflow, Scheme};
use lowbit_checkpoint::{Layout, QuantizeOptions};

fn small_model(scratch: &Scratch) -> PathBuf {
    scratch.model(Value::Null, &[matrix("a.weight", &[4, 64])])
}

/// FP8 codes and their scales, and these tensors of one value.
fn fp8<'a>(scalars: &[&'a str]) -> Vec<Stored<'a>> {
    let weight: [Stored; 2] = [
        ("a.weight", "F8_E4M3", &[4, 64], vec![0x38; 256]),
        ("a.weight_scale", "F32", &[4, 1], singles(&[2.0; 4])),
    ];
    weight
        .into_iter()
        .chain(scalars.iter().map(|&name| (name, "F32", &[1][..], singles(&[3.0]))))
        .collect()
}

#[test]
fn a_folder_that_holds_more_than_a_model_is_never_replaced() {
    for (with_a_model, stranger) in [
        (false, "notes.txt"),
        (false, "config.json"),
        (true, "notes.txt"),
        (true, ".git/HEAD"),
        (true, "other/model.safetensors"),
        (true, "adapter_model.safetensors"),
    ] {
        let scratch = Scratch::new();
        let (input, kept) =
            (small_model(&scratch), scratch.put(&format!("out/{stranger}"), "kept"));
        if with_a_model {
            scratch.put("out/model.safetensors", "old");
        }
        assert_refused(
            quantize(&input, &scratch.path("out"), Scheme::MXFP4),
            &[stranger, "never replaced"],
        );
        assert_eq!(std::fs::read(kept).unwrap(), b"kept");
    }
}

#[test]
fn an_older_model_is_replaced_whole() -> Result<()> {
    let scratch = Scratch::new();
    let input = small_model(&scratch);
    scratch.put("model/README.md", "new");
    scratch.put(
        "out/model.safetensors.index.json",
        json!({"weight_map": {"a": "one.safetensors"}}).to_string(),
    );
    let old = ["one.safetensors", "merges.txt", "README.md"]
        .map(|name| scratch.put(&format!("out/{name}"), "old"));
    quantize(&input, &scratch.path("out"), Scheme::MXFP4)?;
    assert_eq!(
        old.map(|path| std::fs::read_to_string(path).ok()),
        [None, None, Some("new".into())]
    );
    Ok(())
}

#[cfg(unix)]
#[test]
fn what_is_private_stays_private() -> Result<()> {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let scratch = Scratch::new();
    let input = small_model(&scratch);
    scratch.put("model/more/vocab.txt", "words");
    scratch.put("elsewhere/secret", "secret");
    symlink(scratch.path("elsewhere"), input.join("link")).unwrap();
    let modes = [
        ("", 0o700),
        ("model.safetensors", 0o600),
        ("config.json", 0o640),
        ("more", 0o750),
        ("more/vocab.txt", 0o600),
    ];
    for (name, mode) in modes {
        std::fs::set_permissions(input.join(name), PermissionsExt::from_mode(mode)).unwrap();
    }
    let mode_of = |path: PathBuf| path.metadata().unwrap().permissions().mode() & 0o777;

    quantize(&input, &scratch.path("out"), Scheme::MXFP4)?;
    assert!(modes.iter().all(|(name, mode)| mode_of(scratch.path("out").join(name)) & !mode == 0));
    assert!(!scratch.path("out/link").exists());
    assert_eq!(Checkpoint::open(&input)?.left_out()?[0].reason, "a link to a folder");
    quantize(&input.join("model.safetensors"), &scratch.path("file"), Scheme::MXFP4)?;
    assert_eq!(mode_of(scratch.path("file")), 0o600);
    Ok(())
}

#[test]
fn other_copies_of_the_weights_are_left_out_and_other_parts_are_kept() -> Result<()> {
    let scratch = Scratch::new();
    let (input, out) = (small_model(&scratch), scratch.path("out"));
    let copies = [
        "consolidated.safetensors",
        "model-00001-of-00002.safetensors",
        "model.safetensors.index.json",
        "onnx/deep/model.onnx",
        "original/params.json",
        "pytorch_model.bin",
    ];
    let parts = [
        "2_Dense/model.safetensors",
        "2_Dense/pytorch_model.bin",
        "adapter_model.safetensors",
        "modeling.py",
    ];
    for name in copies.iter().chain(&parts) {
        scratch.put(&format!("model/{name}"), [0; 1000]);
    }
    let sizes = quantize(&input, &out, Scheme::MXFP4)?.sizes;
    let left_out: Vec<_> =
        Checkpoint::open(&input)?.left_out()?.into_iter().map(|it| it.path).collect();
    assert_eq!(left_out, copies.map(PathBuf::from));
    assert!(
        copies.iter().all(|it| !out.join(it).exists())
            && parts.iter().all(|it| out.join(it).exists())
    );
    let model_in = |folder: &Path| {
        ["config.json", "model.safetensors"]
            .map(|it| folder.join(it).metadata().unwrap().len())
            .iter()
            .sum::<u64>()
    };
    assert_eq!(
        [sizes.input_bytes, sizes.output_bytes],
        [model_in(&input) + 10_000, model_in(&out) + 4000]
    );
    Ok(())
}

#[test]
fn part_of_a_model_is_refused() {
    let scratch = Scratch::new();
    let tensors = [matrix("a.weight", &[4, 64])];
    let part = scratch.put("part", safetensors_with(json!({"split.count": "3"}), &tensors));
    assert_refused(quantize(&part, &scratch.path("out"), Scheme::MXFP4), &["one of the 3 parts"]);
    scratch.put("pipeline/model_index.json", "{}");
    scratch.put("pipeline/lora.safetensors", safetensors(&tensors));
    assert_refused(Checkpoint::open(scratch.path("pipeline")), &["diffusers pipeline"]);
}

#[test]
fn a_companion_that_could_change_a_weight_stops_the_read() -> Result<()> {
    let scratch = Scratch::new();
    let read = |beside: &[&str]| values(&scratch.put("in", safetensors(&fp8(beside))), "a.weight");
    for name in ["a.pre_quant_scale", "a.input_quantizer._pre_quant_scale", "a.weight_zero_point"] {
        assert_refused(read(&[name]), &[name, "cannot apply"]);
    }
    assert_eq!(
        read(&[
            "a.bias",
            "a.input_scale",
            "a.weight_quantizer._amax",
            "a.norm.scale",
            "ab.pre_quant_scale"
        ])?,
        [2.0; 256]
    );

    // Beside a plain weight it is an ordinary parameter, and what we write of it must open.
    let plain = scratch.put(
        "plain",
        safetensors(&[matrix("a.weight", &[4, 64]), matrix("a.layer_scale", &[1, 1])]),
    );
    assert_eq!(quantize(&plain, &scratch.path("out"), Scheme::FP8_ROW)?.layout, Layout::Lowbit);
    values(&scratch.path("out"), "a.weight").map(drop)
}

#[test]
fn codes_are_not_cast_without_their_scales() -> Result<()> {
    let scratch = Scratch::new();
    let input = Checkpoint::open(scratch.put("in", safetensors(&fp8(&[]))))?;
    let cast = lowbit_checkpoint::cast(
        &input,
        Output::new(&scratch.path("out")),
        &Device::host(),
        DType::BF16,
        Overflow::Saturate,
    );
    assert_refused(cast, &["dequantize"]);
    Ok(())
}

#[test]
fn calibrated_settings_are_kept_while_true_and_else_removed_with_their_tensors() -> Result<()> {
    let (scratch, fixed) = (
        Scratch::new(),
        json!({"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": false}),
    );
    let group = json!({"weights": {"num_bits": 8, "type": "float", "strategy": "channel"}, "input_activations": fixed});
    let config = json!({"quant_method": "compressed-tensors", "config_groups": {"only": group}, "kv_cache_scheme": fixed});
    let input = scratch.model(config, &fp8(&["a.input_scale", "attention.k_scale"]));
    for (scheme, layout, kept) in [
        (Scheme::FP8_TENSOR, Some(Layout::CompressedTensors), [true, true]),
        (Scheme::MXFP4, Some(Layout::CompressedTensors), [false, true]),
        (Scheme::FP8_ROW, Some(Layout::Lowbit), [false, false]),
    ] {
        let report =
            quantize(&input, &scratch.path("out"), QuantizeOptions { layout, ..scheme.into() })?;
        let (new, output) = (
            json_at(scratch.path("out/config.json"))["quantization_config"].take(),
            Checkpoint::open(scratch.path("out"))?,
        );
        let announced =
            [&new["config_groups"]["group_0"]["input_activations"], &new["kv_cache_scheme"]];
        assert_eq!(announced.map(|it| *it == fixed), kept, "{scheme}");
        assert_eq!(
            ["a.input_scale", "attention.k_scale"].map(|name| output.entry(name).is_ok()),
            kept
        );
        assert_eq!(report.removed.len(), kept.iter().filter(|&kept| !kept).count());
    }
    Ok(())
}

#[test]
fn an_output_is_never_named_as_another_format() {
    let scratch = Scratch::new();
    let input = small_model(&scratch).join("model.safetensors");
    assert_refused(
        quantize(&input, &scratch.path("out.GGUF"), Scheme::MXFP4),
        &["only safetensors"],
    );
}

#[test]
fn pythons_infinity_and_nan_are_read_and_written_back() -> Result<()> {
    let scratch = Scratch::new();
    let input = small_model(&scratch);
    let members =
        [r#""limit": [0.0, Infinity, -Infinity]"#, r#""loss": NaN"#, r#""say": "\\\" NaN \\""#];
    scratch.put("model/config.json", format!("{{{}}}", members.join(",")));
    quantize(&input, &scratch.path("out"), Scheme::MXFP4)?;
    let written = std::fs::read_to_string(scratch.path("out/config.json")).unwrap();
    assert!(members.iter().all(|member| written.contains(member)), "{written}");
    Ok(())
}

#[test]
fn a_weight_that_is_not_finite_is_named_with_its_position() {
    let (scratch, mut values) = (Scratch::new(), vec![1.0; 2100 * 512]);
    values[2077 * 512 + 5] = f32::NEG_INFINITY;
    let input =
        scratch.put("in", safetensors(&[("a.weight", "F32", &[2100, 512], singles(&values))]));
    for scheme in [Scheme::FP8_TENSOR, Scheme::NVFP4, Scheme::MXFP8] {
        assert_refused(
            quantize(&input, &scratch.path("out"), scheme),
            &["\"a.weight\"", "-inf at [2077, 5]"],
        );
    }
}

#[test]
fn harmless_requests_are_not_refused() -> Result<()> {
    let scratch = Scratch::new();
    let input = Checkpoint::open(scratch.model(json!({}), &[matrix("a.weight", &[4, 64])]))?;
    std::fs::create_dir(scratch.path("empty")).unwrap();
    let options = QuantizeOptions { exclude: vec!["lm_head".into()], ..Scheme::MXFP4.into() };
    for out in ["empty", "no/such/parent"].map(|name| scratch.path(name)) {
        lowbit_checkpoint::quantize(&input, Output::new(&out), &Device::host(), &options)?;
        assert_eq!(values(&out, "a.weight")?.len(), 256);
    }
    assert_eq!("DeepSeek".parse(), Ok(Layout::DeepSeek));
    Ok(())
}
