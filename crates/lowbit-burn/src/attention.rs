//! Attention over a key-value cache.

use crate::bridge::float_type;
use crate::{Inputs, QuantizedTensor, Result, apply};
use burn::tensor::{DType, Int, Tensor};
use lowbit::{AttentionMask, AttentionOp};

/// The keys or the values of [`attention`]: a float tensor or a [`QuantizedTensor`], with four axes.
pub trait Cache: Inputs {}

impl Cache for Tensor<4> {}
impl Cache for QuantizedTensor<4> {}

/// `softmax(scale·Q·Kᵀ)·V`, with q `[B, H, Tq, D]`, and k and v `[B, Hkv, T, D]`. It is
/// [`lowbit::Attention`] on Burn's tensors, and has no gradient.
///
/// ```
/// use burn::prelude::*;
/// use lowbit_burn::{Scheme, attention, quantize};
///
/// let device = Device::flex();
/// let q = Tensor::ones([1, 4, 1, 64], &device);
/// let cache = quantize(Tensor::ones([1, 2, 8, 64], &device), Scheme::MXFP4)?;
/// assert_eq!(attention(&q, &cache, &cache).causal().run()?.dims(), [1, 4, 1, 64]);
/// # Ok::<(), lowbit_burn::Error>(())
/// ```
pub fn attention<'a>(q: &'a Tensor<4>, k: &'a impl Cache, v: &'a impl Cache) -> Attention<'a> {
    let op = AttentionOp::default();
    Attention { q, k, v, lengths: None, query_lengths: None, pages: None, output: None, op }
}

/// A call of [`attention`], and its options.
#[derive(Clone, Copy)]
#[must_use = "nothing happens until `run`"]
pub struct Attention<'a> {
    q: &'a Tensor<4>,
    k: &'a dyn Cache,
    v: &'a dyn Cache,
    lengths: Option<&'a Tensor<1, Int>>,
    query_lengths: Option<&'a Tensor<1, Int>>,
    pages: Option<&'a Tensor<2, Int>>,
    output: Option<DType>,
    op: AttentionOp,
}

impl<'a> Attention<'a> {
    /// Hides the keys that come after a query's position. A window stays in force.
    pub fn causal(mut self) -> Self {
        if self.op.mask == AttentionMask::None {
            self.op.mask = AttentionMask::Causal;
        }
        self
    }

    /// Shows a query only the last `tokens` keys, up to and including its own position.
    pub fn window(mut self, tokens: usize) -> Self {
        self.op.mask = AttentionMask::Window(tokens);
        self
    }

    /// Multiplies the scores by `scale`, in place of `1/√D`.
    pub fn scale(mut self, scale: f32) -> Self {
        self.op.scale = Some(scale);
        self
    }

    /// Gives the number of tokens that each sequence has in the cache. A length that is negative, or
    /// that the cache has no room for, makes that sequence's results NaN.
    pub fn lengths(self, lengths: &'a Tensor<1, Int>) -> Self {
        Self { lengths: Some(lengths), ..self }
    }

    /// Gives the number of queries that each sequence has. The rest give zeros. A number that is
    /// negative, or past Tq, makes that sequence's results NaN.
    pub fn query_lengths(self, query_lengths: &'a Tensor<1, Int>) -> Self {
        Self { query_lengths: Some(query_lengths), ..self }
    }

    /// Reads the cache through a page table, `[B, P]`, as [`lowbit::Attention::pages`] does. A query
    /// that needs a page that does not exist, such as -1, gives NaN.
    pub fn pages(self, table: &'a Tensor<2, Int>) -> Self {
        Self { pages: Some(table), ..self }
    }

    /// Chooses the result's type, in place of q's: f32, f16 or bf16.
    pub fn output(self, dtype: impl Into<DType>) -> Self {
        Self { output: Some(dtype.into()), ..self }
    }

    /// Computes the result, `[B, H, Tq, D]`.
    ///
    /// # Errors
    /// Those of [`lowbit::Attention::run`], and [`Error::Tracked`](crate::Error::Tracked) if q, k or v
    /// needs a gradient.
    pub fn run(self) -> Result<Tensor<4>> {
        let Self { q, k, v, lengths, query_lengths, pages, output, op } = self;
        let op = AttentionOp {
            output: output.map(|dtype| float_type("the result", dtype)).transpose()?,
            has_lengths: lengths.is_some(),
            has_query_lengths: query_lengths.is_some(),
            has_pages: pages.is_some(),
            ..op
        };
        apply(op, (q, k, v, lengths, query_lengths, pages))
    }
}
