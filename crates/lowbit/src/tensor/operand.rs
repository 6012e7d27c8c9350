//! A tensor that may or may not be quantized: borrowed, or owned.

use super::{Layout, Output, Quantized, Scaling, Spec, Tensor};
use crate::backend::Device;
use crate::error::{Error, Result};
use lowbit_formats::{DType, Scheme};

/// An input of an operation: a reference to a [`Tensor`], a [`Quantized`] or a [`Value`].
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a> {
    pub(crate) codes: &'a Tensor,
    quantized: Option<&'a Quantized>,
}

impl<'a> From<&'a Tensor> for Operand<'a> {
    fn from(codes: &'a Tensor) -> Self {
        Self { codes, quantized: None }
    }
}

impl<'a> From<&'a Quantized> for Operand<'a> {
    fn from(quantized: &'a Quantized) -> Self {
        Self { codes: &quantized.codes, quantized: Some(quantized) }
    }
}

impl<'a> From<&'a Value> for Operand<'a> {
    fn from(value: &'a Value) -> Self {
        match value {
            Value::Tensor(tensor) => tensor.into(),
            Value::Quantized(quantized) => quantized.into(),
        }
    }
}

impl<'a> Operand<'a> {
    /// All that is known of it without its memory.
    pub fn spec(self) -> Spec {
        self.quantized.map_or_else(|| self.codes.spec(), Quantized::spec)
    }

    /// The size of each axis.
    pub fn shape(self) -> &'a [usize] {
        self.codes.shape()
    }

    /// Where the values, or the codes, lie in their memory.
    pub fn layout(self) -> &'a Layout {
        self.codes.layout()
    }

    /// The type of the values, or of the codes if it is quantized.
    pub fn dtype(self) -> DType {
        self.codes.dtype()
    }

    /// The device that holds it.
    pub fn device(self) -> &'a Device {
        self.codes.device()
    }

    /// The tensor itself, or its codes if it is quantized.
    pub fn codes(self) -> &'a Tensor {
        self.codes
    }

    /// The quantized tensor, if it is one.
    pub fn quantized(self) -> Option<&'a Quantized> {
        self.quantized
    }

    /// The scheme, if it is quantized.
    pub fn scheme(self) -> Option<Scheme> {
        self.quantized.map(Quantized::scheme)
    }

    /// The scales, if it is quantized.
    pub fn scales(self) -> Option<&'a Tensor> {
        self.quantized.map(Quantized::scales)
    }

    /// The whole-tensor scale of a two-level scheme.
    pub fn global_scale(self) -> Option<&'a Tensor> {
        self.quantized?.global_scale()
    }

    /// An owned handle to the same memory.
    pub fn to_value(self) -> Value {
        self.quantized.map_or_else(|| self.codes.clone().into(), |it| it.clone().into())
    }

    pub(crate) fn scaling(self) -> Option<&'a Scaling> {
        self.quantized.map(|quantized| &quantized.scaling)
    }

    /// The codes, and then the scales and the whole-tensor scale that it has.
    pub(crate) fn parts(self) -> impl Iterator<Item = &'a Tensor> {
        [Some(self.codes), self.scales(), self.global_scale()].into_iter().flatten()
    }
}

/// A result of an operation.
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "a box would cost each result an allocation")]
pub enum Value {
    /// Plain values.
    Tensor(Tensor),
    /// Codes with their scales.
    Quantized(Quantized),
}

impl Value {
    /// All that is known of it without its memory.
    pub fn spec(&self) -> Spec {
        Operand::from(self).spec()
    }

    /// Exclusive access, for an operation to write it.
    ///
    /// # Errors
    /// As [`Tensor::output`].
    pub fn output(&mut self) -> Result<Output<'_>> {
        match self {
            Self::Tensor(tensor) => tensor.output(),
            Self::Quantized(quantized) => quantized.output(),
        }
    }

    /// The plain tensor.
    ///
    /// # Errors
    /// If it is quantized.
    pub fn into_tensor(self) -> Result<Tensor> {
        match self {
            Self::Tensor(tensor) => Ok(tensor),
            Self::Quantized(quantized) => {
                Err(Error::Scales(format!("expected a plain tensor, not {}", quantized.scheme())))
            }
        }
    }

    /// The quantized tensor.
    ///
    /// # Errors
    /// If it is plain.
    pub fn into_quantized(self) -> Result<Quantized> {
        match self {
            Self::Quantized(quantized) => Ok(quantized),
            Self::Tensor(tensor) => {
                Err(Error::Scales(format!("expected a quantized tensor, not {}", tensor.dtype())))
            }
        }
    }

    pub(super) fn parts_mut(&mut self) -> impl Iterator<Item = &mut Tensor> {
        let parts = match self {
            Self::Tensor(tensor) => [Some(tensor), None, None],
            Self::Quantized(Quantized {
                codes, scaling: Scaling { scales, global, .. }, ..
            }) => [Some(codes), Some(scales), global.as_mut().map(|(global, _)| global)],
        };
        parts.into_iter().flatten()
    }
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl From<Quantized> for Value {
    fn from(quantized: Quantized) -> Self {
        Self::Quantized(quantized)
    }
}

impl TryFrom<Value> for Tensor {
    type Error = Error;

    fn try_from(value: Value) -> Result<Self> {
        value.into_tensor()
    }
}

impl TryFrom<Value> for Quantized {
    type Error = Error;

    fn try_from(value: Value) -> Result<Self> {
        value.into_quantized()
    }
}
