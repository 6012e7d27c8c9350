//! Validating a scatter's operands, and the sizes that every device works from.

use super::{Positions, ScatterRowsOp};
use crate::error::{Error, Result, shape_error};
use crate::ops::attention::{capacity, check_lengths};
use crate::tensor::{Operand, Spec, check_rows_writable, check_signed};
use lowbit_formats::Overflow;

/// New rows `[batch, heads, given]` and a cache of rows `[pages, heads, page_size]`.
#[derive(Clone, Copy)]
pub(super) struct Problem<'a> {
    pub batch: usize,
    pub heads: usize,
    pub given: usize,
    pub pages: usize,
    pub page_size: usize,
    /// The tokens that each sequence has room for.
    pub capacity: usize,
    /// The length of every sequence, if there are no `lengths`.
    pub length: usize,
    pub lengths: Option<Operand<'a>>,
    pub counts: Option<Operand<'a>>,
    pub table: Option<Operand<'a>>,
}

impl<'a> Problem<'a> {
    /// For inputs that have passed [`check`], and have some rows.
    pub fn new(op: &ScatterRowsOp, inputs: &[Operand<'a>]) -> Self {
        let (rows, cache) = (inputs[0].layout(), op.cache.layout());
        let (given, page_size) = (rows.height(), cache.height());
        let one_sequence = Self {
            batch: 1,
            heads: rows.rows() / given,
            given,
            pages: 1,
            page_size,
            capacity: page_size,
            length: 0,
            lengths: None,
            counts: None,
            table: None,
        };
        match op.positions {
            Positions::From(start) => Self { length: start + given, ..one_sequence },
            Positions::Lengths { has_counts, has_pages } => {
                let table = inputs.last().copied().filter(|_| has_pages);
                Self {
                    batch: rows.shape()[0],
                    heads: rows.shape()[1],
                    pages: cache.shape()[0],
                    capacity: page_size * table.map_or(1, |table| table.shape()[1]),
                    lengths: Some(inputs[1]),
                    counts: has_counts.then(|| inputs[2]),
                    table,
                    ..one_sequence
                }
            }
        }
    }
}

pub(super) fn check(op: &ScatterRowsOp, inputs: &[Spec]) -> Result<()> {
    let count = match op.positions {
        Positions::From(_) => 1,
        Positions::Lengths { has_counts, has_pages } => {
            2 + usize::from(has_counts) + usize::from(has_pages)
        }
    };
    if inputs.len() != count {
        return Err(shape_error!("this scatter takes {count} inputs, not {}", inputs.len()));
    }
    check_types(op, &inputs[0])?;
    let (rows, cache) = (inputs[0].shape(), op.cache.shape());
    let misfit = |why: &str| Err(shape_error!("rows {rows:?} do not fit a cache {cache:?}: {why}"));
    match (op.positions, rows, cache) {
        _ if rows.last() != cache.last() => misfit("their last axes differ"),
        (Positions::From(start), [outer @ .., given, _], [cache_outer @ .., capacity, _]) => {
            if outer != cache_outer {
                misfit("their leading axes differ")
            } else if start.saturating_add(*given) > *capacity {
                Err(Error::Full { len: start, added: *given, capacity: *capacity })
            } else {
                Ok(())
            }
        }
        (Positions::From(_), ..) => misfit("both need an axis of rows"),
        (
            Positions::Lengths { has_counts, has_pages },
            &[batch, heads, _, _],
            &[pages, cache_heads, page_size, _],
        ) => {
            if heads != cache_heads {
                return misfit("their numbers of heads differ");
            } else if !has_pages && batch != pages {
                return misfit("their batches differ");
            }
            check_lengths("the lengths", &inputs[1], batch)?;
            if has_counts {
                check_lengths("the counts", &inputs[2], batch)?;
            }
            capacity(has_pages.then(|| &inputs[count - 1]), batch, page_size).map(drop)
        }
        _ => misfit("they must be [B, H, t, D] and [B, H, T, D]"),
    }
}

fn check_types(op: &ScatterRowsOp, rows: &Spec) -> Result<()> {
    rows.check_plain("the new rows")?;
    check_signed("the new rows", rows.dtype())?;
    let (dtype, format) = (op.cache.dtype(), check_signed("a cache", op.cache.dtype())?);
    match op.cache.scheme().zip(op.cache.scales()) {
        Some((scheme, scales)) => check_rows_writable(scheme, scales.dtype(), op.overflow),
        None if op.overflow == Overflow::NonFinite && !format.has_nan() => Err(Error::Scales(
            format!("{dtype} has no NaN for a value that is out of its range: ask to saturate"),
        )),
        None => Ok(()),
    }
}
