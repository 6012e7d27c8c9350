//! Burn's fusion, which runs operations later and trusts the shapes that they declare. Each one is
//! rehearsed first: that gives its shapes, and its errors, at the call.
//!
//! This is compiled whether or not Burn's fusion is on, so a program need not tell the plug-in.

use super::{Bridge, Op, burn_type, lowbit_type};
use crate::Result;
use burn::backend::{BackendTensor, ExecutionError, TensorMetadata};
use burn::tensor::DType;
use burn_fusion::stream::{Operation, StreamId};
use burn_fusion::{Fusion, FusionBackend, FusionHandle};
use burn_ir::{CustomOpIr, HandleContainer, OperationIr, TensorIr};
use std::fmt;
use std::marker::PhantomData;

/// A backend that fusion can sit on.
pub(super) trait Deferrable: Bridge {
    /// See [`lowbit::Device::rehearsal`].
    fn rehearsal(device: &Self::Device) -> Result<lowbit::Device>;
}

impl Op {
    fn name(&self) -> &'static str {
        match self {
            Self::Run(name, _) => name,
            Self::Import(_) => "lowbit::import",
            Self::Export(..) => "lowbit::export",
        }
    }

    /// The shapes and types of the results.
    fn rehearse<B: Deferrable + FusionBackend>(
        &self,
        inputs: &[BackendTensor<Fusion<B>>],
    ) -> Result<Vec<(Vec<usize>, DType)>> {
        Ok(match self {
            Self::Run(_, kernel) => {
                let device = B::rehearsal(&inputs[0].device())?;
                let stand_in = |input: &BackendTensor<_>| {
                    Ok(device.zeros(lowbit_type(input.dtype())?, input.shape().to_vec())?)
                };
                let outputs = kernel(&inputs.iter().map(stand_in).collect::<Result<Vec<_>>>()?)?;
                outputs.iter().map(|it| (it.shape().to_vec(), burn_type(it.dtype()))).collect()
            }
            Self::Import(packing) => {
                packing.words().into_iter().map(|words| (vec![words], DType::U32)).collect()
            }
            Self::Export(packing, scheme) => {
                vec![(packing.shape().to_vec(), DType::QFloat(*scheme))]
            }
        })
    }
}

struct Deferred<B> {
    op: Op,
    ir: CustomOpIr,
    backend: PhantomData<B>,
}

impl<B> fmt::Debug for Deferred<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.op.name())
    }
}

impl<B: Bridge + FusionBackend> Operation<B::FusionRuntime> for Deferred<B> {
    fn execute(
        &self,
        handles: &mut HandleContainer<FusionHandle<B::FusionRuntime>>,
    ) -> Result<(), ExecutionError> {
        let take = |ir: &TensorIr| match ir.dtype {
            DType::QFloat(_) => BackendTensor::Quantized(handles.get_quantized_tensor::<B>(ir)),
            DType::U32 => BackendTensor::Int(handles.get_int_tensor::<B>(ir)),
            _ => BackendTensor::Float(handles.get_float_tensor::<B>(ir)),
        };
        let outputs = B::apply(&self.op, self.ir.inputs.iter().map(take).collect())
            .map_err(|error| ExecutionError::generic(format!("{self:?}: {error}")))?;
        for (TensorIr { id, .. }, output) in self.ir.outputs.iter().zip(outputs) {
            match output {
                BackendTensor::Quantized(it) => handles.register_quantized_tensor::<B>(id, it),
                BackendTensor::Int(it) => handles.register_int_tensor::<B>(id, it),
                other => handles.register_float_tensor::<B>(id, other.float()),
            }
        }
        Ok(())
    }
}

impl<B: Deferrable + FusionBackend> Bridge for Fusion<B> {
    fn apply(op: &Op, inputs: Vec<BackendTensor<Self>>) -> Result<Vec<BackendTensor<Self>>> {
        let declared = op.rehearse::<B>(&inputs)?;
        let untag = |input| match input {
            BackendTensor::Quantized(tensor) => tensor,
            other => super::primitive::<Self, _>(other),
        };
        let inputs: Vec<_> = inputs.into_iter().map(untag).collect();
        let client = inputs[0].client.clone();
        let inputs: Vec<_> = inputs.into_iter().map(|input| input.into_ir()).collect();
        let declare = |(shape, dtype): (Vec<usize>, _)| {
            TensorIr::uninit(client.create_empty_handle(), shape.into(), dtype)
        };
        let outputs: Vec<_> = declared.into_iter().map(declare).collect();
        let ir = CustomOpIr::new(op.name(), &inputs, &outputs);
        let deferred = Deferred::<B> { op: op.clone(), ir: ir.clone(), backend: PhantomData };
        let outputs = client.register(StreamId::current(), OperationIr::Custom(ir), deferred);
        let tag = |output: burn_fusion::FusionTensor<_>| match output.dtype {
            DType::QFloat(_) => BackendTensor::Quantized(output),
            _ => super::tagged(output),
        };
        Ok(outputs.into_iter().map(tag).collect())
    }
}
