//! One tensor as a file stores it.

use crate::container::gguf::{GgufType, decode_q8_0};
use crate::{Error, Result};
use lowbit::formats::narrow_to_odd;
use lowbit::{DType, Device, Tensor};
use safetensors::Dtype;
use std::ops::Range;
use std::path::Path;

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
    match TYPES.iter().find(|pair| pair.1 == dtype.unpacked()) {
        Some(pair) => pair.0,
        None => Dtype::U32,
    }
}

/// How a tensor's bytes are to be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stored {
    Plain(Dtype),
    Gguf(GgufType),
}

/// What a header says of a tensor. `bytes` lies within the file.
#[derive(Clone, Debug)]
pub(crate) struct Record {
    pub name: String,
    pub shape: Vec<usize>,
    pub stored: Stored,
    pub bytes: Range<usize>,
}

/// One tensor of a file.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    /// Its name.
    pub name: &'a str,
    /// Its shape, in values.
    pub shape: &'a [usize],
    pub(crate) path: &'a Path,
    pub(crate) stored: Stored,
    pub(crate) bytes: &'a [u8],
}

impl<'a> Entry<'a> {
    /// The number of values.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether there are no values.
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The bytes that it takes in the file.
    pub fn size_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// The file's name for its type.
    pub fn type_name(&self) -> String {
        match self.stored {
            Stored::Plain(dtype) => dtype.to_string(),
            Stored::Gguf(kind) => kind.to_string(),
        }
    }

    /// The type that it loads as, if lowbit has one. F64 and GGUF's Q8_0 load as f32.
    pub fn dtype(&self) -> Option<DType> {
        let found = TYPES.iter().find(|pair| Stored::Plain(pair.0) == self.stored);
        let as_f32 = self.is(Dtype::F64) || self.is_q8_0();
        found.map(|pair| pair.1).or(as_f32.then_some(DType::F32))
    }

    /// Whether it loads as floats.
    pub fn is_float(&self) -> bool {
        self.dtype().and_then(DType::format).is_some()
    }

    /// Whether it holds FP8, FP6 or FP4 codes.
    pub(crate) fn is_narrow(&self) -> bool {
        self.dtype().and_then(DType::format).is_some_and(|format| format.is_narrow())
    }

    pub(crate) fn is(&self, dtype: Dtype) -> bool {
        self.stored == Stored::Plain(dtype)
    }

    pub(crate) fn is_q8_0(&self) -> bool {
        self.stored == Stored::Gguf(GgufType::Q8_0)
    }

    /// Copies it to a device.
    pub fn load(&self, device: &Device) -> Result<Tensor> {
        Ok(self.load_range(device, 0..self.len(), DType::F32)?.reshape(self.shape)?)
    }

    /// Copies a range of its values that starts on a byte. F64 is narrowed so that a later cast to
    /// `to` rounds only once.
    pub(crate) fn load_range(
        &self,
        device: &Device,
        range: Range<usize>,
        to: DType,
    ) -> Result<Tensor> {
        let dtype = self.dtype().ok_or_else(|| self.unreadable())?;
        Ok(if self.is(Dtype::F64) {
            let narrow = if to == DType::F32 { |value| value as f32 } else { narrow_to_odd };
            let doubles = self.bytes_of(&range, 64).as_chunks().0.iter();
            let values: Vec<_> = doubles.map(|&value| narrow(f64::from_le_bytes(value))).collect();
            device.tensor(&values, [range.len()])?
        } else if self.is_q8_0() {
            device.tensor(&decode_q8_0(self.bytes, range.clone()), [range.len()])?
        } else {
            device.tensor_from_bytes(self.bytes_of(&range, dtype.bits()), dtype, [range.len()])?
        })
    }

    /// The bytes of a range of values, each so many bits wide. Q8_0 has no such width.
    pub(crate) fn bytes_of(&self, range: &Range<usize>, bits: u32) -> &'a [u8] {
        &self.bytes[range.start * bits as usize / 8..(range.end * bits as usize).div_ceil(8)]
    }

    pub(crate) fn unreadable(&self) -> Error {
        self.error(format!("is {}, which lowbit cannot hold", self.type_name()))
    }

    pub(crate) fn error(&self, problem: impl ToString) -> Error {
        Error::tensor(self.path, self.name, problem)
    }
}
