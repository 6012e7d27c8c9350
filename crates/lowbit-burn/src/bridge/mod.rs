//! Running lowbit's operations on Burn's tensors. An operation is written once, over lowbit's
//! tensors, and each backend only lends its memory.

mod autodiff;
mod call;
#[cfg(feature = "cube")]
mod cube;
#[cfg(feature = "flex")]
mod flex;
#[cfg(feature = "cube")]
mod fusion;

pub(crate) use autodiff::attach;
pub(crate) use call::{Call, Declared, Signature};

use crate::{Error, Result};
use burn::backend::{
    Backend, BackendTensor, DispatchAutodiffContext, DispatchTensor, DispatchTensorKind,
    TensorMetadata,
};
use burn::tensor::quantization::QuantScheme;
use burn::tensor::{DType, Tensor};
use lowbit::Packing;
use std::sync::Arc;

type Kernel = dyn Fn(&[lowbit::Tensor]) -> lowbit::Result<Vec<lowbit::Tensor>> + Send + Sync;

/// Work for a backend.
#[cfg_attr(not(feature = "cube"), expect(dead_code, reason = "Flex only runs kernels"))]
#[derive(Clone)]
pub(crate) enum Op {
    /// From plain tensors to plain tensors, in any number of lowbit's operations.
    Run(&'static str, Arc<Kernel>),
    /// The same in one operation, which declares its results.
    Apply(Arc<Call>),
    /// From one of Burn's quantized tensors to the parts of a packing.
    Import(Packing),
    /// The reverse.
    Export(Packing, QuantScheme),
}

/// A backend whose memory lowbit can work in.
trait Bridge: Backend {
    fn apply(op: &Op, inputs: Vec<BackendTensor<Self>>) -> Result<Vec<BackendTensor<Self>>>;
}

/// Evaluates `$body` for the backend of `$tensor`, as the type `$backend`. `$wrap` and `$unwrap`
/// take its tensors to and from Burn's dispatch.
macro_rules! on_backend {
    ($tensor:expr, $backend:ident, $wrap:ident, $unwrap:ident => $body:expr) => {
        on_backend!($tensor, $backend, $wrap, $unwrap => $body; "cube" Cube, "flex" Flex)
    };
    ($tensor:expr, $backend:ident, $wrap:ident, $unwrap:ident => $body:expr; $($feature:literal $name:ident),*) => {
        match $tensor.kind {
            $(#[cfg(feature = $feature)]
            DispatchTensorKind::$name(_) => {
                type $backend = burn::backend::$name;
                let $wrap = DispatchTensorKind::$name;
                let $unwrap = |kind| match kind {
                    DispatchTensorKind::$name(tensor) => tensor,
                    _ => unreachable!("operands were checked to be on one device"),
                };
                Ok($body)
            })*
            _ => Err(Error::Backend(format!("{:?}", $tensor.device()))),
        }
    };
}

use on_backend;

/// Applies `op` to one or more tensors that are outside autodiff.
pub(crate) fn apply(op: Op, inputs: Vec<DispatchTensor>) -> Result<Vec<DispatchTensor>> {
    let device = inputs[0].device();
    if let Some(other) = inputs[1..].iter().map(|it| it.device()).find(|it| *it != device) {
        return Err(lowbit::Error::MixedDevices(format!("{device:?}"), format!("{other:?}")).into());
    }
    on_backend!(inputs[0], B, wrap, unwrap => {
        let outputs = B::apply(&op, inputs.into_iter().map(|input| unwrap(input.kind)).collect())?;
        let autodiff = DispatchAutodiffContext::Disabled;
        outputs.into_iter().map(|output| DispatchTensor { kind: wrap(output), autodiff }).collect()
    })
}

/// Runs a kernel. `name` is what Burn's fusion logs call it.
pub(crate) fn run(
    name: &'static str,
    inputs: Vec<DispatchTensor>,
    kernel: impl Fn(&[lowbit::Tensor]) -> lowbit::Result<Vec<lowbit::Tensor>> + Send + Sync + 'static,
) -> Result<Vec<DispatchTensor>> {
    apply(Op::Run(name, Arc::new(kernel)), inputs)
}

/// Runs a kernel that has one float result.
pub(crate) fn run_one<const D: usize>(
    name: &'static str,
    inputs: Vec<DispatchTensor>,
    kernel: impl Fn(&[lowbit::Tensor]) -> lowbit::Result<lowbit::Tensor> + Send + Sync + 'static,
) -> Result<Tensor<D>> {
    let mut outputs = run(name, inputs, move |inputs| Ok(vec![kernel(inputs)?]))?;
    Ok(Tensor::from_dispatch(outputs.remove(0)))
}

/// A float tensor as the input of a kernel.
pub(crate) fn input<const D: usize>(
    role: &'static str,
    tensor: &Tensor<D>,
) -> Result<DispatchTensor> {
    float_type(role, tensor.dtype())?;
    Ok(tensor.clone().without_autodiff().into_dispatch())
}

/// An i32 is read as a u32, so a negative one is too large to be an index.
const TYPES: [(DType, lowbit::DType); 6] = [
    (DType::F32, lowbit::DType::F32),
    (DType::F16, lowbit::DType::F16),
    (DType::BF16, lowbit::DType::BF16),
    (DType::U8, lowbit::DType::U8),
    (DType::U32, lowbit::DType::U32),
    (DType::I32, lowbit::DType::U32),
];

/// lowbit's name for one of Burn's float types.
pub(crate) fn float_type(role: &'static str, found: DType) -> Result<lowbit::DType> {
    let pair = TYPES.iter().find(|pair| pair.0 == found && found.is_float());
    pair.map(|pair| pair.1).ok_or(Error::Type { role, found })
}

/// The type that kernels read one of Burn's as.
pub(crate) fn lowbit_type(found: DType) -> Result<lowbit::DType> {
    let pair = TYPES.iter().find(|pair| pair.0 == found);
    pair.map(|pair| pair.1).ok_or(Error::Type { role: "an operand", found })
}

/// Burn's name for one of lowbit's types, if it has one.
pub(crate) fn try_burn_type(dtype: lowbit::DType) -> Option<DType> {
    TYPES.iter().find(|pair| pair.1 == dtype).map(|pair| pair.0)
}

fn burn_type(dtype: lowbit::DType) -> DType {
    try_burn_type(dtype).expect("kernels return only types that Burn has")
}

/// The primitive of a backend whose floats and integers share one.
fn primitive<B, T>(tensor: BackendTensor<B>) -> T
where
    B: Backend<FloatTensorPrimitive = T, IntTensorPrimitive = T>,
{
    match tensor {
        BackendTensor::Int(tensor) => tensor,
        other => other.float(),
    }
}

/// The reverse of [`primitive`].
fn tagged<B, T: TensorMetadata>(tensor: T) -> BackendTensor<B>
where
    B: Backend<FloatTensorPrimitive = T, IntTensorPrimitive = T>,
{
    if tensor.dtype().is_float() {
        BackendTensor::Float(tensor)
    } else {
        BackendTensor::Int(tensor)
    }
}
