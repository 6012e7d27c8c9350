//! Quantized tensors on Burn's devices.

use crate::bridge::{self, float_type, input};
use crate::error::shape_error;
use crate::{Result, apply};
use burn::backend::DispatchTensor;
use burn::module::{Param, ParamId};
use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use lowbit::{CastOp, Packing, Quantized, Scheme};

/// A tensor of rank `D` in a [`Scheme`], with blocks along its last axis. It takes its packed size,
/// and cloning it shares its memory.
///
/// It is a Burn module, so one in a module of yours is saved, loaded and moved with the rest. No
/// optimizer or change of float type touches it.
#[derive(Clone, Debug)]
pub struct QuantizedTensor<const D: usize> {
    pub(crate) packing: Packing,
    pub(crate) parts: Vec<Param<Tensor<1, Int>>>,
}

/// The tensor in a scheme, with blocks along the last axis. The result has no gradient: see
/// [`fake_quantize`](crate::fake_quantize) for one that does.
pub fn quantize<const D: usize>(tensor: Tensor<D>, scheme: Scheme) -> Result<QuantizedTensor<D>> {
    let packing = Packing::new(scheme, &tensor.dims())?;
    let (inputs, to) = (vec![input("the input of quantize", &tensor)?], packing.clone());
    let parts = bridge::run("lowbit::quantize", inputs, move |x| to.pack(&x[0].quantize(scheme)?))?;
    Ok(QuantizedTensor::from_dispatch(packing, parts))
}

impl<const D: usize> QuantizedTensor<D> {
    fn new(packing: Packing, parts: impl IntoIterator<Item = Tensor<1, Int>>) -> Self {
        let parts = parts.into_iter().map(|part| Param::initialized(ParamId::new(), part));
        Self { packing, parts: parts.collect() }
    }

    pub(crate) fn from_dispatch(
        packing: Packing,
        parts: impl IntoIterator<Item = DispatchTensor>,
    ) -> Self {
        Self::new(packing, parts.into_iter().map(Tensor::from_dispatch))
    }

    /// The parts, as the inputs of a kernel.
    pub(crate) fn inputs(&self) -> Vec<DispatchTensor> {
        self.parts.iter().map(|part| part.val().without_autodiff().into_dispatch()).collect()
    }

    /// Zeros, for a record to be loaded into.
    pub fn zeros(shape: [usize; D], scheme: Scheme, device: &Device) -> Result<Self> {
        let packing = Packing::new(scheme, &shape)?;
        let fills = [0, 0, 1.0f32.to_bits()];
        let parts = packing.words().into_iter().zip(fills);
        let parts = parts.map(|(words, fill)| Tensor::full([words], fill, (device, DType::U32)));
        Ok(Self::new(packing, parts))
    }

    /// Copies one of lowbit's own tensors, such as a checkpoint's, to `device` by way of the host.
    pub fn from_lowbit(tensor: &Quantized, device: &Device) -> Result<Self> {
        if tensor.shape().len() != D {
            return Err(shape_error!("shape {:?} does not have {D} axes", tensor.shape()));
        }
        let packing = Packing::new(tensor.scheme(), tensor.shape())?;
        let upload = |part: &lowbit::Tensor| {
            let data = TensorData::new(part.to_vec::<u32>()?, [part.len()]);
            Ok(Tensor::from_data(data, (device, DType::U32)))
        };
        let parts = packing.pack(tensor)?.iter().map(upload).collect::<Result<Vec<_>>>()?;
        Ok(Self::new(packing, parts))
    }

    /// Copies it to lowbit's host, where its codes and scales can be read or saved as a checkpoint.
    /// Waits for the device.
    pub fn to_lowbit(&self) -> Result<Quantized> {
        let read = |part: &Param<Tensor<1, Int>>| {
            let data = part.val().try_into_data().map_err(|error| lowbit::Error::Device {
                device: format!("{:?}", self.device()),
                message: error.to_string(),
            })?;
            let (bytes, words) = (data.as_bytes(), lowbit::DType::U32);
            lowbit::Device::host().tensor_from_bytes(bytes, words, [bytes.len() / 4])
        };
        let parts = self.parts.iter().map(read).collect::<Result<Vec<_>, _>>()?;
        Ok(self.packing.unpack(&parts)?)
    }

    /// The scheme.
    pub fn scheme(&self) -> Scheme {
        self.packing.scheme()
    }

    /// The size of each axis, in values.
    pub fn dims(&self) -> [usize; D] {
        std::array::from_fn(|axis| self.packing.shape()[axis])
    }

    /// The device that holds it.
    pub fn device(&self) -> Device {
        self.parts[0].lazy_device()
    }

    /// The bytes that its codes and scales take, with their padding.
    pub fn size_bytes(&self) -> usize {
        4 * self.packing.words().iter().sum::<usize>()
    }

    /// Each code times its scale, as f32, f16 or bf16.
    pub fn dequantize(&self, dtype: impl Into<DType>) -> Result<Tensor<D>> {
        apply(CastOp::new(float_type("the result", dtype.into())?), self)
    }
}
