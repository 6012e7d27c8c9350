//! The check of a quantization. It must agree with the host bit for bit.

use super::launch::{self, Variant};
use super::{QuantizeWork, host};
use crate::backend::Device;
use crate::error::Result;
use crate::runtime::Launcher;
use crate::runtime::self_check::samples::{self, AWKWARD_SCALES, ScaleType, random};
use crate::runtime::self_check::{Finding, compare, exact};
use crate::tensor::{Scaling, Tensor};
use lowbit_formats::{Block, DType, Scheme};
use lowbit_kernels::isa::Target;

/// About how many values are quantized.
const VALUES: usize = 1 << 16;

/// All that a quantization's kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Quantize {
    from: DType,
    scheme: Scheme,
    variant: Variant,
    given: Option<ScaleType>,
    given_global: bool,
    stochastic: bool,
    amax: bool,
    both_ways: bool,
}

impl Quantize {
    pub(crate) fn of(gpu: Launcher, work: &QuantizeWork, both_ways: bool, target: Target) -> Self {
        Self {
            from: work.input.dtype(),
            scheme: work.scheme,
            variant: launch::Tiling::new(gpu, work, target).variant(),
            given: work.given.map(ScaleType::of),
            given_global: work.global.is_some(),
            stochastic: work.seed.is_some(),
            amax: work.amax,
            both_ways,
        }
    }
}

/// Values from all over f32's range, in a view that takes the same kernel as `like`.
pub(crate) fn sample(like: &Tensor, scheme: Scheme) -> Result<Tensor> {
    let layout = like.layout();
    // A row's length decides the kernel where one scale spans it, and a matrix's height does where it
    // is less than a block's.
    let (rows, cols) = match scheme.block() {
        Block::Tile { .. } if like.shape().len() == 1 => {
            (1, VALUES + layout.cols() % samples::PERIOD)
        }
        Block::Tile { rows, .. } => {
            let short = layout.height() < rows as usize;
            (if short { layout.height() } else { 144 }, samples::shortened(layout.cols(), 256))
        }
        Block::Row | Block::Tensor => {
            let cols = samples::shortened(layout.cols(), VALUES);
            ((VALUES / cols).clamp(2, 256), cols)
        }
    };
    let view = samples::view_like(layout, rows, cols)?;
    // Under a whole-tensor scale, one huge value or one NaN would hide all the rest.
    let spans_range = scheme.block() != Block::Tensor && scheme.global().is_none();
    let values = samples::tensor(like.dtype(), &[view.end()], |place| {
        let stretch = place / cols.min(1024);
        let lowest = if spans_range && stretch % 2 == 1 { random(1, stretch) % 248 } else { 120 };
        match place {
            0 if spans_range && view.len() > 1024 => f32::NAN,
            1 => -0.0,
            _ => f32::from_bits((random(2, place) & 0x83FF_FFFF) + (lowest << 23)),
        }
    })?;
    values.reread(like.dtype(), view)
}

/// Every tensor that quantizing `input` as `like` says gives. With no target, it is on the host.
fn results(
    like: &QuantizeWork,
    both_ways: bool,
    input: &Tensor,
    given: Option<&Scaling>,
    target: Option<Target>,
) -> Result<Vec<Tensor>> {
    let (device, transposed) = (input.device(), both_ways.then(|| input.transpose()).transpose()?);
    let global = like.global.map(|_| Device::host().tensor(&[0.37f32], [])?.mirrored(device));
    let global = global.transpose()?;
    let work = |input| {
        QuantizeWork::new(input, like.scheme).map(|it| QuantizeWork {
            given,
            global: global.as_ref(),
            seed: like.seed,
            amax: like.amax,
            ..it
        })
    };
    let works = std::iter::once(input).chain(&transposed).map(work).collect::<Result<Vec<_>>>()?;
    let buffers = match (target, &works[..]) {
        (Some(target), [rows, columns]) => {
            launch::quantize_both(device.launcher()?, rows, columns, target)?.into()
        }
        (Some(target), _) => vec![launch::quantize(device.launcher()?, &works[0], target)?],
        (None, _) => works.iter().map(host::quantize).collect::<Result<_>>()?,
    };
    let mut tensors = Vec::new();
    for (work, buffers) in works.iter().zip(buffers) {
        let (result, amax) = work.assemble(buffers)?;
        let parts = [result.codes(), result.scales()].into_iter().chain(result.global_scale());
        tensors.extend(parts.cloned().chain(amax));
    }
    Ok(tensors)
}

fn trial(like: &QuantizeWork, both_ways: bool, device: &Device, target: Target) -> Result<Finding> {
    let input = sample(like.input, like.scheme)?;
    let given =
        like.given.map(|it| ScaleType::of(it).sample(input.shape(), AWKWARD_SCALES)).transpose()?;
    let given_copy = given.as_ref().map(|it| it.mirrored(device)).transpose()?;
    let actual =
        results(like, both_ways, &input.mirrored(device)?, given_copy.as_ref(), Some(target))?;
    compare(&actual, &results(like, both_ways, &input, given.as_ref(), None)?, exact)
}

impl Launcher<'_> {
    /// The target to quantize with, along the rows or along both axes, if any can be trusted.
    pub(crate) fn quantize_target(
        &self,
        work: &QuantizeWork,
        both_ways: bool,
    ) -> Result<Option<Target>> {
        self.gpu.first_proven_target(
            |target| Quantize::of(*self, work, both_ways, target),
            || format!("quantization of {} to {}", work.input.dtype(), work.scheme),
            |device, target| trial(work, both_ways, device, target),
        )
    }
}
