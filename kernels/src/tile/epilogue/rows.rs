//! The quickest way to write a product: pairs of wide values, straight from registers.

use crate::isa::Target;
use crate::isa::convert::{Range, encode};
use crate::packing::{word_of, words_for};
use crate::tile::Work;
use crate::{Placement, Words, row_start};
use cubecl::prelude::*;
use lowbit_formats::{Format, Overflow};

/// Dense rows of f32, f16 or bf16. They are written in pairs, so that 16-bit values fill a word.
#[derive(CubeType, CubeLaunch)]
pub struct WideRows {
    words: Words,
    pitch: usize,
    placement: ComptimeOption<Placement>,
    #[cube(comptime)]
    format: Format,
    /// Whether a row may start or end in the middle of a pair, which only one of f32 can.
    #[cube(comptime)]
    odd: bool,
    #[cube(comptime)]
    target: Target,
}

#[cube]
impl WideRows {
    /// Writes two values from an even column of the work's matrix on. The first must exist.
    pub(super) fn write(&mut self, work: &Work, row: usize, col: usize, values: &Array<f32>) {
        let (format, target) = comptime![(self.format, self.target)];
        let start = row_start(&self.placement, work.output_first + row, self.pitch);
        let word = word_of(start + col, format);
        if comptime![format != Format::F32] {
            let words =
                encode(values, 2usize, format, comptime![Range::Any(Overflow::NonFinite)], target);
            self.words.set(word, words[0]);
        } else if comptime![self.odd] {
            self.words.set(word, values[0].to_bits());
            if col + 1 < work.n {
                self.words.set(word + 1, values[1].to_bits());
            }
        } else {
            let mut words = Array::<u32>::new(2usize);
            words[0] = values[0].to_bits();
            words[1] = values[1].to_bits();
            self.words.write(word, &words, comptime![words_for(2, format)]);
        }
    }
}
