//! Multiplying.

mod host;
mod host_operand;
mod launch;
mod op;
mod pipeline;
mod plan;
mod problem;
mod quantized;
mod sample;
mod self_check;
mod shapes;

pub use op::MatmulOp;
pub use pipeline::PipelineArguments;
pub use quantized::{QuantizedMatmul, QuantizedMatmulOp};

use crate::error::{Error, Result};
use crate::runtime::{Prepared, Runs};
use crate::tensor::{Operand, Quantized, Spec, Tensor};
use lowbit_formats::DType;
use lowbit_kernels::tile::Activation;
use plan::Plan;
use problem::Problem;
use std::fmt;

/// `D = alpha·A·Bᵀ + beta·C + bias`, with A `[..., M, K]` and B `[..., N, K]`. Leading axes
/// broadcast, and A may be a single row `[K]`. [`Tensor::matmul`] is the short way.
///
/// Sums are taken in f32, in the same order on every run. Overflow gives infinity.
#[derive(Clone, Debug)]
#[must_use = "nothing happens until `run`"]
pub struct Matmul<'a> {
    a: Operand<'a>,
    b: Operand<'a>,
    alpha: f32,
    c: Option<(&'a Tensor, f32)>,
    bias: Option<&'a Tensor>,
    activation: Option<Activation>,
    output: DType,
    groups: Option<&'a Tensor>,
    fast_accumulation: bool,
}

impl<'a> Matmul<'a> {
    /// `A·Bᵀ`, in f32.
    pub fn new(a: impl Into<Operand<'a>>, b: impl Into<Operand<'a>>) -> Self {
        Self {
            a: a.into(),
            b: b.into(),
            alpha: 1.0,
            c: None,
            bias: None,
            activation: None,
            output: DType::F32,
            groups: None,
            fast_accumulation: false,
        }
    }

    /// Multiplies the product by `alpha`.
    pub fn alpha(self, alpha: f32) -> Self {
        Self { alpha, ..self }
    }

    /// Adds `beta·C`, where C broadcasts to the result. With a `beta` of zero, C is not read.
    pub fn plus(self, beta: f32, c: &'a Tensor) -> Self {
        Self { c: Some((c, beta)), ..self }
    }

    /// Adds a bias of shape `[N]` to every row.
    pub fn bias(self, bias: &'a Tensor) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Applies a function to each result, after C and the bias and before any rounding.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation: Some(activation), ..self }
    }

    /// Chooses the result's type: f32, f16 or bf16.
    pub fn output(self, output: DType) -> Self {
        Self { output, ..self }
    }

    /// Multiplies for a mixture of experts, in one launch. A is `[M, K]` and B is `[G, N, K]`, and
    /// `sizes` is `[G]` of `u32`: the first `sizes[0]` rows of A meet matrix 0 of B, and so on.
    ///
    /// Sizes are read on the device, and may be zero. Rows past their sum have a product of zero,
    /// and groups end at row M whatever their sizes say.
    pub fn groups(self, sizes: &'a Tensor) -> Self {
        Self { groups: Some(sizes), ..self }
    }

    /// Lets an FP8 instruction with a short accumulator keep its sums to the end, which is faster
    /// and less accurate. Scales that change along K still need promotion, and get it.
    pub fn fast_accumulation(self) -> Self {
        Self { fast_accumulation: true, ..self }
    }

    /// Multiplies.
    pub fn run(&self) -> Result<Tensor> {
        self.a.device().run(self.op(), &self.operands())?.remove(0).into_tensor()
    }

    /// The kernel and instruction that [`Matmul::run`] takes.
    pub fn path(&self) -> Result<MatmulPath> {
        let device = self.a.device();
        self.operands().iter().try_for_each(|operand| device.check_same(operand.device()))?;
        let problem = Problem::new(&self.op(), &self.specs(), Runs::Once)?;
        let (batches, m, n) = (problem.batches.max(1), problem.m.max(1), problem.n.max(1));
        let problem = Problem { batches, m, n, ..problem };
        match device.backend().gpu().map(|gpu| Plan::proven(gpu, &problem)) {
            None | Some(Err(Error::SelfCheck { .. })) => Ok(host::path(&problem)),
            Some(plan) => Ok(plan?.path()),
        }
    }

    /// The operation, without its inputs.
    pub fn op(&self) -> MatmulOp {
        let Self { alpha, activation, output, fast_accumulation, .. } = *self;
        let (beta, bias, groups) =
            (self.c.map(|(_, beta)| beta), self.bias.is_some(), self.groups.is_some());
        MatmulOp { alpha, beta, bias, activation, groups, output, fast_accumulation }
    }

    /// The inputs, in the order in which [`Matmul::op`] takes them.
    pub fn operands(&self) -> Vec<Operand<'a>> {
        let plain = [self.c.map(|(c, _)| c), self.bias, self.groups].into_iter().flatten();
        [self.a, self.b].into_iter().chain(plain.map(Operand::from)).collect()
    }

    /// Plans the product once, for inputs like these.
    ///
    /// # Errors
    /// Those of [`Device::prepare`](crate::Device::prepare).
    pub fn prepare(&self) -> Result<Prepared<MatmulOp>> {
        self.a.device().prepare(self.op(), &self.specs())
    }

    /// [`Matmul::prepare`], for an output of your own layout.
    ///
    /// # Errors
    /// Those of [`Device::prepare_into`](crate::Device::prepare_into).
    pub fn prepare_into(&self, output: Spec) -> Result<Prepared<MatmulOp>> {
        self.a.device().prepare_into(self.op(), &self.specs(), &[output])
    }

    fn specs(&self) -> Vec<Spec> {
        self.operands().into_iter().map(Operand::spec).collect()
    }
}

impl Tensor {
    /// `self · weightsᵀ`, in f32. See [`Matmul`] for the options.
    pub fn matmul<'a>(&'a self, weights: impl Into<Operand<'a>>) -> Result<Tensor> {
        Matmul::new(self, weights).run()
    }
}

impl Quantized {
    /// `self · weightsᵀ`, in f32. See [`Matmul`] for the options.
    pub fn matmul<'a>(&'a self, weights: impl Into<Operand<'a>>) -> Result<Tensor> {
        Matmul::new(self, weights).run()
    }
}

/// How a product is computed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MatmulPath {
    /// The kernel: `specialised`, `tensor`, `tiled`, `streamed` or `host`.
    pub kernel: &'static str,
    /// The instruction that multiplies.
    pub instruction: String,
    /// Whether codes are decoded before it reads them.
    pub decodes: bool,
    /// Whether its accumulator keeps about 13 bits, and is emptied into f32 every 128 values.
    pub short_accumulator: bool,
    /// The rows and columns of a tile of the output.
    pub tile: (usize, usize),
    /// The slices that K is cut into.
    pub slices: usize,
}

impl fmt::Display for MatmulPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kernel, instruction, decodes, tile: (rows, cols), slices, .. } = self;
        write!(
            f,
            "{kernel} {rows}x{cols}: {}{instruction}",
            if *decodes { "decode, " } else { "" }
        )?;
        if *slices > 1 { write!(f, ", K in {slices} slices") } else { Ok(()) }
    }
}
