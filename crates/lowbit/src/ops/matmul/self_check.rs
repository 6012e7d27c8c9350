//! The check of a product's plan, on inputs whose sums are exact in any order.
//!
//! Even rows of activations hold small integers, and so do the weights that they meet. Each odd row
//! holds one value, which picks out a column of weights, to check how every code is decoded.

use super::host;
use super::launch::Kernels;
use super::plan::{Kernel, Plan};
use super::problem::{Addend, OperandShape, Operands, Problem};
use crate::backend::Device;
use crate::error::Result;
use crate::gpu::{Gpu, Tuning};
use crate::runtime::Runs;
use crate::runtime::self_check::samples::{self, random};
use crate::runtime::self_check::{Finding, compare};
use crate::tensor::{Operand, Types, Value};
use lowbit_formats::{DType, codec};
use lowbit_kernels::isa::Target;
use lowbit_kernels::ops::matmul::Request;
use smallvec::smallvec;

/// Long enough to go round any ring of stages, and ragged.
const K: usize = 1040;
/// The first columns, where the weights run through their codes. Sixteen rows hold every code.
const PICKED: usize = 16;
const SCALES: &[f32] = &[0.5, 1.0, 1.5, 2.0];

/// A plan and all that its kernel is compiled for, whatever the shape.
#[derive(Hash)]
struct Key {
    kernel: Kernel,
    target: Target,
    x: Types,
    w: Types,
    addends: Vec<DType>,
    output: DType,
    grouped: bool,
    sliced: bool,
    placed: bool,
    odd_rows: bool,
    batch_axes: [usize; 2],
}

fn integer(stream: u32, place: usize) -> f32 {
    (random(stream, place) % 7) as f32 - 3.0
}

/// The value of a narrow type's code, if it is finite. A wide type is read as it is, so an integer will do.
fn value_of(dtype: DType, code: usize) -> f32 {
    let narrow = dtype.format().filter(|format| format.is_narrow());
    let value =
        narrow.map(|format| f32::from_bits(codec::decode(code as u32 & format.mask(), format)));
    value.filter(|value| value.is_finite()).unwrap_or(1.0 + (code % 3) as f32)
}

fn sample_operand(
    like: Types,
    shape: &[usize],
    value: impl Fn(usize, usize) -> f32,
) -> Result<Value> {
    let codes = samples::tensor(like.dtype, shape, |place| value(place / K, place % K))?;
    samples::scaled(codes.aligned()?, like, SCALES)
}

/// A product like `like`, and its inputs on the host. It has at least two tiles by two, and the last
/// of each is ragged.
fn sample(like: &Problem, (rows, cols): (usize, usize)) -> Result<(Problem, Vec<Value>)> {
    let (m, n, grouped) =
        (rows.max(2 * PICKED) + 3, cols.max(2 * PICKED) + 2 + like.n % 2, like.groups.is_some());
    let (x_type, w_type) = (like.x.types.dtype, like.w.types.dtype);
    let x = sample_operand(like.x.types, &[m, K], |row, col| match (row % 2, col) {
        (0, PICKED..) => integer(4, row * K + col),
        (1, _) if col == row / 2 % PICKED => value_of(x_type, random(5, row) as usize | 1),
        _ => 0.0,
    })?;
    // A compiler with fast math may assume that there is no NaN or infinity, and lose them.
    let has_nan = w_type.format().is_some_and(|format| format.has_nan());
    let w_shape = if grouped { vec![2, n, K] } else { vec![n, K] };
    let w = sample_operand(like.w.types, &w_shape, |row, col| match (row, col) {
        (1, PICKED) if has_nan => f32::NAN,
        (2, PICKED) if has_nan => f32::INFINITY,
        (_, PICKED..) => integer(6, row * K + col),
        _ => value_of(w_type, row * PICKED + col),
    })?;
    let mut inputs = vec![x, w];
    for addend in &like.addends {
        let value =
            |place: usize| if (place / n).is_multiple_of(2) { integer(7, place) } else { 0.0 };
        inputs.push(samples::tensor(addend.dtype, &[m, n], value)?.into());
    }
    if grouped {
        inputs.push(Device::host().tensor(&[m as u32 - 2, 1], [2])?.into());
    }

    // The kernel is compiled for how many axes lead to a batch, so there are as many.
    let operand = |input: &Value, like: &OperandShape| -> Result<_> {
        let batches = match *Operand::from(input).shape() {
            [groups, rows, _] => smallvec![(groups, rows)],
            _ => smallvec![(1, 0); like.batches.len()],
        };
        Ok(OperandShape { batches, ..OperandShape::new(&input.spec(), &[], Runs::Once)? })
    };
    let addends = (2..).zip(&like.addends).map(|(input, like)| Addend {
        input,
        layout: inputs[input].spec().layout().clone(),
        factor: 2.0,
        ..*like
    });
    let problem = Problem {
        x: operand(&inputs[0], &like.x)?,
        w: operand(&inputs[1], &like.w)?,
        batches: 1,
        m,
        n,
        k: K,
        groups: grouped.then_some(2),
        alpha: -0.5,
        addends: addends.collect(),
        ..like.clone()
    };
    Ok((problem, inputs))
}

fn operands<'a>(problem: &Problem, inputs: &'a [Value]) -> Result<Operands<'a>> {
    let inputs: Vec<_> = inputs.iter().map(Operand::from).collect();
    Operands::new(problem, [inputs[0].codes(), inputs[1].codes()], &inputs)
}

/// Sums may differ in the sign of zero, and in which value is not finite.
fn sum_class(sum: f32) -> u32 {
    if sum.is_finite() { (sum + 0.0).to_bits() } else { u32::MAX }
}

fn trial(like: &Problem, plan: &Plan, device: &Device) -> Result<Finding> {
    let (gpu, (problem, inputs)) = (device.gpu()?, sample(like, plan.kernel.tile())?);
    let copies = inputs.iter().map(|input| Operand::from(input).mirrored(device));
    let (copies, flag) = (copies.collect::<Result<Vec<_>>>()?, device.zeros(DType::U32, [1])?);
    let tuning = Tuning { slices: Some(plan.slices.min(2)), ..plan.request.tuning };
    let planned = Plan::new(gpu, &problem, plan.kernel, Request { tuning, ..plan.request })?;
    // A persistent kernel's one cube then goes from tile to tile.
    let kernels = Kernels::new(gpu, &problem, Plan { multiprocessors: 1, ..planned })?;

    let (shape, pitch) = ([problem.m, problem.n], problem.pitch());
    let actual = samples::output(device, problem.output, shape, pitch, problem.placed)?;
    kernels.launch(
        device.launcher()?,
        &problem,
        &operands(&problem, &copies)?,
        &actual,
        Some(flag.buffer()),
    )?;
    let mut expected = samples::output(&Device::host(), problem.output, shape, pitch, false)?;
    host::matmul(&problem, &operands(&problem, &inputs)?, expected.output()?.host_rows(pitch)?)?;
    match flag.to_vec::<u32>()?[..] {
        [0] => compare(&[actual], &[expected], sum_class),
        _ => Ok(Finding::TimedOut),
    }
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
            output: problem.output,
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
