//! Dividing a batch of products between cubes.

use crate::tile::Work;
use crate::view::{Axis, Input, strided};
use cubecl::prelude::*;

/// Row tiles that sweep the weights together, so that both operands are reused from L2.
const ROW_TILES_TOGETHER: usize = 8;

/// The run-time shape of a batch of products, with K cut into slices.
#[derive(CubeType, CubeLaunch)]
pub struct Problem {
    m: usize,
    n: usize,
    k: usize,
    batches: usize,
    /// From a batch number to its first row of activations.
    x_batches: Sequence<Axis>,
    /// From a batch number to its first row of weights.
    w_batches: Sequence<Axis>,
    /// The length of a slice of K: a multiple of 256.
    slice_len: usize,
    /// The rows of activations, as a row of `u32`, that go in turn to each matrix of weights.
    groups: ComptimeOption<Input>,
    /// The tiles, times the slices.
    pub(super) cubes: usize,
}

/// The matrix of a batch or a group that holds some tile.
#[derive(CubeType)]
struct Matrix {
    /// The work that covers all of it.
    whole: Work,
    /// The tile's number in it.
    tile: usize,
}

/// Some adjacent outputs of one row.
#[derive(CubeType)]
pub(super) struct Piece {
    pub batch: usize,
    /// The row in its batch's matrix, and among the rows of all batches.
    pub row: usize,
    pub output_row: usize,
    pub col: usize,
}

#[cube]
impl Problem {
    /// This cube's work. Surplus cubes repeat the last one's, and write the same values.
    pub(super) fn work(&self, #[comptime] tile_m: usize, #[comptime] tile_n: usize) -> Work {
        let mut cursor = Cursor::start();
        self.work_of(usize::min(CUBE_POS, self.cubes - 1), &mut cursor, tile_m, tile_n)
    }

    /// The work with this number. Calls that share a cursor must come in rising order.
    pub(super) fn work_of(
        &self,
        number: usize,
        cursor: &mut Cursor,
        #[comptime] tile_m: usize,
        #[comptime] tile_n: usize,
    ) -> Work {
        let (slices, rows) = (self.slices(), self.rows());
        let (slice, tile) = (number % slices, number / slices);
        let across = (self.n + (tile_n - 1)) / tile_n;
        let matrix = self.matrix_of(tile, across, cursor, tile_m);
        let (whole, tile) = (matrix.whole, matrix.tile);

        let down = (whole.m + (tile_m - 1)) / tile_m;
        let first_row_tile = tile / (across * ROW_TILES_TOGETHER) * ROW_TILES_TOGETHER;
        let row_tiles =
            usize::max(usize::min(down, first_row_tile + ROW_TILES_TOGETHER), first_row_tile + 1)
                - first_row_tile;
        let within = tile - first_row_tile * across;
        // Groups leave spare tiles, which start past the last row and have no K.
        let exists = tile < down * across;
        let k_start = slice * self.slice_len;
        Work {
            m_start: select(
                exists,
                (first_row_tile + within % row_tiles) * tile_m,
                usize::max(whole.m, 1),
            ),
            n_start: select(exists, within / row_tiles * tile_n, 0usize),
            k_start,
            k_end: select(exists, usize::min(k_start + self.slice_len, whole.k_end), 0usize),
            m: usize::max(whole.m, 1),
            n: self.n,
            x_first: whole.x_first,
            w_first: whole.w_first,
            // Each slice has its own copy of the output.
            output_first: slice * rows + whole.output_first,
        }
    }

    /// The matrix that holds a tile.
    fn matrix_of(
        &self,
        tile: usize,
        across: usize,
        cursor: &mut Cursor,
        #[comptime] tile_m: usize,
    ) -> Matrix {
        #[comptime]
        match &self.groups {
            ComptimeOption::Some(sizes) => self.group(sizes, tile, across, cursor, tile_m),
            ComptimeOption::None => {
                let tiles = (self.m + (tile_m - 1)) / tile_m * across;
                Matrix { whole: self.whole(tile / tiles), tile: tile % tiles }
            }
        }
    }

    /// Moves the cursor on to the group that holds a tile.
    /// Rows that no group takes make one more, with no K.
    fn group(
        &self,
        sizes: &Input,
        tile: usize,
        across: usize,
        cursor: &mut Cursor,
        #[comptime] tile_m: usize,
    ) -> Matrix {
        let mut rows = self.group_rows(sizes, cursor.group, cursor.first_row);
        while cursor.group < sizes.cols
            && tile >= cursor.first_tile + (rows + (tile_m - 1)) / tile_m * across
        {
            cursor.group += 1;
            cursor.first_row += rows;
            cursor.first_tile += (rows + (tile_m - 1)) / tile_m * across;
            rows = self.group_rows(sizes, cursor.group, cursor.first_row);
        }
        // With no rows left, the last one is still safe to read.
        let first = usize::min(cursor.first_row, self.m - 1);
        let whole = Work {
            m_start: 0usize,
            n_start: 0usize,
            k_start: 0usize,
            k_end: select(cursor.group < sizes.cols, self.k, 0usize),
            m: rows,
            n: self.n,
            x_first: first,
            w_first: usize::min(cursor.group, sizes.cols - 1) * self.n,
            output_first: first,
        };
        Matrix { whole, tile: tile - cursor.first_tile }
    }

    fn group_rows(&self, sizes: &Input, group: usize, first_row: usize) -> usize {
        let size = sizes.code(0usize, usize::min(group, sizes.cols - 1)) as usize;
        usize::min(select(group < sizes.cols, size, self.m), self.m - first_row)
    }

    /// The work that covers the whole of one batch's matrix.
    pub(super) fn whole(&self, batch: usize) -> Work {
        Work {
            m_start: 0usize,
            n_start: 0usize,
            k_start: 0usize,
            k_end: self.k,
            m: self.m,
            n: self.n,
            x_first: strided(&self.x_batches, batch),
            w_first: strided(&self.w_batches, batch),
            output_first: batch * self.m,
        }
    }

    /// Piece number `number`, when each row of the output is cut into pieces of `len`.
    pub(super) fn piece(&self, number: usize, #[comptime] len: usize) -> Piece {
        let across = (self.n + (len - 1)) / len;
        let output_row = number / across;
        let (batch, row) = (output_row / self.m, output_row % self.m);
        Piece { batch, row, output_row, col: number % across * len }
    }

    /// The slices of K.
    pub(super) fn slices(&self) -> usize {
        (self.k + self.slice_len - 1) / self.slice_len
    }

    /// The rows of the output, over all batches.
    pub(super) fn rows(&self) -> usize {
        self.batches * self.m
    }
}

/// How far a walk through the groups has come.
#[derive(CubeType)]
pub(super) struct Cursor {
    group: usize,
    /// The rows, and the tiles, of all earlier groups.
    first_row: usize,
    first_tile: usize,
}

#[cube]
impl Cursor {
    /// A cursor at the first group. The result must be bound as mutable.
    pub fn start() -> Cursor {
        Cursor { group: 0usize, first_row: 0usize, first_tile: 0usize }
    }
}
