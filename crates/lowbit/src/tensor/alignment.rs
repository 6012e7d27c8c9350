//! What kernels ask of a layout: how its rows are aligned, and whether they overlap.

use super::Layout;
use crate::error::{Error, Result};

impl Layout {
    /// The size and stride of each axis but the last.
    fn leading_axes(&self) -> impl Iterator<Item = (&usize, &usize)> {
        self.shape().iter().zip(self.strides()).rev().skip(1)
    }

    /// Whether rows can be read in whole pieces of `len` values, each at a multiple of `len`.
    pub(crate) fn is_aligned(&self, len: usize) -> bool {
        self.col_stride() == 1
            && self.offset().is_multiple_of(len)
            && self.cols().next_multiple_of(len) <= self.padded_cols()
            && self.leading_axes().all(|(&size, stride)| size == 1 || stride.is_multiple_of(len))
    }

    /// Whether it is aligned, and would be if it were cut from any other rows of its tensor.
    pub(crate) fn stays_aligned(&self, len: usize) -> bool {
        self.is_aligned(len) && self.leading_axes().all(|(_, stride)| stride.is_multiple_of(len))
    }

    /// Refuses an offset that is not a multiple of `len` values. An [`Op`](crate::Op) whose plan
    /// relies on an alignment calls this at each run.
    ///
    /// # Errors
    /// [`Error::NotPrepared`].
    pub fn check_offset(&self, len: usize) -> Result<()> {
        if self.offset().is_multiple_of(len) { Ok(()) } else { Err(self.misaligned(len)) }
    }

    pub(crate) fn misaligned(&self, len: usize) -> Error {
        Error::NotPrepared(format!(
            "the plan needs shape {:?} to start on a multiple of {len} values, not at {}: prepare with the least aligned offset",
            self.shape(),
            self.offset()
        ))
    }

    /// Whether rows are dense, and follow one another `pitch` apart.
    pub(crate) fn has_pitch(&self, pitch: usize) -> bool {
        let axes = self.merged_row_axes();
        self.col_stride() == 1 && matches!(axes[..], [(rows, step)] if rows == 1 || step == pitch)
    }

    /// Whether the axis before the last is the dense one.
    pub(crate) fn is_transposed(&self) -> bool {
        self.col_stride() > 1
            && self.leading_axes().next().is_some_and(|(&size, &stride)| size > 1 && stride == 1)
    }

    /// Whether two positions may share memory, as in a broadcast.
    pub(crate) fn may_overlap(&self) -> bool {
        let axes = self.strides().iter().zip(self.shape()).enumerate();
        let axes = axes.filter(|&(_, (_, &size))| size > 1);
        // Each axis has to step past all that the axes with shorter steps cover.
        let overlaps = |(axis, (&stride, _)): (usize, (&usize, _))| {
            let inner = axes.clone().filter(|&(other, (&step, _))| (step, other) < (stride, axis));
            stride <= inner.map(|(_, (step, size))| step * (size - 1)).sum()
        };
        !self.is_empty() && axes.clone().any(overlaps)
    }
}
