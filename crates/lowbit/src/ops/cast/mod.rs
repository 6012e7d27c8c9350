//! Converting values, with no scale.

mod copy;
mod host;
mod launch;
mod op;
mod read;
mod self_check;
mod staging;

pub(crate) use copy::AlignedCopy;
pub use op::CastOp;
pub(crate) use staging::Staging;

use crate::error::Result;
use crate::runtime::Prepared;
use crate::tensor::{Quantized, Spec, Tensor, check_float};
use lowbit_formats::{DType, Overflow};

/// A cast with options. [`Tensor::cast`] is the short way.
#[derive(Clone, Debug)]
#[must_use = "nothing happens until `run`"]
pub struct Cast<'a> {
    input: &'a Tensor,
    op: CastOp,
}

impl<'a> Cast<'a> {
    /// Rounds to nearest, ties to even, and saturates.
    pub fn new(input: &'a Tensor, to: DType) -> Self {
        Self { input, op: CastOp::new(to) }
    }

    /// Chooses what overflow gives.
    pub fn overflow(self, overflow: Overflow) -> Self {
        Self { op: CastOp { overflow, ..self.op }, ..self }
    }

    /// Rounds stochastically, by a function of `seed` and each value's row-major index.
    pub fn stochastic(self, seed: u64) -> Self {
        Self { op: CastOp { seed: Some(seed), ..self.op }, ..self }
    }

    /// Casts, into a dense tensor.
    pub fn run(self) -> Result<Tensor> {
        let Self { input, op } = self;
        check_float("the input of a cast", input.dtype())?;
        if input.dtype() == op.to {
            return input.contiguous();
        }
        op.run(input.into())
    }

    /// The operation, without its input.
    pub fn op(&self) -> CastOp {
        self.op
    }

    /// Plans the cast once, for inputs like this one.
    ///
    /// # Errors
    /// Those of [`Device::prepare`](crate::Device::prepare).
    pub fn prepare(&self) -> Result<Prepared<CastOp>> {
        self.input.device().prepare(self.op, &[self.input.spec()])
    }

    /// [`Cast::prepare`], for an output of your own layout.
    ///
    /// # Errors
    /// Those of [`Device::prepare_into`](crate::Device::prepare_into).
    pub fn prepare_into(&self, output: Spec) -> Result<Prepared<CastOp>> {
        self.input.device().prepare_into(self.op, &[self.input.spec()], &[output])
    }
}

impl Tensor {
    /// The nearest values of another type, saturating. See [`Cast`] for the options.
    pub fn cast(&self, to: DType) -> Result<Tensor> {
        Cast::new(self, to).run()
    }
}

impl Quantized {
    /// The f32 product of each code and its scale, saturated to `dtype`.
    pub fn dequantize(&self, dtype: DType) -> Result<Tensor> {
        CastOp::new(dtype).run(self.into())
    }
}
