//! Writing codes and scales.

use super::patch::{Patch, Patches};
use crate::isa::arithmetic::{Division, divide};
use crate::isa::convert::Range;
use crate::packing::{RUN, word_of, words_for};
use crate::rounding::{Seed, round};
use crate::view::global_bits;
use crate::{Input, Placement, Words, row_start};
use cubecl::prelude::*;
use lowbit_formats::codec::ONE;
use lowbit_formats::scale::{block_scale_of_code, is_divisor, scale_code};
use lowbit_formats::{Format, Overflow, Scheme};

/// The codes that quantizing writes: rows of `cols`, padded with zeros to `pitch`.
#[derive(CubeType, CubeLaunch)]
pub struct Codes {
    words: Words,
    cols: usize,
    pitch: usize,
    placement: ComptimeOption<Placement>,
    seed: ComptimeOption<Seed>,
    #[cube(comptime)]
    format: Format,
}

#[cube]
impl Codes {
    /// Writes `encode(value / scale)` for this unit's values, which must be zero outside the
    /// tensor. A scale that is not a divisor gives zero codes.
    pub fn store(
        &mut self,
        patch: &Patch,
        values: &Array<f32>,
        scale: u32,
        #[comptime] division: Division,
    ) {
        let (shape, format) = comptime![(patch.shape, self.format)];
        let count = comptime![words_for(RUN, format)];
        let range = comptime![if division == Division::Any {
            Range::Any(Overflow::Saturate)
        } else {
            Range::NoNan
        }];
        let usable = is_divisor(scale);
        let divisor = select(usable, scale, ONE);
        #[unroll]
        for run in 0..shape.repeat() {
            let (present, row, col) = patch.run(run);
            let mut quotients = Array::<f32>::new(RUN);
            #[unroll]
            for i in 0..RUN {
                quotients[i] = divide(values[run * RUN + i], divisor, division, shape.target);
            }
            let mut words = round(
                &quotients,
                row * self.cols + col,
                &self.seed,
                RUN,
                format,
                range,
                shape.target,
            );
            #[unroll]
            for i in 0..count {
                words[i] = select(usable, words[i], 0u32);
            }
            if present && col < self.pitch {
                let index = row_start(&self.placement, row, self.pitch) + col;
                self.words.write(word_of(index, format), &words, count);
            }
        }
    }
}

/// A quantized tensor that a kernel writes in one pass, each team one block.
#[derive(CubeType, CubeLaunch)]
pub struct Quantizer {
    pub patches: Patches,
    codes: Codes,
    scales: Words,
    /// With none, each patch has a scale, and they are dense. One-byte scales need rows of whole words.
    scale_rows: ComptimeOption<Placement>,
    global: ComptimeOption<Input>,
    #[cube(comptime)]
    scheme: Scheme,
    #[cube(comptime)]
    division: Division,
}

#[cube]
impl Quantizer {
    /// This unit's share of its team's block.
    pub fn patch(&self) -> Patch {
        self.patches.share(CUBE_POS)
    }

    /// Takes the block's scale and writes it and the codes. `values` are laid out as
    /// [`Patch::load`] gives them; those outside the tensor are ignored. Every unit of the cube must
    /// call it.
    pub fn store(&mut self, patch: &Patch, values: &Array<f32>) {
        let shape = comptime![patch.shape];
        let mut inside = Array::<f32>::new(shape.values());
        #[unroll]
        for run in 0..shape.repeat() {
            let (present, _, col) = patch.run(run);
            let len = select(present && col < self.codes.cols, self.codes.cols - col, 0usize);
            #[unroll]
            for i in 0..RUN {
                inside[run * RUN + i] =
                    f32::from_bits(select(len > i, values[run * RUN + i].to_bits(), 0u32));
            }
        }
        self.store_padded(patch, &inside);
    }

    /// [`Quantizer::store`], for values that are zero outside the tensor.
    pub fn store_padded(&mut self, patch: &Patch, values: &Array<f32>) {
        let (scheme, floats) = comptime![(self.scheme, patch.shape.target.floats())];
        let global = global_bits(&self.global);
        let code = scale_code(patch.amax(values), global, scheme, floats);
        let division = comptime![self.division];
        self.codes.store(
            patch,
            values,
            block_scale_of_code(code, global, scheme, floats),
            division,
        );
        if scheme.scale_format().bits() == 32 {
            if self.writes_scale(patch) {
                let index = self.scale_index(patch);
                self.scales.set(index, code);
            }
        } else if comptime![self.scale_rows.is_some()] {
            // The padding of a row of scales stays zero.
            let code = select(patch.col < self.codes.cols, code, 0u32);
            self.store_scale_byte(patch, code);
        } else {
            self.store_scale_byte(patch, code);
        }
    }

    fn writes_scale(&self, patch: &Patch) -> bool {
        if comptime![self.scale_rows.is_some()] {
            patch.leads() && patch.col < self.codes.cols
        } else {
            patch.leads()
        }
    }

    fn scale_index(&self, patch: &Patch) -> usize {
        if comptime![self.scale_rows.is_some()] {
            let across = self.patches.across;
            row_start(&self.scale_rows, patch.number / across, across) + patch.number % across
        } else {
            patch.number
        }
    }

    /// Four teams' scales share a word, and WGSL cannot store less than that.
    fn store_scale_byte(&mut self, patch: &Patch, code: u32) {
        let shape = comptime![patch.shape];
        let mut codes = Shared::<[u32]>::new_slice(shape.per_cube());
        if UNIT_POS as usize % shape.team == 0 {
            codes[patch.slot] = code;
        }
        sync_cube();
        if self.writes_scale(patch) && patch.slot % 4 == 0 {
            let first = patch.slot;
            let word = code
                | (codes[first + 1] << 8)
                | (codes[first + 2] << 16)
                | (codes[first + 3] << 24);
            let index = self.scale_index(patch);
            self.scales.set(index / 4, word);
        }
    }
}
