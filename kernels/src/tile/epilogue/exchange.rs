//! Regrouping a tile's outputs through shared memory, so that one unit holds each block.
//!
//! A block's scale depends on all of its values, which a matrix instruction leaves in many units.
//! The tile passes through shared memory a few rows at a time.

use super::sums::Pair;
use crate::isa::barrier::sync_first_units;
use crate::tile::{TileSize, Work};
use crate::view::{AnyViewMut, Run, Values};
use crate::{Words, require};
use cubecl::prelude::*;

/// The longest run that a unit is asked to hold beside its sums.
const LONGEST_RUN: usize = 64;

/// The comptime shape of the regrouping of one tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Exchange {
    tile: TileSize,
    units: usize,
    /// The shared memory that it may use, and the words of each access to that.
    words: usize,
    width: usize,
    whole_cube: bool,
}

impl Exchange {
    /// The most shared memory that an exchange takes for itself: 256 blocks of 32, with padding.
    pub const MAX_BYTES: usize = 34 * 1024;

    /// For a tile that `units` units hold, in new shared memory of at most `bytes`.
    pub fn new(tile: TileSize, units: usize, bytes: usize) -> Self {
        Self::reusing(tile, units, bytes.min(Self::MAX_BYTES) / 4, 2)
    }

    /// The same in `words` of shared memory that exists, and is accessed `width` words at a time.
    pub fn reusing(tile: TileSize, units: usize, words: usize, width: usize) -> Self {
        Self { tile, units, words, width, whole_cube: true }
    }

    /// The same in a cube on Hopper whose later units take no part.
    pub fn among_first_units(self) -> Self {
        Self { whole_cube: false, ..self }
    }

    /// Whether it can give each unit runs of `len` values.
    pub fn takes(self, len: usize) -> bool {
        len <= LONGEST_RUN
            && self.tile.cols.is_multiple_of(len)
            && self.row_words(len) <= self.words
    }

    /// The words that a pair takes: whole accesses.
    fn slot(self) -> usize {
        self.width.max(2)
    }

    /// A spare slot after each run puts the runs of adjacent units in different banks.
    fn run_words(self, len: usize) -> usize {
        (len / 2 + 1) * self.slot()
    }

    fn row_words(self, len: usize) -> usize {
        self.tile.cols.div_ceil(len) * self.run_words(len)
    }

    /// The rows that pass through together.
    fn rows(self, len: usize) -> usize {
        (1 << (self.words / self.row_words(len)).max(1).ilog2()).min(self.tile.rows)
    }
}

/// Shared memory for an exchange that reuses none.
#[cube]
pub(super) fn new_memory(#[comptime] exchange: Exchange, #[comptime] len: usize) -> Words {
    Words::shared(exchange.rows(len) * exchange.row_words(len), exchange.width)
}

#[cube]
fn barrier(#[comptime] exchange: Exchange) {
    if exchange.whole_cube {
        sync_cube();
    } else {
        sync_first_units(exchange.units);
    }
}

/// Writes a tile's finished values to a view, in the runs that the view takes.
#[cube]
pub(super) fn write_runs(
    view: &mut AnyViewMut,
    work: &Work,
    pairs: &Sequence<Pair>,
    memory: &mut Words,
    #[comptime] exchange: Exchange,
) {
    let len = comptime![view.writes.multiple];
    require(
        exchange.takes(len),
        comptime![format!(
            "a tile of {} columns cannot be regrouped into runs of {len}",
            exchange.tile.cols
        )],
    );
    let (rows, slot, across) = (exchange.rows(len), exchange.slot(), exchange.tile.cols / len);
    for top in range_stepped(0usize, exchange.tile.rows.runtime(), rows) {
        barrier(exchange);
        #[unroll]
        for i in 0..pairs.len() {
            let pair = pairs.index(i);
            if pair.down >= top && pair.down < top + rows {
                let mut words = Array::<u32>::new(slot);
                words[0] = pair.first.to_bits();
                words[1] = pair.second.to_bits();
                let run = (pair.down - top) * across + pair.across / len;
                memory.write(
                    run * exchange.run_words(len) + pair.across % len / 2 * slot,
                    &words,
                    slot,
                );
            }
        }
        barrier(exchange);
        for run in range_stepped(UNIT_POS as usize, rows * across, exchange.units) {
            let down = top + run / across;
            if down < exchange.tile.rows && work.m_start + down < work.m {
                let mut values = Values::zeros(len);
                #[unroll]
                for i in 0..len / 2 {
                    let words = memory.read(run * exchange.run_words(len) + i * slot, slot);
                    values.set(2 * i, f32::from_bits(words[0]));
                    values.set(2 * i + 1, f32::from_bits(words[1]));
                }
                let row = work.output_first + work.m_start + down;
                view.write(&Run::new(row, work.n_start / len + run % across, len), &values);
            }
        }
    }
}
