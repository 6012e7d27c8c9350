//! Planning and launching the elementwise kernel.

use super::CastWork;
use crate::error::Result;
use crate::gpu::arguments;
use crate::launch_unchecked;
use crate::memory::Buffer;
use crate::runtime::arguments::seed;
use crate::runtime::{Access, Launcher};
use crate::tensor::packed_size;
use cubecl::prelude::ComptimeOptionArgs;
use lowbit_formats::Block;
use lowbit_kernels::isa::Target;
use lowbit_kernels::ops::cast::{CastPlan, ExtentLaunch, cast as kernel};
use lowbit_kernels::packing::{RUN, words_for};

/// The words of input that each unit keeps in flight.
const WORDS_IN_FLIGHT: usize = 8;

/// The plan, and whether the input can be loaded a whole piece at a time.
pub(super) fn plan(work: &CastWork, target: Target) -> (CastPlan, bool) {
    let (input, layout) = (work.input, work.input.layout());
    let (from, to) = (input.format(), work.to.format().unwrap_or(input.format()));

    // On a CPU, finding a piece's row and scale costs as much as many values.
    let least = if target.on_cpu() && work.scaling.is_some() { 2 * RUN } else { 1 };
    let flat = layout.rows() == 1;
    let fits = |&len: &usize| {
        // One row may end in mid-piece: what is read past it lands past the output's end.
        let end = packed_size(layout.offset() + layout.cols().next_multiple_of(len), input.dtype());
        let one_row = flat
            && layout.col_stride() == 1
            && layout.offset().is_multiple_of(len)
            && end <= input.buffer().size();
        work.pitch == layout.cols()
            && (one_row || layout.is_aligned(len) && work.pitch.is_multiple_of(len))
    };
    let widest = CastPlan::aligned_len(from, to).max(least);
    let wide = [widest, RUN.min(widest)].into_iter().find(fits);
    let aligned = wide.is_some();
    let (len, repeat) = match wide {
        Some(len) => (len, (WORDS_IN_FLIGHT / words_for(len, from)).max(1)),
        None if target.on_cpu() => (RUN, 1),
        None => (CastPlan::gathered_len(from, to), 1),
    };

    let together = match work.scaling.map(|scaling| scaling.block) {
        Some(_) if !aligned => 1,
        Some(Block::Tile { cols, .. }) => len.min(cols as usize),
        _ => len,
    };

    let (overflow, long_rows) = (work.overflow, flat || aligned || work.pitch >= len);
    (CastPlan { to, overflow, len, together, repeat, flat, long_rows, target }, aligned)
}

pub(super) fn cast(gpu: Launcher, work: &CastWork, target: Target) -> Result<Buffer> {
    let (input, layout) = (work.input, work.input.layout());
    let (plan @ CastPlan { to, len, repeat, .. }, aligned) = plan(work, target);
    let access = if aligned { Access::Pieces(len) } else { Access::Gather };
    let pieces = (layout.rows() * work.pitch).div_ceil(len);
    let output = gpu.gpu.output(pieces * len, to)?;
    let scales = work.scaling.map(|scaling| gpu.gpu.scales(scaling, input, target)).transpose()?;
    let (scales, seed) = (ComptimeOptionArgs::from(scales), seed(work.seed));
    let (input, words) =
        (gpu.gpu.input(input, access, target)?, gpu.gpu.words(&output, words_for(len, to)));
    let extent = ExtentLaunch::new(layout.rows(), work.pitch, pieces);
    let cubes = pieces.div_ceil(repeat * CastPlan::UNITS);
    // SAFETY: the kernel keeps to the extents in its arguments, which were checked against their buffers.
    unsafe {
        launch_unchecked!(gpu.grid(cubes, CastPlan::UNITS)?, kernel::Cast, input, scales, seed, words, extent; plan)
    }?;
    Ok(output)
}

arguments!(ReadOnly: ExtentLaunch => lowbit_kernels::ops::cast::Extent);
