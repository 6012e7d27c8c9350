//! Which scale belongs to a position.

use super::Layout;
use lowbit_formats::Block;

/// The blocks of one tensor. Rows count through all axes but the last, in codes and scales alike.
#[derive(Clone, Copy)]
pub(crate) struct BlockGrid {
    block: Block,
    /// The rows of each matrix. Blocks do not span matrices.
    matrix_height: usize,
}

impl BlockGrid {
    pub(crate) fn new(block: Block, codes: &Layout) -> Self {
        Self { block, matrix_height: codes.height() }
    }

    /// The columns of a block. One that spans a row is as wide as any row.
    pub(crate) fn width(self) -> usize {
        match self.block {
            Block::Tile { cols, .. } => cols as usize,
            Block::Tensor | Block::Row => usize::MAX,
        }
    }

    /// The rows of a block, which are worked on together. A whole-tensor block is taken row by row.
    pub(crate) fn height(self) -> usize {
        match self.block {
            Block::Tile { rows, .. } => rows as usize,
            Block::Tensor | Block::Row => 1,
        }
    }

    /// The row of scales for a row of codes.
    pub(crate) fn scale_row(self, row: usize) -> usize {
        match (self.block, self.height()) {
            (Block::Tensor, _) => 0,
            (_, 1) => row,
            (_, height) => {
                let (matrix, row) = (row / self.matrix_height, row % self.matrix_height);
                matrix * self.matrix_height.div_ceil(height) + row / height
            }
        }
    }

    /// The column of scales for a column of codes.
    pub(crate) fn scale_col(self, col: usize) -> usize {
        col / self.width()
    }
}
