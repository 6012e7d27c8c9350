//! Codes together with their scales.

use super::{BlockGrid, Tensor};
use crate::error::{Result, shape_error};
use lowbit_formats::{Block, DType, Global, Scheme};
use lowbit_kernels::packing::{RUN, word_group};
use std::ops::Range;

/// A tensor in a [`Scheme`]: each value is a code times the scale of its block.
#[derive(Clone, Debug)]
pub struct Quantized {
    pub(crate) codes: Tensor,
    pub(crate) scaling: Scaling,
    pub(crate) scheme: Scheme,
}

/// What rows are padded to a multiple of, for kernels to read them 16 bytes at a time.
pub(crate) fn row_alignment(dtype: DType) -> usize {
    dtype.format().map_or(RUN, |format| RUN.max(4 * word_group(format)))
}

/// The scales of some codes.
#[derive(Clone, Debug)]
pub(crate) struct Scaling {
    /// One for each block, in any float type.
    pub scales: Tensor,
    /// The values that share a scale.
    pub block: Block,
    /// A whole-tensor scale, and how it applies.
    pub global: Option<(Tensor, Global)>,
    /// Whether `scales` holds reciprocals.
    pub inverted: bool,
}

impl Quantized {
    /// Joins parts that are known to fit each other.
    pub(crate) fn assemble(
        scheme: Scheme,
        codes: Tensor,
        scales: Tensor,
        global: Option<Tensor>,
    ) -> Self {
        let global = global.zip(scheme.global());
        let scaling = Scaling { scales, block: scheme.block(), global, inverted: false };
        Self { codes, scaling, scheme }
    }

    /// The scheme.
    pub fn scheme(&self) -> Scheme {
        self.scheme
    }

    /// The shape of the values.
    pub fn shape(&self) -> &[usize] {
        self.codes.shape()
    }

    /// The codes, one for each value.
    pub fn codes(&self) -> &Tensor {
        &self.codes
    }

    /// The scales, one for each block.
    pub fn scales(&self) -> &Tensor {
        &self.scaling.scales
    }

    /// The whole-tensor scale of a two-level scheme.
    pub fn global_scale(&self) -> Option<&Tensor> {
        self.scaling.global.as_ref().map(|(global, _)| global)
    }

    /// The bytes that the codes and scales take when packed.
    pub fn size_bytes(&self) -> usize {
        self.codes.size_bytes()
            + self.scales().size_bytes()
            + self.global_scale().map_or(0, Tensor::size_bytes)
    }

    /// A view of a range of one axis, which must cut through no tile of values that share a scale.
    pub(crate) fn sliced(&self, axis: usize, range: Range<usize>) -> Result<Self> {
        let codes = self.codes.slice(axis, range.clone())?;
        let (size, from_last) = (self.shape()[axis], self.shape().len() - 1 - axis);
        let blocks = BlockGrid::new(self.scheme.block(), self.codes.layout());
        let step = match (self.scheme.block(), from_last) {
            (Block::Tensor, _) | (Block::Row, 0) => return Ok(Self { codes, ..self.clone() }),
            (_, 0) => blocks.width(),
            (_, 1) => blocks.height(),
            _ => 1,
        };
        if [range.start, range.end].iter().any(|&end| !end.is_multiple_of(step) && end != size) {
            return Err(shape_error!(
                "{range:?} of axis {axis} cuts through blocks of {}, which are {step} long there",
                self.scheme
            ));
        }
        let scales =
            self.scales().slice(axis, range.start.div_ceil(step)..range.end.div_ceil(step))?;
        Ok(Self::assemble(self.scheme, codes, scales, self.global_scale().cloned()))
    }
}
