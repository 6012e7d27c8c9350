//! How the units of a cube share a tile.
//!
//! A few lanes share each row, and take its columns in turns of a *chunk*. With four lanes and chunks
//! of eight, lane 1 holds columns 8 to 15, 40 to 47, and so on. Every chip's matrix instruction can
//! read its left operand in this layout and give its result in it too, so that one product's result
//! feeds the next without leaving the registers.

use super::staged::Storage;
use crate::isa::Target;
use crate::isa::mma::{Mma, lane_group, lane_row};
use cubecl::prelude::*;
use lowbit_formats::Format;

/// Every side of a tile is a multiple of this, which is the side of a matrix instruction.
pub(super) const SIDE: usize = 16;
/// The lanes that share a row where there is no matrix instruction.
const PLAIN_LANES: usize = 8;
/// The values along the sum that one step takes there.
pub(super) const PLAIN_STEP: usize = 8;

/// Why a cube cannot hold tiles of some height.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a tile has 16, 32, 64 or 128 rows, not {0}")]
pub struct TilingError(usize);

/// The comptime layout of a cube's [`Tile`](super::Tile)s, which all have the same number of rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// The chip.
    pub(super) target: Target,
    pub(super) mma: Option<Mma>,
    rows: usize,
}

impl Tiling {
    /// Tiles of `rows` rows, multiplied by the chip's bf16 instruction or else in f32. Wider values
    /// are split into several bf16 terms, so no operand is rounded.
    ///
    /// # Errors
    /// If `rows` is not 16, 32, 64 or 128.
    pub fn new(target: Target, rows: usize) -> Result<Self, TilingError> {
        // A model of an instruction takes so many loop iterations that a kernel would soon run out.
        let mma = target.mma(Format::BF16, Format::BF16).filter(|_| target.is_native());
        matches!(rows, 16 | 32 | 64 | 128)
            .then_some(Self { target, mma, rows })
            .ok_or(TilingError(rows))
    }

    /// The same on the chip's f16 instruction, which is faster when every operand is plain f16.
    pub fn in_f16(self) -> Self {
        Self { mma: self.mma.and(self.target.mma(Format::F16, Format::F16)), ..self }
    }

    /// The same with no matrix instruction.
    pub fn in_f32(self) -> Self {
        Self { mma: None, ..self }
    }

    /// Whether the f16 instruction is used.
    pub fn is_in_f16(self) -> bool {
        self.mma.is_some_and(|mma| mma.x == Format::F16)
    }

    /// The shared memory that each call to [`row_max`](super::Tile::row_max) or `row_sum` may take.
    pub fn reduction_bytes(self) -> usize {
        let shuffles = self.lanes() * self.lane_stride() <= self.target.plane_width();
        if shuffles { 0 } else { 2 * 4 * self.unit_rows() * self.units() }
    }

    /// The shared memory that [`mma_tile_into`](super::mma_tile_into()) takes, for a left operand
    /// that is `cols` wide.
    pub fn left_bytes(self, cols: usize) -> usize {
        self.mma.map_or(Storage::of_tile(self.shape(self.rows, cols)).bytes(), |_| 0)
    }

    /// The loop iterations that each unit runs in a product over `depth` columns. See
    /// [`Target::max_iterations`].
    pub fn iterations(self, depth: usize) -> usize {
        self.mma.map_or(depth / PLAIN_STEP + 1, |_| 0)
    }

    /// The chip.
    pub const fn target(self) -> Target {
        self.target
    }

    /// The matrix instruction, if one is used.
    pub const fn instruction(self) -> Option<Mma> {
        self.mma
    }

    /// The rows of a tile in registers.
    pub const fn rows(self) -> usize {
        self.rows
    }

    /// The units that a cube must have.
    pub fn units(self) -> usize {
        self.rows / self.unit_rows() * self.lanes()
    }

