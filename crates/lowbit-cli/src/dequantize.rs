//! `lowbit dequantize`.

use crate::files::{Destination, INPUT_HELP, left_out, show_left_out};
use crate::output::{print, print_json, size};
use crate::{Common, Result};
use lowbit::DType;
use lowbit_checkpoint::{Checkpoint, Sizes};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Options {
    #[arg(value_name = "IN", help = INPUT_HELP)]
    input: PathBuf,
    #[command(flatten)]
    destination: Destination,
    /// f32, f16 or bf16
    #[arg(long, default_value = "f32")]
    dtype: DType,
    #[command(flatten)]
    common: Common,
}

pub fn run(options: &Options) -> Result {
    let (input, dtype) = (Checkpoint::open(&options.input)?, options.dtype);
    let device = options.common.device_for_files()?;
    let (count, Sizes { input_bytes, output_bytes }) = options
        .destination
        .write(|output| lowbit_checkpoint::dequantize(&input, output, &device, dtype))?;
    let left_out = left_out(&input)?;
    let removed: Vec<_> = input.calibration_scales()?.iter().map(|it| it.name).collect();
    if options.common.json {
        return print_json(&serde_json::json!({
            "device": device.to_string(),
            "dtype": dtype.name(),
            "converted": count,
            "input_bytes": input_bytes,
            "output_bytes": output_bytes,
            "removed": removed,
            "left_out": left_out,
        }));
    }
    let (before, after) = (size(input_bytes), size(output_bytes));
    print(format!("Dequantized {count} tensors to {dtype} on {device}: {before} to {after}"))?;
    if let Some(first) = removed.first() {
        print(format!(
            "Removed the scales of activations and the key-value cache, such as {first:?} (tensors: {})",
            removed.len()
        ))?;
    }
    show_left_out(&left_out)
}
