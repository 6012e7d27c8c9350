//! The cases that every lowbit backend must pass, and the independent [`reference`](mod@reference)
//! that they are judged by. The tests and `lowbit conform` both run them.
//!
//! ```
//! let device = lowbit::Device::host();
//! for case in lowbit_conformance::cases().iter().filter(|case| case.name.starts_with("fault/")) {
//!     case.run(&device).unwrap();
//! }
//! ```

mod cases;
mod check;
mod random;
pub mod reference;
mod views;

pub use check::{Failure, Outcome, expect_quantized, expect_quantized_near};
pub use random::Random;

use lowbit::{Device, Target, TestSettings};

type Body = dyn Fn(&Device) -> Outcome + Send + Sync;

/// One thing that a device must get right.
pub struct Case {
    /// Its subject and what it checks, as in `cast/midpoints of e4m3`.
    pub name: String,
    body: Box<Body>,
}

impl Case {
    /// Runs it, with outputs poisoned first. A native path that gives way to software fails.
    pub fn run(&self, device: &Device) -> Outcome {
        let before = device.fallbacks();
        (self.body)(&poisoned(device))?;
        let fallback = device.fallbacks().into_iter().find(|fallback| !before.contains(fallback));
        fallback.map_or(Ok(()), |fallback| Err(Failure(fallback)))
    }
}

#[derive(Default)]
struct Suite(Vec<Case>);

impl Suite {
    fn add(
        &mut self,
        name: impl Into<String>,
        body: impl Fn(&Device) -> Outcome + Send + Sync + 'static,
    ) {
        self.0.push(Case { name: name.into(), body: Box::new(body) });
    }
}

/// The usual cases.
pub fn cases() -> Vec<Case> {
    let mut suite = Suite::default();
    for add in [
        cases::faults::add,
        cases::cast::add,
        cases::quantize::add,
        cases::matmul::add,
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
