//! A checkpoint's tensors as Burn's.

use crate::Result;
use burn::module::Param;
use burn::nn::Linear;
use burn::prelude::*;
use lowbit_burn::checkpoint::Contents;
use lowbit_burn::{DType, QuantizedLinear, Scheme, lowbit};

/// How linear layers are held.
#[derive(Clone, Copy, Debug)]
pub enum Precision {
    /// As the checkpoint has them: quantized, or else in f32.
    Stored,
    F32,
    Quantized(Scheme),
}

pub enum Projection {
    Plain(Linear),
    Quantized(QuantizedLinear),
}

impl Projection {
    pub fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        match self {
            Self::Plain(layer) => layer.forward(x),
            Self::Quantized(layer) => layer.forward(x),
        }
    }

    /// The sizes of its input and output.
    pub fn dims(&self) -> [usize; 2] {
        match self {
            Self::Plain(layer) => layer.weight.dims(),
            Self::Quantized(layer) => [1, 0].map(|axis| layer.weight.dims()[axis]),
        }
    }

    pub fn size_bytes(&self) -> usize {
        match self {
            Self::Plain(layer) => 4 * layer.weight.shape().num_elements(),
            Self::Quantized(layer) => layer.weight.size_bytes(),
        }
    }
}

pub struct Weights<'a> {
    pub contents: Contents<'a>,
    pub device: Device,
}

impl Weights<'_> {
    pub fn has(&self, name: &str) -> bool {
        self.contents.weight(name).is_ok() || self.contents.plain.iter().any(|it| it.name == name)
    }

    /// A tensor in f32, however it is stored.
    pub fn tensor<const D: usize>(&self, name: &str) -> Result<Tensor<D>> {
        let host = lowbit::Device::host();
        let values = match self.contents.plain.iter().find(|entry| entry.name == name) {
            Some(entry) => entry.load(&host)?.cast(DType::F32)?,
            None => self.contents.weight(name)?.load(&host)?.dequantize(DType::F32)?,
        };
        if values.shape().len() != D {
            return Err(format!("{name:?} has shape {:?}, and not {D} axes", values.shape()).into());
        }
        let data = TensorData::new(values.to_vec::<f32>()?, values.shape().to_vec());
        Ok(Tensor::from_data(data, &self.device))
    }

    pub fn projection(&self, layer: &str, precision: Precision) -> Result<Projection> {
        let [weight, bias] = ["weight", "bias"].map(|part| format!("{layer}.{part}"));
        let as_stored = self.contents.weight(&weight).is_ok_and(|stored| match precision {
            Precision::Stored => true,
            Precision::F32 => false,
            Precision::Quantized(scheme) => scheme == stored.scheme,
        });
        if as_stored {
            let layer = QuantizedLinear::from_checkpoint(&self.contents, layer, &self.device)?;
            return Ok(Projection::Quantized(layer));
        }
        let linear = Linear {
            weight: Param::from_tensor(self.tensor::<2>(&weight)?.transpose()),
            bias: self
                .has(&bias)
                .then(|| self.tensor(&bias).map(Param::from_tensor))
                .transpose()?,
        };
        Ok(match precision {
            Precision::Quantized(scheme) => {
                Projection::Quantized(QuantizedLinear::from_linear(&linear, scheme)?)
            }
            _ => Projection::Plain(linear),
        })
    }
}
