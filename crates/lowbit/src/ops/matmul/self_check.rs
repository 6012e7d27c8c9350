//! The check of a product's plan, against the host.

use super::host;
use super::launch::Kernels;
use super::plan::{Kernel, Plan};
use super::problem::{Operands, Problem, Quantizing};
use super::quantized::write_rows;
use super::sample::sample;
use crate::backend::Device;
use crate::error::Result;
use crate::gpu::{Gpu, Tuning};
use crate::runtime::self_check::{Finding, compare, compare_by, samples};
use crate::tensor::{Operand, Output, Quantized, Tensor, Types, Value, storage_format};
use lowbit_formats::DType;
use lowbit_kernels::isa::Target;
use lowbit_kernels::tile::{Activation, Request};

/// The amax for a sample's scales that span rows. Some of its results are beyond it.
const AMAX: f32 = 96.0;

/// A plan and all that its kernel is compiled for, whatever the shape.
#[derive(Hash)]
struct Key {
    kernel: Kernel,
    target: Target,
    x: Types,
    w: Types,
    addends: Vec<DType>,
    activation: Option<Activation>,
    output: DType,
    quantized: Option<Quantizing>,
    run_len: usize,
    grouped: bool,
    sliced: bool,
    placed: bool,
    odd_rows: bool,
    batch_axes: [usize; 2],
}

fn operands<'a>(problem: &Problem, inputs: &'a [Value]) -> Result<Operands<'a>> {
    let inputs: Vec<_> = inputs.iter().map(Operand::from).collect();
    Operands::new(problem, [inputs[0].codes(), inputs[1].codes()], &inputs)
}

/// Sums may differ in the sign of zero, and in which value is not finite.
fn sum_class(sum: f32) -> u32 {
    if sum.is_finite() { (sum + 0.0).to_bits() } else { u32::MAX }
}

/// Devices differ in the last bits of `exp`, and so may round to neighbouring values.
fn is_near(actual: f32, expected: f32, dtype: DType) -> bool {
    let step = 0.5f32.powi(storage_format(dtype).mantissa_bits.min(12) as i32);
    sum_class(actual) == sum_class(expected)
        || (actual - expected).abs() <= step * expected.abs() + 1e-6
}

/// A sample on the device, and the plan that it tries.
struct Trial<'a> {
    device: &'a Device,
    plan: &'a Plan,
    inputs: Vec<Value>,
    timeout_flag: Tensor,
}

impl Trial<'_> {
    fn launch(&self, problem: &Problem, output: &mut Output) -> Result<()> {
        let (gpu, plan) = (self.device.gpu()?, self.plan);
        let tuning = Tuning { slices: Some(plan.slices.min(2)), ..plan.request.tuning };
        let planned = Plan::new(gpu, problem, plan.kernel, Request { tuning, ..plan.request })?;
        // A persistent kernel's one cube then goes from tile to tile.
        let kernels = Kernels::new(gpu, problem, Plan { multiprocessors: 1, ..planned })?;
        let (operands, flag) = (operands(problem, &self.inputs)?, self.timeout_flag.buffer());
        kernels.launch(self.device.launcher()?, problem, &operands, output, Some(flag))
    }

    fn plain_result(&self, problem: &Problem) -> Result<Tensor> {
        let (shape, pitch) = ([problem.m, problem.n], problem.pitch());
        let mut result =
            samples::output(self.device, problem.output, shape, pitch, problem.placed)?;
        self.launch(&Problem { quantized: None, ..problem.clone() }, &mut result.output()?)?;
        Ok(result)
    }

    /// Compares the kernel's quantized result with what the host makes of `values`.
    fn quantizes(&self, problem: &Problem, how: Quantizing, values: &Tensor) -> Result<Finding> {
        let host = Device::host();
        let mut expected = match how.scheme.shares_scales_between_rows() {
            true => Quantized::zeros_with_amax(&host, how.scheme, values.shape(), AMAX)?,
            false => Quantized::zeros(&host, how.scheme, values.shape())?,
        };
        let mut actual = Operand::from(&expected).mirrored(self.device)?;
        self.launch(problem, &mut actual.output()?)?;
        write_rows(&values.mirrored(&host)?, &mut expected.output()?, how.overflow)?;
        let parts = |operand: Operand| operand.parts().cloned().collect::<Vec<_>>();
        compare(&parts((&actual).into()), &parts((&expected).into()), sum_class)
    }

    fn judge(&self, problem: &Problem, mut expected: Tensor) -> Result<Finding> {
        if problem.activation.is_some_and(|activation| activation != Activation::Relu) {
            let actual = self.plain_result(problem)?;
            let near = |actual, expected| is_near(actual, expected, problem.output);
            let finding = compare_by(std::slice::from_ref(&actual), &[expected], near)?;
            if problem.quantized.is_none() || !matches!(finding, Finding::Right) {
                return Ok(finding);
            }
            // A last bit can decide a code, so the codes must follow the device's own values.
            expected = actual;
        }
        match problem.quantized {
            Some(how) => self.quantizes(problem, how, &expected),
            None => compare(&[self.plain_result(problem)?], &[expected], sum_class),
        }
    }
}

fn trial(like: &Problem, plan: &Plan, device: &Device) -> Result<Finding> {
    let (problem, inputs) = sample(like, plan.kernel.tile())?;
    let (shape, pitch) = ([problem.m, problem.n], problem.pitch());
    let mut expected = samples::output(&Device::host(), problem.output, shape, pitch, false)?;
    host::matmul(&problem, &operands(&problem, &inputs)?, expected.output()?.host_rows(pitch)?)?;

    let copies = inputs.iter().map(|input| Operand::from(input).mirrored(device));
    let (inputs, timeout_flag) = (copies.collect::<Result<_>>()?, device.zeros(DType::U32, [1])?);
    let trial = Trial { device, plan, inputs, timeout_flag };
    let finding = trial.judge(&problem, expected)?;
    Ok(if trial.timeout_flag.to_vec::<u32>()? == [0] { finding } else { Finding::TimedOut })
}

impl Gpu {
    /// Whether a plan gives the host's results on work like this.
    pub(super) fn trusts_product(&self, problem: &Problem, plan: &Plan) -> Result<bool> {
        let key = || Key {
            kernel: plan.kernel,
            target: plan.request.target,
            x: problem.x.types,
            w: problem.w.types,
            addends: problem.addends.iter().map(|addend| addend.dtype).collect(),
            activation: problem.activation,
            output: problem.output,
            quantized: problem.quantized,
            run_len: problem.run_len(),
            grouped: problem.groups.is_some(),
            sliced: plan.slices > 1,
            placed: problem.placed,
            odd_rows: problem.odd_rows,
            batch_axes: [problem.x.batches.len(), problem.w.batches.len()],
        };
        let (x, w) = (problem.x.types.dtype, problem.w.types.dtype);
        let planes = self.planes_note(plan.request.target);
        let describe = || format!("the product of {x} and {w} ({}){planes}", plan.path());
        self.passes(key, describe, |device| trial(problem, plan, device))
    }
}
