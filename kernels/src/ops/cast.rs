//! The elementwise kernel: cast, dequantize and copy.

use crate::isa::{Target, arithmetic::scale_elements, convert::Range};
use crate::packing::{RUN, copy, part, put_code, word_group, word_of, words_for};
use crate::rounding::{Seed, round};
use crate::view::scale_or_one;
use crate::{Input, Placement, Scales, Words, row_start};
use cubecl::prelude::*;
use lowbit_formats::{Format, Overflow};

/// The comptime shape of [`cast()`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CastPlan {
    /// The format written.
    pub to: Format,
    /// What overflow gives. With `None`, codes are moved as they are.
    pub overflow: Option<Overflow>,
    /// The adjacent values that a unit handles together.
    pub len: usize,
    /// The adjacent values that share a scale: a divisor of `len`.
    pub together: usize,
    /// How many pieces a unit has in flight.
    pub repeat: usize,
    /// Whether there is only one row, which saves a division.
    pub flat: bool,
    /// Whether a piece runs into at most one more row.
    pub long_rows: bool,
    /// The chip.
    pub target: Target,
}

impl CastPlan {
    /// The units of a cube.
    pub const UNITS: usize = 128;

    fn written(self) -> usize {
        words_for(self.len, self.to)
    }

    /// An odd number of accesses, so that units do not share banks.
    fn staging_pitch(self) -> usize {
        self.written() | 4
    }

    /// Whether outputs pass through shared memory.
    fn regroups(self) -> bool {
        let fits = 4 * Self::UNITS * self.staging_pitch() <= self.target.shared_bytes();
        self.written().is_multiple_of(8) && fits && !self.target.on_cpu()
    }

    fn staging_words(self) -> usize {
        if self.regroups() { Self::UNITS * self.staging_pitch() } else { 4 }
    }

    /// The values that fill whole 16-byte loads of `from`, or whole words of `to` if those are more.
    pub fn aligned_len(from: Format, to: Format) -> usize {
        (4 * word_group(from)).max(word_group(to))
    }

    /// The values that fill whole words on both sides, for an input that is gathered.
    pub fn gathered_len(from: Format, to: Format) -> usize {
        word_group(from).max(word_group(to)).max(4)
    }
}

/// Writes `pieces` pieces of an output whose rows are `pitch` long. What lies past the end of the
/// input's row, or past `rows`, is zero. With a placement, each row must be whole pieces.
#[cube(launch_unchecked, create_dummy_kernel)]
pub fn cast(
    input: &Input,
    scales: &ComptimeOption<Scales>,
    seed: &ComptimeOption<Seed>,
    output: &mut Words,
    extent: &Extent,
    #[comptime] plan: CastPlan,
) {
    let (len, from) = comptime![(plan.len, input.format)];
    let (read, written) = comptime![(words_for(len, input.format), plan.written())];
    let first = CUBE_POS * (plan.repeat * CastPlan::UNITS) + UNIT_POS as usize;

    let together = plan.together;
    let groups = len / together;

    // All loads are issued before any is used. Surplus units repeat the last piece.
    let mut loaded = Array::<u32>::new(plan.repeat * read);
    let mut factors = Array::<u32>::new(plan.repeat * groups);
    #[unroll]
    for i in 0..plan.repeat {
        let start = usize::min(first + i * CastPlan::UNITS, extent.pieces - 1) * len;
        copy::<u32>(&load(input, extent, start, plan), 0usize, &mut loaded, i * read, read);
        let found = scales_of_piece(input, scales, extent, start, plan);
        copy::<u32>(&found, 0usize, &mut factors, i * groups, groups);
    }

    let mut staging = Words::shared(plan.staging_words(), 4usize);
    #[unroll]
    for i in 0..plan.repeat {
        let piece = first + i * CastPlan::UNITS;
        let words = part::<u32>(&loaded, i * read, read);
        let words = if plan.overflow.is_some() {
            let mut values = input.decode(&words, len);
            // Scaling saturates to f32 by itself.
            let saturates = comptime![scales.is_some() && plan.to == Format::F32];
            if comptime![scales.is_some()] {
                #[unroll]
                for group in 0..groups {
                    scale_elements(
                        &mut values,
                        group * together,
                        together,
                        factors[i * groups + group],
                        from,
                        saturates,
                        plan.target,
                    );
                }
            }
            let range = comptime![Range::Any(
                plan.overflow.filter(|_| !saturates).unwrap_or(Overflow::NonFinite)
            )];
            round(&values, piece * len, seed, len, plan.to, range, plan.target)
        } else {
            words
        };
        if plan.regroups() {
            write_regrouped(output, &mut staging, &words, piece, extent, plan);
        } else if piece < extent.pieces {
            output.write(first_word(extent, piece, plan), &words, written);
        }
    }
}

