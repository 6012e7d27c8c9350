//! Copying whole buffers between a GPU and the host. Self-checks compare the two, and where none of
//! a GPU's kernels passes, the host does the work.

use crate::backend::Device;
use crate::error::Result;
use crate::tensor::{Operand, Quantized, Tensor, Value};

impl Tensor {
    /// The same view of a copy of its memory. Unlike [`Tensor::to_device`], this runs no kernel.
    pub(crate) fn mirrored(&self, to: &Device) -> Result<Self> {
        let (buffer, mut copy) = (self.buffer(), None);
        let mut upload = |bytes: &[u8]| copy = Some(to.backend().upload(bytes));
        self.device().backend().read(buffer, buffer.size(), &mut upload)?;
        let copy = copy.expect("a read that succeeds shows its bytes")?;
        Self::new(to.clone(), copy, self.dtype(), self.layout().clone())
    }
}

impl Operand<'_> {
    /// [`Tensor::mirrored`], for each part.
    pub(crate) fn mirrored(self, to: &Device) -> Result<Value> {
        let codes = self.codes().mirrored(to)?;
        let Some(quantized) = self.quantized() else { return Ok(codes.into()) };
        let scales = quantized.scales().mirrored(to)?;
        let global = quantized.global_scale().map(|it| it.mirrored(to)).transpose()?;
        Ok(Quantized::assemble(quantized.scheme(), codes, scales, global).into())
    }
}
