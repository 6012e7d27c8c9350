//! A place in a view.

use crate::require;
use cubecl::prelude::*;

/// Adjacent values of one row. A run starts at a multiple of its length, which is what lets a
/// kernel move it with a few wide accesses.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone))]
pub struct Run {
    row: usize,
    col: usize,
    /// How many values it has.
    #[cube(comptime)]
    pub len: usize,
}

#[cube]
impl Run {
    /// Run number `number` of a row that is cut into runs of `len` values.
    pub fn new(row: usize, number: usize, #[comptime] len: usize) -> Run {
        require(len > 0, comptime!["a run has at least one value".to_owned()]);
        // The rest of a refused kernel is still expanded, and divides by the length.
        Run { row, col: number * len, len: comptime![len.max(1)] }
    }

    /// The same columns of another row.
    pub fn in_row(&self, row: usize) -> Run {
        Run { row, col: self.col, len: comptime![self.len] }
    }

    /// Its row.
    pub fn row(&self) -> usize {
        self.row
    }

    /// Its first column.
    pub fn col(&self) -> usize {
        self.col
    }
}
