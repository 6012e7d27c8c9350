//! Reading a strided tensor of packed elements.

use crate::isa::{Target, convert::decode};
use crate::packing::{RUN, copy, put_code, require_whole_words, word_of, words_for};
use crate::{Words, require};
use cubecl::prelude::*;
use lowbit_formats::{Format, codec};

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
    /// Its memory.
    pub words: Words,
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
    pub aligned: bool,
    /// The chip.
    #[cube(comptime)]
    pub target: Target,
}

/// What [`Input::locate`] gives.
#[derive(CubeType)]
pub struct Located {
    row: usize,
    col: usize,
    word: usize,
}

#[cube]
impl Input {
    /// The index in the buffer of a value.
    pub fn index(&self, row: usize, col: usize) -> usize {
        let along = if comptime![self.aligned] { col } else { col * self.col_stride };
        self.offset + strided(&self.row_axes, row) + along
    }

    /// The code of one value.
    pub fn code(&self, row: usize, col: usize) -> u32 {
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

    /// Replaces the code of one value. Unless a code is a whole word, the memory must be atomic.
    pub(super) fn set_code(&mut self, row: usize, col: usize, code: u32) {
        let format = comptime![self.format];
        let index = self.index(row, col);
        let (word, shift) = (word_of(index, format), (index % 32) as u32 * format.bits() % 32);
        if format.bits() == 32 {
            self.words.set(word, code);
        } else {
            self.words.replace_bits(word, format.mask().runtime() << shift, code << shift);
            if 32 % format.bits() != 0 {
                if shift + format.bits() > 32 {
                    let written = 32u32 - shift;
                    let mask = format.mask().runtime() >> written;
                    self.words.replace_bits(word + 1, mask, code >> written);
                }
            }
        }
    }

    /// The bits, as an f32, of one value.
    pub fn bits(&self, row: usize, col: usize) -> u32 {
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
    pub fn load_piece(&self, row: usize, col: usize, #[comptime] len: usize) -> Array<u32> {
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

    /// The place of a run, for [`Input::load_past`] to count from.
    pub fn locate(&self, row: usize, col: usize) -> Located {
        Located { row, col, word: word_of(self.index(row, col), comptime![self.format]) }
    }

    /// The packed codes of the run that starts `cols` columns past a place, and lies in its row.
    /// Being comptime, that distance becomes part of the instruction.
    pub fn load_past(&self, place: &Located, #[comptime] cols: usize) -> Array<u32> {
        let format = comptime![self.format];
        require(
            cols % RUN == 0,
            comptime![format!("`load_past` goes by whole runs, not {cols} columns")],
        );
        if comptime![self.aligned] {
            let (past, count) = comptime![(words_for(cols, format), words_for(RUN, format))];
            self.words.read_past(place.word, past, count)
        } else {
            self.load_packed(place.row, place.col + cols, RUN)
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
