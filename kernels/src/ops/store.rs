//! Copying codes into any layout, without touching a bit outside it. This is the slow way, for the
//! outputs that the other kernels cannot write in whole words.

use crate::packing::{put_code, word_group, words_for};
use crate::{Input, Words};
use cubecl::prelude::*;

/// The units of a cube of [`store()`].
pub const STORE_UNITS: usize = 128;

/// An axis of the values that are copied, with its stride on each side.
#[derive(CubeType, CubeLaunch, Clone)]
#[expand(derive(Clone))]
pub struct StoreAxis {
    size: usize,
    source_stride: usize,
    output_stride: usize,
}

/// The `count` values that [`store()`] writes. Each axis steps past all that the later ones cover.
#[derive(CubeType, CubeLaunch)]
pub struct Region {
    axes: Sequence<StoreAxis>,
    offset: usize,
    count: usize,
}

#[cube]
impl Region {
    /// The index in the output of the value with this number.
    fn index_of(&self, value: usize) -> usize {
        let rank = self.axes.len().comptime();
        let mut rest = value;
        let mut index = self.offset;
        #[unroll]
        for i in 0..rank {
            let axis = self.axes.index(comptime![rank - 1 - i]);
            index += rest % axis.size * axis.output_stride;
            rest /= axis.size;
        }
        index
    }

    /// Whether an index of the output is in the region, and an index of the source that is safe to
    /// read. If it is in the region, that is where its value comes from.
    fn source_of(&self, index: usize) -> (bool, usize) {
        let mut inside = index >= self.offset;
        let mut rest = usize::max(index, self.offset) - self.offset;
        let mut source = 0usize;
        #[unroll]
        for i in 0..self.axes.len() {
            let axis = self.axes.index(i);
            let digit = rest / axis.output_stride;
            inside = inside && digit < axis.size;
            rest -= digit * axis.output_stride;
            source += usize::min(digit, axis.size - 1) * axis.source_stride;
        }
        (inside && rest == 0, source)
    }
}

/// Copies from `source`, which is one row, to a region of `output`. Each unit takes one value. Of
/// the values that share words, the first one's unit writes them all, so no two units race.
#[cube(launch_unchecked, create_dummy_kernel)]
pub fn store(source: &Input, region: &Region, output: &mut Words) {
    let format = comptime![source.format];
    let group = comptime![word_group(format)];
    let words = comptime![words_for(group, format)];
    let value = CUBE_POS * STORE_UNITS + UNIT_POS as usize;
    if value < region.count {
        let own = region.index_of(value);
        let first = own / group * group;
        let mut codes = Array::<u32>::new(words);
        let mut masks = Array::<u32>::new(words);
        let mut leads = true;
        #[unroll]
        for slot in 0..group {
            let (inside, from) = region.source_of(first + slot);
            leads = leads && !(inside && first + slot < own);
            let mask = select(inside, comptime![format.mask()].runtime(), 0u32);
            put_code(&mut codes, slot, format.bits(), source.code(0usize, from) & mask);
            put_code(&mut masks, slot, format.bits(), mask);
        }
        #[unroll]
        for i in 0..words {
            if leads && masks[i] != 0 {
                let word = own / group * words + i;
                let kept = output.get(word) & !masks[i];
                output.set(word, kept | codes[i]);
            }
        }
    }
}
