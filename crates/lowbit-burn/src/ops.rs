//! Products with quantized weights, and fake quantization.

use crate::bridge::{self, attach, float_type, input};
use crate::error::shape_error;
use crate::{QuantizedTensor, Result, apply};
use burn::backend::DispatchTensor;
use burn::tensor::{DType, Tensor};
use lowbit::{Matmul, MatmulOp, Operand, Scheme};

/// `x · weightsᵀ` in the type of `x`, with `x` `[..., M, K]` and the weights `[..., N, K]`. Leading
/// axes broadcast, and `x` may be a single row. The gradient goes to `x`.
pub fn matmul<const D: usize, const W: usize>(
    x: Tensor<D>,
    weights: &QuantizedTensor<W>,
) -> Result<Tensor<D>> {
    linear(x, weights, None, None)
}

/// The values after quantizing and dequantizing, with a gradient that passes straight through, for
/// quantization-aware training. Blocks run along the last axis.
pub fn fake_quantize<const D: usize>(tensor: Tensor<D>, scheme: Scheme) -> Result<Tensor<D>> {
    let inputs = vec![input("the input of fake_quantize", &tensor)?];
    let output = bridge::run_one("lowbit::fake_quantize", inputs, move |x| {
        x[0].quantize(scheme)?.dequantize(x[0].dtype())
    })?;
    attach(output, [Some(tensor.into_dispatch())], |grad| Ok([Some(grad.into_dispatch())]))
}

impl<const D: usize> QuantizedTensor<D> {
    /// `self · weightsᵀ` as f32, f16 or bf16, with shapes as in [`matmul`].
    pub fn matmul<const W: usize>(
        &self,
        weights: &QuantizedTensor<W>,
        dtype: impl Into<DType>,
    ) -> Result<Tensor<D>> {
        check_ranks(&self.dims(), &weights.dims())?;
        let output = float_type("the result", dtype.into())?;
        apply(MatmulOp { output, ..MatmulOp::default() }, (self, weights))
    }
}

/// The result has the rank of `x`, which Burn fixes at compile time.
fn check_ranks(x: &[usize], weights: &[usize]) -> Result<()> {
    if weights.len() > x.len().max(2) {
        return Err(shape_error!("weights {weights:?} have more axes than the input {x:?}"));
    }
    Ok(())
}

/// `x · wᵀ + bias`, if there is one.
pub(crate) fn affine<'a>(
    x: impl Into<Operand<'a>>,
    w: impl Into<Operand<'a>>,
    bias: Option<&'a lowbit::Tensor>,
    output: lowbit::DType,
) -> lowbit::Result<lowbit::Tensor> {
    bias.into_iter().fold(Matmul::new(x, w).output(output), Matmul::bias).run()
}

/// What takes the gradient of a product to that of its bias, if the bias needs one.
pub(crate) fn bias_gradient<const D: usize>(
    bias: Option<&Tensor<1>>,
) -> impl Fn(&Tensor<D>) -> Option<DispatchTensor> + Send + use<D> {
    let dtype = bias.filter(|bias| bias.is_tracked()).map(Tensor::dtype);
    move |grad| {
        let (dims, dtype) = (grad.dims(), dtype?);
        let (rows, cols) = (dims[..D - 1].iter().product::<usize>(), dims[D - 1]);
        // Burn's `reshape` reads a size of 0 as "unchanged".
        if rows * cols == 0 {
            return Some(Tensor::<1>::zeros([cols], (&grad.device(), dtype)).into_dispatch());
        }
        let sums = grad.clone().reshape([rows, cols]).cast(DType::F32).sum_dim(0);
        Some(sums.reshape([cols]).cast(dtype).into_dispatch())
    }
}

/// [`matmul`], with a bias, and with `x` quantized first if `activations` says how.
pub(crate) fn linear<const D: usize, const W: usize>(
    x: Tensor<D>,
    weights: &QuantizedTensor<W>,
    bias: Option<Tensor<1>>,
    activations: Option<Scheme>,
) -> Result<Tensor<D>> {
    check_ranks(&x.dims(), &weights.dims())?;
    let mut inputs = weights.inputs();
    let (packing, count) = (weights.packing.clone(), inputs.len());
    inputs.push(input("the input of matmul", &x)?);
    inputs.extend(bias.as_ref().map(|bias| input("the bias", bias)).transpose()?);
    let output = bridge::run_one("lowbit::matmul", inputs, move |inputs| {
        let (w, x, bias) =
            (packing.unpack(&inputs[..count])?, &inputs[count], inputs.get(count + 1));
        match activations {
            Some(scheme) => affine(&x.quantize(scheme)?, &w, bias, x.dtype()),
            None => affine(x, &w, bias, x.dtype()),
        }
    })?;

    let (saved, dims) = (x.is_tracked().then(|| weights.clone()), x.dims());
    let to_bias = bias_gradient(bias.as_ref());
    attach(output, [Some(x.into_dispatch()), bias.map(Tensor::into_dispatch)], move |grad| {
        let to_x = saved.map(|weights| input_gradient(&grad, &weights, dims)).transpose()?;
        Ok([to_x.map(Tensor::into_dispatch), to_bias(&grad)])
    })
}

/// `grad · weights`, summed over the axes along which the input was broadcast.
fn input_gradient<const D: usize, const W: usize>(
    grad: &Tensor<D>,
    weights: &QuantizedTensor<W>,
    dims: [usize; D],
) -> Result<Tensor<D>> {
    let (packing, inputs) = (weights.packing.clone(), vec![input("a gradient", grad)?]);
    // This sum runs across the weights' blocks, so they are widened first.
    let inputs = [inputs, weights.inputs()].concat();
    let product = bridge::run_one("lowbit::matmul_backward", inputs, move |inputs| {
        let dtype = inputs[0].dtype();
        let widened = packing.unpack(&inputs[1..])?.dequantize(dtype)?;
        affine(&inputs[0], &widened.transpose()?, None, dtype)
    })?;
    let spread = (0..D).filter(|&axis| dims[axis] != product.dims()[axis]).collect::<Vec<_>>();
    Ok(spread.into_iter().fold(product, Tensor::sum_dim))
}
