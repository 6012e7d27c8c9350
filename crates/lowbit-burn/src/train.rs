//! The linear layer for training in FP8.

use crate::Result;
use crate::bridge::{self, attach, float_type, input};
use crate::error::shape_error;
use crate::ops::{affine, bias_gradient};
use burn::backend::DispatchTensor;
use burn::module::{Module, Param};
use burn::nn::Linear;
use burn::tensor::Tensor;
use lowbit::{DType, Packing, Quantize, Quantized, ScaleRule, Scheme};

/// How the operands of a layer's three products are quantized. Each is quantized afresh at every
/// step, along the axis that its product sums over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recipe {
    /// The scheme of inputs.
    pub activations: Scheme,
    /// The scheme of weights.
    pub weights: Scheme,
    /// The scheme of the gradient that reaches the output.
    pub gradients: Scheme,
}

impl Recipe {
    /// One scale for each tensor. Gradients are E5M2, for its range.
    pub fn tensor() -> Self {
        let gradients = Scheme::FP8_TENSOR.with_element(DType::E5M2).expect("E5M2 is FP8");
        Self { gradients, ..Self::uniform(Scheme::FP8_TENSOR) }
    }

    /// One scale for each row, all in E4M3.
    pub fn row() -> Self {
        Self::uniform(Scheme::FP8_ROW)
    }

    /// Scales for each 1×128, and for each 128×128 of the weights, all in E4M3.
    pub fn block() -> Self {
        Self { weights: Scheme::FP8_BLOCK, ..Self::uniform(Scheme::FP8_GROUP) }
    }

    /// MXFP8, with scales rounded up so that nothing clips.
    pub fn mx() -> Self {
        Self::uniform(Scheme::MXFP8.with_rule(ScaleRule::RatioCeil).expect("MX has rules"))
    }

    /// The same scheme for all three.
    pub fn uniform(scheme: Scheme) -> Self {
        Self { activations: scheme, weights: scheme, gradients: scheme }
    }

    /// The same scaling, with gradients in another element, such as E5M2.
    pub fn with_gradients(self, element: DType) -> Result<Self> {
        let gradients = self.gradients.with_element(element).map_err(lowbit::Error::from)?;
        Ok(Self { gradients, ..self })
    }
}

/// A linear layer whose forward product and two backward products run in FP8. Its parameters keep
/// their precision, and are those of Burn's `Linear`, so each loads the other's records.
#[derive(Module, Debug)]
pub struct Fp8Linear {
    /// The master weights, `[d_input, d_output]`.
    pub weight: Param<Tensor<2>>,
    /// The bias, `[d_output]`.
    pub bias: Option<Param<Tensor<1>>>,
    /// How operands are quantized.
    #[module(skip)]
    pub recipe: Recipe,
}

/// Joins the leading axes. Burn's `reshape` cannot, as it reads a size of 0 as "unchanged".
fn as_matrix(tensor: &lowbit::Tensor) -> lowbit::Result<lowbit::Tensor> {
    match tensor.shape() {
        [_, _] => Ok(tensor.clone()),
        _ => tensor.reshape([tensor.layout().rows(), tensor.layout().cols()]),
    }
}

/// A matrix with the leading axes of `model`.
fn shaped_like(matrix: &lowbit::Tensor, model: &lowbit::Tensor) -> lowbit::Result<lowbit::Tensor> {
    let leading = &model.shape()[..model.shape().len() - 1];
    matrix.reshape([leading, &[matrix.layout().cols()]].concat())
}

/// A matrix, quantized along its rows, and its transpose if that is wanted too.
fn quantize(
    matrix: &lowbit::Tensor,
    scheme: Scheme,
    both: bool,
) -> lowbit::Result<(Quantized, Option<Quantized>)> {
    let quantize = Quantize::new(matrix, scheme);
    if both {
        quantize.run_both_ways().map(|(rows, columns)| (rows, Some(columns)))
    } else {
        Ok((quantize.run()?, None))
    }
}

/// What the backward pass keeps, in 8 bits: the weights if the input needs a gradient, and the
/// transposed input if the weights do.
#[derive(Clone)]
struct Saved([Option<Packing>; 2]);

impl Saved {
    fn pack(&self, tensors: [Option<Quantized>; 2]) -> lowbit::Result<Vec<lowbit::Tensor>> {
        let pairs = self.0.iter().flatten().zip(tensors.iter().flatten());
        Ok(pairs.map(|(to, tensor)| to.pack(tensor)).collect::<Result<Vec<_>, _>>()?.concat())
    }

