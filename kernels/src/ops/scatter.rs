//! Writing new rows to their places in a cache, and quantizing them on the way.

use crate::isa::team::{Fold, reduce};
use crate::packing::RUN;
use crate::view::{AnyView, AnyViewMut, IntView, Run, Values, integer_or};
use cubecl::prelude::*;
use lowbit_formats::codec::NAN;

/// The units of a cube of [`scatter_rows()`].
pub const SCATTER_UNITS: usize = 128;

/// The position of a sequence's new row number `index`, when its last `count` tokens of `length` are
/// new. For a row that has no position, it is `capacity` or more.
#[cube]
pub fn position_of(index: usize, count: usize, length: usize, capacity: usize) -> usize {
    let from_end = count - usize::min(index, count);
    select(from_end > 0 && from_end <= length, length - usize::min(from_end, length), capacity)
}

/// Whether a sequence's count is more than its length or than the rows that were given. Then some row
/// would be lost unseen, so the others are written as NaN.
#[cube]
pub fn is_miscounted(count: usize, length: usize, given: usize) -> bool {
    count > length || count > given
}

/// Where new rows `[B, H, t]` go among the rows `[pages, H, page_size]` of a cache.
#[derive(CubeType, CubeLaunch)]
pub struct Places {
    lengths: ComptimeOption<IntView>,
    counts: ComptimeOption<IntView>,
    table: ComptimeOption<IntView>,
    /// The length of every sequence, if there are no `lengths`.
    length: usize,
    heads: usize,
    /// t: the rows that are given for each head.
    given: usize,
    pages: usize,
    page_size: usize,
    /// The tokens that each sequence has room for.
    capacity: usize,
}

/// Where one new row goes.
#[derive(CubeType)]
struct Place {
    /// Its row of the cache, or the first row past the cache.
    row: usize,
    /// The bits of NaN if it is written as that, and else zero.
    poison: u32,
}

#[cube]
impl Places {
    fn of(&self, row: usize, exists: bool) -> Place {
        let (index, line) = (row % self.given, row / self.given);
        let (head, sequence) = (line % self.heads, line / self.heads);
        let length = integer_or(&self.lengths, 0usize, sequence, self.length);
        let count = integer_or(&self.counts, 0usize, sequence, self.given);
        let position = position_of(index, count, length, self.capacity);
        let page = integer_or(&self.table, sequence, position / self.page_size, sequence);
        let inside = exists && position < self.capacity && page < self.pages;
        let row = (page * self.heads + head) * self.page_size + position % self.page_size;
        Place {
            row: select(inside, row, self.pages * self.heads * self.page_size),
            poison: select(is_miscounted(count, length, self.given), NAN, 0u32),
        }
    }
}

/// How the values that share a new scale are dealt out to units.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Teams {
    /// The units that share a block.
    pub units: usize,
    /// Whether a block has more runs than that. Its values are then read twice, the second time from cache.
    pub loops: bool,
}

#[cube]
fn read(rows: &AnyView, run: &Run, poison: u32) -> Values {
    rows.read(run).map(|value| f32::from_bits(value.to_bits() | poison))
}

/// Writes a block of `runs` runs in each team. Where no scale is written, a block is one run.
#[cube(launch_unchecked, create_dummy_kernel)]
pub fn scatter_rows(
    rows: &AnyView,
    places: &Places,
    cache: &mut AnyViewMut,
    runs: usize,
    #[comptime] teams: Teams,
) {
    let target = comptime![rows.codes.target];
    let (block, lane) = (ABSOLUTE_POS / teams.units, ABSOLUTE_POS % teams.units);
    let across = (rows.cols + (runs * RUN - 1)) / (runs * RUN);
    let (row, first) = (block / across, block % across * runs);
    let place = places.of(row, row < rows.rows);
    if teams.loops {
        let mut mine = 0u32;
        for number in range_stepped(first + lane, first + runs, teams.units) {
            mine =
                u32::max(mine, read(rows, &Run::new(row, number, RUN), place.poison).amax(target));
        }
        let amax = reduce(mine, Fold::Max, teams.units, SCATTER_UNITS, target);
        for number in range_stepped(first + lane, first + runs, teams.units) {
            let run = Run::new(row, number, RUN);
            cache.write_part(&run.in_row(place.row), &read(rows, &run, place.poison), amax);
        }
    } else {
        // A team has spare units only if its block is a whole row, so their runs lie past the row's end.
        let run = Run::new(row, first + lane, RUN);
        let values = read(rows, &run, place.poison);
        let amax = reduce(values.amax(target), Fold::Max, teams.units, SCATTER_UNITS, target);
        cache.write_part(&run.in_row(place.row), &values, amax);
    }
}
