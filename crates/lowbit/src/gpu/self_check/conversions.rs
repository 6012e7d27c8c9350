//! The checks of casting and quantizing. These must agree with the host bit for bit.

use super::samples::{self, ScaleType, random};
use super::{Check, Finding, compare};
use crate::backend::{CastWork, QuantizeWork, Scaling};
use crate::gpu::{Gpu, cast, quantize};
use crate::tensor::packed_size;
use crate::{Block, DType, Device, Format, Layout, Overflow, Result, Scheme, Target, Tensor};

/// Scales whose products and quotients have to be rounded, and some that leave f32's normal range.
const SCALES: &[f32] = &[0.375, 1.0, 13.0, 0.007, 3e-39, 2e36];
/// About how many values are quantized.
const QUANTIZED: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Output {
    Cast(DType, Overflow),
    Quantized(Scheme),
}

/// A kind of conversion, whatever its shape.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Conversion {
    from: DType,
    to: Output,
    /// What a cast multiplies by, or a quantization is given.
    scales: Option<ScaleType>,
    stochastic: bool,
}

fn exact(value: f32) -> u32 {
    if value.is_nan() { u32::MAX } else { value.to_bits() }
}

/// Every code of a type. For f32: every bf16, which holds each tie of a narrow format, and neighbours.
fn every_code(dtype: DType, flat: bool) -> Result<Tensor> {
    let len = if dtype == DType::F32 { 1 << 18 } else { 1 << 16 };
    let word = |i: u32| match dtype.bits() {
        32 => (i / 4) << 16 | [0, 1, 0x1000, 0xFFFF][i as usize % 4],
        16 => (2 * i + 1) << 16 | (2 * i),
        _ => random(0, i as usize),
    };
    let words: Vec<_> = (0..packed_size(len, dtype) as u32 / 4).map(word).collect();
    let shape = if flat { vec![len] } else { vec![len / 256, 256] };
    Device::host().tensor_from_bytes(bytemuck::cast_slice(&words), dtype, shape)
}

/// Values to quantize, in rows as long as those of `like`, since that can decide the kernel.
fn varied(like: &Tensor, scheme: Scheme) -> Result<Tensor> {
    let cols = like.layout().cols().min(QUANTIZED);
    let rows = (QUANTIZED / cols).clamp(2, 256);
    let shape = if like.shape().len() < 2 { vec![QUANTIZED] } else { vec![rows, cols] };
    // Under a whole-tensor scale, one huge or infinite value would hide all the rest.
    let spans_range = scheme.block() != Block::Tensor && scheme.global().is_none();
    samples::tensor(like.dtype(), &shape, |place| {
        let stretch = place / cols.min(1024);
        let lowest = if spans_range && stretch % 2 == 1 { random(1, stretch) % 248 } else { 120 };
        match place {
            0 if spans_range => f32::NAN,
            1 => -0.0,
            _ => f32::from_bits((random(2, place) & 0x83FF_FFFF) + (lowest << 23)),
        }
    })
}

