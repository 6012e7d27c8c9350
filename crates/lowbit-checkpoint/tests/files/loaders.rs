//! What is quantized, and which layout a loader gets. `scripts/check_loaders.py` runs the loaders.

use crate::writing::{json_at, quantize};
use crate::*;
use lowbit::Scheme;
use lowbit_checkpoint::Loader::{Lowbit, Transformers, Vllm};
use lowbit_checkpoint::{Error, Layout, QuantizeOptions, QuantizeReport, Reason};
use lowbit_conformance::Random;

/// A model whose tensors each have their own values and their own amax.
pub struct Model {
    pub scratch: Scratch,
    tensors: Vec<(String, Vec<usize>, Vec<f32>)>,
}

impl Model {
    pub fn new(model_type: &str, tensors: &[(&str, &[usize])]) -> Self {
        let tensor = |(seed, (name, shape)): (u64, &(&str, &[usize]))| {
            let values = Random::new(seed).normals(shape.iter().product());
            (
                name.to_string(),
                shape.to_vec(),
                values.iter().map(|x| x * (1 + seed % 5) as f32).collect(),
            )
        };
        let model =
            Self { scratch: Scratch::new(), tensors: (1..).zip(tensors).map(tensor).collect() };
        let stored = model
            .tensors
            .iter()
            .map(|(name, shape, values)| (&**name, "F32", &shape[..], singles(values)));
        model.scratch.put("in/model.safetensors", safetensors(&Vec::from_iter(stored)));
        let config = json!({"model_type": model_type, "torch_dtype": "float32", "tie_word_embeddings": false});
        model.scratch.put("in/config.json", config.to_string());
        model
    }

    /// Two layers that have these modules, each a matrix of 256 by 256, and an embedding and a head.
    fn decoder(model_type: &str, modules: &str) -> Self {
        let layer =
            |n| modules.split_whitespace().map(move |it| format!("model.layers.{n}.{it}.weight"));
        let ends = ["model.embed_tokens.weight", "lm_head.weight"].map(String::from);
        let names: Vec<_> = (0..2).flat_map(layer).chain(ends).collect();
        Self::new(model_type, &Vec::from_iter(names.iter().map(|name| (&**name, &[256, 256][..]))))
    }

    pub fn quantize(&self, options: impl Into<QuantizeOptions>) -> Result<QuantizeReport> {
        quantize(&self.scratch.path("in"), &self.out(), options)
    }

    pub fn out(&self) -> PathBuf {
        self.scratch.path("out")
    }

    pub fn config(&self) -> Value {
        json_at(self.out().join("config.json"))["quantization_config"].take()
    }

    pub fn original(&self, name: &str) -> &[f32] {
        &self.tensors.iter().find(|tensor| tensor.0 == name).unwrap().2
    }
}

const LLAMA: &str =
    "self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.o_proj mlp.gate_proj mlp.up_proj";
const MIXTURE: &str =
    "self_attn.o_proj mlp.gate mlp.shared_experts.down_proj mlp.experts.0.gate_proj
    mlp.experts.0.up_proj mlp.experts.1.gate_proj mlp.experts.1.up_proj";

fn options(scheme: Scheme, change: impl FnOnce(&mut QuantizeOptions)) -> QuantizeOptions {
    let mut options = scheme.into();
    change(&mut options);
    options
}

#[test]
fn only_linear_layers_are_taken_and_the_rest_is_accounted_for() -> Result<()> {
    let expected = [
        ("language_model.model.embed_tokens.weight", Reason::Embedding),
        ("language_model.lm_head.weight", Reason::Head),
        ("language_model.model.layers.0.mlp.gate.weight", Reason::Router),
        ("language_model.model.layers.0.mlp.novel.weight", Reason::Unknown),
        ("language_model.model.layers.1.self_attn.o_proj.weight", Reason::Excluded),
        ("vision_tower.encoder.layers.0.self_attn.o_proj.weight", Reason::Tower),
    ];
    let taken = "language_model.model.layers.0.self_attn.o_proj.weight";
    let mut tensors: Vec<(_, &[usize])> = expected.iter().map(|it| (it.0, &[4, 64][..])).collect();
    tensors.extend([(taken, &[4, 64][..]), ("norm.weight", &[64])]);
    for (model_type, layout) in [("gemma3", Layout::CompressedTensors), ("novel", Layout::Lowbit)] {
        let model = Model::new(model_type, &tensors);
        let report =
            model.quantize(options(Scheme::FP8_ROW, |it| it.exclude = vec![".1.".into()]))?;
        assert_eq!(
            (report.layout, report.layers.len(), &*report.layers[0].name),
            (layout, 1, taken)
        );
        let left = |name| {
            report.unquantized.iter().find(|it| it.name == name).map(|it| (it.reason, it.bytes))
        };
        assert!(expected.iter().all(|&(name, reason)| left(name) == Some((reason, 1024))));
        assert_eq!(left("norm.weight"), Some((Reason::NotAMatrix, 256)));
        if layout != Layout::Lowbit {
            let config = model.config();
            let targets = &config["config_groups"]["group_0"]["targets"];
            assert_eq!(*targets, json!([r"re:(.*\.)?(layers\.0\.self_attn\.o_proj)$"]));
            assert!(
                config["ignore"]
                    .as_array()
                    .unwrap()
                    .contains(&json!(r"re:(.*\.)?vision_tower\..*"))
            );
        }
    }
    Ok(())
}

