//! The values that one quantized tensor is made from.

use crate::piece::{Piece, block_rows, matrices};
use crate::{Entry, Result, Weight};
use lowbit::{DType, Device, Quantized, Scheme, Tensor};

#[derive(Clone, Copy)]
enum Stored<'a> {
    Plain(Entry<'a>),
    /// A stack of matrices, each with its axes swapped.
    Transposed(Entry<'a>),
    Quantized(&'a Weight<'a>),
}

/// A tensor of the input, or one expert's matrix out of a stack.
#[derive(Clone)]
pub(super) struct Source<'a> {
    pub name: String,
    /// The last axis is the layer's input.
    pub shape: Vec<usize>,
    /// Whether the unquantized model holds it with its last two axes swapped.
    pub transposed: bool,
    stored: Stored<'a>,
    /// The rows of each stored matrix.
    height: usize,
    /// The stored matrix and the row at which it starts.
    origin: (usize, usize),
}

impl<'a> Source<'a> {
    fn new(name: &str, shape: Vec<usize>, transposed: bool, stored: Stored<'a>) -> Self {
        let height = matrices(&shape)[1];
        Self { name: name.into(), shape, transposed, stored, height, origin: (0, 0) }
    }

    pub(super) fn plain(entry: Entry<'a>, transposed: bool) -> Self {
        match *entry.shape {
            [count, k, n] if transposed => {
                Self::new(entry.name, vec![count, n, k], true, Stored::Transposed(entry))
            }
            _ => Self::new(entry.name, entry.shape.to_vec(), false, Stored::Plain(entry)),
        }
    }

    pub(super) fn quantized(weight: &'a Weight<'a>) -> Self {
        Self::new(&weight.name, weight.shape.clone(), weight.transposed, Stored::Quantized(weight))
    }

    /// One of so many equal runs of rows of one matrix, unless that would cut a block.
    pub(super) fn part(
        &self,
        name: String,
        matrix: usize,
        run: usize,
        runs: usize,
    ) -> Option<Self> {
        let [_, n, k] = matrices(&self.shape);
        let block = self.weight().map_or(1, |weight| block_rows(weight.scheme));
        // Packed codes must also be cut between bytes.
        let is_whole =
            runs == 1 || n.is_multiple_of(runs * block) && (n / runs * k).is_multiple_of(4);
        let (shape, origin) = (vec![n / runs, k], (matrix, run * n / runs));
        is_whole.then(|| Self { name, shape, transposed: false, origin, ..self.clone() })
    }

    /// The codes and scales that it is stored as, if it is quantized already.
    pub(super) fn weight(&self) -> Option<&'a Weight<'a>> {
        if let Stored::Quantized(weight) = self.stored { Some(weight) } else { None }
    }

    pub(super) fn entries(&self) -> Vec<Entry<'a>> {
        match self.stored {
            Stored::Plain(entry) | Stored::Transposed(entry) => vec![entry],
            Stored::Quantized(weight) => weight.entries(),
        }
    }

    /// Pieces that hold whole blocks, both of the source and of `scheme`.
    pub(super) fn pieces(&self, scheme: Scheme) -> Vec<Piece> {
        Piece::all(&self.shape, [self.weight().map_or(scheme, |weight| weight.scheme), scheme])
    }

    /// A piece of `weight`, which is [`Source::weight`].
    pub(super) fn codes(
        &self,
        weight: &Weight,
        device: &Device,
        piece: &Piece,
    ) -> Result<Quantized> {
        weight.load_piece(device, &piece.within(self.origin, self.height))
    }

    /// As [`amax_bits`] gives for a piece's values. Most models are in 16 bits, and are read in place.
    pub(super) fn amax_bits(&self, piece: &Piece) -> Result<u32> {
        let host = Device::host();
        if let Stored::Plain(entry) = self.stored
            && let Some(dtype @ (DType::BF16 | DType::F16)) = entry.dtype()
        {
            let bytes = entry.bytes_of(&piece.within(self.origin, self.height).values(), 16);
            let magnitudes =
                bytes.as_chunks().0.iter().map(|&it| i16::from_le_bytes(it) & i16::MAX);
            let largest = magnitudes.fold(0, i16::max).to_le_bytes();
            return amax_bits(&host.tensor_from_bytes(&largest, dtype, [1])?);
        }
        amax_bits(&self.values(&host, piece)?)
    }

    pub(super) fn values(&self, device: &Device, piece: &Piece) -> Result<Tensor> {
        let stored = piece.within(self.origin, self.height);
        Ok(match self.stored {
            Stored::Quantized(weight) => {
                self.codes(weight, device, piece)?.dequantize(DType::F32)?
            }
            Stored::Transposed(entry) => columns(entry, device, &stored)?,
            Stored::Plain(entry) => {
                entry.load_range(device, stored.values(), DType::F32)?.reshape(piece.shape())?
            }
        })
    }
}

/// The rows of a piece, which `entry` holds as columns.
fn columns(entry: Entry, device: &Device, piece: &Piece) -> Result<Tensor> {
    let ([rows, k], n) = (piece.shape(), entry.shape[2]);
    let dtype = entry.dtype().ok_or_else(|| entry.unreadable())?;
    let mut bytes = Vec::new();
    for start in (0..k).map(|row| (piece.matrix * k + row) * n + piece.first_row()) {
        bytes.extend_from_slice(entry.bytes_of(&(start..start + rows), dtype.bits()));
    }
    Ok(device.tensor_from_bytes(&bytes, dtype, [k, rows])?.transpose()?.contiguous()?)
}

/// The bits of the largest magnitude, as an f32. Magnitudes order as their bits do, with NaN above all.
pub(super) fn amax_bits(values: &Tensor) -> Result<u32> {
    // Every CPU has a vector maximum of signed integers.
    let largest = values.cast(DType::F32)?.with_bytes(|bytes| {
        let magnitudes = bytes.as_chunks().0.iter().map(|&it| i32::from_le_bytes(it) & i32::MAX);
        magnitudes.fold(0, i32::max)
    })?;
    Ok(largest as u32)
}
