//! Launching the products.

use super::plan::{Kernel, Plan};
use super::{Factor, MatmulWork};
use crate::error::Result;
use crate::gpu::{arguments, handle};
use crate::launch_unchecked;
use crate::memory::Buffer;
use crate::runtime::arguments::axes;
use crate::runtime::{Access, Launcher};
use crate::tensor::{Scaling, Tensor, packed_size, row_alignment};
use cubecl::prelude::*;
use lowbit_formats::Format;
use lowbit_kernels::Scales;
use lowbit_kernels::isa::barrier::WatchdogLaunch;
use lowbit_kernels::isa::tma::{ByteMatrix, TileMap};
use lowbit_kernels::ops::matmul::*;
use lowbit_kernels::packing::RUN;

struct Product<'a> {
    gpu: Launcher<'a>,
    work: &'a MatmulWork,
    plan: &'a Plan,
    timeout_flag: Option<&'a Buffer>,
}

/// Launches a plan. A wait that runs out of time sets `timeout_flag`, or traps if there is none.
pub(super) fn matmul(
    gpu: Launcher,
    work: &MatmulWork,
    plan: &Plan,
    timeout_flag: Option<&Buffer>,
) -> Result<Buffer> {
    let product = Product { gpu, work, plan, timeout_flag };
    let (rows, slices) = (work.batches * work.m, product.plan.slices);
    let format = work.output.format().unwrap_or(Format::F32);
    let output = gpu.gpu.output(rows.saturating_mul(work.pitch()), format)?;
    let w_scales = product.scales(&work.w, &work.w.outer)?;

    if slices == 1 && product.bindings() <= gpu.gpu.max_bindings() {
        product.product(&output, product.epilogue(&output, format, w_scales)?)?;
    } else {
        // The product applies the weights' scales, since only it knows each row's group.
        let pitch = work.n.next_multiple_of(2);
        let partials = gpu.gpu.output((slices * rows).saturating_mul(pitch), Format::F32)?;
        let (words, target) = (|| gpu.gpu.words(&partials, 2), product.plan.request.target);
        product.product(
            &partials,
            EpilogueLaunch::new(
                words(),
                pitch,
                1.0,
                None.into(),
                w_scales,
                SequenceArg::new(),
                Format::F32,
                false,
                target,
            ),
        )?;
        let epilogue = product.epilogue(&output, format, None.into())?;
        let (partials, problem) = (words(), product.problem(None)?);
        let cubes = (rows * pitch / 2).div_ceil(SUM_UNITS);
        // SAFETY: the kernel keeps to the extents in its arguments, which were checked against their buffers.
        unsafe {
            launch_unchecked!(
                gpu.grid(cubes, SUM_UNITS)?,
                sum_slices::SumSlices,
                partials,
                problem,
                epilogue
            )
        }?;
    }
    Ok(output)
}

