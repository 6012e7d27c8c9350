//! The inputs of a product's self-check, whose sums are exact in any order.
//!
//! Even rows of activations hold small integers, and so do the weights that they meet. Each odd row
//! holds one value, which picks out a column of weights, to check how every code is decoded.

use super::problem::{Addend, OperandShape, Problem};
use crate::backend::Device;
use crate::error::Result;
use crate::runtime::Runs;
use crate::runtime::self_check::samples::{self, random};
use crate::tensor::{Operand, Types, Value};
use lowbit_formats::{DType, codec};
use smallvec::smallvec;

/// Long enough to go round any ring of stages, and ragged.
const K: usize = 1040;
/// The first columns, where the weights run through their codes. Sixteen rows hold every code.
const PICKED: usize = 16;
const SCALES: &[f32] = &[0.5, 1.0, 1.5, 2.0];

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
pub(super) fn sample(
    like: &Problem,
    (rows, cols): (usize, usize),
) -> Result<(Problem, Vec<Value>)> {
    let (m, grouped) = (rows.max(2 * PICKED) + 3, like.groups.is_some());
    let n = match like.quantized {
        // A row of one block takes a kernel of its own.
        Some(_) if like.n <= like.run_len() => like.n,
        _ => cols.max(2 * PICKED).max(like.run_len()) + 2 + like.n % 2,
    };
    // A compiler with fast math may assume that there is no NaN or infinity, and lose them. In the
    // weights they would spoil a block of every row, and an activation tells the two apart, which
    // sums need not. So then one row of activations has the NaN.
    let in_weights = like.activation.is_none() && like.quantized.is_none();
    let has_nan = |dtype: DType| dtype.format().is_some_and(|format| format.has_nan());
    let (x_type, w_type) = (like.x.types.dtype, like.w.types.dtype);
    let x = sample_operand(like.x.types, &[m, K], |row, col| match (row % 2, col) {
        (0, PICKED) if row == 2 && !in_weights && has_nan(x_type) => f32::NAN,
        (0, PICKED..) => integer(4, row * K + col),
        (1, _) if col == row / 2 % PICKED => value_of(x_type, random(5, row) as usize | 1),
        _ => 0.0,
    })?;
    let has_nan = in_weights && has_nan(w_type);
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
