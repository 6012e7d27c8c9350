//! Quantizing files and folders.

use super::*;
use lowbit::Scheme;
use lowbit_checkpoint::{Existing, Layout, QuantizeOptions, QuantizeReport};
use lowbit_conformance::Random;

pub fn quantize(
    input: &Path,
    path: &Path,
    options: impl Into<QuantizeOptions>,
) -> Result<QuantizeReport> {
    quantize_on(&Device::host(), input, path, options)
}

fn quantize_on(
    device: &Device,
    input: &Path,
    path: &Path,
    options: impl Into<QuantizeOptions>,
) -> Result<QuantizeReport> {
    let output = Output { existing: Existing::Replace, ..Output::new(path) };
    lowbit_checkpoint::quantize(&Checkpoint::open(input)?, output, device, &options.into())
}

/// Tensors with no architecture take another tool's layout only on request.
pub fn in_layout(layout: Layout, scheme: Scheme) -> QuantizeOptions {
    QuantizeOptions { layout: Some(layout), ..scheme.into() }
}

pub fn matrix<'a>(name: &'a str, shape: &'a [usize]) -> Stored<'a> {
    (name, "F32", shape, singles(&Random::new(1).normals(shape[0] * shape[1])))
}

pub fn json_at(path: PathBuf) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

#[test]
fn pieces_give_what_the_whole_tensor_gives_in_every_scheme() -> Result<()> {
    let (scratch, host) = (Scratch::new(), Device::host());
    let others =
        [DType::E5M2, DType::E3M2, DType::E4M3Fnuz].map(|it| Scheme::MXFP8.with_element(it));
    let schemes =
        Scheme::PRESETS.map(|(_, scheme)| scheme).into_iter().chain(others.map(Result::unwrap));
    let schemes: Vec<_> = schemes.collect();
    for shape in [[2001, 576], [1101, 1001], [192, 96], [3, 192], [1, 1]] {
        let input = scratch.put("in", safetensors(&[matrix("a.weight", &shape)]));
        let original = Checkpoint::open(&input)?.entry("a.weight")?.load(&host)?;
        for &scheme in &schemes {
            let report = quantize(
                &input,
                &scratch.path("out"),
                in_layout(Layout::CompressedTensors, scheme),
            );
            let layer = report
                .or_else(|_| quantize(&input, &scratch.path("out"), scheme))?
                .layers
                .remove(0);
            let expected =
                original.quantize(layer.scheme)?.dequantize(DType::F32)?.to_vec::<f32>()?;
            assert!(values(&scratch.path("out"), "a.weight")? == expected, "{scheme} on {shape:?}");
            assert!(layer.scheme.block() == scheme.block() && layer.error < 0.3);
        }
    }
    Ok(())
}

#[test]
fn halves_take_the_whole_tensors_scale_in_every_piece() -> Result<()> {
    let (scratch, host) = (Scratch::new(), Device::host());
    let mut numbers = Random::new(2).normals(1100 * 1024);
    numbers[1090 * 1024] = -77.0;
    for (dtype, name) in [(DType::BF16, "BF16"), (DType::F16, "F16")] {
        let original = host.tensor(&numbers, [1100, 1024])?.cast(dtype)?;
        let input = scratch
            .put("in", safetensors(&[("a.weight", name, &[1100, 1024], original.to_bytes()?)]));
        for scheme in [Scheme::FP8_TENSOR, Scheme::NVFP4] {
            quantize(&input, &scratch.path("out"), scheme)?;
            let expected = original.quantize(scheme)?.dequantize(DType::F32)?.to_vec::<f32>()?;
            assert!(values(&scratch.path("out"), "a.weight")? == expected, "{scheme} of {dtype}");
        }
    }
    Ok(())
}

