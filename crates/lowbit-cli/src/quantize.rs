//! `lowbit quantize`.

use crate::files::{Destination, INPUT_HELP, left_out, show_left_out};
use crate::output::{print, print_json, printable, size, table};
use crate::{Common, Result};
use lowbit::{DType, ScaleRule, Scheme};
use lowbit_checkpoint::{Checkpoint, LayerReport, Layout, QuantizeOptions};
use serde_json::json;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Options {
    #[arg(value_name = "IN", help = INPUT_HELP)]
    input: PathBuf,
    #[command(flatten)]
    destination: Destination,
    /// fp8-tensor, fp8-row, fp8-group, fp8-block, mxfp8, mxfp6, mxfp4 or nvfp4
    #[arg(long)]
    scheme: Scheme,
    /// The format of the codes [default: the scheme's]
    #[arg(long, value_name = "FORMAT")]
    element: Option<DType>,
    /// floor, ceil, rceil or even
    #[arg(long)]
    scale_rule: Option<ScaleRule>,
    /// compressed-tensors, deepseek or lowbit [default: the first if it can hold the result, else the last]
    #[arg(long)]
    layout: Option<Layout>,
    /// Also take the matrices whose names contain this text, or match it if it has wildcards
    #[arg(long, value_name = "PATTERN")]
    include: Vec<String>,
    /// Leave such matrices as they are
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,
    #[command(flatten)]
    common: Common,
}

pub fn run(options: &Options) -> Result {
    let scheme =
        options.element.map_or(Ok(options.scheme), |it| options.scheme.with_element(it))?;
    let scheme = options.scale_rule.map_or(Ok(scheme), |rule| scheme.with_rule(rule))?;
    let (input, device) = (Checkpoint::open(&options.input)?, options.common.device_for_files()?);
    let (include, exclude) = (options.include.clone(), options.exclude.clone());
    let how = QuantizeOptions { scheme, layout: options.layout, include, exclude };
    let report = options
        .destination
        .write(|output| lowbit_checkpoint::quantize(&input, output, &device, &how))?;

    let left_out = left_out(&input)?;
    if options.common.json {
        let layer = |LayerReport { name, shape, scheme, bytes, error }: &LayerReport| json!({"name": name, "shape": shape, "scheme": scheme.to_string(), "bytes": bytes, "error": error});
        return print_json(&json!({
            "device": device.to_string(),
            "scheme": scheme.to_string(),
            "layout": report.layout.to_string(),
            "objection": report.objection,
            "removed": report.removed,
            "layers": report.layers.iter().map(layer).collect::<Vec<_>>(),
            "input_bytes": report.sizes.input_bytes,
            "output_bytes": report.sizes.output_bytes,
            "left_out": left_out,
        }));
    }
    let row = |LayerReport { name, shape, bytes, error, .. }: &LayerReport| {
        let error =
            if error.is_finite() { format!("{:.2}%", 100.0 * error) } else { "not finite".into() };
        vec![name.clone(), format!("{shape:?}"), size(*bytes as u64), error]
    };
    print(table(&["Layer", "Shape", ">Size", ">Error"], report.layers.iter().map(row)))?;
    let (before, after) = (size(report.sizes.input_bytes), size(report.sizes.output_bytes));
    let (count, layout) = (report.layers.len(), report.layout);
    print(format!(
        "\nQuantized {count} tensors to {scheme} on {device}, in the {layout} layout: {before} to {after}"
    ))?;
    show_left_out(&left_out)?;
    for setting in &report.removed {
        print(format!("Removed {setting}, which these weights or this layout cannot keep"))?;
    }
    report.objection.map_or(Ok(()), |why| {
        print(format!("Only lowbit reads this layout. Tensor {}.", printable(&why)))
    })
}