#[test]
fn what_a_loader_gets_wrong_is_refused_with_options_that_work() -> Result<()> {
    let (llama, mixture) = (Model::decoder("llama", LLAMA), Model::decoder("qwen3_moe", MIXTURE));
    let gpt2 = Model::new("gpt2", &[("h.0.attn.c_attn.weight", &[64, 192])]);
    let t5 = ["q", "o"].map(|it| format!("encoder.block.0.layer.0.SelfAttention.{it}.weight"));
    let t5 = Model::new("t5", &[(&t5[0], &[64, 64]), (&t5[1], &[64, 64])]);
    let two_schemes =
        options(Scheme::FP8_ROW, |it| it.schemes = vec![(".q.".into(), Scheme::MXFP4)]);
    let ragged = Model::new("llama", &[("layers.0.self_attn.q_proj.weight", &[192, 192])]);
    let novel = Model::decoder("novel", LLAMA);
    let excluding = |scheme, pattern: &str| options(scheme, |it| it.exclude = vec![pattern.into()]);
    let mixed = options(Scheme::FP8_ROW, |it| it.schemes = vec![("up_proj".into(), Scheme::MXFP4)]);
    let with_head = options(Scheme::FP8_ROW, |it| it.include = vec!["lm_head".into()]);
    let with_router = options(Scheme::FP8_ROW, |it| it.include = vec![".gate.".into()]);
    for (model, asked, loader, cause) in [
        (&llama, Scheme::FP8_GROUP.into(), Vllm, "no kernel for fp8-group"),
        (&llama, excluding(Scheme::FP8_ROW, "k_proj"), Vllm, "k_proj"),
        (&llama, mixed, Vllm, "one scheme"),
        (&llama, with_head, Vllm, "output head"),
        (&ragged, Scheme::FP8_BLOCK.into(), Vllm, "192 rows"),
        (&mixture, Scheme::NVFP4.into(), Transformers, "global scale"),
        (&mixture, Scheme::MXFP8.into(), Transformers, "MXFP8 experts"),
        (&mixture, excluding(Scheme::MXFP4, ".experts."), Transformers, "unquantized experts"),
        (&mixture, excluding(Scheme::FP8_ROW, "experts.1"), Transformers, "same scheme"),
        (&mixture, with_router, Transformers, "a router"),
        (&gpt2, Scheme::FP8_ROW.into(), Transformers, "Conv1D"),
        (&t5, two_schemes, Transformers, "one scheme"),
        (&novel, Scheme::FP8_ROW.into(), Vllm, "\"novel\""),
    ] {
        let _ = std::fs::remove_dir_all(model.out());
        let refusal = model.quantize(QuantizeOptions { loaders: vec![loader], ..asked.clone() });
        let Err(Error::Unloadable { cause: given, alternatives, .. }) = refusal else {
            panic!("{cause}")
        };
        assert!(given.contains(cause) && !model.out().exists(), "{given}");
        assert_eq!(alternatives.last().unwrap().loaders, [Lowbit]);

        let report = model.quantize(asked)?;
        assert_eq!((report.layout, &report.runs_in[..]), (Layout::Lowbit, &[Lowbit][..]));
        assert!(report.objection.unwrap().contains(cause));
        for other in alternatives.into_iter().chain(report.alternatives) {
            let report = model.quantize(other.clone())?;
            assert!(
                report.objection.is_none()
                    && other.loaders.iter().all(|it| report.runs_in.contains(it))
            );
        }
    }
    Ok(())
}

