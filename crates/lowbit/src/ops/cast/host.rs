//! Cast, dequantize and copy on the host.

use super::op::{CastWork, Conversion};
use crate::cpu::bits::CHUNK;
use crate::cpu::lanes::{self, Encoding};
use crate::cpu::reader::{Reader, ScaleReader};
use crate::cpu::transpose::{BUDGET, Transposed};
use crate::cpu::{Lanes, TASK};
use crate::error::Result;
use crate::tensor::packed_size;
use rayon::prelude::*;
use std::ops::Range;

/// Works through the output as one long row, since packed rows need not start on a byte.
pub(super) fn cast(work: &CastWork, output: &mut [u8]) -> Result<()> {
    let Conversion { to, overflow, seed, pitch } = work.conversion;
    let (reader, cols) = (Reader::new(work.input), work.input.layout().cols());
    let scales = work.scaling.map(|scaling| ScaleReader::new(scaling, work.input));
    let format = to.format().unwrap_or(work.input.format());
    let encoding = overflow.map_or(Encoding::Raw, |overflow| Encoding::new(overflow, seed));
    let len = work.input.layout().rows() * pitch;

    let read = |reader: &Reader, row, col, out: &mut [u32]| match overflow {
        None => reader.codes(row, col, out),
        Some(_) => reader.values(row, col, out),
    };

    // Where columns are dense, a task takes enough rows to read them by whole cache lines.
    let height = work.input.layout().height();
    let turns =
        work.input.layout().is_transposed() && height >= 16 && (16..=BUDGET).contains(&cols);
    let columns = turns.then(|| work.input.transpose()).transpose()?.map(|it| Reader::new(&it));
    let task_len = if turns { BUDGET.max(16 * pitch).next_multiple_of(CHUNK) } else { TASK };
    let turn = |columns: &Reader, row: usize, end: usize| {
        let (first, top) = (row / height * cols, row % height);
        let count = (end - row).min(height - top).min(CHUNK);
        let fetch = |row, col, out: &mut [u32]| read(columns, row, col, out);
        (row..row + count, Transposed::read(fetch, first..first + cols, top..top + count))
    };

    let fill = |start: usize, mut values: &mut [u32], turned: &mut Option<(Range<_>, _)>| {
        let (mut row, mut col) = (start / pitch, start % pitch);
        while !values.is_empty() {
            let (piece, rest) = values.split_at_mut(values.len().min(pitch - col));
            let (piece, padding) = piece.split_at_mut(piece.len().min(cols.saturating_sub(col)));
            match &columns {
                _ if piece.is_empty() => {}
                None => read(&reader, row, col, piece),
                Some(columns) => {
                    turned.take_if(|(rows, _)| !rows.contains(&row));
                    let end = || len.min((start / task_len + 1) * task_len).div_ceil(pitch);
                    let (rows, tile) = turned.get_or_insert_with(|| turn(columns, row, end()));
                    piece.copy_from_slice(&tile.column(row - rows.start)[col..][..piece.len()]);
                }
            }
            scales.iter().for_each(|scales| scales.apply(row, col, piece));
            padding.fill(0);
            (row, col, values) = (row + 1, 0, rest);
        }
    };

    output.par_chunks_mut(packed_size(task_len, to)).enumerate().for_each(|(task, output)| {
        let (mut values, mut turned) = (Lanes::new(), None);
        for (chunk, output) in output.chunks_mut(packed_size(CHUNK, to)).enumerate() {
            let start = task * task_len + chunk * CHUNK;
            let values = &mut values.0[..CHUNK.min(len - start)];
            fill(start, values, &mut turned);
            lanes::encode(values, format, encoding, start, output);
        }
    });
    Ok(())
}
