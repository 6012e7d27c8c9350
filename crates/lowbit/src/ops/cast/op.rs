//! Cast, dequantize and copy, as one operation.

use super::launch::Kernel;
use super::{Staging, host};
use crate::backend::Device;
use crate::error::{Error, Result, shape_error};
use crate::runtime::{Io, Launcher, Op, Runs};
use crate::tensor::{Layout, Operand, Output, Scaling, Spec, Tensor, check_float, check_wide};
use lowbit_formats::{Block, DType, Overflow};

/// Converts its one input to another type. A quantized input is dequantized, and one that already
/// has the type is copied. [`Cast`](super::Cast) builds one from a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CastOp {
    /// The type written.
    pub to: DType,
    /// What overflow gives.
    pub overflow: Overflow,
    /// The seed of stochastic rounding. With none, it rounds to nearest, ties to even.
    pub seed: Option<u64>,
}

impl CastOp {
    /// Rounds to nearest, ties to even, and saturates.
    pub fn new(to: DType) -> Self {
        Self { to: to.unpacked(), overflow: Overflow::Saturate, seed: None }
    }

    pub(super) fn run(self, input: Operand) -> Result<Tensor> {
        input.device().run(self, &[input])?.remove(0).into_tensor()
    }

    /// Validates the input, and settles what happens to each value on its way into dense rows.
    pub(super) fn conversion(&self, input: &Spec) -> Result<Conversion> {
        let to = self.to.unpacked();
        let (overflow, seed) = if input.scheme().is_some() {
            check_wide("a dequantized tensor", to)?;
            if *self != Self::new(to) {
                return Err(Error::Scales(
                    "dequantizing always saturates and rounds to nearest".into(),
                ));
            }
            (Some(Overflow::Saturate), None)
        } else if input.dtype() == to {
            (None, None)
        } else {
            let from = check_float("the input of a cast", input.dtype())?;
            // Nothing overflows a type that holds every value, so infinity stays what it is.
            match check_float("the result of a cast", to)?.holds(from) {
                true => (Some(Overflow::NonFinite), None),
                false => (Some(self.overflow), self.seed),
            }
        };
        Ok(Conversion { to, overflow, seed, pitch: input.layout().cols() })
    }
}

fn only(specs: &[Spec]) -> Result<&Spec> {
    match specs {
        [spec] => Ok(spec),
        _ => Err(shape_error!("a cast has one input and one output, not {}", specs.len())),
    }
}

impl Op for CastOp {
    type Plan = CastPlan;
    const FILLS_OUTPUTS: bool = true;

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        let input = only(inputs)?;
        Ok(vec![Spec::with_layout(self.conversion(input)?.to, Layout::padded(input.shape(), 1)?)])
    }

    fn plan(&self, inputs: &[Spec], outputs: &[Spec], device: &Device) -> Result<CastPlan> {
        let (input, output) = (only(inputs)?, only(outputs)?);
        let request = Request { input, output, runs: Runs::Many, is_new: false, operand: None };
        CastPlan::new(self, request, device)
    }

    fn plan_once(
        &self,
        inputs: &[Spec],
        outputs: &[Spec],
        device: &Device,
        operands: &[Operand],
    ) -> Result<CastPlan> {
        let (input, output) = (only(inputs)?, only(outputs)?);
        let operand = operands.first().map(|operand| operand.codes());
        CastPlan::new(
            self,
            Request { input, output, runs: Runs::Once, is_new: true, operand },
            device,
        )
    }

    fn launch(&self, plan: &mut CastPlan, gpu: &Launcher, io: Io<Self>) -> Result<()> {
        plan.run(gpu.device(), io.inputs[0], &mut io.outputs[0])
    }

    fn host(&self, plan: &mut CastPlan, io: Io<Self>) -> Result<()> {
        plan.run(io.inputs[0].device(), io.inputs[0], &mut io.outputs[0])
    }
}

/// What happens to each value.
#[derive(Clone, Copy)]
pub(super) struct Conversion {
    pub to: DType,
    /// What overflow gives. With `None`, codes are moved as they are.
    pub overflow: Option<Overflow>,
    pub seed: Option<u64>,
    /// The values written for each row. Only a copy writes more than it reads, and those are zeros.
    pub pitch: usize,
}

