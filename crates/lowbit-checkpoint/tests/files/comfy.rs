//! ComfyUI's layouts, whose names are ModelOpt's and whose bytes are not.

use crate::writing::quantize;
use crate::*;
use lowbit::Scheme;

fn mark(settings: Value) -> Stored<'static> {
    let mut text = settings.to_string().into_bytes();
    text.resize(64, b' ');
    ("m.a.comfy_quant", "U8", &[64], text)
}

fn listing(layer: &str, format: &str) -> Value {
    json!({"_quantization_metadata": json!({"layers": {layer: {"format": format}}}).to_string()})
}

fn read(metadata: Value, tensors: &[Stored]) -> Result<Vec<f32>> {
    values(&Scratch::new().put("in", safetensors_with(metadata, tensors)), "m.a.weight")
}

/// One tile of scales, so that its shape is that of plain rows. Each byte of codes is 0.5 in its low
/// nibble and -6 in its high one.
fn nvfp4() -> Vec<Stored<'static>> {
    let mut scales = vec![0x38; 512];
    // Row 32 follows row 0, and row 1 starts at byte 16. The values are 2, 4 and 8.
    (scales[1], scales[4], scales[16]) = (0x40, 0x48, 0x50);
    vec![
        ("m.a.weight", "U8", &[128, 32], vec![0xF1; 128 * 32]),
        ("m.a.weight_scale", "F8_E4M3", &[128, 4], scales),
        ("m.a.weight_scale_2", "F32", &[], singles(&[0.5])),
    ]
}

fn fp8(dtype: &'static str, scale: &'static str) -> Vec<Stored<'static>> {
    vec![("m.a.weight", dtype, &[1, 2], vec![0x3C, 0x40]), (scale, "F32", &[], singles(&[4.0]))]
}

#[test]
fn nvfp4_starts_in_the_high_nibble_and_has_tiled_scales() -> Result<()> {
    let marked = [nvfp4(), vec![mark(json!({"format": "nvfp4"}))]].concat();
    for w in [
        read(json!({}), &marked)?,
        read(listing("m.a", "nvfp4"), &nvfp4())?,
        read(listing("a", "nvfp4"), &nvfp4())?,
    ] {
        assert_eq!([w[0], w[1], w[16], w[32 * 64], w[64]], [-3.0, 0.25, -6.0, -12.0, -24.0]);
    }
    // With no mark, the same tensors are ModelOpt's.
    let w = read(json!({}), &nvfp4())?;
    assert_eq!([w[0], w[1], w[16], w[64], w[4 * 64]], [0.25, -3.0, 0.5, 1.0, 2.0]);
    Ok(())
}

#[test]
fn mxfp8_scales_are_padded_to_whole_tiles() -> Result<()> {
    // 160 rows of 5 scales take 2 by 2 tiles. Row 129 of column 4 is byte 16 of the last.
    let mut scales = vec![127; 2048];
    (scales[512], scales[1024 + 3], scales[1536 + 16]) = (128, 129, 130);
    for dtype in ["U8", "F8_E8M0"] {
        let tensors: [Stored; 3] = [
            ("m.a.weight", "F8_E4M3", &[160, 160], vec![0x3C; 160 * 160]),
            ("m.a.weight_scale", dtype, &[256, 8], scales.clone()),
            mark(json!({"format": "mxfp8"})),
        ];
        let w = read(json!({}), &tensors)?;
        let found = [w[127], w[128], w[128 * 160 + 96], w[129 * 160 + 128]];
        assert_eq!(found, [1.5, 3.0, 6.0, 12.0]);
        assert_eq!(w.iter().filter(|&&value| value != 1.5).count(), 3 * 32);
    }
    Ok(())
}

#[test]
fn pieces_that_start_inside_a_tile_find_their_scales() -> Result<()> {
    // A piece has 1092 of these rows. Row 1093 is row 69 of the ninth row of 8 tiles.
    let mut scales = vec![127; 1152 * 32];
    scales[8 * 8 * 512 + 5 * 16 + 2 * 4] = 128;
    let tensors: [Stored; 2] = [
        ("m.a.weight", "F8_E4M3", &[1120, 960], vec![0x38; 1120 * 960]),
        ("m.a.weight_scale", "U8", &[1152, 32], scales),
    ];
    let w = read(listing("m.a", "mxfp8"), &tensors)?;
    assert_eq!(w.iter().position(|&value| value == 2.0), Some(1093 * 960));
    Ok(())
}

