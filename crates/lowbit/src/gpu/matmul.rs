//! Launching the products.

use super::arguments::{Access, axes};
use super::matmul_plan::{Kernel, Plan};
use super::{Gpu, launch};
use crate::Result;
use crate::backend::{Buffer, Factor, MatmulWork, Scaling};
use crate::quantized::row_alignment;
use cubecl::prelude::*;
use lowbit_formats::Format;
use lowbit_kernels::Scales;
use lowbit_kernels::matmul::*;
use lowbit_kernels::packing::RUN;

struct Launcher<'a> {
    gpu: &'a Gpu,
    work: &'a MatmulWork,
    plan: Plan,
}

pub(super) fn matmul(gpu: &Gpu, work: &MatmulWork) -> Result<Buffer> {
    let launcher = Launcher { gpu, work, plan: Plan::new(gpu, work)? };
    let (rows, slices) = (work.batches * work.m, launcher.plan.slices);
    let format = work.output.format().unwrap_or(Format::F32);
    let output = gpu.output(rows.saturating_mul(work.pitch()), format)?;
    let epilogue = launcher.epilogue(&output, format)?;

    let max_bindings =
        gpu.client().map_or(u32::MAX, |client| client.properties().hardware.max_bindings);
    if slices == 1 && launcher.bindings() <= max_bindings as usize {
        launcher.product(epilogue)?;
    } else {
        let pitch = work.n.next_multiple_of(2);
        let partials = gpu.output((slices * rows).saturating_mul(pitch), Format::F32)?;
        let (none, target) = (|| ComptimeOptionArgs::None, launcher.plan.target);
        launcher.product(EpilogueLaunch::new(
            gpu.words(&partials, 2),
            pitch,
            1.0,
            none(),
            none(),
            SequenceArg::new(),
            Format::F32,
            false,
            target,
        ))?;
        launch!(
            gpu,
            sum_slices,
            (rows * pitch / 2).div_ceil(SUM_UNITS),
            SUM_UNITS,
            gpu.words(&partials, 2),
            launcher.problem(),
            epilogue
        );
    }
    Ok(output)
}

impl Launcher<'_> {
    /// The buffers that one kernel would bind to do everything.
    fn bindings(&self) -> usize {
        let (x, w) = (&self.work.x, &self.work.w);
        let scalings = [&x.inner, &x.outer, &w.inner, &w.outer].into_iter().flatten();
        3 + self.work.addends.len()
            + scalings.map(|scaling| 1 + usize::from(scaling.global.is_some())).sum::<usize>()
    }

    fn cubes(&self) -> usize {
        self.plan.tiles * self.plan.slices
    }

    fn problem(&self) -> ProblemLaunch {
        let MatmulWork { x, w, batches, m, n, k, .. } = self.work;
        ProblemLaunch::new(
            *m,
            *n,
            *k,
            *batches,
            axes(&x.batches),
            axes(&w.batches),
            self.plan.slice_len,
            self.cubes(),
        )
    }

    fn scales(
        &self,
        factor: &Factor,
        scaling: &Option<Scaling>,
    ) -> Result<ComptimeOptionArgs<Scales>> {
        Ok(scaling
            .as_ref()
            .map(|scaling| self.gpu.scales(scaling, &factor.codes, self.plan.target))
            .transpose()?
            .into())
    }

    fn operand(&self, factor: &Factor) -> Result<OperandLaunch> {
        let len = match self.plan.kernel {
            Kernel::Streamed(plan) => plan.len,
            Kernel::Tiled(_) => RUN,
            Kernel::Tensor(_) => row_alignment(factor.codes.dtype()),
        };
        let codes = self.gpu.input(&factor.codes, Access::Pieces(len), self.plan.target)?;
        Ok(OperandLaunch::new(codes, self.scales(factor, &factor.inner)?))
    }

    fn epilogue(&self, output: &Buffer, format: Format) -> Result<EpilogueLaunch> {
        let (work, target) = (self.work, self.plan.target);
        let addend = |(tensor, factor): &_| {
            Ok(AddendLaunch::new(self.gpu.input(tensor, Access::Gather, target)?, *factor))
        };
        let addends = work.addends.iter().map(addend).collect::<Result<_>>()?;
        let (x_scales, w_scales) =
            (self.scales(&work.x, &work.x.outer)?, self.scales(&work.w, &work.w.outer)?);
        let odd = work.pitch() % 2 == 1;
        let output = self.gpu.words(output, if format == Format::F32 && !odd { 2 } else { 1 });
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

    fn product(&self, epilogue: EpilogueLaunch) -> Result<()> {
        let (gpu, cubes, problem) = (self.gpu, self.cubes(), self.problem());
        let (x, w) = (self.operand(&self.work.x)?, self.operand(&self.work.w)?);
        match self.plan.kernel {
            Kernel::Streamed(plan) => {
                launch!(gpu, streamed_product, cubes, plan.units, x, w, problem, epilogue, plan)
            }
            Kernel::Tiled(plan) => {
                launch!(gpu, tiled_product, cubes, TiledPlan::UNITS, x, w, problem, epilogue, plan)
            }
            Kernel::Tensor(plan) => {
                launch!(gpu, tensor_product, cubes, plan.units(), x, w, problem, epilogue, plan)
            }
        }
        Ok(())
    }
}
