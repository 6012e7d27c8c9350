//! Moving work between a GPU and the host. Self-checks compare the two, and where none of a GPU's
//! kernels passes, the host does the work.

use super::Gpu;
use crate::backend::*;
use crate::{Device, Result, Tensor};

/// A copy of all of a buffer.
fn copy(buffer: &Buffer, from: &dyn Backend, to: &dyn Backend) -> Result<Buffer> {
    let mut copy = None;
    from.read(buffer, buffer.size(), &mut |bytes| copy = Some(to.upload(bytes)))?;
    copy.expect("a read that succeeds shows its bytes")
}

impl Tensor {
    /// The same view of a copy of its memory. Unlike [`Tensor::to_device`], this runs no kernel.
    pub(super) fn mirrored(&self, to: &Device) -> Result<Self> {
        let buffer = copy(self.buffer(), self.device().backend(), to.backend())?;
        Self::new(to.clone(), buffer, self.dtype(), self.layout().clone())
    }
}

impl Scaling {
    pub(super) fn mirrored(&self, to: &Device) -> Result<Self> {
        let global =
            self.global.as_ref().map(|(global, how)| global.mirrored(to).map(|it| (it, *how)));
        Ok(Self { scales: self.scales.mirrored(to)?, global: global.transpose()?, ..*self })
    }
}

impl MatmulWork {
    pub(super) fn mirrored(&self, to: &Device) -> Result<Self> {
        let scaling = |it: &Option<Scaling>| it.as_ref().map(|it| it.mirrored(to)).transpose();
        let factor = |it: &Factor| -> Result<_> {
            let (inner, outer) = (scaling(&it.inner)?, scaling(&it.outer)?);
            Ok(Factor { codes: it.codes.mirrored(to)?, inner, outer, batches: it.batches.clone() })
        };
        let addend = |(tensor, factor): &(Tensor, f32)| Ok((tensor.mirrored(to)?, *factor));
        Ok(Self {
            x: factor(&self.x)?,
            w: factor(&self.w)?,
            groups: self.groups.as_ref().map(|sizes| sizes.mirrored(to)).transpose()?,
            addends: self.addends.iter().map(addend).collect::<Result<_>>()?,
            ..*self
        })
    }
}

pub(super) fn cast(gpu: &Gpu, work: &CastWork) -> Result<Buffer> {
    let host = Device::host();
    let (input, scaling) =
        (work.input.mirrored(&host)?, work.scaling.map(|it| it.mirrored(&host)).transpose()?);
    let result =
        host.backend().cast(&CastWork { input: &input, scaling: scaling.as_ref(), ..*work })?;
    copy(&result, host.backend(), gpu)
}

pub(super) fn quantize(gpu: &Gpu, work: &QuantizeWork) -> Result<QuantizeBuffers> {
    let host = Device::host();
    let (input, given) =
        (work.input.mirrored(&host)?, work.given.map(|it| it.mirrored(&host)).transpose()?);
    let global = work.global.map(|it| it.mirrored(&host)).transpose()?;
    let (given, global) = (given.as_ref(), global.as_ref());
    let result =
        host.backend().quantize(&QuantizeWork { input: &input, given, global, ..*work })?;
    let back = |buffer: Buffer| copy(&buffer, host.backend(), gpu);
    Ok(QuantizeBuffers {
        codes: back(result.codes)?,
        scales: result.scales.map(back).transpose()?,
        scale_pitch: result.scale_pitch,
        global: result.global.map(back).transpose()?,
        amax: result.amax.map(back).transpose()?,
    })
}

pub(super) fn matmul(gpu: &Gpu, work: &MatmulWork) -> Result<Buffer> {
    let host = Device::host();
    copy(&host.backend().matmul(&work.mirrored(&host)?)?, host.backend(), gpu)
}
