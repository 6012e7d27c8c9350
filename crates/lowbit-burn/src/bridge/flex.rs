//! Burn's CPU backend, on lowbit's host. Memory is lent both ways.

use super::{Bridge, Op, burn_type, lowbit_type, primitive, tagged};
use crate::{Error, Result};
use burn::backend::BackendTensor;
use burn::tensor::{AllocationProperty, Bytes};
use burn_flex::{Flex, FlexTensor};
use lowbit::{Layout, Tensor};

struct FromBurn(FlexTensor);

impl AsRef<[u8]> for FromBurn {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes()
    }
}

/// A dense tensor of the host.
struct FromLowbit(Tensor);

impl AsRef<[u8]> for FromLowbit {
    fn as_ref(&self) -> &[u8] {
        &self.0.host_memory().expect("results are beside their operands")[..self.0.size_bytes()]
    }
}

fn borrow(tensor: FlexTensor) -> Result<Tensor> {
    // A flipped view steps backwards, which lowbit's do not.
    let forwards = tensor.layout().strides().iter().all(|&stride| stride >= 0);
    let tensor = if forwards { tensor } else { tensor.to_contiguous() };
    let (from, dtype) = (tensor.layout(), lowbit_type(tensor.dtype())?);
    let strides: Vec<_> = from.strides().iter().map(|stride| stride.unsigned_abs()).collect();
    let layout = Layout::strided(from.shape().to_vec(), strides, from.start_offset())?;
    Ok(Tensor::from_host_memory(FromBurn(tensor), dtype, layout)?)
}

fn lend(tensor: &Tensor) -> Result<FlexTensor> {
    let memory = bytes::Bytes::from_owner(FromLowbit(tensor.contiguous()?));
    let layout = burn_flex::Layout::contiguous(tensor.shape().to_vec().into());
    let bytes = Bytes::from_shared(memory, AllocationProperty::Other);
    Ok(FlexTensor::new(bytes, layout, burn_type(tensor.dtype())))
}

impl Bridge for Flex {
    fn apply(op: &Op, inputs: Vec<BackendTensor<Self>>) -> Result<Vec<BackendTensor<Self>>> {
        let kernel = match op {
            Op::Run(_, kernel) => &**kernel,
            Op::Apply(call) => &*call.kernel,
            Op::Import(_) | Op::Export(..) => {
                let reason = "Flex rounds its quantized tensors to integers, whatever their scheme";
                return Err(Error::Conversion(reason.into()));
            }
        };
        let inputs = inputs.into_iter().map(primitive).map(borrow).collect::<Result<Vec<_>>>()?;
        kernel(&inputs)?.iter().map(|output| lend(output).map(tagged)).collect()
    }
}
