//! Attention over a key-value cache. It is written on the public API alone.

mod host;
mod launch;
mod plan;
mod problem;
mod self_check;

use crate::backend::Device;
use crate::error::Result;
use crate::runtime::{Io, Launcher, Op, Prepared};
use crate::tensor::{Operand, Spec, Tensor};
use launch::Launches;
use lowbit_formats::DType;
use problem::Problem;
pub(super) use problem::{capacity, check_lengths};
use std::fmt;

/// `softmax(scale·Q·Kᵀ)·V`, with q `[B, H, Tq, D]`, and k and v `[B, Hkv, T, D]`.
///
/// k and v may be plain or quantized. Query head `h` uses KV head `h / (H / Hkv)`. D is a multiple of
/// 16 from 16 to 256. A query that sees no key gives zeros. `docs/attention.md` has the error bound.
///
/// ```
/// use lowbit::{Attention, Device, Scheme};
///
/// let device = Device::auto()?;
/// let q = device.tensor(&[0.5f32; 4 * 64], [1, 4, 1, 64])?;
/// let cache = device.tensor(&[2.0f32; 2 * 8 * 64], [1, 2, 8, 64])?.quantize(Scheme::MXFP4)?;
/// let result = Attention::new(&q, &cache, &cache).causal().run()?;
/// assert_eq!(result.to_vec::<f32>()?, [2.0; 4 * 64]);
/// # Ok::<(), lowbit::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "nothing happens until `run`"]
pub struct Attention<'a> {
    q: &'a Tensor,
    k: Operand<'a>,
    v: Operand<'a>,
    lengths: Option<&'a Tensor>,
    query_lengths: Option<&'a Tensor>,
    pages: Option<&'a Tensor>,
    mask: AttentionMask,
    scale: Option<f32>,
    output: Option<DType>,
}

/// Which of its sequence's keys a query sees. A sequence's queries are its last tokens, so query `i`
/// has the position `length - query_length + i`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum AttentionMask {
    /// All of them.
    #[default]
    None,
    /// The keys `j <= position`.
    Causal,
    /// For a window of `n` tokens, the keys `position - n < j <= position`.
    Window(usize),
}

impl<'a> Attention<'a> {
    /// Attention with no mask, over the whole cache.
    pub fn new(q: &'a Tensor, k: impl Into<Operand<'a>>, v: impl Into<Operand<'a>>) -> Self {
        Self {
            q,
            k: k.into(),
            v: v.into(),
            lengths: None,
            query_lengths: None,
            pages: None,
            mask: AttentionMask::None,
            scale: None,
            output: None,
        }
    }

    /// Hides the keys that come after a query's position. A window stays in force.
    pub fn causal(self) -> Self {
        match self.mask {
            AttentionMask::Window(_) => self,
            _ => Self { mask: AttentionMask::Causal, ..self },
        }
    }

    /// Shows a query only the last `tokens` keys, up to and including its own position.
    pub fn window(self, tokens: usize) -> Self {
        Self { mask: AttentionMask::Window(tokens), ..self }
    }

    /// Multiplies the scores by `scale`, in place of `1/√D`.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Gives the number of tokens that each sequence has in the cache, as `[B]` of `u32`.
    ///
    /// It is read on the device. A length that the cache has no room for makes that sequence's results NaN.
    pub fn lengths(self, lengths: &'a Tensor) -> Self {
        Self { lengths: Some(lengths), ..self }
    }

    /// Gives the number of queries that each sequence has, as `[B]` of `u32`. The rest give zeros.
    ///
    /// It is read on the device. A number past Tq makes that sequence's results NaN.
    pub fn query_lengths(self, query_lengths: &'a Tensor) -> Self {
        Self { query_lengths: Some(query_lengths), ..self }
    }

    /// Reads the cache through a page table, `[B, P]` of `u32`. Then k and v are
    /// `[pages, Hkv, page_size, D]`, and token `t` of sequence `b` is row `t % page_size` of page
    /// `table[b][t / page_size]`.
    ///
    /// It is read on the device. A query that needs a page that does not exist gives NaN.
    pub fn pages(self, table: &'a Tensor) -> Self {
        Self { pages: Some(table), ..self }
    }

    /// Chooses the result's type, in place of q's: f32, f16 or bf16.
    pub fn output(self, output: DType) -> Self {
        Self { output: Some(output), ..self }
    }

