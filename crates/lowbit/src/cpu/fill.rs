//! Filling a whole output on all of the host's threads.

use super::bits::CHUNK;
use super::lanes::{self, Encoding};
use super::rows::{RowWriter, values_in_whole_bytes};
use super::{Lanes, TASK};
use crate::error::Result;
use crate::tensor::{check_float, packed_size};
use rayon::prelude::*;

impl RowWriter<'_> {
    /// Writes every value. `piece` is given a row and a column, and fills a slice with the values from
    /// there on. A dense output is shared out between threads.
    ///
    /// Any power of two up to 1,024 that divides the length of a row also divides each piece's column
    /// and length.
    ///
    /// # Errors
    /// If the tensor holds integers, and any error of `piece`.
    pub fn fill(
        &mut self,
        piece: impl Fn(usize, usize, &mut [f32]) -> Result<()> + Sync,
    ) -> Result<()> {
        let (layout, dtype) = (self.layout, self.dtype);
        let (format, encoding) =
            (check_float("this tensor", dtype)?, Encoding::Nearest(self.overflow));
        let (len, cols, whole) = (layout.len(), layout.cols(), values_in_whole_bytes(dtype));
        if len == 0 {
            return Ok(());
        } else if !(layout.is_dense()
            && layout.offset().is_multiple_of(whole)
            && len.is_multiple_of(whole))
        {
            let mut values = vec![0.0; cols];
            for row in 0..layout.rows() {
                piece(row, 0, &mut values)?;
                self.values(row, 0, &values)?;
            }
            return Ok(());
        }
        let bytes =
            &mut self.bytes[packed_size(layout.offset(), dtype)..][..packed_size(len, dtype)];
        bytes.par_chunks_mut(packed_size(TASK, dtype)).enumerate().try_for_each(|(task, bytes)| {
            let (mut chunk, mut place) = (Lanes::new(), task * TASK);
            for bytes in bytes.chunks_mut(packed_size(CHUNK, dtype)) {
                let values = &mut chunk.0[..CHUNK.min(len - place)];
                let mut rest: &mut [f32] = bytemuck::cast_slice_mut(values);
                while !rest.is_empty() {
                    let (row, col) = (place / cols, place % cols);
                    let (first, others) = rest.split_at_mut(rest.len().min(cols - col));
                    piece(row, col, first)?;
                    (place, rest) = (place + first.len(), others);
                }
                lanes::encode(values, format, encoding, 0, bytes);
            }
            Ok(())
        })
    }
}
