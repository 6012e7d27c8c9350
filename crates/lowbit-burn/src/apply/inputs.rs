//! Burn's tensors as the inputs of an operation.

use crate::bridge::{input, lowbit_type};
use crate::{QuantizedTensor, Result};
use burn::backend::{DispatchTensor, TensorMetadata};
use burn::tensor::{DType, Int, Tensor};
use lowbit::{Packing, Spec};

/// The inputs of [`apply`](crate::apply): a float tensor, an `Int` tensor or a [`QuantizedTensor`],
/// or a reference, `Option`, slice, `Vec` or tuple of inputs. `None` is left out.
///
/// An operation sees `u8` as it is, and every other integer type as `u32`. A value that is negative,
/// or too large for that, is seen as 2^31 or more, which is past the end of any tensor on a GPU.
pub trait Inputs {
    #[doc(hidden)]
    fn append_to(&self, list: &mut InputList) -> Result<()>;
}

/// Inputs, in order. Nothing outside the crate can name this, so only the crate implements [`Inputs`].
#[derive(Default)]
pub struct InputList {
    /// Each input as if it were row-major, since fusion chooses strides only when it runs.
    pub(super) specs: Vec<Spec>,
    /// How each input lies in its parts, if it is quantized.
    pub(super) packings: Vec<Option<Packing>>,
    /// The tensors that hold them all, outside autodiff.
    pub(super) parts: Vec<DispatchTensor>,
    /// The float inputs, as they were given.
    pub(super) floats: Vec<DispatchTensor>,
    /// The number of the first input that needs a gradient.
    pub(super) first_tracked: Option<usize>,
    /// A float input that has autodiff on, as the results then have.
    pub(super) in_autodiff: Option<DispatchTensor>,
}

impl InputList {
    pub(super) fn of(inputs: &impl Inputs) -> Result<Self> {
        let mut list = Self::default();
        inputs.append_to(&mut list).map(|()| list)
    }

    fn push_plain(&mut self, tensor: DispatchTensor) -> Result<()> {
        self.specs.push(Spec::new(lowbit_type(tensor.dtype())?, tensor.shape().to_vec())?);
        self.packings.push(None);
        self.parts.push(tensor);
        Ok(())
    }
}

impl<const D: usize> Inputs for Tensor<D> {
    fn append_to(&self, list: &mut InputList) -> Result<()> {
        let tensor = input("a float input", self)?;
        if self.is_tracked() {
            list.first_tracked.get_or_insert(list.specs.len());
        } else if self.is_autodiff() {
            list.in_autodiff = Some(self.clone().into_dispatch());
        }
        list.floats.push(self.clone().into_dispatch());
        list.push_plain(tensor)
    }
}

impl<const D: usize> Inputs for Tensor<D, Int> {
    fn append_to(&self, list: &mut InputList) -> Result<()> {
        let tensor = self.clone().without_autodiff();
        // A cast keeps the low bits, so 64-bit values are clamped first. -1 becomes `u32::MAX`.
        let tensor = match tensor.dtype() {
            DType::U8 | DType::U32 | DType::I32 => tensor,
            DType::I64 => tensor.clamp(-1, i64::from(u32::MAX)).cast(DType::U32),
            DType::U64 => tensor.clamp_max(u32::MAX).cast(DType::U32),
            _ => tensor.cast(DType::I32),
        };
        list.push_plain(tensor.into_dispatch())
    }
}

impl<const D: usize> Inputs for QuantizedTensor<D> {
    fn append_to(&self, list: &mut InputList) -> Result<()> {
        list.specs.push(Spec::quantized(self.scheme(), self.dims())?);
        list.packings.push(Some(self.packing.clone()));
        list.parts.extend(self.inputs());
        Ok(())
    }
}

impl<T: Inputs + ?Sized> Inputs for &T {
    fn append_to(&self, list: &mut InputList) -> Result<()> {
        (**self).append_to(list)
    }
}

impl<T: Inputs> Inputs for [T] {
    fn append_to(&self, list: &mut InputList) -> Result<()> {
        self.iter().try_for_each(|input| input.append_to(list))
    }
}

impl<T: Inputs> Inputs for Vec<T> {
    fn append_to(&self, list: &mut InputList) -> Result<()> {
        self.as_slice().append_to(list)
    }
}

impl<T: Inputs> Inputs for Option<T> {
    fn append_to(&self, list: &mut InputList) -> Result<()> {
        self.as_slice().append_to(list)
    }
}

/// Implements [`Inputs`] for a tuple, and for each shorter one.
macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first: Inputs, $($rest: Inputs),*> Inputs for ($first, $($rest),*) {
            #[allow(non_snake_case, reason = "each field is named for its type")]
            fn append_to(&self, list: &mut InputList) -> Result<()> {
                let ($first, $($rest),*) = self;
                $first.append_to(list)?;
                $($rest.append_to(list)?;)*
                Ok(())
            }
        }
        tuples!($($rest)*);
    };
}

tuples!(A B C D E F G H);