impl Product<'_> {
    /// The buffers that one kernel would bind to do everything.
    fn bindings(&self) -> usize {
        let (x, w) = (&self.work.x, &self.work.w);
        let scalings = [&x.inner, &x.outer, &w.inner, &w.outer].into_iter().flatten();
        3 + self.work.addends.len() + self.work.groups.iter().count() + scalings.count()
    }

    fn cubes(&self) -> usize {
        self.plan.tiles * self.plan.slices
    }

    fn problem(&self, groups: Option<&Tensor>) -> Result<ProblemLaunch> {
        let MatmulWork { x, w, batches, m, n, k, .. } = self.work;
        let groups = groups
            .map(|sizes| self.gpu.gpu.input(sizes, Access::Gather, self.plan.request.target))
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
        factor: &Factor,
        scaling: &Option<Scaling>,
    ) -> Result<ComptimeOptionArgs<Scales>> {
        Ok(scaling
            .as_ref()
            .map(|scaling| self.gpu.gpu.scales(scaling, &factor.codes, self.plan.request.target))
            .transpose()?
            .into())
    }

    fn operand(&self, factor: &Factor) -> Result<OperandLaunch> {
        let access = match self.plan.kernel {
            Kernel::Streamed(plan) => Access::Pieces(plan.len),
            Kernel::Tiled(_) => Access::Pieces(RUN),
            Kernel::Mma(_) => Access::Pieces(row_alignment(factor.codes.dtype())),
            // Only the copy engine reads these.
            Kernel::Wgmma(_) => Access::Gather,
        };
        let codes = self.gpu.gpu.input(&factor.codes, access, self.plan.request.target)?;
        Ok(OperandLaunch::new(codes, self.scales(factor, &factor.inner)?))
    }

    fn epilogue(
        &self,
        output: &Buffer,
        format: Format,
        w_scales: ComptimeOptionArgs<Scales>,
    ) -> Result<EpilogueLaunch> {
        let (work, target) = (self.work, self.plan.request.target);
        let addend = |(tensor, factor): &_| {
            Ok(AddendLaunch::new(self.gpu.gpu.input(tensor, Access::Gather, target)?, *factor))
        };
        let addends = work.addends.iter().map(addend).collect::<Result<_>>()?;
        let x_scales = self.scales(&work.x, &work.x.outer)?;
        let odd = work.pitch() % 2 == 1;
        let output = self.gpu.gpu.words(output, if format == Format::F32 && !odd { 2 } else { 1 });
        Ok(EpilogueLaunch::new(
            output,
            work.pitch(),
            work.alpha,
            x_scales,
            w_scales,
            addends,
            format,
            odd,
            target,
        ))
    }

    fn product(&self, output: &Buffer, epilogue: EpilogueLaunch) -> Result<()> {
        let (gpu, cubes, problem) =
            (self.gpu, self.cubes(), self.problem(self.work.groups.as_ref())?);
        let (x, w) = (self.operand(&self.work.x)?, self.operand(&self.work.w)?);
        match self.plan.kernel {
            Kernel::Streamed(plan) => {
                // SAFETY: the kernel keeps to the extents in its arguments, which were checked against their buffers.
                unsafe {
                    launch_unchecked!(gpu.grid(cubes, plan.units)?, streamed_product::StreamedProduct, x, w, problem, epilogue; plan)
                }?
            }
            Kernel::Tiled(plan) => {
                // SAFETY: the kernel keeps to the extents in its arguments, which were checked against their buffers.
                unsafe {
                    launch_unchecked!(gpu.grid(cubes, TiledPlan::UNITS)?, tiled_product::TiledProduct, x, w, problem, epilogue; plan)
                }?
            }
            Kernel::Mma(plan) => {
                // SAFETY: the kernel keeps to the extents in its arguments, which were checked against their buffers.
                unsafe {
                    launch_unchecked!(gpu.grid(cubes, plan.units())?, mma_product::MmaProduct, x, w, problem, epilogue; plan)
                }?
            }
            Kernel::Wgmma(plan) => {
                let mapped = |operand, factor: &Factor, tile| {
                    let matrix = factor.byte_matrix().expect("the planner checked");
                    // SAFETY: the matrix is the tensor's rows and their padding, which its buffer
                    // holds, and `operand` binds that buffer.
                    let map = |memory| unsafe { TileMap::of(memory, matrix, tile) };
                    MappedLaunch::new(operand, handle(factor.codes.buffer()).map(map))
                };
                let (x, w) = (
                    mapped(x, &self.work.x, plan.x_copy()),
                    mapped(w, &self.work.w, plan.w_copy()),
                );
                let (a, b) = if plan.swaps() { (w, x) } else { (x, w) };
                let resident = cubes.min(self.plan.multiprocessors);
                // A kernel that traps never writes its flag, so the output can stand in for one.
                let flag = gpu.gpu.words(self.timeout_flag.unwrap_or(output), 1);
                let watchdog = WatchdogLaunch::new(self.timeout_flag.is_some().into(), flag);
                use wgmma_product as kernel;
                // SAFETY: the kernel keeps to the extents in its arguments, which were checked against their buffers.
                unsafe {
                    launch_unchecked!(gpu.grid(resident, plan.units())?, kernel::WgmmaProduct, a, b, problem, epilogue, watchdog, resident; plan)
                }?;
            }
        }
        Ok(())
    }
}

impl Factor {
    /// The codes as one matrix, if their rows are evenly spaced and distinct, as the copy engine needs.
    pub(super) fn byte_matrix(&self) -> Option<ByteMatrix> {
        let (layout, dtype) = (self.codes.layout(), self.codes.dtype());
        let cols = layout.cols().next_multiple_of(row_alignment(dtype));
        let (rows, pitch) = match layout.row_axes()[..] {
            [(1, _)] => (1, cols),
            [(rows, pitch)] if pitch >= cols => (rows, pitch),
            _ => return None,
        };
        let [offset, bytes, pitch] =
            [layout.offset(), cols, pitch].map(|values| packed_size(values, dtype));
        Some(ByteMatrix { offset, rows, bytes, pitch })
    }
}

arguments!(ReadOnly: OperandLaunch => Operand, MappedLaunch => Mapped, ProblemLaunch => Problem);
arguments!(ReadWrite: EpilogueLaunch => Epilogue);