#[test]
fn a_model_for_one_loader_says_why_it_is_not_for_the_other() -> Result<()> {
    let model = Model::decoder("qwen3_moe", MIXTURE);
    let report = model.quantize(options(Scheme::NVFP4, |it| it.loaders = vec![Vllm]))?;
    assert_eq!((report.runs_in, report.wrong_in[0].0), (vec![Vllm, Lowbit], Transformers));
    assert!(model.config()["quantization_config"].to_string().contains("only vllm"));
    let report = model.quantize(options(Scheme::FP8_ROW, |it| it.loaders = vec![Transformers]))?;
    assert_eq!((report.runs_in, report.wrong_in[0].0), (vec![Transformers, Lowbit], Vllm));
    Ok(())
}

#[test]
fn transformers_gets_fp4_in_the_models_own_type_unless_schemes_are_mixed() -> Result<()> {
    let model = Model::decoder("llama", LLAMA);
    let mixed = options(Scheme::FP8_ROW, |it| it.schemes = vec![("mlp".into(), Scheme::MXFP4)]);
    for (asked, dtype, on_load) in
        [(Scheme::MXFP4.into(), "float32", true), (mixed, "bfloat16", false)]
    {
        assert_eq!(model.quantize(asked)?.notes.len(), usize::from(dtype == "bfloat16"));
        assert_eq!(json_at(model.out().join("config.json"))["torch_dtype"], dtype);
        assert_eq!(model.config()["dequantize"] == true, on_load);
    }
    Ok(())
}

#[test]
fn activations_are_announced_on_request_and_for_fp8_experts() -> Result<()> {
    let (llama, mixture) = (Model::decoder("llama", LLAMA), Model::decoder("qwen3_moe", MIXTURE));
    let strategies = |model: &Model, scheme, activations| -> Result<Vec<Value>> {
        let report =
            model.quantize(QuantizeOptions { activations, ..QuantizeOptions::from(scheme) })?;
        let groups = model.config()["config_groups"].take();
        let groups = groups.as_object().unwrap().values();
        let found: Vec<_> = groups.map(|it| it["input_activations"]["strategy"].clone()).collect();
        assert_eq!(
            report.notes.iter().any(|it| it.contains("FP8 activations")),
            !found[0].is_null()
        );
        Ok(found)
    };
    assert_eq!(strategies(&llama, Scheme::FP8_ROW, false)?, [Value::Null]);
    assert_eq!(strategies(&llama, Scheme::FP8_ROW, true)?, ["token"]);
    assert_eq!(strategies(&llama, Scheme::FP8_BLOCK, true)?, ["group"]);
    assert_eq!(strategies(&mixture, Scheme::FP8_ROW, false)?, [json!("token"), Value::Null]);
    assert_refused(strategies(&llama, Scheme::NVFP4, true), &["NVFP4 with FP8"]);
    let mut plain_experts = options(Scheme::FP8_BLOCK, |it| it.layout = Some(Layout::DeepSeek));
    plain_experts.exclude.push(".experts.".into());
    assert_refused(mixture.quantize(plain_experts), &["experts.0", "quantized in this layout"]);
    assert_eq!(mixture.quantize(Scheme::FP8_BLOCK)?.layout, Layout::DeepSeek);
    assert!(mixture.config()["modules_to_not_convert"].to_string().contains("layers.1.mlp.gate\""));
    Ok(())
}

#[test]
fn schemes_mix_by_pattern_with_the_experts_group_first() -> Result<()> {
    let model = Model::decoder("qwen3_moe", MIXTURE);
    let schemes = [("layers.1", Scheme::NVFP4), (".experts.", Scheme::MXFP4)];
    let mixed =
        options(Scheme::FP8_ROW, |it| it.schemes = schemes.map(|(a, b)| (a.into(), b)).into());
    let report = model.quantize(mixed)?;
    assert_eq!(report.runs_in, [Transformers, Vllm, Lowbit]);
    let config = model.config();
    let (groups, mut formats) = (&config["config_groups"], Vec::new());
    assert_eq!(
        [&config["format"], &groups["group_0"]["format"]],
        ["mixed-precision", "mxfp4-pack-quantized"]
    );
    for group in groups.as_object().unwrap().values() {
        let target = json!(r"re:(.*\.)?(layers\.1\.self_attn\.o_proj)$");
        formats.extend(
            group["targets"].as_array().unwrap().contains(&target).then_some(&group["format"]),
        );
    }
    assert_eq!(formats, ["nvfp4-pack-quantized"]);
    for layer in &report.layers {
        let original = Device::host().tensor(model.original(&layer.name), [256, 256])?;
        let expected = original.quantize(layer.scheme)?.dequantize(DType::F32)?.to_vec::<f32>()?;
        assert!(values(&model.out(), &layer.name)? == expected, "{}", layer.name);
    }
    let idle = options(Scheme::FP8_ROW, |it| it.schemes = vec![("lm_head".into(), Scheme::MXFP4)]);
    assert_refused(model.quantize(idle), &["lm_head", "include"]);
    Ok(())
}

