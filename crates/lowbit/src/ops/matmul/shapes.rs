//! Which shapes can be multiplied.

use crate::error::{Error, Result, shape_error};
use crate::tensor::{Layout, Spec};
use lowbit_formats::DType;

/// The sizes of a product, and the shape of its result.
pub(super) struct Shapes {
    pub batch: Vec<usize>,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub result: Vec<usize>,
}

/// Keeps a kernel's search for its group short.
const MAX_GROUPS: usize = 4096;

impl Shapes {
    pub(super) fn grouped(a: &Spec, b: &Spec, sizes: &Spec) -> Result<Self> {
        if sizes.dtype() != DType::U32 {
            return Err(Error::Type {
                role: "the sizes of groups",
                expected: "u32",
                found: sizes.dtype(),
            });
        }
        match (a.shape(), b.shape(), sizes.shape()) {
            ([_, _], [groups, _, _], [count])
                if groups == count && (1..=MAX_GROUPS).contains(groups) =>
            {
                Self::of(a.shape(), &b.shape()[1..])
            }
            (a, b, sizes) => Err(shape_error!(
                "groups need A [M, K], B [G, N, K] and sizes [G], with G from 1 to {MAX_GROUPS}, not {a:?}, {b:?} and {sizes:?}"
            )),
        }
    }

    pub(super) fn of(a: &[usize], b: &[usize]) -> Result<Self> {
        let refuse = |why: &str| shape_error!("cannot multiply A {a:?} by B {b:?}: {why}");
        let ([a_rows @ .., k], [b_batch @ .., n, b_k]) = (a, b) else {
            return Err(refuse("A must be [..., M, K] and B [..., N, K]"));
        };
        if k != b_k {
            return Err(refuse(&format!("their last axes, K, are {k} and {b_k}")));
        }
        let (m, a_batch) =
            a_rows.split_last().map_or((None, &[][..]), |(&m, batch)| (Some(m), batch));
        let rank = a_batch.len().max(b_batch.len());
        let size = |batch: &[usize], axis: usize| {
            (axis + batch.len()).checked_sub(rank).map_or(1, |axis| batch[axis])
        };
        let broadcast = |axis| match (size(a_batch, axis), size(b_batch, axis)) {
            (1, other) | (other, 1) => Ok(other),
            (left, right) if left == right => Ok(left),
            _ => Err(refuse("their leading axes do not broadcast")),
        };
        let batch = (0..rank).map(broadcast).collect::<Result<Vec<_>>>()?;
        let result: Vec<_> = batch.iter().copied().chain(m).chain([*n]).collect();
        Layout::padded(&result, 1)?;
        Ok(Self { batch, m: m.unwrap_or(1), n: *n, k: *k, result })
    }
}
