//! Views of a quantized tensor. None of them copies.

use super::{BlockGrid, Layout, Quantized, Tensor};
use crate::error::{Result, shape_error};
use lowbit_formats::Block;
use std::ops::Range;

impl Quantized {
    /// A view of a range of one axis.
    ///
    /// ```
    /// # use lowbit::{Device, Scheme};
    /// let weights = Device::host().tensor(&[1.0f32; 6 * 96], [6, 96])?.quantize(Scheme::MXFP4)?;
    /// assert_eq!(weights.slice(0, 1..4)?.slice(1, 32..96)?.scales().shape(), [3, 2]);
    /// assert!(weights.slice(1, 16..96).is_err());
    /// # Ok::<(), lowbit::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Shape`](crate::Error::Shape) if the range is not inside the axis, or cuts through a
    /// tile of values that share a scale. A scale for a whole row or tensor serves any part of it.
    pub fn slice(&self, axis: usize, range: Range<usize>) -> Result<Self> {
        let view = self.covering(axis, range.clone())?;
        let (size, step) = (self.shape()[axis], self.block_side(axis).unwrap_or(1));
        if [range.start, range.end].iter().any(|&end| !end.is_multiple_of(step) && end != size) {
            return Err(shape_error!(
                "{range:?} of axis {axis} cuts through blocks of {}, which are {step} long there",
                self.scheme
            ));
        }
        Ok(view)
    }

    /// [`Quantized::slice`] for a range that starts on a block, and may end inside one.
    pub(crate) fn covering(&self, axis: usize, range: Range<usize>) -> Result<Self> {
        let codes = self.codes.slice(axis, range.clone())?;
        let scales = match self.block_side(axis) {
            Some(step) => {
                self.scales().slice(axis, range.start.div_ceil(step)..range.end.div_ceil(step))?
            }
            None => self.scales().clone(),
        };
        Ok(self.with_parts(codes, scales))
    }

    /// A view with the axes in this order. For a cache that is stored as `[B, T, H, D]`,
    /// `permute(&[0, 2, 1, 3])` gives `[B, H, T, D]`.
    ///
    /// # Errors
    /// [`Error::Shape`](crate::Error::Shape) if it moves the last axis, or the one before where blocks
    /// span several rows.
    pub fn permute(&self, axes: &[usize]) -> Result<Self> {
        let codes = self.codes.permute(axes)?;
        let fixed = self.shape().len().saturating_sub(self.fixed_axes());
        if (fixed..axes.len()).any(|axis| axes[axis] != axis) {
            return Err(self.moves_blocks(format!("take the order {axes:?}")));
        }
        let whole = self.scheme.block() == Block::Tensor;
        let scales = if whole { self.scales().clone() } else { self.scales().permute(axes)? };
        Ok(self.with_parts(codes, scales))
    }

    /// A view with the leading axes split or joined.
    ///
    /// # Errors
    /// [`Error::Shape`](crate::Error::Shape) if it changes an axis that [`Quantized::permute`] may not
    /// move, or joins axes that do not follow each other in memory.
    pub fn reshape(&self, shape: impl Into<Vec<usize>>) -> Result<Self> {
        let (shape, fixed) = (shape.into(), self.fixed_axes());
        if Layout::dense(shape.clone())?.len() != self.codes.len() {
            return Err(shape_error!("cannot reshape {:?} to {shape:?}", self.shape()));
        } else if !shape.iter().rev().take(fixed).eq(self.shape().iter().rev().take(fixed)) {
            return Err(self.moves_blocks(format!("become {shape:?}")));
        }
        let view = |part: &Tensor, to: &[usize]| match part.layout().with_rows_as(to) {
            Some(layout) => part.with_layout(layout),
            None => Err(shape_error!(
                "shape {:?} with strides {:?} cannot become {to:?} without a copy",
                part.shape(),
                part.strides()
            )),
        };
        let scales = view(self.scales(), &self.scheme.scale_shape(&shape))?;
        Ok(self.with_parts(view(&self.codes, &shape)?, scales))
    }

    /// How many values along an axis share each scale. `None` if all of them do.
    fn block_side(&self, axis: usize) -> Option<usize> {
        let blocks = BlockGrid::new(self.scheme.block(), self.codes.layout());
        match (self.scheme.block(), self.shape().len() - 1 - axis) {
            (Block::Tensor, _) | (Block::Row, 0) => None,
            (_, 0) => Some(blocks.width()),
            (_, 1) => Some(blocks.height()),
            _ => Some(1),
        }
    }

    /// How many of the last axes a view must leave in place. Rows of codes always stay whole.
    fn fixed_axes(&self) -> usize {
        if matches!(self.scheme.block(), Block::Tile { rows: 2.., .. }) { 2 } else { 1 }
    }

    fn moves_blocks(&self, change: String) -> crate::error::Error {
        let axes = if self.fixed_axes() == 1 { "axis" } else { "two axes" };
        let (scheme, shape) = (self.scheme, self.shape());
        shape_error!("{scheme} of shape {shape:?} cannot {change}: a view keeps its last {axes}")
    }

    fn with_parts(&self, codes: Tensor, scales: Tensor) -> Self {
        Self::assemble(self.scheme, codes, scales, self.global_scale().cloned())
    }
}

impl Layout {
    /// The same rows under other leading axes, if strides can express that. `shape` has as many values.
    fn with_rows_as(&self, shape: &[usize]) -> Option<Self> {
        let Some((_, leading)) = shape.split_last().filter(|_| !self.is_empty()) else {
            return Some(Self::dense(shape).ok()?.at(self.offset()));
        };
        let mut axes = self.row_axes().into_iter();
        let (mut left, mut stride) = axes.next()?;
        let mut strides = vec![self.col_stride(); shape.len()];
        // Each new axis takes its size out of the innermost old axis that is not used up.
        for (axis, &size) in leading.iter().enumerate().rev() {
            if left == 1 && size > 1 {
                (left, stride) = axes.next()?;
            }
            if !left.is_multiple_of(size) {
                return None;
            }
            strides[axis] = stride;
            (left, stride) = (left / size, stride * size);
        }
        Some(Self::strided(shape, strides, self.offset()).ok()?.zero_padded(self.padded_cols()))
    }
}
