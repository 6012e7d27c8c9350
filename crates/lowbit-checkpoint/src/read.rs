//! Reading a safetensors file.

use crate::{Error, Result};
use lowbit::formats::narrow_to_odd;
use lowbit::{DType, Device, Tensor};
use memmap2::Mmap;
use safetensors::tensor::Metadata;
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

/// The header's length, which opens a file.
pub(crate) const LENGTH_BYTES: usize = 8;

const TYPES: [(Dtype, DType); 12] = [
    (Dtype::F32, DType::F32),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F8_E4M3, DType::E4M3),
    (Dtype::F8_E5M2, DType::E5M2),
    (Dtype::F8_E4M3FNUZ, DType::E4M3Fnuz),
    (Dtype::F8_E5M2FNUZ, DType::E5M2Fnuz),
    (Dtype::F6_E2M3, DType::E2M3),
    (Dtype::F6_E3M2, DType::E3M2),
    (Dtype::F4, DType::E2M1),
    (Dtype::F8_E8M0, DType::E8M0),
    (Dtype::U8, DType::U8),
];

/// The file's name for a type.
pub(crate) fn stored_type(dtype: DType) -> Dtype {
    TYPES.iter().find(|pair| pair.1 == dtype.unpacked()).map_or(Dtype::U8, |pair| pair.0)
}

/// A safetensors file whose header has been checked against its size.
pub struct SafetensorsFile {
    path: PathBuf,
    map: Mmap,
    data_start: usize,
    header: Metadata,
}

/// One tensor of a file.
#[derive(Clone)]
pub struct Entry<'a> {
    file: &'a SafetensorsFile,
    /// Its name.
    pub name: String,
    /// Its shape, in values.
    pub shape: &'a [usize],
    pub(crate) stored: Dtype,
    pub(crate) bytes: &'a [u8],
}

impl SafetensorsFile {
    /// Maps a file. It must not change while it is open.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let damaged = |reason: String| Error::Damaged { path: path.to_owned(), reason };
        // Opening a pipe would wait for a writer.
        if !std::fs::metadata(path).map_err(Error::io("read", path))?.is_file() {
            return Err(damaged("it is a folder or a device".into()));
        }
        let file = File::open(path).map_err(Error::io("read", path))?;
        // SAFETY: the map is only read, and `open` documents that the file must not change.
        let map = unsafe { Mmap::map(&file) }.map_err(Error::io("read", path))?;
        let (header_len, header) =
            SafeTensors::read_metadata(&map).map_err(|error| damaged(explain(&error, &map)))?;
        Ok(Self { path: path.to_owned(), data_start: LENGTH_BYTES + header_len, header, map })
    }

    /// Where the file is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The header's free-form entries, if it has that section.
    pub fn metadata(&self) -> Option<BTreeMap<String, String>> {
        self.header.metadata().clone().map(BTreeMap::from_iter)
    }

    /// The tensors, in the order of their data.
    pub fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        self.header.offset_keys().into_iter().filter_map(|name| self.entry(&name).ok())
    }

    /// The tensor with this name.
    pub fn entry(&self, name: &str) -> Result<Entry<'_>> {
        let missing = || Error::Tensor {
            path: self.path.clone(),
            name: name.to_owned(),
            problem: "does not exist".into(),
        };
        let info = self.header.info(name).ok_or_else(missing)?;
        let bytes = &self.map[self.data_start..][info.data_offsets.0..info.data_offsets.1];
        Ok(Entry {
            file: self,
            name: name.to_owned(),
            shape: &info.shape,
            stored: info.dtype,
            bytes,
        })
    }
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
            format!(
                "its {} bytes are not what its header describes, so it may be truncated",
                bytes.len()
            )
        }
        other => other
            .to_string()
            .chars()
            .flat_map(|c| if c.is_control() { c.escape_default().collect() } else { vec![c] })
            .collect(),
    }
}

impl Entry<'_> {
    /// The number of values.
    pub fn len(&self) -> usize {
        self.bytes.len() * 8 / self.stored.bitsize()
    }

    /// Whether there are no values.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// The bytes that it takes in the file.
    pub fn size_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// The type that it loads as, if lowbit has one. F64 loads as f32.
    pub fn dtype(&self) -> Option<DType> {
        let found = TYPES.iter().find(|pair| pair.0 == self.stored).map(|pair| pair.1);
        found.or((self.stored == Dtype::F64).then_some(DType::F32))
    }

    /// Whether it holds floats.
    pub fn is_float(&self) -> bool {
        self.dtype().and_then(DType::format).is_some()
    }

    /// Copies it to a device.
    pub fn load(&self, device: &Device) -> Result<Tensor> {
        Ok(self.load_range(device, 0..self.len(), |value| value as f32)?.reshape(self.shape)?)
    }

    /// Copies a range of its values that starts and ends on a byte, ready for a cast to `to`.
    pub(crate) fn load_for_cast(
        &self,
        device: &Device,
        range: Range<usize>,
        to: DType,
    ) -> Result<Tensor> {
        self.load_range(
            device,
            range,
            if to == DType::F32 { |value| value as f32 } else { narrow_to_odd },
        )
    }

    fn load_range(
        &self,
        device: &Device,
        range: Range<usize>,
        narrow: fn(f64) -> f32,
    ) -> Result<Tensor> {
        let dtype = self
            .dtype()
            .ok_or_else(|| self.error(format!("is {}, which lowbit cannot hold", self.stored)))?;
        let bytes = &self.bytes
            [range.start * self.stored.bitsize() / 8..range.end * self.stored.bitsize() / 8];
        Ok(if self.stored == Dtype::F64 {
            let values: Vec<_> = bytes
                .as_chunks()
                .0
                .iter()
                .map(|&value| narrow(f64::from_le_bytes(value)))
                .collect();
            device.tensor(&values, [range.len()])?
        } else {
            device.tensor_from_bytes(bytes, dtype, [range.len()])?
        })
    }

    pub(crate) fn error(&self, problem: String) -> Error {
        Error::Tensor { path: self.file.path.clone(), name: self.name.clone(), problem }
    }
}
