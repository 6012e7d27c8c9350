//! `lowbit conform`.

use crate::output::{print, print_json, printable, progress};
use crate::{Common, Result};
use lowbit::cubecl::future::block_on;
use lowbit::{Device, Target};
use lowbit_conformance::{Agreement, Description, Report};
use serde::Serialize;
use std::path::{Path, PathBuf};

/// How many differing cases are named in text.
const NAMED: usize = 10;

#[derive(clap::Args)]
pub struct Options {
    /// Run this target's kernels with a model of each instruction, such as sm_89, gfx942 or gfx1201
    #[arg(long = "as", value_name = "TARGET")]
    target: Option<Target>,
    /// Also cast all 2^32 values of f32 to each format; takes minutes
    #[arg(long)]
    full: bool,
    /// Run only the cases whose name contains this; can be repeated
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// Run only every Nth of those cases, from the Ith on, so that N processes can share them
    #[arg(long, value_name = "I/N", value_parser = shard)]
    shard: Option<(usize, usize)>,
    /// Also compare exact results with a report that `conform --json` wrote on another machine
    #[arg(long, value_name = "FILE")]
    against: Option<PathBuf>,
    #[command(flatten)]
    common: Common,
}

fn shard(text: &str) -> Result<(usize, usize), &'static str> {
    let numbers =
        text.split_once('/').and_then(|(own, all)| own.parse().ok().zip(all.parse().ok()));
    numbers
        .filter(|&(own, all)| (1..=all).contains(&own))
        .ok_or("expected I/N with I from 1 to N, as in 2/8")
}

#[derive(Serialize)]
struct Output<'a> {
    #[serde(flatten)]
    report: &'a Report,
    #[serde(skip_serializing_if = "Option::is_none")]
    against: Option<&'a Agreement>,
}

fn read(path: &Path) -> Result<Report> {
    #[derive(serde::Deserialize)]
    struct Versioned {
        #[serde(default)]
        format: u32,
    }
    let bytes = std::fs::read(path).map_err(|error| format!("cannot read {path:?}: {error}"))?;
    let text = encoding_rs::UTF_8.decode(&bytes).0;
    let damaged = |error| format!("{path:?} is not a report of `lowbit conform --json`: {error}");
    let Versioned { format } = serde_json::from_str(&text).map_err(damaged)?;
    if format > Report::FORMAT {
        return Err(
            format!("{path:?} is in report format {format}, which needs a later lowbit").into()
        );
    }
    let report = serde_json::from_str(&text).map_err(damaged)?;
    if format == 0 {
        return Err(format!("{path:?} has no digests: write it again with this lowbit").into());
    }
    Ok(report)
}

fn show_agreement(agreement: &Agreement, other: &Description) -> Result {
    let Agreement { identical, bounded, different, unshared } = agreement;
    print(printable(&format!("against {other}")))?;
    different.iter().take(NAMED).try_for_each(|name| print(format!("DIFFERS {name}")))?;
    let count = different.len();
    print(format!(
        "{identical} identical, {bounded} within bounds on both, {count} differ, {unshared} in one report only"
    ))
}

fn device(options: &Options) -> Result<Device> {
    let device = options.common.device()?;
    let Some(target) = options.target else {
        return Ok(device);
    };
    // A model needs kernels, so a software adapter beats a host that nobody asked for.
    let named = options.common.device.is_some()
        || std::env::var_os("LOWBIT_DEVICE").is_some_and(|name| !name.is_empty());
    let device = if device.client().is_none() && !named { Device::parse("wgpu")? } else { device };
    Ok(options.common.tuned(&device.modelling(target)?))
}

pub fn run(options: &Options) -> Result {
    let device = device(options)?;
    let mut cases = lowbit_conformance::cases();
    if options.full {
        cases.extend(lowbit_conformance::exhaustive_cases());
    }
    if let Some(text) =
        options.only.iter().find(|&text| !cases.iter().any(|case| case.name.contains(text)))
    {
        return Err(format!("no case has {text:?} in its name").into());
    }
    cases.retain(|case| {
        options.only.is_empty() || options.only.iter().any(|text| case.name.contains(text))
    });
    let (own, all) = options.shard.unwrap_or((1, 1));
    let cases: Vec<_> = cases.into_iter().skip(own - 1).step_by(all).collect();

    let other = options.against.as_deref().map(read).transpose()?;
    if let Some(other) = &other
        && !other.cases.iter().any(|theirs| cases.iter().any(|case| case.name == theirs.name))
    {
        return Err("the report to compare with has none of these cases".into());
    }

    let bar = progress(cases.len() as u64);
    let mut verdicts = Vec::new();
    for case in bar.wrap_iter(cases.iter()) {
        bar.set_message(case.name.clone());
        let verdict = block_on(case.judge(&device));
        if let Some(failure) = verdict.failure.as_ref().filter(|_| !options.common.json) {
            bar.suspend(|| print(printable(&format!("FAILED {}: {failure}", case.name))))?;
        }
        verdicts.push(verdict);
    }
    drop(bar);

    let report = Report::new(Description::of(&device), verdicts);
    let agreement = other.as_ref().map(|other| report.against(other));
    let Report { passed, failed, .. } = report;
    if options.common.json {
        print_json(&Output { report: &report, against: agreement.as_ref() })?;
    } else {
        print(format!(
            "{}\n{passed} passed, {failed} failed",
            printable(&report.device.to_string())
        ))?;
        agreement
            .iter()
            .zip(&other)
            .try_for_each(|(it, other)| show_agreement(it, &other.device))?;
    }
    match agreement.as_ref().and_then(|agreement| agreement.different.first()) {
        _ if failed > 0 => {
            Err(format!("{failed} of {} cases differ on {device}", cases.len()).into())
        }
        Some(first) => Err(format!("the two machines differ, first in {first:?}").into()),
        None => Ok(()),
    }
}
