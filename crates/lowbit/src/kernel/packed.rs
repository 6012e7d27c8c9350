//! Tensors as the arguments of plain CubeCL kernels, in words of [`Packed`] elements.
//!
//! ```
//! use lowbit::cubecl::{self, prelude::*};
//! use lowbit::kernel::packed::{Packed, pack, unpack};
//! use lowbit::{Device, E4M3, Element};
//!
//! #[cube(launch, create_dummy_kernel)]
//! fn double<E: Element>(x: &[Packed<E>], y: &mut [Packed<E>]) {
//!     if ABSOLUTE_POS < x.len() {
//!         let mut values = unpack::<E>(x[ABSOLUTE_POS]);
//!         #[unroll]
//!         for i in 0..values.len() {
//!             values[i] *= 2.0f32;
//!         }
//!         y[ABSOLUTE_POS] = pack::<E>(&values);
//!     }
//! }
//!
//! fn main() -> lowbit::Result<()> {
//!     let device = Device::parse("wgpu")?;
//!     let launcher = device.launcher()?;
//!     let x = launcher.packed_slice::<E4M3>(&device.tensor(&[E4M3::ONE; 8], [8])?)?;
//!     let (y, words) = launcher.packed_output::<E4M3>([8])?;
//!     lowbit::launch!(launcher.grid(1, 32)?, double::<E4M3>, x, words)?;
//!     assert_eq!(y.to_vec::<E4M3>()?, [E4M3::from_f32(2.0); 8]);
//!     Ok(())
//! }
//! ```
//!
//! CubeCL's arguments carry neither a type nor the right to write. So pass each to a parameter of
//! the `E` that it was made for, and write only to one from [`Launcher::packed_output`].

use crate::error::{Error, Result, shape_error};
use crate::runtime::Launcher;
use crate::tensor::{Layout, Tensor};
use cubecl::prelude::{BufferArg, TensorArg};
use cubecl::server::Handle;
use cubecl_common::device::{DeviceId, ServiceId};
use cubecl_environment::stream::StreamId;
use lowbit_formats::{DType, Element};

pub use lowbit_kernels::packed::*;

impl Launcher<'_> {
    /// A dense tensor, for a parameter of type `&[Packed<E>]`. If the values do not fill the last
    /// word, the rest of it is unspecified.
    ///
    /// # Errors
    /// If the tensor is not of `E`, is on another device, or is not dense from the start of its
    /// buffer. [`Tensor::contiguous`] makes it so.
    pub fn packed_slice<E: Element>(&self, tensor: &Tensor) -> Result<BufferArg> {
        let handle = self.packed_handle::<E>(tensor)?;
        if !tensor.layout().is_dense() {
            let (shape, strides) = (tensor.shape(), tensor.strides());
            return Err(shape_error!(
                "a packed slice must be dense, but shape {shape:?} has strides {strides:?}"
            ));
        }
        // SAFETY: `Tensor::new` has checked that the values fit in the buffer, which is whole words.
        Ok(unsafe { BufferArg::from_raw_parts(handle, tensor.size_bytes().div_ceil(4)) })
    }

    /// A tensor, for a parameter of type `&Tensor<Packed<E>>`. Its strides and the size of its last
    /// axis count words. Rows may be padded.
    ///
    /// # Errors
    /// If the tensor is not of `E`, is on another device, does not start where its buffer does, or
    /// has rows that are not dense, whole words.
    pub fn packed_tensor<E: Element>(&self, tensor: &Tensor) -> Result<TensorArg> {
        let (handle, words) = (self.packed_handle::<E>(tensor)?, tensor.view(DType::U32)?);
        let (strides, shape) = (words.strides().into(), words.shape().into());
        // SAFETY: `Tensor::view` has checked this layout against the buffer.
        Ok(unsafe { TensorArg::from_raw_parts(handle, strides, shape) })
    }

    /// A dense tensor for a kernel to fill, and the argument for its `&mut [Packed<E>]`.
    ///
    /// # Errors
    /// If the device has no room for it.
    pub fn packed_output<E: Element>(
        &self,
        shape: impl Into<Vec<usize>>,
    ) -> Result<(Tensor, BufferArg)> {
        let layout = Layout::dense(shape)?;
        let buffer = self.gpu.output(layout.len(), E::FORMAT)?;
        let tensor = Tensor::new(self.device.clone(), buffer, E::DTYPE.unpacked(), layout)?;
        let words = self.packed_slice::<E>(&tensor)?;
        Ok((tensor, words))
    }

    fn packed_handle<E: Element>(&self, tensor: &Tensor) -> Result<Handle> {
        self.device.check_same(tensor.device())?;
        let (expected, found) = (E::DTYPE.unpacked(), tensor.dtype());
        if found != expected {
            return Err(Error::Type {
                role: "a packed argument",
                expected: expected.name(),
                found,
            });
        }
        let offset = tensor.layout().offset();
        if offset != 0 {
            return Err(shape_error!(
                "a packed argument must start where its buffer does, not {offset} values in"
            ));
        }
        // An offline device has no memory. Its kernels are only lowered, so any handle serves.
        let nowhere = || {
            let service = ServiceId::of::<()>(DeviceId::new(0, 0));
            Handle::new(service, StreamId::current(), tensor.buffer().size() as u64)
        };
        Ok(tensor.handle().unwrap_or_else(nowhere))
    }
}
