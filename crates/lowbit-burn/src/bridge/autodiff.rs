//! Giving a result its place in Burn's graph of gradients.

use super::on_backend;
use crate::{Error, Result};
use burn::backend::AutodiffBackend;
use burn::backend::tensor::FloatTensor;
use burn::backend::{
    Backend, BackendTensor, DispatchAutodiffContext, DispatchTensor, DispatchTensorKind,
    TensorMetadata,
};
use burn::tensor::Tensor;
use burn_autodiff::Autodiff;
use burn_autodiff::checkpoint::{base::Checkpointer, strategy::NoCheckpointing};
use burn_autodiff::grads::Gradients;
use burn_autodiff::ops::{Backward, Ops};
use std::fmt;

/// The gradient of each operand that needs one.
type Grads<T, const N: usize> = Result<[Option<T>; N]>;

struct Step<B: Backend, const N: usize>(
    Box<dyn FnOnce(FloatTensor<B>) -> Grads<FloatTensor<B>, N> + Send>,
);

impl<B: Backend, const N: usize> fmt::Debug for Step<B, N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("lowbit")
    }
}

impl<B: Backend, const N: usize> Backward<B, N> for Step<B, N> {
    type State = ();

    fn backward(self, ops: Ops<(), N>, grads: &mut Gradients, _: &mut Checkpointer) {
        // Burn's backward pass has no errors, and the forward one has checked these operands.
        let found = (self.0)(grads.consume::<B>(&ops.node))
            .unwrap_or_else(|error| panic!("lowbit's backward pass failed: {error}"));
        for (parent, grad) in ops.parents.into_iter().zip(found) {
            if let (Some(parent), Some(grad)) = (parent, grad) {
                grads.register::<B>(parent.id, grad);
            }
        }
    }
}

/// Makes `output`, which was computed outside autodiff, a function of `operands`. `backward` takes
/// its gradient to theirs, all outside autodiff too.
pub(crate) fn attach<const D: usize, const N: usize>(
    output: Tensor<D>,
    operands: [Option<DispatchTensor>; N],
    backward: impl FnOnce(Tensor<D>) -> Grads<DispatchTensor, N> + Send + 'static,
) -> Result<Tensor<D>> {
    let outside = DispatchAutodiffContext::Disabled;
    let autodiff = operands.iter().flatten().fold(outside, |all, it| all.merge(it.autodiff));
    if autodiff == outside {
        return Ok(output);
    }
    let output = output.into_dispatch();
    let kind = on_backend!(output, B, wrap, unwrap => {
        let output = unwrap(output.kind).float();
        let nodes = operands.map(|operand| match operand.map(|operand| operand.kind) {
            Some(DispatchTensorKind::Autodiff(inner)) => unwrap(*inner).as_autodiff().node(),
            // An absent or constant operand is a node that needs no gradient.
            _ => Autodiff::<B>::from_inner(output.clone()).node(),
        });
        let step = Step::<B, N>(Box::new(move |grad| {
            let grad = DispatchTensor { kind: wrap(BackendTensor::Float(grad)), autodiff: outside };
            let grads = backward(Tensor::from_dispatch(grad))?;
            Ok(grads.map(|grad| grad.map(|grad| unwrap(grad.kind).float())))
        }));
        // Strategies differ only in what they do with operations that are not compute bound.
        let tracked = step.prepare::<NoCheckpointing>(nodes).compute_bound().stateless(output);
        DispatchTensorKind::Autodiff(Box::new(wrap(BackendTensor::Autodiff(tracked))))
    })?;
    Ok(Tensor::from_dispatch(DispatchTensor { kind, autodiff }))
}
