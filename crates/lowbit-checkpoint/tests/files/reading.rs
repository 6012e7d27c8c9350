//! Each family's layout, with values worked out by hand.

use super::*;

/// E4M3's 1.5 and 448, and two E2M1 codes: 0.5 in the low nibble and -6 in the high.
const ONE_AND_A_HALF: u8 = 0x3C;
const TOP: u8 = 0x7E;
pub const PAIR: u8 = 0xF1;

pub fn bare(tensors: &[Stored], name: &str) -> Result<Vec<f32>> {
    values(&Scratch::new().put("in", safetensors(tensors)), name)
}

pub fn fp8<'a>(shape: &'a [usize]) -> Stored<'a> {
    ("a.weight", "F8_E4M3", shape, vec![ONE_AND_A_HALF; shape.iter().product()])
}

#[test]
fn deepseeks_ragged_blocks_take_scales_of_any_float_type() -> Result<()> {
    let halves = |bits: [u16; 4]| bits.iter().flat_map(|it| it.to_le_bytes()).collect();
    for (dtype, bytes) in [
        ("F32", singles(&[1.0, 2.0, 4.0, 8.0])),
        ("BF16", halves([0x3F80, 0x4000, 0x4080, 0x4100])),
        ("F16", halves([0x3C00, 0x4000, 0x4400, 0x4800])),
        ("F8_E8M0", vec![127, 128, 129, 130]),
    ] {
        let w =
            bare(&[fp8(&[192, 192]), ("a.weight_scale_inv", dtype, &[2, 2], bytes)], "a.weight")?;
        assert_eq!(
            [w[127 * 192 + 127], w[128], w[128 * 192], w[192 * 192 - 1]],
            [1.5, 3.0, 6.0, 12.0]
        );
    }
    Ok(())
}

#[test]
fn fp8_scales_cover_a_tensor_a_row_or_a_group() -> Result<()> {
    let cases: [(&[usize], &[f32], [f32; 2]); 5] = [
        (&[], &[2.0], [3.0, 3.0]),
        (&[1], &[2.0], [3.0, 3.0]),
        (&[2, 1], &[2.0, 4.0], [3.0, 6.0]),
        (&[2], &[2.0, 4.0], [3.0, 6.0]),
        (&[2, 2], &[1.0, 2.0, 4.0, 8.0], [3.0, 6.0]),
    ];
    for (shape, scales, expected) in cases {
        let input = ("a.input_scale", "F32", &[][..], singles(&[9.0]));
        let w = bare(
            &[fp8(&[2, 130]), ("a.weight_scale", "F32", shape, singles(scales)), input],
            "a.weight",
        )?;
        assert_eq!([w[129], w[130]], expected);
    }
    Ok(())
}

#[test]
fn compressed_tensors_divides_by_its_global_scale_and_modelopt_multiplies() -> Result<()> {
    for (codes, global, value) in [
        ("a.weight_packed", "a.weight_global_scale", 3584.0),
        ("a.weight", "a.weight_scale_2", 0.25),
    ] {
        let tensors: [Stored; 3] = [
            (codes, "U8", &[1, 8], vec![PAIR; 8]),
            ("a.weight_scale", "F8_E4M3", &[1, 1], vec![TOP]),
            (global, "F32", &[1], singles(&[value])),
        ];
        let expected = if value > 1.0 { [0.0625, -0.75] } else { [56.0, -672.0] };
        assert_eq!(bare(&tensors, "a.weight")?[..2], expected);
        assert_refused(bare(&tensors[..2], "a.weight"), &[codes, global]);
    }
    Ok(())
}

#[test]
fn mx_bytes_are_as_wide_as_their_scales_say() -> Result<()> {
    let scale = || ("a.weight_scale", "U8", &[1, 1][..], vec![128]);
    let packed =
        |shape, bytes| bare(&[("a.weight_packed", "U8", shape, bytes), scale()], "a.weight");
    assert_eq!(packed(&[1, 16], vec![PAIR; 16])?[..2], [1.0, -12.0]);
    // The six-bit codes 8, 31, 40 and 1.
    let fp6 = packed(&[1, 24], [0xC8, 0x87, 0x06].repeat(8))?;
    assert_eq!(fp6[..4], [2.0, 15.0, -2.0, 0.25]);
    assert_eq!(bare(&[fp8(&[1, 32]), scale()], "a.weight")?, [3.0; 32]);
    assert_refused(packed(&[1, 20], vec![0; 20]), &["a.weight_scale", "does not fit"]);
    Ok(())
}

