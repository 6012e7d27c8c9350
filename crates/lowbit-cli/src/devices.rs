//! `lowbit devices`.

use crate::output::{driver_hints, print, print_json, printable, size};
use crate::{Common, Result};
use lowbit::{Device, DeviceKind};
use serde::Serialize;
use std::collections::BTreeMap;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    common: Common,
}

/// A device, as reports describe it.
#[derive(Serialize)]
pub struct Description {
    name: String,
    model: String,
    kind: &'static str,
    target: Option<&'static str>,
    max_buffer_bytes: u64,
    /// For each format, the instruction that converts to it, or "software".
    conversions: BTreeMap<&'static str, String>,
    products: Vec<String>,
}

impl Description {
    pub fn of(device: &Device) -> Self {
        let info = device.info();
        let conversion = |dtype: lowbit::DType| {
            let native = info.conversions.iter().find(|(native, _)| *native == dtype);
            (dtype.name(), native.map_or("software".into(), |(_, instruction)| instruction.clone()))
        };
        Self {
            name: info.name.clone(),
            model: info.model.clone(),
            kind: match info.kind {
                DeviceKind::Gpu => "gpu",
                DeviceKind::Software => "software adapter",
                DeviceKind::Host => "host",
            },
            target: info.target.map(|target| target.name()),
            max_buffer_bytes: info.max_buffer_bytes,
            conversions: lowbit::DType::FLOATS
                .into_iter()
                .filter(|dtype| dtype.bits() < 32)
                .map(conversion)
                .collect(),
            products: info.products.clone(),
        }
    }

    pub fn headline(&self) -> String {
        printable(&format!("{} ({})", self.name, self.model))
    }

    fn details(&self) -> Vec<String> {
        let (software, native): (Vec<_>, Vec<_>) =
            self.conversions.iter().partition(|(_, how)| *how == "software");
        let software: Vec<_> = software.into_iter().map(|(name, _)| *name).collect();
        let mut lines = Vec::from_iter(self.target.map(|target| {
            format!(
                "target     {target} ({}), buffers up to {}",
                self.kind,
                size(self.max_buffer_bytes)
            )
        }));
        lines.extend(
            native.iter().map(|(name, instruction)| format!("native     {name}: {instruction}")),
        );
        lines.push(format!("software   {}", software.join(" ")));
        lines.extend(self.products.iter().map(|instruction| format!("product    {instruction}")));
        lines
    }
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
            device.headline(),
            if device.name == report.selected { "  [selected]" } else { "" }
        ))?;
        device.details().iter().try_for_each(|line| print(format!("  {line}")))?;
    }
    report.unavailable.iter().chain(&report.hints).try_for_each(print)
}
