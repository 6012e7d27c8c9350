//! Preparing an operation once, and running it into existing memory.

use super::{Io, Launcher, Op};
use crate::backend::Device;
use crate::error::{Error, Result};
use crate::gpu::streams;
use crate::memory::Exclusive;
use crate::tensor::{Operand, Output, Spec, Value};
use cubecl_environment::stream::StreamId;

/// An operation that is validated and planned for one device and one set of specs.
pub struct Prepared<O: Op> {
    op: O,
    plan: O::Plan,
    device: Device,
    /// Whether the host works on copies, because the device has no kernel that can be trusted.
    via_host: bool,
    /// The stream that last used the plan's scratch.
    stream: StreamId,
    inputs: Vec<Spec>,
    outputs: Vec<Spec>,
}

impl Device {
    /// Validates and plans an operation, for inputs with these specs.
    ///
    /// # Errors
    /// Those of [`Op::outputs`] and [`Op::plan`].
    pub fn prepare<O: Op>(&self, op: O, inputs: &[Spec]) -> Result<Prepared<O>> {
        let outputs = op.outputs(inputs)?;
        Prepared::new(self, op, inputs.to_vec(), outputs, O::plan)
    }

    /// [`Device::prepare`], for outputs of your own layout, such as rows of a larger tensor.
    ///
    /// # Errors
    /// Also [`Error::Shape`] if the outputs differ from the operation's in shape, type or scheme.
    pub fn prepare_into<O: Op>(
        &self,
        op: O,
        inputs: &[Spec],
        outputs: &[Spec],
    ) -> Result<Prepared<O>> {
        let kind = |spec: &Spec| match spec.scheme() {
            Some(scheme) => format!("{scheme} {:?}", spec.shape()),
            None => format!("{} {:?}", spec.dtype(), spec.shape()),
        };
        let types = |spec: &Spec| (spec.types(), spec.shape().to_vec());
        let results = op.outputs(inputs)?;
        if !results.iter().map(types).eq(outputs.iter().map(types)) {
            let list = |specs: &[Spec]| specs.iter().map(kind).collect::<Vec<_>>().join(", ");
            return Err(Error::Shape(format!(
                "the operation writes ({}), with scales of the scheme's own type, not ({})",
                list(&results),
                list(outputs)
            )));
        }
        Prepared::new(self, op, inputs.to_vec(), outputs.to_vec(), O::plan)
    }

    /// Prepares an operation, allocates its results and runs it once.
    ///
    /// # Errors
    /// Those of [`Device::prepare`], [`Device::allocate`] and [`Prepared::run`]. Also [`Error::Scales`]
    /// for a result with a scale that spans rows, unless [`Op::FILLS_OUTPUTS`] says that a run writes it.
    pub fn run<O: Op>(&self, op: O, inputs: &[Operand]) -> Result<Vec<Value>> {
        self.run_once(op, inputs, O::outputs, |spec| O::FILLS_OUTPUTS && !spec.has_padding())
    }

    /// [`Device::run`] for an operation that also writes its results' padding, where `outputs` stands
    /// in for [`Op::outputs`].
    pub(crate) fn run_with_layouts<O: Op>(
        &self,
        op: O,
        operands: &[Operand],
        outputs: impl FnOnce(&O, &[Spec]) -> Result<Vec<Spec>>,
    ) -> Result<Vec<Value>> {
        self.run_once(op, operands, outputs, |_| O::FILLS_OUTPUTS)
    }

    /// `is_filled` says which results need not be cleared first.
    fn run_once<O: Op>(
        &self,
        op: O,
        operands: &[Operand],
        outputs: impl FnOnce(&O, &[Spec]) -> Result<Vec<Spec>>,
        is_filled: impl Fn(&Spec) -> bool,
    ) -> Result<Vec<Value>> {
        operands.iter().try_for_each(|input| self.check_same(input.device()))?;
        let inputs: Vec<_> = operands.iter().map(|input| input.spec()).collect();
        let outputs = outputs(&op, &inputs)?;
        let mut schemes = outputs.iter().filter_map(Spec::scheme);
        if let Some(scheme) =
            schemes.find(|it| it.shares_scales_between_rows() && !O::FILLS_OUTPUTS)
        {
            return Err(Error::Scales(format!(
                "{scheme} has a scale that spans rows, which a view cannot choose: prepare the operation and run it into `Quantized::zeros_with_amax`, or write the scales and set `Op::FILLS_OUTPUTS`"
            )));
        }
        let mut prepared =
            Prepared::new(self, op, inputs, outputs, |op, inputs, outputs, device| {
                op.plan_once(inputs, outputs, device, operands)
            })?;
        let allocate =
            |spec| if is_filled(spec) { self.uninitialized(spec) } else { self.allocate(spec) };
        let results = prepared.outputs.iter().map(allocate);
        let mut results = results.collect::<Result<Vec<_>>>()?;
        let mut outputs = results.iter_mut().map(Value::output).collect::<Result<Vec<_>>>()?;
        prepared.run_checked(operands, &mut outputs)?;
        for part in results.iter().flat_map(|result| Operand::from(result).parts()) {
            streams::written_when_new(part.buffer());
        }
        Ok(results)
    }
}

