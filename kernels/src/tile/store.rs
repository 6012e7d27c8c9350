//! Writing a tile to a view.

use super::registers::{Index, Tile, TileExpand};
use super::tiling::{Tiling, lane, unit_row};
use crate::packing::part;
use crate::require;
use crate::view::{AnyViewMut, AnyViewMutExpand, Run, Values};
use cubecl::{prelude::*, unexpanded};

#[cube]
impl AnyViewMut {
    /// The tile `(i, j)` that this cube computes, when the view is cut into tiles `cols` wide and
    /// each cube takes one. A surplus cube's lies outside the view.
    pub fn tile_of_cube(&self, #[comptime] cols: usize) -> (usize, usize) {
        let across = usize::max((self.view.cols + (cols - 1)) / cols, 1usize);
        (CUBE_POS / across, CUBE_POS % across)
    }

    /// Writes `tile` as tile `(i, j)`, counted in tiles. What lies outside the view is dropped. In a
    /// quantized view, the tile must be whole blocks wide.
    pub fn store(&mut self, i: usize, j: usize, tile: &Tile) {
        let rows = comptime![tile.tiling.rows()];
        self.store_rows(j, tile, |row| i * rows + row);
    }

    /// Writes this unit's row number `i` of a tile to a row of the view.
    #[allow(dead_code, reason = "only its expansion is called")]
    fn store_row(&mut self, row: usize, j: usize, tile: &Tile, #[comptime] i: usize) {
        let (tiling, cols) = comptime![(tile.tiling, tile.cols)];
        let (chunk, across) = (tiling.chunk(cols), tiling.unit_cols(cols));
        #[unroll]
        for first in range_stepped(0usize, across, chunk) {
            let array = part::<f32>(&tile.values.array, i * across + first, chunk);
            // Every lane of a row holds a single column, so one speaks for all.
            if (lane(tiling) == 0) | (cols > 1) {
                let run = Run::new(row, (j * cols + tile.col(first)) / chunk, chunk);
                self.write(&run, &Values { array, len: chunk });
            }
        }
    }

    /// The same for a view whose writes are longer than a chunk. The lanes of each row exchange
    /// their values through `shared`, and each takes whole runs.
    #[allow(dead_code, reason = "only its expansion is called")]
    fn regroup_row(
        &mut self,
        row: usize,
        j: usize,
        tile: &Tile,
        #[comptime] i: usize,
        shared: &mut Shared<[f32]>,
    ) {
        let (tiling, cols, len) = comptime![(tile.tiling, tile.cols, self.writes.multiple)];
        require(
            cols % len == 0,
            comptime![format!(
                "this view takes tiles whose width is a multiple of {len}, not {cols}: that is a quantized view's block, and a plain view takes any width with `Writing::BY_VALUE`"
            )],
        );
        let start = row_slot(tiling) * (cols + 1);
        sync_cube();
        #[unroll]
        for col in 0..tiling.unit_cols(cols) {
            shared[start + tile.col(col)] = tile.get(i, col);
        }
        sync_cube();
        for run in range_stepped(lane(tiling), cols / len, tiling.lanes()) {
            let mut values = Values::zeros(len);
            #[unroll]
            for col in 0..len {
                values.set(col, shared[start + run * len + col]);
            }
            self.write(&Run::new(row, j * (cols / len) + run, len), &values);
        }
    }
}

/// The number of this unit's group of lanes, among those of the cube.
#[cube]
fn row_slot(#[comptime] tiling: Tiling) -> usize {
    let (row, stride) = (unit_row(0usize, tiling), tiling.row_stride());
    row / (stride * tiling.unit_rows()) * stride + row % stride
}

/// One row for each group of lanes. An odd pitch keeps them in different banks.
#[cube]
fn regrouping_memory(#[comptime] cols: usize, #[comptime] tiling: Tiling) -> Shared<[f32]> {
    Shared::<[f32]>::new_slice(tiling.units() / tiling.lanes() * (cols + 1))
}

// `#[cube]` cannot declare a function that takes a closure, so this has its two halves written out.
impl AnyViewMut {
    /// [`AnyViewMut::store`], where `row_of` gives the view's row for each row of the tile, or
    /// [`NO_ROW`](super::NO_ROW).
    #[allow(unused_variables)]
    pub fn store_rows(&mut self, j: usize, tile: &Tile, row_of: impl Fn(usize) -> usize) {
        unexpanded!()
    }
}

impl AnyViewMutExpand {
    pub fn __expand_store_rows_method(
        &mut self,
        scope: &Scope,
        j: Index,
        tile: &TileExpand,
        row_of: impl Fn(&Scope, Index) -> Index,
    ) {
        let direct = tile.tiling.chunk(tile.cols).is_multiple_of(self.writes.multiple);
        let mut shared =
            (!direct).then(|| regrouping_memory::expand(scope, tile.cols, tile.tiling));
        for (i, row) in tile.unit_rows(scope).into_iter().enumerate() {
            let row = row_of(scope, row);
            match &mut shared {
                Some(shared) => self.__expand_regroup_row_method(scope, row, j, tile, i, shared),
                None => self.__expand_store_row_method(scope, row, j, tile, i),
            }
        }
    }
}