/// Writes the cube's pieces so that adjacent units store adjacent 16 bytes. A unit that stored its
/// own would write half of each memory sector at a time.
#[cube]
fn write_regrouped(
    output: &mut Words,
    staging: &mut Words,
    words: &Array<u32>,
    piece: usize,
    extent: &Extent,
    #[comptime] plan: CastPlan,
) {
    let unit = UNIT_POS as usize;
    let (written, pitch) = (plan.written(), plan.staging_pitch());
    staging.write(unit * pitch, words, written);
    sync_cube();
    #[unroll]
    for round in 0..written / 4 {
        let word = (unit + round * CastPlan::UNITS) * 4;
        if piece - unit + word / written < extent.pieces {
            let quad = staging.read(word / written * pitch + word % written, 4usize);
            let to = if comptime![extent.placement.is_some()] {
                first_word(extent, piece - unit + word / written, plan) + word % written
            } else {
                (piece - unit) * written + word
            };
            output.write(to, &quad, 4usize);
        }
    }
    sync_cube();
}

/// The run-time shape of [`cast()`]'s output.
#[derive(CubeType, CubeLaunch)]
pub struct Extent {
    rows: usize,
    pitch: usize,
    pieces: usize,
    placement: ComptimeOption<Placement>,
}

/// The word of the output at which a piece starts.
#[cube]
fn first_word(extent: &Extent, piece: usize, #[comptime] plan: CastPlan) -> usize {
    if comptime![extent.placement.is_some()] {
        let (row, col) = place(extent, piece * plan.len, plan);
        word_of(row_start(&extent.placement, row, extent.pitch) + col, plan.to)
    } else {
        piece * plan.written()
    }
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

/// [`place`] of the value that is `steps` into a piece, which saves a division where it can.
#[cube]
fn place_after(
    extent: &Extent,
    row: usize,
    col: usize,
    #[comptime] steps: usize,
    #[comptime] plan: CastPlan,
) -> (usize, usize) {
    if plan.flat {
        (row, col + steps)
    } else if plan.long_rows {
        let wraps = col + steps >= extent.pitch && row + 1 < extent.rows;
        (row + wraps as usize, col + steps - select(wraps, extent.pitch, 0usize))
    } else {
        place(extent, row * extent.pitch + col + steps, plan)
    }
}

/// The bits of the scale of each group of a piece.
#[cube]
fn scales_of_piece(
    input: &Input,
    scales: &ComptimeOption<Scales>,
    extent: &Extent,
    start: usize,
    #[comptime] plan: CastPlan,
) -> Array<u32> {
    let groups = plan.len / plan.together;
    let mut found = Array::<u32>::new(groups);
    let (row, col) = place(extent, start, plan);
    if comptime![!input.aligned && plan.long_rows] {
        // A piece is no wider than a block, and blocks start on runs. So it meets the block that it
        // starts in, the one of the next run, and the first of the next row.
        let (next_run, next_row) = ((col / RUN + 1) * RUN, usize::min(row + 1, extent.rows - 1));
        let first = scale_or_one(scales, row, col).to_bits();
        let second = scale_or_one(scales, row, next_run).to_bits();
        let wrapped = scale_or_one(scales, next_row, 0usize).to_bits();
        #[unroll]
        for group in 0..groups {
            let within = select(col + group < next_run, first, second);
            found[group] = select(col + group < extent.pitch, within, wrapped);
        }
    } else {
        #[unroll]
        for group in 0..groups {
            let (row, col) = if comptime![input.aligned] {
                (row, col + group * plan.together)
            } else {
                place_after(extent, row, col, group, plan)
            };
            found[group] = scale_or_one(scales, row, col).to_bits();
        }
    }
    found
}

#[cube]
fn load(input: &Input, extent: &Extent, start: usize, #[comptime] plan: CastPlan) -> Array<u32> {
    if comptime![input.aligned] {
        let (row, col) = place(extent, start, plan);
        input.load_piece(row, col, plan.len)
    } else {
        let format = comptime![input.format];
        let mut words = Array::<u32>::new(comptime![words_for(plan.len, format)]);
        let (first_row, first_col) = place(extent, start, plan);
        #[unroll]
        for i in 0..plan.len {
            let (row, col) = place_after(extent, first_row, first_col, i, plan);
            let code = input.code(row, usize::min(col, input.cols - 1));
            put_code(&mut words, i, format.bits(), select(col < input.cols, code, 0u32));
        }
        words
    }
}
