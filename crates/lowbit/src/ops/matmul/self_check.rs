//! The check of a product's plan, on inputs whose sums are exact in any order.
//!
//! Even rows of activations hold small integers, and so do the weights that they meet. Each odd row
//! holds one value, which picks out a column of weights, to check how every code is decoded.

use super::plan::{Kernel, Plan};
use super::{Factor, MatmulWork, host, launch};
use crate::backend::Device;
use crate::error::Result;
use crate::gpu::{Gpu, Tuning};
use crate::runtime::self_check::samples::{self, ScaleType, random};
use crate::runtime::self_check::{Finding, compare};
use crate::tensor::{Layout, Tensor};
use lowbit_formats::{DType, codec};
use lowbit_kernels::isa::Target;
use lowbit_kernels::ops::matmul::Request;

/// Long enough to go round any ring of stages, and ragged.
const K: usize = 1040;
/// The first columns, where the weights run through their codes. Sixteen rows hold every code.
const PICKED: usize = 16;
const SCALES: &[f32] = &[0.5, 1.0, 1.5, 2.0];

/// What a kernel is compiled to know of an operand: its type, and its inner and outer scales.
type FactorType = (DType, [Option<ScaleType>; 2]);

/// A plan and all that its kernel is compiled for, whatever the shape.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Product {
    kernel: Kernel,
    target: Target,
    x: FactorType,
    w: FactorType,
    addends: Vec<DType>,
    output: DType,
    grouped: bool,
    sliced: bool,
    odd_width: bool,
    batch_axes: [usize; 2],
}

fn factor_type(factor: &Factor) -> FactorType {
    (factor.codes.dtype(), [&factor.inner, &factor.outer].map(|it| it.as_ref().map(ScaleType::of)))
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

fn sample_factor(
    like: &Factor,
    shape: &[usize],
    value: impl Fn(usize, usize) -> f32,
) -> Result<Factor> {
    let (dtype, scales) = factor_type(like);
    let codes = samples::tensor(dtype, shape, |place| value(place / K, place % K))?.aligned()?;
    let [inner, outer] = scales.map(|it| it.map(|it| it.sample(shape, SCALES)).transpose());
    let batches = match *shape {
        [groups, rows, _] => vec![(groups, rows)],
        _ => vec![(1, 0); like.batches.len()],
    };
    Ok(Factor { codes, inner: inner?, outer: outer?, batches })
}

/// A product like `like`, on the host, of at least two tiles by two. The last of each is ragged.
fn sample(like: &MatmulWork, (rows, cols): (usize, usize)) -> Result<MatmulWork> {
    let (m, n, grouped) =
        (rows.max(2 * PICKED) + 3, cols.max(2 * PICKED) + 2 + like.n % 2, like.groups.is_some());
    let (x_type, w_type) = (like.x.codes.dtype(), like.w.codes.dtype());
    let x = sample_factor(&like.x, &[m, K], |row, col| match (row % 2, col) {
        (0, PICKED..) => integer(4, row * K + col),
        (1, _) if col == row / 2 % PICKED => value_of(x_type, random(5, row) as usize | 1),
        _ => 0.0,
    })?;
    // A compiler with fast math may assume that there is no NaN or infinity, and lose them.
    let has_nan = like.w.codes.format().has_nan();
    let w_shape = if grouped { vec![2, n, K] } else { vec![n, K] };
    let w = sample_factor(&like.w, &w_shape, |row, col| match (row, col) {
        (1, PICKED) if has_nan => f32::NAN,
        (2, PICKED) if has_nan => f32::INFINITY,
        (_, PICKED..) => integer(6, row * K + col),
        _ => value_of(w_type, row * PICKED + col),
    })?;
    let addend = |(like, _): &(Tensor, f32)| {
        let value =
            |place: usize| if (place / n).is_multiple_of(2) { integer(7, place) } else { 0.0 };
        Ok((samples::tensor(like.dtype(), &[m, n], value)?, 2.0))
    };
    let addends = like.addends.iter().map(addend).collect::<Result<_>>()?;
    let groups = grouped.then(|| Device::host().tensor(&[m as u32 - 2, 1], [2])).transpose()?;
    Ok(MatmulWork { x, w, batches: 1, m, n, k: K, groups, alpha: -0.5, addends, ..*like })
}

/// Sums may differ in the sign of zero, and in which value is not finite.
fn sum_class(sum: f32) -> u32 {
    if sum.is_finite() { (sum + 0.0).to_bits() } else { u32::MAX }
}

fn trial(like: &MatmulWork, plan: &Plan, device: &Device) -> Result<Finding> {
    let (gpu, host) = (device.gpu()?, Device::host());
    let sample = sample(like, plan.kernel.tile())?;
    let (work, flag) = (sample.mirrored(device)?, device.zeros(DType::U32, [1])?);
    let tuning = Tuning { slices: Some(plan.slices.min(2)), ..plan.request.tuning };
    let planned = Plan::new(gpu, &work, plan.kernel, Request { tuning, ..plan.request })?;
    // A persistent kernel's one cube then goes from tile to tile.
    let planned = Plan { multiprocessors: 1, ..planned };

    let layout = Layout::pitched(vec![work.m, work.n], work.pitch())?;
    let result =
        |device: &Device, buffer| Tensor::new(device.clone(), buffer, work.output, layout.clone());
    let actual =
        result(device, launch::matmul(device.launcher()?, &work, &planned, Some(flag.buffer()))?)?;
    let expected = result(&host, host::matmul(&sample)?)?;
    match flag.to_vec::<u32>()?[..] {
        [0] => compare(&[actual], &[expected], sum_class),
        _ => Ok(Finding::TimedOut),
    }
}

impl Gpu {
    /// Whether a plan gives the host's results on work like this.
    pub(super) fn trusts_product(&self, work: &MatmulWork, plan: &Plan) -> Result<bool> {
        let product = || Product {
            kernel: plan.kernel,
            target: plan.request.target,
            x: factor_type(&work.x),
            w: factor_type(&work.w),
            addends: work.addends.iter().map(|(addend, _)| addend.dtype()).collect(),
            output: work.output,
            grouped: work.groups.is_some(),
            sliced: plan.slices > 1,
            odd_width: work.pitch() % 2 == 1,
            batch_axes: [work.x.batches.len(), work.w.batches.len()],
        };
        let (x, w) = (work.x.codes.dtype(), work.w.codes.dtype());
        let planes = self.planes_note(plan.request.target);
        let describe = || format!("the product of {x} and {w} ({}){planes}", plan.path());
        self.passes(product, describe, |device| trial(work, plan, device))
    }
}