#[test]
fn fp8_is_read_however_it_is_marked() -> Result<()> {
    let old: [Stored; 4] = [
        ("m.scaled_fp8", "F8_E4M3", &[0], vec![]),
        ("m.a.scale_input", "F32", &[], singles(&[9.0])),
        ("m.b.weight", "F32", &[1, 1], singles(&[5.0])),
        ("m.b.scale_weight", "F32", &[], singles(&[1.0])),
    ];
    let old = [fp8("F8_E4M3", "m.a.scale_weight"), old.into()].concat();
    assert_eq!(read(json!({}), &old)?, [6.0, 8.0]);
    let new = fp8("F8_E4M3", "m.a.weight_scale");
    assert_eq!(read(listing("m.a", "float8_e4m3fn"), &new)?, [6.0, 8.0]);
    // ComfyUI takes FP8 that has no mark at face value.
    let unscaled = ("m.b.weight", "F8_E4M3", &[1, 1][..], vec![0x38]);
    let others = vec![mark(json!({"format": "float8_e5m2"})), unscaled];
    let e5m2 = [fp8("F8_E5M2", "m.a.weight_scale"), others].concat();
    assert_eq!(read(json!({}), &e5m2)?, [4.0, 8.0]);
    Ok(())
}

#[test]
fn what_a_mark_does_not_settle_is_refused() {
    let with = |others: &[Stored<'static>]| read(json!({}), &[&nvfp4(), others].concat());
    let good = || mark(json!({"format": "nvfp4"}));
    assert_refused(with(&[mark(json!({"format": "int8_tensorwise"}))]), &["int8_tensorwise"]);
    assert_refused(with(&[mark(json!({"format": "mxfp8"}))]), &["of U8", "mxfp8"]);
    assert_refused(with(&[mark(json!({"format": "nvfp4", "convrot": true}))]), &["convrot"]);
    assert_refused(with(&[mark(json!({}))]), &["names no format"]);
    assert_refused(with(&[mark(json!([]))]), &["m.a.comfy_quant", "JSON"]);
    let smoothing = ("m.a.pre_quant_scale", "F32", &[1][..], singles(&[2.0]));
    assert_refused(with(&[good(), smoothing]), &["pre_quant_scale", "cannot apply"]);
    assert_refused(read(listing("other", "nvfp4"), &nvfp4()), &["does not give its format"]);
    assert_refused(read(listing("m.a", "nvfp4"), &nvfp4()[..2]), &["m.a.weight_scale_2"]);
    assert_refused(read(json!({"_quantization_metadata": "{"}), &nvfp4()), &["ComfyUI file"]);

    let in_rows: [Stored; 2] = [
        ("m.a.weight", "F8_E4M3", &[2, 32], vec![0; 64]),
        ("m.a.weight_scale", "U8", &[2, 1], vec![127; 2]),
    ];
    assert_refused(read(listing("m.a", "mxfp8"), &in_rows), &["needs [128, 4]"]);
    let wide: [Stored; 3] = [
        ("scaled_fp8", "F8_E4M3", &[0], vec![]),
        ("m.a.weight", "F32", &[1, 1], singles(&[5.0])),
        ("m.a.scale_weight", "F32", &[], singles(&[2.0])),
    ];
    assert_refused(read(json!({}), &wide), &["is F32", "m.a.scale_weight"]);

    let mut exported = listing("m.a", "nvfp4");
    exported["quantization_config"] = json!(r#"{"quant_algo": "NVFP4"}"#);
    assert_refused(read(exported, &nvfp4()), &["ambiguous", "ModelOpt"]);
}

#[test]
fn no_mark_survives_a_conversion() -> Result<()> {
    let (scratch, mut metadata) = (Scratch::new(), listing("m.a", "nvfp4"));
    metadata["title"] = json!("kept");
    let marks = vec![mark(json!({"format": "nvfp4"})), ("scaled_fp8", "F8_E4M3", &[0], vec![])];
    let input = scratch.put("in", safetensors_with(metadata, &[nvfp4(), marks].concat()));
    let (plain, again) = (scratch.path("plain"), scratch.path("again"));
    dequantize(&input, &plain)?;
    quantize(&input, &again, Scheme::NVFP4)?;
    assert_eq!(values(&again, "m.a.weight")?, values(&input, "m.a.weight")?);
    for output in [plain, again] {
        let header = stored(&output, "m.a.weight").0;
        let text = header.to_string();
        assert!(
            ["comfy", "scaled_fp8", "_metadata\""].iter().all(|it| !text.contains(it)),
            "{text}"
        );
        assert_eq!(header["__metadata__"]["title"], "kept");
    }
    Ok(())
}
