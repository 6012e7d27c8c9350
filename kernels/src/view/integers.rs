//! Views of integers, such as lengths, indices and page tables.

use crate::Input;
use cubecl::prelude::*;

/// A tensor of `u32` or `u8` that a kernel reads, as rows. A tensor with one axis is one row.
#[derive(CubeType, CubeLaunch)]
pub struct IntView {
    codes: Input,
    /// The number of rows.
    pub rows: usize,
    /// The number of columns.
    pub cols: usize,
}

#[cube]
impl IntView {
    /// The integer at a row and column, or 0 if there is none.
    pub fn at(&self, row: usize, col: usize) -> u32 {
        let mut value = 0u32;
        if row < self.rows && col < self.cols {
            value = self.codes.code(row, col);
        }
        value
    }
}

/// The integer at a row and column of a view that may be absent, or else `default`.
#[cube]
pub fn integer_or(view: &ComptimeOption<IntView>, row: usize, col: usize, default: usize) -> usize {
    #[comptime]
    match view {
        ComptimeOption::Some(view) => view.at(row, col) as usize,
        ComptimeOption::None => default,
    }
}

/// A tensor of `u32` that a kernel writes.
#[derive(CubeType, CubeLaunch)]
pub struct IntViewMut {
    /// What the tensor holds now.
    pub view: IntView,
}

#[cube]
impl IntViewMut {
    /// Writes the integer at a row and column, if there is such a place.
    pub fn set(&mut self, row: usize, col: usize, value: u32) {
        if row < self.view.rows && col < self.view.cols {
            self.view.codes.set_code(row, col, value);
        }
    }
}
