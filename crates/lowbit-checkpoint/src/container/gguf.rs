//! The header of a GGUF file.

mod blocks;
pub(crate) mod split;
mod value;

use crate::entry::{Record, Stored};
use safetensors::Dtype;

pub(crate) use blocks::{GgufType, decode_q8_0};
pub use value::GgufValue;

pub(crate) const MAGIC: &[u8] = b"GGUF";
/// Bounds the memory that a header can ask for.
const MAX_VALUES: usize = 1 << 22;
const MAX_TENSORS: usize = 1 << 19;
const MAX_NESTING: usize = 8;

type Parsed<T> = Result<T, String>;

/// A file's metadata, in order.
type Pairs = Vec<(String, GgufValue)>;

fn find<'a>(pairs: &'a [(String, GgufValue)], key: &str) -> Option<&'a GgufValue> {
    pairs.iter().find(|pair| pair.0 == key).map(|pair| &pair.1)
}

fn stored(number: u32) -> Stored {
    Stored::Plain(match number {
        0 => Dtype::F32,
        1 => Dtype::F16,
        8 => return Stored::Gguf(GgufType::Q8_0),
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

    fn value(&mut self, kind: u32, depth: usize) -> Parsed<GgufValue> {
        let too_many = || format!("its metadata has over {MAX_VALUES} values");
        self.values_left = self.values_left.checked_sub(1).ok_or_else(too_many)?;
        Ok(match kind {
            0 => GgufValue::U8(u8::from_le_bytes(self.take()?)),
            1 => GgufValue::I8(i8::from_le_bytes(self.take()?)),
            2 => GgufValue::U16(u16::from_le_bytes(self.take()?)),
            3 => GgufValue::I16(i16::from_le_bytes(self.take()?)),
            4 => GgufValue::U32(self.word()?),
            5 => GgufValue::I32(i32::from_le_bytes(self.take()?)),
            6 => GgufValue::F32(f32::from_le_bytes(self.take()?)),
            7 => GgufValue::Bool(self.take()? != [0]),
            8 => GgufValue::String(self.text()?.to_owned()),
            9 if depth < MAX_NESTING => {
                let (element_type, count) = (self.word()?, self.size()?);
                let values = (0..count).map(|_| self.value(element_type, depth + 1));
                GgufValue::Array { element_type, values: values.collect::<Parsed<_>>()? }
            }
            9 => return Err(format!("its metadata has arrays over {MAX_NESTING} deep")),
            10 => GgufValue::U64(u64::from_le_bytes(self.take()?)),
            11 => GgufValue::I64(i64::from_le_bytes(self.take()?)),
            12 => GgufValue::F64(f64::from_le_bytes(self.take()?)),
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
            Stored::Gguf(kind) if shape.last().is_some_and(|k| k % kind.block_len() == 0) => {
                kind.size(len)
            }
            Stored::Gguf(_) => return Err(fault("not whole blocks")),
        };
        Ok(Record { name, shape, stored, bytes: start..start.saturating_add(size) })
    }
}

/// Reads a header, and checks it against the file's size.
pub(crate) fn read(bytes: &[u8]) -> Parsed<(Vec<Record>, Pairs)> {
    let mut reader = Reader { rest: bytes, values_left: MAX_VALUES };
    let (_magic, version) = (reader.word()?, reader.word()?);
    if !(2..=3).contains(&version) {
        return Err(format!("its version is {version}, and lowbit reads little-endian 2 and 3"));
    }
    let (tensors, pairs) = (reader.size()?, reader.size()?);
    if tensors > MAX_TENSORS {
        return Err(format!("it claims {tensors} tensors, and the limit is {MAX_TENSORS}"));
    }
    let mut metadata = Pairs::new();
    for _ in 0..pairs {
        let (key, kind) = (reader.text()?, reader.word()?);
        metadata.push((key.to_owned(), reader.value(kind, 0)?));
    }
    let mut records = (0..tensors).map(|_| reader.record()).collect::<Parsed<Vec<_>>>()?;
    let alignment = find(&metadata, "general.alignment").map_or(Some(32), GgufValue::as_u64);
    let alignment = alignment.filter(|&size| size.is_power_of_two() && size <= u32::MAX.into());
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
    Ok((records, metadata))
}
