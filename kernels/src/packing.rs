//! Codes packed in words, element 0 in the lowest bits. FP6 codes straddle words.

use crate::require;
use cubecl::prelude::*;
use lowbit_formats::{DType, Format};

/// The values that a unit handles together: the fewest that fill whole words in every format.
pub const RUN: usize = 16;

/// The fewest values that fill whole words.
pub const fn word_group(format: Format) -> usize {
    32 >> format.bits().trailing_zeros()
}

/// The words that `len` values fill.
pub const fn words_for(len: usize, format: Format) -> usize {
    len * format.bits() as usize / 32
}

/// The widest access, in words, that `len` values divide into.
pub const fn access_width(len: usize, format: Format) -> usize {
    1 << (words_for(len, format) | 4).trailing_zeros()
}

/// Refuses a length, given to `function`, that does not fill whole words.
#[cube]
pub fn require_whole_words(
    #[comptime] len: usize,
    #[comptime] format: Format,
    #[comptime] function: &'static str,
) {
    let group = comptime![word_group(format)];
    require(
        comptime![len > 0 && len % group == 0],
        comptime![format!(
            "`{function}` takes whole words, so a positive multiple of {group} values of {}, not {len}",
            DType::from(format)
        )],
    );
}

/// The word at which the value with this index starts. `index * bits` could overflow.
#[cube]
pub fn word_of(index: usize, #[comptime] format: Format) -> usize {
    let group = comptime![word_group(format)];
    let words = comptime![words_for(group, format)];
    if words == 1 {
        index / group
    } else {
        index / group * words + index % group * (format.bits() as usize) / 32
    }
}

/// Field `index` of `bits` bits, in the low bits of the result. Later fields may lie above it.
#[cube]
pub fn code_at(words: &Array<u32>, #[comptime] index: usize, #[comptime] bits: u32) -> u32 {
    let word = index * bits as usize / 32;
    let shift = index as u32 * bits % 32;
    if shift + bits <= 32 {
        words[word] >> shift
    } else {
        (words[word] >> shift) | (words[word + 1] << (32 - shift))
    }
}

/// Code `index`, in the top bits of the result. Earlier codes may lie below it.
#[cube]
pub fn top_aligned(
    words: &Array<u32>,
    #[comptime] index: usize,
    #[comptime] format: Format,
) -> u32 {
    let end = index as u32 * format.bits() % 32 + format.bits();
    if end <= 32 {
        words[index * format.bits() as usize / 32] << (32 - end)
    } else {
        code_at(words, index, format.bits()) << (32 - format.bits())
    }
}

/// Writes field `index`, whose bits are still zero. `code` must have no bits above the field.
#[cube]
pub fn put_code(
    words: &mut Array<u32>,
    #[comptime] index: usize,
    #[comptime] bits: u32,
    code: u32,
) {
    let word = index * bits as usize / 32;
    let shift = index as u32 * bits % 32;
    words[word] |= code << shift;
    if shift + bits > 32 {
        words[word + 1] |= code >> (32 - shift);
    }
}

/// Copies `len` items between arrays in registers.
#[cube]
pub fn copy<T: CubePrimitive>(
    from: &Array<T>,
    #[comptime] from_start: usize,
    to: &mut Array<T>,
    #[comptime] to_start: usize,
    #[comptime] len: usize,
) {
    #[unroll]
    for i in 0..len {
        to[to_start + i] = from[from_start + i];
    }
}

/// `len` items of an array in registers, from `start` on.
#[cube]
pub fn part<T: CubePrimitive>(
    from: &Array<T>,
    #[comptime] start: usize,
    #[comptime] len: usize,
) -> Array<T> {
    let mut items = Array::<T>::new(len);
    copy::<T>(from, start, &mut items, 0usize, len);
    items
}
