//! Codes together with their scales.

use crate::backend::{CastWork, Scaling};
use crate::{Device, Error, Result, Tensor};
use lowbit_formats::{Block, DType, Overflow, Scheme};
use lowbit_kernels::packing::{RUN, word_group};

/// A tensor in a [`Scheme`]: each value is a code times the scale of its block.
#[derive(Clone, Debug)]
pub struct Quantized {
    pub(crate) codes: Tensor,
    pub(crate) scaling: Scaling,
    pub(crate) scheme: Scheme,
}

/// What rows are padded to a multiple of, for kernels to read them 16 bytes at a time.
pub(crate) fn row_alignment(dtype: DType) -> usize {
    dtype.format().map_or(RUN, |format| RUN.max(4 * word_group(format)))
}

impl Tensor {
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

    /// The scheme.
    pub fn scheme(&self) -> Scheme {
        self.scheme
    }

    /// The shape of the values.
    pub fn shape(&self) -> &[usize] {
        self.codes.shape()
    }

    /// The codes, one for each value.
    pub fn codes(&self) -> &Tensor {
        &self.codes
    }

    /// The scales, one for each block.
    pub fn scales(&self) -> &Tensor {
        &self.scaling.scales
    }

    /// The whole-tensor scale of a two-level scheme.
    pub fn global_scale(&self) -> Option<&Tensor> {
        self.scaling.global.as_ref().map(|(global, _)| global)
    }

    /// The bytes that the codes and scales take when packed.
    pub fn size_bytes(&self) -> usize {
        self.codes.size_bytes()
            + self.scales().size_bytes()
            + self.global_scale().map_or(0, Tensor::size_bytes)
    }

    /// The f32 product of each code and its scale, saturated to `dtype`.
    pub fn dequantize(&self, dtype: DType) -> Result<Tensor> {
        crate::ops::check_wide("a dequantized tensor", dtype)?;
        let (input, pitch) = (&self.codes, self.codes.layout().cols());
        CastWork {
            input,
            scaling: Some(&self.scaling),
            to: dtype,
            overflow: Some(Overflow::Saturate),
            seed: None,
            pitch,
        }
        .run()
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
