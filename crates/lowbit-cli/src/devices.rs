//! `lowbit devices`.

use crate::output::{driver_hints, print, print_json, printable, size};
use crate::{Common, Result};
use lowbit::Device;
use lowbit_conformance::Description;
use serde::Serialize;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    common: Common,
}

fn details(device: &Description) -> Vec<String> {
    let (software, native): (Vec<_>, Vec<_>) =
        device.conversions.iter().partition(|(_, how)| *how == "software");
    let software: Vec<_> = software.into_iter().map(|(name, _)| name.as_str()).collect();
    let (kind, limit) = (&device.kind, size(device.max_buffer_bytes));
    let target =
        device.target.iter().map(|it| format!("target     {it} ({kind}), buffers up to {limit}"));
    let planes = device.target.iter().map(|_| match device.plane_width {
        Some(width) => format!("planes     {width} units"),
        None => "planes     none, so reductions use shared memory".to_owned(),
    });
    target
        .chain(device.driver.iter().map(|driver| format!("driver     {driver}")))
        .chain(native.iter().map(|(name, how)| format!("native     {name}: {how}")))
        .chain([format!("software   {}", software.join(" "))])
        .chain(device.products.iter().map(|instruction| format!("product    {instruction}")))
        .chain(planes)
        .collect()
}

#[derive(Serialize)]
struct Report {
    /// The device that other commands would take.
    selected: String,
    devices: Vec<Description>,
    unavailable: Vec<String>,
    hints: Vec<String>,
}

pub fn run(options: &Options) -> Result {
    let selected = options.common.device()?;
    let found =
        if options.common.device.is_some() { vec![Ok(selected.clone())] } else { Device::all() };
    let report = Report {
        selected: selected.to_string(),
        devices: found.iter().flatten().map(Description::of).collect(),
        unavailable: found
            .iter()
            .filter_map(|device| device.as_ref().err().map(ToString::to_string))
            .collect(),
        hints: driver_hints("devices"),
    };
    if options.common.json {
        return print_json(&report);
    }
    for device in &report.devices {
        print(format!(
            "{}{}",
            printable(&device.to_string()),
            if device.name == report.selected { "  [selected]" } else { "" }
        ))?;
        details(device).iter().try_for_each(|line| print(format!("  {}", printable(line))))?;
    }
    report.unavailable.iter().chain(&report.hints).try_for_each(print)
}
