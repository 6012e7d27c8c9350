//! The self-check of an operation whose kernel must give the host's very bits.

use crate::backend::Device;
use crate::error::Result;
use crate::runtime::self_check::samples::{random, shortened, tensor};
use crate::runtime::self_check::{compare, exact};
use crate::runtime::{Launcher, Op};
use crate::tensor::{Operand, Output, Spec, Tensor, Value};
use lowbit_formats::DType;
use lowbit_kernels::isa::Target;
use std::hash::Hash;

/// A small problem on the host, which takes the caller's kernel.
pub(super) struct Sample<O> {
    pub op: O,
    pub inputs: Vec<Value>,
    /// What the output holds beforehand.
    pub output: Value,
}

/// An operation with one kernel and one output.
pub(super) trait ExactOp: Op + Clone {
    /// All that the kernel is compiled to know of the options.
    fn options(&self) -> impl Hash + 'static;

    /// The name of the work, for the report of a failed check.
    const NAME: &'static str;

    fn sample(&self, inputs: &[Spec]) -> Result<Sample<Self>>;

    /// Launches the kernel as it is built for `target`. The output has some values.
    fn launch_for(
        &self,
        gpu: &Launcher,
        target: Target,
        inputs: &[Operand],
        output: &mut Output,
    ) -> Result<()>;

    /// The fastest target on which the kernel passes. `None` on the host, or with nothing to write.
    fn proven_target(
        &self,
        inputs: &[Spec],
        output: &Spec,
        device: &Device,
    ) -> Result<Option<Target>> {
        let Some(gpu) = device.backend().gpu().filter(|_| !output.layout().is_empty()) else {
            return Ok(None);
        };
        let check = |target| {
            (
                Self::NAME,
                self.options(),
                inputs[0].types(),
                output.types(),
                sample_cols(output),
                target,
            )
        };
        let describe = || format!("{} of {} to {}", Self::NAME, inputs[0].dtype(), output.dtype());
        let trial = |device: &Device, target| {
            let Sample { op, inputs, output } = self.sample(inputs)?;
            let (host, specs) =
                (Device::host(), inputs.iter().map(Value::spec).collect::<Vec<_>>());
            let mirrored = |value: &Value, to: &Device| Operand::from(value).mirrored(to);
            let (mut expected, mut actual) =
                (mirrored(&output, &host)?, mirrored(&output, device)?);
            let copies =
                inputs.iter().map(|it| mirrored(it, device)).collect::<Result<Vec<_>>>()?;
            op.launch_for(&device.launcher()?, target, &operands(&copies), &mut actual.output()?)?;
            let mut on_host = host.prepare_into(op, &specs, &[output.spec()])?;
            on_host.run(&operands(&inputs), &mut [expected.output()?])?;
            compare(&parts(&actual), &parts(&expected), exact)
        };
        gpu.first_proven_target(check, describe, trial).map(Some)
    }
}

fn operands(values: &[Value]) -> Vec<Operand<'_>> {
    values.iter().map(Operand::from).collect()
}

fn parts(value: &Value) -> Vec<Tensor> {
    Operand::from(value).parts().cloned().collect()
}

/// The length of a sample's rows. Rows longer than this take no other kernel.
pub(super) fn sample_cols(like: &Spec) -> usize {
    shortened(like.layout().cols(), 4096)
}

/// Values of many sizes up to `largest`, in the type or the scheme of `like`.
pub(super) fn sample_values(like: &Spec, shape: &[usize], largest: f32) -> Result<Value> {
    let value = |place: usize| {
        let size = largest / (1 << (random(2, place / 16) % 6)) as f32;
        size * ((random(largest.to_bits(), place) % 2001) as f32 / 1000.0 - 1.0)
    };
    Ok(match like.scheme() {
        Some(scheme) => tensor(DType::F32, shape, value)?.quantize(scheme)?.into(),
        None => tensor(like.dtype(), shape, value)?.into(),
    })
}
