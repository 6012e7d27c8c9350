//! Quantized tensors from codes and scales that already exist.

use crate::backend::Device;
use crate::error::{Error, Result};
use crate::tensor::{Quantized, Scaling, Spec, Tensor, Value, check_float};
use lowbit_formats::{Block, Scheme};

/// Checks that scales fit `scheme` on values of this shape.
pub(super) fn check_scales(
    scheme: Scheme,
    values: &[usize],
    scales: &Spec,
    global: Option<&Spec>,
) -> Result<()> {
    if values.is_empty() && scheme.block() != Block::Tensor {
        return Err(Error::Shape(format!("{scheme} needs a tensor with at least one axis")));
    }
    let (shape, found) = (scheme.scale_shape(values), scales.shape());
    if scales.layout().with_unit_axes(&shape).is_none() {
        return Err(Error::Scales(format!(
            "{scheme} on shape {values:?} has scales of shape {shape:?}, not {found:?}"
        )));
    }
    for spec in [Some(scales), global].into_iter().flatten() {
        check_float("scales", spec.dtype())?;
    }
    match (global, scheme.global()) {
        (None, None) => Ok(()),
        (Some(global), Some(_)) if global.layout().len() == 1 => Ok(()),
        (_, Some(_)) => Err(Error::Scales(format!("{scheme} needs one whole-tensor scale"))),
        (Some(_), None) => Err(Error::Scales(format!("{scheme} has no whole-tensor scale"))),
    }
}

impl Scaling {
    /// Views scales that have passed [`check_scales`] under the scheme's own shapes.
    pub(super) fn of(
        scheme: Scheme,
        values: &[usize],
        scales: &Tensor,
        global: Option<&Tensor>,
    ) -> Result<Self> {
        let view = |tensor: &Tensor, shape: &[usize]| {
            tensor
                .with_layout(tensor.layout().with_unit_axes(shape).expect("the shape was checked"))
        };
        Ok(Self {
            scales: view(scales, &scheme.scale_shape(values))?,
            block: scheme.block(),
            global: global.map(|global| view(global, &[])).transpose()?.zip(scheme.global()),
            inverted: false,
        })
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
        check_scales(scheme, codes.shape(), &scales.spec(), global.map(Tensor::spec).as_ref())?;
        [Some(scales), global].into_iter().flatten().try_for_each(|it| codes.check_beside(it))?;
        Ok(Self {
            scaling: Scaling::of(scheme, codes.shape(), scales, global)?,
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

impl Value {
    /// The same values on another device, by way of the host.
    ///
    /// # Errors
    /// As [`Tensor::to_device`].
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        match self {
            Self::Tensor(tensor) => tensor.to_device(device).map(Self::from),
            Self::Quantized(quantized) => quantized.to_device(device).map(Self::from),
        }
    }
}
