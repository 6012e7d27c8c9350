//! Quantized tensors whose rows are written later.

use crate::backend::Device;
use crate::error::{Error, Result};
use crate::ops::cast::CastOp;
use crate::tensor::{Quantized, Spec, Tensor};
use lowbit_formats::scale::{global_scale, scale_code};
use lowbit_formats::{DType, ScaleRule, Scheme, codec::ONE, exact::Floats};

/// Refuses a scheme in which rows cannot be written until the caller has given a scale.
pub(crate) fn check_needs_no_scale(scheme: Scheme) -> Result<()> {
    if scheme.shares_scales_between_rows() {
        return Err(Error::Scales(format!(
            "{scheme} has a scale that spans rows, which cannot be known before they are written: give the largest magnitude to `Quantized::zeros_with_amax`, or the scales to `Quantized::zeros_with_scales`"
        )));
    }
    Ok(())
}

impl Quantized {
    /// Zeros, as the storage of a [`Cache`](crate::Cache) or for [`ScatterRows`](crate::ScatterRows).
    ///
    /// # Errors
    /// [`Error::Scales`] if a scale of the scheme spans rows, as in `fp8-tensor`, `fp8-block` and
    /// `nvfp4`. Those take [`Quantized::zeros_with_amax`] or [`Quantized::zeros_with_scales`].
    pub fn zeros(device: &Device, scheme: Scheme, shape: impl Into<Vec<usize>>) -> Result<Self> {
        check_needs_no_scale(scheme)?;
        device.allocate(&Spec::quantized(scheme, shape)?)?.into_quantized()
    }

    /// Zeros, in which each scale that spans rows reaches this amax. It is the one that quantizing
    /// gives, or if scales are powers of two, the smallest that clips nothing.
    ///
    /// # Errors
    /// [`Error::Scales`] if the scheme has no such scale, or the amax is not finite and positive.
    pub fn zeros_with_amax(
        device: &Device,
        scheme: Scheme,
        shape: impl Into<Vec<usize>>,
        amax: f32,
    ) -> Result<Self> {
        if !(amax.is_finite() && amax > 0.0) {
            return Err(Error::Scales(format!("an amax must be finite and positive, not {amax}")));
        }
        let (shape, amax) = (shape.into(), amax.to_bits());
        // The other rules choose a power of two that may clip the amax.
        let reaching = match scheme.rule() {
            Some(_) => scheme.with_rule(ScaleRule::RatioCeil)?,
            None => scheme,
        };
        let (scale, scale_shape) = match scheme.global() {
            Some(_) => (global_scale(amax, scheme, Floats::Ieee), Vec::new()),
            None => (scale_code(amax, ONE, reaching, Floats::Ieee), scheme.scale_shape(&shape)),
        };
        let scales = device.tensor(&[f32::from_bits(scale)], [])?.broadcast(&scale_shape)?;
        Self::zeros_with_scales(scheme, shape, &scales)
    }

    /// Zeros on the device of `scales`, with a copy of those as the scales that span rows. For `nvfp4`
    /// that is the one whole-tensor scale. Otherwise they have the shape of [`Scheme::scale_shape`].
    ///
    /// # Errors
    /// [`Error::Scales`] if the scheme has no such scale, or `scales` has another shape.
    pub fn zeros_with_scales(
        scheme: Scheme,
        shape: impl Into<Vec<usize>>,
        scales: &Tensor,
    ) -> Result<Self> {
        if !scheme.shares_scales_between_rows() {
            return Err(Error::Scales(format!(
                "{scheme} has no scale that spans rows, so none is given: use `Quantized::zeros`"
            )));
        }
        let device = scales.device();
        let zeros = device.allocate(&Spec::quantized(scheme, shape)?)?.into_quantized()?;
        // A tensor that shares memory with the caller's could not be written.
        let copy =
            device.run(CastOp::new(DType::F32), &[scales.into()])?.remove(0).into_tensor()?;
        match scheme.global() {
            Some(_) => Self::from_parts(scheme, zeros.codes(), zeros.scales(), Some(&copy)),
            None => Self::from_parts(scheme, zeros.codes(), &copy, None),
        }
    }
}
