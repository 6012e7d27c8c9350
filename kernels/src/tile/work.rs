//! The part of a product that one cube computes.

use super::TileSize;
use crate::view::AnyView;
use cubecl::prelude::*;

/// One cube's tile of `X·Wᵀ`, and its slice of K. X holds the activations, and W the weights.
#[derive(CubeType)]
pub struct Work {
    /// The tile's first row in its matrix.
    pub m_start: usize,
    /// The tile's first column.
    pub n_start: usize,
    /// The first term of the sums: a multiple of 256.
    pub k_start: usize,
    /// One past their last term.
    pub k_end: usize,
    /// The rows of the matrix: at least one.
    pub m: usize,
    /// The columns of the matrix: at least one.
    pub n: usize,
    /// The row of X at which the matrix starts, in a batch of products.
    pub x_first: usize,
    /// The same for W.
    pub w_first: usize,
    /// The same for the output.
    pub output_first: usize,
}

/// Which operand of a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// X, whose rows are the rows of the output.
    Activations,
    /// W, whose rows are the columns of the output.
    Weights,
}

#[cube]
impl Work {
    /// This cube's work, when each cube takes one tile of `X·Wᵀ` and all of K. A surplus cube's tile
    /// lies below the last row.
    pub fn of_cube(x: &AnyView, w: &AnyView, #[comptime] tile: TileSize) -> Work {
        let n = usize::max(w.rows, 1usize);
        let across = (n + (tile.cols - 1)) / tile.cols;
        Work {
            m_start: CUBE_POS / across * tile.rows,
            n_start: CUBE_POS % across * tile.cols,
            k_start: 0usize,
            k_end: usize::min(x.cols, w.cols),
            m: usize::max(x.rows, 1usize),
            n,
            x_first: 0usize,
            w_first: 0usize,
            output_first: 0usize,
        }
    }

    /// The operand's row for row `offset` of the tile. Past the edge it is the last row, whose
    /// products are computed again and dropped.
    pub fn row(&self, #[comptime] role: Role, offset: usize) -> usize {
        match role {
            Role::Activations => self.x_first + usize::min(self.m_start + offset, self.m - 1),
            Role::Weights => self.w_first + usize::min(self.n_start + offset, self.n - 1),
        }
    }
}
