//! Which queries and keys a cube works on.
//!
//! The query heads that share a head of the cache are taken together, so that the cache is read once
//! for all of them. Their queries are numbered as *lines*: line `query * group + head`.

use super::Sequences;
use crate::tile::NO_ROW;
use cubecl::prelude::*;
use lowbit_formats::codec::NAN;

/// The score of a key that a query does not see. WGSL need not have an infinity.
pub(super) const MASKED: f32 = -3.0e38;
/// The running maximum before any key. Against it, a masked key already has a weight of zero.
pub(super) const NO_MAXIMUM: f32 = -1.5e38;

/// What an attention kernel is compiled to know of its problem.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProblemType {
    /// The values in each head.
    pub head_size: usize,
    /// The query heads that share each head of the cache.
    pub group: usize,
    /// The tokens in each page, if the cache is paged.
    pub page_size: Option<usize>,
    /// Whether results are partial ones, for [`merge_splits`](super::merge_splits()).
    pub partial: bool,
}

/// The run-time shape of attention.
#[derive(CubeType, CubeLaunch)]
pub struct Problem {
    sequences: Sequences,
    batch: usize,
    kv_heads: usize,
    /// The pages in the cache, if it is paged.
    page_count: usize,
    /// 1 if a query sees no key after its own position.
    causal: u32,
    /// The most keys that a query sees.
    window: usize,
    /// What takes a dot product to a score, in powers of two.
    scale: f32,
    /// The cubes that share each range of keys.
    splits: usize,
    #[cube(comptime)]
    pub(super) kind: ProblemType,
}

/// One cube's lines of one head of the cache, and its split of their keys.
#[derive(CubeType)]
pub(super) struct Work {
    sequence: usize,
    kv_head: usize,
    first_line: usize,
    length: usize,
    query_length: usize,
    pub split: usize,
    pub first_key: usize,
    pub end_key: usize,
    /// Whether the sequence's lengths are past what there is room for.
    pub overruns: bool,
    pub score_scale: f32,
    pub value_scale: f32,
}

/// The keys from `first` up to `end`.
#[derive(CubeType)]
pub(super) struct Keys {
    pub first: usize,
    pub end: usize,
}

#[cube]
impl Problem {
    /// This cube's work, if each takes `lines` lines and goes through its keys `step` at a time.
    pub(super) fn work(&self, #[comptime] lines: usize, #[comptime] step: usize) -> Work {
        let (group, queries) = (comptime![self.kind.group], self.sequences.queries);
        let tiles = (queries * group + (lines - 1)) / lines;
        let (split, tile) = (CUBE_POS % self.splits, CUBE_POS / self.splits);
        let (head, sequence) = (tile / tiles, tile / tiles / self.kv_heads);
        let header = self.sequences.header(sequence);
        let overruns = header.length > self.sequences.capacity || header.query_length > queries;
        let works = sequence < self.batch && !overruns;
        let mut work = Work {
            sequence,
            kv_head: head % self.kv_heads,
            // Under a causal mask the last tiles have the most keys, so they start first.
            first_line: (tiles - 1 - tile % tiles) * lines,
            length: select(works, header.length, 0usize),
            query_length: select(works, header.query_length, 0usize),
            split,
            first_key: 0usize,
            end_key: 0usize,
            overruns,
            score_scale: self.scale * header.key_scale,
            value_scale: header.value_scale,
        };

        // The keys are split as they really are, so that a cache with much room left keeps every cube busy.
        let live_lines = usize::max(work.query_length * group, work.first_line + 1);
        let last_line = usize::min(lines, live_lines - work.first_line) - 1;
        let (first, end) = (self.visible(&work, 0usize).first, self.visible(&work, last_line).end);
        let share = (end - first + (self.splits * step - 1)) / (self.splits * step) * step;
        work.first_key = usize::min(first + split * share, end);
        work.end_key = usize::min(work.first_key + share, end);
        work
    }

    /// The keys that one of the cube's lines sees.
    pub(super) fn visible(&self, work: &Work, line: usize) -> Keys {
        let query = (work.first_line + line) / comptime![self.kind.group];
        // A sequence's queries are its last tokens.
        let up_to_own = usize::max(work.length + query + 1, work.query_length) - work.query_length;
        let end = select(self.causal == 1, up_to_own, work.length);
        let end = select(query < work.query_length, end, 0usize);
        Keys { first: usize::max(end, self.window) - self.window, end }
    }

    /// The row of the queries that holds one of the cube's lines.
    pub(super) fn query_row(&self, work: &Work, line: usize) -> usize {
        let (group, queries) = (comptime![self.kind.group], self.sequences.queries);
        let (query, head) = ((work.first_line + line) / group, (work.first_line + line) % group);
        let head = (work.sequence * self.kv_heads + work.kv_head) * group + head;
        select(query < queries && work.sequence < self.batch, head * queries + query, NO_ROW)
    }

    /// The row of the results for one of the cube's lines. Each part has rows for every query.
    pub(super) fn result_row(&self, work: &Work, line: usize, part: usize) -> usize {
        let row = self.query_row(work, line);
        let rows = self.batch * self.kv_heads * comptime![self.kind.group] * self.sequences.queries;
        select(row == NO_ROW, NO_ROW, part * rows + row)
    }

    /// The row of the cache that holds a key. There is none past the cube's keys, or for a page that
    /// does not exist.
    pub(super) fn cache_row(&self, work: &Work, key: usize) -> usize {
        let page_size = comptime![self.kind.page_size];
        if page_size.is_some() {
            let size = comptime![page_size.unwrap_or(1)];
            let page = self.sequences.page(work.sequence, key / size);
            let row = (page * self.kv_heads + work.kv_head) * size + key % size;
            select(key < work.end_key && page < self.page_count, row, NO_ROW)
        } else {
            let head = work.sequence * self.kv_heads + work.kv_head;
            select(key < work.end_key, head * self.sequences.capacity + key, NO_ROW)
        }
    }
}

#[cube]
impl Work {
    /// A result, from the sum of its weighted values and the sum of its weights.
    pub fn normalise(&self, sum: f32, total: f32, broken: bool) -> f32 {
        let value = sum * (self.value_scale / total);
        let bits = select(total.to_bits() == 0, 0u32, value.to_bits());
        f32::from_bits(select(broken || self.overruns, NAN, bits))
    }
}
