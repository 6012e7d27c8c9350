//! Casting every float tensor of a file.

use crate::read::stored_type;
use crate::write::{Existing, Planned, Writer};
use crate::{Entry, Result, SafetensorsFile};
use lowbit::{Cast, DType, Device, Overflow};
use std::cmp::Reverse;
use std::path::Path;

/// The values that go to the device at a time. As f32 they fit WebGPU's smallest buffer limit.
const PIECE: usize = 1 << 22;

/// How to cast a file.
#[derive(Clone, Copy, Debug)]
pub struct CastOptions {
    /// The type of every float tensor of the output.
    pub to: DType,
    /// What overflow gives.
    pub overflow: Overflow,
    /// What to do about an output that is there already.
    pub existing: Existing,
}

/// What a cast did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CastReport {
    /// The float tensors.
    pub converted: usize,
    /// The other tensors, which were copied byte for byte.
    pub copied: usize,
    /// The size of the input's tensors.
    pub input_bytes: u64,
    /// The size of the output's tensors.
    pub output_bytes: u64,
    /// The values past the format's largest, which were clipped to it or became non-finite.
    pub out_of_range: u64,
    /// The NaNs that became the largest value, in a format that has no NaN.
    pub lost_nans: u64,
}

/// Writes `input` to `output` with every float tensor cast, unscaled. Names, shapes, other tensors
/// and metadata are kept. `progress` is told of each so many bytes of input.
pub fn cast(
    input: &SafetensorsFile,
    output: &Path,
    device: &Device,
    options: CastOptions,
    mut progress: impl FnMut(u64),
) -> Result<CastReport> {
    let CastOptions { to, overflow, existing } = options;
    let stored = |entry: &Entry| {
        if entry.is_float() { stored_type(to) } else { entry.stored }
    };
    // Widest first, so that every tensor stays aligned to its own type.
    let mut entries: Vec<_> = input.entries().collect();
    entries.sort_by_key(|entry| Reverse(stored(entry).bitsize()));
    let mut planned = Vec::new();
    for entry in &entries {
        let (dtype, len) = (stored(entry), entry.len());
        if !(len * dtype.bitsize()).is_multiple_of(8) {
            return Err(entry.error(format!(
                "has {len} values, which as {to} are not the whole bytes that safetensors needs"
            )));
        }
        planned.push(Planned {
            name: &entry.name,
            dtype,
            shape: entry.shape,
            size: len * dtype.bitsize() / 8,
        });
    }

    let mut writer = Writer::create(output, input.path(), existing, &planned, input.metadata())?;
    let mut report = CastReport::default();
    for (entry, planned) in entries.iter().zip(&planned) {
        report.input_bytes += entry.size_bytes() as u64;
        report.output_bytes += planned.size as u64;
        *if entry.is_float() { &mut report.converted } else { &mut report.copied } += 1;
        if entry.stored == planned.dtype {
            writer.write(entry.bytes)?;
            progress(entry.size_bytes() as u64);
            continue;
        }
        for start in (0..entry.len()).step_by(PIECE) {
            let piece =
                entry.load_for_cast(&Device::host(), start..entry.len().min(start + PIECE), to)?;
            writer.write(
                &Cast::new(&piece.to_device(device)?, to).overflow(overflow).run()?.to_bytes()?,
            )?;
            report.count_losses(&piece, to)?;
            progress((piece.len() * entry.stored.bitsize() / 8) as u64);
        }
    }
    writer.finish()?;
    Ok(report)
}

impl CastReport {
    fn count_losses(&mut self, piece: &lowbit::Tensor, to: DType) -> Result<()> {
        let Some(format) = to
            .format()
            .filter(|format| piece.dtype().format().is_some_and(|from| !format.holds(from)))
        else {
            return Ok(());
        };
        let (max, values) = (format.max_value(), piece.cast(DType::F32)?.to_vec::<f32>()?);
        self.out_of_range += values.iter().filter(|value| value.abs() > max).count() as u64;
        if !format.has_nan() {
            self.lost_nans += values.iter().filter(|value| value.is_nan()).count() as u64;
        }
        Ok(())
    }
}
