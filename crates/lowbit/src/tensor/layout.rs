//! Shapes and strides.

use crate::error::{Result, shape_error};
use smallvec::{SmallVec, smallvec};
use std::ops::Range;

/// A number for each axis. Up to four stay off the heap, so that a view costs no allocation.
type PerAxis = SmallVec<[usize; 4]>;
/// Sizes and strides, innermost first.
pub(crate) type Axes = SmallVec<[(usize, usize); 3]>;

/// Keeps every index, counted in bits and padded, far from overflow.
const MAX_EXTENT: usize = usize::MAX >> if usize::BITS > 32 { 16 } else { 1 };

/// Where a tensor's values lie in its buffer. Strides and the offset count values.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    shape: PerAxis,
    strides: PerAxis,
    offset: usize,
    /// How far each row can be read: past its end, it holds zeros up to here.
    padded_cols: usize,
}

impl Layout {
    /// Row-major, with no gaps.
    pub fn dense(shape: impl Into<Vec<usize>>) -> Result<Self> {
        Self::padded(shape.into(), 1)
    }

    /// Row-major, with rows `pitch` apart.
    pub(crate) fn pitched(shape: impl AsRef<[usize]>, pitch: usize) -> Result<Self> {
        let shape = PerAxis::from_slice(shape.as_ref());
        let mut strides: PerAxis = smallvec![1; shape.len()];
        for axis in (1..shape.len()).rev() {
            let size = if axis + 1 == shape.len() { pitch } else { shape[axis] };
            strides[axis - 1] = strides[axis].saturating_mul(size);
        }
        Self::new(shape, strides, 0)
    }

    /// Any layout. A stride of zero repeats a value.
    pub fn strided(
        shape: impl Into<Vec<usize>>,
        strides: impl Into<Vec<usize>>,
        offset: usize,
    ) -> Result<Self> {
        Self::new(PerAxis::from_slice(&shape.into()), PerAxis::from_slice(&strides.into()), offset)
    }

    fn new(shape: PerAxis, strides: PerAxis, offset: usize) -> Result<Self> {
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
    pub(crate) fn padded(shape: impl AsRef<[usize]>, alignment: usize) -> Result<Self> {
        let cols = shape.as_ref().last().copied().unwrap_or(1);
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
        self.merged_row_axes().into_vec()
    }

    /// [`Layout::row_axes`], with no allocation.
    pub(crate) fn merged_row_axes(&self) -> Axes {
        merge(self.shape.iter().copied().zip(self.strides.iter().copied()).rev().skip(1))
    }

    /// Whether the values are in row-major order with no gaps.
    pub fn is_dense(&self) -> bool {
        self.is_empty() || self.has_pitch(self.cols())
    }

    /// One past the index of the last row's padding.
    pub(crate) fn padded_end(&self) -> usize {
        if self.is_empty() { 0 } else { self.end() + self.padded_cols - self.cols() }
    }

    /// Whether the two differ at most in their offsets.
    pub(crate) fn matches(&self, other: &Self) -> bool {
        (&self.shape, &self.strides, self.padded_cols)
            == (&other.shape, &other.strides, other.padded_cols)
    }

    /// The same, from another offset.
    pub(crate) fn at(&self, offset: usize) -> Self {
        Self { offset, ..self.clone() }
    }

    /// A dense layout as one long row.
    pub(crate) fn flattened(&self) -> Self {
        let len = self.len();
        Self { shape: smallvec![len], strides: smallvec![1], offset: self.offset, padded_cols: len }
    }

    /// The same values under `shape`, if that only adds or drops axes of size 1.
    pub(crate) fn with_unit_axes(&self, shape: &[usize]) -> Option<Self> {
        if shape == self.shape() {
            return Some(self.clone());
        }
        let mut axes = self.shape.iter().zip(&self.strides).filter(|&(&size, _)| size != 1);
        let stride = |size: &usize| match size {
            1 => Some(1),
            _ => axes.next().filter(|axis| axis.0 == size).map(|axis| *axis.1),
        };
        let strides = shape.iter().map(stride).collect::<Option<_>>()?;
        let layout = Self::new(PerAxis::from_slice(shape), strides, self.offset).ok()?;
        axes.next().is_none().then_some(layout)
    }

    /// The last two axes swapped.
    pub(crate) fn transposed(&self) -> Result<Self> {
        let mut axes: PerAxis = (0..self.shape.len()).collect();
        match &mut axes[..] {
            [.., rows, cols] => std::mem::swap(rows, cols),
            _ => return Err(shape_error!("shape {:?} has no two axes to swap", self.shape)),
        }
        self.permuted(&axes)
    }

    /// The layout or its transpose, whichever has dense rows, for work that ignores order.
    pub(crate) fn in_memory_order(&self) -> Self {
        let transposed = self.is_transposed().then(|| self.transposed().ok());
        transposed.flatten().unwrap_or_else(|| self.clone())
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
        shape: PerAxis,
        strides: PerAxis,
        offset: usize,
        same_rows: bool,
    ) -> Result<Self> {
        let layout = Self::new(shape, strides, offset)?;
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
        let mut strides: PerAxis = smallvec![0; added];
        for ((&from, &to), &stride) in self.shape.iter().zip(&shape[added..]).zip(&self.strides) {
            strides.push(match from {
                _ if from == to => stride,
                1 => 0,
                _ => return Err(refuse()),
            });
        }
        self.derive(
            PerAxis::from_slice(shape),
            strides,
            self.offset,
            !self.shape.is_empty() && self.shape.last() == shape.last(),
        )
    }
}

/// Merges (size, stride) axes, given innermost first, where one continues another.
pub(crate) fn merge(axes: impl Iterator<Item = (usize, usize)>) -> Axes {
    let mut merged = Axes::new();
    for (size, stride) in axes.filter(|&(size, _)| size != 1) {
        match merged.last_mut() {
            Some(inner) if inner.0 * inner.1 == stride => inner.0 *= size,
            _ => merged.push((size, stride)),
        }
    }
    if merged.is_empty() { smallvec![(1, 0)] } else { merged }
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
