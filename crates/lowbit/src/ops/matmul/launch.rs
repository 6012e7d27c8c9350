//! Launching the products.
//!
//! The unchecked launches here are sound for one reason. Each kernel keeps to the sizes of its
//! `Problem`, which was validated for the very shapes that the runtime has checked. Making an
//! argument checks its offset and its buffer, and partial sums are allocated for their plan.

use super::plan::{Kernel, Plan};
use super::problem::{Operands, Problem, ScaledCodes};
use crate::error::Result;
use crate::gpu::{Gpu, arguments, handle};
use crate::launch_unchecked;
use crate::memory::Buffer;
use crate::runtime::arguments::{Rows, axes};
use crate::runtime::{Access, Launcher, Writing};
use crate::tensor::{Layout, Output, Scaling, Tensor, packed_size, row_alignment, storage_format};
use cubecl::prelude::*;
use lowbit_formats::{Block, DType, Format};
use lowbit_kernels::Scales;
use lowbit_kernels::isa::barrier::WatchdogLaunch;
use lowbit_kernels::isa::tma::{ByteMatrix, TileMap};
use lowbit_kernels::ops::matmul::*;
use lowbit_kernels::packing::RUN;
use lowbit_kernels::tile::ring::{Mapped, MappedLaunch};
use lowbit_kernels::tile::{
    AddendLaunch, DestinationArgs, Epilogue, EpilogueLaunch, FormulaLaunch, WideRowsLaunch,
};
use lowbit_kernels::view::{AnyViewLaunch, ScaleType, ViewType};

/// A plan, and its scratch.
pub(super) struct Kernels {
    pub plan: Plan,
    /// The f32 sums of each slice of K, where a second kernel has to finish them.
    partials: Option<Buffer>,
}

/// One run of a plan.
struct Product<'a> {
    launcher: Launcher<'a>,
    problem: &'a Problem,
    operands: &'a Operands<'a>,
    plan: &'a Plan,
    timeout_flag: Option<&'a Buffer>,
}

/// The buffers that one kernel would bind to do everything.
fn bindings(problem: &Problem) -> usize {
    let scales = [&problem.x, &problem.w].map(|it| [it.types.scales, it.types.global]);
    let output_scales = problem.quantized.map_or(0, |it| 1 + it.scheme.global().iter().count());
    3 + output_scales
        + problem.addends.len()
        + problem.groups.iter().count()
        + scales.iter().flatten().flatten().count()
}

impl Kernels {
    pub(super) fn new(gpu: &Gpu, problem: &Problem, plan: Plan) -> Result<Self> {
        let in_two_steps = plan.slices > 1
            || bindings(problem) > gpu.max_bindings()
            || !plan.kernel.writes_runs_of(problem.run_len());
        let rows = plan.slices.saturating_mul(problem.batches * problem.m);
        let partials =
            || gpu.output(rows.saturating_mul(problem.n.next_multiple_of(2)), Format::F32);
        Ok(Self { partials: in_two_steps.then(partials).transpose()?, plan })
    }

    /// A wait that runs out of time sets `timeout_flag`, or traps if there is none.
    pub(super) fn launch(
        &self,
        launcher: Launcher,
        problem: &Problem,
        operands: &Operands,
        output: &mut Output,
        timeout_flag: Option<&Buffer>,
    ) -> Result<()> {
        let product = Product { launcher, problem, operands, plan: &self.plan, timeout_flag };
        let w_scales = product.scales(&operands.w, operands.w.outer.as_deref())?;
        let Some(partials) = &self.partials else {
            let epilogue = product.epilogue(output, w_scales)?;
            return product.launch(output.codes().buffer(), epilogue);
        };

        // The product applies the weights' scales, since only it knows each row's group.
        let finishing = product.epilogue(output, None.into())?;
        let (pitch, words) = (problem.n.next_multiple_of(2), || launcher.gpu.words(partials, 2));
        let (odd, target) = (false, self.plan.request.target);
        let rows = WideRowsLaunch::new(words(), pitch, None.into(), Format::F32, odd, target);
        let scaled = FormulaLaunch::new(1.0, None.into(), w_scales, SequenceArg::new(), None);
        product.launch(partials, EpilogueLaunch::new(DestinationArgs::Rows(rows), scaled, 2))?;
        let runs = problem.batches * problem.m * problem.n.div_ceil(problem.run_len());
        let grid = launcher.grid(runs.div_ceil(SUM_UNITS), SUM_UNITS)?;
        // SAFETY: see the top of this file.
        unsafe {
            launch_unchecked!(grid, sum_slices::SumSlices, words(), product.sizes(None)?, finishing)
        }
    }
}