#[test]
fn a_tensor_larger_than_the_devices_largest_buffer_converts() -> Result<()> {
    let (scratch, device) = (Scratch::new(), Device::parse("wgpu")?);
    // As f32 it would take 130 MiB, and WebGPU's default limit is 128.
    let bytes = Random::new(1)
        .normals(1021)
        .into_iter()
        .flat_map(|x| lowbit::bf16::from_f32(x).to_le_bytes());
    let bytes = bytes.collect::<Vec<_>>().into_iter().cycle().take(2 * 8320 * 4096).collect();
    let input = scratch.put("in", safetensors(&[("a.weight", "BF16", &[8320, 4096], bytes)]));
    quantize_on(&device, &input, &scratch.path("device"), Scheme::NVFP4)?;
    quantize(&input, &scratch.path("host"), Scheme::NVFP4)?;
    let bytes = |name| std::fs::read(scratch.path(name)).unwrap();
    assert!(bytes("device") == bytes("host"));
    Ok(())
}

#[test]
fn transcoding_to_fnuz_and_back_is_exact() -> Result<()> {
    let scratch = Scratch::new();
    let input = scratch.put("in", safetensors(&[matrix("a.weight", &[2001, 576])]));
    let [ocp, fnuz, back] = ["ocp", "fnuz", "back"].map(|name| scratch.path(name));
    for scheme in [Scheme::FP8_TENSOR, Scheme::FP8_ROW, Scheme::FP8_BLOCK, Scheme::MXFP8] {
        quantize(&input, &ocp, scheme)?;
        let report = quantize(&ocp, &fnuz, scheme.with_element(DType::E4M3Fnuz).unwrap())?;
        assert_eq!((report.layout, report.layers[0].error), (Layout::Lowbit, 0.0));
        quantize(&fnuz, &back, in_layout(Layout::CompressedTensors, scheme))?;
        let expected = values(&ocp, "a.weight")?;
        assert!(values(&fnuz, "a.weight")? == expected && values(&back, "a.weight")? == expected);
        assert_eq!(stored(&back, "a.weight").0["__metadata__"], json!({"format": "pt"}));
    }
    let error = quantize(&ocp, &back, Scheme::MXFP4)?.layers[0].error;
    assert!((0.08..0.15).contains(&error), "{error}");
    Ok(())
}

#[test]
fn a_sharded_folder_keeps_its_shards_its_files_and_its_other_settings() -> Result<()> {
    let scratch = Scratch::new();
    let ids = ("ids", "I16", &[2][..], vec![1, 2, 3, 4]);
    scratch.put("in/one.safetensors", safetensors(&[matrix("embed_tokens.weight", &[4, 64]), ids]));
    scratch.put(
        "in/two.safetensors",
        safetensors(&[matrix("a.weight", &[4, 64]), matrix("b.weight", &[4, 64])]),
    );
    let map = json!({"ids": "one.safetensors", "a.weight": "./two.safetensors"});
    let index = json!({"metadata": {"total_size": 1, "note": 2}, "weight_map": map});
    scratch
        .put("in/model.safetensors.index.json", format!("\u{FEFF}{index:#}").replace('\n', "\r\n"));
    scratch.put("in/config.json", "\u{FEFF}{\"range\": 0.041666666666666664}");
    scratch.put("in/more/tokenizer.json", "tokens");
    let (input, out) = (scratch.path("in"), scratch.path("out"));
    scratch.put("out/stale.safetensors", "");

    let options = QuantizeOptions {
        exclude: vec!["b.*".into()],
        ..in_layout(Layout::CompressedTensors, Scheme::MXFP4)
    };
    let report = quantize(&input, &out, options)?;
    let config = json_at(out.join("config.json"))["quantization_config"].take();
    assert_eq!(config["format"], "mxfp4-pack-quantized");
    assert_eq!(config["ignore"], json!(["b", "embed_tokens", "lm_head"]));
    let index = json_at(out.join("model.safetensors.index.json"));
    assert_eq!(index["metadata"], json!({"total_size": 2 * 1024 + 4 + 128 + 8, "note": 2}));
    assert_eq!(index["weight_map"]["a.weight_scale"], "two.safetensors");
    assert_eq!((report.layers.len(), report.layers[0].bytes), (1, 136));
    assert_eq!(stored(&out.join("one.safetensors"), "ids").1, [1, 2, 3, 4]);
    assert_eq!(std::fs::read(out.join("more/tokenizer.json")).unwrap(), b"tokens");
    assert!(!out.join("stale.safetensors").exists());

    let back = scratch.path("back");
    lowbit_checkpoint::dequantize(
        &Checkpoint::open(&out)?,
        Output::new(&back),
        &Device::host(),
        DType::F16,
    )?;
    let text = std::fs::read_to_string(back.join("config.json")).unwrap();
    assert_eq!(text, "{\n  \"range\": 0.041666666666666664\n}\n");
    Ok(())
}