    /// Computes the result, `[B, H, Tq, D]`.
    ///
    /// # Errors
    /// If the shapes, types or devices do not fit, the scale is not finite, or the window is empty.
    pub fn run(&self) -> Result<Tensor> {
        self.q.device().run(self.op(), &self.inputs())?.remove(0).into_tensor()
    }

    /// The kernel and instruction that [`Attention::run`] takes.
    ///
    /// # Errors
    /// As [`Attention::prepare`].
    pub fn path(&self) -> Result<AttentionPath> {
        Ok(self.prepare()?.plan().path())
    }

    /// Validates and plans once, for any inputs with the types and layouts of [`Attention::inputs`].
    ///
    /// # Errors
    /// If the shapes or types do not fit, the scale is not finite, or the window is empty.
    pub fn prepare(&self) -> Result<Prepared<AttentionOp>> {
        let specs: Vec<_> = self.inputs().into_iter().map(Operand::spec).collect();
        self.q.device().prepare(self.op(), &specs)
    }

    /// The operation, without its tensors.
    pub fn op(&self) -> AttentionOp {
        AttentionOp {
            mask: self.mask,
            scale: self.scale,
            output: self.output,
            has_lengths: self.lengths.is_some(),
            has_query_lengths: self.query_lengths.is_some(),
            has_pages: self.pages.is_some(),
        }
    }

    /// The tensors, in the order that [`AttentionOp`] takes them.
    pub fn inputs(&self) -> Vec<Operand<'a>> {
        let optional = [self.lengths, self.query_lengths, self.pages].into_iter().flatten();
        [self.q.into(), self.k, self.v].into_iter().chain(optional.map(Operand::from)).collect()
    }
}

/// [`Attention`] as an [`Op`]. Its inputs are q, k and v, and then whichever it has of the lengths, the
/// query lengths and the page table, in that order.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct AttentionOp {
    /// Which keys a query sees.
    pub mask: AttentionMask,
    /// The factor of the scores, if it is not `1/√D`.
    pub scale: Option<f32>,
    /// The result's type, if it is not q's.
    pub output: Option<DType>,
    /// Whether it takes [`Attention::lengths`].
    pub has_lengths: bool,
    /// Whether it takes [`Attention::query_lengths`].
    pub has_query_lengths: bool,
    /// Whether it takes [`Attention::pages`].
    pub has_pages: bool,
}

/// What [`AttentionOp`] works out before its first run.
pub struct AttentionPlan {
    problem: Problem,
    /// `None` if the host does the work.
    launches: Option<Launches>,
}

impl AttentionPlan {
    /// The kernel and instruction that it takes.
    pub fn path(&self) -> AttentionPath {
        self.launches.as_ref().map_or_else(|| host::path(&self.problem), |it| it.schedule.path())
    }
}

impl Op for AttentionOp {
    type Plan = AttentionPlan;
    const FILLS_OUTPUTS: bool = true;

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        let Problem { batch, heads, queries, head_size, output, .. } = Problem::new(self, inputs)?;
        Ok(vec![Spec::new(output, [batch, heads, queries, head_size])?])
    }

    fn plan(&self, inputs: &[Spec], _: &[Spec], device: &Device) -> Result<AttentionPlan> {
        let problem = Problem::new(self, inputs)?;
        let proven = |gpu| self_check::proven(self, &problem, inputs, &gpu);
        let schedule = device.launcher().ok().map(proven).transpose()?;
        let launches = schedule.map(|it| Launches::new(&problem, it, device)).transpose()?;
        Ok(AttentionPlan { problem, launches })
    }

    fn launch(&self, plan: &mut AttentionPlan, gpu: &Launcher, io: Io<Self>) -> Result<()> {
        let launches = plan.launches.as_mut().expect("only the host's plan has no launches");
        launches.launch(&plan.problem, gpu, io.inputs, &mut io.outputs[0])
    }

    fn host(&self, plan: &mut AttentionPlan, io: Io<Self>) -> Result<()> {
        host::attend(&plan.problem, io.inputs, &mut io.outputs[0])
    }
}

/// How attention is computed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AttentionPath {
    /// The kernel: `tiled`, `streamed` or `host`.
    pub kernel: &'static str,
    /// The instruction that multiplies.
    pub instruction: String,
    /// The parts that a full cache is split into.
    pub splits: usize,
}

impl fmt::Display for AttentionPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kernel, instruction, splits } = self;
        write!(f, "{kernel} attention: {instruction}")?;
        if *splits > 1 { write!(f, ", the cache in {splits} splits") } else { Ok(()) }
    }
}
