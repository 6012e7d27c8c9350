//! Shapes and strides.

use crate::error::{Result, shape_error};
use std::ops::Range;

/// Keeps every index, counted in bits and padded, far from overflow.
const MAX_EXTENT: usize = usize::MAX >> if usize::BITS > 32 { 16 } else { 1 };

/// Where a tensor's values lie in its buffer. Strides and the offset count values.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    shape: Vec<usize>,
    strides: Vec<usize>,
    offset: usize,
    /// How far each row can be read: past its end, it holds zeros up to here.
    padded_cols: usize,
}

impl Layout {
    /// Row-major, with no gaps.
    pub fn dense(shape: impl Into<Vec<usize>>) -> Result<Self> {
        let shape = shape.into();
        let cols = shape.last().copied().unwrap_or(1);
        Self::pitched(shape, cols)
    }

    /// Row-major, with rows `pitch` apart.
    pub(crate) fn pitched(shape: Vec<usize>, pitch: usize) -> Result<Self> {
        let mut strides = vec![1usize; shape.len()];
        for axis in (1..shape.len()).rev() {
            let size = if axis + 1 == shape.len() { pitch } else { shape[axis] };
            strides[axis - 1] = strides[axis].saturating_mul(size);
        }
        Self::strided(shape, strides, 0)
    }

    /// Any layout. A stride of zero repeats a value.
    pub fn strided(
        shape: impl Into<Vec<usize>>,
        strides: impl Into<Vec<usize>>,
        offset: usize,
    ) -> Result<Self> {
        let (shape, strides): (Vec<_>, Vec<_>) = (shape.into(), strides.into());
        if shape.len() != strides.len() {
            return Err(shape_error!("shape {shape:?} and strides {strides:?} differ in rank"));
        }
        let count = shape.iter().fold(1usize, |count, &size| count.saturating_mul(size.max(1)));
        let steps = shape.iter().zip(&strides).map(|(&size, &stride)| size.saturating_mul(stride));
        if count > MAX_EXTENT || steps.fold(offset, usize::saturating_add) > MAX_EXTENT {
            return Err(shape_error!(
                "shape {shape:?} with strides {strides:?} is too large to index"
            ));
        }
        let padded_cols = shape.last().copied().unwrap_or(1);
        Ok(Self { shape, strides, offset, padded_cols })
    }

    /// Row-major, with each row padded with zeros to a multiple of `alignment` values.
    pub(crate) fn padded(shape: Vec<usize>, alignment: usize) -> Result<Self> {
        let cols = shape.last().copied().unwrap_or(1);
        let pitch = cols.div_ceil(alignment).saturating_mul(alignment);
        Ok(Self::pitched(shape, pitch)?.zero_padded(pitch))
    }

    /// Records that rows are followed by zeros up to `pitch`.
    pub(crate) fn zero_padded(self, pitch: usize) -> Self {
        Self { padded_cols: pitch, ..self }
    }

