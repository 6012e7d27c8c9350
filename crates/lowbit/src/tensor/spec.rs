//! What is known of an operand without its memory.

use super::{Layout, Operand, Quantized, Tensor, row_alignment};
use crate::error::{Error, Result, shape_error};
use lowbit_formats::{Block, DType, Scheme};
use std::fmt;

/// The type and layout of a [`Tensor`], or of a [`Quantized`] and its scales. Operations are planned
/// from these.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spec {
    dtype: DType,
    layout: Layout,
    scaling: Option<Box<ScaleSpecs>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct ScaleSpecs {
    scheme: Scheme,
    scales: Spec,
    global: Option<Spec>,
    shares_tensor_scale: bool,
}

/// A [`Spec`] without its layouts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Types {
    pub dtype: DType,
    pub scheme: Option<Scheme>,
    pub scales: Option<DType>,
    pub global: Option<DType>,
}

impl Spec {
    /// A dense row-major tensor.
    ///
    /// # Errors
    /// If the shape is too large to index.
    pub fn new(dtype: DType, shape: impl Into<Vec<usize>>) -> Result<Self> {
        Ok(Self::with_layout(dtype, Layout::dense(shape)?))
    }

    /// A tensor of any layout.
    pub fn with_layout(dtype: DType, layout: Layout) -> Self {
        Self { dtype: dtype.unpacked(), layout, scaling: None }
    }

    /// A row-major quantized tensor whose rows can be written one at a time. Each row of codes is
    /// padded to 16 bytes, and each row of scales to a whole word.
    ///
    /// # Errors
    /// If the shape is too large to index, or has no axis for the scheme's blocks to lie along.
    pub fn quantized(scheme: Scheme, shape: impl Into<Vec<usize>>) -> Result<Self> {
        let shape = shape.into();
        let scales_in_a_word = 32 / scheme.scale_dtype().bits() as usize;
        let scales = Layout::padded(scheme.scale_shape(&shape), scales_in_a_word)?;
        Self::quantized_with(scheme, &shape, Self::with_layout(scheme.scale_dtype(), scales))
    }

    /// [`Spec::quantized`], with these scales.
    pub(crate) fn quantized_with(scheme: Scheme, shape: &[usize], scales: Self) -> Result<Self> {
        if shape.is_empty() && scheme.block() != Block::Tensor {
            return Err(shape_error!("{scheme} needs a tensor with at least one axis"));
        }
        let global = scheme.global().map(|_| Self::new(DType::F32, [])).transpose()?;
        Ok(Self {
            dtype: scheme.element(),
            layout: Layout::padded(shape, row_alignment(scheme.element()))?,
            scaling: Some(Box::new(ScaleSpecs {
                scheme,
                scales,
                global,
                shares_tensor_scale: false,
            })),
        })
    }

    /// The type of the values, or of the codes if it is quantized.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// Where the values, or the codes, lie in their memory.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The scheme, if it is quantized.
    pub fn scheme(&self) -> Option<Scheme> {
        self.scaling.as_ref().map(|scaling| scaling.scheme)
    }

    /// The scales, if it is quantized.
    pub fn scales(&self) -> Option<&Spec> {
        self.scaling.as_ref().map(|scaling| &scaling.scales)
    }

    /// The whole-tensor scale of a two-level scheme.
    pub fn global_scale(&self) -> Option<&Spec> {
        self.scaling.as_ref()?.global.as_ref()
    }

    /// Whether this is a part of an [`Output`](super::Output) whose scheme has a whole-tensor scale.
    /// The other parts depend on that scale, so an operation may read it but must not write it.
    pub fn shares_tensor_scale(&self) -> bool {
        self.scaling.as_ref().is_some_and(|scaling| scaling.shares_tensor_scale)
    }

    pub(super) fn sharing_tensor_scale(mut self, shares: bool) -> Self {
        self.scaling.iter_mut().for_each(|scaling| scaling.shares_tensor_scale = shares);
        self
    }

    pub(crate) fn types(&self) -> Types {
        let (scales, global) =
            (self.scales().map(Self::dtype), self.global_scale().map(Self::dtype));
        Types { dtype: self.dtype, scheme: self.scheme(), scales, global }
    }

    /// Refuses a quantized operand where only a plain tensor will do.
    pub(crate) fn check_plain(&self, role: &str) -> Result<()> {
        let refuse =
            |scheme| Err(Error::Scales(format!("{role} must be a plain tensor, not {scheme}")));
        self.scheme().map_or(Ok(()), refuse)
    }

    /// Whether rows of its codes or scales are followed by zeros that kernels rely on.
    pub(crate) fn has_padding(&self) -> bool {
        self.layout.padded_cols() != self.layout.cols()
            || self.scales().is_some_and(Self::has_padding)
    }

    /// Whether an operand differs from this at most in its offsets.
    pub(crate) fn describes(&self, operand: Operand) -> bool {
        let same = |spec: Option<&Spec>, tensor: Option<&Tensor>| {
            spec.zip(tensor).is_none_or(|(spec, tensor)| {
                spec.dtype == tensor.dtype() && spec.layout.matches(tensor.layout())
            })
        };
        self.scheme() == operand.scheme()
            && same(Some(self), Some(operand.codes()))
            && same(self.scales(), operand.scales())
            && same(self.global_scale(), operand.global_scale())
    }
}

impl Tensor {
    /// Its type and layout.
    pub fn spec(&self) -> Spec {
        Spec::with_layout(self.dtype(), self.layout().clone())
    }
}

impl Quantized {
    /// Its scheme, and the types and layouts of its codes and scales.
    pub fn spec(&self) -> Spec {
        let scaling = ScaleSpecs {
            scheme: self.scheme(),
            scales: self.scales().spec(),
            global: self.global_scale().map(Tensor::spec),
            shares_tensor_scale: false,
        };
        Spec { scaling: Some(Box::new(scaling)), ..self.codes().spec() }
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.scheme() {
            Some(scheme) => write!(f, "{scheme}")?,
            None => write!(f, "{}", self.dtype)?,
        }
        write!(f, " {:?} with strides {:?}", self.shape(), self.layout.strides())?;
        if self.layout.padded_cols() != self.layout.cols() {
            write!(f, ", padded to {}", self.layout.padded_cols())?;
        }
        if let Some(scales) = self.scales() {
            write!(f, " (scales: {scales})")?;
        }
        if let Some(global) = self.global_scale() {
            write!(f, " (whole-tensor scale: {})", global.dtype)?;
        }
        if self.shares_tensor_scale() { f.write_str(", part of a larger tensor") } else { Ok(()) }
    }
}
