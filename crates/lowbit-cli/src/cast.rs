//! `lowbit cast`.

use crate::files::{Destination, INPUT_HELP, left_out, show_left_out};
use crate::output::{print, print_json, size};
use crate::{Common, Result};
use lowbit::{DType, Overflow};
use lowbit_checkpoint::Checkpoint;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Options {
    #[arg(value_name = "IN", help = INPUT_HELP)]
    input: PathBuf,
    #[command(flatten)]
    destination: Destination,
    /// e4m3, e5m2, e4m3fnuz, e5m2fnuz, e2m3, e3m2, e2m1, e8m0, f16, bf16 or f32
    #[arg(long, value_name = "FORMAT")]
    to: DType,
    /// Let overflow give infinity or NaN, where the format has one
    #[arg(long)]
    no_saturate: bool,
    #[command(flatten)]
    common: Common,
}

pub fn run(options: &Options) -> Result {
    let input = Checkpoint::open(&options.input)?;
    let (device, to) = (options.common.device_for_files()?, options.to);
    let overflow = if options.no_saturate { Overflow::NonFinite } else { Overflow::Saturate };
    let report = options
        .destination
        .write(|output| lowbit_checkpoint::cast(&input, output, &device, to, overflow))?;

    let left_out = left_out(&input)?;
    if options.common.json {
        return print_json(&serde_json::json!({
            "device": device.to_string(),
            "format": to.name(),
            "converted": report.converted,
            "copied": report.copied,
            "input_bytes": report.sizes.input_bytes,
            "output_bytes": report.sizes.output_bytes,
            "left_out": left_out,
            "out_of_range": report.out_of_range,
            "lost_nans": report.lost_nans,
        }));
    }
    let (before, after) = (size(report.sizes.input_bytes), size(report.sizes.output_bytes));
    print(format!(
        "Cast {} tensors to {to} on {device}, and copied {}: {before} to {after}",
        report.converted, report.copied
    ))?;
    show_left_out(&left_out)?;
    if report.out_of_range > 0 {
        let fate = if options.no_saturate && to.bits() >= 8 {
            "rounded to it or overflowed"
        } else {
            "were clipped"
        };
        print(format!("{} values were past the largest {to}, and {fate}", report.out_of_range))?;
    }
    if report.lost_nans > 0 {
        print(format!("{} NaNs became the largest {to}, which has no NaN", report.lost_nans))?;
    }
    Ok(())
}
