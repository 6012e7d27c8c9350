//! What an operation is.

use super::Launcher;
use crate::backend::Device;
use crate::error::{Error, Result};
use crate::tensor::{Operand, Output, Spec};
use std::any::type_name;
use std::marker::PhantomData;

/// An operation on tensors. Its options are the value itself, and its tensors are operands.
///
/// [`Device::prepare`] calls `outputs` and `plan` once. [`Prepared::run`](crate::Prepared::run) then
/// calls `launch` on a device that runs kernels, and `host` on the host. `docs/library.md` has an
/// example.
pub trait Op {
    /// All that is worked out before the first run, and any scratch memory.
    type Plan;

    /// Whether a run writes every value and every scale of each output. Then [`Device::run`] need not
    /// clear the results first. A view never writes a scale that spans rows, as `fp8-block`'s do.
    const FILLS_OUTPUTS: bool = false;

    /// Validates the inputs, and gives the specs of the results. It depends on nothing else.
    ///
    /// # Errors
    /// If the operation does not take such inputs.
    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>>;

    /// Chooses kernels. It may run self-checks, allocate scratch tensors and prepare other
    /// operations. `outputs` has the shapes and types that [`Op::outputs`] gave, in any layout.
    ///
    /// Offsets may differ from run to run. So take those from the [`Io`], and use
    /// [`Layout::check_offset`](crate::Layout::check_offset) there if the plan relies on one.
    ///
    /// # Errors
    /// If the device cannot do this, or the operation cannot write such a layout. After
    /// [`Error::SelfCheck`] the operation is planned again for the host, which then works on copies.
    fn plan(&self, inputs: &[Spec], outputs: &[Spec], device: &Device) -> Result<Self::Plan>;

    /// [`Op::plan`], for the one run of [`Device::run`]: on these very operands, into new memory.
    #[doc(hidden)]
    fn plan_once(
        &self,
        inputs: &[Spec],
        outputs: &[Spec],
        device: &Device,
        _operands: &[Operand],
    ) -> Result<Self::Plan> {
        self.plan(inputs, outputs, device)
    }

    /// Launches the kernels. They write nothing outside the outputs, and the padding of a row stays
    /// zero.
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

/// The operands of one run of `O`. Only the runtime makes one, after it has checked them against the
/// specs that `O` planned for. So an operation can trust their types, shapes and strides.
///
/// One operation cannot pass its operands off as another's:
///
/// ```compile_fail,E0308
/// # use lowbit::{CastOp, Io, MatmulOp, Op, kernel::Launcher};
/// fn forge(op: &CastOp, plan: &mut <CastOp as Op>::Plan, gpu: &Launcher, io: Io<MatmulOp>) {
///     op.launch(plan, gpu, io);
/// }
/// ```
pub struct Io<'a, 'b, O: ?Sized> {
    /// What is read.
    pub inputs: &'a [Operand<'a>],
    /// What is written.
    pub outputs: &'a mut [Output<'b>],
    op: PhantomData<fn(&O) -> &O>,
}

impl<'a, 'b, O> Io<'a, 'b, O> {
    pub(super) fn new(inputs: &'a [Operand<'a>], outputs: &'a mut [Output<'b>]) -> Self {
        Self { inputs, outputs, op: PhantomData }
    }
}

/// How often a plan is run, which decides what it may assume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Runs {
    /// Offsets are final. Outputs are new, so a kernel may write past their last value.
    Once,
    /// Operands may move along their tensors, and outputs have neighbours.
    Many,
}
