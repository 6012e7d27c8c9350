//! The elementwise kernel: cast, dequantize and copy.

use crate::isa::{Target, arithmetic::scale_element, convert::Range};
use crate::packing::{RUN, copy, part, put_code, word_group, words_for};
use crate::rounding::{Seed, round};
use crate::{Input, Scales, Words};
use cubecl::prelude::*;
use lowbit_formats::{Format, Overflow};

/// The comptime shape of [`cast`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CastPlan {
    /// The format written.
    pub to: Format,
    /// What overflow gives. With `None`, codes are moved as they are.
    pub overflow: Option<Overflow>,
    /// The adjacent values that a unit handles together.
    pub len: usize,
    /// How many such pieces it has in flight.
    pub repeat: usize,
    /// Whether there is only one row, which saves a division.
    pub flat: bool,
    /// The chip.
    pub target: Target,
}

impl CastPlan {
    /// The units of a cube.
    pub const UNITS: usize = 256;

    /// The values that fill 16 bytes of `from`, or whole words of `to` if those are more.
    pub fn aligned_len(from: Format, to: Format) -> usize {
        // 16-byte loads of FP6 would take 64 values, and too many registers.
        (4 * word_group(from)).min(2 * RUN).max(word_group(to))
    }

    /// The values that fill whole words on both sides, for an input that is gathered.
    pub fn gathered_len(from: Format, to: Format) -> usize {
        word_group(from).max(word_group(to)).max(4)
    }
}

/// Writes `pieces` pieces of a dense output whose rows are `pitch` apart. What lies past the end
/// of a row, or past `rows`, is zero.
#[cube(launch_unchecked, create_dummy_kernel)]
pub fn cast(
    input: &Input,
    scales: &ComptimeOption<Scales>,
    seed: &ComptimeOption<Seed>,
    output: &mut Words,
    extent: &Extent,
    #[comptime] plan: CastPlan,
) {
    let len = plan.len;
    let (read, written) = comptime![(words_for(len, input.format), words_for(len, plan.to))];
    let first = CUBE_POS * (plan.repeat * CastPlan::UNITS) + UNIT_POS as usize;

    // All loads are issued before any is used. Surplus units repeat the last piece.
    let mut loaded = Array::<u32>::new(plan.repeat * read);
    #[unroll]
    for i in 0..plan.repeat {
        let start = usize::min(first + i * CastPlan::UNITS, extent.pieces - 1) * len;
        copy::<u32>(
            &load(input, extent, start, plan),
            0usize,
            &mut loaded,
            i * read,
            read,
        );
    }

    #[unroll]
    for i in 0..plan.repeat {
        let piece = first + i * CastPlan::UNITS;
        if piece < extent.pieces {
            let codes = part::<u32>(&loaded, i * read, read);
            if plan.overflow.is_none() {
                output.write(piece * written, &codes, written);
            } else {
                let mut values = input.decode(&codes, len);
                #[comptime]
                match scales {
                    ComptimeOption::Some(scales) => {
                        scale(&mut values, input, scales, extent, piece * len, plan)
                    }
                    ComptimeOption::None => {}
                }
                let range = comptime![Range::Any(plan.overflow.unwrap_or_default())];
                let words = round(&values, piece * len, seed, len, plan.to, range, plan.target);
                output.write(piece * written, &words, written);
            }
        }
    }
}

/// The run-time shape of [`cast`]'s output.
#[derive(CubeType, CubeLaunch)]
pub struct Extent {
    rows: usize,
    pitch: usize,
    pieces: usize,
}

/// The row and column of an output value. Past the last row, it is past that row's end.
#[cube]
fn place(extent: &Extent, index: usize, #[comptime] plan: CastPlan) -> (usize, usize) {
    if plan.flat {
        (0usize.runtime(), index)
    } else {
        let row = usize::min(index / extent.pitch, extent.rows - 1);
        (row, index - row * extent.pitch)
    }
}

#[cube]
fn load(input: &Input, extent: &Extent, start: usize, #[comptime] plan: CastPlan) -> Array<u32> {
    if comptime![input.aligned] {
        let (row, col) = place(extent, start, plan);
        input.load_packed(row, col, plan.len)
    } else {
        let format = comptime![input.format];
        let mut words = Array::<u32>::new(comptime![words_for(plan.len, format)]);
        #[unroll]
        for i in 0..plan.len {
            let (row, col) = place(extent, start + i, plan);
            let code = input.code(row, usize::min(col, input.cols - 1));
            put_code(
                &mut words,
                i,
                format.bits(),
                select(col < input.cols, code, 0u32),
            );
        }
        words
    }
}

#[cube]
fn scale(
    values: &mut Array<f32>,
    input: &Input,
    scales: &Scales,
    extent: &Extent,
    start: usize,
    #[comptime] plan: CastPlan,
) {
    // No block is narrower than a run, but a gathered piece may start anywhere in one.
    let together = comptime![if input.aligned { plan.len.min(RUN) } else { 1 }];
    #[unroll]
    for group in 0..plan.len / together {
        let (row, col) = if comptime![input.aligned] {
            let (row, col) = place(extent, start, plan);
            (row, col + group * together)
        } else {
            place(extent, start + group, plan)
        };
        let scale = scales.bits(row, col);
        #[unroll]
        for i in group * together..(group + 1) * together {
            values[i] = scale_element(values[i], scale, plan.target);
        }
    }
}
