//! Bringing a tensor's values to the host. Each call that waits for the device has a twin for
//! browsers, which cannot.

use crate::backend::Device;
use crate::cpu::bits;
use crate::cpu::transfer::{check_storable, values_of};
use crate::error::{Error, Result, shape_error};
use crate::tensor::Tensor;
use lowbit_formats::Storable;

impl Tensor {
    /// Lends the bytes of [`Tensor::to_bytes`] to `visit`, with no copy where the host can reach
    /// them. The spare bits of a last byte are unspecified.
    pub fn with_bytes<T>(&self, mut visit: impl FnMut(&[u8]) -> T) -> Result<T> {
        let mut result = None;
        if !self.is_empty() {
            let (dense, backend) = (self.contiguous()?, self.device().backend());
            backend.read(dense.buffer(), self.size_bytes(), &mut |it| result = Some(visit(it)))?;
        }
        Ok(result.unwrap_or_else(|| visit(&[])))
    }

    /// The packed little-endian values, in row-major order. Waits for the device.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.with_bytes(|bytes| self.trimmed(bytes.to_vec()))
    }

    /// [`Tensor::to_bytes`], without blocking.
    pub async fn to_bytes_async(&self) -> Result<Vec<u8>> {
        if self.is_empty() {
            return Ok(Vec::new());
        }
        let (dense, backend) = (self.contiguous()?, self.device().backend());
        Ok(self.trimmed(backend.read_async(dense.buffer(), self.size_bytes()).await?))
    }

    /// Clears the spare bits of the last byte.
    fn trimmed(&self, mut bytes: Vec<u8>) -> Vec<u8> {
        let spare = (8 - self.len() % 8 * self.dtype().bits() as usize % 8) % 8;
        if let Some(last) = bytes.last_mut() {
            *last &= u8::MAX >> spare;
        }
        bytes
    }

    /// The values, in row-major order. `T` must be the tensor's own type, or `E2M1x2` for an even
    /// number of FP4 values. Waits for the device.
    pub fn to_vec<T: Storable>(&self) -> Result<Vec<T>> {
        self.with_bytes(self.reader()?)
    }

    /// [`Tensor::to_vec`], without blocking.
    pub async fn to_vec_async<T: Storable>(&self) -> Result<Vec<T>> {
        let read = self.reader()?;
        Ok(read(&self.to_bytes_async().await?))
    }

    /// What takes the packed bytes to values of `T`, if they are that.
    fn reader<T: Storable>(&self) -> Result<impl Fn(&[u8]) -> Vec<T>> {
        check_storable::<T>()?;
        let (dtype, len) = (self.dtype(), self.len());
        if T::DTYPE.unpacked() != dtype {
            let (expected, found) = (dtype.name(), T::DTYPE);
            return Err(Error::Type { role: "the type read", expected, found });
        } else if T::DTYPE != dtype && len % 2 == 1 {
            return Err(shape_error!("{len} FP4 values are not whole pairs"));
        }
        Ok(move |bytes: &[u8]| match T::DTYPE.bits() {
            narrow @ ..8 => values_of(&bits::unpack_all(bytes, narrow, len)),
            _ => values_of(bytes),
        })
    }

    /// The same values on another device, by way of the host.
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        self.device().wait(self.to_device_async(device))
    }

    /// [`Tensor::to_device`], without blocking.
    pub async fn to_device_async(&self, device: &Device) -> Result<Self> {
        if device.shares_memory_with(self.device()) {
            let (buffer, layout) = (self.buffer().clone(), self.layout().clone());
            return Self::new(device.clone(), buffer, self.dtype(), layout);
        }
        device.tensor_from_bytes(&self.to_bytes_async().await?, self.dtype(), self.shape())
    }
}
