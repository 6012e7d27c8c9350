//! Cutting a tensor into runs of rows that are converted one at a time.

use lowbit::{Block, Device, Scheme};
use std::ops::Range;

/// The values of a piece, unless its fewest rows have more.
pub(crate) const PIECE: usize = 1 << 20;

/// A shape as matrices, and the rows and columns of each.
pub(crate) fn matrices(shape: &[usize]) -> [usize; 3] {
    match shape {
        [] => [1, 1, 1],
        [k] => [1, 1, *k],
        [leading @ .., n, k] => [leading.iter().product(), *n, *k],
    }
}

/// Whether each matrix of a tensor's packed codes starts on a byte.
pub(crate) fn matrices_start_on_bytes(shape: &[usize], scheme: Scheme) -> bool {
    let [count, n, k] = matrices(shape);
    count == 1 || (n * k * scheme.element().bits() as usize).is_multiple_of(8)
}

pub(crate) fn block_rows(scheme: Scheme) -> usize {
    if let Block::Tile { rows, .. } = scheme.block() { rows as usize } else { 1 }
}

/// Whole blocks of rows of one matrix.
#[derive(Clone, Debug)]
pub(crate) struct Piece {
    pub matrix: usize,
    rows: Range<usize>,
    n: usize,
    k: usize,
}

impl Piece {
    /// The pieces of a tensor that has values. Each starts on a block of every scheme, and on a
    /// byte of its matrix.
    pub(crate) fn all(shape: &[usize], schemes: impl IntoIterator<Item = Scheme>) -> Vec<Self> {
        let [count, n, k] = matrices(shape);
        let least = schemes.into_iter().map(block_rows).fold(4, usize::max);
        let step = (PIECE / k / least).max(1) * least;
        let cut = |matrix| {
            (0..n).step_by(step).map(move |row| Self { matrix, rows: row..n.min(row + step), n, k })
        };
        (0..count).flat_map(cut).collect()
    }

    /// The same piece of a larger tensor, in which this one starts at a matrix and a row, and whose
    /// matrices have `n` rows.
    pub(crate) fn within(&self, (matrix, row): (usize, usize), n: usize) -> Self {
        let rows = row + self.rows.start..row + self.rows.end;
        Self { matrix: matrix + self.matrix, rows, n, k: self.k }
    }

    pub(crate) fn first_row(&self) -> usize {
        self.rows.start
    }

    pub(crate) fn shape(&self) -> [usize; 2] {
        [self.rows.len(), self.k]
    }

    /// Its values among the tensor's.
    pub(crate) fn values(&self) -> Range<usize> {
        let start = (self.matrix * self.n + self.rows.start) * self.k;
        start..start + self.rows.len() * self.k
    }

    /// Its scales among the tensor's.
    pub(crate) fn scales(&self, scheme: Scheme) -> Range<usize> {
        let &[down, across] = &scheme.scale_shape(&[self.n, self.k])[..] else { return 0..1 };
        let (first, height) = (self.matrix * down, block_rows(scheme));
        (first + self.rows.start / height) * across
            ..(first + self.rows.end.div_ceil(height)) * across
    }

    /// `device`, or the host if the rows are too long for its buffers. The bits are the same.
    pub(crate) fn device(&self, device: &Device) -> Device {
        let bytes = 4 * (self.rows.len() + 1) * self.k.next_multiple_of(64);
        if bytes as u64 <= device.info().max_buffer_bytes { device.clone() } else { Device::host() }
    }
}
