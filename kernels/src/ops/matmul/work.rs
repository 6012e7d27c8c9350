//! Which part of a product a cube computes.

use crate::input::{Axis, scale_or_one, strided};
use crate::{Input, Scales};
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

/// One cube's tile of the output, and its slice of K.
#[derive(CubeType)]
pub(super) struct Work {
    /// The tile's first row and column in its matrix.
    pub m_start: usize,
    pub n_start: usize,
    pub k_start: usize,
    pub k_end: usize,
    pub m: usize,
    pub n: usize,
    x_first: usize,
    w_first: usize,
    /// The output row of the matrix's first. Each slice has its own copy of the output.
    pub output_first: usize,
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
        let (slices, rows) = self.slices();
        let (slice, tile) = (number % slices, number / slices);
        let across = (self.n + (tile_n - 1)) / tile_n;
        let (whole, tile) = self.matrix_of(tile, across, cursor, tile_m);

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
            output_first: slice * rows + whole.output_first,
        }
    }

    /// The work of the matrix that holds a tile, and the tile's number in it.
    fn matrix_of(
        &self,
        tile: usize,
        across: usize,
        cursor: &mut Cursor,
        #[comptime] tile_m: usize,
    ) -> (Work, usize) {
        #[comptime]
        match &self.groups {
            ComptimeOption::Some(sizes) => self.group(sizes, tile, across, cursor, tile_m),
            ComptimeOption::None => {
                let tiles = (self.m + (tile_m - 1)) / tile_m * across;
                (self.whole(tile / tiles), tile % tiles)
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
    ) -> (Work, usize) {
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
        (whole, tile - cursor.first_tile)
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

    /// The batch, row and first column of output pair number `pair`, and whether it exists.
    pub(super) fn pair(&self, pair: usize) -> (usize, usize, usize, bool) {
        let across = (self.n + 1) / 2;
        let row = pair / across;
        (row / self.m, row % self.m, pair % across * 2, row < self.batches * self.m)
    }

    /// The slices of K, and the output rows of each.
    pub(super) fn slices(&self) -> (usize, usize) {
        ((self.k + self.slice_len - 1) / self.slice_len, self.batches * self.m)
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

/// Which operand of a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Role {
    Activations,
    Weights,
}

#[cube]
impl Work {
    /// The operand's row for row `offset` of the tile. Past the edge it is the last row, whose
    /// products are computed again and dropped.
    pub fn row(&self, #[comptime] role: Role, offset: usize) -> usize {
        match role {
            Role::Activations => self.x_first + usize::min(self.m_start + offset, self.m - 1),
            Role::Weights => self.w_first + usize::min(self.n_start + offset, self.n - 1),
        }
    }
}

/// An operand: aligned rows of codes, and their scales if those change along K.
#[derive(CubeType, CubeLaunch)]
pub struct Operand {
    pub(super) codes: Input,
    pub(super) scales: ComptimeOption<Scales>,
}

#[cube]
impl Operand {
    /// The scale at a row and column, or 1.
    pub(super) fn scale(&self, row: usize, col: usize) -> f32 {
        scale_or_one(&self.scales, row, col)
    }

    /// The scaled values of `len` packed codes, which came from a row and column.
    pub(super) fn values(
        &self,
        words: &Array<u32>,
        row: usize,
        col: usize,
        #[comptime] len: usize,
    ) -> Array<f32> {
        let mut values = self.codes.decode(words, len);
        if self.scales.is_some().comptime() {
            let scale = self.scale(row, col);
            #[unroll]
            for i in 0..len {
                values[i] *= scale;
            }
        }
        values
    }
}
