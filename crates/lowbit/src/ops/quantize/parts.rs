//! Quantized tensors from codes and scales that already exist.

use crate::backend::Device;
use crate::error::{Error, Result};
use crate::tensor::{Quantized, Scaling, Tensor};
use lowbit_formats::{Block, Scheme};

impl Scaling {
    /// Checks that scales fit `scheme` on a tensor like `values`.
    pub(crate) fn new(
        values: &Tensor,
        scheme: Scheme,
        scales: &Tensor,
        global: Option<&Tensor>,
    ) -> Result<Self> {
        if values.shape().is_empty() && scheme.block() != Block::Tensor {
            return Err(Error::Shape(format!("{scheme} needs a tensor with at least one axis")));
        }
        let shape = scheme.scale_shape(values.shape());
        let significant =
            |shape: &[usize]| shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
        if significant(scales.shape()) != significant(&shape) {
            let (values, found) = (values.shape(), scales.shape());
            return Err(Error::Scales(format!(
                "{scheme} on shape {values:?} has scales of shape {shape:?}, not {found:?}"
            )));
        }
        for tensor in [Some(scales), global].into_iter().flatten() {
            tensor.check_float("scales")?;
            values.check_beside(tensor)?;
        }
        let global = match (global, scheme.global()) {
            (None, None) => None,
            (Some(global), Some(convention)) if global.len() == 1 => {
                Some((global.reshape([])?, convention))
            }
            (_, Some(_)) => {
                return Err(Error::Scales(format!("{scheme} needs one whole-tensor scale")));
            }
            (Some(_), None) => {
                return Err(Error::Scales(format!("{scheme} has no whole-tensor scale")));
            }
        };
        let scales =
            if scales.shape() == shape { scales.clone() } else { scales.reshape(shape)? };
        Ok(Self { scales, block: scheme.block(), global, inverted: false })
    }
}

impl Quantized {
    /// Joins codes to scales that already exist. `scales` may be of any float type, and has the
    /// shape that [`Scheme::scale_shape`] gives. Codes whose rows are not whole multiples of 16
    /// bytes are copied once into rows that are.
    pub fn from_parts(
        scheme: Scheme,
        codes: &Tensor,
        scales: &Tensor,
        global: Option<&Tensor>,
    ) -> Result<Self> {
        if codes.dtype() != scheme.element() {
            return Err(Error::Type {
                role: "codes",
                expected: scheme.element().name(),
                found: codes.dtype(),
            });
        }
        Ok(Self {
            scaling: Scaling::new(codes, scheme, scales, global)?,
            codes: codes.aligned()?,
            scheme,
        })
    }

    /// The same codes and scales on another device.
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        self.codes.device().wait(self.to_device_async(device))
    }

    /// [`Quantized::to_device`], without blocking.
    pub async fn to_device_async(&self, device: &Device) -> Result<Self> {
        let global = match self.global_scale() {
            Some(global) => Some(global.to_device_async(device).await?),
            None => None,
        };
        let codes = self.codes.to_device_async(device).await?;
        let scales = self.scales().to_device_async(device).await?;
        Self::from_parts(self.scheme, &codes, &scales, global.as_ref())
    }
}
