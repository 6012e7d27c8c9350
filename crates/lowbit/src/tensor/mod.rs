//! Tensors and their views, and the operands and outputs of operations.

mod alignment;
mod blocks;
mod layout;
mod operand;
mod output;
mod quantized;
mod quantized_views;
mod rotation;
mod spec;

pub(crate) use blocks::BlockGrid;
pub use layout::Layout;
pub(crate) use layout::{Axes, locate, merge};
pub use operand::{Operand, Value};
pub use output::Output;
pub(crate) use output::OutputParts;
pub use quantized::Quantized;
pub(crate) use quantized::{Scaling, check_rows_writable, row_alignment};
pub use rotation::Hadamard;
pub use spec::Spec;
pub(crate) use spec::Types;

use crate::backend::Device;
use crate::error::{Error, Result, shape_error};
use crate::gpu::GpuMemory;
use crate::memory::Buffer;
use lowbit_formats::{DType, Format};
use std::{borrow::Cow, fmt, ops::Range};

/// Values of one type on a device. FP6 and FP4 are packed, and shapes always count values.
///
/// Cloning it, or taking a view, shares its memory. It changes only through an [`Output`], which
/// needs the only handle to that memory.
#[derive(Clone)]
pub struct Tensor {
    device: Device,
    buffer: Buffer,
    dtype: DType,
    layout: Layout,
}

/// The bytes that `len` packed values take.
pub(crate) fn packed_size(len: usize, dtype: DType) -> usize {
    let bits = dtype.bits() as usize;
    (len / 8).saturating_mul(bits).saturating_add((len % 8 * bits).div_ceil(8))
}

/// The format that moves a type's bits. Integers move as a float of their width would.
pub(crate) fn storage_format(dtype: DType) -> Format {
    dtype.format().unwrap_or(if dtype.bits() == 8 { Format::E4M3 } else { Format::F32 })
}

/// Refuses integers.
pub(crate) fn check_float(role: &'static str, found: DType) -> Result<Format> {
    found.format().ok_or(Error::Type { role, expected: "a float type", found })
}

/// Refuses integers and E8M0, which has no zero.
pub(crate) fn check_signed(role: &'static str, found: DType) -> Result<Format> {
    let format = found.format().filter(|format| format.is_signed());
    format.ok_or(Error::Type { role, expected: "a signed float type", found })
}

/// Refuses anything but f32, f16 and bf16.
pub(crate) fn check_wide(role: &'static str, dtype: DType) -> Result<()> {
    match dtype {
        DType::F32 | DType::F16 | DType::BF16 => Ok(()),
        found => Err(Error::Type { role, expected: "f32, f16 or bf16", found }),
    }
}

impl Tensor {
    /// A view of a buffer that `device` made.
    pub(crate) fn new(
        device: Device,
        buffer: Buffer,
        dtype: DType,
        layout: Layout,
    ) -> Result<Self> {
        if device.backend().gpu().is_some() && buffer.memory::<GpuMemory>().is_none() {
            let message = "its backend gave memory that is not its GPU's".into();
            return Err(Error::Device { device: device.to_string(), message });
        }
        let needed = packed_size(layout.padded_end(), dtype);
        if needed > buffer.size() {
            let (shape, strides, size) = (layout.shape(), layout.strides(), buffer.size());
            return Err(shape_error!(
                "shape {shape:?} with strides {strides:?} needs {needed} bytes of a buffer of {size}"
            ));
        }
        Ok(Self { device, buffer, dtype, layout })
    }

    /// The same memory, read another way.
    pub(crate) fn reread(&self, dtype: DType, layout: Layout) -> Result<Self> {
        Self::new(self.device.clone(), self.buffer.clone(), dtype, layout)
    }

    pub(crate) fn with_layout(&self, layout: Layout) -> Result<Self> {
        self.reread(self.dtype, layout)
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Its memory.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// The type of its values.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// See [`storage_format`].
    pub(crate) fn format(&self) -> Format {
        storage_format(self.dtype)
    }

    /// Where its values lie in its memory.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The step of each axis, in values. Results of operations may have padded rows.
    pub fn strides(&self) -> &[usize] {
        self.layout.strides()
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        self.layout.len()
    }

    /// Whether there are no values.
    pub fn is_empty(&self) -> bool {
        self.layout.is_empty()
    }

    /// The bytes that its values take when packed.
    pub fn size_bytes(&self) -> usize {
        packed_size(self.len(), self.dtype)
    }

    /// The same bits as another type, with no copy. The last axis grows or shrinks to match.
    pub fn view(&self, dtype: DType) -> Result<Self> {
        let dtype = dtype.unpacked();
        let (from, to) = (self.dtype.bits() as usize, dtype.bits() as usize);
        if from == to {
            return self.reread(dtype, self.layout.clone());
        }
        let refuse = || {
            let (shape, strides) = (self.shape(), self.strides());
            shape_error!(
                "shape {shape:?} of {} with strides {strides:?} is not whole rows of {dtype}",
                self.dtype
            )
        };
        let rescale = |count: usize| {
            (count * from).is_multiple_of(to).then_some(count * from / to).ok_or_else(refuse)
        };
        let last = self
            .shape()
            .len()
            .checked_sub(1)
            .filter(|_| self.layout.col_stride() == 1)
            .ok_or_else(refuse)?;
        let (mut shape, mut strides) = (self.shape().to_vec(), self.strides().to_vec());
        (shape[last], strides[last]) = (rescale(shape[last])?, 1);
        for stride in &mut strides[..last] {
            *stride = rescale(*stride)?;
        }
        self.reread(dtype, Layout::strided(shape, strides, rescale(self.layout.offset())?)?)
    }

    /// A view with the axes in this order.
    pub fn permute(&self, axes: &[usize]) -> Result<Self> {
        self.with_layout(self.layout.permuted(axes)?)
    }

    /// A view with the last two axes swapped.
    pub fn transpose(&self) -> Result<Self> {
        self.with_layout(self.layout.transposed()?)
    }

    /// A dense tensor as one long row, if `flat`.
    pub(crate) fn flattened_if(&self, flat: bool) -> Result<Cow<'_, Self>> {
        Ok(if flat {
            Cow::Owned(self.with_layout(self.layout.flattened())?)
        } else {
            Cow::Borrowed(self)
        })
    }

    /// A view of a range of one axis.
    pub fn slice(&self, axis: usize, range: Range<usize>) -> Result<Self> {
        self.with_layout(self.layout.sliced(axis, range)?)
    }

    /// A view that repeats the values to fill `shape`, by NumPy's rule.
    pub fn broadcast(&self, shape: &[usize]) -> Result<Self> {
        self.with_layout(self.layout.broadcast(shape)?)
    }

    /// Refuses `other` if it is on another device.
    pub(crate) fn check_beside(&self, other: &Tensor) -> Result<()> {
        self.device.check_same(&other.device)
    }

    /// Refuses a tensor of integers or of E8M0, which has no zero.
    pub(crate) fn check_signed(&self, role: &'static str) -> Result<Format> {
        check_signed(role, self.dtype)
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({} {:?} on {})", self.dtype, self.shape(), self.device)
    }
}
