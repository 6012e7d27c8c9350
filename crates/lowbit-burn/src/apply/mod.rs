//! Running any of lowbit's operations, or a user's, on Burn's tensors.

mod inputs;
mod outputs;

pub use inputs::Inputs;
pub use outputs::Outputs;

use crate::bridge::{self, Call, Signature, attach};
use crate::error::shape_error;
use crate::{Error, Result};
use burn::backend::{DispatchTensor, TensorMetadata};
use burn::tensor::Tensor;
use inputs::InputList;
use lowbit::{Op, Operand, Packing, Value};
use outputs::{Results, Storage};
use std::any::type_name;
use std::sync::Arc;

/// Burn fixes the number of an operation's parents at compile time.
const MAX_GRADIENTS: usize = 8;

/// What [`apply`] asks of an operation. Fusion runs it later, on another thread, and compares it
/// with those that have run before. `#[derive(Clone, PartialEq)]` is usually enough.
pub trait BurnOp: Op + Clone + PartialEq + Send + Sync + 'static {}

impl<O: Op + Clone + PartialEq + Send + Sync + 'static> BurnOp for O {}

/// Runs an operation on Burn's tensors, in their own memory. On Flex it runs the host body.
///
/// The inputs are one tensor or a tuple of them: see [`Inputs`]. The type that you ask for says
/// what the results are: see [`Outputs`]. `docs/burn.md` has an example.
///
/// # Errors
/// Those of the operation. [`Error::Results`] if it gives other results than were asked for, and
/// [`Error::NoBurnType`] if Burn cannot hold one. [`Error::Tracked`] if an input needs a gradient,
/// which takes [`apply_with_gradient`].
pub fn apply<R: Outputs>(op: impl BurnOp, inputs: impl Inputs) -> Result<R> {
    let inputs = InputList::of(&inputs)?;
    if let Some(input) = inputs.first_tracked {
        return Err(Error::Tracked { op: name_of(&op), input });
    }
    run(op, inputs)
}

/// [`apply`] for an operation with one float result, which joins Burn's graph of gradients.
///
/// `backward` takes the result's gradient to that of each float input, in order: one tensor, or a
/// tuple of them. It runs outside autodiff, so any tensor that it keeps has to go through
/// `without_autodiff` first.
///
/// # Errors
/// As [`apply`], and if there are more than eight float inputs.
///
/// # Panics
/// Burn's backward pass has no errors. It panics if `backward` fails, or if a gradient differs from
/// its input in shape, type or device.
pub fn apply_with_gradient<const D: usize, G: Inputs>(
    op: impl BurnOp,
    inputs: impl Inputs,
    backward: impl FnOnce(Tensor<D>) -> Result<G> + Send + 'static,
) -> Result<Tensor<D>> {
    let mut inputs = InputList::of(&inputs)?;
    let floats = std::mem::take(&mut inputs.floats);
    if floats.len() > MAX_GRADIENTS {
        let count = floats.len();
        return Err(shape_error!("at most {MAX_GRADIENTS} inputs have gradients, not {count}"));
    }
    let output: Tensor<D> = run(op, inputs)?;

    let describe = |tensors: &[DispatchTensor]| -> Vec<_> {
        tensors.iter().map(|it| (it.dtype(), it.shape().to_vec(), it.device().inner())).collect()
    };
    let expected = describe(&floats);
    attach(output.without_autodiff(), padded(floats), move |gradient| {
        let gradients = InputList::of(&backward(gradient)?)?.parts;
        match describe(&gradients) {
            found if found == expected => Ok(padded(gradients)),
            found => Err(shape_error!("the gradients are {found:?}, not {expected:?}")),
        }
    })
}

fn padded(tensors: Vec<DispatchTensor>) -> [Option<DispatchTensor>; MAX_GRADIENTS] {
    let mut tensors = tensors.into_iter();
    std::array::from_fn(|_| tensors.next())
}

fn name_of<O>(_: &O) -> &'static str {
    type_name::<O>()
}

/// Checks that the operation gives an `R`, and runs it.
fn run<R: Outputs>(op: impl BurnOp, inputs: InputList) -> Result<R> {
    let InputList { specs, packings, parts, in_autodiff, .. } = inputs;
    let name = name_of(&op);
    let Some(device) = parts.first().map(|part| part.device()) else {
        return Err(shape_error!("{name} needs at least one input, to say where it runs"));
    };
    let storage = Storage::of_all::<R>(name, &op.outputs(&specs)?)?;
    let call = Call {
        name,
        results: storage.iter().flat_map(Storage::parts).collect(),
        signature: Signature { op: Arc::new(op.clone()), inputs: specs, device },
        kernel: {
            let storage = storage.clone();
            Box::new(move |parts| {
                let values = unpack(&packings, parts)?;
                let operands: Vec<_> = values.iter().map(Operand::from).collect();
                Storage::pack_all(&storage, parts[0].device().run(op.clone(), &operands)?)
            })
        },
    };
    let parts = bridge::apply(bridge::Op::Apply(Arc::new(call)), parts)?;
    R::take(&mut Results { storage: storage.into_iter(), parts: parts.into_iter(), in_autodiff })
}

/// Joins the parts of each quantized input.
fn unpack(packings: &[Option<Packing>], parts: &[lowbit::Tensor]) -> lowbit::Result<Vec<Value>> {
    let mut rest = parts;
    let next = |packing: &Option<Packing>| {
        let own;
        (own, rest) = rest.split_at(packing.as_ref().map_or(1, |packing| packing.words().len()));
        Ok(match packing {
            Some(packing) => packing.unpack(own)?.into(),
            None => own[0].clone().into(),
        })
    };
    packings.iter().map(next).collect()
}
