//! Burn's fusion, which runs operations later and trusts the shapes that they declare.
//!
//! Errors still have to come at the call. Work of several operations is rehearsed first, which gives
//! its shapes too. An operation that is applied may need a real device to plan or launch, so a call
//! that has not run before waits until it has been launched. It does not wait for its result.
//!
//! This is compiled whether or not Burn's fusion is on, so a program need not tell the plug-in.

use super::{Bridge, Declared, Op, Signature, burn_type, lowbit_type};
use crate::{Error, Result};
use burn::backend::{BackendTensor, ExecutionError, TensorMetadata};
use burn::tensor::DType;
use burn_fusion::stream::{Operation, StreamId};
use burn_fusion::{Fusion, FusionBackend, FusionHandle};
use burn_ir::{CustomOpIr, HandleContainer, OperationIr, TensorIr};
use std::cell::RefCell;
use std::collections::VecDeque;
use std::fmt;
use std::marker::PhantomData;
use std::sync::mpsc::{self, Sender};

/// How many signatures each thread remembers. A model's layers share a few dozen.
const REMEMBERED: usize = 256;

thread_local! {
    /// The calls that have run without an error, the latest first.
    static PROVEN: RefCell<VecDeque<Signature>> = RefCell::default();
}

fn is_proven(signature: &Signature) -> bool {
    PROVEN.with_borrow(|proven| proven.contains(signature))
}

fn remember(signature: Signature) {
    PROVEN.with_borrow_mut(|proven| {
        proven.truncate(REMEMBERED - 1);
        proven.push_front(signature);
    });
}

/// A backend that fusion can sit on.
pub(super) trait Deferrable: Bridge {
    /// See [`lowbit::Device::rehearsal`].
    fn rehearsal(device: &Self::Device) -> Result<lowbit::Device>;
}

impl Op {
    fn name(&self) -> &'static str {
        match self {
            Self::Run(name, _) => name,
            Self::Apply(call) => call.name,
            Self::Import(_) => "lowbit::import",
            Self::Export(..) => "lowbit::export",
        }
    }

    /// The shapes and types of the results.
    fn declare<B: Deferrable + FusionBackend>(
        &self,
        inputs: &[BackendTensor<Fusion<B>>],
    ) -> Result<Vec<Declared>> {
        let declared = |shape: &[usize], dtype| Declared { shape: shape.to_vec(), dtype };
        Ok(match self {
            Self::Run(_, kernel) => {
                let device = B::rehearsal(&inputs[0].device())?;
                let stand_in = |input: &BackendTensor<_>| {
                    Ok(device.zeros(lowbit_type(input.dtype())?, input.shape().to_vec())?)
                };
                let outputs = kernel(&inputs.iter().map(stand_in).collect::<Result<Vec<_>>>()?)?;
                outputs.iter().map(|it| declared(it.shape(), burn_type(it.dtype()))).collect()
            }
            Self::Apply(call) => call.results.clone(),
            Self::Import(packing) => {
                packing.words().into_iter().map(|words| declared(&[words], DType::U32)).collect()
            }
            Self::Export(packing, scheme) => {
                vec![declared(packing.shape(), DType::QFloat(*scheme))]
            }
        })
    }
}

struct Deferred<B> {
    op: Op,
    ir: CustomOpIr,
    /// Takes the outcome to a caller who waits for it.
    report: Option<Sender<Option<Error>>>,
    backend: PhantomData<B>,
}

impl<B> Deferred<B> {
    fn report(&self, error: Option<Error>) {
        if let Some(report) = &self.report {
            // If the caller has gone, the error still spoils the results.
            let _ = report.send(error);
        }
    }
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
            dtype if dtype.is_float() => BackendTensor::Float(handles.get_float_tensor::<B>(ir)),
            _ => BackendTensor::Int(handles.get_int_tensor::<B>(ir)),
        };
        let outputs = B::apply(&self.op, self.ir.inputs.iter().map(take).collect());
        let outputs = outputs.map_err(|error| {
            let failure = ExecutionError::generic(format!("{self:?}: {error}"));
            self.report(Some(error));
            failure
        })?;
        self.report(None);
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
        let declared = op.declare::<B>(&inputs)?;
        let untag = |input| match input {
            BackendTensor::Quantized(tensor) => tensor,
            other => super::primitive::<Self, _>(other),
        };
        let inputs: Vec<_> = inputs.into_iter().map(untag).collect();
        let client = inputs[0].client.clone();
        let inputs: Vec<_> = inputs.into_iter().map(|input| input.into_ir()).collect();
        let declare = |Declared { shape, dtype }| {
            TensorIr::uninit(client.create_empty_handle(), shape.into(), dtype)
        };
        let outputs: Vec<_> = declared.into_iter().map(declare).collect();
        let ir = CustomOpIr::new(op.name(), &inputs, &outputs);
        let unproven = match op {
            Op::Apply(call) if !is_proven(&call.signature) => Some(&call.signature),
            _ => None,
        };
        let (report, outcome) = unproven.map(|_| mpsc::channel()).unzip();
        let deferred =
            Deferred::<B> { op: op.clone(), ir: ir.clone(), report, backend: PhantomData };
        let outputs = client.register(StreamId::current(), OperationIr::Custom(ir), deferred);
        if let Some((signature, outcome)) = unproven.zip(outcome) {
            client.sync(|| ());
            match outcome.try_recv() {
                Ok(None) => remember(signature.clone()),
                Ok(Some(error)) => return Err(error),
                // It was skipped because an input had failed, or it panicked. A read says which.
                Err(_) => {}
            }
        }
        let tag = |output: burn_fusion::FusionTensor<_>| match output.dtype {
            DType::QFloat(_) => BackendTensor::Quantized(output),
            _ => super::tagged(output),
        };
        Ok(outputs.into_iter().map(tag).collect())
    }
}
