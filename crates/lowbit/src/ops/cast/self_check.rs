//! The check of a cast or a dequantization. It must agree with the host bit for bit.

use super::{CastWork, host, launch};
use crate::backend::Device;
use crate::error::Result;
use crate::gpu::Gpu;
use crate::runtime::Launcher;
use crate::runtime::self_check::samples::{self, AWKWARD_SCALES, ScaleType, random};
use crate::runtime::self_check::{Finding, compare, exact};
use crate::tensor::{Layout, Tensor, packed_size};
use lowbit_formats::{DType, Format, Overflow};
use lowbit_kernels::isa::Target;
use lowbit_kernels::ops::cast::CastPlan;

/// All that a cast's kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Cast {
    from: DType,
    plan: CastPlan,
    aligned: bool,
    scales: Option<ScaleType>,
    stochastic: bool,
}

impl Cast {
    pub(crate) fn of(work: &CastWork, target: Target) -> Self {
        let (plan, aligned) = launch::plan(work, target);
        let scales = work.scaling.map(ScaleType::of);
        Self { from: work.input.dtype(), plan, aligned, scales, stochastic: work.seed.is_some() }
    }
}

/// Every code of a type, in a view like `like`. For f32 it is every bf16, which holds each tie of a
/// narrow format, and some neighbours of each.
pub(crate) fn sample(like: &Tensor) -> Result<Tensor> {
    let (dtype, layout) = (like.dtype(), like.layout());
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

fn trial(like: &CastWork, device: &Device, target: Target) -> Result<Finding> {
    let input = sample(like.input)?;
    let scales = like
        .scaling
        .map(|it| ScaleType::of(it).sample(input.shape(), AWKWARD_SCALES))
        .transpose()?;
    let work =
        CastWork { input: &input, scaling: scales.as_ref(), pitch: input.layout().cols(), ..*like };
    let (copy, scales_copy) =
        (input.mirrored(device)?, work.scaling.map(|it| it.mirrored(device)).transpose()?);
    let actual = launch::cast(
        device.launcher()?,
        &CastWork { input: &copy, scaling: scales_copy.as_ref(), ..work },
        target,
    )?;
    let layout = Layout::dense(input.shape())?;
    let expected = input.sibling(host::cast(&work)?, like.to, layout.clone())?;
    compare(&[copy.sibling(actual, like.to, layout)?], &[expected], exact)
}

impl Gpu {
    /// The target to cast with, if any can be trusted. A copy converts nothing, and has no check.
    pub(super) fn cast_target(&self, work: &CastWork) -> Result<Option<Target>> {
        if work.overflow.is_none() {
            return Ok(Some(self.target));
        }
        self.first_proven_target(
            |target| Cast::of(work, target),
            || format!("cast of {} to {}", work.input.dtype(), work.to),
            |device, target| trial(work, device, target),
        )
    }

    /// The target for a kernel of the caller's that converts these formats. It has the chip's own
    /// conversions only if casts both ways have passed their checks.
    pub(crate) fn target_for(&self, formats: &[Format]) -> Target {
        let passes = |from: DType, to: DType, overflow| {
            // Only the type and the layout of this tensor are looked at.
            let input = Device::host().zeros(from, [samples::PERIOD])?;
            let work = CastWork {
                input: &input,
                scaling: None,
                to,
                overflow: Some(overflow),
                seed: None,
                pitch: input.len(),
            };
            self.cast_target(&work).map(|target| target == Some(self.target))
        };
        let sound = |&format: &Format| {
            format == Format::F32
                || passes(DType::F32, format.into(), Overflow::Saturate) == Ok(true)
                    && passes(format.into(), DType::F32, Overflow::NonFinite) == Ok(true)
        };
        let software = self.target.without_conversions();
        let unchecked = self.verdicts.is_none() || software == self.target;
        if unchecked || formats.iter().all(sound) { self.target } else { software }
    }
}

impl Launcher<'_> {
    /// The comptime target of a kernel that converts these formats.
    pub fn target(&self, formats: &[Format]) -> Target {
        self.gpu.target_for(formats)
    }
}
