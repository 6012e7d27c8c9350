//! Reading a strided tensor of packed elements.

use crate::Words;
use crate::isa::{Target, convert::decode};
use crate::packing::{RUN, copy, put_code, require_whole_words, word_of, words_for};
use cubecl::prelude::*;
use lowbit_formats::{Block, Format, Global, codec, scale::block_scale};

/// One of a tensor's leading axes.
#[derive(CubeType, CubeLaunch, Clone)]
#[expand(derive(Clone))]
pub struct Axis {
    size: usize,
    stride: usize,
}

/// The sum of each axis's stride times its digit of `index`. Axes are innermost first.
#[cube]
pub fn strided(axes: &Sequence<Axis>, index: usize) -> usize {
    let mut rest = index;
    let mut offset = 0usize;
    let count = axes.len().comptime();
    #[unroll]
    for i in 0..count {
        let axis = axes.index(i);
        if comptime![i + 1 == count] {
            offset += rest * axis.stride;
        } else {
            offset += rest % axis.size * axis.stride;
            rest /= axis.size;
        }
    }
    offset
}

/// A tensor that a kernel reads, as rows of `cols` values. Leading axes are counted as rows.
#[derive(CubeType, CubeLaunch)]
pub struct Input {
    pub(crate) words: Words,
    offset: usize,
    row_axes: Sequence<Axis>,
    /// The length of a row.
    pub cols: usize,
    col_stride: usize,
    /// The format of the elements.
    #[cube(comptime)]
    pub format: Format,
    /// Whether rows are dense, start on whole accesses, and end on them or in zeros. If not, values
    /// are gathered one by one.
    #[cube(comptime)]
    pub(crate) aligned: bool,
    #[cube(comptime)]
    pub(crate) target: Target,
}

#[cube]
impl Input {
    /// The index in the buffer of a value.
    pub(crate) fn index(&self, row: usize, col: usize) -> usize {
        let along = if comptime![self.aligned] { col } else { col * self.col_stride };
        self.offset + strided(&self.row_axes, row) + along
    }

    /// The code of one value. The input must not be `aligned`.
    pub(crate) fn code(&self, row: usize, col: usize) -> u32 {
        let format = comptime![self.format];
        let index = self.index(row, col);
        let word = word_of(index, format);
        let shift = (index % 32) as u32 * format.bits() % 32;
        let mut code = self.words.get(word) >> shift;
        if 32 % format.bits() != 0 {
            let straddles = shift + format.bits() > 32;
            let next = self.words.get(word + straddles as usize);
            code |= select(straddles, next << ((32u32 - shift) % 32), 0u32);
        }
        code & format.mask()
    }

    /// The bits, as an f32, of one value. The input must not be `aligned`.
    pub(crate) fn bits(&self, row: usize, col: usize) -> u32 {
        codec::decode(self.code(row, col), comptime![self.format])
    }

    /// The packed codes of `len` values of a row. `col` is a multiple of `len`, and lies in the
    /// row. Values past its end are zero codes. `len` values must fill whole words.
    pub fn load_packed(&self, row: usize, col: usize, #[comptime] len: usize) -> Array<u32> {
        let format = comptime![self.format];
        require_whole_words(len, format, "load_packed");
        if comptime![self.aligned && len > 0 && RUN % len != 0] {
            // Rows are only known to end on a run, so this load could reach into the next row.
            let piece = comptime![1usize << (len | RUN).trailing_zeros()];
            let count = comptime![words_for(piece, format)];
            let mut words = Array::<u32>::new(comptime![words_for(len, format)]);
            #[unroll]
            for i in 0..len / piece {
                if col + i * piece < self.cols {
                    let codes = self.load_piece(row, col + i * piece, piece);
                    copy::<u32>(&codes, 0usize, &mut words, i * count, count);
                }
            }
            words
        } else {
            self.load_piece(row, col, len)
        }
    }

    /// [`Input::load_packed`], where an `aligned` input's rows are known to be whole pieces of `len`.
    pub(crate) fn load_piece(&self, row: usize, col: usize, #[comptime] len: usize) -> Array<u32> {
        let format = comptime![self.format];
        let count = comptime![words_for(len, format)];
        if comptime![self.aligned] {
            self.words.read(word_of(self.index(row, col), format), count)
        } else {
            let mut words = Array::<u32>::new(count);
            #[unroll]
            for i in 0..len {
                let code = self.code(row, usize::min(col + i, self.cols - 1));
                put_code(&mut words, i, format.bits(), select(col + i < self.cols, code, 0u32));
            }
            words
        }
    }

    /// [`Input::load_packed`], or zero codes if not `present` or past the row's end.
    pub fn load_packed_if(
        &self,
        present: bool,
        row: usize,
        col: usize,
        #[comptime] len: usize,
    ) -> Array<u32> {
        let count = comptime![words_for(len, self.format)];
        let mut words = Array::<u32>::new(count);
        if present && col < self.cols {
            copy::<u32>(&self.load_packed(row, col, len), 0usize, &mut words, 0usize, count);
        }
        words
    }

    /// The values of `len` packed codes of this input.
    pub fn decode(&self, words: &Array<u32>, #[comptime] len: usize) -> Array<f32> {
        decode(words, len, comptime![self.format], comptime![self.target])
    }
}

/// The scales of a quantized tensor, looked up by the position of a value.
#[derive(CubeType, CubeLaunch)]
pub struct Scales {
    stored: Input,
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
    /// The bits of the f32 that multiplies the code at a row and column. A column past the end
    /// gets the last block's.
    pub fn bits(&self, row: usize, col: usize) -> u32 {
        let block = comptime![self.block];
        let stored = match block {
            Block::Tensor => self.stored.bits(0usize, 0usize),
            Block::Row => self.stored.bits(row, 0usize),
            Block::Tile { rows, cols } => {
                let (rows, cols) = comptime![(rows as usize, cols as usize)];
                let block_row = if rows == 1 {
                    row
                } else {
                    row / self.height * ((self.height + (rows - 1)) / rows)
                        + row % self.height / rows
                };
                self.stored.bits(block_row, usize::min(col / cols, self.stored.cols - 1))
            }
        };
        let floats = comptime![self.stored.target.floats()];
        if comptime![self.inverted] {
            block_scale(codec::ONE, stored, comptime![Some(Global::Divides)], floats)
        } else {
            block_scale(stored, global_bits(&self.global), comptime![self.convention], floats)
        }
    }

    /// [`Scales::bits`], as a float.
    pub fn at(&self, row: usize, col: usize) -> f32 {
        f32::from_bits(self.bits(row, col))
    }
}

/// The bits of a whole-tensor scale, or of 1 if there is none.
#[cube]
pub(crate) fn global_bits(global: &ComptimeOption<Input>) -> u32 {
    #[comptime]
    match global {
        ComptimeOption::Some(global) => global.bits(0usize, 0usize),
        ComptimeOption::None => codec::ONE.runtime(),
    }
}

/// The scale at a row and column, or 1 if there are none.
#[cube]
pub(crate) fn scale_or_one(scales: &ComptimeOption<Scales>, row: usize, col: usize) -> f32 {
    #[comptime]
    match scales {
        ComptimeOption::Some(scales) => scales.at(row, col),
        ComptimeOption::None => 1.0f32.runtime(),
    }
}
