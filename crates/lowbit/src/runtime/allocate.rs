//! Making tensors.

use crate::backend::Device;
use crate::cpu::bits;
use crate::cpu::memory::Memory;
use crate::cpu::transfer::bytes_of;
use crate::error::{Result, shape_error};
use crate::tensor::{Layout, Quantized, Spec, Tensor, Value, packed_size, storage_format};
use lowbit_formats::{Block, DType, Storable};

/// Kernels write new memory in whole pieces, of at most so many values.
const LONGEST_PIECE: usize = 64;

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
        let bytes = bytes_of(values)?;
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

    /// A tensor or a quantized tensor with just this spec, whose values are all zero. A scale that
    /// spans the whole tensor is 1.
    ///
    /// # Errors
    /// If the device has no room for it.
    pub fn allocate(&self, spec: &Spec) -> Result<Value> {
        let zeros = |part: &Spec| {
            let size = packed_size(part.layout().padded_end(), part.dtype());
            let buffer = match self.backend().gpu() {
                Some(gpu) => gpu.cleared(size)?,
                None => self.backend().zeros(size)?,
            };
            Tensor::new(self.clone(), buffer, part.dtype(), part.layout().clone())
        };
        let one = |part: &Spec| {
            let mut one = Device::host().allocate(part)?.into_tensor()?;
            one.output()?.writer()?.values(0, 0, &[1.0])?;
            one.mirrored(self)
        };
        let (Some(scheme), Some(scales)) = (spec.scheme(), spec.scales()) else {
            return zeros(spec).map(Value::from);
        };
        let scales = if scheme.block() == Block::Tensor { one(scales) } else { zeros(scales) }?;
        let global = spec.global_scale().map(one).transpose()?;
        Ok(Quantized::assemble(scheme, zeros(spec)?, scales, global).into())
    }

    /// [`Device::allocate`] for results that are about to be written, so they are not cleared.
    pub(crate) fn uninitialized(&self, spec: &Spec) -> Result<Value> {
        let codes = self.uncleared(spec)?;
        let (Some(scheme), Some(scales)) = (spec.scheme(), spec.scales()) else {
            return Ok(codes.into());
        };
        let global = spec.global_scale().map(|global| self.uncleared(global)).transpose()?;
        Ok(Quantized::assemble(scheme, codes, self.uncleared(scales)?, global).into())
    }

    /// A plain tensor whose values are nothing in particular, for a plan to keep as scratch memory.
    ///
    /// # Errors
    /// If the spec is quantized, or the device has no room for it.
    pub fn scratch(&self, spec: &Spec) -> Result<Tensor> {
        if spec.has_padding() || spec.scheme().is_some() {
            self.allocate(spec)?.into_tensor()
        } else {
            self.uncleared(spec)
        }
    }

    /// A plain tensor that holds nothing in particular, in its padding too. Its last row has its whole
    /// pitch, and there is room for a kernel's last piece to be whole.
    pub(crate) fn uncleared(&self, spec: &Spec) -> Result<Tensor> {
        let (dtype, layout) = (spec.dtype(), spec.layout());
        let spans = layout.shape().iter().zip(layout.strides()).map(|(size, stride)| size * stride);
        let values =
            if layout.is_empty() { 0 } else { spans.fold(layout.padded_end(), usize::max) };
        let values = values.next_multiple_of(LONGEST_PIECE);
        let buffer = match self.backend().gpu() {
            Some(gpu) => gpu.output(values, storage_format(dtype))?,
            None if self.is_host() => Memory::new(packed_size(values, dtype))?.into(),
            None => self.backend().zeros(packed_size(values, dtype))?,
        };
        Tensor::new(self.clone(), buffer, dtype, layout.clone())
    }
}
