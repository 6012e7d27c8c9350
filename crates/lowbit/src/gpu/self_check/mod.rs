//! Kernels check themselves on first use, since most have never run on the chip that they meet.
//!
//! A check gives known inputs to the kernel that is about to be used, and compares its results with
//! the host's. The inputs have the types, options and alignment of the caller's, so the kernel is as a rule
//! compiled once for both. One that differs gives way to a plainer kernel, and at last to the host.

mod cast;
mod product;
mod quantize;
mod samples;

use super::Gpu;
use crate::{DType, Device, Error, Result, Tensor};
use cubecl_runtime::dry_run::RealRun;
use lowbit_kernels::isa::Target;
use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

#[derive(Clone, PartialEq, Eq, Hash)]
#[allow(clippy::large_enum_variant, reason = "a box would cost every product an allocation")]
enum Check {
    Cast(cast::Cast),
    Quantize(quantize::Quantize),
    Product(product::Product),
}

/// Each check that has run, and why it failed if it did.
#[derive(Default)]
pub(super) struct Verdicts(Mutex<HashMap<Check, Option<String>>>);

impl Verdicts {
    fn lock(&self) -> MutexGuard<'_, HashMap<Check, Option<String>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What a kernel made of known inputs.
enum Finding {
    Right,
    Wrong,
    TimedOut,
}

/// A value's bits, with one NaN for all.
fn exact(value: f32) -> u32 {
    if value.is_nan() { u32::MAX } else { value.to_bits() }
}

/// Compares tensors with the host's, by the bits that `class` gives each value.
fn compare(actual: &[Tensor], expected: &[Tensor], class: fn(f32) -> u32) -> Result<Finding> {
    let bits = |tensor: &Tensor| -> Result<Vec<u32>> {
        let values = tensor.mirrored(&Device::host())?.cast(DType::F32)?.to_vec::<f32>()?;
        Ok(values.into_iter().map(class).collect())
    };
    let all = |tensors: &[Tensor]| tensors.iter().map(bits).collect::<Result<Vec<_>>>();
    Ok(if all(actual)? == all(expected)? { Finding::Right } else { Finding::Wrong })
}

impl Gpu {
    /// The targets to try, in order: the chip's own, and then the same with software conversions.
    pub(super) fn targets(&self) -> impl Iterator<Item = Target> {
        let software = self.target.without_conversions();
        std::iter::once(self.target).chain((software != self.target).then_some(software))
    }

    /// This device with no checks, and whose failures no sync of the caller's will report.
    fn for_trials(&self) -> Device {
        Device::from_backend(Self { verdicts: None, unread: Default::default(), ..self.clone() })
    }

    /// Whether a check passes. `trial` runs it, if it has not run before.
    ///
    /// An error says nothing of the kernel, so it leaves the check to be tried again.
    fn passes(
        &self,
        check: impl FnOnce() -> Check,
        describe: impl FnOnce() -> String,
        trial: impl FnOnce(&Device) -> Result<Finding>,
    ) -> Result<bool> {
        let Some(verdicts) = self.verdicts.as_ref().filter(|_| !self.tuning.unproven) else {
            return Ok(true);
        };
        let check = check();
        if let Some(failure) = verdicts.lock().get(&check) {
            return Ok(failure.is_none());
        }
        // A capture's warm-up run counts as capturing too, but only the recording refuses to be waited for.
        if self.running()?.is_capturing() && self.drain().is_err() {
            let action =
                "check a kernel while a graph is captured: run the work once before".into();
            return Err(Error::Unsupported { device: self.info.name.clone(), action });
        }
        // No lock is held meanwhile. The host's part runs on rayon, whose threads take up other tasks
        // while they wait, and those may ask for this very check. At worst it runs twice.
        let _even_in_a_dry_run = RealRun::new();
        let failure = match trial(&self.for_trials()) {
            Ok(Finding::Right) => None,
            Ok(Finding::Wrong) => Some("gave wrong answers".into()),
            Ok(Finding::TimedOut) => Some("waited too long at a barrier".into()),
            Err(Error::Device { message, .. }) => {
                self.drain().map(|()| Some(format!("could not run: {message}")))?
            }
            Err(passing) => return Err(passing),
        };
        let mut verdicts = verdicts.lock();
        let verdict = verdicts.entry(check).or_insert_with(|| {
            let failure = format!("{} {}", describe(), failure?);
            log::warn!("{}: {failure}; taking a slower path", self.info.name);
            Some(failure)
        });
        Ok(verdict.is_none())
    }

