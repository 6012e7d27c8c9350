//! Saving a program's own tensors as a checkpoint.

use crate::container::{Planned, safetensors};
use crate::described::{self, Description};
use crate::entry::stored_type;
use crate::output::Staging;
use crate::piece::matrices_start_on_bytes;
use crate::{Error, Layout, Output, Result};
use lowbit::{DType, Quantized, Tensor};
use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};

/// Writes tensors one after another to a safetensors file, with the quantized ones in lowbit's layout.
///
/// Each tensor goes to disk when it is added, so only one need be in memory. The file appears in
/// [`Writer::finish`], which copies them behind the header. Dropping the writer leaves nothing.
///
/// ```
/// use lowbit::{Device, Scheme};
/// use lowbit_checkpoint::{Checkpoint, Output, Writer};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("layer.safetensors");
/// let device = Device::host();
/// let mut writer = Writer::create(Output::new(&path))?;
/// writer.add_quantized("up.weight", &device.tensor(&[0.5f32; 128], [2, 64])?.quantize(Scheme::MXFP4)?)?;
/// writer.add("up.bias", &device.tensor(&[1.0f32, 2.0], [2])?)?;
/// writer.finish()?;
///
/// assert_eq!(Checkpoint::open(&path)?.contents()?.weight("up.weight")?.shape, [2, 64]);
/// # Ok::<(), lowbit_checkpoint::Error>(())
/// ```
#[must_use = "the file appears only when `finish` is called"]
pub struct Writer<'a> {
    output: Output<'a>,
    staging: Staging<'a>,
    /// The tensors' bytes. The header comes first in the file, and its size is not known until the end.
    data: File,
    bytes: u64,
    tensors: Vec<Planned>,
    names: HashSet<String>,
    descriptions: BTreeMap<String, Description>,
}

impl<'a> Writer<'a> {
    /// Starts a file.
    ///
    /// # Errors
    /// If the output exists and may not be replaced, or if its folder cannot be written.
    pub fn create(output: Output<'a>) -> Result<Self> {
        let staging = Staging::new(output, None, &[])?;
        let data = staging.scratch()?;
        let (tensors, names, descriptions) = Default::default();
        Ok(Self { output, staging, data, bytes: 0, tensors, names, descriptions })
    }

    /// Adds a tensor as it is.
    ///
    /// # Errors
    /// If the name is taken, if the tensor is not whole bytes, or if the device or the disk fails. The
    /// tensor is then not added, and the writer can still be used.
    pub fn add(&mut self, name: &str, tensor: &Tensor) -> Result<()> {
        let (dtype, shape) = (stored_type(tensor.dtype()), tensor.shape().to_vec());
        self.append(vec![Planned { name: name.into(), dtype, shape }], &[tensor])
    }

    /// Adds codes and scales, bit for bit. The scales take names that start with `name`.
    ///
    /// # Errors
    /// As for [`Writer::add`]. A tensor with no values or no axes is refused, and so is a batch of FP4 or
    /// FP6 matrices that do not each start on a byte.
    pub fn add_quantized(&mut self, name: &str, tensor: &Quantized) -> Result<()> {
        let (shape, scheme) = (tensor.shape(), tensor.scheme());
        if shape.is_empty() || shape.contains(&0) || !matrices_start_on_bytes(shape, scheme) {
            let problem = format!("cannot be stored: its shape is {shape:?}, in {scheme}");
            return Err(Error::tensor(self.output.path, name, problem));
        }
        let mut planned = Layout::Lowbit.tensors(name, shape, scheme);
        // Scales that were given in another type may not fit the scheme's own, and all fit f32.
        let mut scales = tensor.scales().clone();
        if scales.dtype() != scheme.scale_dtype() {
            (scales, planned[1].dtype) = (scales.cast(DType::F32)?, stored_type(DType::F32));
        }
        let global = tensor.global_scale().map(|it| it.cast(DType::F32)).transpose()?;
        let parts: Vec<_> = [tensor.codes(), &scales].into_iter().chain(&global).collect();
        self.append(planned, &parts)?;
        self.descriptions.insert(name.into(), Description::new(shape, scheme, false));
        Ok(())
    }

    fn append(&mut self, planned: Vec<Planned>, tensors: &[&Tensor]) -> Result<()> {
        let (path, failed) = (self.output.path, Error::io("write", self.output.path));
        if let Some(taken) = planned.iter().find(|it| self.names.contains(&it.name)) {
            return Err(Error::tensor(path, &taken.name, "has been added already"));
        }
        // A header of these alone is refused for whatever the whole one would be.
        safetensors::write(path, &planned, None)?;
        // This writes over whatever an earlier call left when it failed.
        self.data.seek(SeekFrom::Start(self.bytes)).map_err(&failed)?;
        for tensor in tensors {
            self.data.write_all(&tensor.to_bytes()?).map_err(&failed)?;
        }
        self.bytes = self.data.stream_position().map_err(&failed)?;
        self.names.extend(planned.iter().map(|it| it.name.clone()));
        self.tensors.extend(planned);
        Ok(())
    }

    /// Writes the file, with the tensors in the order in which they were added. Gives its size.
    ///
    /// # Errors
    /// If the disk fails, or the header is past safetensors' limit of 100 MB.
    pub fn finish(self) -> Result<u64> {
        let Self { output, staging, mut data, bytes, tensors, descriptions, .. } = self;
        let described = (!descriptions.is_empty()).then(|| described::write(descriptions));
        let metadata = described.map(|text| [(described::KEY.to_owned(), text)].into());
        let header = safetensors::write(output.path, &tensors, metadata)?;
        staging.write(output.path, |file, path| {
            (file.write_all(&header).and_then(|()| data.rewind()))
                .and_then(|()| std::io::copy(&mut data.take(bytes), file))
                .map_err(Error::io("write", path))
        })?;
        (output.progress)(bytes, bytes);
        staging.finish()
    }
}
