//! Casting every float tensor of a checkpoint.

use crate::container::Planned;
use crate::entry::stored_type;
use crate::piece::PIECE;
use crate::rewrite::{Conversion, Sink, rewrite};
use crate::{Checkpoint, Entry, Error, Output, Result, Sizes};
use lowbit::{Cast, DType, Device, Overflow, Tensor};

/// What a cast did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CastReport {
    /// The float tensors.
    pub converted: usize,
    /// The other tensors, which were copied byte for byte.
    pub copied: usize,
    /// The size of the tensors before and after.
    pub sizes: Sizes,
    /// The values past the format's largest, which were clipped to it or became non-finite.
    pub out_of_range: u64,
    /// The NaNs that became the largest value, in a format that has no NaN.
    pub lost_nans: u64,
}

/// Writes `input` with every float tensor cast, unscaled. Names, shapes and all else are kept.
pub fn cast(
    input: &Checkpoint,
    output: Output,
    device: &Device,
    to: DType,
    overflow: Overflow,
) -> Result<CastReport> {
    if input.config.declared()?.quantized || !input.contents()?.weights.is_empty() {
        return Err(Error::unsupported(input.path(), "is quantized, so dequantize it first"));
    }
    let floats = input.entries().filter(Entry::is_float);
    let converted = floats.count();
    let casts: Vec<_> = input
        .entries()
        .filter(|entry| entry.is_float() && !entry.is(stored_type(to)))
        .map(|entry| Casting { entry, device, to, overflow })
        .collect();
    let (losses, sizes) = rewrite(input, output, &casts, &[], &[])?;
    Ok(CastReport {
        converted,
        copied: input.entries().count() - converted,
        sizes,
        out_of_range: losses.iter().map(|losses| losses.out_of_range).sum(),
        lost_nans: losses.iter().map(|losses| losses.nans).sum(),
    })
}

struct Casting<'a> {
    entry: Entry<'a>,
    device: &'a Device,
    to: DType,
    overflow: Overflow,
}

#[derive(Default)]
struct Losses {
    out_of_range: u64,
    nans: u64,
}

impl Conversion for Casting<'_> {
    type Report = Losses;

    fn inputs(&self) -> Vec<Entry<'_>> {
        vec![self.entry]
    }

    fn outputs(&self) -> Vec<Planned> {
        let Entry { name, shape, .. } = self.entry;
        vec![Planned { name: name.into(), dtype: stored_type(self.to), shape: shape.into() }]
    }

    fn run(&self, sink: &Sink) -> Result<Losses> {
        let (Self { entry, device, to, overflow }, mut losses) = (self, Losses::default());
        for start in (0..entry.len()).step_by(PIECE) {
            let piece =
                entry.load_range(&Device::host(), start..entry.len().min(start + PIECE), *to)?;
            let cast = Cast::new(&piece.to_device(device)?, *to).overflow(*overflow).run()?;
            sink.write_values(entry.name, start, &cast)?;
            losses.count(&piece, *to)?;
        }
        Ok(losses)
    }
}

impl Losses {
    fn count(&mut self, piece: &Tensor, to: DType) -> Result<()> {
        let formats = to.format().zip(piece.dtype().format());
        let Some((format, _)) = formats.filter(|(to, from)| !to.holds(*from)) else {
            return Ok(());
        };
        let (max, values) = (format.max_value(), piece.cast(DType::F32)?.to_vec::<f32>()?);
        self.out_of_range += values.iter().filter(|value| value.abs() > max).count() as u64;
        if !format.has_nan() {
            self.nans += values.iter().filter(|value| value.is_nan()).count() as u64;
        }
        Ok(())
    }
}
