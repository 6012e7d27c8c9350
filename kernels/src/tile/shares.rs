//! Which runs of a tile each unit loads.
//!
//! The units form a grid, which is laid over the tile again and again. So each of a unit's runs lies
//! at a comptime distance from its first, and that distance becomes part of an instruction.

use super::tiling::TileShape;
use crate::packing::RUN;
use crate::view::ViewType;
use cubecl::prelude::*;

/// The units across a row that make whole 32-byte sectors of every format.
const USUAL_ACROSS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Shares {
    pub shape: TileShape,
    /// The units across the grid: a power of two.
    across: usize,
    /// The adjacent runs that a unit takes. Two that share a scale load it once.
    pub runs_together: usize,
}

impl Shares {
    /// The grid that covers the tile in the fewest passes.
    pub fn new(shape: TileShape, kind: ViewType) -> Self {
        let width = kind.scales.and_then(|scales| scales.width);
        let units = shape.tiling.units();
        let pairs_runs =
            width.is_some_and(|width| width > RUN) && shape.cols.is_multiple_of(2 * RUN);
        let grids = (0..=units.ilog2()).flat_map(|log| {
            [1 + usize::from(pairs_runs), 1].map(|runs_together| Self {
                shape,
                across: 1 << log,
                runs_together,
            })
        });
        // A transposed tile is written down its columns, so its grid is as tall as can be.
        let usual = if shape.transposed { 1 } else { USUAL_ACROSS };
        let cost = |it: &Self| {
            (
                it.rows() * it.runs(),
                it.runs_together == 1,
                (it.across * it.runs_together).abs_diff(usual),
            )
        };
        grids.min_by_key(cost).expect("a cube has a unit")
    }

    /// The adjacent rows that a unit takes. Transposing pairs them up, to fill words.
    pub const fn rows_together(self) -> usize {
        if self.shape.transposed { 2 } else { 1 }
    }

    fn down(self) -> usize {
        self.shape.tiling.units() / self.across
    }

    fn grid_rows(self) -> usize {
        self.down() * self.rows_together()
    }

    fn grid_runs(self) -> usize {
        self.across * self.runs_together
    }

    /// The rows that each unit loads.
    pub fn rows(self) -> usize {
        self.shape.rows.div_ceil(self.grid_rows()).max(1) * self.rows_together()
    }

    /// The runs that it loads of each.
    pub fn runs(self) -> usize {
        (self.shape.cols / RUN).div_ceil(self.grid_runs()).max(1) * self.runs_together
    }

    /// How far a unit's row number `i` lies below its first.
    pub fn below(self, i: usize) -> usize {
        i / self.rows_together() * self.grid_rows() + i % self.rows_together()
    }

    /// How many columns its run number `j` lies past its first.
    pub fn past(self, j: usize) -> usize {
        (j / self.runs_together * self.grid_runs() + j % self.runs_together) * RUN
    }

    fn rows_all_exist(self, i: usize) -> bool {
        (i / self.rows_together() + 1) * self.grid_rows() <= self.shape.rows
    }

    fn runs_all_exist(self, j: usize) -> bool {
        (j / self.runs_together + 1) * self.grid_runs() * RUN <= self.shape.cols
    }
}

/// Where this unit's first run lies in the tile.
#[derive(CubeType)]
pub(super) struct Share {
    pub row: usize,
    pub col: usize,
    #[cube(comptime)]
    shares: Shares,
}

#[cube]
impl Share {
    pub fn new(#[comptime] shares: Shares) -> Share {
        let unit = UNIT_POS as usize;
        // Adjacent units take what is adjacent in shared memory.
        let (down, across) = if shares.shape.transposed {
            (unit % shares.down(), unit / shares.down())
        } else {
            (unit / shares.across, unit % shares.across)
        };
        Share {
            row: down * shares.rows_together(),
            col: across * (shares.runs_together * RUN),
            shares,
        }
    }

    /// The tile's row that is this unit's row number `i`.
    pub fn row(&self, #[comptime] i: usize) -> usize {
        self.row + comptime![self.shares.below(i)]
    }

    /// Whether this unit's row number `i` lies in the tile.
    pub fn has_row(&self, #[comptime] i: usize) -> bool {
        let shares = comptime![self.shares];
        (self.row(i) < shares.shape.rows) | shares.rows_all_exist(i)
    }

    /// Whether its run number `j` does.
    pub fn has_run(&self, #[comptime] j: usize) -> bool {
        let shares = comptime![self.shares];
        (self.col + shares.past(j) < shares.shape.cols) | shares.runs_all_exist(j)
    }
}