#[test]
fn a_layout_is_written_only_for_what_its_readers_get_right() -> Result<()> {
    let scratch = Scratch::new();
    let config = |k: usize, scheme: Scheme, layout| -> Result<Value> {
        let name = "layers.0.mlp.down_proj.weight";
        let input = scratch.model(Value::Null, &[matrix(name, &[128, k])]);
        scratch.put("model/config.json", json!({"model_type": "llama"}).to_string());
        quantize(&input, &scratch.path("out"), QuantizeOptions { layout, ..scheme.into() })?;
        assert_eq!(values(&scratch.path("out"), name)?.len(), 128 * k);
        Ok(json_at(scratch.path("out/config.json"))["quantization_config"].take())
    };
    let strategy = |k| -> Result<Value> {
        let input = scratch.model(Value::Null, &[matrix("a.weight", &[128, k])]);
        quantize(
            &input,
            &scratch.path("out"),
            in_layout(Layout::CompressedTensors, Scheme::FP8_GROUP),
        )?;
        let config = json_at(scratch.path("out/config.json"))["quantization_config"].take();
        Ok(config["config_groups"]["group_0"]["weights"]["strategy"].clone())
    };
    assert_eq!([strategy(256)?, strategy(192)?], ["group", "block"]);
    assert_eq!(config(256, Scheme::FP8_BLOCK, Some(Layout::DeepSeek))?["quant_method"], "fp8");
    assert_refused(
        config(576, Scheme::FP8_BLOCK, Some(Layout::DeepSeek)),
        &["down_proj", "ragged"],
    );
    assert_eq!(config(48, Scheme::MXFP4, None)?["quant_method"], "lowbit");
    let e5m2 = Scheme::FP8_ROW.with_element(DType::E5M2).unwrap();
    assert_eq!(config(64, e5m2, None)?["quant_method"], "lowbit");
    assert_refused(config(64, e5m2, Some(Layout::CompressedTensors)), &["down_proj", "e5m2"]);
    Ok(())
}

#[test]
fn tensors_that_pass_through_never_make_the_output_unreadable() -> Result<()> {
    let scratch = Scratch::new();
    for (name, dtype) in [
        ("embed.weight", "F8_E4M3"),
        ("mask.weight", "U8"),
        ("a.weight_scale_inv", "U8"),
        ("a.weight_global_scale", "U8"),
    ] {
        let tensors = [matrix("a.weight", &[4, 64]), (name, dtype, &[1, 2], vec![1, 2])];
        let (input, out) = (scratch.put("in", safetensors(&tensors)), scratch.path("out"));
        quantize(&input, &out, in_layout(Layout::CompressedTensors, Scheme::FP8_ROW))
            .or_else(|_| quantize(&input, &out, Scheme::FP8_ROW))?;
        assert_eq!(values(&scratch.path("out"), "a.weight")?.len(), 256);
        assert_eq!(stored(&scratch.path("out"), name).1, [1, 2]);
    }
    Ok(())
}

#[test]
fn no_output_overlaps_its_input() {
    let scratch = Scratch::new();
    let input = scratch.model(Value::Null, &[matrix("a.weight", &[4, 64])]);
    let mut outputs = vec![input.clone(), input.join("inside"), input.join(".."), scratch.path("")];
    #[cfg(unix)]
    {
        // As in a download cache, where a model's files are links into another folder.
        std::os::unix::fs::symlink(scratch.put("blobs/1", ""), input.join("tokenizer")).unwrap();
        std::os::unix::fs::symlink(&input, scratch.path("link")).unwrap();
        outputs.extend([scratch.path("blobs"), scratch.path("link")]);
    }
    for output in outputs {
        assert_refused(quantize(&input, &output, Scheme::MXFP4), &["is the input"]);
    }
}
