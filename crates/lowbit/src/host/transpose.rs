//! A tile of a tensor, turned so that its columns can be read as rows.

use super::Lanes;
use super::reader::Reader;
use std::ops::Range;

/// The rows that are read together: one cache line of each column.
const STRIP: usize = 16;

/// The values of a tile, column by column, as the bits of an f32.
pub(super) struct Transposed {
    values: Vec<u32>,
    pitch: usize,
}

impl Transposed {
    /// Reads a tile of at most one chunk's width.
    pub(super) fn read(reader: &Reader, rows: Range<usize>, cols: Range<usize>) -> Self {
        // An odd number of cache lines keeps columns from sharing cache sets.
        let pitch = (rows.len().div_ceil(STRIP) | 1) * STRIP;
        let mut values = vec![0; cols.len() * pitch];
        let mut strip: [Lanes; STRIP] = std::array::from_fn(|_| Lanes::new());
        for top in (0..rows.len()).step_by(STRIP) {
            for (row, lanes) in (rows.start + top..rows.end).zip(&mut strip) {
                reader.values(row, cols.start, &mut lanes.0[..cols.len()]);
            }
            for (col, column) in values.chunks_exact_mut(pitch).enumerate() {
                for (value, lanes) in column[top..top + STRIP].iter_mut().zip(&strip) {
                    *value = lanes.0[col];
                }
            }
        }
        Self { values, pitch }
    }

    pub(super) fn column(&self, col: usize) -> &[u32] {
        &self.values[col * self.pitch..][..self.pitch]
    }
}
