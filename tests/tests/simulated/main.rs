//! The real CUDA and HIP runtimes, on simulated chips. `scripts/sweep` runs every case on each.

mod command_line;
mod conformance;
#[path = "../examples/mod.rs"]
mod examples;
mod failures;
mod own_kernels;
mod planted;

use lowbit::{DType, Device, Matmul, Quantized, Result, Scheme, Tensor};
use lowbit_conformance::Random;
use lowbit_simulator::{Settings, Simulation};
use lowbit_tests::{in_process, tool};

fn simulation(chip: &str, settings: Settings) -> Simulation {
    Simulation::new(chip.parse().unwrap(), settings, &tool("")).unwrap()
}

fn api_of(chip: &str) -> &'static str {
    if chip.starts_with("sm_") { "cuda" } else { "hip" }
}

/// Runs `body` in a process of its own on a simulated chip. The simulator must find a fault that has
/// `finding` in it, or none if that is empty.
fn finding_on(
    chip: &str,
    settings: Settings,
    finding: &str,
    body: impl FnOnce(&Device) -> Result<()>,
) {
    let simulation = simulation(chip, settings);
    let started = in_process(
        |command| simulation.apply(command),
        || body(&Device::parse(api_of(chip)).unwrap()).unwrap(),
    );
    let found = simulation.findings().join("\n");
    assert!(
        !started || found.contains(finding) && found.is_empty() == finding.is_empty(),
        "found {found:?}"
    );
}

fn on(chip: &str, body: impl FnOnce(&Device) -> Result<()>) {
    finding_on(chip, Settings::default(), "", body);
}

/// A product of small integers, which every path must give exactly.
struct Layer {
    x: Tensor,
    w: Quantized,
    expected: Vec<f32>,
}

impl Layer {
    /// K is long enough to go round any ring, in one slice. Nothing is launched on the device.
    fn new(device: &Device, rows: usize, x: DType, scheme: Scheme) -> Result<Self> {
        let (host, k) = (Device::host(), 1280);
        let x = host.tensor(&Random::new(1).integers(rows * k, 3), [rows, k])?.cast(x)?;
        let codes =
            host.tensor(&Random::new(2).integers(16 * k, 3), [16, k])?.cast(scheme.element())?;
        let twos = |shape: &[usize]| host.tensor(&[2.0f32], [])?.broadcast(shape)?.contiguous();
        let scales = twos(&scheme.scale_shape(&[16, k]))?.cast(scheme.scale_dtype())?;
        let global = scheme.global().map(|_| twos(&[])).transpose()?;
        let w = Quantized::from_parts(scheme, &codes, &scales, global.as_ref())?;
        let device = device.with_tuning(lowbit::Tuning { slices: Some(1), ..device.tuning() });
        Ok(Self {
            expected: x.matmul(&w)?.to_vec()?,
            x: x.to_device(&device)?,
            w: w.to_device(&device)?,
        })
    }

    /// One that Hopper multiplies with `wgmma`.
    fn tall(device: &Device) -> Result<Self> {
        Self::new(device, 70, DType::E4M3, Scheme::FP8_ROW)
    }

    fn is_right(&self) -> Result<bool> {
        Ok(self.x.matmul(&self.w)?.to_vec::<f32>()? == self.expected)
    }

    fn kernel(&self) -> Result<&'static str> {
        Ok(Matmul::new(&self.x, &self.w).path()?.kernel)
    }
}
