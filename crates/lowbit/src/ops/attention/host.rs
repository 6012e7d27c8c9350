//! Attention on the host. A task takes a tile of the queries that share a KV head. It decodes a block of
//! keys into L1, and then their values, and uses each for the whole tile.

mod matrix;
mod softmax;

use super::problem::{K, Problem, Q, V};
use super::{AttentionMask, AttentionPath};
use crate::backend::Device;
use crate::cpu::{RowReader, RowWriter};
use crate::error::Result;
use crate::tensor::{Operand, Output};
use matrix::Matrix;
use rayon::prelude::*;
use softmax::Softmax;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

/// The most query rows in a tile.
const TILE_ROWS: usize = 128;
/// From this many rows on, transposing a block of keys costs less than adding up vectors' lanes.
const TRANSPOSE_FROM: usize = 24;
/// A cache is split at multiples of this many tokens, whatever the number of threads.
const SPLIT: usize = 512;

pub(super) fn path(problem: &Problem) -> AttentionPath {
    let instruction = Device::host().info().products[0].clone();
    AttentionPath { kernel: "host", instruction, splits: problem.capacity.div_ceil(SPLIT).max(1) }
}

struct Call<'a> {
    problem: &'a Problem,
    q: RowReader<'a>,
    k: RowReader<'a>,
    v: RowReader<'a>,
    lengths: Option<RowReader<'a>>,
    query_lengths: Option<RowReader<'a>>,
    page_table: Option<RowReader<'a>>,
    output: Mutex<RowWriter<'a>>,
}

/// Queries of one sequence that share a KV head.
struct Tile {
    sequence: usize,
    kv_head: usize,
    q: Matrix,
    /// The tokens that each row sees. Neither end moves back from one row to the next.
    visible: Vec<Range<usize>>,
}

pub(super) fn attend(problem: &Problem, inputs: &[Operand], output: &mut Output) -> Result<()> {
    if output.layout().is_empty() {
        return Ok(());
    }
    let optional = |index: Option<usize>| index.map(|index| inputs[index].reader()).transpose();
    let call = Call {
        problem,
        q: inputs[Q].reader()?,
        k: inputs[K].reader()?,
        v: inputs[V].reader()?,
        lengths: optional(problem.lengths)?,
        query_lengths: optional(problem.query_lengths)?,
        page_table: optional(problem.page_table)?,
        output: Mutex::new(output.writer()?),
    };
    let rows = problem.queries * problem.group();
    let tiles = rows.div_ceil(TILE_ROWS);
    (0..problem.batch * problem.kv_heads * tiles).into_par_iter().try_for_each(|task| {
        let (head, first) = (task / tiles, task % tiles * TILE_ROWS);
        call.tile(
            head / problem.kv_heads,
            head % problem.kv_heads,
            first..rows.min(first + TILE_ROWS),
        )
    })
}

/// One integer of an optional operand.
fn integer(reader: &Option<RowReader>, row: usize, col: usize, default: usize) -> Result<usize> {
    let Some(reader) = reader else { return Ok(default) };
    let mut value = [0];
    reader.integers(row, col, &mut value)?;
    Ok(value[0] as usize)
}

/// The tokens that a query sees, if its sequence has `later` queries after it.
fn visible_tokens(mask: AttentionMask, length: usize, later: usize) -> Range<usize> {
    let end = length.saturating_sub(later);
    match mask {
        AttentionMask::None => 0..length,
        AttentionMask::Causal => 0..end,
        AttentionMask::Window(tokens) => end.saturating_sub(tokens)..end,
    }
}

