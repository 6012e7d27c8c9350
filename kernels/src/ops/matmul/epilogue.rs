//! From sums to outputs: `alpha·scales·sum + beta·C + bias`.

use super::work::{Problem, Role, Work};
use crate::input::scale_or_one;
use crate::isa::Target;
use crate::isa::convert::{Range, encode};
use crate::packing::{word_of, words_for};
use crate::{Input, Placement, Scales, Words, row_start};
use cubecl::prelude::*;
use lowbit_formats::{Format, Overflow};

/// A tensor that is added to the product, times a factor.
#[derive(CubeType, CubeLaunch)]
pub struct Addend {
    values: Input,
    factor: f32,
}

/// Everything that is applied once for each output. Outputs are written in pairs along N, so that
/// 16-bit ones fill a word.
#[derive(CubeType, CubeLaunch)]
pub struct Epilogue {
    output: Words,
    pitch: usize,
    placement: ComptimeOption<Placement>,
    alpha: f32,
    /// The scales that are the same all along K.
    x_scales: ComptimeOption<Scales>,
    w_scales: ComptimeOption<Scales>,
    addends: Sequence<Addend>,
    #[cube(comptime)]
    format: Format,
    /// Whether a row may start or end in the middle of a pair, which only one of f32 can.
    #[cube(comptime)]
    odd: bool,
    #[cube(comptime)]
    target: Target,
}

#[cube]
impl Epilogue {
    fn finish(&self, work: &Work, down: usize, across: usize, sum: f32) -> f32 {
        let x_scale = scale_or_one(&self.x_scales, work.row(Role::Activations, down), 0usize);
        let w_scale = scale_or_one(&self.w_scales, work.row(Role::Weights, across), 0usize);
        let mut value = sum * w_scale * x_scale * self.alpha;
        let (row, col) = (
            work.output_first + usize::min(work.m_start + down, work.m - 1),
            usize::min(work.n_start + across, work.n - 1),
        );
        #[unroll]
        for i in 0..self.addends.len() {
            let addend = self.addends.index(i);
            value += addend.factor * f32::from_bits(addend.values.bits(row, col));
        }
        value
    }

    /// Writes the two outputs at a place in the tile, if they exist. `across` is even.
    pub(super) fn store(
        &mut self,
        work: &Work,
        down: usize,
        across: usize,
        first: f32,
        second: f32,
    ) {
        let (format, target) = comptime![(self.format, self.target)];
        let (row, col) = (work.m_start + down, work.n_start + across);
        // Outside the branch, loads of scales are shared between calls and overlap.
        let mut values = Array::<f32>::new(2usize);
        values[0] = self.finish(work, down, across, first);
        values[1] = self.finish(work, down, across + 1, second);
        if row < work.m && col < work.n {
            let start = row_start(&self.placement, work.output_first + row, self.pitch);
            let word = word_of(start + col, format);
            if comptime![format != Format::F32] {
                let words = encode(
                    &values,
                    2usize,
                    format,
                    comptime![Range::Any(Overflow::NonFinite)],
                    target,
                );
                self.output.set(word, words[0]);
            } else if comptime![self.odd] {
                self.output.set(word, values[0].to_bits());
                if col + 1 < work.n {
                    self.output.set(word + 1, values[1].to_bits());
                }
            } else {
                let mut words = Array::<u32>::new(2usize);
                words[0] = values[0].to_bits();
                words[1] = values[1].to_bits();
                self.output.write(word, &words, comptime![words_for(2, format)]);
            }
        }
    }
}

/// The units of a cube of [`sum_slices()`].
pub const SUM_UNITS: usize = 128;

/// Adds the slices of a split product in order, and applies the epilogue. Each unit makes one pair
/// of outputs. `partials` has rows of N rounded up to even.
#[cube(launch_unchecked, create_dummy_kernel)]
pub fn sum_slices(partials: &Words, problem: &Problem, epilogue: &mut Epilogue) {
    let pair = CUBE_POS * SUM_UNITS + UNIT_POS as usize;
    let (batch, row, col, exists) = problem.pair(pair);
    if exists {
        let work = problem.whole(batch);
        let (slices, rows) = problem.slices();
        let mut first = 0.0f32;
        let mut second = 0.0f32;
        for slice in 0..slices {
            let words = partials.read((slice * rows * ((work.n + 1) / 2) + pair) * 2, 2usize);
            first += f32::from_bits(words[0]);
            second += f32::from_bits(words[1]);
        }
        epilogue.store(&work, row, col, first, second);
    }
}
