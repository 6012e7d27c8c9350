//! Writing new rows into a cache in place, and quantizing them on the way.

mod cache;
mod launch;
mod problem;
mod reach;

pub use cache::Cache;

use super::exact::ExactOp;
use crate::backend::Device;
use crate::error::Result;
use crate::ops::quantize::check_needs_no_scale;
use crate::runtime::{Io, Launcher, Op, Prepared};
use crate::tensor::{Operand, Output, Spec, Tensor};
use lowbit_formats::Overflow;
use lowbit_kernels::isa::Target;
use lowbit_kernels::ops::scatter::{is_miscounted, position_of};
use problem::Problem;

/// Writes each sequence's newest rows `[B, H, t, D]` into a cache `[B, H, T, D]`, at positions that are
/// read on the device. The cache may be plain or quantized. No other row of it changes.
///
/// The lengths, counts and pages mean what they do to [`Attention`](crate::Attention): a sequence's new
/// rows are its last tokens, so row `i` has the position `length - count + i`.
///
/// ```
/// use lowbit::{DType, Device, Quantized, ScatterRows, Scheme};
///
/// let device = Device::auto()?;
/// let mut cache = Quantized::zeros(&device, Scheme::MXFP8, [2, 1, 3, 1])?;
/// let (rows, lengths) = (device.tensor(&[5.0f32, 6.0], [2, 1, 1, 1])?, device.tensor(&[3u32, 1], [2])?);
/// ScatterRows::new(&rows, &lengths).run(cache.output()?)?;
/// assert_eq!(cache.dequantize(DType::F32)?.to_vec::<f32>()?, [0.0, 0.0, 5.0, 6.0, 0.0, 0.0]);
/// # Ok::<(), lowbit::Error>(())
/// ```
///
/// Scales that span rows stay as they are, and a value that they cannot reach is stored as NaN.
/// `docs/attention.md` says how a bad length or page shows.
#[derive(Clone, Debug)]
#[must_use = "nothing happens until `run`"]
pub struct ScatterRows<'a> {
    rows: &'a Tensor,
    lengths: &'a Tensor,
    counts: Option<&'a Tensor>,
    pages: Option<&'a Tensor>,
    overflow: Overflow,
}

impl<'a> ScatterRows<'a> {
    /// `lengths` is `[B]` of `u32`: the tokens that each sequence has, the new ones included.
    pub fn new(rows: &'a Tensor, lengths: &'a Tensor) -> Self {
        Self { rows, lengths, counts: None, pages: None, overflow: Overflow::NonFinite }
    }

    /// Gives the number of new rows that each sequence has, as `[B]` of `u32`, in place of t. These are
    /// attention's query lengths.
    pub fn counts(self, counts: &'a Tensor) -> Self {
        Self { counts: Some(counts), ..self }
    }

    /// Writes through a page table, `[B, P]` of `u32`, into a cache `[pages, H, page_size, D]`.
    pub fn pages(self, table: &'a Tensor) -> Self {
        Self { pages: Some(table), ..self }
    }

    /// Stores the largest value that there is, in place of NaN or infinity, for one that is out of reach.
    pub fn saturate(self) -> Self {
        Self { overflow: Overflow::Saturate, ..self }
    }

    /// Writes the rows.
    ///
    /// # Errors
    /// As [`ScatterRows::prepare`], and if the tensors are on different devices.
    pub fn run(&self, cache: Output) -> Result<()> {
        self.prepare(cache.spec())?.run(&self.inputs(), &mut [cache])
    }

    /// Validates and plans once, for such a cache and any inputs like [`ScatterRows::inputs`].
    ///
    /// # Errors
    /// If the shapes or types do not fit. [`Error::Scales`](crate::Error::Scales) if a value could be out
    /// of reach of codes that have no NaN, unless [`ScatterRows::saturate`] allows that.
    pub fn prepare(&self, cache: Spec) -> Result<Prepared<ScatterRowsOp>> {
        let specs: Vec<_> = self.inputs().into_iter().map(Operand::spec).collect();
        self.rows.device().prepare(self.op(cache), &specs)
    }