impl<O: Op> Prepared<O> {
    fn new(
        device: &Device,
        op: O,
        inputs: Vec<Spec>,
        outputs: Vec<Spec>,
        plan: impl Fn(&O, &[Spec], &[Spec], &Device) -> Result<O::Plan>,
    ) -> Result<Self> {
        let computes = device.backend().gpu().is_some() || device.is_host();
        let (plan, via_host) = match computes.then(|| plan(&op, &inputs, &outputs, device)) {
            Some(Err(Error::SelfCheck { .. })) | None => {
                (plan(&op, &inputs, &outputs, &Device::host())?, true)
            }
            Some(plan) => (plan?, false),
        };
        Ok(Self {
            op,
            plan,
            device: device.clone(),
            via_host,
            stream: StreamId::current(),
            inputs,
            outputs,
        })
    }

    /// The specs of what it reads.
    pub fn inputs(&self) -> &[Spec] {
        &self.inputs
    }

    /// The specs of what it writes, which [`Device::allocate`] takes.
    pub fn outputs(&self) -> &[Spec] {
        &self.outputs
    }

    /// What was planned.
    pub fn plan(&self) -> &O::Plan {
        &self.plan
    }

    /// Runs it, with no planning and no allocation on the device. An offline device keeps the source.
    ///
    /// # Errors
    /// [`Error::NotPrepared`] if an operand differs from its spec in more than its offset, or if its
    /// offset is less aligned than the plan needs. [`Error::MixedDevices`] if it is elsewhere.
    pub fn run(&mut self, inputs: &[Operand], outputs: &mut [Output]) -> Result<()> {
        self.check(inputs, outputs)?;
        self.run_checked(inputs, outputs)
    }

    fn run_checked(&mut self, inputs: &[Operand], outputs: &mut [Output]) -> Result<()> {
        match self.device.backend().gpu() {
            _ if self.via_host => self.run_on_copies(inputs, outputs),
            None => self.op.host(&mut self.plan, Io::new(inputs, outputs)),
            Some(gpu) => {
                let last = std::mem::replace(&mut self.stream, StreamId::current());
                gpu.client().iter().for_each(|client| streams::wait_for(last, client));
                for part in outputs.iter().flat_map(|output| output.as_operand().parts()) {
                    gpu.watch(part.buffer());
                }
                let launcher = Launcher { device: &self.device, gpu };
                self.op.launch(&mut self.plan, &launcher, Io::new(inputs, outputs))
            }
        }
    }

    /// Whole buffers go to the host and back, so that what lies around an output stays as it was.
    fn run_on_copies(&mut self, inputs: &[Operand], outputs: &mut [Output]) -> Result<()> {
        let host = Device::host();
        let copies =
            inputs.iter().map(|input| input.mirrored(&host)).collect::<Result<Vec<_>>>()?;
        let results = outputs.iter().map(|output| output.as_operand().mirrored(&host));
        let mut results = results.collect::<Result<Vec<_>>>()?;
        let like = |(result, output): (_, &Output)| Output::like(result, output);
        let mut written =
            results.iter_mut().zip(&*outputs).map(like).collect::<Result<Vec<_>>>()?;
        let copies: Vec<_> = copies.iter().map(Operand::from).collect();
        self.op.host(&mut self.plan, Io::new(&copies, &mut written))?;
        for (result, output) in written.iter().zip(&*outputs) {
            for (from, to) in result.as_operand().parts().zip(output.as_operand().parts()) {
                let bytes = from.host_memory().expect("the copy was made on the host");
                self.device
                    .backend()
                    .write(Exclusive(to.buffer()), &bytes[..to.buffer().size()])?;
            }
        }
        Ok(())
    }

    fn check(&self, inputs: &[Operand], outputs: &[Output]) -> Result<()> {
        if (inputs.len(), outputs.len()) != (self.inputs.len(), self.outputs.len()) {
            return Err(Error::NotPrepared(format!(
                "the operation was prepared for {} inputs and {} outputs, not {} and {}",
                self.inputs.len(),
                self.outputs.len(),
                inputs.len(),
                outputs.len()
            )));
        }
        let differs = |role: &str, index: usize, spec: &Spec, found: Spec| {
            Error::NotPrepared(format!("{role} {index} was prepared as {spec}, but is {found}"))
        };
        for (index, (spec, &input)) in self.inputs.iter().zip(inputs).enumerate() {
            self.device.check_same(input.device())?;
            if !spec.describes(input) {
                return Err(differs("input", index, spec, input.spec()));
            }
        }
        for (index, (spec, output)) in self.outputs.iter().zip(outputs).enumerate() {
            self.device.check_same(output.device())?;
            output.claim()?;
            if !spec.describes(output.as_operand())
                || spec.shares_tensor_scale() != output.shares_tensor_scale()
            {
                return Err(differs("output", index, spec, output.spec()));
            }
        }
        Ok(())
    }
}
