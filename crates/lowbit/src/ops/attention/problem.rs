//! Validating attention's operands, and the sizes that every device works from.

use super::{AttentionMask, AttentionOp};
use crate::error::{Error, Result};
use crate::tensor::{Spec, check_signed, check_wide};
use lowbit_formats::DType;

/// Where q, k and v are among the inputs.
pub(super) const Q: usize = 0;
pub(super) const K: usize = 1;
pub(super) const V: usize = 2;

/// A validated call. Any of `batch`, `heads`, `queries`, `capacity` and `pages` may be zero.
#[derive(Clone, Copy, Debug)]
pub(super) struct Problem {
    pub batch: usize,
    pub heads: usize,
    /// At least 1, and a divisor of `heads`.
    pub kv_heads: usize,
    /// Tq: the queries that each sequence has room for.
    pub queries: usize,
    /// The tokens that each sequence has room for. It fits a `u32`.
    pub capacity: usize,
    pub head_size: usize,
    /// The first axis of k and v. With no page table, sequence `b` has page `b`.
    pub pages: usize,
    /// The tokens in a page: at least 1 with a page table, and else `capacity`.
    pub page_size: usize,
    /// A window has from 1 to `max(capacity, 1)` tokens.
    pub mask: AttentionMask,
    pub scale: f32,
    pub output: DType,
    /// Where each optional operand is among the inputs.
    pub lengths: Option<usize>,
    pub query_lengths: Option<usize>,
    pub page_table: Option<usize>,
}

impl Problem {
    pub fn new(op: &AttentionOp, inputs: &[Spec]) -> Result<Self> {
        let mut count = V + 1;
        let [lengths, query_lengths, page_table] =
            [op.has_lengths, op.has_query_lengths, op.has_pages].map(|present| {
                count += usize::from(present);
                present.then_some(count - 1)
            });
        if inputs.len() != count {
            return refuse(format!("this attention takes {count} inputs, not {}", inputs.len()));
        }
        let (q, k, v) = (&inputs[Q], &inputs[K], &inputs[V]);
        // Codes are never wide, so this also refuses a quantized q.
        check_wide("q", q.dtype())?;
        check_signed("k", k.dtype())?;
        check_signed("v", v.dtype())?;
        let output = op.output.unwrap_or(q.dtype());
        check_wide("the result of attention", output)?;

        let &[batch, heads, queries, head_size] = q.shape() else {
            return refuse(format!("q must be [B, H, Tq, D], not {:?}", q.shape()));
        };
        let (&[pages, kv_heads, page_size, key_size], true) = (k.shape(), k.shape() == v.shape())
        else {
            let (k, v) = (k.shape(), v.shape());
            return refuse(format!(
                "k and v must have one shape [B, Hkv, T, D], not {k:?} and {v:?}"
            ));
        };
        let misfit = |why: String| {
            refuse(format!("q {:?} does not fit k and v {:?}: {why}", q.shape(), k.shape()))
        };
        if head_size != key_size {
            return misfit(format!("their head sizes are {head_size} and {key_size}"));
        } else if !(16..=256).contains(&head_size) || !head_size.is_multiple_of(16) {
            return refuse(format!(
                "the head size must be a multiple of 16 from 16 to 256, not {head_size}"
            ));
        } else if kv_heads == 0 || !heads.is_multiple_of(kv_heads) {
            return misfit(format!(
                "{heads} query heads are not a multiple of {kv_heads} KV heads"
            ));
        } else if page_table.is_none() && pages != batch {
            return misfit(format!("their batches are {batch} and {pages}"));
        }

        for (role, index) in [("the lengths", lengths), ("the query lengths", query_lengths)] {
            index.map_or(Ok(()), |index| check_lengths(role, &inputs[index], batch))?;
        }
        let capacity = capacity(page_table.map(|index| &inputs[index]), batch, page_size)?;

        let mask = match op.mask {
            AttentionMask::Window(0) => {
                return Err(Error::Option("the window must have at least one token".into()));
            }
            AttentionMask::Window(tokens) => AttentionMask::Window(tokens.min(capacity.max(1))),
            mask => mask,
        };
        let scale = op.scale.unwrap_or((head_size as f64).sqrt().recip() as f32);
        if !scale.is_finite() {
            return Err(Error::Option(format!("the scale must be finite, not {scale}")));
        }
        Ok(Self {
            batch,
            heads,
            kv_heads,
            queries,
            capacity,
            head_size,
            pages,
            page_size,
            mask,
            scale,
            output,
            lengths,
            query_lengths,
            page_table,
        })
    }

    /// The query heads that share a KV head.
    pub fn group(&self) -> usize {
        self.heads / self.kv_heads
    }
}

fn refuse<T>(message: String) -> Result<T> {
    Err(Error::Shape(message))
}

fn check_type(role: &'static str, found: DType, fits: bool, expected: &'static str) -> Result<()> {
    if fits { Ok(()) } else { Err(Error::Type { role, expected, found }) }
}

pub(crate) fn check_lengths(role: &'static str, lengths: &Spec, batch: usize) -> Result<()> {
    check_type(role, lengths.dtype(), lengths.dtype() == DType::U32, "u32")?;
    if lengths.shape() != [batch] {
        return refuse(format!("{role} must have shape [{batch}], not {:?}", lengths.shape()));
    }
    Ok(())
}

/// Checks any page table, and gives the tokens that each sequence has room for.
pub(crate) fn capacity(table: Option<&Spec>, batch: usize, page_size: usize) -> Result<usize> {
    let tokens = table.map_or(Ok(page_size), |table| {
        check_type("the page table", table.dtype(), table.dtype() == DType::U32, "u32")?;
        match *table.shape() {
            _ if page_size == 0 => refuse("a page must have room for at least one token".into()),
            [rows, width] if rows == batch => Ok(width.saturating_mul(page_size)),
            _ => refuse(format!("the page table must be [{batch}, P], not {:?}", table.shape())),
        }
    })?;
    if u32::try_from(tokens).is_err() {
        return refuse(format!("a sequence has room for {tokens} tokens, but lengths are u32"));
    }
    Ok(tokens)
}
