//! The product as an operation, and the scratch that its plan holds.

use super::launch::Kernels;
use super::plan::Plan;
use super::problem::{Arrangement, OperandShape, Operands, Problem};
use super::{MatmulPath, host};
use crate::backend::Device;
use crate::error::{Result, shape_error};
use crate::ops::cast::{AlignedCopy, Staging};
use crate::runtime::{Io, Launcher, Op, Prepared, Runs};
use crate::tensor::{Operand, Output, Spec, Tensor, row_alignment};
use lowbit_formats::DType;
use lowbit_kernels::packing::RUN;
use lowbit_kernels::tile::Activation;

/// `D = alpha·A·Bᵀ + beta·C + bias`. [`Matmul`](super::Matmul) builds one from tensors, and says
/// what each option does.
///
/// The inputs are A and B, and then those that it has of C, the bias and the sizes of groups.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MatmulOp {
    /// The factor of the product.
    pub alpha: f32,
    /// The factor of C, if there is a C.
    pub beta: Option<f32>,
    /// Whether there is a bias.
    pub bias: bool,
    /// What is applied to each result.
    pub activation: Option<Activation>,
    /// Whether there are groups.
    pub groups: bool,
    /// The result's type: f32, f16 or bf16.
    pub output: DType,
    /// Whether a short accumulator may keep its sums to the end.
    pub fast_accumulation: bool,
}

impl Default for MatmulOp {
    /// `A·Bᵀ`, in f32.
    fn default() -> Self {
        Self {
            alpha: 1.0,
            beta: None,
            bias: false,
            activation: None,
            groups: false,
            output: DType::F32,
            fast_accumulation: false,
        }
    }
}

/// How a [`MatmulOp`] runs.
pub struct MatmulPlan {
    problem: Problem,
    x: Source,
    w: Source,
    /// None on the host, or if the result is empty.
    kernels: Option<Kernels>,
    staging: Staging,
}

/// Where the product reads an operand's codes.
enum Source {
    InPlace,
    Copy(Box<AlignedCopy>),
    Zeros(Tensor),
}

impl Source {
    fn new(shape: &OperandShape, input: &Spec, device: &Device, runs: Runs) -> Result<Self> {
        Ok(match shape.arrangement {
            Arrangement::InPlace => Self::InPlace,
            Arrangement::Copied => {
                let codes = Spec::with_layout(input.dtype(), input.layout().clone());
                Self::Copy(Box::new(AlignedCopy::new(device, &codes, shape.layout.clone(), runs)?))
            }
            Arrangement::Zeros => {
                Self::Zeros(device.zeros(DType::F32, [RUN])?.with_layout(shape.layout.clone())?)
            }
        })
    }

    fn codes<'a>(&'a mut self, device: &Device, input: Operand<'a>) -> Result<&'a Tensor> {
        match self {
            Self::InPlace => {
                input.layout().check_offset(row_alignment(input.dtype())).map(|()| input.codes())
            }
            Self::Copy(copy) => copy.of(device, input.codes()),
            Self::Zeros(zeros) => Ok(zeros),
        }
    }
}

impl MatmulPlan {
    fn new(
        op: &MatmulOp,
        inputs: &[Spec],
        outputs: &[Spec],
        device: &Device,
        runs: Runs,
    ) -> Result<Self> {
        let [output] = outputs else { return Err(shape_error!("a product has one output")) };
        Self::of(Problem::new(op, inputs, runs)?, inputs, output, device, runs)
    }

    /// With [`Runs::Once`], `output` is new. The host cannot take a problem that quantizes.
    pub(super) fn of(
        mut problem: Problem,
        inputs: &[Spec],
        output: &Spec,
        device: &Device,
        runs: Runs,
    ) -> Result<Self> {
        let (layout, on_gpu) = (output.layout(), device.backend().gpu());
        if problem.result.is_empty() {
            return Ok(Self {
                problem,
                x: Source::InPlace,
                w: Source::InPlace,
                kernels: None,
                staging: Staging::Direct,
            });
        }

        // Kernels write pairs. One f32 of a pair can be left out, but not half a word.
        let in_pairs = problem.n.is_multiple_of(2) && layout.stays_aligned(2);
        let direct = match on_gpu {
            _ if runs == Runs::Once || problem.quantized.is_some() => true,
            Some(_) => in_pairs || problem.output == DType::F32 && layout.col_stride() == 1,
            None => problem.pitch() == problem.n && Staging::host_writes(output, problem.n),
        };
        if runs == Runs::Many && direct && problem.quantized.is_none() {
            (problem.placed, problem.odd_rows) = (true, !in_pairs);
        }
        let kernels = on_gpu.map(|gpu| Kernels::new(gpu, &problem, Plan::proven(gpu, &problem)?));
        Ok(Self {
            kernels: kernels.transpose()?,
            x: Source::new(&problem.x, &inputs[0], device, runs)?,
            w: Source::new(&problem.w, &inputs[1], device, runs)?,
            staging: if direct {
                Staging::Direct
            } else {
                Staging::new(device, output, problem.result.clone())?
            },
            problem,
        })
    }

    pub(super) fn run(
        &mut self,
        device: &Device,
        inputs: &[Operand],
        output: &mut Output,
    ) -> Result<()> {
        let problem = &self.problem;
        if problem.result.is_empty() {
            return Ok(());
        }
        let codes = [self.x.codes(device, inputs[0])?, self.w.codes(device, inputs[1])?];
        let operands = Operands::new(problem, codes, inputs)?;
        let mut target = self.staging.target(output.reborrow())?;
        match &self.kernels {
            Some(kernels) => {
                kernels.launch(device.launcher()?, problem, &operands, &mut target, None)?
            }
            None => host::matmul(problem, &operands, target.host_rows(problem.pitch())?)?,
        }
        self.staging.finish(device, output)
    }
}

impl Op for MatmulOp {
    type Plan = MatmulPlan;
    const FILLS_OUTPUTS: bool = true;

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        Ok(vec![Spec::with_layout(self.output, Problem::new(self, inputs, Runs::Once)?.result)])
    }

    fn plan(&self, inputs: &[Spec], outputs: &[Spec], device: &Device) -> Result<MatmulPlan> {
        MatmulPlan::new(self, inputs, outputs, device, Runs::Many)
    }

    fn plan_once(
        &self,
        inputs: &[Spec],
        outputs: &[Spec],
        device: &Device,
        _: &[Operand],
    ) -> Result<MatmulPlan> {
        MatmulPlan::new(self, inputs, outputs, device, Runs::Once)
    }

    fn launch(&self, plan: &mut MatmulPlan, gpu: &Launcher, io: Io<Self>) -> Result<()> {
        plan.run(gpu.device(), io.inputs, &mut io.outputs[0])
    }

    fn host(&self, plan: &mut MatmulPlan, io: Io<Self>) -> Result<()> {
        plan.run(io.inputs[0].device(), io.inputs, &mut io.outputs[0])
    }
}

impl Prepared<MatmulOp> {
    /// The kernel and instruction that it takes.
    pub fn path(&self) -> MatmulPath {
        let MatmulPlan { problem, kernels, .. } = self.plan();
        kernels.as_ref().map_or_else(|| host::path(problem), |kernels| kernels.plan.path())
    }
}