    /// How far each row can be read.
    pub(crate) fn padded_cols(&self) -> usize {
        self.padded_cols
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The step of each axis.
    pub fn strides(&self) -> &[usize] {
        &self.strides
    }

    /// The index of the first value.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether there are no values.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The size of the last axis: 1 for a scalar.
    pub fn cols(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    /// The product of the other axes.
    pub fn rows(&self) -> usize {
        self.shape.iter().rev().skip(1).product()
    }

    /// The size of the axis before the last: the rows of each matrix.
    pub fn height(&self) -> usize {
        self.shape.iter().rev().nth(1).copied().unwrap_or(1)
    }

    /// The step of the last axis.
    pub fn col_stride(&self) -> usize {
        self.strides.last().copied().filter(|_| self.cols() > 1).unwrap_or(1)
    }

    /// One past the index of the last value.
    pub fn end(&self) -> usize {
        let last = self
            .shape
            .iter()
            .zip(&self.strides)
            .map(|(size, stride)| size.saturating_sub(1) * stride);
        if self.is_empty() { 0 } else { self.offset + last.sum::<usize>() + 1 }
    }

    /// The sizes and strides of all axes but the last, innermost first, merged where they can be.
    /// There is always at least one.
    pub fn row_axes(&self) -> Vec<(usize, usize)> {
        merge(self.shape.iter().copied().zip(self.strides.iter().copied()).rev().skip(1))
    }

    /// Whether the values are in row-major order with no gaps.
    pub fn is_dense(&self) -> bool {
        let rows_adjoin =
            matches!(self.row_axes()[..], [(size, stride)] if size == 1 || stride == self.cols());
        self.is_empty() || self.col_stride() == 1 && rows_adjoin
    }

    /// Whether two positions may share memory, as in a broadcast.
    pub(crate) fn may_overlap(&self) -> bool {
        let axes =
            || self.strides.iter().zip(&self.shape).enumerate().filter(|(_, axis)| *axis.1 > 1);
        // Each axis has to step past all that the axes with shorter steps cover.
        let overlaps = |(axis, (&stride, _)): (usize, (&usize, _))| {
            let inner = axes().filter(|&(other, (&step, _))| (step, other) < (stride, axis));
            stride <= inner.map(|(_, (step, size))| step * (size - 1)).sum()
        };
        !self.is_empty() && axes().any(overlaps)
    }

    /// Whether the two differ at most in their offsets.
    pub(crate) fn matches(&self, other: &Self) -> bool {
        (&self.shape, &self.strides, self.padded_cols)
            == (&other.shape, &other.strides, other.padded_cols)
    }

    /// Whether the axis before the last is the dense one.
    pub(crate) fn is_transposed(&self) -> bool {
        self.col_stride() > 1 && self.height() > 1 && self.strides[self.strides.len() - 2] == 1
    }

    /// Whether rows can be read in whole pieces of `len` values, each at a multiple of `len`.
    pub(crate) fn is_aligned(&self, len: usize) -> bool {
        self.col_stride() == 1
            && self.offset.is_multiple_of(len)
            && self.cols().next_multiple_of(len) <= self.padded_cols
            && self.row_axes().iter().all(|(_, stride)| stride.is_multiple_of(len))
    }

    /// The same values under another shape, if the layout is dense.
    pub(crate) fn reshaped(&self, shape: Vec<usize>) -> Result<Option<Self>> {
        let dense = Self::dense(shape)?;
        if dense.len() != self.len() {
            return Err(shape_error!("cannot reshape {:?} to {:?}", self.shape, dense.shape));
        }
        Ok(self.is_dense().then_some(Self { offset: self.offset, ..dense }))
    }

    /// Takes over `self`'s padding if the last axis is unchanged.
    fn derive(
        &self,
        shape: Vec<usize>,
        strides: Vec<usize>,
        offset: usize,
        same_rows: bool,
    ) -> Result<Self> {
        let layout = Self::strided(shape, strides, offset)?;
        Ok(if same_rows { layout.zero_padded(self.padded_cols) } else { layout })
    }

    pub(crate) fn permuted(&self, axes: &[usize]) -> Result<Self> {
        let rank = self.shape.len();
        if axes.len() != rank || (0..rank).any(|axis| !axes.contains(&axis)) {
            return Err(shape_error!(
                "{axes:?} is not an order of the axes of shape {:?}",
                self.shape
            ));
        }
        let pick = |values: &[usize]| axes.iter().map(|&axis| values[axis]).collect();
        self.derive(
            pick(&self.shape),
            pick(&self.strides),
            self.offset,
            axes.last() == rank.checked_sub(1).as_ref(),
        )
    }

    pub(crate) fn sliced(&self, axis: usize, range: Range<usize>) -> Result<Self> {
        if self.shape.get(axis).is_none_or(|&size| range.start > range.end || range.end > size) {
            return Err(shape_error!(
                "{range:?} is not a range of axis {axis} of shape {:?}",
                self.shape
            ));
        }
        let mut shape = self.shape.clone();
        shape[axis] = range.len();
        let offset = self.offset + range.start * self.strides[axis];
        self.derive(shape, self.strides.clone(), offset, axis + 1 < self.shape.len())
    }

    /// The values repeated to fill `shape`, by NumPy's rule.
    pub(crate) fn broadcast(&self, shape: &[usize]) -> Result<Self> {
        let refuse = || shape_error!("shape {:?} does not broadcast to {shape:?}", self.shape);
        let added = shape.len().checked_sub(self.shape.len()).ok_or_else(refuse)?;
        let mut strides = vec![0; added];
        for ((&from, &to), &stride) in self.shape.iter().zip(&shape[added..]).zip(&self.strides) {
            strides.push(match from {
                _ if from == to => stride,
                1 => 0,
                _ => return Err(refuse()),
            });
        }
        self.derive(
            shape.to_vec(),
            strides,
            self.offset,
            !self.shape.is_empty() && self.shape.last() == shape.last(),
        )
    }
}

/// Merges (size, stride) axes, given innermost first, where one continues another.
pub(crate) fn merge(axes: impl Iterator<Item = (usize, usize)>) -> Vec<(usize, usize)> {
    let mut merged: Vec<(usize, usize)> = Vec::new();
    for (size, stride) in axes.filter(|&(size, _)| size != 1) {
        match merged.last_mut() {
            Some(inner) if inner.0 * inner.1 == stride => inner.0 *= size,
            _ => merged.push((size, stride)),
        }
    }
    if merged.is_empty() { vec![(1, 0)] } else { merged }
}

/// The sum of each axis's stride times its digit of `index`.
pub(crate) fn locate(axes: &[(usize, usize)], index: usize) -> usize {
    let Some((&(_, outermost), inner)) = axes.split_last() else {
        return 0;
    };
    let (offset, rest) = inner.iter().fold((0, index), |(offset, rest), &(size, stride)| {
        (offset + rest % size * stride, rest / size)
    });
    offset + rest * outermost
}
