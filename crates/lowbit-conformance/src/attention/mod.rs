//! One call of attention, and the check of its result.

mod inputs;

use crate::check::*;
use crate::products::Held;
use crate::reference::{Attended, Float, Token, attend, weight_rounding};
use crate::trace::{self, inexact};
use crate::views::View;
use inputs::Inputs;
use lowbit::{Attention, DType, Device};

/// Which keys a query sees.
#[derive(Clone, Copy)]
pub(crate) enum Mask {
    None,
    Causal,
    Window(usize),
}

/// Something wrong in one sequence's cache.
#[derive(Clone, Copy)]
pub(crate) enum Damage {
    /// One NaN in this token's key, in the first KV head.
    Key { sequence: usize, token: usize },
    /// One NaN in this token's value, in the first KV head.
    Value { sequence: usize, token: usize },
    /// The table sends this token to the first page number that does not exist.
    Page { sequence: usize, token: usize },
}

/// The shapes, types and options of a call. Its values are seeded.
#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub batch: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub queries: usize,
    /// The tokens that each sequence has room for. With pages, it is a multiple of their size.
    pub capacity: usize,
    pub head_size: usize,
    pub q: DType,
    pub k: Held,
    pub v: Held,
    pub output: Option<DType>,
    /// How q, k and v lie in memory.
    pub views: [View; 3],
    pub mask: Mask,
    pub scale: Option<f32>,
    pub lengths: Option<&'static [u32]>,
    pub query_lengths: Option<&'static [u32]>,
    pub page_size: Option<usize>,
    /// Whether scores rise from 105 to 165 along the cache, and jump by 105 for its last ten tokens. Odd
    /// heads have the negatives. The exponentials of these, and of the jump, are outside the range of f32.
    pub large_scores: bool,
    pub damage: &'static [Damage],
}

/// What one query's outputs must be.
struct Expected {
    /// `None` if they must all be NaN.
    outputs: Option<Vec<Attended>>,
    /// Whether NaN is also right, because of damage nearby that this query does not see.
    may_be_nan: bool,
}

impl Call {
    fn length(&self, sequence: usize) -> usize {
        self.lengths.map_or(self.capacity, |lengths| lengths[sequence] as usize)
    }

    fn query_length(&self, sequence: usize) -> usize {
        self.query_lengths.map_or(self.queries, |lengths| lengths[sequence] as usize)
    }

    fn scale(&self) -> f64 {
        self.scale.map_or(1.0 / (self.head_size as f64).sqrt(), f64::from)
    }

    fn sees(&self, sequence: usize, query: usize, token: usize) -> bool {
        let (length, count) = (self.length(sequence), self.query_length(sequence));
        let behind = length as i64 - count as i64 + query as i64 - token as i64;
        let unmasked = match self.mask {
            Mask::None => true,
            Mask::Causal => behind >= 0,
            Mask::Window(size) => (0..size as i64).contains(&behind),
        };
        query < count && token < length && unmasked
    }

    fn expected(&self, inputs: &Inputs, row: usize, rounding: f64) -> Expected {
        let (query, head) = (row % self.queries, row / self.queries % self.heads);
        let sequence = row / self.queries / self.heads;
        let kv_head = head / (self.heads / self.kv_heads);
        let too_long =
            self.length(sequence) > self.capacity || self.query_length(sequence) > self.queries;
        let may_be_nan = too_long
            || self.damage.iter().any(|damage| match *damage {
                Damage::Page { sequence: damaged, .. } => damaged == sequence,
                Damage::Key { sequence: damaged, .. } | Damage::Value { sequence: damaged, .. } => {
                    damaged == sequence && kv_head == 0
                }
            });
        let token = |token| {
            let row = inputs.pages.row(self, sequence, kv_head, token)?;
            Some(Token { key: inputs.k.row(row), value: inputs.v.row(row) })
        };
        let visible = (0..self.capacity).filter(|&token| self.sees(sequence, query, token));
        let tokens: Option<Vec<_>> = visible.map(token).collect();
        let outputs = tokens
            .filter(|_| !too_long || query >= self.query_length(sequence))
            .map(|tokens| attend(inputs.q.row(row), &tokens, self.scale(), rounding));
        Expected { outputs, may_be_nan }
    }

    /// Checks that the result is within the documented bound, and the same when run again.
    pub(crate) async fn check(&self, device: &Device) -> Outcome {
        let inputs = Inputs::new(device, self)?;
        let attention = self.attention(&inputs);
        let (result, path) = (attention.run()?, attention.path().inspect(trace::path)?);
        let shape = [self.batch, self.heads, self.queries, self.head_size];
        let dtype = self.output.unwrap_or(self.q);
        ensure!(result.shape() == shape && result.dtype() == dtype, "the result is {result:?}");

        let (actual, float) = (inexact(values(&result)).await?, Float::of(dtype));
        for (row, actual) in actual.chunks(self.head_size).enumerate() {
            let expected = self.expected(&inputs, row, weight_rounding(device, dtype));
            for (col, &actual) in actual.iter().enumerate() {
                let nan = Attended { value: f64::NAN, bound: 0.0 };
                let Attended { value, bound } = expected.outputs.as_ref().map_or(nan, |it| it[col]);
                let right = match actual.is_nan() {
                    true => expected.may_be_nan,
                    false if value.is_nan() => false,
                    false => (float.round(value - bound)..=float.round(value + bound))
                        .contains(&f64::from(actual)),
                };
                let (query, head) = (row % self.queries, row / self.queries);
                ensure!(
                    right,
                    "output {:?} of {shape:?} is {actual}, not {value} ± {bound:.1e} ({path})",
                    [head / self.heads, head % self.heads, query, col]
                );
            }
        }
        let again = attention.run()?;
        ensure!(
            inexact(codes(&result)).await? == inexact(codes(&again)).await?,
            "a second run differs ({path})"
        );
        Ok(())
    }

    fn attention<'a>(&self, inputs: &'a Inputs) -> Attention<'a> {
        let (k, v) = (inputs.k.side.operand(), inputs.v.side.operand());
        let mut attention = Attention::new(inputs.q.side.tensor(), k, v);
        attention = match self.mask {
            Mask::None => attention,
            Mask::Causal => attention.causal(),
            Mask::Window(size) => attention.window(size),
        };
        attention = self.scale.into_iter().fold(attention, Attention::scale);
        attention = self.output.into_iter().fold(attention, Attention::output);
        attention = inputs.lengths.iter().fold(attention, Attention::lengths);
        attention = inputs.query_lengths.iter().fold(attention, Attention::query_lengths);
        inputs.table.iter().fold(attention, Attention::pages)
    }
}