impl Call<'_> {
    /// Computes some rows of a KV head. Row `r` is query `r / group` in the group's head `r % group`, so
    /// a tile's queries are adjacent and see nearly the same keys.
    fn tile(&self, sequence: usize, kv_head: usize, rows: Range<usize>) -> Result<()> {
        let Problem { heads, queries, capacity, head_size, mask, .. } = *self.problem;
        let group = self.problem.group();
        let place =
            |row: usize| (sequence * heads + kv_head * group + row % group) * queries + row / group;
        let write = |row: usize, values: &[f32]| {
            self.output.lock().unwrap_or_else(PoisonError::into_inner).values(place(row), 0, values)
        };
        let length = integer(&self.lengths, 0, sequence, capacity)?;
        let query_length = integer(&self.query_lengths, 0, sequence, queries)?;
        if length > capacity || query_length > queries {
            let nan = vec![f32::NAN; head_size];
            return rows.into_iter().try_for_each(|row| write(row, &nan));
        }

        // The rows that see nothing come before the first token, or after the last query.
        let tokens = |row: usize| match query_length.checked_sub(row / group + 1) {
            Some(later) => visible_tokens(mask, length, later),
            None => 0..0,
        };
        let (idle, active): (Vec<_>, Vec<_>) = rows.partition(|&row| tokens(row).is_empty());
        let zeros = vec![0.0; head_size];
        idle.into_iter().try_for_each(|row| write(row, &zeros))?;
        let (Some(&first), Some(&last)) = (active.first(), active.last()) else { return Ok(()) };

        let mut q = Matrix::zeros(active.len(), head_size);
        for (i, &row) in active.iter().enumerate() {
            self.q.values(place(row), 0, q.row_mut(i))?;
        }
        let visible = active.iter().map(|&row| tokens(row)).collect();
        let tile = Tile { sequence, kv_head, q, visible };
        let mut softmax = self.split(&tile, tokens(first).start..tokens(last).end)?;
        active.iter().enumerate().try_for_each(|(i, &row)| write(row, softmax.finish(i)))
    }

    /// Shares `tokens` between threads. Where they are split, and the order in which the parts are
    /// merged, depend only on the range.
    fn split(&self, tile: &Tile, tokens: Range<usize>) -> Result<Softmax> {
        let (first, last) = (tokens.start / SPLIT, (tokens.end - 1) / SPLIT);
        if first == last {
            return self.stream(tile, tokens);
        }
        let middle = (first + last).div_ceil(2) * SPLIT;
        let (early, late) = rayon::join(
            || self.split(tile, tokens.start..middle),
            || self.split(tile, middle..tokens.end),
        );
        Ok(early?.merge(late?))
    }

    /// Takes a tile through `tokens`, a block at a time.
    fn stream(&self, tile: &Tile, tokens: Range<usize>) -> Result<Softmax> {
        let (rows, head_size) = (tile.q.rows, tile.q.cols);
        // A decoded block takes at most 32 KiB.
        let block_size = if head_size > 128 { 32 } else { 64 };
        let mut softmax = Softmax::new(rows, head_size);
        let mut decoded = Matrix::zeros(block_size, head_size);
        let mut transposed = (rows >= TRANSPOSE_FROM).then(|| Matrix::zeros(head_size, block_size));
        let mut scores = Matrix::zeros(rows, block_size);
        for start in tokens.clone().step_by(block_size) {
            // A short block leaves old rows in `decoded`. Their scores are masked.
            let end = tokens.end.min(start.saturating_add(block_size));
            self.decode(&self.k, tile, start..end, &mut decoded)?;
            if let Some(transposed) = &mut transposed {
                transposed.transpose_from(&decoded);
                scores.values_mut().fill(0.0);
                scores.add_product(&tile.q, transposed, head_size);
            } else {
                scores.set_dot_products(&tile.q, &decoded);
            }
            let column = |token: usize| token.clamp(start, end) - start;
            let visible =
                |row: usize| column(tile.visible[row].start)..column(tile.visible[row].end);
            softmax.weigh(&mut scores, self.problem.scale, visible);
            self.decode(&self.v, tile, start..end, &mut decoded)?;
            softmax.add_values(&scores, &decoded, end - start);
        }
        Ok(softmax)
    }

    /// Decodes some tokens' keys or values into the first rows of `out`. A missing page reads as NaN.
    fn decode(
        &self,
        cache: &RowReader,
        tile: &Tile,
        tokens: Range<usize>,
        out: &mut Matrix,
    ) -> Result<()> {
        let Problem { kv_heads, head_size, pages, page_size, .. } = *self.problem;
        let mut token = tokens.start;
        while token < tokens.end {
            let page = integer(&self.page_table, tile.sequence, token / page_size, tile.sequence)?;
            let count = (page_size - token % page_size).min(tokens.end - token);
            let out =
                &mut out.values_mut()[(token - tokens.start) * head_size..][..count * head_size];
            if page < pages {
                cache
                    .rows((page * kv_heads + tile.kv_head) * page_size + token % page_size, out)?;
            } else {
                out.fill(f32::NAN);
            }
            token += count;
        }
        Ok(())
    }
}