#[test]
fn gpt_oss_has_a_matrix_for_each_expert() -> Result<()> {
    let tensors: [Stored; 2] = [
        ("up_blocks", "U8", &[2, 1, 2, 16], vec![PAIR; 64]),
        ("up_scales", "U8", &[2, 1, 2], vec![127, 128, 129, 130]),
    ];
    let w = bare(&tensors, "up")?;
    assert_eq!([w[0], w[32], w[64], w[127]], [0.5, 1.0, 2.0, -48.0]);
    assert_refused(bare(&tensors[..1], "up"), &["up_blocks", "up_scales"]);
    Ok(())
}

#[test]
fn blocks_that_shapes_leave_open_need_a_config() -> Result<()> {
    let tensors = [fp8(&[1, 192]), ("a.weight_scale", "F32", &[1, 2], singles(&[1.0, 2.0]))];
    assert_refused(bare(&tensors, "a.weight"), &["ambiguous", "1x128", "1x96"]);
    let with_groups = |size: Value| {
        let groups = json!({"g": {"weights": {"type": "float", "group_size": size}}});
        let config = json!({"quant_method": "compressed-tensors", "config_groups": groups});
        values(&Scratch::new().model(config, &tensors), "a.weight")
    };
    for size in [json!(128), json!(128.0), json!("128")] {
        assert_eq!(with_groups(size)?[127..129], [1.5, 3.0]);
    }
    assert_refused(with_groups(json!(96)), &["a.weight_scale", "1x96 is not supported"]);
    assert_refused(with_groups(json!(32)), &["a.weight_scale", "no block of the config"]);
    Ok(())
}

#[test]
fn version_one_of_lowbits_layout_opens() -> Result<()> {
    let text = r#"{"version":1,"weights":{
        "a":{"shape":[3,1],"element":"e2m1","block":{"tile":[1,16]},"scale":"e4m3-multiplied"},
        "b":{"shape":[1,1],"element":"e5m2fnuz","block":"row","scale":"float"},
        "c":{"shape":[1,1],"element":"e3m2","block":{"tile":[1,32]},"scale":"e8m0"},
        "d":{"shape":[1,1],"element":"e2m1","block":{"tile":[1,16]},"scale":"e4m3-divided"},
        "e":{"shape":[1,1],"element":"e5m2","block":"tensor","scale":"float"}}}"#;
    let two = |name| (name, "F32", &[1][..], singles(&[2.0]));
    let tensors: [Stored; 12] = [
        ("a", "U8", &[2], vec![PAIR, 0x02]),
        ("a_scale", "F8_E4M3", &[3, 1], vec![0x38, 0x40, 0x48]),
        two("a_scale_2"),
        ("b", "F8_E5M2FNUZ", &[1], vec![0x40]),
        two("b_scale"),
        ("c", "U8", &[1], vec![0x1F]),
        ("c_scale", "U8", &[1, 1], vec![126]),
        ("d", "U8", &[1], vec![0x07]),
        ("d_scale", "F8_E4M3", &[1, 1], vec![0x38]),
        two("d_global_scale"),
        ("e", "F8_E5M2", &[1, 1], vec![0x40]),
        two("e_scale"),
    ];
    let scratch = Scratch::new();
    let file = |text: &str| scratch.put("in", safetensors_with(json!({"lowbit": text}), &tensors));
    let all = ["a", "b", "c", "d", "e"].iter().map(|name| values(&file(text), name));
    assert_eq!(all.collect::<Result<Vec<_>>>()?.concat(), [1.0, -24.0, 8.0, 2.0, 14.0, 3.0, 4.0]);
    assert_refused(values(&file(r#"{"version":3,"weights":[]}"#), "a"), &["version 3"]);
    assert_refused(values(&file(&text.replace("[3,1]", "[30,1]")), "a"), &["\"a\"", "[30, 1]"]);
    Ok(())
}