    /// The first of [`Gpu::targets`] on which a check passes.
    fn first_proven_target(
        &self,
        check: impl Fn(Target) -> Check,
        describe: impl Fn() -> String,
        trial: impl Fn(&Device, Target) -> Result<Finding>,
    ) -> Result<Option<Target>> {
        for target in self.targets() {
            let how = if target == target.without_conversions() { "software" } else { "native" };
            let describe = || format!("the {how} {}", describe());
            if self.passes(|| check(target), describe, |device| trial(device, target))? {
                return Ok(Some(target));
            }
        }
        Ok(None)
    }

    /// The checks that have failed so far.
    pub(crate) fn fallbacks(&self) -> Vec<String> {
        let failures = |verdicts: &Verdicts| verdicts.lock().values().flatten().cloned().collect();
        self.verdicts.as_deref().map(failures).unwrap_or_default()
    }

    /// Runs the smallest kernel that there is, a copy.
    pub(crate) fn probe(&self) -> Result<()> {
        let _even_in_a_dry_run = RealRun::new();
        let copy = self.for_trials().tensor(&[0u32, 7], [2])?.slice(0, 1..2)?.contiguous()?;
        if copy.to_vec::<u32>()? == [7] {
            return Ok(());
        }
        Err(Error::Device {
            device: self.info.name.clone(),
            message: "a copy gave a wrong result".into(),
        })
    }
}

/// Lavapipe plays a hardware WebGPU adapter here. `tests/tests/simulated` covers CUDA and HIP.
#[cfg(all(test, feature = "wgpu"))]
mod tests {
    use super::*;
    use crate::backend::{CastWork, QuantizeWork};
    use crate::{DeviceKind, Matmul, Scheme};

    fn as_hardware() -> Device {
        let client = Device::parse("wgpu").unwrap().client().unwrap().clone();
        Device::from_backend(Gpu::new("wgpu".into(), client, DeviceKind::Gpu))
    }

    /// A cast, a quantization, a dequantization and two products, and the path of the last.
    fn work(device: &Device) -> Result<(Vec<Vec<u8>>, &'static str)> {
        let values: Vec<_> = (0..20 * 48).map(|i| [6.0, -3.0, 1.5, 0.0, 2.0][i % 5]).collect();
        let x = device.tensor::<f32>(&values, [20, 48])?.cast(DType::BF16)?;
        let (w, row) = (x.quantize(Scheme::MXFP4)?, x.slice(0, 0..1)?);
        let results = [w.dequantize(DType::F32)?, row.matmul(&w)?, x.matmul(&w)?];
        Ok((
            results.iter().map(Tensor::to_bytes).collect::<Result<_>>()?,
            Matmul::new(&x, &w).path()?.kernel,
        ))
    }

    #[test]
    fn a_sample_takes_the_kernel_that_the_callers_tensor_does() -> Result<()> {
        let device = Device::offline(Target::SM_90A);
        let (gpu, target) = (device.gpu()?, Target::SM_90A);
        for (dtype, shape) in [
            (DType::F32, [3000, 4096]),
            (DType::BF16, [20, 70_001]),
            (DType::E2M3, [5, 48]),
            (DType::E4M3, [1, 3]),
        ] {
            let dense = device.zeros(dtype, shape)?;
            let views = [
                dense.transpose()?,
                dense.slice(1, 1..shape[1])?,
                dense.slice(0, 0..1)?,
                dense.reshape([dense.len()])?,
                dense,
            ];
            for view in &views {
                let cast = |input| {
                    let overflow = Some(crate::Overflow::Saturate);
                    let work = CastWork {
                        input,
                        scaling: None,
                        to: DType::F16,
                        overflow,
                        seed: None,
                        pitch: input.layout().cols(),
                    };
                    cast::Cast::of(&work, target)
                };
                assert_eq!(cast(&cast::sample(view)?), cast(view), "{:?}", view.layout());
                for (_, scheme) in Scheme::PRESETS {
                    let kernel = |input| {
                        QuantizeWork::new(input, scheme)
                            .map(|work| quantize::Quantize::of(gpu, &work, false, target))
                    };
                    assert_eq!(
                        kernel(&quantize::sample(view, scheme)?)?,
                        kernel(view)?,
                        "{:?}",
                        view.layout()
                    );
                }
            }
        }
        Ok(())
    }

    #[test]
    fn a_webgpu_adapter_checks_each_kernel_and_the_host_takes_over_from_those_that_fail()
    -> Result<()> {
        let (device, expected) = (as_hardware(), work(&Device::host())?.0);
        assert_eq!(work(&device)?, (expected.clone(), "tiled"));
        assert_eq!(device.fallbacks(), [""; 0]);

        let verdicts = device.gpu()?.verdicts.as_ref().unwrap();
        assert_eq!(verdicts.lock().len(), 5);
        verdicts.lock().values_mut().for_each(|verdict| *verdict = Some("planted".into()));
        assert_eq!(work(&device)?, (expected, "host"));
        Ok(())
    }
}
