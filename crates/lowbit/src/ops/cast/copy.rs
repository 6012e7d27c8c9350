//! Views that copy when they have to.

use super::op::{CastOp, CastPlan, Request};
use crate::backend::Device;
use crate::error::Result;
use crate::runtime::Runs;
use crate::tensor::{Layout, Spec, Tensor, row_alignment};

impl Tensor {
    /// The same values under another shape. It copies only if they are not dense.
    pub fn reshape(&self, shape: impl Into<Vec<usize>>) -> Result<Self> {
        let shape = shape.into();
        match self.layout().reshaped(shape.clone())? {
            Some(layout) => self.with_layout(layout),
            None => self.contiguous()?.reshape(shape),
        }
    }

    /// The same values, dense and at the start of their buffer. It copies only if they are not.
    pub fn contiguous(&self) -> Result<Self> {
        if self.layout().is_dense() && self.layout().offset() == 0 {
            Ok(self.clone())
        } else {
            self.repack(self.layout().cols())
        }
    }

    /// A copy whose rows are padded with zeros to `pitch`.
    pub(crate) fn repack(&self, pitch: usize) -> Result<Self> {
        let layout = Layout::pitched(self.shape(), pitch)?.zero_padded(pitch);
        let padded = |_: &_, _: &_| Ok(vec![Spec::with_layout(self.dtype(), layout)]);
        let op = CastOp::new(self.dtype());
        self.device().run_with_layouts(op, &[self.into()], padded)?.remove(0).into_tensor()
    }

    /// The same values in rows that kernels can read 16 bytes at a time. It copies only if needed.
    pub(crate) fn aligned(&self) -> Result<Self> {
        let alignment = row_alignment(self.dtype());
        if self.layout().is_aligned(alignment) {
            Ok(self.clone())
        } else {
            self.repack(self.layout().cols().next_multiple_of(alignment))
        }
    }
}

/// Scratch memory in which a plan gives an operand aligned rows, at each run.
pub(crate) struct AlignedCopy {
    plan: CastPlan,
    copy: Tensor,
}

impl AlignedCopy {
    /// For a plain tensor like `input`, in rows of this layout.
    pub(crate) fn new(device: &Device, input: &Spec, aligned: Layout, runs: Runs) -> Result<Self> {
        let output = Spec::with_layout(input.dtype(), aligned);
        let request = Request { input, output: &output, runs, is_new: true, operand: None };
        let plan = CastPlan::new(&CastOp::new(input.dtype()), request, device)?;
        Ok(Self { plan, copy: device.uncleared(&output)? })
    }

    pub(crate) fn of(&mut self, device: &Device, input: &Tensor) -> Result<&Tensor> {
        self.plan.run(device, input.into(), &mut self.copy.output()?)?;
        Ok(&self.copy)
    }
}
