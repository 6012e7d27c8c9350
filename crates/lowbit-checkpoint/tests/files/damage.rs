//! Checkpoints that are incomplete, hostile or of another kind.

use super::*;

fn codes() -> Stored<'static> {
    ("a.weight", "F8_E4M3", &[1, 2], vec![0x38, 0x40])
}

fn scale(name: &str) -> Stored<'_> {
    (name, "F32", &[1], singles(&[2.0]))
}

#[test]
fn shards_must_be_inside_the_folder_and_hold_what_the_index_lists() -> Result<()> {
    let scratch = Scratch::new();
    let outside = scratch.put("outside", safetensors(&[scale("a.weight_scale")]));
    scratch.put("in/one.safetensors", safetensors(&[codes()]));
    scratch.put("in/two.safetensors", safetensors(&[scale("a.weight_scale")]));
    assert_refused(values(&scratch.path("in"), "a.weight"), &["index.json"]);
    let with_scale_in = |shard: &str| {
        let map = json!({"a.weight": "one.safetensors", "a.weight_scale": shard});
        scratch.put("in/model.safetensors.index.json", json!({"weight_map": map}).to_string());
        values(&scratch.path("in"), "a.weight")
    };
    assert_eq!(with_scale_in("two.safetensors")?, [2.0, 4.0]);
    for (shard, cause) in [
        ("../outside", "outside the folder"),
        (outside.to_str().unwrap(), "outside the folder"),
        ("three.safetensors", "missing"),
        ("one.safetensors", "the index lists it"),
    ] {
        assert_refused(with_scale_in(shard), &["a.weight_scale", shard, cause]);
    }
    Ok(())
}

#[test]
fn codes_are_never_taken_without_their_scale() {
    let scratch = Scratch::new();
    let bare = |tensors: &[Stored]| values(&scratch.put("in", safetensors(tensors)), "a.weight");
    let in_model = values(&scratch.model(json!({"quant_method": "fp8"}), &[codes()]), "a.weight");
    assert_refused(in_model, &["a.weight", "model.safetensors", "missing its scale"]);
    assert_refused(bare(&[codes(), scale("a.scale_weight")]), &["ambiguous", "a.scale_weight"]);
    assert_refused(bare(&[scale("a.weight_scale")]), &["a.weight_scale", "missing"]);
    let both = [codes(), scale("a.weight_scale"), scale("a.weight_scale_inv")];
    assert_refused(bare(&both), &["ambiguous"]);
    let integers = ("a.weight", "I8", &[1, 2][..], vec![1, 2]);
    assert_refused(bare(&[integers, scale("a.weight_scale")]), &["a.weight", "I8"]);
}

#[test]
fn another_method_of_quantization_is_refused() -> Result<()> {
    let scratch = Scratch::new();
    let with =
        |config| values(&scratch.model(config, &[codes(), scale("a.weight_scale")]), "a.weight");
    assert_refused(with(json!({"quant_method": "gptq"})), &["config.json", "gptq"]);
    let groups = json!({"g": {"weights": {"type": "int"}}});
    let integers = json!({"quant_method": "compressed-tensors", "config_groups": groups});
    assert_refused(with(integers), &["config.json", "integer"]);
    for (algorithm, known) in [("FP8", true), ("INT4_AWQ", false)] {
        let config = json!({"quantization": {"quant_algo": algorithm}});
        scratch.put("model/hf_quant_config.json", config.to_string());
        assert_eq!(with(Value::Null).is_ok(), known);
    }
    scratch.put("model/config.json", "{\n\"a\": ");
    assert_refused(values(&scratch.path("model"), "a.weight"), &["config.json", "line 2"]);
    Ok(())
}

#[test]
fn a_truncated_file_names_the_tensor_that_is_cut() {
    let (scratch, whole) = (Scratch::new(), safetensors(&[codes(), scale("a.weight_scale")]));
    let path = scratch.put("cut", &whole[..whole.len() - 1]);
    assert_refused(Checkpoint::open(path), &["cut\"", "a.weight_scale", "truncated"]);
}

#[test]
fn no_mix_of_names_types_and_shapes_makes_a_reader_panic() {
    let (scratch, mut random) = (Scratch::new(), lowbit_conformance::Random::new(6));
    let types =
        [("U8", 1), ("F8_E4M3", 1), ("F8_E8M0", 1), ("F32", 4), ("I32", 4), ("U32", 4), ("I8", 1)];
    let names = [
        &["a.weight", "a.weight_packed", "a.weight_blocks"][..],
        &["a.weight_scale", "a.weight_scale_inv", "a.weight_scales", "a.scale", "a.scales"],
        &["a.weight_scale_2", "a.weight_global_scale", "a.global_scale", "b", "c", "scaled_fp8"],
    ];
    let mut opened = 0;
    for _ in 0..20_000 {
        let shapes = [4, 3, 2].map(|ranks| {
            let size = |_| [0, 1, 1, 1, 2, 2, 8, 16, 24, 32][random.below(10)];
            let sizes: Vec<usize> = (0..3).map(size).collect();
            sizes[..random.below(ranks)].to_vec()
        });
        let tensor = |i: usize| {
            let ((dtype, size), shape) = (types[random.below(types.len())], &shapes[i][..]);
            let name = names[i][random.below(names[i].len())];
            (name, dtype, shape, vec![0x38; size * shape.iter().product::<usize>()])
        };
        let path = scratch.put("in", {
            let tensors = [0, 1, 2].map(tensor);
            let format = ["nvfp4", "mxfp8", "float8_e4m3fn"].get(random.below(12));
            let marks = format.map(|it| json!({"layers": {"a": {"format": it}}}).to_string());
            let metadata = marks.map_or(json!({}), |it| json!({"_quantization_metadata": it}));
            safetensors_with(metadata, &tensors)
        });
        opened += usize::from(values(&path, "a.weight").is_ok());
    }
    assert!(opened > 20, "{opened} opened");
}
