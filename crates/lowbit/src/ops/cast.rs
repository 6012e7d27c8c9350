//! Converting values, with no scale.

use crate::backend::{CastWork, Scaling};
use crate::{Error, Layout, Result, Tensor};
use lowbit_formats::{Block, DType, Overflow};

/// A cast with options. [`Tensor::cast`] is the short way.
#[derive(Clone, Debug)]
#[must_use = "nothing happens until `run`"]
pub struct Cast<'a> {
    input: &'a Tensor,
    to: DType,
    overflow: Overflow,
    seed: Option<u64>,
}

impl<'a> Cast<'a> {
    /// Rounds to nearest, ties to even, and saturates.
    pub fn new(input: &'a Tensor, to: DType) -> Self {
        Self { input, to: to.unpacked(), overflow: Overflow::Saturate, seed: None }
    }

    /// Chooses what overflow gives.
    pub fn overflow(self, overflow: Overflow) -> Self {
        Self { overflow, ..self }
    }

    /// Rounds stochastically, by a function of `seed` and each value's row-major index.
    pub fn stochastic(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Casts, into a dense tensor.
    pub fn run(self) -> Result<Tensor> {
        let Self { input, to, .. } = self;
        let from = input.check_float("the input of a cast")?;
        let format = to.format().ok_or(Error::Type {
            role: "the result of a cast",
            expected: "a float type",
            found: to,
        })?;
        if input.dtype() == to {
            return input.contiguous();
        }
        // Nothing overflows a type that holds every value, so infinity stays what it is.
        let (overflow, seed) = if format.holds(from) {
            (Overflow::NonFinite, None)
        } else {
            (self.overflow, self.seed)
        };
        CastWork {
            input,
            scaling: None,
            to,
            overflow: Some(overflow),
            seed,
            pitch: input.layout().cols(),
        }
        .run()
    }
}

impl Tensor {
    /// The nearest values of another type, saturating. See [`Cast`] for the options.
    pub fn cast(&self, to: DType) -> Result<Tensor> {
        Cast::new(self, to).run()
    }
}

impl CastWork<'_> {
    /// Whether the tensor gives the same bytes as one long row.
    fn ignores_rows(&self) -> bool {
        let layout = self.input.layout();
        let blocks_adjoin = self.scaling.is_none_or(|scaling| match scaling.block {
            Block::Tensor => true,
            Block::Tile { rows: 1, cols } => {
                self.pitch.is_multiple_of(cols as usize) && scaling.scales.layout().is_dense()
            }
            _ => false,
        });
        blocks_adjoin && layout.is_dense() && layout.cols() == self.pitch
    }

    pub(crate) fn run(self) -> Result<Tensor> {
        let (input, backend) = (self.input, self.input.device().backend());
        let layout = Layout::pitched(input.shape().to_vec(), self.pitch)?.zero_padded(self.pitch);
        let buffer = if input.is_empty() {
            backend.zeros(0)?
        } else if self.ignores_rows() {
            // One long row has no ragged ends, and costs less when rows are short.
            let flatten = |scaling: &Scaling| -> Result<_> {
                Ok(Scaling {
                    scales: scaling.scales.reshape([scaling.scales.len()])?,
                    ..scaling.clone()
                })
            };
            backend.cast(&CastWork {
                input: &input.reshape([input.len()])?,
                scaling: self.scaling.map(flatten).transpose()?.as_ref(),
                pitch: input.len(),
                ..self
            })?
        } else {
            backend.cast(&self)?
        };
        input.sibling(buffer, self.to, layout)
    }
}
