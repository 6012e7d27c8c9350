//! Turning a checkpoint's quantized tensors back into plain ones.

use crate::entry::stored_type;
use crate::header::Planned;
use crate::piece::Piece;
use crate::rewrite::{Conversion, Sink, rewrite};
use crate::{Checkpoint, Entry, Error, Output, Result, Sizes, Weight};
use lowbit::{DType, Device};

/// Writes `input` with each quantized tensor as f32, f16 or bf16, under its original name. Gives
/// the number of those tensors.
pub fn dequantize(
    input: &Checkpoint,
    output: Output,
    device: &Device,
    dtype: DType,
) -> Result<(usize, Sizes)> {
    let contents = input.contents()?;
    if contents.weights.is_empty() {
        return Err(match contents.plain.iter().find(|entry| entry.is_narrow()) {
            Some(entry) => {
                entry.error("has no scale, nor has any other; cast converts such tensors")
            }
            None => Error::unsupported(input.path(), "holds no quantized tensor that lowbit reads"),
        });
    }
    let conversions: Vec<_> =
        contents.weights.iter().map(|weight| Dequantizing { weight, device, dtype }).collect();
    Ok((conversions.len(), rewrite(input, output, &conversions, &[], &[])?.1))
}

struct Dequantizing<'a> {
    weight: &'a Weight<'a>,
    device: &'a Device,
    dtype: DType,
}

impl Conversion for Dequantizing<'_> {
    type Report = ();

    fn inputs(&self) -> Vec<Entry<'_>> {
        self.weight.entries()
    }

    fn outputs(&self) -> Vec<Planned> {
        let Weight { name, shape, .. } = self.weight.clone();
        vec![Planned { name, dtype: stored_type(self.dtype), shape }]
    }

    fn run(&self, sink: &Sink) -> Result<()> {
        let Self { weight, device, dtype } = *self;
        Piece::all(&weight.shape, [weight.scheme]).iter().try_for_each(|piece| {
            let values = weight.load_piece(&piece.device(device), piece)?.dequantize(dtype)?;
            sink.write_values(&weight.name, piece.values().start, &values)
        })
    }
}
