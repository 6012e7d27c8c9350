//! Cast, dequantize and copy on the host.

use super::bits::CHUNK;
use super::lanes::{self, Encoding};
use super::memory::Memory;
use super::reader::{Reader, ScaleReader};
use super::{Lanes, TASK};
use crate::Result;
use crate::backend::{Buffer, CastWork};
use crate::tensor::packed_size;
use rayon::prelude::*;

/// Works through the output as one long row, since packed rows need not start on a byte.
pub(super) fn cast(work: &CastWork) -> Result<Buffer> {
    let (reader, cols) = (Reader::new(work.input), work.input.layout().cols());
    let scales = work.scaling.map(|scaling| ScaleReader::new(scaling, work.input));
    let format = work.to.format().unwrap_or(work.input.format());
    let encoding =
        work.overflow.map_or(Encoding::Raw, |overflow| Encoding::new(overflow, work.seed));
    let len = work.input.layout().rows() * work.pitch;

    let fill = |start: usize, mut values: &mut [u32]| {
        let (mut row, mut col) = (start / work.pitch, start % work.pitch);
        while !values.is_empty() {
            let (piece, rest) = values.split_at_mut(values.len().min(work.pitch - col));
            let (piece, padding) = piece.split_at_mut(piece.len().min(cols.saturating_sub(col)));
            match work.overflow {
                _ if piece.is_empty() => {}
                None => reader.codes(row, col, piece),
                Some(_) => reader.values(row, col, piece),
            }
            scales.iter().for_each(|scales| scales.apply(row, col, piece));
            padding.fill(0);
            (row, col, values) = (row + 1, 0, rest);
        }
    };

    let mut output = Memory::new(packed_size(len, work.to))?;
    output.par_chunks_mut(packed_size(TASK, work.to)).enumerate().for_each(|(task, output)| {
        let mut values = Lanes::new();
        for (chunk, output) in output.chunks_mut(packed_size(CHUNK, work.to)).enumerate() {
            let start = task * TASK + chunk * CHUNK;
            let values = &mut values.0[..CHUNK.min(len - start)];
            fill(start, values);
            lanes::encode(values, format, encoding, start, output);
        }
    });
    Ok(output.into())
}
