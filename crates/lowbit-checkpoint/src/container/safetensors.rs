//! The header of a safetensors file.

use crate::entry::{Record, Stored};
use crate::{Error, Result};
use safetensors::tensor::TensorInfo;
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use serde_json::value::RawValue;
use serde_json::{Map, json};
use std::collections::BTreeMap;
use std::path::Path;

/// The header's length, which opens a file.
const LENGTH_BYTES: usize = 8;
/// The longest header that readers accept.
const MAX_BYTES: usize = 100_000_000;
const METADATA: &str = "__metadata__";

/// A file's free-form entries, if it has that section.
pub(crate) type Metadata = Option<BTreeMap<String, String>>;

/// Reads a header, and checks it against the file's size.
pub(crate) fn read(path: &Path, bytes: &[u8]) -> Result<(Vec<Record>, Metadata)> {
    let (length, header) = SafeTensors::read_metadata(bytes)
        .map_err(|error| Error::damaged("safetensors file", path, explain(&error, bytes)))?;
    let start = LENGTH_BYTES + length;
    let record = |(name, info): (String, &TensorInfo)| Record {
        name,
        shape: info.shape.clone(),
        stored: Stored::Plain(info.dtype),
        bytes: start + info.data_offsets.0..start + info.data_offsets.1,
    };
    let mut records: Vec<_> = header.tensors().into_iter().map(record).collect();
    records.sort_by(|a, b| (a.bytes.start, &a.name).cmp(&(b.bytes.start, &b.name)));
    Ok((records, header.metadata().clone().map(BTreeMap::from_iter)))
}

/// The cause of a bad header, in a user's terms.
fn explain(error: &SafeTensorError, bytes: &[u8]) -> String {
    match error {
        _ if bytes.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer, and the data was never fetched".into()
        }
        SafeTensorError::HeaderTooSmall | SafeTensorError::InvalidHeaderLength => {
            format!("it ends after {} bytes, inside its header", bytes.len())
        }
        SafeTensorError::HeaderTooLarge => "it does not start with the length of a header".into(),
        SafeTensorError::MetadataIncompleteBuffer => {
            blame(bytes).unwrap_or_else(|| "it has bytes after its last tensor".into())
        }
        other => blame(bytes).unwrap_or_else(|| other.to_string()),
    }
}

/// The first tensor that is at fault, which the `safetensors` crate does not name.
fn blame(bytes: &[u8]) -> Option<String> {
    let (length, rest) = bytes.split_first_chunk::<LENGTH_BYTES>()?;
    let (header, data) = rest.split_at_checked(u64::from_le_bytes(*length).try_into().ok()?)?;
    let entries: BTreeMap<String, &RawValue> = serde_json::from_slice(header).ok()?;
    let faults = entries.iter().filter(|(name, _)| *name != METADATA).filter_map(|(name, text)| {
        let TensorInfo { dtype, shape, data_offsets: (start, end) } =
            match serde_json::from_str(text.get()) {
                Ok(info) => info,
                Err(error) => return Some((0, format!("tensor {name:?} is malformed: {error}"))),
            };
        let bits = shape.iter().try_fold(dtype.bitsize(), |bits, &size| bits.checked_mul(size));
        let given = end.checked_sub(start).and_then(|size| size.checked_mul(8));
        let fault = if bits.is_none() || bits != given {
            format!("has shape {shape:?} of {dtype}, which does not fit bytes {start} to {end}")
        } else if end > data.len() {
            "ends past the end of the file, which may be truncated".into()
        } else {
            return None;
        };
        Some((start, format!("tensor {name:?} {fault}")))
    });
    faults.min().map(|(_, fault)| fault)
}

/// A tensor that will be written.
#[derive(Clone, Debug)]
pub(crate) struct Planned {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl Planned {
    pub(crate) fn bits(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.bitsize()
    }
}

/// The header of tensors in this order, with its length, padded so that data starts on eight bytes.
pub(crate) fn write(path: &Path, tensors: &[Planned], metadata: Metadata) -> Result<Vec<u8>> {
    let mut entries = Map::from_iter(metadata.map(|entries| (METADATA.to_owned(), json!(entries))));
    let mut end = 0;
    for tensor @ Planned { name, dtype, shape } in tensors {
        if !tensor.bits().is_multiple_of(8) {
            let problem = format!("would be {shape:?} of {dtype}, which is not whole bytes");
            return Err(Error::tensor(path, name, problem));
        } else if name == METADATA {
            return Err(Error::tensor(path, name, "has a name that safetensors reserves"));
        }
        let offsets = [end, end + tensor.bits() / 8];
        end = offsets[1];
        entries
            .insert(name.clone(), json!({"dtype": dtype, "shape": shape, "data_offsets": offsets}));
    }
    let mut text = serde_json::Value::Object(entries).to_string().into_bytes();
    text.resize(text.len().next_multiple_of(LENGTH_BYTES), b' ');
    if text.len() > MAX_BYTES {
        return Err(Error::unsupported(path, "needs a header past safetensors' limit of 100 MB"));
    }
    Ok([&(text.len() as u64).to_le_bytes()[..], &text].concat())
}

/// Whether a valid file has the habits of lowbit's writer: a padded header with no spaces, each
/// tensor's `data_offsets` before its `dtype`, and the widest types first. The `safetensors` library
/// starts each tensor with its `dtype`.
pub(crate) fn is_in_lowbits_style(bytes: &[u8], records: &[Record]) -> bool {
    const OPENING: &[u8] = br#"":{"data_offsets":["#;
    let start = records.first().map_or(0, |record| record.bytes.start);
    let width = |record: &Record| match record.stored {
        Stored::Plain(dtype) if !record.bytes.is_empty() => Some(dtype.bitsize()),
        _ => None,
    };
    start.is_multiple_of(LENGTH_BYTES)
        && records.iter().filter_map(width).is_sorted_by(|a, b| a >= b)
        && bytes[..start].windows(OPENING.len()).any(|text| text == OPENING)
}