impl Conversion {
    /// Converts a sample of the host's on the device, and on the host.
    fn trial(
        self,
        sample: &Tensor,
        amax: bool,
        device: &Device,
        target: Target,
    ) -> Result<Finding> {
        let (gpu, seed) = (device.gpu()?, self.stochastic.then_some(1));
        let scales = self.scales.map(|it| it.sample(sample.shape(), SCALES)).transpose()?;
        let run = |input: &Tensor, scales: Option<&Scaling>, on_gpu: bool| -> Result<Vec<Tensor>> {
            let host = Device::host();
            match self.to {
                Output::Cast(to, overflow) => {
                    let pitch = input.layout().cols();
                    let work = CastWork {
                        input,
                        scaling: scales,
                        to,
                        overflow: Some(overflow),
                        seed,
                        pitch,
                    };
                    let buffer = if on_gpu {
                        cast::cast(gpu, &work, target)
                    } else {
                        host.backend().cast(&work)
                    }?;
                    Ok(vec![input.sibling(buffer, to, Layout::dense(input.shape())?)?])
                }
                Output::Quantized(scheme) => {
                    let work = QuantizeWork {
                        given: scales,
                        seed,
                        amax,
                        ..QuantizeWork::new(input, scheme)?
                    };
                    let buffers = if on_gpu {
                        quantize::quantize(gpu, &work, target)
                    } else {
                        host.backend().quantize(&work)
                    }?;
                    let (result, amax) = work.assemble(buffers)?;
                    let parts =
                        [result.codes(), result.scales()].into_iter().chain(result.global_scale());
                    Ok(parts.cloned().chain(amax).collect())
                }
            }
        };
        let mirrored = scales.as_ref().map(|scales| scales.mirrored(device)).transpose()?;
        let actual = run(&sample.mirrored(device)?, mirrored.as_ref(), true)?;
        compare(&actual, &run(sample, scales.as_ref(), false)?, exact)
    }

    fn describe(self, target: Target) -> String {
        let how = if target == target.without_conversions() { "software" } else { "native" };
        match self.to {
            Output::Cast(to, _) => format!("the {how} cast of {} to {to}", self.from),
            Output::Quantized(scheme) => {
                format!("the {how} quantization of {} to {scheme}", self.from)
            }
        }
    }
}

impl Gpu {
    /// The first target on which a conversion passes its check.
    fn proven_target(
        &self,
        conversion: Conversion,
        amax: bool,
        sample: impl Fn() -> Result<Tensor>,
    ) -> Result<Option<Target>> {
        for target in self.targets() {
            let trial = |device: &Device| conversion.trial(&sample()?, amax, device, target);
            if self.passes(
                Check::Conversion(conversion, target),
                || conversion.describe(target),
                trial,
            )? {
                return Ok(Some(target));
            }
        }
        Ok(None)
    }

    /// The target to cast with, if any can be trusted. A copy converts nothing, and has no check.
    pub(in crate::gpu) fn cast_target(&self, work: &CastWork) -> Result<Option<Target>> {
        let Some(overflow) = work.overflow else { return Ok(Some(self.target)) };
        let (from, to) = (work.input.dtype(), Output::Cast(work.to, overflow));
        let conversion = Conversion {
            from,
            to,
            scales: work.scaling.map(ScaleType::of),
            stochastic: work.seed.is_some(),
        };
        self.proven_target(conversion, false, || every_code(from, work.input.layout().rows() == 1))
    }

    /// The target to quantize with, if any can be trusted.
    pub(crate) fn quantize_target(&self, work: &QuantizeWork) -> Result<Option<Target>> {
        let (from, to) = (work.input.dtype(), Output::Quantized(work.scheme));
        let conversion = Conversion {
            from,
            to,
            scales: work.given.map(ScaleType::of),
            stochastic: work.seed.is_some(),
        };
        self.proven_target(conversion, work.amax, || varied(work.input, work.scheme))
    }

    /// The target for a kernel of the caller's that converts these formats. It has the chip's own
    /// conversions only if casts both ways have passed their checks.
    pub(crate) fn target_for(&self, formats: &[Format]) -> Target {
        let passes = |from: DType, to: DType, overflow| {
            let conversion = Conversion {
                from,
                to: Output::Cast(to, overflow),
                scales: None,
                stochastic: false,
            };
            self.proven_target(conversion, false, || every_code(from, true))
                == Ok(Some(self.target))
        };
        let sound = |&format: &Format| {
            format == Format::F32
                || passes(DType::F32, format.into(), Overflow::Saturate)
                    && passes(format.into(), DType::F32, Overflow::NonFinite)
        };
        let software = self.target.without_conversions();
        if software == self.target || formats.iter().all(sound) { self.target } else { software }
    }
}
