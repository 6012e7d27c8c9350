//! Turning a checkpoint's quantized tensors back into plain ones.

mod restack;

use crate::container::Planned;
use crate::entry::stored_type;
use crate::piece::{PIECE, Piece, matrices};
use crate::rewrite::{Conversion, Sink, rewrite};
use crate::{Checkpoint, Entry, Error, Output, Result, Sizes, Weight};
use lowbit::{DType, Device};
use restack::{Restacked, restack};

/// Writes `input` with each quantized tensor as f32, f16 or bf16, under its original name, and gives
/// the number of those tensors. One that is [`Weight::transposed`] gets its axes back in the model's
/// order. [`Checkpoint::calibration_scales`] are left out.
///
/// # Errors
/// If `input` holds no quantized tensor or one that lowbit cannot read, or if `output` cannot be
/// written.
pub fn dequantize(
    input: &Checkpoint,
    output: Output,
    device: &Device,
    dtype: DType,
) -> Result<(usize, Sizes)> {
    let contents = input.contents()?;
    let integers = contents.plain.iter().copied().filter(Entry::is_q8_0).map(Source::Q8_0);
    let (stacks, weights) = restack(input, &contents.weights);
    let weights = weights.into_iter().map(Source::Weight);
    let sources = weights.chain(stacks.iter().map(Source::Stack)).chain(integers);
    let conversions: Vec<_> =
        sources.map(|source| Dequantizing { source, device, dtype }).collect();
    if conversions.is_empty() {
        return Err(match contents.plain.iter().find(|entry| entry.is_narrow()) {
            Some(entry) => {
                entry.error("has no scale, nor has any other; cast converts such tensors")
            }
            None => Error::unsupported(input.path(), "holds no quantized tensor that lowbit reads"),
        });
    }
    let removed = input.calibration_among(&contents);
    Ok((conversions.len(), rewrite(input, output, &conversions, &removed, &[])?.1))
}

#[derive(Clone, Copy)]
enum Source<'a> {
    Weight(&'a Weight<'a>),
    Stack(&'a Restacked<'a>),
    Q8_0(Entry<'a>),
}

struct Dequantizing<'a> {
    source: Source<'a>,
    device: &'a Device,
    dtype: DType,
}

impl Conversion for Dequantizing<'_> {
    type Report = ();

    fn inputs(&self) -> Vec<Entry<'_>> {
        match self.source {
            Source::Weight(weight) => weight.entries(),
            Source::Stack(stack) => {
                stack.experts.iter().flatten().flat_map(|it| it.entries()).collect()
            }
            Source::Q8_0(entry) => vec![entry],
        }
    }

    fn outputs(&self) -> Vec<Planned> {
        let (name, mut shape, transposed) = match self.source {
            Source::Weight(weight) => (&*weight.name, weight.shape.clone(), weight.transposed),
            Source::Stack(stack) => (&*stack.name, stack.shape(), true),
            Source::Q8_0(entry) => (entry.name, entry.shape.to_vec(), false),
        };
        if let ([.., n, k], true) = (&mut shape[..], transposed) {
            std::mem::swap(n, k);
        }
        vec![Planned { name: name.to_owned(), dtype: stored_type(self.dtype), shape }]
    }

    fn run(&self, sink: &Sink) -> Result<()> {
        match self.source {
            Source::Weight(weight) if weight.transposed => (0..matrices(&weight.shape)[0])
                .try_for_each(|matrix| {
                    self.write_transposed(&[weight], matrix, (&weight.name, matrix), sink)
                }),
            Source::Stack(stack) => {
                (stack.experts.iter().enumerate()).try_for_each(|(expert, parts)| {
                    self.write_transposed(parts, 0, (&stack.name, expert), sink)
                })
            }
            Source::Weight(weight) => self.write(weight, sink),
            Source::Q8_0(entry) => (0..entry.len()).step_by(PIECE).try_for_each(|start| {
                let range = start..entry.len().min(start + PIECE);
                let values = entry.load_range(&Device::host(), range, self.dtype)?;
                sink.write_values(entry.name, start, &values.cast(self.dtype)?)
            }),
        }
    }
}

impl Dequantizing<'_> {
    fn write(&self, weight: &Weight, sink: &Sink) -> Result<()> {
        Piece::all(&weight.shape, [weight.scheme]).iter().try_for_each(|piece| {
            let quantized = weight.load_piece(&piece.device(self.device), piece)?;
            sink.write_values(
                &weight.name,
                piece.values().start,
                &quantized.dequantize(self.dtype)?,
            )
        })
    }

    /// Writes one `matrix` of each of `parts`, one below another and then transposed, as a tensor's
    /// matrix at `place`.
    fn write_transposed(
        &self,
        parts: &[&Weight],
        matrix: usize,
        (name, place): (&str, usize),
        sink: &Sink,
    ) -> Result<()> {
        let ([_, n, k], size) = (matrices(&parts[0].shape), self.dtype.bits() as usize / 8);
        let (host, rows, mut transposed) = (Device::host(), n * parts.len(), Vec::new());
        for cols in parts[0].column_runs() {
            let bytes = 4 * n as u64 * cols.len().next_multiple_of(64) as u64;
            let fits = bytes <= self.device.info().max_buffer_bytes;
            let device = if fits { self.device } else { &host };
            transposed.resize(rows * cols.len() * size, 0);
            for (number, part) in parts.iter().enumerate() {
                let values = part.load_columns(device, matrix, &cols)?.dequantize(self.dtype)?;
                let out = &mut transposed[number * n * size..];
                values.with_bytes(|bytes| match size {
                    2 => transpose::<2>(bytes, n, out, rows),
                    _ => transpose::<4>(bytes, n, out, rows),
                })?;
            }
            sink.write(name, (place * k + cols.start) * rows * size, &transposed)?;
        }
        Ok(())
    }
}

/// Transposes a matrix that has so many `rows`, of values of `SIZE` bytes, into rows that are `pitch`
/// values apart.
fn transpose<const SIZE: usize>(bytes: &[u8], rows: usize, transposed: &mut [u8], pitch: usize) {
    /// Going down only this many rows at a time keeps their cache lines for the next columns.
    const TILE_ROWS: usize = 32;
    let (values, out) = (bytes.as_chunks::<SIZE>().0, transposed.as_chunks_mut::<SIZE>().0);
    let cols = values.len() / rows;
    for (number, tile) in values.chunks(TILE_ROWS * cols).enumerate() {
        for (col, out_row) in out.chunks_mut(pitch).enumerate() {
            let slots = out_row[number * TILE_ROWS..].iter_mut();
            slots.zip(tile[col..].iter().step_by(cols)).for_each(|(slot, value)| *slot = *value);
        }
    }
}
