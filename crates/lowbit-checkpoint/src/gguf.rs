//! GGUF files: their header, and the blocks of their two FP4 types.

use crate::entry::{Record, Stored};
use crate::header::Metadata;
use lowbit::Scheme;
use safetensors::Dtype;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::fmt;

pub(crate) const MAGIC: &[u8] = b"GGUF";
/// Bounds the memory that a header can ask for.
const MAX_VALUES: usize = 1 << 22;
const MAX_TENSORS: usize = 1 << 19;
const MAX_NESTING: usize = 8;

type Parsed<T> = Result<T, String>;

/// A type that safetensors lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GgufType {
    Mxfp4,
    Nvfp4,
    /// One of the integer quantizations, which lowbit does not decode.
    Other(u32),
}

impl fmt::Display for GgufType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mxfp4 => f.write_str("MXFP4"),
            Self::Nvfp4 => f.write_str("NVFP4"),
            Self::Other(number) => write!(f, "GGUF type {number}"),
        }
    }
}

impl GgufType {
    pub(crate) fn scheme(self) -> Option<Scheme> {
        match self {
            Self::Mxfp4 => Some(Scheme::MXFP4),
            Self::Nvfp4 => Some(Scheme::NVFP4),
            Self::Other(_) => None,
        }
    }

    /// The values of a block, and the scale bytes that open it.
    fn block(self) -> (usize, usize) {
        if self == Self::Nvfp4 { (64, 4) } else { (32, 1) }
    }

    /// The bytes of whole blocks of so many values.
    pub(crate) fn size(self, len: usize) -> usize {
        let (values, scales) = self.block();
        len / values * (scales + values / 2)
    }

    /// Splits whole blocks into codes, with the even one in the low nibble, and scales.
    pub(crate) fn split(self, blocks: &[u8]) -> (Vec<u8>, Vec<u8>) {
        let (values, count) = self.block();
        let (mut codes, mut scales) = (Vec::with_capacity(blocks.len()), Vec::new());
        for block in blocks.chunks_exact(count + values / 2) {
            scales.extend(block[..count].iter().map(|&scale| match (self, scale) {
                // These scales have no sign, and their NaN code means zero.
                (Self::Nvfp4, 0x7F) => 0,
                (Self::Nvfp4, _) => scale & 0x7F,
                _ => scale,
            }));
            // Under each scale, low nibbles hold the first half of the values.
            for run in block[count..].chunks_exact(values / count / 2) {
                let pairs = run.as_chunks::<2>().0;
                codes.extend(pairs.iter().map(|[even, odd]| even & 0xF | odd << 4));
                codes.extend(pairs.iter().map(|[even, odd]| even >> 4 | odd & 0xF0));
            }
        }
        (codes, scales)
    }
}

fn stored(number: u32) -> Stored {
    Stored::Plain(match number {
        0 => Dtype::F32,
        1 => Dtype::F16,
        24 => Dtype::I8,
        25 => Dtype::I16,
        26 => Dtype::I32,
        27 => Dtype::I64,
        28 => Dtype::F64,
        30 => Dtype::BF16,
        39 => return Stored::Gguf(GgufType::Mxfp4),
        40 => return Stored::Gguf(GgufType::Nvfp4),
        other => return Stored::Gguf(GgufType::Other(other)),
    })
}

struct Reader<'a> {
    rest: &'a [u8],
    values_left: usize,
}

const ENDS_EARLY: &str = "it ends inside its header, so it may be truncated";

