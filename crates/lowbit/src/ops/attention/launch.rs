//! Launching attention's kernels.

use super::AttentionMask;
use super::plan::{Kernel, Schedule};
use super::problem::{K, Problem, Q, V};
use crate::backend::Device;
use crate::error::Result;
use crate::gpu::arguments;
use crate::launch_unchecked;
use crate::runtime::{Launcher, Writing};
use crate::tensor::{Operand, Output, Spec, Tensor};
use lowbit_formats::DType;
use lowbit_kernels::ops::attention::{self as kernels, *};
use lowbit_kernels::packing::RUN;
use lowbit_kernels::view::IntViewLaunch;

arguments!(ReadOnly: SequencesLaunch => Sequences, ProblemLaunch => kernels::Problem);

/// A schedule, with the scratch memory that it takes.
pub(super) struct Launches {
    pub schedule: Schedule,
    packed: Option<Tensor>,
    partials: Option<Tensor>,
}

impl Launches {
    pub fn new(problem: &Problem, schedule: Schedule, device: &Device) -> Result<Self> {
        let pages = problem.page_table.map_or(0, |_| problem.capacity / problem.page_size);
        let rows =
            (problem.batch * problem.heads * problem.queries).saturating_mul(schedule.parts());
        let packed =
            || device.scratch(&Spec::new(DType::U32, [problem.batch, HEADER_WORDS + pages])?);
        let cols = problem.head_size + PARTIAL_EXTRA_COLS;
        let partials = || device.scratch(&Spec::new(DType::F32, [rows, cols])?);
        Ok(Self {
            schedule,
            packed: schedule.packs.then(packed).transpose()?,
            partials: (schedule.parts() > 1).then(partials).transpose()?,
        })
    }

    pub fn launch(
        &mut self,
        problem: &Problem,
        gpu: &Launcher,
        inputs: &[Operand],
        output: &mut Output,
    ) -> Result<()> {
        if output.layout().is_empty() {
            return Ok(());
        }
        let (schedule, target) = (self.schedule, self.schedule.kernel.target());
        let q = gpu.any_view(inputs[Q], target)?;
        let (k, key_scale) = gpu.any_view_and_global_scale(inputs[K], target)?;
        let (v, value_scale) = gpu.any_view_and_global_scale(inputs[V], target)?;
        let integers = |index: Option<usize>| -> Result<Option<IntViewLaunch>> {
            index.map(|index| gpu.int_view(inputs[index])).transpose()
        };
        let sequences = SequencesLaunch::new(
            integers(problem.lengths)?.into(),
            integers(problem.query_lengths)?.into(),
            integers(problem.page_table)?.into(),
            key_scale,
            value_scale,
            None.into(),
            problem.capacity,
            problem.queries,
        );
        let shape = ProblemLaunch::new(
            self.pack(sequences, problem, gpu)?,
            problem.batch,
            problem.kv_heads,
            problem.pages,
            u32::from(problem.mask != AttentionMask::None),
            if let AttentionMask::Window(tokens) = problem.mask {
                tokens
            } else {
                problem.capacity
            },
            (f64::from(problem.scale) * std::f64::consts::LOG2_E) as f32,
            schedule.splits,
            schedule.problem_type(problem),
        );

        let results = match (&mut self.partials, schedule.kernel) {
            (Some(partials), _) => {
                gpu.any_view_mut(&mut partials.output()?, Writing::BY_VALUE, target)
            }
            (None, Kernel::Tiled(plan)) => {
                let chunk = plan.tiling.chunk(problem.head_size);
                gpu.any_view_mut(output, Writing::multiples_of(chunk), target)
            }
            (None, Kernel::Streamed(_)) => gpu.any_view_mut(output, Writing::default(), target),
        }?;
        let grid = gpu.grid(schedule.tiles * schedule.splits, schedule.kernel.units())?;
        // SAFETY: the kernels touch memory only through views, which keep inside their tensors. Their
        // loops end with the cache's capacity, whatever the lengths say.
        let launched: Result<()> = unsafe {
            match schedule.kernel {
                Kernel::Tiled(plan) => {
                    launch_unchecked!(grid, tiled_attention::TiledAttention, q, k, v, shape, results; plan)
                }
                Kernel::Streamed(plan) => {
                    launch_unchecked!(grid, streamed_attention::StreamedAttention, q, k, v, shape, results; plan)
                }
            }
        };
        launched?;
        self.merge(gpu, output)
    }

    /// The same sequences in one buffer, if the device cannot bind them all.
    fn pack(
        &mut self,
        sequences: SequencesLaunch,
        problem: &Problem,
        gpu: &Launcher,
    ) -> Result<SequencesLaunch> {
        let Some(packed) = &mut self.packed else { return Ok(sequences) };
        let grid = gpu.grid(packed.len().div_ceil(PACK_UNITS), PACK_UNITS)?;
        let output = gpu.int_view_mut(&mut packed.output()?)?;
        // SAFETY: the kernel touches memory only through views, and has no loop.
        let launched: Result<()> =
            unsafe { launch_unchecked!(grid, pack_sequences::PackSequences, sequences, output) };
        launched?;
        Ok(SequencesLaunch::new(
            None.into(),
            None.into(),
            None.into(),
            None.into(),
            None.into(),
            Some(gpu.int_view(&*packed)?).into(),
            problem.capacity,
            problem.queries,
        ))
    }

    fn merge(&self, gpu: &Launcher, output: &mut Output) -> Result<()> {
        let Some(partials) = &self.partials else { return Ok(()) };
        let (parts, target) = (self.schedule.parts(), self.schedule.kernel.target());
        let units = output.layout().len() / RUN * merge_team(target);
        let grid = gpu.grid(units.div_ceil(MERGE_UNITS), MERGE_UNITS)?;
        let partials = gpu.any_view(partials.into(), target)?;
        let output = gpu.any_view_mut(output, Writing::default(), target)?;
        // SAFETY: the kernel touches memory only through views, and its loops end with `parts`.
        unsafe {
            launch_unchecked!(grid, merge_splits::MergeSplits, partials, parts, output; target)
        }
    }
}
