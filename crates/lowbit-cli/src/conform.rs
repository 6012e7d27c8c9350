//! `lowbit conform`.

use crate::devices::Description;
use crate::output::{print, print_json, printable, progress};
use crate::{Common, Result};
use lowbit::{Device, Target};
use serde::Serialize;

#[derive(clap::Args)]
pub struct Options {
    /// Run this target's kernels with a model of each instruction, such as sm_89, gfx942 or gfx1201
    #[arg(long = "as", value_name = "TARGET")]
    target: Option<Target>,
    /// Also cast all 2^32 values of f32 to each format; takes minutes
    #[arg(long)]
    full: bool,
    /// Run only the cases whose name contains this
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
    #[command(flatten)]
    common: Common,
}

#[derive(Serialize)]
struct Verdict {
    name: String,
    failure: Option<String>,
    seconds: f64,
}

#[derive(Serialize)]
struct Report {
    device: Description,
    passed: usize,
    failed: usize,
    cases: Vec<Verdict>,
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
    if let Some(text) = &options.only {
        cases.retain(|case| case.name.contains(text));
        if cases.is_empty() {
            return Err(format!("no case has {text:?} in its name").into());
        }
    }

    let bar = progress(cases.len() as u64);
    let mut verdicts = Vec::new();
    for case in cases {
        bar.set_message(case.name.clone());
        let start = std::time::Instant::now();
        let failure = case.run(&device).err().map(|failure| failure.0);
        if let Some(failure) = failure.as_ref().filter(|_| !options.common.json) {
            bar.suspend(|| print(printable(&format!("FAILED {}: {failure}", case.name))))?;
        }
        verdicts.push(Verdict { name: case.name, failure, seconds: start.elapsed().as_secs_f64() });
        bar.inc(1);
    }
    drop(bar);

    let failed = verdicts.iter().filter(|verdict| verdict.failure.is_some()).count();
    let report = Report {
        device: Description::of(&device),
        passed: verdicts.len() - failed,
        failed,
        cases: verdicts,
    };
    if options.common.json {
        print_json(&report)?;
    } else {
        print(format!("{}\n{} passed, {failed} failed", report.device.headline(), report.passed))?;
    }
    if failed > 0 {
        Err(format!("{failed} of {} cases differ on {device}", report.cases.len()).into())
    } else {
        Ok(())
    }
}
