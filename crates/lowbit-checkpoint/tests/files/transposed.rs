//! Weights that a model holds with their last two axes swapped.

use crate::*;
use lowbit_conformance::Random;

/// Checks that `dequantize` writes the transpose of what loading the weight whole gives.
fn assert_transposed(file: &[u8], name: &str, dtype: DType) -> Result<()> {
    let (scratch, host) = (Scratch::new(), Device::host());
    let input = Checkpoint::open(scratch.put("in", file))?;
    let whole = input.contents()?.weight(name)?.load(&host)?.dequantize(dtype)?;
    let expected = whole.permute(&[0, 2, 1])?;
    lowbit_checkpoint::dequantize(&input, Output::new(&scratch.path("out")), &host, dtype)?;
    let written = Checkpoint::open(scratch.path("out"))?.entry(name)?.load(&host)?;
    assert_eq!(written.shape(), expected.shape());
    assert!(written.to_bytes()? == expected.to_bytes()?);
    Ok(())
}

#[test]
fn gpt_oss_experts_are_written_as_inputs_by_outputs() -> Result<()> {
    let scratch = Scratch::new();
    let tensors: [Stored; 2] = [
        ("experts.down_proj_blocks", "U8", &[2, 2, 1, 16], vec![0xF1; 64]),
        ("experts.down_proj_scales", "U8", &[2, 2, 1], vec![127, 128, 129, 130]),
    ];
    dequantize(&scratch.put("in", safetensors(&tensors)), &scratch.path("out"))?;
    let (header, bytes) = stored(&scratch.path("out"), "experts.down_proj");
    assert_eq!(header["experts.down_proj"]["shape"], json!([2, 32, 2]));
    let experts = [[0.5, 1.0, -6.0, -12.0].repeat(16), [2.0, 4.0, -24.0, -48.0].repeat(16)];
    assert_eq!(bytes, singles(&experts.concat()));
    Ok(())
}

#[test]
fn a_matrix_of_several_pieces_is_transposed() -> Result<()> {
    let mut random = Random::new(7);
    let mut bytes = |len, first, span| (0..len).map(|_| first + random.below(span) as u8).collect();
    let tensors: [Stored; 2] = [
        ("experts.down_proj_blocks", "U8", &[2, 1101, 31, 16], bytes(2 * 1101 * 31 * 16, 0, 256)),
        ("experts.down_proj_scales", "U8", &[2, 1101, 31], bytes(2 * 1101 * 31, 120, 16)),
    ];
    assert_transposed(&safetensors(&tensors), "experts.down_proj", DType::BF16)
}

#[test]
fn every_kind_of_block_is_transposed_also_where_rows_end_inside_a_byte() -> Result<()> {
    let mut random = Random::new(8);
    // Each matrix takes two runs of columns.
    let [n, k] = [8000, 135];
    for (element, bits, block, scale_shape) in [
        ("e2m1", 4, json!({"tile": [1, 16]}), &[2, 8000, 9][..]),
        ("e3m2", 6, json!({"tile": [128, 128]}), &[2, 63, 2]),
        ("e2m1", 4, json!("row"), &[2, 8000, 1]),
        ("e2m1", 4, json!("tensor"), &[1]),
    ] {
        let weight = json!({"shape": [2, n, k], "element": element, "block": block, "scale": "float", "transposed": true});
        let described = json!({"version": 2, "weights": {"a": weight}}).to_string();
        let size = [2 * n * k * bits / 8];
        let codes = (0..size[0]).map(|_| random.below(256) as u8).collect();
        let scales: Vec<_> =
            (1..=scale_shape.iter().product()).map(|it: usize| it as f32).collect();
        let tensors =
            [("a", "U8", &size[..], codes), ("a_scale", "F32", scale_shape, singles(&scales))];
        assert_transposed(
            &safetensors_with(json!({"lowbit": described}), &tensors),
            "a",
            DType::F32,
        )?;
    }
    Ok(())
}
