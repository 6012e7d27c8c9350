//! Tensors, their views, and their way to and from the host.

use crate::backend::{Buffer, CastWork};
use crate::error::shape_error;
use crate::host::bits;
use crate::{Device, Error, Layout, Result};
use lowbit_formats::{DType, Format, Storable};
use std::{fmt, ops::Range};

/// Values of one type on a device. FP6 and FP4 are packed, and shapes always count values.
///
/// A tensor never changes, and cloning it shares its memory.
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

impl Device {
    /// Copies values to the device, in row-major order.
    pub fn tensor<T: Storable>(
        &self,
        values: &[T],
        shape: impl Into<Vec<usize>>,
    ) -> Result<Tensor> {
        let (layout, dtype) = (Layout::dense(shape)?, T::DTYPE.unpacked());
        let given = values.len() * (T::DTYPE.bits() / dtype.bits()) as usize;
        if given != layout.len() {
            return Err(shape_error!(
                "shape {:?} takes {} values, but {given} were given",
                layout.shape(),
                layout.len()
            ));
        }
        let bytes = bytemuck::cast_slice(values);
        let buffer = match T::DTYPE.bits() {
            narrow @ ..8 => self.backend().upload(&bits::pack_all(bytes, narrow))?,
            _ => self.backend().upload(bytes)?,
        };
        Tensor::new(self.clone(), buffer, dtype, layout)
    }

    /// Copies packed little-endian values to the device, in row-major order.
    pub fn tensor_from_bytes(
        &self,
        bytes: &[u8],
        dtype: DType,
        shape: impl Into<Vec<usize>>,
    ) -> Result<Tensor> {
        let (layout, dtype) = (Layout::dense(shape)?, dtype.unpacked());
        let size = packed_size(layout.len(), dtype);
        if bytes.len() != size {
            let shape = layout.shape();
            return Err(shape_error!(
                "shape {shape:?} of {dtype} takes {size} bytes, but {} were given",
                bytes.len()
            ));
        }
        Tensor::new(self.clone(), self.backend().upload(bytes)?, dtype, layout)
    }

    /// A tensor whose codes are all zero.
    pub fn zeros(&self, dtype: DType, shape: impl Into<Vec<usize>>) -> Result<Tensor> {
        let (layout, dtype) = (Layout::dense(shape)?, dtype.unpacked());
        Tensor::new(
            self.clone(),
            self.backend().zeros(packed_size(layout.len(), dtype))?,
            dtype,
            layout,
        )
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
        let needed = packed_size(layout.end(), dtype);
        if needed > buffer.size() {
            let (shape, strides, size) = (layout.shape(), layout.strides(), buffer.size());
            return Err(shape_error!(
                "shape {shape:?} with strides {strides:?} needs {needed} bytes of a buffer of {size}"
            ));
        }
        Ok(Self { device, buffer, dtype, layout })
    }

    /// A new tensor on the same device.
    pub(crate) fn sibling(&self, buffer: Buffer, dtype: DType, layout: Layout) -> Result<Self> {
        Self::new(self.device.clone(), buffer, dtype, layout)
    }

    /// The same memory, read another way.
    pub(crate) fn reread(&self, dtype: DType, layout: Layout) -> Result<Self> {
        self.sibling(self.buffer.clone(), dtype, layout)
    }

    fn with_layout(&self, layout: Layout) -> Result<Self> {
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

    /// The format that moves its bits. Integers move as a float of their width would.
    pub(crate) fn format(&self) -> Format {
        self.dtype.format().unwrap_or(if self.dtype.bits() == 8 {
            Format::E4M3
        } else {
            Format::F32
        })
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

    /// The same values under another shape. It copies only if they are not dense.
    pub fn reshape(&self, shape: impl Into<Vec<usize>>) -> Result<Self> {
        let shape = shape.into();
        match self.layout.reshaped(shape.clone())? {
            Some(layout) => self.with_layout(layout),
            None => self.contiguous()?.reshape(shape),
        }
    }

    /// A view with the axes in this order.
    pub fn permute(&self, axes: &[usize]) -> Result<Self> {
        self.with_layout(self.layout.permuted(axes)?)
    }

    /// A view with the last two axes swapped.
    pub fn transpose(&self) -> Result<Self> {
        let mut axes: Vec<_> = (0..self.shape().len()).collect();
        match &mut axes[..] {
            [.., rows, cols] => std::mem::swap(rows, cols),
            _ => {
                return Err(shape_error!("shape {:?} has no two axes to swap", self.shape()));
            }
        }
        self.permute(&axes)
    }

    /// The tensor or its transpose, whichever has dense rows, for work that ignores order.
    pub(crate) fn in_memory_order(&self) -> Self {
        self.transpose()
            .ok()
            .filter(|_| self.layout.is_transposed())
            .unwrap_or_else(|| self.clone())
    }

    /// A view of a range of one axis.
    pub fn slice(&self, axis: usize, range: Range<usize>) -> Result<Self> {
        self.with_layout(self.layout.sliced(axis, range)?)
    }

    /// A view that repeats the values to fill `shape`, by NumPy's rule.
    pub fn broadcast(&self, shape: &[usize]) -> Result<Self> {
        self.with_layout(self.layout.broadcast(shape)?)
    }

    /// The same values, dense and at the start of their buffer. It copies only if they are not.
    pub fn contiguous(&self) -> Result<Self> {
        if self.layout.is_dense() && self.layout.offset() == 0 {
            Ok(self.clone())
        } else {
            self.repack(self.layout.cols())
        }
    }

    /// A copy whose rows are padded with zeros to `pitch`.
    pub(crate) fn repack(&self, pitch: usize) -> Result<Self> {
        CastWork { input: self, scaling: None, to: self.dtype, overflow: None, seed: None, pitch }
            .run()
    }

    /// Refuses `other` if it is on another device.
    pub(crate) fn check_beside(&self, other: &Tensor) -> Result<()> {
        if self.device.shares_memory_with(&other.device) {
            return Ok(());
        }
        Err(Error::MixedDevices(self.device.to_string(), other.device.to_string()))
    }

    /// Refuses a tensor of integers.
    pub(crate) fn check_float(&self, role: &'static str) -> Result<Format> {
        self.dtype.format().ok_or(Error::Type { role, expected: "a float type", found: self.dtype })
    }

    /// Refuses a tensor of integers or of E8M0, which has no zero.
    pub(crate) fn check_signed(&self, role: &'static str) -> Result<Format> {
        let format = self.dtype.format().filter(|format| format.is_signed());
        format.ok_or(Error::Type { role, expected: "a signed float type", found: self.dtype })
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({} {:?} on {})", self.dtype, self.shape(), self.device)
    }
}