impl<'a> Reader<'a> {
    fn take<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or(ENDS_EARLY)?;
        self.rest = rest;
        Ok(*bytes)
    }

    fn word(&mut self) -> Parsed<u32> {
        self.take().map(u32::from_le_bytes)
    }

    fn size(&mut self) -> Parsed<usize> {
        self.take().map(|bytes| u64::from_le_bytes(bytes).try_into().unwrap_or(usize::MAX))
    }

    fn text(&mut self) -> Parsed<&'a str> {
        let size = self.size()?;
        let bytes = self.rest.split_off(..size).ok_or(ENDS_EARLY)?;
        str::from_utf8(bytes).map_err(|_| "its header has text that is not UTF-8".into())
    }

    fn value(&mut self, kind: u32, depth: usize) -> Parsed<Value> {
        let too_many = || format!("its metadata has over {MAX_VALUES} values");
        self.values_left = self.values_left.checked_sub(1).ok_or_else(too_many)?;
        // JSON has no infinity or NaN.
        let float = |x: f64| if x.is_finite() { json!(x) } else { json!(x.to_string()) };
        Ok(match kind {
            0 => json!(u8::from_le_bytes(self.take()?)),
            1 => json!(i8::from_le_bytes(self.take()?)),
            2 => json!(u16::from_le_bytes(self.take()?)),
            3 => json!(i16::from_le_bytes(self.take()?)),
            4 => json!(self.word()?),
            5 => json!(i32::from_le_bytes(self.take()?)),
            6 => float(f32::from_le_bytes(self.take()?).into()),
            7 => json!(self.take()? != [0]),
            8 => json!(self.text()?),
            9 if depth < MAX_NESTING => {
                let (kind, count) = (self.word()?, self.size()?);
                (0..count).map(|_| self.value(kind, depth + 1)).collect::<Parsed<_>>()?
            }
            9 => return Err(format!("its metadata has arrays over {MAX_NESTING} deep")),
            10 => json!(u64::from_le_bytes(self.take()?)),
            11 => json!(i64::from_le_bytes(self.take()?)),
            12 => float(f64::from_le_bytes(self.take()?)),
            _ => return Err(format!("its metadata has a value of the unknown type {kind}")),
        })
    }

    /// A tensor, whose bytes are counted from the start of the data.
    fn record(&mut self) -> Parsed<Record> {
        let (name, rank) = (self.text()?.to_owned(), self.word()?);
        if rank > 4 {
            return Err(format!("tensor {name:?} has {rank} axes, and GGUF allows 4"));
        }
        let mut shape = (0..rank).map(|_| self.size()).collect::<Parsed<Vec<_>>>()?;
        shape.reverse();
        let (stored, start) = (stored(self.word()?), self.size()?);
        let fault = |what: &str| format!("tensor {name:?} has shape {shape:?}, which is {what}");
        // Room for the widest type's bits, with no zero to hide an overflow.
        if shape.iter().try_fold(64usize, |bits, &size| bits.checked_mul(size.max(1))).is_none() {
            return Err(fault("too large"));
        }
        let len: usize = shape.iter().product();
        let size = match stored {
            Stored::Plain(dtype) => len * dtype.bitsize() / 8,
            Stored::Gguf(GgufType::Other(_)) => 0,
            Stored::Gguf(kind) if shape.last().is_some_and(|k| k % kind.block().0 == 0) => {
                kind.size(len)
            }
            Stored::Gguf(_) => return Err(fault("not whole blocks")),
        };
        Ok(Record { name, shape, stored, bytes: start..start.saturating_add(size) })
    }
}

/// Reads a header, and checks it against the file's size. Metadata that is not text becomes JSON.
pub(crate) fn read(bytes: &[u8]) -> Parsed<(Vec<Record>, Metadata)> {
    let mut reader = Reader { rest: bytes, values_left: MAX_VALUES };
    let (_magic, version) = (reader.word()?, reader.word()?);
    if !(2..=3).contains(&version) {
        return Err(format!("its version is {version}, and lowbit reads little-endian 2 and 3"));
    }
    let (tensors, pairs) = (reader.size()?, reader.size()?);
    if tensors > MAX_TENSORS {
        return Err(format!("it claims {tensors} tensors, and the limit is {MAX_TENSORS}"));
    }
    let mut metadata = BTreeMap::new();
    for _ in 0..pairs {
        let (key, kind) = (reader.text()?, reader.word()?);
        let text = match reader.value(kind, 0)? {
            Value::String(text) => text,
            other => other.to_string(),
        };
        metadata.insert(key.to_owned(), text);
    }
    let mut records = (0..tensors).map(|_| reader.record()).collect::<Parsed<Vec<_>>>()?;
    let alignment = metadata.get("general.alignment").map_or(Ok(32), |text| text.parse::<u32>());
    let alignment = alignment.ok().filter(|size| size.is_power_of_two());
    let alignment = alignment.ok_or("its alignment is not a power of two")? as usize;
    let data = (bytes.len() - reader.rest.len()).next_multiple_of(alignment);

    records.sort_by_key(|record| (record.bytes.start, record.bytes.end));
    let mut free = 0;
    for Record { name, bytes: range, .. } in &mut records {
        *range = data.saturating_add(range.start)..data.saturating_add(range.end);
        if range.end > bytes.len() {
            return Err(format!(
                "tensor {name:?} ends past the end of the file, which may be truncated"
            ));
        } else if range.start < free {
            return Err(format!("tensor {name:?} overlaps the one before it"));
        }
        free = range.end;
    }
    // An unknown type takes whatever lies before the next tensor.
    let mut next = bytes.len();
    for record in records.iter_mut().rev() {
        if matches!(record.stored, Stored::Gguf(GgufType::Other(_))) {
            record.bytes.end = next;
        }
        next = record.bytes.start;
    }
    Ok((records, Some(metadata)))
}
