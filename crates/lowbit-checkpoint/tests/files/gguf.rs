//! GGUF's blocks, and its parser under damage.

use super::*;
use lowbit_conformance::Random;

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// A file of (name, type, shape from the last axis, bytes).
fn file(tensors: &[(&str, u32, &[u64], Vec<u8>)]) -> Vec<u8> {
    let (word, long) = (|x: u32| x.to_le_bytes().to_vec(), |x: u64| x.to_le_bytes().to_vec());
    let mut header = [b"GGUF".to_vec(), word(3), long(tensors.len() as u64), long(2)].concat();
    header.extend([text("general.name"), word(8), text("tiny")].concat());
    header.extend([text("tokens"), word(9), word(8), long(2), text("a"), text("b")].concat());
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
        scratch.put("in", file(&[("q", 8, &[32], vec![0; 34]), ("w", 39, &[32], vec![0; 17])]));
    assert_eq!(Checkpoint::open(&path)?.contents()?.plain[0].type_name(), "GGUF type 8");
    assert_refused(values(&path, "w"), &["\"q\"", "GGUF type 8"]);
    Ok(())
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
            let byte = [0, 1, 9, 39, 40, 0x80, 0xFF, any][random.below(8)];
            let (start, len) = (random.below(whole.len() - 8), [1, 1, 1, 8][random.below(4)]);
            bytes[start..][..len].fill(byte);
        }
        opened += usize::from(load_all(&scratch.put("in", bytes)).is_ok());
    }
    assert!((2_000..18_000).contains(&opened), "{opened} opened");
}
