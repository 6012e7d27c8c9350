//! Quantized tensors as plain words, for frameworks that have no narrow types.

use crate::error::{Error, Result, shape_error};
use crate::tensor::{Layout, Quantized, Tensor, packed_size, row_alignment};
use lowbit_formats::{DType, Scheme};

/// How a quantized tensor lies in flat `u32` tensors: its codes, its scales and, in a two-level
/// scheme, its whole-tensor f32 scale.
///
/// Both are row-major. Rows of codes are padded with zeros to 16 values of FP8, 32 of FP4 or 64 of
/// FP6. Scales are dense, in the scheme's own type, and padded with zeros to a whole word.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packing {
    scheme: Scheme,
    codes: Layout,
    scales: Layout,
}

impl Packing {
    /// The packing of a tensor of this shape, which has at least one axis.
    pub fn new(scheme: Scheme, shape: &[usize]) -> Result<Self> {
        if shape.is_empty() {
            return Err(shape_error!("a packed tensor needs at least one axis"));
        }
        let codes = Layout::padded(shape, row_alignment(scheme.element()))?;
        Ok(Self { scheme, codes, scales: Layout::dense(scheme.scale_shape(shape))? })
    }

    /// The scheme.
    pub fn scheme(&self) -> Scheme {
        self.scheme
    }

    /// The shape of the values.
    pub fn shape(&self) -> &[usize] {
        self.codes.shape()
    }

    /// The words in a row of codes.
    pub fn row_words(&self) -> usize {
        packed_size(self.codes.padded_cols(), self.scheme.element()) / 4
    }

    /// The length of each part.
    pub fn words(&self) -> Vec<usize> {
        let scales = packed_size(self.scales.len(), self.scheme.scale_dtype()).div_ceil(4);
        let global = self.scheme.global().map(|_| 1);
        [self.codes.rows() * self.row_words(), scales].into_iter().chain(global).collect()
    }

    /// The parts of a tensor of this shape and scheme. Each is copied only if it lies otherwise.
    pub fn pack(&self, tensor: &Quantized) -> Result<Vec<Tensor>> {
        let (scheme, shape) = (tensor.scheme(), tensor.shape());
        if (scheme, shape) != (self.scheme, self.shape()) {
            return Err(shape_error!("{scheme} of shape {shape:?} does not fit {self}"));
        }
        let (codes, pitch) = (tensor.codes(), self.codes.padded_cols());
        let dense = codes.layout().is_dense() && codes.layout().offset() == 0;
        let in_place = *codes.layout() == self.codes || dense && pitch == self.codes.cols();
        let codes = if in_place { codes.clone() } else { codes.repack(pitch)? };

        let (stored, found) = (scheme.scale_dtype(), tensor.scales().dtype());
        if stored != found && stored != DType::F32 {
            return Err(Error::Type { role: "scales", expected: stored.name(), found });
        }
        let scales = tensor.scales().cast(stored)?.reshape([self.scales.len()])?;
        let padded = scales.len().next_multiple_of(32 / stored.bits() as usize);
        let scales = if padded == scales.len() { scales } else { scales.repack(padded)? };
        let global = tensor.global_scale().map(|global| global.cast(DType::F32)).transpose()?;
        let parts = [codes, scales].into_iter().chain(global).zip(self.words());
        parts.map(|(part, words)| part.reread(DType::U32, Layout::dense([words])?)).collect()
    }

    /// The tensor that these parts hold, with no copy.
    pub fn unpack(&self, parts: &[Tensor]) -> Result<Quantized> {
        let words = self.words();
        let fits = |(part, &words): (&Tensor, _)| {
            part.dtype() == DType::U32 && part.shape() == [words] && part.layout().is_dense()
        };
        if parts.len() != words.len() || !parts.iter().zip(&words).all(fits) {
            return Err(shape_error!("{self} takes dense u32 parts of {words:?}, not {parts:?}"));
        }
        let read = |part: &Tensor, dtype, layout| part.contiguous()?.reread(dtype, layout);
        let codes = read(&parts[0], self.scheme.element(), self.codes.clone())?;
        let scales = read(&parts[1], self.scheme.scale_dtype(), self.scales.clone())?;
        let global = parts.get(2).map(|part| part.view(DType::F32)).transpose()?;
        Quantized::from_parts(self.scheme, &codes, &scales, global.as_ref())
    }
}

impl std::fmt::Display for Packing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} of shape {:?}", self.scheme, self.shape())
    }
}
