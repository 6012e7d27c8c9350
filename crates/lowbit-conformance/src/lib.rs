//! The cases that every lowbit backend must pass, and the independent [`reference`](mod@reference)
//! that they are judged by. The tests and `lowbit conform` both run them.
//!
//! ```
//! let device = lowbit::Device::host();
//! for case in lowbit_conformance::cases().iter().filter(|case| case.name.starts_with("fault/")) {
//!     case.run(&device).unwrap();
//! }
//! ```

mod attention;
mod cases;
mod check;
pub mod compare;
mod products;
mod random;
pub mod reference;
mod report;
mod trace;
mod views;

pub use check::{Failure, Outcome, expect_quantized, expect_quantized_near};
pub use random::Random;
pub use report::{Agreement, Description, Report, Verdict};

use lowbit::cubecl::future::block_on;
use lowbit::{Device, Target, TestSettings};
use std::pin::Pin;
use std::sync::Arc;

type Running<'a> = Pin<Box<dyn Future<Output = Outcome> + 'a>>;
type Body = dyn for<'a> Fn(&'a Device) -> Running<'a> + Send + Sync;

/// One thing that a device must get right.
pub struct Case {
    /// Its subject and what it checks, as in `cast/midpoints of e4m3`. Reports are compared by
    /// name, so a case whose inputs change takes a new one.
    pub name: String,
    body: Box<Body>,
}

impl Case {
    /// The digest that every device must give, for a usual case that has exact results.
    pub fn expected_digest(&self) -> Option<&'static str> {
        // Users' stored reports hold these, so a line may be added but never changed.
        let mut lines = include_str!("digests.txt").lines().filter_map(|line| line.split_once(' '));
        lines.find(|(_, name)| *name == self.name).map(|(digest, _)| digest)
    }

    /// Runs it, with outputs poisoned first. It also fails if a kernel fails its self-check, or if its
    /// digest is not the expected one.
    pub async fn judge(&self, device: &Device) -> Verdict {
        let (start, before) = (web_time::Instant::now(), device.fallbacks());
        let (outcome, trace) = trace::traced((self.body)(&poisoned(device))).await;
        let fallback = device.fallbacks().into_iter().find(|fallback| !before.contains(fallback));
        let digest = trace.digest.map(|digest| format!("{digest:016x}"));
        let unexpected =
            self.expected_digest().filter(|&expected| digest.as_deref() != Some(expected));
        let unexpected = unexpected.map(|expected| {
            format!("its digest is {}, not {expected}", digest.as_deref().unwrap_or("missing"))
        });
        Verdict {
            name: self.name.clone(),
            failure: outcome.err().map(|failure| failure.0).or(fallback).or(unexpected),
            digest,
            paths: trace.paths.into_iter().collect(),
            seconds: start.elapsed().as_secs_f64(),
        }
    }

    /// [`Case::judge`], waiting for it, which a browser cannot.
    pub fn run(&self, device: &Device) -> Outcome {
        block_on(self.judge(device)).failure.map_or(Ok(()), |failure| Err(Failure(failure)))
    }
}

#[derive(Default)]
struct Suite(Vec<Case>);

impl Suite {
    fn add(
        &mut self,
        name: impl Into<String>,
        body: impl AsyncFn(&Device) -> Outcome + Send + Sync + 'static,
    ) {
        let shared = Arc::new(body);
        let body: Box<Body> = Box::new(move |device| {
            let body = shared.clone();
            Box::pin(async move { body(device).await })
        });
        self.0.push(Case { name: name.into(), body });
    }
}

/// The usual cases.
pub fn cases() -> Vec<Case> {
    let mut suite = Suite::default();
    for add in [
        cases::faults::add,
        cases::cast::add,
        cases::quantize::add,
        cases::rows::add,
        cases::hadamard::add,
        cases::matmul::add,
        cases::epilogue::add,
        cases::tall::add,
        cases::attention::add,
        cases::limits::add,
    ] {
        add(&mut suite);
    }
    suite.0
}

/// The cases that cast all 2^32 values of f32. They take minutes.
pub fn exhaustive_cases() -> Vec<Case> {
    let mut suite = Suite::default();
    cases::cast::add_full(&mut suite);
    suite.0
}

/// Every device that runs kernels, then the first of them modelling each vendor's chips, all with
/// outputs poisoned. It is an error if there is none.
pub fn kernel_devices() -> lowbit::Result<Vec<Device>> {
    let mut devices = Device::all().into_iter().collect::<lowbit::Result<Vec<_>>>()?;
    devices.retain(|device| device.client().is_some());
    let first = devices.first().cloned().map_or_else(|| Device::parse("wgpu"), Ok)?;
    for target in [
        Target::WGSL,
        Target::SM_80,
        Target::SM_89,
        Target::SM_120A,
        Target::GFX942,
        Target::GFX950,
        Target::GFX1201,
    ] {
        devices.push(first.modelling(target)?);
    }
    Ok(devices.iter().map(poisoned).collect())
}

fn poisoned(device: &Device) -> Device {
    device.with_test_settings(TestSettings { poison_outputs: true, ..TestSettings::default() })
}
