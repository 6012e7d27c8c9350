//! A quantized tensor of a checkpoint, and loading it.

mod columns;
mod storage;

use crate::entry::Stored;
use crate::piece::{Piece, matrices};
use crate::{Entry, Error, Result};
use lowbit::{DType, Device, Quantized, Scheme, Tensor};
use std::ops::Range;
use std::path::Path;

pub(crate) use storage::Storage;

/// Codes and scales of a checkpoint that belong together.
#[derive(Clone)]
pub struct Weight<'a> {
    /// The name that it had before it was quantized.
    pub name: String,
    /// Its shape, in values.
    pub shape: Vec<usize>,
    /// Its scheme.
    pub scheme: Scheme,
    /// Whether the unquantized model holds it with its last two axes swapped, as gpt-oss does its
    /// experts. `shape` is that of the codes, whose last axis is the layer's input.
    pub transposed: bool,
    pub(crate) codes: Entry<'a>,
    /// Absent where blocks of codes carry their own.
    pub(crate) scales: Option<Entry<'a>>,
    /// One whole-tensor scale, or one for each matrix.
    pub(crate) global: Option<Entry<'a>>,
    pub(crate) storage: Storage,
}

/// A checkpoint's tensors, with codes joined to their scales.
pub struct Contents<'a> {
    /// The quantized tensors.
    pub weights: Vec<Weight<'a>>,
    /// The rest.
    pub plain: Vec<Entry<'a>>,
    pub(crate) path: &'a Path,
}

impl<'a> Contents<'a> {
    /// The quantized tensor with this name.
    pub fn weight(&self, name: &str) -> Result<&Weight<'a>> {
        self.weights.iter().find(|weight| weight.name == name).ok_or_else(|| {
            let plain = self.plain.iter().any(|entry| entry.name == name);
            Error::tensor(
                self.path,
                name,
                if plain { "is not quantized" } else { "does not exist" },
            )
        })
    }
}

impl<'a> Weight<'a> {
    /// A weight that is named as its codes are, has no global scale, and is stored in the usual way.
    pub(crate) fn new(
        codes: Entry<'a>,
        shape: Vec<usize>,
        scheme: Scheme,
        scales: Option<Entry<'a>>,
    ) -> Self {
        let (name, storage) = (codes.name.to_owned(), Storage::default());
        Self { name, shape, scheme, transposed: false, codes, scales, global: None, storage }
    }

    /// The bytes that its codes and scales take in the files.
    pub fn size_bytes(&self) -> usize {
        self.entries().iter().map(Entry::size_bytes).sum()
    }

    /// Copies its codes and scales to a device. None is decoded or rounded.
    pub fn load(&self, device: &Device) -> Result<Quantized> {
        if let Some(global) = self.global.filter(|global| global.len() > 1) {
            return Err(global.error("has a scale for each matrix, and one tensor takes only one"));
        }
        let count = |shape: &[usize]| 0..shape.iter().product();
        let scales = count(&self.scheme.scale_shape(&self.shape));
        self.assemble(device, &self.shape, count(&self.shape), scales, 0)
    }

    pub(crate) fn load_piece(&self, device: &Device, piece: &Piece) -> Result<Quantized> {
        let scales = piece.scales(self.scheme);
        self.assemble(device, &piece.shape(), piece.values(), scales, piece.matrix)
    }

    /// `values` and `scales` are ranges of the whole tensor's, in row-major order.
    fn assemble(
        &self,
        device: &Device,
        shape: &[usize],
        values: Range<usize>,
        scales: Range<usize>,
        matrix: usize,
    ) -> Result<Quantized> {
        let (scheme, element) = (self.scheme, self.scheme.element());
        let load_codes = |bytes: &[u8]| device.tensor_from_bytes(bytes, element, shape);
        let (codes, scales) = match (self.codes.stored, self.scales) {
            (Stored::Gguf(kind), _) => {
                let blocks = &self.codes.bytes[kind.size(values.start)..kind.size(values.end)];
                let (codes, scales) = kind.split(blocks);
                (load_codes(&codes)?, device.tensor(&scales, [scales.len()])?)
            }
            (_, Some(entry)) => {
                let bytes = self.codes.bytes_of(&values, element.bits());
                let swapped = self.storage.high_nibble_first.then(|| storage::swap_nibbles(bytes));
                (
                    load_codes(swapped.as_deref().unwrap_or(bytes))?,
                    self.load_scales(device, entry, scales)?,
                )
            }
            (_, None) => return Err(self.codes.error("has no scales")),
        };
        let scales = match scales.dtype() {
            DType::U8 if self.storage.exponent_bytes => scales.view(DType::E8M0)?,
            DType::U8 => scales.view(scheme.scale_dtype())?,
            _ => scales,
        };
        let scales = scales.reshape(scheme.scale_shape(shape))?;
        let global = scheme.global().map(|_| self.load_global(device, matrix)).transpose()?;
        Ok(Quantized::from_parts(scheme, &codes, &scales, global.as_ref())?)
    }

