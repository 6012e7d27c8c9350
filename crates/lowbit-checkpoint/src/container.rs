//! The kinds of file that hold tensors. A container gives each tensor's name, type, shape and bytes.
//! What the tensors mean together is a layout, which [`crate::read`] works out.

pub(crate) mod gguf;
pub(crate) mod safetensors;

use crate::entry::Record;
use crate::{Entry, Error, GgufValue, Result};
use memmap2::Mmap;
use std::fs::File;
use std::path::{Path, PathBuf};

pub(crate) use self::safetensors::{Metadata, Planned};

/// One mapped file of tensors.
pub(crate) struct Shard {
    pub path: PathBuf,
    /// The metadata of a safetensors file.
    pub metadata: Metadata,
    /// The metadata of a GGUF file, in the file's order.
    pub gguf: Option<Vec<(String, GgufValue)>>,
    map: Mmap,
    records: Vec<Record>,
}

/// Opens a regular file. Opening a pipe would wait for a writer.
pub(crate) fn open_file(path: &Path) -> Result<File> {
    let failed = Error::io("read", path);
    if !std::fs::metadata(path).map_err(&failed)?.is_file() {
        return Err(failed(std::io::Error::other("it is not a regular file")));
    }
    File::open(path).map_err(&failed)
}

impl Shard {
    pub(crate) fn open(path: PathBuf) -> Result<Self> {
        // SAFETY: the map is only read, and `Checkpoint::open` says that files must not change.
        let map = unsafe { Mmap::map(&open_file(&path)?) }.map_err(Error::io("read", &path))?;
        if map.starts_with(gguf::MAGIC) {
            let (records, pairs) =
                gguf::read(&map).map_err(|reason| Error::damaged("GGUF file", &path, reason))?;
            Ok(Self { path, metadata: None, gguf: Some(pairs), map, records })
        } else {
            let (records, metadata) = safetensors::read(&path, &map)?;
            Ok(Self { path, metadata, gguf: None, map, records })
        }
    }

    pub(crate) fn entry(&self, place: usize) -> Entry<'_> {
        let Record { name, shape, stored, bytes } = &self.records[place];
        Entry { name, shape, path: &self.path, stored: *stored, bytes: &self.map[bytes.clone()] }
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        (0..self.records.len()).map(|place| self.entry(place))
    }

    /// One entry of a safetensors file's metadata.
    pub(crate) fn metadata_entry(&self, key: &str) -> Option<&str> {
        self.metadata.as_ref()?.get(key).map(String::as_str)
    }

    /// Its metadata as safetensors holds it, which is only as text.
    pub(crate) fn text_metadata(&self) -> Metadata {
        let as_text = |(key, value): &(String, GgufValue)| (key.clone(), value.to_text());
        match &self.gguf {
            Some(pairs) => Some(pairs.iter().map(as_text).collect()),
            None => self.metadata.clone(),
        }
    }

    /// Whether it is laid out as lowbit lays out a file.
    pub(crate) fn is_in_lowbits_style(&self) -> bool {
        self.gguf.is_none() && safetensors::is_in_lowbits_style(&self.map, &self.records)
    }
}