/// A conversion with its input.
pub(super) struct CastWork<'a> {
    pub input: &'a Tensor,
    /// What the input's values are multiplied by.
    pub scaling: Option<&'a Scaling>,
    pub conversion: Conversion,
}

/// What a plan is made for.
#[derive(Clone, Copy)]
pub(super) struct Request<'a> {
    pub input: &'a Spec,
    pub output: &'a Spec,
    pub runs: Runs,
    /// Whether the output comes from [`Device::scratch`].
    pub is_new: bool,
    /// The input itself, if it is known.
    pub operand: Option<&'a Tensor>,
}

/// How a [`CastOp`] runs.
pub struct CastPlan {
    conversion: Conversion,
    /// Whether the tensor is taken as one long row, which has no ragged ends, and costs less when
    /// rows are short.
    flat: bool,
    /// None on the host, or if there is nothing to write.
    kernel: Option<Kernel>,
    staging: Staging,
}

/// Whether the tensor gives the same values as one long row.
fn ignores_rows(input: &Spec) -> bool {
    let layout = input.layout();
    let blocks_adjoin =
        input.scheme().zip(input.scales()).is_none_or(|(scheme, scales)| match scheme.block() {
            Block::Tensor => true,
            Block::Tile { rows: 1, cols } => {
                layout.cols().is_multiple_of(cols as usize) && scales.layout().is_dense()
            }
            _ => false,
        });
    blocks_adjoin && layout.is_dense()
}

impl CastPlan {
    pub(super) fn new(op: &CastOp, request: Request, device: &Device) -> Result<Self> {
        let Request { input, output, is_new, .. } = request;
        let mut conversion = op.conversion(input)?;
        if output.shape() != input.shape() {
            return Err(shape_error!("a cast of {input} cannot write {output}"));
        } else if is_new {
            conversion.pitch = output.layout().padded_cols();
        }
        if input.layout().is_empty() {
            return Ok(Self { conversion, flat: false, kernel: None, staging: Staging::Direct });
        }

        let (rows, adjoin) = (output.layout(), conversion.pitch == input.layout().cols());
        let (mut flat, mut kernel) = (adjoin && ignores_rows(input), None);
        let direct = match device.backend().gpu() {
            None => is_new || Staging::host_writes(output, conversion.pitch),
            Some(gpu) => {
                let len = Kernel::new(request, conversion, false, gpu.target).plan.len;
                let placed = !is_new && rows.cols().is_multiple_of(len) && rows.stays_aligned(len);
                flat &= !placed || rows.is_dense();
                let kernel_for =
                    |target| Kernel { placed, ..Kernel::new(request, conversion, flat, target) };
                kernel = Some(gpu.proven_cast(input, conversion, flat, kernel_for)?);
                is_new || placed
            }
        };
        let staging = match direct {
            true => Staging::Direct,
            false => Staging::new(device, output, Layout::padded(output.shape(), 1)?)?,
        };
        Ok(Self { conversion, flat, kernel, staging })
    }

    pub(super) fn run(
        &mut self,
        device: &Device,
        input: Operand,
        output: &mut Output,
    ) -> Result<()> {
        if input.layout().is_empty() {
            return Ok(());
        }
        let (codes, mut conversion) = (input.codes().flattened_if(self.flat)?, self.conversion);
        let flat_scaling = match input.scaling() {
            Some(scaling) if self.flat => Some(Scaling {
                scales: scaling.scales.flattened_if(true)?.into_owned(),
                global: scaling.global.clone(),
                ..*scaling
            }),
            _ => None,
        };
        if self.flat {
            conversion.pitch = codes.len();
        }
        let scaling = flat_scaling.as_ref().or(input.scaling());
        let work = CastWork { input: &codes, scaling, conversion };
        let mut target = self.staging.target(output.reborrow())?;
        match &self.kernel {
            Some(kernel) => kernel.launch(device.launcher()?, &work, target.codes())?,
            None => host::cast(&work, target.host_rows(self.conversion.pitch)?)?,
        }
        self.staging.finish(device, output)
    }
}