    fn load_scales(&self, device: &Device, entry: Entry, range: Range<usize>) -> Result<Tensor> {
        if !self.storage.tiled_scales {
            return entry.load_range(device, range, DType::F32);
        }
        let across = self.scheme.scale_shape(&self.shape)[1];
        let bytes = storage::untile(entry.bytes, range.start / across..range.end / across, across);
        Ok(device.tensor(&bytes, [bytes.len()])?)
    }

    /// A matrix's global scale, which is one where the file has none.
    fn load_global(&self, device: &Device, matrix: usize) -> Result<Tensor> {
        let Some(entry) = self.global else { return Ok(device.tensor(&[1.0f32], [1])?) };
        let index = matrix % entry.len();
        if !self.storage.global_is_amax {
            return entry.load_range(device, index..index + 1, DType::F32);
        }
        let amax = entry.load_range(&Device::host(), index..index + 1, DType::F32)?;
        let amax = amax.cast(DType::F32)?.to_vec::<f32>()?[0];
        Ok(device.tensor(&[amax / storage::NVFP4_RANGE], [1])?)
    }

    /// The stored tensors that it is made of, codes first.
    pub(crate) fn entries(&self) -> Vec<Entry<'a>> {
        [Some(self.codes), self.scales, self.global].into_iter().flatten().collect()
    }

    /// Checks that the stored tensors hold what the shape and scheme need, so that loading cannot
    /// go out of bounds.
    pub(crate) fn checked(self) -> Result<Self> {
        let Self { shape, scheme, codes, .. } = &self;
        let bits = scheme.element().bits() as usize;
        let total = shape.iter().try_fold(bits, |total, &size| total.checked_mul(size));
        let packed = match codes.stored {
            Stored::Gguf(kind) => kind.scheme() == Some(*scheme) && codes.shape == shape,
            Stored::Plain(_) => total.map(|total| total.div_ceil(8)) == Some(codes.size_bytes()),
        };
        if shape.is_empty() || shape.contains(&0) || !packed {
            return Err(codes.error(format!("does not hold {shape:?} of {}", scheme.element())));
        }
        let [count, n, k] = matrices(shape);
        if count > 1 && !(n * k * bits).is_multiple_of(8) {
            return Err(codes.error("has matrices that do not start on a byte"));
        }
        let mut needed = scheme.scale_shape(shape);
        let tiled = self.storage.tiled_scales;
        if let (&[rows, cols], true) = (&needed[..], tiled) {
            needed = storage::tiled_shape(rows, cols);
        }
        let is_scale = |entry: &Entry| entry.is_float() && entry.size_bytes() >= entry.len();
        let takes_bytes = scheme.scale_dtype() != DType::F32 || self.storage.exponent_bytes;
        if let Some(scales) = self.scales {
            let usable = match scales.dtype() {
                Some(DType::U8) => takes_bytes,
                dtype if tiled => dtype == Some(scheme.scale_dtype()),
                _ => is_scale(&scales) && !scales.is_q8_0(),
            };
            if !usable {
                return Err(scales.error(format!("is {}, which is no scale", scales.type_name())));
            } else if significant(scales.shape) != significant(&needed) {
                let found = scales.shape;
                return Err(scales.error(format!(
                    "has shape {found:?}, but {scheme} on {shape:?} needs {needed:?}"
                )));
            }
        }
        match self.global {
            Some(global) if !is_scale(&global) || ![1, count].contains(&global.len()) => {
                Err(global.error("is not one float, nor one for each matrix"))
            }
            _ => Ok(self),
        }
    }
}

/// A shape without its axes of one, which producers add and drop freely.
pub(crate) fn significant(shape: &[usize]) -> Vec<usize> {
    shape.iter().copied().filter(|&size| size != 1).collect()
}
