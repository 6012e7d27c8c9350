//! Kernels check themselves on first use, since most have never run on the chip that they meet.
//!
//! A check gives known inputs to the kernel that is about to be used, and compares its results with
//! the host's. The inputs have the types, options and alignment of the caller's, so the kernel is as a rule
//! compiled once for both. One that differs gives way to a plainer kernel, and at last to the host.

pub(crate) mod samples;

use super::Launcher;
use crate::backend::Device;
use crate::error::{Error, Result};
use crate::gpu::{Gpu, Verdicts};
use crate::tensor::{Operand, Tensor};
use cubecl_runtime::dry_run::RealRun;
use lowbit_kernels::isa::Target;
use std::hash::Hash;

/// What a kernel made of known inputs.
pub(crate) enum Finding {
    Right,
    Wrong,
    TimedOut,
}

/// A value's bits, with one NaN for all.
pub(crate) fn exact(value: f32) -> u32 {
    if value.is_nan() { u32::MAX } else { value.to_bits() }
}

/// Compares tensors with the host's, by the bits that `class` gives each value.
pub(crate) fn compare(
    actual: &[Tensor],
    expected: &[Tensor],
    class: fn(f32) -> u32,
) -> Result<Finding> {
    compare_by(actual, expected, |actual, expected| class(actual) == class(expected))
}

/// Compares tensors with the host's, where `agree` judges each value beside the host's.
pub(crate) fn compare_by(
    actual: &[Tensor],
    expected: &[Tensor],
    agree: impl Fn(f32, f32) -> bool,
) -> Result<Finding> {
    let values = |tensor: &Tensor| -> Result<Vec<f32>> {
        let (copy, mut values) = (tensor.mirrored(&Device::host())?, vec![0.0; tensor.len()]);
        let reader = Operand::from(&copy).reader()?;
        for (row, values) in values.chunks_mut(copy.layout().cols().max(1)).enumerate() {
            reader.values(row, 0, values)?;
        }
        Ok(values)
    };
    let all = |tensors: &[Tensor]| tensors.iter().map(values).collect::<Result<Vec<_>>>();
    let (actual, expected) = (all(actual)?.concat(), all(expected)?.concat());
    let right = actual.len() == expected.len()
        && std::iter::zip(actual, expected).all(|(a, b)| agree(a, b));
    Ok(if right { Finding::Right } else { Finding::Wrong })
}

impl Gpu {
    /// The targets to try, in order: the chip's own, then the same with software conversions, and
    /// then with no plane operations either.
    pub(crate) fn targets(&self) -> impl Iterator<Item = Target> {
        let software = self.target.without_conversions();
        let plainest = software.with_planes(1);
        std::iter::once(self.target)
            .chain((software != self.target).then_some(software))
            .chain((plainest != software).then_some(plainest))
    }

    /// What a report of a failed check adds if it ran with the device's plane operations off.
    pub(crate) fn planes_note(&self, target: Target) -> &'static str {
        if target.plane_width() < self.target.plane_width() { " without planes" } else { "" }
    }

    /// Whether a check passes. `check` gives its key, which is all that the kernel is compiled for.
    /// `trial` runs it on a device with no checks, if that key is new.
    ///
    /// An error says nothing of the kernel, so it leaves the check to be tried again.
    pub(crate) fn passes<K: Hash + 'static>(
        &self,
        check: impl FnOnce() -> K,
        describe: impl FnOnce() -> String,
        trial: impl FnOnce(&Device) -> Result<Finding>,
    ) -> Result<bool> {
        let Some(verdicts) = self.verdicts.as_ref().filter(|_| !self.tuning.unproven) else {
            return Ok(true);
        };
        let check = Verdicts::digest(&check());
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
        let failure = match trial(&Device::from_backend(self.for_trials())) {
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

    /// The first of [`Gpu::targets`] on which a check passes, or else [`Error::SelfCheck`].
    pub(crate) fn first_proven_target<K: Hash + 'static>(
        &self,
        check: impl Fn(Target) -> K,
        describe: impl Fn() -> String,
        trial: impl Fn(&Device, Target) -> Result<Finding>,
    ) -> Result<Target> {
        for target in self.targets() {
            let how = if target == target.without_conversions() { "software" } else { "native" };
            let describe = || format!("the {how} {}{}", describe(), self.planes_note(target));
            if self.passes(|| check(target), describe, |device| trial(device, target))? {
                return Ok(target);
            }
        }
        Err(self.untrusted())
    }

    /// The error on which the host takes over.
    pub(crate) fn untrusted(&self) -> Error {
        Error::SelfCheck { device: self.info.name.clone() }
    }

    /// The checks that have failed so far.
    pub(crate) fn fallbacks(&self) -> Vec<String> {
        let failures = |verdicts: &Verdicts| verdicts.lock().values().flatten().cloned().collect();
        self.verdicts.as_deref().map(failures).unwrap_or_default()
    }
}

impl Launcher<'_> {
    /// The targets that a kernel can be built for, fastest first: the chip's own, then the same with
    /// software conversions, and then with no plane operations either.
    pub fn targets(&self) -> impl Iterator<Item = Target> {
        self.gpu.targets()
    }

    /// Whether a kernel passes its self-check. `trial` runs the kernel on known inputs, on the device
    /// that it is given, and says whether the results are right.
    ///
    /// It runs once for each `key`, which should be all that the kernel is compiled for, and only on
    /// a device that [has self-checks](Device::fallbacks). A failure is listed there under `name`.
    ///
    /// # Errors
    /// Those of `trial`, after which the check is tried again. A kernel that cannot be compiled or
    /// launched is no error: it fails the check.
    pub fn self_check<K: Hash + 'static>(
        &self,
        key: K,
        name: impl FnOnce() -> String,
        trial: impl FnOnce(&Device) -> Result<bool>,
    ) -> Result<bool> {
        let finding = |right| if right { Finding::Right } else { Finding::Wrong };
        self.gpu.passes(|| key, name, |device| trial(device).map(finding))
    }
}
