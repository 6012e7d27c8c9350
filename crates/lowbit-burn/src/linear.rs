//! The linear layer for inference.

use crate::error::shape_error;
use crate::{QuantizedTensor, Result, ops, quantize};
use burn::module::{Module, Param};
use burn::nn::{Linear, LinearConfig};
use burn::tensor::{Device, Tensor, TensorData};
use lowbit::Scheme;
use lowbit_checkpoint::Contents;

/// `x · Wᵀ + b` with quantized weights, in place of Burn's `Linear`. The weights are frozen, and
/// gradients reach the input and the bias.
#[derive(Module, Debug)]
pub struct QuantizedLinear {
    /// The weights, `[d_output, d_input]`.
    pub weight: QuantizedTensor<2>,
    /// The bias, `[d_output]`.
    pub bias: Option<Param<Tensor<1>>>,
    /// How inputs are quantized, if they are. With FP8 on both sides, a GPU that has an FP8 matrix
    /// instruction uses it, which pays on large batches.
    #[module(skip)]
    pub activations: Option<Scheme>,
}

impl QuantizedLinear {
    /// Quantizes a layer's weights, on its own device. A LoRA adapter is merged into them.
    pub fn from_linear(linear: &Linear, scheme: Scheme) -> Result<Self> {
        let weight = quantize(linear.weight.val().transpose(), scheme)?;
        Ok(Self { weight, bias: linear.bias.clone(), activations: None })
    }

    /// A layer of zeros, for a record to be loaded into.
    pub fn zeros(config: &LinearConfig, scheme: Scheme, device: &Device) -> Result<Self> {
        let weight = QuantizedTensor::zeros([config.d_output, config.d_input], scheme, device)?;
        let bias =
            config.bias.then(|| Param::from_tensor(Tensor::zeros([config.d_output], device)));
        Ok(Self { weight, bias, activations: None })
    }

    /// Loads the quantized tensor `{layer}.weight` of a checkpoint as it is, with `{layer}.bias` if
    /// there is one.
    pub fn from_checkpoint(contents: &Contents, layer: &str, device: &Device) -> Result<Self> {
        let host = lowbit::Device::host();
        let weight = contents.weight(&format!("{layer}.weight"))?.load(&host)?;
        let weight = QuantizedTensor::from_lowbit(&weight, device)?;
        let ([rows, _], name) = (weight.dims(), format!("{layer}.bias"));
        let bias = match contents.plain.iter().find(|entry| entry.name == name) {
            Some(entry) if entry.shape != [rows] => {
                return Err(shape_error!("{name:?} has shape {:?}, not [{rows}]", entry.shape));
            }
            Some(entry) => {
                let values = entry.load(&host)?.cast(lowbit::DType::F32)?.to_vec::<f32>()?;
                Some(Param::from_tensor(Tensor::from_data(TensorData::new(values, [rows]), device)))
            }
            None => None,
        };
        Ok(Self { weight, bias, activations: None })
    }

    /// The same layer, quantizing its inputs in `scheme`.
    pub fn with_activations(self, scheme: Scheme) -> Self {
        Self { activations: Some(scheme), ..self }
    }

    /// Takes `[..., d_input]` to `[..., d_output]`, in the input's type.
    pub fn try_forward<const D: usize>(&self, input: Tensor<D>) -> Result<Tensor<D>> {
        ops::linear(input, &self.weight, self.bias.as_ref().map(Param::val), self.activations)
    }

    /// [`Self::try_forward`], with the signature of `Linear::forward`.
    ///
    /// # Panics
    ///
    /// As that does, on an input of the wrong shape, type or device.
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        crate::error::or_panic(self.try_forward(input))
    }
}
