//! The check of a quantization. It must agree with the host bit for bit.

use super::launch::{Kernels, tilings};
use super::plan::QuantizePlan;
use super::tiling::{Addressing, Tiling, Variant};
use super::{QuantizeOp, ScaleSource};
use crate::backend::Device;
use crate::error::Result;
use crate::gpu::Gpu;
use crate::runtime::self_check::samples::{self, AWKWARD_SCALES, random};
use crate::runtime::self_check::{Finding, compare, exact};
use crate::runtime::{Launcher, Op};
use crate::tensor::{Hadamard, Layout, Operand, Spec, Tensor, Value};
use lowbit_formats::{Block, DType, Scheme};
use lowbit_kernels::hadamard::Signs;
use lowbit_kernels::isa::Target;

/// About how many values are quantized.
const VALUES: usize = 1 << 16;

/// All that a quantization's kernels are compiled for.
#[derive(Debug, PartialEq, Hash)]
struct Key {
    inputs: Vec<DType>,
    scheme: Scheme,
    scales: ScaleSource,
    /// That of the first way.
    variant: Option<Variant>,
    stochastic: bool,
    hadamard: Option<(usize, Signs)>,
    amax: bool,
    both_ways: bool,
}

impl Key {
    fn of(
        gpu: &Gpu,
        op: &QuantizeOp,
        inputs: &[Spec],
        addressing: Addressing,
        target: Target,
    ) -> Self {
        let QuantizeOp { scheme, scales, seed, hadamard, amax, both_ways } = *op;
        let hadamard = hadamard.map(Hadamard::kind);
        let tilings = tilings(gpu, op, &inputs[0], addressing, target).unwrap_or_default();
        let (variant, inputs) =
            (tilings.first().map(Tiling::variant), inputs.iter().map(Spec::dtype).collect());
        Self {
            inputs,
            scheme,
            scales,
            variant,
            stochastic: seed.is_some(),
            hadamard,
            amax,
            both_ways,
        }
    }
}

/// Values from all over f32's range, in a view that takes the same kernel as `like`.
fn sample(dtype: DType, layout: &Layout, scheme: Scheme) -> Result<Tensor> {
    // A row's length decides the kernel where one scale spans it, and a matrix's height does where it
    // is less than a block's.
    let (rows, cols) = match scheme.block() {
        Block::Tile { .. } if layout.shape().len() == 1 => {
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
    let values = samples::tensor(dtype, &[view.end()], |place| {
        let stretch = place / cols.min(1024);
        let lowest = if spans_range && stretch % 2 == 1 { random(1, stretch) % 248 } else { 120 };
        match place {
            0 if spans_range && view.len() > 1024 => f32::NAN,
            1 => -0.0,
            _ => f32::from_bits((random(2, place) & 0x83FF_FFFF) + (lowest << 23)),
        }
    })?;
    values.reread(dtype, view)
}

/// Known inputs like `like`, on the host.
fn sample_inputs(op: &QuantizeOp, like: &[Spec], flat: bool) -> Result<Vec<Tensor>> {
    let layout = if flat { &like[0].layout().flattened() } else { like[0].layout() };
    let input = sample(like[0].dtype(), layout, op.scheme)?;
    let more = |(index, like): (usize, &Spec)| match (op.scales, index) {
        (ScaleSource::Given, 0) => {
            samples::scales(like.dtype(), op.scheme, input.shape(), AWKWARD_SCALES)
        }
        (ScaleSource::Given, _) => samples::tensor(like.dtype(), &[], |_| AWKWARD_SCALES[0]),
        // Less than the largest value, so that some saturate.
        _ => samples::tensor(like.dtype(), &[], |_| 0.75),
    };
    std::iter::once(Ok(input.clone())).chain(like[1..].iter().enumerate().map(more)).collect()
}

/// Runs a plan into new outputs, and gives every tensor that they have.
fn results(
    mut plan: QuantizePlan,
    inputs: &[Tensor],
    mut outputs: Vec<Value>,
) -> Result<Vec<Tensor>> {
    let operands: Vec<_> = inputs.iter().map(Operand::from).collect();
    let mut written = outputs.iter_mut().map(Value::output).collect::<Result<Vec<_>>>()?;
    plan.run(inputs[0].device(), &operands, &mut written)?;
    Ok(outputs.iter().flat_map(|output| Operand::from(output).parts()).cloned().collect())
}

fn trial(
    op: &QuantizeOp,
    like: &[Spec],
    addressing: Addressing,
    device: &Device,
    target: Target,
) -> Result<Finding> {
    let (host, inputs) = (Device::host(), sample_inputs(op, like, addressing.flat)?);
    let copies = inputs.iter().map(|input| input.mirrored(device)).collect::<Result<Vec<_>>>()?;
    let specs: Vec<_> = inputs.iter().map(Tensor::spec).collect();
    let usual = op.outputs(&specs)?;
    let zeroed = |device: &Device| {
        usual.iter().map(|spec| device.allocate(spec)).collect::<Result<Vec<_>>>()
    };

    let outputs = match addressing.placed {
        true => zeroed(device)?,
        false => op
            .compact_outputs(&specs, device)?
            .iter()
            .map(|it| device.uninitialized(it))
            .collect::<Result<_>>()?,
    };
    let kernels = Kernels::new(
        device.launcher()?,
        op,
        &specs,
        Addressing { flat: false, ..addressing },
        target,
    )?;
    let actual = results(QuantizePlan::of_kernels(op, kernels, outputs.len()), &copies, outputs)?;
    compare(&actual, &results(op.plan(&specs, &usual, &host)?, &inputs, zeroed(&host)?)?, exact)
}

impl Launcher<'_> {
    /// The first target that can be trusted with a quantization of valid inputs.
    pub(crate) fn quantize_target(
        &self,
        op: &QuantizeOp,
        inputs: &[Spec],
        addressing: Addressing,
    ) -> Result<Target> {
        self.gpu.first_proven_target(
            |target| Key::of(self.gpu, op, inputs, addressing, target),
            || format!("quantization of {} to {}", inputs[0].dtype(), op.scheme),
            |device, target| trial(op, inputs, addressing, device, target),
        )
    }
}

#[test]
fn a_sample_takes_the_kernel_that_the_callers_tensor_does() -> Result<()> {
    let device = Device::offline(Target::SM_90A);
    for view in samples::views(&device)? {
        for (_, scheme) in Scheme::PRESETS {
            let key = |input: &Tensor| -> Result<_> {
                let op = QuantizeOp::new(scheme);
                Ok(Key::of(
                    device.gpu()?,
                    &op,
                    &[input.spec()],
                    Addressing::COMPACT,
                    Target::SM_90A,
                ))
            };
            let sample = sample(view.dtype(), view.layout(), scheme)?;
            assert_eq!(key(&sample)?, key(&view)?, "{:?}", view.layout());
        }
    }
    Ok(())
}
