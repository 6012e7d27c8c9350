//! Operations: anyone can define one, prepare it once, and run it into existing memory.

use super::Launcher;
use crate::backend::Device;
use crate::error::{Error, Result};
use crate::tensor::{Operand, Output, Spec, Value};
use std::any::type_name;
use std::marker::PhantomData;

/// An operation on tensors. Its options are the value itself, and its tensors are operands.
///
/// [`Device::prepare`] calls `outputs` and `plan` once. [`Prepared::run`] then calls `launch` on a
/// device that runs kernels, and `host` on the host. `docs/library.md` has an example.
pub trait Op {
    /// All that is worked out before the first run, and any scratch memory.
    type Plan;

    /// Validates the inputs, and gives the specs of the results. It depends on nothing else.
    ///
    /// # Errors
    /// If the operation does not take such inputs.
    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>>;

    /// Chooses kernels. It may run self-checks, allocate scratch tensors and prepare other
    /// operations. `outputs` has the shapes and types that [`Op::outputs`] gave, in any layout.
    ///
    /// Offsets may differ from run to run, so take those from the [`Io`].
    ///
    /// # Errors
    /// If the device cannot do this, or the operation cannot write such a layout.
    fn plan(&self, inputs: &[Spec], outputs: &[Spec], device: &Device) -> Result<Self::Plan>;

    /// Launches the kernels. They write every value of the outputs, and nothing outside them. The
    /// padding of a row must stay zero.
    ///
    /// # Errors
    /// If an offset is less aligned than the plan needs, or a kernel cannot be launched.
    fn launch(&self, plan: &mut Self::Plan, gpu: &Launcher, io: Io<Self>) -> Result<()>;

    /// Computes on the host, with [`Operand::reader`] and [`Output::writer`].
    ///
    /// # Errors
    /// By default, [`Error::Unsupported`].
    fn host(&self, plan: &mut Self::Plan, io: Io<Self>) -> Result<()> {
        let _ = (plan, io);
        let action = format!("run {}, which has no host body", type_name::<Self>());
        Err(Error::Unsupported { device: "host".into(), action })
    }
}

/// The operands of one run of `O`. Only [`Prepared::run`] makes one, after it has checked them
/// against the specs that `O` planned for. So an operation can trust their types, shapes and strides.
pub struct Io<'a, 'b, O: ?Sized> {
    /// What is read.
    pub inputs: &'a [Operand<'a>],
    /// What is written.
    pub outputs: &'a mut [Output<'b>],
    op: PhantomData<fn(&O) -> &O>,
}

/// An operation that is validated and planned for one device and one set of specs.
pub struct Prepared<O: Op> {
    op: O,
    plan: O::Plan,
    device: Device,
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
        Prepared::new(self, op, inputs.to_vec(), outputs)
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
        let types = |spec: &Spec| {
            let scales = [spec.scales(), spec.global_scale()].map(|it| it.map(Spec::dtype));
            (spec.dtype(), spec.shape().to_vec(), spec.scheme(), scales)
        };
        let results = op.outputs(inputs)?;
        if !results.iter().map(types).eq(outputs.iter().map(types)) {
            let list = |specs: &[Spec]| specs.iter().map(kind).collect::<Vec<_>>().join(", ");
            return Err(Error::Shape(format!(
                "the operation writes ({}), with scales of the scheme's own type, not ({})",
                list(&results),
                list(outputs)
            )));
        }
        Prepared::new(self, op, inputs.to_vec(), outputs.to_vec())
    }

    /// Prepares an operation, allocates its results and runs it once.
    ///
    /// # Errors
    /// Those of [`Device::prepare`], [`Device::allocate`] and [`Prepared::run`].
    pub fn run<O: Op>(&self, op: O, inputs: &[Operand]) -> Result<Vec<Value>> {
        inputs.iter().try_for_each(|input| self.check_same(input.device()))?;
        let specs: Vec<_> = inputs.iter().map(|input| input.spec()).collect();
        let outputs = op.outputs(&specs)?;
        let mut prepared = Prepared::new(self, op, specs, outputs)?;
        let allocate = |spec| self.allocate(spec);
        let mut results = prepared.outputs.iter().map(allocate).collect::<Result<Vec<_>>>()?;
        let mut outputs = results.iter_mut().map(Value::output).collect::<Result<Vec<_>>>()?;
        prepared.run(inputs, &mut outputs)?;
        Ok(results)
    }
}

impl<O: Op> Prepared<O> {
    fn new(device: &Device, op: O, inputs: Vec<Spec>, outputs: Vec<Spec>) -> Result<Self> {
        let plan = op.plan(&inputs, &outputs, device)?;
        Ok(Self { op, plan, device: device.clone(), inputs, outputs })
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
        let io = Io { inputs, outputs, op: PhantomData };
        let Some(gpu) = self.device.backend().gpu() else {
            return self.op.host(&mut self.plan, io);
        };
        for part in io.outputs.iter().flat_map(|output| output.as_operand().parts()) {
            gpu.watch(part.buffer());
        }
        self.op.launch(&mut self.plan, &Launcher { device: &self.device, gpu }, io)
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
            output.check_exclusive()?;
            if !spec.describes(output.as_operand())
                || spec.shares_tensor_scale() != output.shares_tensor_scale()
            {
                return Err(differs("output", index, spec, output.spec()));
            }
        }
        Ok(())
    }
}
