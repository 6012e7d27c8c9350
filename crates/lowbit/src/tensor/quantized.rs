//! Codes together with their scales.

use super::Tensor;
use crate::error::{Error, Result};
use lowbit_formats::{Block, DType, Global, Overflow, Scheme};
use lowbit_kernels::packing::{RUN, word_group};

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
}

/// Refuses a quantized tensor whose rows cannot be written one at a time as `overflow` asks.
pub(crate) fn check_rows_writable(scheme: Scheme, scales: DType, overflow: Overflow) -> Result<()> {
    let why = match scheme.block().is_within_a_row() {
        true if scales != scheme.scale_dtype() => {
            format!("its scales are {scales}, not {}", scheme.scale_dtype())
        }
        false if overflow == Overflow::NonFinite && !scheme.element_format().has_nan() => format!(
            "{} has no NaN for a value that its scale cannot reach: ask for `Overflow::Saturate`",
            scheme.element()
        ),
        _ => return Ok(()),
    };
    Err(Error::Scales(format!("rows of {scheme} cannot be written: {why}")))
}