#[test]
fn layers_that_a_loader_joins_share_their_whole_tensor_scale() -> Result<()> {
    let names =
        ["0.self_attn.q", "0.self_attn.k", "0.self_attn.v", "0.self_attn.o", "1.self_attn.q"];
    let names = names.map(|name| format!("layers.{name}_proj.weight"));
    // One of them has several pieces.
    let shapes: [&[usize]; 5] = [&[32, 1024], &[1100, 1024], &[16, 1024], &[32, 1024], &[32, 1024]];
    let model = Model::new("llama", &Vec::from_iter(names.iter().map(|it| &**it).zip(shapes)));

    // What a loader computes with: the members as the rows of one matrix.
    let check = |groups: &[&[usize]], scheme: Scheme| -> Result<()> {
        for members in groups {
            let rows = Vec::from_iter(members.iter().map(|&i| model.original(&names[i]))).concat();
            let matrix = Device::host().tensor(&rows, [rows.len() / 1024, 1024])?;
            let expected = matrix.quantize(scheme)?.dequantize(DType::F32)?.to_vec::<f32>()?;
            let read = members.iter().map(|&i| values(&model.out(), &names[i]));
            assert!(
                read.collect::<Result<Vec<_>>>()?.concat() == expected,
                "{members:?} in {scheme}"
            );
        }
        Ok(())
    };
    let (joined, apart): (&[&[usize]], &[&[usize]]) = (&[&[0, 1, 2], &[3], &[4]], &[&[0], &[2]]);
    for (asked, groups) in [
        (Scheme::NVFP4.into(), joined),
        (options(Scheme::FP8_TENSOR, |it| it.activations = true), joined),
        (Scheme::FP8_TENSOR.into(), apart),
        (options(Scheme::NVFP4, |it| it.loaders = vec![Lowbit]), apart),
    ] {
        check(groups, model.quantize(asked)?.layers[0].scheme)?;
    }
    Ok(())
}

#[test]
fn an_older_folder_with_unshared_scales_opens_and_is_mended() -> Result<()> {
    let (scratch, names) =
        (Scratch::new(), ["gate", "up"].map(|it| format!("layers.0.mlp.{it}_proj.weight")));
    let parts = names
        .each_ref()
        .map(|it| ["_packed", "_scale", "_global_scale"].map(|end| format!("{it}{end}")));
    let tensors = parts.iter().zip([448.0, 112.0]).flat_map(
        |([codes, scales, global], divisor)| -> [Stored; 3] {
            [
                (codes, "U8", &[1, 8], vec![0xF1; 8]),
                (scales, "F8_E4M3", &[1, 1], vec![0x7E]),
                (global, "F32", &[1], singles(&[divisor])),
            ]
        },
    );
    scratch.put("in/model.safetensors", safetensors(&Vec::from_iter(tensors)));
    let group = json!({"targets": ["Linear"], "format": "nvfp4-pack-quantized", "weights": {"group_size": 16}});
    let old = json!({"quant_method": "compressed-tensors", "config_groups": {"group_0": group}});
    scratch.put(
        "in/config.json",
        json!({"model_type": "llama", "quantization_config": old}).to_string(),
    );

    let (input, out) = (scratch.path("in"), scratch.path("out"));
    assert_eq!(quantize(&input, &out, Scheme::NVFP4)?.runs_in, [Transformers, Vllm, Lowbit]);
    for folder in [&input, &out] {
        assert_eq!(values(folder, &names[0])?[..2], [0.5, -6.0]);
        assert_eq!(values(folder, &names[1])?[..2], [2.0, -24.0]);
    }
    let globals = parts.map(|[.., global]| stored(&out.join("model.safetensors"), &global).1);
    assert_eq!(globals, [singles(&[112.0]), singles(&[112.0])]);
    Ok(())
}

#[test]
fn a_layer_that_lacks_one_of_a_joined_group_is_targeted_whole() -> Result<()> {
    let names = ["0.self_attn.k", "0.self_attn.v", "1.self_attn.k"]
        .map(|it| format!("layers.{it}_proj.weight"));
    let model = Model::new("gemma4", &Vec::from_iter(names.iter().map(|it| (&**it, &[4, 64][..]))));
    model.quantize(options(Scheme::FP8_ROW, |it| it.exclude = vec!["layers.0".into()]))?;
    let targets = ["k", "v"].map(|it| format!(r"re:(.*\.)?(layers\.1\.self_attn\.{it}_proj)$"));
    assert_eq!(model.config()["config_groups"]["group_0"]["targets"], json!(targets));
    Ok(())
}
