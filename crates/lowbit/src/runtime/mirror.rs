//! Moving work between a GPU and the host. Self-checks compare the two, and where none of a GPU's
//! kernels passes, the host does the work.

use crate::backend::{Backend, Device};
use crate::error::Result;
use crate::memory::Buffer;
use crate::tensor::{Scaling, Tensor};

/// A copy of all of a buffer.
pub(crate) fn copy(buffer: &Buffer, from: &dyn Backend, to: &dyn Backend) -> Result<Buffer> {
    let mut copy = None;
    from.read(buffer, buffer.size(), &mut |bytes| copy = Some(to.upload(bytes)))?;
    copy.expect("a read that succeeds shows its bytes")
}

impl Tensor {
    /// The same view of a copy of its memory. Unlike [`Tensor::to_device`], this runs no kernel.
    pub(crate) fn mirrored(&self, to: &Device) -> Result<Self> {
        let buffer = copy(self.buffer(), self.device().backend(), to.backend())?;
        Self::new(to.clone(), buffer, self.dtype(), self.layout().clone())
    }
}

impl Scaling {
    pub(crate) fn mirrored(&self, to: &Device) -> Result<Self> {
        let global =
            self.global.as_ref().map(|(global, how)| global.mirrored(to).map(|it| (it, *how)));
        Ok(Self { scales: self.scales.mirrored(to)?, global: global.transpose()?, ..*self })
    }
}

impl crate::tensor::Operand<'_> {
    pub(crate) fn mirrored(self, to: &Device) -> Result<crate::tensor::Value> {
        let codes = self.codes().mirrored(to)?;
        Ok(match self.quantized() {
            Some(it) => crate::tensor::Quantized {
                codes,
                scaling: it.scaling.mirrored(to)?,
                scheme: it.scheme,
            }
            .into(),
            None => codes.into(),
        })
    }
}