    /// The operation, without its tensors.
    pub fn op(&self, cache: Spec) -> ScatterRowsOp {
        let (has_counts, has_pages) = (self.counts.is_some(), self.pages.is_some());
        let positions = Positions::Lengths { has_counts, has_pages };
        ScatterRowsOp { cache, positions, overflow: self.overflow }
    }

    /// The tensors, in the order that [`ScatterRowsOp`] takes them.
    pub fn inputs(&self) -> Vec<Operand<'a>> {
        let tensors = [Some(self.rows), Some(self.lengths), self.counts, self.pages];
        tensors.into_iter().flatten().map(Operand::from).collect()
    }
}

/// Where a [`ScatterRowsOp`] puts its rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Positions {
    /// From this row of each matrix on. The rows and the cache may have any number of leading axes.
    From(usize),
    /// At the end of each sequence. The inputs after the rows are the lengths, and then whichever it has
    /// of the counts and the page table.
    Lengths {
        /// Whether it takes [`ScatterRows::counts`].
        has_counts: bool,
        /// Whether it takes [`ScatterRows::pages`].
        has_pages: bool,
    },
}

/// [`ScatterRows`] as an [`Op`]. Its first input is the new rows, and its output is the whole cache.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ScatterRowsOp {
    /// The cache that it writes into.
    pub cache: Spec,
    /// Where the rows go.
    pub positions: Positions,
    /// What becomes of a value that is out of reach.
    pub overflow: Overflow,
}

impl Op for ScatterRowsOp {
    /// What the kernel is built for, if one runs.
    type Plan = Option<Target>;

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        problem::check(self, inputs)?;
        Ok(vec![self.cache.clone()])
    }

    fn plan(&self, inputs: &[Spec], outputs: &[Spec], device: &Device) -> Result<Self::Plan> {
        if inputs[0].layout().is_empty() {
            return Ok(None);
        }
        self.proven_target(inputs, &outputs[0], device)
    }

    fn plan_once(
        &self,
        inputs: &[Spec],
        outputs: &[Spec],
        device: &Device,
        _: &[Operand],
    ) -> Result<Self::Plan> {
        // A new cache would have scales that nobody chose.
        self.cache.scheme().map_or(Ok(()), check_needs_no_scale)?;
        self.plan(inputs, outputs, device)
    }

    fn launch(&self, plan: &mut Self::Plan, gpu: &Launcher, io: Io<Self>) -> Result<()> {
        plan.map_or(Ok(()), |target| self.launch_for(gpu, target, io.inputs, &mut io.outputs[0]))
    }

    fn host(&self, _: &mut Self::Plan, io: Io<Self>) -> Result<()> {
        if io.inputs[0].layout().is_empty() {
            return Ok(());
        }
        let problem = Problem::new(self, io.inputs);
        let Problem { heads, given, page_size, capacity, .. } = problem;
        let integer_or = |operand: Option<Operand>, row, col, default| -> Result<usize> {
            let Some(operand) = operand else { return Ok(default) };
            let mut integer = [0];
            operand.reader()?.integers(row, col, &mut integer).map(|()| integer[0] as usize)
        };
        let (rows, mut cache) = (io.inputs[0].reader()?, io.outputs[0].quantizer(self.overflow)?);
        let mut values = vec![f32::NAN; io.inputs[0].layout().cols()];
        for sequence in 0..problem.batch {
            let length = integer_or(problem.lengths, 0, sequence, problem.length)?;
            let count = integer_or(problem.counts, 0, sequence, given)?;
            let positions =
                (0..given).map(|index| (index, position_of(index, count, length, capacity)));
            for (index, position) in positions.filter(|&(_, position)| position < capacity) {
                let page = integer_or(problem.table, sequence, position / page_size, sequence)?;
                for head in (0..heads).filter(|_| page < problem.pages) {
                    match is_miscounted(count, length, given) {
                        true => values.fill(f32::NAN),
                        false => {
                            rows.values((sequence * heads + head) * given + index, 0, &mut values)?
                        }
                    }
                    cache.row((page * heads + head) * page_size + position % page_size, &values)?;
                }
            }
        }
        Ok(())
    }
}
