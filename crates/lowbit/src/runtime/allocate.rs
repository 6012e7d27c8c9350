//! Making tensors.

use crate::backend::Device;
use crate::cpu::bits;
use crate::cpu::transfer::bytes_of;
use crate::error::{Result, shape_error};
use crate::tensor::{Layout, Quantized, Spec, Tensor, Value, packed_size};
use lowbit_formats::{Block, DType, Storable};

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
            let buffer = self.backend().zeros(part.buffer_size())?;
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
}
