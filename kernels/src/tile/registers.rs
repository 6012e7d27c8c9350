//! A tile of f32 values in registers, and arithmetic on it.

use super::tiling::{SIDE, Tiling, first_col, lane, unit_row};
use crate::isa::team::{Fold, reduce_strided};
use crate::require;
use crate::requirement::require_cube_of;
use crate::view::{Float, Values, ValuesExpand};
use cubecl::{prelude::*, unexpanded};

/// A row or column number while a kernel is being compiled. Closures in `#[cube]` code take these.
pub type Index = NativeExpand<usize>;

/// A matrix of f32 values, spread over the registers of a cube. It has its [`Tiling`]'s rows.
///
/// A tile with one column holds a value for each row, such as a maximum or a sum.
#[derive(CubeType)]
pub struct Tile {
    /// This unit's values, row after row.
    pub(super) values: Values,
    #[cube(comptime)]
    pub(super) cols: usize,
    #[cube(comptime)]
    pub(super) tiling: Tiling,
}

#[cube]
impl Tile {
    /// A tile of zeros. `cols` is 1 or a multiple of 16.
    pub fn zeros(#[comptime] cols: usize, #[comptime] tiling: Tiling) -> Tile {
        require(
            comptime![cols == 1 || cols > 0 && cols.is_multiple_of(SIDE)],
            comptime![format!("a tile has one column or a multiple of {SIDE}, not {cols}")],
        );
        check_units(tiling);
        Tile { values: Values::zeros(tiling.unit_rows() * tiling.unit_cols(cols)), cols, tiling }
    }

    /// A tile in which every value is `value`.
    pub fn filled(value: f32, #[comptime] cols: usize, #[comptime] tiling: Tiling) -> Tile {
        Tile::zeros(cols, tiling).map(|_zero| value)
    }

    /// Replaces every value. A variable that a loop changes needs this, since `=` takes only scalars.
    pub fn assign(&mut self, other: &Tile) {
        self.values.assign(&other.values);
    }

    /// The largest value of each row. NaN may be passed over.
    pub fn row_max(&self) -> Tile {
        self.fold_rows(Fold::MaxF32)
    }

    /// The sum of each row, in the same order on every run.
    pub fn row_sum(&self) -> Tile {
        self.fold_rows(Fold::Sum)
    }

    fn fold_rows(&self, #[comptime] fold: Fold) -> Tile {
        let (tiling, cols) = comptime![(self.tiling, self.cols)];
        let rows = tiling.unit_rows();
        let mut bits = Array::<u32>::new(rows);
        #[unroll]
        for i in 0..rows {
            let mut folded = self.get(i, 0usize);
            #[unroll]
            for j in 1..tiling.unit_cols(cols) {
                folded = if comptime![fold == Fold::Sum] {
                    folded + self.get(i, j)
                } else {
                    f32::max(folded, self.get(i, j))
                };
            }
            bits[i] = folded.to_bits();
        }
        if cols > 1 {
            let (team, stride) = (tiling.lanes(), tiling.lane_stride());
            reduce_strided(&mut bits, rows, fold, team, stride, tiling.units(), tiling.target);
        }
        let mut result = Tile::zeros(1usize, tiling);
        #[unroll]
        for i in 0..rows {
            result.values.set(i, f32::from_bits(bits[i]));
        }
        result
    }

    /// This unit's value in its row number `i` and column number `j`. One column serves for all.
    pub(super) fn get(&self, #[comptime] i: usize, #[comptime] j: usize) -> f32 {
        let across = comptime![self.tiling.unit_cols(self.cols)];
        self.values.get(i * across + j % across)
    }

    pub(super) fn set(&mut self, #[comptime] i: usize, #[comptime] j: usize, value: f32) {
        self.values.set(i * comptime![self.tiling.unit_cols(self.cols)] + j, value);
    }

    /// The tile's column that is this unit's column number `j`.
    pub(super) fn col(&self, #[comptime] j: usize) -> usize {
        let (tiling, cols) = comptime![(self.tiling, self.cols)];
        first_col(lane(tiling), cols, tiling) + tiling.col_distance(j, cols)
    }
}

/// With any other number of units, some values would belong to none.
#[cube]
pub(super) fn check_units(#[comptime] tiling: Tiling) {
    require_cube_of(tiling.units(), "Tiling");
}

// `#[cube]` cannot declare a function that takes a closure, so these have their two halves written out.
#[allow(unused_variables)]
impl Tile {
    /// `f` of each value.
    pub fn map(&self, f: impl Fn(f32) -> f32) -> Tile {
        unexpanded!()
    }

    /// `f(row, col, value)` of each value, with its row and column in the tile.
    pub fn map_indexed(&self, f: impl Fn(usize, usize, f32) -> f32) -> Tile {
        unexpanded!()
    }

    /// `f` of each value and the one at the same place in `other`. If `other` has one column, that
    /// serves for every column.
    pub fn zip(&self, other: &Tile, f: impl Fn(f32, f32) -> f32) -> Tile {
        unexpanded!()
    }

    /// [`Tile::zip`], in place.
    pub fn update(&mut self, other: &Tile, f: impl Fn(f32, f32) -> f32) {
        unexpanded!()
    }
}

impl TileExpand {
    /// A tile of this shape, built by `value` from this unit's row and column numbers.
    fn build(&self, scope: &Scope, value: impl Fn(usize, usize) -> Float) -> Self {
        let across = self.tiling.unit_cols(self.cols);
        let values = ValuesExpand::build(scope, self.values.len, |i| value(i / across, i % across));
        Self { values, cols: self.cols, tiling: self.tiling }
    }

    pub fn __expand_map_method(&self, scope: &Scope, f: impl Fn(&Scope, Float) -> Float) -> Self {
        self.build(scope, |i, j| f(scope, self.__expand_get_method(scope, i, j)))
    }

    pub fn __expand_map_indexed_method(
        &self,
        scope: &Scope,
        f: impl Fn(&Scope, Index, Index, Float) -> Float,
    ) -> Self {
        let rows = self.unit_rows(scope);
        let cols =
            (0..self.tiling.unit_cols(self.cols)).map(|j| self.__expand_col_method(scope, j));
        let cols: Vec<_> = cols.collect();
        self.build(scope, |i, j| f(scope, rows[i], cols[j], self.__expand_get_method(scope, i, j)))
    }

    pub fn __expand_zip_method(
        &self,
        scope: &Scope,
        other: &Self,
        f: impl Fn(&Scope, Float, Float) -> Float,
    ) -> Self {
        let rule = format!(
            "a tile of {} columns is zipped with as many or with one, not {}, under one tiling",
            self.cols, other.cols
        );
        require::expand(
            scope,
            [1, self.cols].contains(&other.cols) && self.tiling == other.tiling,
            rule,
        );
        self.build(scope, |i, j| {
            f(scope, self.__expand_get_method(scope, i, j), other.__expand_get_method(scope, i, j))
        })
    }

    pub fn __expand_update_method(
        &mut self,
        scope: &Scope,
        other: &Self,
        f: impl Fn(&Scope, Float, Float) -> Float,
    ) {
        let updated = self.__expand_zip_method(scope, other, f);
        self.__expand_assign_method(scope, &updated);
    }

    /// The tile's rows that this unit holds.
    pub(super) fn unit_rows(&self, scope: &Scope) -> Vec<Index> {
        (0..self.tiling.unit_rows()).map(|i| unit_row::expand(scope, i, self.tiling)).collect()
    }
}
