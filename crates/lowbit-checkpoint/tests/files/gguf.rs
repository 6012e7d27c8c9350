//! GGUF's blocks, and its parser under damage.

use super::*;
use lowbit_checkpoint::GgufValue;
use lowbit_conformance::Random;

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// A name, a type, a shape from the last axis, and bytes.
type Tensor<'a> = (&'a str, u32, &'a [u64], Vec<u8>);

fn word(value: u32) -> Vec<u8> {
    value.to_le_bytes().into()
}

fn long(value: u64) -> Vec<u8> {
    value.to_le_bytes().into()
}

fn file(tensors: &[Tensor]) -> Vec<u8> {
    let tokens = [word(8), long(2), text("a"), text("b")].concat();
    file_with(&[("general.name", 8, text("tiny")), ("tokens", 9, tokens)], tensors)
}

/// A file with metadata of (key, type, bytes).
fn file_with(metadata: &[(&str, u32, Vec<u8>)], tensors: &[Tensor]) -> Vec<u8> {
    let counts = [tensors.len(), metadata.len()].map(|count| long(count as u64));
    let mut header = [b"GGUF".to_vec(), word(3), counts.concat()].concat();
    for (key, kind, bytes) in metadata {
        header.extend([text(key), word(*kind), bytes.clone()].concat());
    }
    let mut data = Vec::new();
    for (name, kind, shape, bytes) in tensors {
        header.extend([text(name), word(shape.len() as u32)].concat());
        header.extend(shape.iter().flat_map(|&size| long(size)));
        header.extend([word(*kind), long(data.len() as u64)].concat());
        data.extend(bytes);
        data.resize(data.len().next_multiple_of(32), 0);
    }
    header.resize(header.len().next_multiple_of(32), 0);
    [header, data].concat()
}

fn sample() -> Vec<u8> {
    // Low nibbles count from 0 to 7, and high ones are all -6.
    let run = |len: u8| (0..len).map(|i| 0xF0 | (i % 8)).collect::<Vec<_>>();
    file(&[
        ("mx.weight", 39, &[32, 2], [vec![127], run(16), vec![128], run(16)].concat()),
        ("nv.weight", 40, &[64, 1], [vec![0x38, 0x40, 0x7F, 0xB8], run(32)].concat()),
        ("nv.scale", 0, &[1], singles(&[0.5])),
        ("norm", 0, &[2], singles(&[1.0, 2.0])),
    ])
}

