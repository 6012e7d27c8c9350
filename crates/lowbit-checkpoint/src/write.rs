//! Writing a safetensors file in pieces, so that it appears whole or not at all.

use crate::{Error, Result};
use safetensors::Dtype;
use serde_json::{Map, json};
use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;

/// What to do about an output that is there already.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Existing {
    /// Fail.
    #[default]
    Keep,
    /// Replace it, once the new one is complete.
    Replace,
}

/// A tensor that will be written.
pub(crate) struct Planned<'a> {
    pub name: &'a str,
    pub dtype: Dtype,
    pub shape: &'a [usize],
    pub size: usize,
}

/// A file under a temporary name beside its destination. Dropping it removes it.
pub(crate) struct Writer {
    file: NamedTempFile,
    path: PathBuf,
    existing: Existing,
}

impl Writer {
    /// Starts a file that will not replace `input`, and writes its header. The tensors' data must
    /// follow in this order.
    pub(crate) fn create(
        path: &Path,
        input: &Path,
        existing: Existing,
        tensors: &[Planned],
        metadata: Option<BTreeMap<String, String>>,
    ) -> Result<Self> {
        if path
            .canonicalize()
            .is_ok_and(|path| input.canonicalize().is_ok_and(|input| input == path))
        {
            return Err(Error::OutputIsInput(path.to_owned()));
        }
        if existing == Existing::Keep && path.symlink_metadata().is_ok() {
            return Err(Error::Exists(path.to_owned()));
        }
        if path.metadata().is_ok_and(|found| !found.is_file()) {
            return Err(Error::io("write", path)(std::io::Error::other(
                "it is a folder or a device",
            )));
        }
        let mut builder = tempfile::Builder::new();
        builder.prefix(".lowbit-").suffix(".partial");
        // The mode that any new file would get, less the umask.
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        let file = builder
            .tempfile_in(path.parent().unwrap_or(Path::new("")))
            .map_err(|error| Error::io("write", path)(error.kind().into()))?;
        let mut writer = Self { file, path: path.to_owned(), existing };
        writer.write(&header(tensors, metadata))?;
        Ok(writer)
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.as_file_mut().write_all(bytes).map_err(Error::io("write", &self.path))
    }

    /// Flushes the file to disk, and gives it its name.
    pub(crate) fn finish(self) -> Result<()> {
        self.file.as_file().sync_all().map_err(Error::io("write", &self.path))?;
        let named = match self.existing {
            Existing::Keep => self.file.persist_noclobber(&self.path),
            Existing::Replace => self.file.persist(&self.path),
        };
        named.map(drop).map_err(|error| Error::io("write", &self.path)(error.error))
    }
}

/// The header with its length, padded so that the data starts on eight bytes.
fn header(tensors: &[Planned], metadata: Option<BTreeMap<String, String>>) -> Vec<u8> {
    let mut entries =
        Map::from_iter(metadata.map(|metadata| ("__metadata__".to_owned(), json!(metadata))));
    let mut end = 0;
    for tensor in tensors {
        let entry = json!({"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [end, end + tensor.size]});
        entries.insert(tensor.name.to_owned(), entry);
        end += tensor.size;
    }
    let mut text = serde_json::Value::Object(entries).to_string().into_bytes();
    text.resize(text.len().next_multiple_of(crate::read::LENGTH_BYTES), b' ');
    [&(text.len() as u64).to_le_bytes()[..], &text].concat()
}