impl Product<'_> {
    fn cubes(&self) -> usize {
        self.plan.tiles * self.plan.slices
    }

    fn sizes(&self, groups: Option<&Tensor>) -> Result<ProblemLaunch> {
        let Problem { x, w, batches, m, n, k, .. } = self.problem;
        let groups = groups
            .map(|sizes| self.launcher.gpu.input(sizes, Access::Gather, self.plan.request.target))
            .transpose()?;
        Ok(ProblemLaunch::new(
            *m,
            *n,
            *k,
            *batches,
            axes(&x.batches),
            axes(&w.batches),
            self.plan.slice_len,
            groups.into(),
            self.cubes(),
        ))
    }

    fn scales(
        &self,
        operand: &ScaledCodes,
        scaling: Option<&Scaling>,
    ) -> Result<ComptimeOptionArgs<Scales>> {
        let scales =
            |scaling| self.launcher.gpu.scales(scaling, operand.codes, self.plan.request.target);
        Ok(scaling.map(scales).transpose()?.into())
    }

    fn operand(&self, scaled: &ScaledCodes) -> Result<AnyViewLaunch> {
        let access = match self.plan.kernel {
            Kernel::Streamed(plan) => Access::Pieces(plan.len),
            Kernel::Tiled(_) => Access::Pieces(RUN),
            Kernel::Mma(_) => Access::Pieces(row_alignment(scaled.codes.dtype())),
            // Only the copy engine reads these.
            Kernel::Wgmma(_) => Access::Gather,
        };
        let codes = self.launcher.gpu.input(scaled.codes, access, self.plan.request.target)?;
        let (inner, layout) = (scaled.inner.as_deref(), scaled.codes.layout());
        let scale_type = |inner: &Scaling| ScaleType {
            format: inner.scales.format(),
            width: if let Block::Tile { cols, .. } = inner.block {
                Some(cols as usize)
            } else {
                None
            },
            global: false,
        };
        let kind = ViewType { format: scaled.codes.format(), scales: inner.map(scale_type) };
        Ok(AnyViewLaunch::new(
            codes,
            self.scales(scaled, inner)?,
            layout.rows(),
            layout.cols(),
            kind,
        ))
    }

    fn epilogue(
        &self,
        output: &mut Output,
        w_scales: ComptimeOptionArgs<Scales>,
    ) -> Result<EpilogueLaunch> {
        let (gpu, problem, target) = (self.launcher.gpu, self.problem, self.plan.request.target);
        let addends = self.operands.addends.iter().zip(&problem.addends).map(|(tensor, addend)| {
            Ok(AddendLaunch::new(gpu.input(tensor, Access::Gather, target)?, addend.factor))
        });
        let x_scales = self.scales(&self.operands.x, self.operands.x.outer.as_deref())?;
        let addends = addends.collect::<Result<_>>()?;
        let formula =
            FormulaLaunch::new(problem.alpha, x_scales, w_scales, addends, problem.activation);
        let destination = if let Some(quantized) = problem.quantized {
            let writing = Writing::multiples_of(RUN).overflow(quantized.overflow);
            DestinationArgs::View(self.launcher.any_view_mut(output, writing, target)?)
        } else {
            let (pitch, odd, format) =
                (problem.pitch(), problem.odd_rows, storage_format(problem.output));
            let rows = Rows::new(problem.placed, problem.batches * problem.m * pitch);
            let to = gpu.destination(output.codes(), if odd { 1 } else { 2 }, rows)?;
            DestinationArgs::Rows(WideRowsLaunch::new(
                to.words,
                pitch,
                to.placement,
                format,
                odd,
                target,
            ))
        };
        Ok(EpilogueLaunch::new(destination, formula, problem.run_len()))
    }

    fn launch(&self, output: &Buffer, epilogue: EpilogueLaunch) -> Result<()> {
        let (launcher, cubes, problem) =
            (self.launcher, self.cubes(), self.sizes(self.operands.groups)?);
        let (x, w) = (self.operand(&self.operands.x)?, self.operand(&self.operands.w)?);
        match self.plan.kernel {
            Kernel::Streamed(plan) => {
                // SAFETY: see the top of this file.
                unsafe {
                    launch_unchecked!(launcher.grid(cubes, plan.units)?, streamed_product::StreamedProduct, x, w, problem, epilogue; plan)
                }?
            }
            Kernel::Tiled(plan) => {
                // SAFETY: see the top of this file.
                unsafe {
                    launch_unchecked!(launcher.grid(cubes, TiledPlan::UNITS)?, tiled_product::TiledProduct, x, w, problem, epilogue; plan)
                }?
            }
            Kernel::Mma(plan) => {
                // SAFETY: see the top of this file.
                unsafe {
                    launch_unchecked!(launcher.grid(cubes, plan.units())?, mma_product::MmaProduct, x, w, problem, epilogue; plan)
                }?
            }
            Kernel::Wgmma(plan) => {
                let mapped = |operand, scaled: &ScaledCodes, tile| {
                    let matrix = byte_matrix(scaled.codes.layout(), scaled.codes.dtype())
                        .expect("the planner checked");
                    // SAFETY: the matrix is the tensor's rows and their padding, which its buffer
                    // holds, and `operand` binds that buffer.
                    let map = |memory| unsafe { TileMap::of(memory, matrix, tile) };
                    MappedLaunch::new(operand, handle(scaled.codes.buffer()).map(map))
                };
                let (x, w) = (
                    mapped(x, &self.operands.x, plan.x_copy()),
                    mapped(w, &self.operands.w, plan.w_copy()),
                );
                let (a, b) = if plan.swaps() { (w, x) } else { (x, w) };
                let resident = cubes.min(self.plan.multiprocessors);
                // A kernel that traps never writes its flag, so the output can stand in for one.
                let flag = launcher.gpu.words(self.timeout_flag.unwrap_or(output), 1);
                let watchdog = WatchdogLaunch::new(self.timeout_flag.is_some().into(), flag);
                use wgmma_product as kernel;
                // SAFETY: see the top of this file.
                unsafe {
                    launch_unchecked!(launcher.grid(resident, plan.units())?, kernel::WgmmaProduct, a, b, problem, epilogue, watchdog, resident; plan)
                }?;
            }
        }
        Ok(())
    }
}

/// Codes as one matrix, if their rows are evenly spaced and distinct, as the copy engine needs.
pub(super) fn byte_matrix(layout: &Layout, dtype: DType) -> Option<ByteMatrix> {
    let cols = layout.cols().next_multiple_of(row_alignment(dtype));
    let (rows, pitch) = match layout.merged_row_axes()[..] {
        [(1, _)] => (1, cols),
        [(rows, pitch)] if pitch >= cols => (rows, pitch),
        _ => return None,
    };
    let [offset, bytes, pitch] =
        [layout.offset(), cols, pitch].map(|values| packed_size(values, dtype));
    Some(ByteMatrix { offset, rows, bytes, pitch })
}

arguments!(ReadOnly: MappedLaunch => Mapped, ProblemLaunch => lowbit_kernels::ops::matmul::Problem);
arguments!(ReadWrite: EpilogueLaunch => Epilogue);
