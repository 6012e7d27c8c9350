//! Loading some columns of a matrix. They are whole rows of its transpose, which can then be written
//! in order without holding the matrix in memory.

use super::Weight;
use crate::piece::{PIECE, matrices};
use crate::{Entry, Result};
use lowbit::{Block, Device, Quantized};
use std::ops::Range;

impl Weight<'_> {
    fn block_cols(&self) -> Option<usize> {
        if let Block::Tile { cols, .. } = self.scheme.block() { Some(cols as usize) } else { None }
    }

    /// Runs of columns that each start on a block and on a byte, and have about a piece's values.
    pub(crate) fn column_runs(&self) -> impl Iterator<Item = Range<usize>> {
        let ([_, n, k], least) = (matrices(&self.shape), self.block_cols().unwrap_or(4));
        let step = (PIECE / n / least).max(1) * least;
        (0..k).step_by(step).map(move |first| first..k.min(first + step))
    }

    /// One of [`Weight::column_runs`] of one matrix. Codes and scales must be in row-major order, as
    /// they are in every layout that has transposed weights.
    pub(crate) fn load_columns(
        &self,
        device: &Device,
        matrix: usize,
        cols: &Range<usize>,
    ) -> Result<Quantized> {
        let [_, n, k] = matrices(&self.shape);
        let scales = self.scales.ok_or_else(|| self.codes.error("has no scales"))?;
        let code_bits = self.scheme.element().bits() as usize;
        let code_bytes = gather(self.codes.bytes, code_bits, matrix * n..(matrix + 1) * n, k, cols);

        let (scale_rows, across) = match self.scheme.scale_shape(&[n, k])[..] {
            [down, across] => (matrix * down..(matrix + 1) * down, across),
            _ => (0..1, 1),
        };
        let width = self.block_cols().unwrap_or(k);
        let scale_cols = cols.start / width..cols.end.div_ceil(width);
        let scale_count = scale_rows.len() * scale_cols.len();
        let scale_bits = 8 * scales.size_bytes() / scales.len();
        let scale_bytes = gather(scales.bytes, scale_bits, scale_rows, across, &scale_cols);

        let gathered = Weight {
            codes: Entry { bytes: &code_bytes, ..self.codes },
            scales: Some(Entry { bytes: &scale_bytes, ..scales }),
            ..self.clone()
        };
        gathered.assemble(device, &[n, cols.len()], 0..n * cols.len(), 0..scale_count, matrix)
    }
}

/// Packs together some rows and columns of a packed matrix that has `pitch` values in a row.
fn gather(
    bytes: &[u8],
    bits: usize,
    rows: Range<usize>,
    pitch: usize,
    cols: &Range<usize>,
) -> Vec<u8> {
    let run = cols.len() * bits;
    let mut packed = vec![0; (rows.len() * run).div_ceil(8)];
    for (place, row) in rows.enumerate() {
        let (from, to) = ((row * pitch + cols.start) * bits, place * run);
        if [from, to, run].iter().all(|bit| bit.is_multiple_of(8)) {
            packed[to / 8..][..run / 8].copy_from_slice(&bytes[from / 8..][..run / 8]);
        } else {
            // Only lowbit's own layout has rows that end inside a byte.
            for (from, to) in (from..).zip(to..to + run) {
                packed[to / 8] |= (bytes[from / 8] >> (from % 8) & 1) << (to % 8);
            }
        }
    }
    packed
}
