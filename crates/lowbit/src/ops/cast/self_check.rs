//! The check of a cast or a dequantization. It must agree with the host bit for bit.

use super::host;
use super::launch::Kernel;
use super::op::{CastOp, CastWork, Conversion, Request};
use crate::backend::Device;
use crate::error::Result;
use crate::gpu::Gpu;
use crate::runtime::self_check::samples::{self, AWKWARD_SCALES, random};
use crate::runtime::self_check::{Finding, compare, exact};
use crate::runtime::{Launcher, Runs};
use crate::tensor::{Layout, Operand, Spec, Tensor, Types, packed_size};
use lowbit_formats::{DType, Format};
use lowbit_kernels::isa::Target;
use std::sync::atomic::Ordering;

/// All that a cast's kernel is compiled for.
#[derive(Hash)]
struct Key {
    from: Types,
    kernel: Kernel,
    stochastic: bool,
}

/// Every code of a type, in a view like `like`. For f32 it is every bf16, which holds each tie of a
/// narrow format, and some neighbours of each.
fn sample(dtype: DType, layout: &Layout) -> Result<Tensor> {
    let len = if dtype == DType::F32 { 1 << 18 } else { 1 << 16 };
    let cols = match layout.rows() {
        1 => len + layout.cols() % samples::PERIOD,
        _ => samples::shortened(layout.cols(), 256),
    };
    let view =
        samples::view_like(layout, if layout.rows() == 1 { 1 } else { len / cols.max(16) }, cols)?;
    let word = |i: u32| match dtype.bits() {
        32 => (i / 4) << 16 | [0, 1, 0x1000, 0xFFFF][i as usize % 4],
        16 => (2 * i + 1) << 16 | ((2 * i) & 0xFFFF),
        _ => random(0, i as usize),
    };
    let size = packed_size(view.end().next_multiple_of(samples::PERIOD), dtype);
    let words: Vec<_> = (0..size as u32 / 4).map(word).collect();
    Device::host().tensor(&words, [words.len()])?.reread(dtype, view)
}

fn work(input: Operand, conversion: Conversion) -> CastWork {
    let conversion = Conversion { pitch: input.layout().cols(), ..conversion };
    CastWork { input: input.codes(), scaling: input.scaling(), conversion }
}

fn trial(like: &Layout, key: Key, conversion: Conversion, device: &Device) -> Result<Finding> {
    let input = samples::scaled(sample(key.from.dtype, like)?, key.from, AWKWARD_SCALES)?;
    let (input, copy) = (Operand::from(&input), Operand::from(&input).mirrored(device)?);
    let shape @ [_, cols] = [input.layout().rows(), input.layout().cols()];
    let actual = samples::output(device, conversion.to, shape, cols, key.kernel.placed)?;
    key.kernel.launch(device.launcher()?, &work((&copy).into(), conversion), &actual)?;
    let mut expected = samples::output(&Device::host(), conversion.to, shape, cols, false)?;
    host::cast(&work(input, conversion), expected.output()?.host_rows(cols)?)?;
    compare(&[actual], &[expected], exact)
}

impl Gpu {
    /// The kernel of the first target that can be trusted. A copy converts nothing, and has no check.
    pub(super) fn proven_cast(
        &self,
        input: &Spec,
        conversion: Conversion,
        flat: bool,
        kernel: impl Fn(Target) -> Kernel,
    ) -> Result<Kernel> {
        if conversion.overflow.is_none() {
            return Ok(kernel(self.target));
        }
        let (from, stochastic) = (input.types(), conversion.seed.is_some());
        let key = |target| Key { from, kernel: kernel(target), stochastic };
        let like = || if flat { input.layout().flattened() } else { input.layout().clone() };
        let target = self.first_proven_target(
            key,
            || format!("cast of {} to {}", input.dtype(), conversion.to),
            |device, target| trial(&like(), key(target), conversion, device),
        )?;
        Ok(kernel(target))
    }

    /// The target for a kernel of the caller's that converts these formats. It has the chip's own
    /// conversions only if casts both ways have passed their checks.
    pub(crate) fn target_for(&self, formats: &[Format]) -> Target {
        let passes = |from: DType, to: DType| -> Result<bool> {
            let input = &Spec::new(from, [samples::PERIOD])?;
            let conversion = CastOp::new(to).conversion(input)?;
            let request =
                Request { input, output: input, runs: Runs::Once, is_new: true, operand: None };
            let kernel = |target| Kernel::new(request, conversion, true, target);
            Ok(self.proven_cast(input, conversion, true, kernel)?.plan.target == self.target)
        };
        let software = self.target.without_conversions();
        let checks = software != self.target && !self.tuning.unproven;
        let Some(verdicts) = self.verdicts.as_ref().filter(|_| checks) else { return self.target };
        let sound = |&format: &Format| {
            let dtype = DType::from(format);
            let bit = 1 << dtype as u32;
            let sound = verdicts.sound_conversions.load(Ordering::Relaxed) & bit != 0
                || dtype == DType::F32
                || passes(DType::F32, dtype) == Ok(true) && passes(dtype, DType::F32) == Ok(true);
            if sound {
                verdicts.sound_conversions.fetch_or(bit, Ordering::Relaxed);
            }
            sound
        };
        if formats.iter().all(sound) { self.target } else { software }
    }
}

impl Launcher<'_> {
    /// The comptime target of a kernel that converts these formats.
    pub fn target(&self, formats: &[Format]) -> Target {
        self.gpu.target_for(formats)
    }
}

#[test]
fn a_sample_suits_the_kernel_that_the_callers_tensor_takes() -> Result<()> {
    let kernel = |operand: &Tensor| -> Result<_> {
        let input = &operand.spec();
        let request = Request {
            input,
            output: input,
            runs: Runs::Once,
            is_new: true,
            operand: Some(operand),
        };
        Ok(Kernel::new(request, CastOp::new(DType::F16).conversion(input)?, false, Target::SM_90A))
    };
    for view in samples::views(&Device::offline(Target::SM_90A))? {
        let sample = sample(view.dtype(), view.layout())?;
        assert_eq!(kernel(&sample)?, kernel(&view)?, "{:?}", view.layout());
    }
    Ok(())
}
