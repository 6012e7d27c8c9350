//! What differs between the sequences of a batch: their lengths and their pages.

use crate::view::{IntView, IntViewMut, Scales, integer_or, scale_or_one};
use cubecl::prelude::*;

/// The words before the pages, in a row of [`Sequences::packed`].
pub const HEADER_WORDS: usize = 4;
/// The units of a cube of [`pack_sequences()`].
pub const PACK_UNITS: usize = 64;

/// The small inputs of attention.
#[derive(CubeType, CubeLaunch)]
pub struct Sequences {
    lengths: ComptimeOption<IntView>,
    query_lengths: ComptimeOption<IntView>,
    pages: ComptimeOption<IntView>,
    /// The whole-tensor scales of the keys and values, which are applied once to each result.
    key_scale: ComptimeOption<Scales>,
    value_scale: ComptimeOption<Scales>,
    /// All of the above in one buffer, in place of them. WebGPU may allow a kernel only seven buffers.
    packed: ComptimeOption<IntView>,
    /// The tokens that the cache has room for, in each sequence.
    pub capacity: usize,
    /// The queries that there is room for, in each sequence.
    pub queries: usize,
}

/// One sequence's numbers.
#[derive(CubeType)]
pub struct Header {
    pub length: usize,
    pub query_length: usize,
    pub key_scale: f32,
    pub value_scale: f32,
}

#[cube]
impl Sequences {
    pub fn header(&self, sequence: usize) -> Header {
        #[comptime]
        match &self.packed {
            ComptimeOption::Some(packed) => Header {
                length: packed.at(sequence, 0usize) as usize,
                query_length: packed.at(sequence, 1usize) as usize,
                key_scale: f32::from_bits(packed.at(sequence, 2usize)),
                value_scale: f32::from_bits(packed.at(sequence, 3usize)),
            },
            ComptimeOption::None => Header {
                length: integer_or(&self.lengths, 0usize, sequence, self.capacity),
                query_length: integer_or(&self.query_lengths, 0usize, sequence, self.queries),
                key_scale: scale_or_one(&self.key_scale, 0usize, 0usize),
                value_scale: scale_or_one(&self.value_scale, 0usize, 0usize),
            },
        }
    }

    /// The page that is number `index` of a sequence.
    pub fn page(&self, sequence: usize, index: usize) -> usize {
        #[comptime]
        match &self.packed {
            ComptimeOption::Some(packed) => packed.at(sequence, index + HEADER_WORDS) as usize,
            ComptimeOption::None => integer_or(&self.pages, sequence, index, 0usize),
        }
    }
}

/// Writes [`Sequences::packed`], a word for each unit.
#[cube(launch_unchecked, create_dummy_kernel)]
pub fn pack_sequences(sequences: &Sequences, packed: &mut IntViewMut) {
    let index = CUBE_POS * PACK_UNITS + UNIT_POS as usize;
    let (sequence, col) = (index / packed.view.cols, index % packed.view.cols);
    let header = sequences.header(sequence);
    let word = if col == 0 {
        header.length as u32
    } else if col == 1 {
        header.query_length as u32
    } else if col == 2 {
        header.key_scale.to_bits()
    } else if col == 3 {
        header.value_scale.to_bits()
    } else {
        sequences.page(sequence, col - HEADER_WORDS) as u32
    };
    packed.set(sequence, col, word);
}
