//! Views whose element is a type.

use crate::error::{Error, Result};
use crate::gpu::Argument;
use crate::memory::WriteLease;
use crate::runtime::{Launcher, Writing};
use crate::tensor::{Operand, Output, Quantized, Tensor, Value};
use cubecl::prelude::BufferIOAttr;
use lowbit_formats::{DType, Element};
use lowbit_kernels::view::{AnyViewLaunch, AnyViewMutLaunch, Typed};

/// Something that a kernel can write: a [`Tensor`], a [`Quantized`], a [`Value`] or an [`Output`].
pub trait Writable {
    /// Exclusive access to all of it.
    ///
    /// # Errors
    /// As [`Tensor::output`].
    fn writable(&mut self) -> Result<Output<'_>>;
}

macro_rules! writable {
    ($($type:ty),*) => {$(
        impl Writable for $type {
            fn writable(&mut self) -> Result<Output<'_>> {
                self.output()
            }
        }
    )*};
}

writable!(Tensor, Quantized, Value);

impl Writable for Output<'_> {
    fn writable(&mut self) -> Result<Output<'_>> {
        Ok(self.reborrow())
    }
}

impl<'a> From<&'a Output<'_>> for Operand<'a> {
    fn from(output: &'a Output) -> Self {
        output.as_operand()
    }
}

impl<A: Argument, E: Element> Argument for Typed<A, E> {
    type Parameter = Typed<A::Parameter, E>;
    const ACCESS: BufferIOAttr = A::ACCESS;
}

const READ_AND_WRITTEN: &str =
    "a kernel may not take two views of what it writes; read it through the `ViewMut`'s `view`";

fn check_element<E: Element>(found: DType) -> Result<()> {
    let expected = E::DTYPE.unpacked();
    if found == expected {
        return Ok(());
    }
    Err(Error::Type { role: "the element of this view", expected: expected.name(), found })
}

impl Launcher<'_> {
    /// A [`View`](super::View) of a plain or quantized tensor, with any strides.
    ///
    /// # Errors
    /// [`Error::Type`] if its values, or its codes, are not of type `E`. Also those of
    /// [`Launcher::any_view`].
    pub fn view<'b, E: Element>(
        &self,
        operand: impl Into<Operand<'b>>,
    ) -> Result<Typed<AnyViewLaunch, E>> {
        let operand: Operand = operand.into();
        check_element::<E>(operand.dtype())?;
        let buffer = operand.codes().buffer();
        if buffer.is_leased() {
            return Err(Error::NotWritable(READ_AND_WRITTEN));
        }
        // As another owner, this view keeps a writable one from being made.
        Ok(Typed::new(self.any_view(operand, self.target(&[E::FORMAT]))?, buffer.clone()))
    }

    /// A [`ViewMut`](super::ViewMut) of a plain or quantized tensor, with any strides, for a kernel
    /// that writes runs or tiles.
    ///
    /// # Errors
    /// [`Error::Type`] if its values, or its codes, are not of type `E`. Also those of
    /// [`Tensor::output`] and [`Launcher::any_view_mut`].
    pub fn view_mut<E: Element>(
        &self,
        output: &mut impl Writable,
    ) -> Result<Typed<AnyViewMutLaunch, E>> {
        self.view_mut_with(output, Writing::default())
    }

    /// [`Launcher::view_mut`], for a kernel that writes in another way, such as value by value.
    ///
    /// # Errors
    /// As [`Launcher::view_mut`].
    pub fn view_mut_with<E: Element>(
        &self,
        output: &mut impl Writable,
        writing: Writing,
    ) -> Result<Typed<AnyViewMutLaunch, E>> {
        let mut output = output.writable()?;
        check_element::<E>(output.dtype())?;
        let view = self.any_view_mut(&mut output, writing, self.target(&[E::FORMAT]))?;
        output.as_operand().parts().for_each(|part| self.gpu.watch(part.buffer()));
        Ok(Typed::new(view, WriteLease::new(output.codes().buffer())))
    }
}
