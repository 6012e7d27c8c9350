//! Moving a quantized tensor between OCP and FNUZ.

use super::Quantize;
use crate::backend::Device;
use crate::error::{Error, Result};
use crate::tensor::{Quantized, Tensor};
use lowbit_formats::{Block, DType, Global, Scale, Scheme};

async fn floats(tensor: &Tensor) -> Result<Vec<f32>> {
    tensor.to_device_async(&Device::host()).await?.cast(DType::F32)?.to_vec()
}

impl Quantized {
    /// The same values with codes of the other kind of FP8: E4M3 to E4M3FNUZ, E5M2 to E5M2FNUZ, or
    /// back. The same bits mean half as much in FNUZ, so codes keep their bits and scales double or
    /// halve. Scales are read by the host, so this waits for the device.
    ///
    /// Finite values go to FNUZ exactly. On the way back, a block whose largest code has no OCP
    /// twin keeps its scale, and only its subnormal codes can lose their last bit.
    pub fn transcode(&self, element: DType) -> Result<Quantized> {
        self.codes.device().wait(self.transcode_async(element))
    }

    /// [`Quantized::transcode`], without blocking.
    pub async fn transcode_async(&self, element: DType) -> Result<Quantized> {
        let (from, scheme) = (self.scheme.element_format(), self.scheme.with_element(element)?);
        let to = scheme.element_format();
        if from == to {
            return Ok(self.clone());
        } else if from.to_ocp() != to.to_ocp() {
            let expected = "the FP8 format with the same field widths as the codes";
            return Err(Error::Type {
                role: "the element to transcode to",
                expected,
                found: element,
            });
        }

        // With two levels of scale, the f32 one takes the change for every block.
        let (block, adjusted) = self
            .global_scale()
            .map_or((scheme.block(), self.scales()), |global| (Block::Tensor, global));
        let by_block = Scheme::new(element, block, Scale::F32)?;
        let needed = floats(self.codes.quantize(by_block)?.scales()).await?;
        let (stored, lowest) = match adjusted.dtype() {
            DType::E8M0 => (DType::E8M0, f32::MIN_POSITIVE / 2.0),
            _ => (DType::F32, f32::MIN_POSITIVE),
        };
        let step = if to.is_fnuz() { 2.0 } else { 0.5 };
        let change = |(scale, needed): (f32, f32)| {
            let moved =
                if scheme.global() == Some(Global::Divides) { scale / step } else { scale * step };
            let fits = (needed <= step || needed.is_nan() && to.is_fnuz())
                && (lowest..=f32::MAX).contains(&moved.abs());
            if fits { (moved, step) } else { (scale, 1.0) }
        };
        let (scales, divisors): (Vec<f32>, Vec<f32>) =
            floats(adjusted).await?.into_iter().zip(needed).map(change).unzip();

        let upload = |values: &[f32]| self.codes.device().tensor(values, adjusted.shape());
        let codes =
            Quantize::new(&self.codes, by_block).scales(&upload(&divisors)?, None).run()?.codes;
        let adjusted = upload(&scales)?.cast(stored)?;
        match self.global_scale() {
            Some(_) => Quantized::from_parts(scheme, &codes, self.scales(), Some(&adjusted)),
            None => Quantized::from_parts(scheme, &codes, &adjusted, None),
        }
    }
}
