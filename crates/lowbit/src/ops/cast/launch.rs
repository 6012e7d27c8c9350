//! Planning and launching the elementwise kernel.

use super::op::{CastWork, Conversion, Request};
use crate::error::Result;
use crate::gpu::arguments;
use crate::launch_unchecked;
use crate::runtime::arguments::{Rows, is_one_row, seed};
use crate::runtime::{Access, Launcher, Runs};
use crate::tensor::{Tensor, storage_format};
use cubecl::prelude::ComptimeOptionArgs;
use lowbit_formats::Block;
use lowbit_kernels::isa::Target;
use lowbit_kernels::ops::cast::{CastPlan, Extent, ExtentLaunch, cast};
use lowbit_kernels::packing::{RUN, words_for};

/// The words of input that each unit keeps in flight.
const WORDS_IN_FLIGHT: usize = 8;

/// What layouts decide about the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Kernel {
    pub plan: CastPlan,
    pub access: Access,
    /// Whether it finds the output's rows by their layout.
    pub placed: bool,
}

impl Kernel {
    /// The kernel for a request, or if `flatten`, for its values as one row.
    pub(super) fn new(
        request: Request,
        conversion: Conversion,
        flatten: bool,
        target: Target,
    ) -> Self {
        let (block, rows) = (request.input.scheme().map(|it| it.block()), request.input.layout());
        let (from, to) = (storage_format(request.input.dtype()), storage_format(conversion.to));
        let layout = if flatten { &rows.flattened() } else { rows };
        let pitch = if flatten { layout.cols() } else { conversion.pitch };

        // On a CPU, finding a piece's row and scale costs as much as many values.
        let least = if target.on_cpu() && block.is_some() { 2 * RUN } else { 1 };
        let flat = layout.rows() == 1;
        let fits = |&len: &usize| {
            let whole_pieces = match request.runs {
                Runs::Once => layout.is_aligned(len) && pitch.is_multiple_of(len),
                Runs::Many => rows.stays_aligned(len) && conversion.pitch.is_multiple_of(len),
            };
            // One row may end in mid-piece: what is read past it lands past the output's end.
            let one_row = || request.operand.is_some_and(|input| is_one_row(input, layout, len));
            pitch == layout.cols() && (whole_pieces || one_row())
        };
        let widest = CastPlan::aligned_len(from, to).max(least);
        let wide = [widest, RUN.min(widest)].into_iter().find(fits);
        let aligned = wide.is_some();
        let (len, repeat) = match wide {
            Some(len) => (len, (WORDS_IN_FLIGHT / words_for(len, from)).max(1)),
            None if target.on_cpu() => (RUN, 1),
            None => (CastPlan::gathered_len(from, to), 1),
        };

        let together = match block {
            Some(_) if !aligned => 1,
            Some(Block::Tile { cols, .. }) => len.min(cols as usize),
            _ => len,
        };

        let (overflow, long_rows) = (conversion.overflow, flat || aligned || pitch >= len);
        Self {
            plan: CastPlan { to, overflow, len, together, repeat, flat, long_rows, target },
            access: wide.map_or(Access::Gather, Access::Pieces),
            placed: false,
        }
    }

    pub(super) fn launch(
        &self,
        launcher: Launcher,
        work: &CastWork,
        output: &Tensor,
    ) -> Result<()> {
        let (gpu, plan @ CastPlan { len, repeat, target, .. }) = (launcher.gpu, self.plan);
        let (rows, pitch) = (work.input.layout().rows(), work.conversion.pitch);
        let pieces = (rows * pitch).div_ceil(len);
        let output = gpu.destination(output, len, Rows::new(self.placed, pieces * len))?;
        let scales = work.scaling.map(|it| gpu.scales(it, work.input, target)).transpose()?;
        let input = gpu.input(work.input, self.access, target)?;
        let extent = ExtentLaunch::new(rows, pitch, pieces, output.placement);
        let grid = launcher.grid(pieces.div_ceil(repeat * CastPlan::UNITS), CastPlan::UNITS)?;
        let (scales, seed) = (ComptimeOptionArgs::from(scales), seed(work.conversion.seed));
        // SAFETY: the kernel has no loop, and keeps to the input's rows and to `pieces`. Making the
        // arguments has checked that such pieces fit both buffers.
        unsafe {
            launch_unchecked!(grid, cast::Cast, input, scales, seed, output.words, extent; plan)
        }
    }
}

arguments!(ReadOnly: ExtentLaunch => Extent);