#[test]
fn each_byte_holds_values_half_a_block_apart() -> Result<()> {
    let scratch = Scratch::new();
    let path = scratch.put("in", sample());
    let (mx, nv) = (values(&path, "mx.weight")?, values(&path, "nv.weight")?);
    assert_eq!([mx[1], mx[2], mx[15], mx[16], mx[33], mx[63]], [0.5, 1.0, 6.0, -6.0, 1.0, -12.0]);
    assert_eq!([nv[1], nv[7], nv[8], nv[23], nv[39], nv[55]], [0.25, 3.0, -3.0, 6.0, 0.0, 3.0]);

    let (input, out) = (Checkpoint::open(&path)?, scratch.path("out"));
    lowbit_checkpoint::dequantize(&input, Output::new(&out), &Device::host(), DType::BF16)?;
    let (header, norm) = stored(&out, "norm");
    assert_eq!(header["__metadata__"], json!({"general.name": "tiny", "tokens": r#"["a","b"]"#}));
    assert_eq!(norm, singles(&[1.0, 2.0]));
    Ok(())
}

#[test]
fn an_integer_type_is_listed_but_stops_a_conversion() -> Result<()> {
    let scratch = Scratch::new();
    let path =
        scratch.put("in", file(&[("q", 2, &[32], vec![0; 18]), ("w", 39, &[32], vec![0; 17])]));
    assert_eq!(Checkpoint::open(&path)?.contents()?.plain[0].type_name(), "GGUF type 2");
    assert_refused(values(&path, "w"), &["\"q\"", "GGUF type 2"]);
    Ok(())
}

#[test]
fn q8_0_loads_as_f32_and_converts_beside_mxfp4() -> Result<()> {
    // The f16 scales are 0.5 and 1 + 2^-10. The codes are -128, 127 and then ones.
    let block = |scale: u16| [&scale.to_le_bytes()[..], &[0x80, 0x7F], &[1; 30]].concat();
    let blocks = [block(0x3800), block(0x3C01)].concat();
    let (scratch, host) = (Scratch::new(), Device::host());
    let tensors: [Tensor; 2] =
        [("q", 8, &[32, 2], blocks), ("w.weight", 39, &[32, 1], vec![127; 17])];
    let path = scratch.put("in", file(&tensors));
    let input = Checkpoint::open(&path)?;
    let entry = input.entry("q")?;
    assert_eq!(
        (entry.type_name(), entry.dtype(), entry.size_bytes()),
        ("Q8_0".into(), Some(DType::F32), 68)
    );
    let q = entry.load(&host)?.to_vec::<f32>()?;
    assert_eq!(
        [q[0], q[1], q[31], q[32], q[33]],
        [-64.0, 63.5, 0.5, -128.125, 127.0 + 127.0 / 1024.0]
    );

    assert_eq!(dequantize(&path, &scratch.path("plain"))?, 2);
    crate::writing::quantize(&path, &scratch.path("fp8"), lowbit::Scheme::MXFP8)?;
    for output in ["plain", "fp8"] {
        assert_eq!(stored(&scratch.path(output), "q").1, singles(&q));
    }
    let ragged = scratch.put("ragged", file(&[("q", 8, &[33], vec![0; 68])]));
    assert_refused(Checkpoint::open(ragged), &["not whole blocks"]);
    Ok(())
}

#[test]
fn metadata_keeps_its_types_and_order() -> Result<()> {
    let metadata = [
        ("z", 2, vec![7, 0]),
        ("y", 5, word(u32::MAX)),
        ("x", 6, singles(&[0.1])),
        ("w", 9, [word(12), long(0)].concat()),
        ("v", 9, [word(7), long(1), vec![1]].concat()),
    ];
    let expected = [
        ("z", GgufValue::U16(7)),
        ("y", GgufValue::I32(-1)),
        ("x", GgufValue::F32(0.1)),
        ("w", GgufValue::Array { element_type: 12, values: vec![] }),
        ("v", GgufValue::Array { element_type: 7, values: vec![GgufValue::Bool(true)] }),
    ];
    let scratch = Scratch::new();
    let input = Checkpoint::open(scratch.put("in", file_with(&metadata, &[])))?;
    assert_eq!(input.gguf_metadata(), Some(&expected.map(|(key, it)| (key.to_owned(), it))[..]));
    assert_eq!(Checkpoint::open(scratch.put("other", safetensors(&[])))?.gguf_metadata(), None);
    Ok(())
}

/// One of two parts of a model that has `total` tensors. The global scale is in the second.
fn part(number: u8, total: u32) -> Vec<u8> {
    let mut metadata = vec![
        ("split.no", 2, vec![number, 0]),
        ("split.count", 2, vec![2, 0]),
        ("split.tensors.count", 5, word(total)),
    ];
    if number > 0 {
        return file_with(&metadata, &[("w.scale", 0, &[1], singles(&[4.0]))]);
    }
    metadata.extend([("general.name", 8, text("tiny")), ("general.file_type", 4, word(39))]);
    file_with(&metadata, &[("w.weight", 40, &[64, 1], [vec![0x38; 4], vec![0x11; 32]].concat())])
}

#[test]
fn any_part_of_a_split_model_gives_all_of_it_in_one_file() -> Result<()> {
    let scratch = Scratch::new();
    let parts =
        [0, 1].map(|it| scratch.put(&format!("m-0000{}-of-00002.gguf", it + 1), part(it, 2)));
    for path in &parts {
        assert_eq!(values(path, "w.weight")?, [2.0; 64]);
    }
    dequantize(&parts[1], &scratch.path("out"))?;
    let header = stored(&scratch.path("out"), "w.weight").0;
    assert_eq!(header["__metadata__"], json!({"general.name": "tiny"}));
    assert_refused(dequantize(&parts[1], &parts[0]), &["is the input"]);
    Ok(())
}

#[test]
fn a_split_model_with_a_part_missing_or_foreign_is_refused() {
    let (scratch, second) = (Scratch::new(), "m-00002-of-00002.gguf");
    let first = scratch.put("m-00001-of-00002.gguf", part(0, 3));
    assert_refused(Checkpoint::open(&first), &[second, "is missing"]);
    for other in [part(0, 3), part(1, 2), sample()] {
        scratch.put(second, other);
        assert_refused(Checkpoint::open(&first), &[second, "is not its part 2"]);
    }
    scratch.put(second, part(1, 3));
    assert_refused(Checkpoint::open(&first), &["should hold 3 tensors"]);
    let renamed = scratch.put("m.gguf", part(0, 2));
    assert_refused(Checkpoint::open(renamed), &["must end in \"-00001-of-00002.gguf\""]);
}

/// Loads everything, which must give values or an error.
fn load_all(path: &Path) -> Result<()> {
    let (input, host) = (Checkpoint::open(path)?, Device::host());
    let contents = input.contents()?;
    for weight in &contents.weights {
        assert_eq!(weight.load(&host)?.dequantize(DType::F32)?.shape(), weight.shape);
    }
    contents.plain.iter().try_for_each(|entry| entry.load(&host).map(drop))
}

#[test]
fn no_damage_makes_the_parser_panic() {
    let (scratch, whole, mut random) = (Scratch::new(), sample(), Random::new(5));
    let padding = 24;
    for len in 0..whole.len() - padding {
        assert_refused(load_all(&scratch.put("in", &whole[..len])), &["in\""]);
    }
    let mut opened = 0;
    for _ in 0..20_000 {
        let mut bytes = whole.clone();
        for _ in 0..=random.below(3) {
            let any = random.below(256) as u8;
            let byte = [0, 1, 8, 9, 39, 40, 0x80, 0xFF, any][random.below(9)];
            let (start, len) = (random.below(whole.len() - 8), [1, 1, 1, 8][random.below(4)]);
            bytes[start..][..len].fill(byte);
        }
        opened += usize::from(load_all(&scratch.put("in", bytes)).is_ok());
    }
    assert!((2_000..18_000).contains(&opened), "{opened} opened");
}
