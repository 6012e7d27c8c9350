//! Finding the scale of a value.

use super::Input;
use crate::packing::word_of;
use cubecl::prelude::*;
use lowbit_formats::{Block, Global, codec, scale::block_scale};

/// Where a block's scale is stored.
#[derive(CubeType)]
struct Place {
    row: usize,
    col: usize,
}

/// A stored scale that is still in its word. [`Scales::decode`] takes `word >> shift`.
#[derive(CubeType)]
pub struct FetchedScale {
    /// The word that holds it.
    pub word: u32,
    /// The bit at which it starts there.
    pub shift: u32,
}

/// The scales of a quantized tensor, looked up by the position of a value.
#[derive(CubeType, CubeLaunch)]
pub struct Scales {
    /// One for each block.
    pub stored: Input,
    global: ComptimeOption<Input>,
    /// The rows of each matrix. Tiles do not span matrices.
    height: usize,
    #[cube(comptime)]
    block: Block,
    #[cube(comptime)]
    convention: Option<Global>,
    /// Whether what is stored is the scale's reciprocal.
    #[cube(comptime)]
    inverted: bool,
}

#[cube]
impl Scales {
    /// The row and column of the stored scale for a value. A column past the end gets the last block's.
    fn place(&self, row: usize, col: usize) -> Place {
        let block = comptime![self.block];
        match block {
            Block::Tensor => Place { row: 0usize, col: 0usize },
            Block::Row => Place { row, col: 0usize },
            Block::Tile { rows, cols } => {
                let (rows, cols) = comptime![(rows as usize, cols as usize)];
                let block_row = if rows == 1 {
                    row
                } else {
                    row / self.height * ((self.height + (rows - 1)) / rows)
                        + row % self.height / rows
                };
                Place { row: block_row, col: usize::min(col / cols, self.stored.cols - 1) }
            }
        }
    }

    /// The bits of the f32 that multiplies the code at a row and column. A column past the end
    /// gets the last block's.
    pub fn bits(&self, row: usize, col: usize) -> u32 {
        let place = self.place(row, col);
        self.with_global(self.stored.bits(place.row, place.col))
    }

    /// Starts loading the stored scale for a value. Nothing here waits for the load.
    pub fn fetch(&self, row: usize, col: usize) -> FetchedScale {
        let place = self.place(row, col);
        let format = comptime![self.stored.format];
        if 32 % format.bits() == 0 {
            let index = self.stored.index(place.row, place.col);
            let shift = (index % 32) as u32 * format.bits() % 32;
            FetchedScale { word: self.stored.words.get(word_of(index, format)), shift }
        } else {
            FetchedScale { word: self.stored.code(place.row, place.col), shift: 0u32 }
        }
    }

    /// The bits, as an f32, of the stored scale in the low bits of `code`.
    pub fn decode(&self, code: u32) -> u32 {
        let format = comptime![self.stored.format];
        codec::decode(code & format.mask(), format)
    }

    /// The bits of the scale that a stored one stands for, with any whole-tensor scale applied.
    pub fn with_global(&self, stored: u32) -> u32 {
        let floats = comptime![self.stored.target.floats()];
        if comptime![self.inverted] {
            block_scale(codec::ONE, stored, comptime![Some(Global::Divides)], floats)
        } else {
            block_scale(stored, self.global_bits(), comptime![self.convention], floats)
        }
    }

    /// The bits of the whole-tensor scale, or of 1 if there is none.
    pub fn global_bits(&self) -> u32 {
        global_bits(&self.global)
    }

    /// The scale of a value's block, with any whole-tensor scale left out.
    pub fn local(&self, row: usize, col: usize) -> f32 {
        let place = self.place(row, col);
        let stored = self.stored.bits(place.row, place.col);
        f32::from_bits(if comptime![self.inverted] { self.with_global(stored) } else { stored })
    }

    /// What [`Scales::local`] leaves out, as a factor.
    pub fn global_factor(&self) -> f32 {
        let one = codec::ONE.runtime();
        f32::from_bits(if comptime![self.inverted] { one } else { self.with_global(one) })
    }

    /// Replaces the stored scale for a value.
    pub(super) fn set_code(&mut self, row: usize, col: usize, code: u32) {
        let place = self.place(row, col);
        self.stored.set_code(place.row, place.col, code);
    }

    /// [`Scales::bits`], as a float.
    pub fn at(&self, row: usize, col: usize) -> f32 {
        f32::from_bits(self.bits(row, col))
    }
}

/// The bits of a whole-tensor scale, or of 1 if there is none.
#[cube]
pub fn global_bits(global: &ComptimeOption<Input>) -> u32 {
    #[comptime]
    match global {
        ComptimeOption::Some(global) => global.bits(0usize, 0usize),
        ComptimeOption::None => codec::ONE.runtime(),
    }
}

/// The scale at a row and column, or 1 if there are none.
#[cube]
pub fn scale_or_one(scales: &ComptimeOption<Scales>, row: usize, col: usize) -> f32 {
    #[comptime]
    match scales {
        ComptimeOption::Some(scales) => scales.at(row, col),
        ComptimeOption::None => 1.0f32.runtime(),
    }
}
