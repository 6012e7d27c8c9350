//! The check of attention's kernels, against the host's on a small problem of the same kind.

use super::launch::Launches;
use super::plan::{Kernel, Schedule, view_types};
use super::problem::{K, Problem, Q, V};
use super::{AttentionMask, AttentionOp};
use crate::backend::Device;
use crate::error::{Error, Result};
use crate::runtime::Launcher;
use crate::tensor::{Operand, Spec, Value};
use lowbit_formats::{DType, random::random_bits};

/// Values lie within 1 of zero, and rounding the weights and the result moves one by 2^-7 at most.
/// The weights are peaked, so a key in the wrong place moves some by far more.
const TOLERANCE: f32 = 1.0 / 64.0;

/// The fastest schedule that passes its self-check.
pub(super) fn proven(
    op: &AttentionOp,
    problem: &Problem,
    inputs: &[Spec],
    gpu: &Launcher,
) -> Result<Schedule> {
    let kinds = view_types(inputs)?;
    for kernel in gpu.targets().flat_map(|target| Kernel::candidates(problem, kinds, target)) {
        let schedule = Schedule::new(problem, inputs, kernel, gpu)?;
        let options = [op.has_lengths, op.has_query_lengths, schedule.packs];
        let schemes = [K, V].map(|index| inputs[index].scheme());
        let key = (kernel, kinds, schemes, schedule.problem_type(problem), problem.output, options);
        let describe = || format!("{} over {}", schedule.path(), inputs[K].dtype());
        let trial = |device: &Device| trial(op, problem, inputs, schedule, device);
        if problem.heads == 0 || gpu.self_check(key, describe, trial)? {
            return Ok(schedule);
        }
    }
    Err(Error::SelfCheck { device: gpu.device().to_string() })
}

/// Inputs on the host with the caller's types: one sequence of a few steps, of which the last is ragged.
fn sample(op: &AttentionOp, like: &Problem, inputs: &[Spec], kernel: Kernel) -> Result<Vec<Value>> {
    let (host, tokens) = (Device::host(), 3 * kernel.step() + 5);
    let (queries, size) = (kernel.lines().div_ceil(like.group()).min(tokens), like.head_size);
    let (pages, page_size) = match like.page_table {
        Some(_) => (tokens.div_ceil(like.page_size), like.page_size),
        None => (1, tokens + 1),
    };
    let values = |index: usize, shape: [usize; 4]| -> Result<Value> {
        let value = |place| (random_bits(place as u32, index as u32, 0) % 5) as f32 / 2.0 - 1.0;
        let values: Vec<_> = (0..shape.iter().product::<usize>()).map(value).collect();
        let values = host.tensor(&values, shape)?;
        Ok(match inputs[index].scheme() {
            Some(scheme) => values.quantize(scheme)?.into(),
            None => values.cast(inputs[index].dtype())?.into(),
        })
    };
    let cache = [pages, 1, page_size, size];
    let mut sample =
        vec![values(Q, [1, like.group(), queries, size])?, values(K, cache)?, values(V, cache)?];
    let table: Vec<_> = (0..pages as u32).rev().collect();
    for (present, integers, shape) in [
        (op.has_lengths, &[tokens as u32][..], &[1][..]),
        (op.has_query_lengths, &[queries as u32], &[1]),
        (op.has_pages, &table, &[1, pages]),
    ] {
        sample.extend(present.then(|| host.tensor(integers, shape)).transpose()?.map(Value::from));
    }
    Ok(sample)
}

fn trial(
    op: &AttentionOp,
    like: &Problem,
    inputs: &[Spec],
    schedule: Schedule,
    device: &Device,
) -> Result<bool> {
    let (host, gpu, kernel) = (Device::host(), device.launcher()?, schedule.kernel);
    let scale = Some(8.0 / (like.head_size as f32).sqrt());
    let op = AttentionOp { mask: AttentionMask::Window(3 * kernel.step() - 3), scale, ..*op };
    let sample = sample(&op, like, inputs, kernel)?;
    let operands: Vec<Operand> = sample.iter().map(Operand::from).collect();
    let expected = host.run(op, &operands)?.remove(0).into_tensor()?;

    let copies = sample.iter().map(|it| it.to_device(device)).collect::<Result<Vec<_>>>()?;
    let specs: Vec<_> = copies.iter().map(Value::spec).collect();
    let problem = Problem::new(&op, &specs)?;
    let tiles = Schedule::new(&problem, &specs, kernel, &gpu)?.tiles;
    let schedule = Schedule { tiles, splits: schedule.splits.min(2), ..schedule };
    let mut actual = device.zeros(expected.dtype(), expected.shape())?;
    let operands: Vec<Operand> = copies.iter().map(Operand::from).collect();
    Launches::new(&problem, schedule, device)?.launch(
        &problem,
        &gpu,
        &operands,
        &mut actual.output()?,
    )?;

    let [actual, expected] =
        [actual.to_device(&host)?, expected].map(|it| it.cast(DType::F32)?.to_vec::<f32>());
    let close = |(actual, expected): (f32, f32)| (actual - expected).abs() <= TOLERANCE;
    Ok(actual?.into_iter().zip(expected?).all(close))
}