    /// The shape of a tile to stage. Both sides are multiples of 16.
    pub const fn shape(self, rows: usize, cols: usize) -> TileShape {
        TileShape { tiling: self, rows, cols, transposed: false }
    }

    /// The adjacent columns that a unit holds of a tile `cols` wide. A view that takes multiples of
    /// this is stored straight from the registers.
    pub fn chunk(self, cols: usize) -> usize {
        match self.mma {
            _ if cols == 1 => 1,
            Some(_) if self.unit_cols(cols).is_multiple_of(8) => 8,
            Some(_) => 4,
            None => 2,
        }
    }

    pub(super) fn has_instruction(self) -> bool {
        self.mma.is_some()
    }

    pub(super) fn mma(self) -> Mma {
        self.mma.expect("the caller asked whether there is an instruction")
    }

    /// The units that share a row.
    pub(super) fn lanes(self) -> usize {
        self.mma.map_or(PLAIN_LANES, Mma::groups)
    }

    /// How far apart those units are.
    pub(super) fn lane_stride(self) -> usize {
        self.mma.map_or(1, Mma::group_stride)
    }

    /// The rows that a unit holds values of.
    pub(super) fn unit_rows(self) -> usize {
        match (self.mma, self.rows) {
            // Past 64 rows, each wave takes two instructions' worth and reads the right operand once.
            (Some(mma), rows) => mma.band_rows() * (rows / 64).max(1),
            (None, 16) => 2,
            (None, _) => 4,
        }
    }

    /// The columns that a unit holds of each of its rows. A single column is held by all the row's lanes.
    pub(super) fn unit_cols(self, cols: usize) -> usize {
        (cols / self.lanes()).max(1)
    }

    /// How far a unit's column number `j` lies past its first, in a tile `cols` wide.
    pub(super) fn col_distance(self, j: usize, cols: usize) -> usize {
        let chunk = self.chunk(cols);
        j / chunk * (chunk * self.lanes()) + j % chunk
    }

    /// The distance between a unit's rows.
    pub(super) fn row_stride(self) -> usize {
        self.mma.map_or(self.rows / self.unit_rows(), Mma::strip)
    }
}

/// The comptime shape of a tile of a view, and which way round it is staged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TileShape {
    pub(super) tiling: Tiling,
    pub(super) rows: usize,
    pub(super) cols: usize,
    pub(super) transposed: bool,
}

impl TileShape {
    /// The same tile, staged with its rows as columns. A product then sums over the view's rows.
    pub const fn transposed(self) -> Self {
        Self { transposed: true, ..self }
    }

    /// The rows of the staged operand.
    pub(super) const fn height(self) -> usize {
        if self.transposed { self.cols } else { self.rows }
    }

    /// The columns of the staged operand, which a product sums over.
    pub(super) const fn depth(self) -> usize {
        if self.transposed { self.rows } else { self.cols }
    }
}

/// Which of its row's lanes this unit is.
#[cube]
pub(super) fn lane(#[comptime] tiling: Tiling) -> usize {
    if tiling.has_instruction() {
        lane_group(tiling.mma())
    } else {
        UNIT_POS as usize % PLAIN_LANES
    }
}

/// The tile's row that is this unit's row number `i`.
#[cube]
pub(super) fn unit_row(#[comptime] i: usize, #[comptime] tiling: Tiling) -> usize {
    let first = if tiling.has_instruction() {
        let mma = tiling.mma();
        UNIT_POS as usize / mma.wave() * (tiling.unit_rows() * mma.strip()) + lane_row(mma)
    } else {
        UNIT_POS as usize / PLAIN_LANES
    };
    first + i * tiling.row_stride()
}

/// The first column that a lane holds of a tile `cols` wide.
#[cube]
pub(super) fn first_col(lane: usize, #[comptime] cols: usize, #[comptime] tiling: Tiling) -> usize {
    if cols == 1 { 0usize.runtime() } else { lane * tiling.chunk(cols) }
}