    fn unpack(&self, mut parts: &[lowbit::Tensor]) -> lowbit::Result<[Option<Quantized>; 2]> {
        let [weights, inputs] = self.0.each_ref().map(|packing| {
            let packing = packing.as_ref()?;
            Some(packing.unpack(parts.split_off(..packing.words().len())?))
        });
        Ok([weights.transpose()?, inputs.transpose()?])
    }

    /// The gradients of the input and of the weights, where each is needed.
    fn backward<const D: usize>(
        self,
        parts: Vec<DispatchTensor>,
        grad: &Tensor<D>,
        scheme: Scheme,
        weight_type: DType,
    ) -> Result<[Option<DispatchTensor>; 2]> {
        let needed = self.0.each_ref().map(Option::is_some);
        let inputs = [vec![input("a gradient", grad)?], parts].concat();
        let outputs = bridge::run("lowbit::fp8_linear_backward", inputs, move |inputs| {
            let grad = &as_matrix(&inputs[0])?;
            let to_weights = |x, columns| affine(x, columns, None, weight_type);
            match &self.unpack(&inputs[1..])? {
                [Some(w), x] => {
                    let (rows, columns) = quantize(grad, scheme, x.is_some())?;
                    let second = x.as_ref().zip(columns.as_ref()).map(|(x, it)| to_weights(x, it));
                    let first = shaped_like(&affine(&rows, w, None, grad.dtype())?, &inputs[0]);
                    [first].into_iter().chain(second).collect()
                }
                [None, Some(x)] => Ok(vec![to_weights(x, &grad.transpose()?.quantize(scheme)?)?]),
                [None, None] => Ok(Vec::new()),
            }
        })?;
        let mut outputs = outputs.into_iter();
        Ok(needed.map(|needed| if needed { outputs.next() } else { None }))
    }
}

impl Fp8Linear {
    /// Takes over a layer's parameters.
    pub fn new(Linear { weight, bias }: Linear, recipe: Recipe) -> Self {
        Self { weight, bias, recipe }
    }

    /// Gives the parameters back.
    pub fn into_linear(self) -> Linear {
        Linear { weight: self.weight, bias: self.bias }
    }

    /// Takes `[..., d_input]` to `[..., d_output]`, in the input's type.
    pub fn try_forward<const D: usize>(&self, input: Tensor<D>) -> Result<Tensor<D>> {
        let (weight, dims) = (self.weight.val(), input.dims());
        match weight.dims() {
            [k, _] if dims.last() == Some(&k) => self.product(input, weight),
            [k, _] => {
                Err(shape_error!("the input has shape {dims:?}, but the layer takes {k} values"))
            }
        }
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

    fn product<const D: usize>(&self, x: Tensor<D>, weight: Tensor<2>) -> Result<Tensor<D>> {
        let (recipe, bias) = (self.recipe, self.bias.as_ref().map(Param::val));
        let (m, [k, n]) = (x.dims()[..D - 1].iter().product(), weight.dims());
        let saved = Saved([
            x.is_tracked().then(|| Packing::new(recipe.weights, &[k, n])).transpose()?,
            weight.is_tracked().then(|| Packing::new(recipe.activations, &[k, m])).transpose()?,
        ]);
        let mut inputs = vec![input("the input", &x)?, input("the weights", &weight)?];
        inputs.extend(bias.as_ref().map(|bias| input("the bias", bias)).transpose()?);
        let keep = saved.clone();
        let mut outputs = bridge::run("lowbit::fp8_linear", inputs, move |inputs| {
            let (x, x_columns) =
                quantize(&as_matrix(&inputs[0])?, recipe.activations, keep.0[1].is_some())?;
            let (w, w_rows) =
                quantize(&inputs[1].transpose()?, recipe.weights, keep.0[0].is_some())?;
            let output =
                shaped_like(&affine(&x, &w, inputs.get(2), inputs[0].dtype())?, &inputs[0])?;
            Ok([vec![output], keep.pack([w_rows, x_columns])?].concat())
        })?;

        let output = Tensor::from_dispatch(outputs.remove(0));
        let weight_type = float_type("the weights", weight.dtype())?;
        let to_bias = bias_gradient(bias.as_ref());
        let (x, weight) = (Some(x.into_dispatch()), Some(weight.into_dispatch()));
        attach(output, [x, weight, bias.map(Tensor::into_dispatch)], move |grad| {
            let [to_x, to_weight] =
                saved.backward(outputs, &grad, recipe.gradients, weight_type)?;
            Ok([to_x, to_weight, to_bias(&grad)])
        })
    }
}
