//! Planning and launching the elementwise kernel.

use super::Gpu;
use super::arguments::{Access, seed};
use super::launch::launch;
use crate::Result;
use crate::backend::{Buffer, CastWork};
use crate::tensor::packed_size;
use cubecl::prelude::ComptimeOptionArgs;
use lowbit_formats::Block;
use lowbit_kernels::cast::{CastPlan, ExtentLaunch, cast as kernel};
use lowbit_kernels::packing::{RUN, words_for};

/// The words of input that each unit keeps in flight.
const WORDS_IN_FLIGHT: usize = 8;

pub(super) fn cast(gpu: &Gpu, work: &CastWork) -> Result<Buffer> {
    let (input, layout) = (work.input, work.input.layout());
    let (from, to) = (input.format(), work.to.format().unwrap_or(input.format()));
    let target = if work.overflow.is_some() { gpu.target_for(&[from, to]) } else { gpu.target };

    // On a CPU, finding a piece's row and scale costs as much as many values.
    let least = if target.on_cpu() && work.scaling.is_some() { 2 * RUN } else { 1 };
    let wide = CastPlan::aligned_len(from, to).max(least);
    let flat = layout.rows() == 1;
    // One row may end in mid-piece: what is read past it lands past the output's end.
    let overrun_fits =
        packed_size(layout.offset() + layout.cols().next_multiple_of(wide), input.dtype())
            <= input.buffer().size();
    let one_row =
        flat && layout.col_stride() == 1 && layout.offset().is_multiple_of(wide) && overrun_fits;
    let aligned = work.pitch == layout.cols()
        && (one_row || layout.is_aligned(wide) && work.pitch.is_multiple_of(wide));
    let (access, len, repeat) = if aligned {
        (Access::Pieces(wide), wide, (WORDS_IN_FLIGHT / words_for(wide, from)).max(1))
    } else {
        (
            Access::Gather,
            CastPlan::gathered_len(from, to).max(if target.on_cpu() { RUN } else { 1 }),
            1,
        )
    };

    let together = match work.scaling.map(|scaling| scaling.block) {
        Some(_) if !aligned => 1,
        Some(Block::Tile { cols, .. }) => len.min(cols as usize),
        _ => len,
    };

    let pieces = (layout.rows() * work.pitch).div_ceil(len);
    let output = gpu.output(pieces * len, to)?;
    let scales = work.scaling.map(|scaling| gpu.scales(scaling, input, target)).transpose()?;
    let (scales, seed) = (ComptimeOptionArgs::from(scales), seed(work.seed));
    let (input, words) =
        (gpu.input(input, access, target)?, gpu.words(&output, words_for(len, to)));
    let extent = ExtentLaunch::new(layout.rows(), work.pitch, pieces);
    let (overflow, long_rows) = (work.overflow, aligned || work.pitch >= len);
    let plan = CastPlan { to, overflow, len, together, repeat, flat, long_rows, target };
    let cubes = pieces.div_ceil(repeat * CastPlan::UNITS);
    launch!(gpu, kernel::Cast, cubes, CastPlan::UNITS, input, scales, seed, words, extent; plan);
    Ok(output)
}
