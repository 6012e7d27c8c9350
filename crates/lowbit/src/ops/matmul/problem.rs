//! A validated product, and the tensors of one run of it.

use super::MatmulOp;
use super::shapes::Shapes;
use crate::error::{Result, shape_error};
use crate::runtime::{Runs, run_len};
use crate::tensor::{
    Axes, Layout, Operand, Scaling, Spec, Tensor, Types, check_signed, check_wide, merge,
    row_alignment,
};
use lowbit_formats::{Block, DType, Global, Overflow, Scheme};
use lowbit_kernels::packing::RUN;
use lowbit_kernels::tile::Activation;
use smallvec::SmallVec;
use std::borrow::Cow;

/// A batch of products `alpha·X·Wᵀ`, plus some addends.
#[derive(Clone)]
pub(super) struct Problem {
    /// The activations, `m` rows in each batch.
    pub x: OperandShape,
    /// The weights, `n` rows in each batch.
    pub w: OperandShape,
    /// The number of products.
    pub batches: usize,
    /// The rows of each result.
    pub m: usize,
    /// The columns of each result.
    pub n: usize,
    /// The length of each sum.
    pub k: usize,
    /// How many matrices of weights take the activations' rows in turn. With these there is one batch.
    pub groups: Option<usize>,
    /// Whether a short accumulator may keep its sums to the end.
    pub fast_accumulation: bool,
    pub alpha: f32,
    pub addends: Vec<Addend>,
    pub activation: Option<Activation>,
    pub output: DType,
    /// How the kernels quantize the result, if they do. It is then never written as `output`.
    pub quantized: Option<Quantizing>,
    /// The layout of a new result, whose rows are [`Problem::pitch`] apart.
    pub result: Layout,
    /// Whether kernels follow the output's own layout, and not `result`.
    pub placed: bool,
    /// Whether a row of the output may start or end in the middle of a pair.
    pub odd_rows: bool,
}

/// How a result is quantized.
#[derive(Clone, Copy, Hash)]
pub(super) struct Quantizing {
    pub scheme: Scheme,
    pub overflow: Overflow,
}

/// An operand as the product reads it. Its rows are aligned to 16 bytes and 16 values, and padded
/// with zeros.
#[derive(Clone)]
pub(super) struct OperandShape {
    pub types: Types,
    pub layout: Layout,
    pub arrangement: Arrangement,
    /// The axes that take a batch number to its first row.
    pub batches: Axes,
}

/// How an operand comes by its aligned rows.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Arrangement {
    InPlace,
    Copied,
    /// K is zero, and an empty sum is a sum of zeros.
    Zeros,
}

/// An input that is added to the product, times a factor.
#[derive(Clone)]
pub(super) struct Addend {
    pub input: usize,
    pub dtype: DType,
    /// Its layout, broadcast to the result.
    pub layout: Layout,
    pub factor: f32,
}

impl OperandShape {
    pub(super) fn new(spec: &Spec, batch: &[usize], runs: Runs) -> Result<Self> {
        let (shape, height) = (spec.shape(), spec.layout().height());
        // Broadcasting the layout of row numbers says where each batch's rows start.
        let batches = if batch.is_empty() {
            merge(std::iter::empty())
        } else {
            let rows =
                Layout::dense([&shape[..shape.len().saturating_sub(2)], &[height]].concat())?;
            let rows = rows.broadcast(&[batch, &[height]].concat())?;
            merge(batch.iter().copied().zip(rows.strides().iter().copied()).rev())
        };

        let (alignment, mut types) = (row_alignment(spec.dtype()), spec.types());
        let (arrangement, layout) = if spec.layout().cols() == 0 {
            types = Types { dtype: DType::F32, scheme: None, scales: None, global: None };
            (Arrangement::Zeros, Layout::strided([spec.layout().rows(), RUN], [0, 1], 0)?)
        } else if runs.is_aligned(spec.layout(), alignment) {
            (Arrangement::InPlace, spec.layout().clone())
        } else {
            (Arrangement::Copied, Layout::padded(shape, alignment)?)
        };
        Ok(Self { types, layout, arrangement, batches })
    }
}

impl Problem {
    pub(super) fn new(op: &MatmulOp, inputs: &[Spec], runs: Runs) -> Result<Self> {
        let factors = op.beta.into_iter().chain(op.bias.then_some(1.0));
        let count = 2 + factors.clone().count() + usize::from(op.groups);
        if inputs.len() != count {
            return Err(shape_error!("this product takes {count} inputs, not {}", inputs.len()));
        }
        let (a, b, sizes) = (&inputs[0], &inputs[1], inputs.last().filter(|_| op.groups));
        check_signed("A", a.dtype())?;
        check_signed("B", b.dtype())?;
        check_wide("the result of matmul", op.output)?;
        let Shapes { batch, m, n, k, result } = match sizes {
            Some(sizes) => Shapes::grouped(a, b, sizes)?,
            None => Shapes::of(a.shape(), b.shape())?,
        };

        let bias = inputs.get(2 + op.beta.iter().count()).filter(|_| op.bias);
        if let Some(bias) = bias.filter(|bias| bias.shape() != [n]) {
            return Err(shape_error!("the bias has shape {:?}, but N is {n}", bias.shape()));
        }
        let mut addends = Vec::new();
        for (input, factor) in (2..).zip(factors) {
            let (spec, dtype) = (&inputs[input], inputs[input].dtype());
            spec.check_plain("C and the bias")?;
            check_signed("C and the bias", dtype)?;
            let layout = spec.layout().broadcast(&result).map_err(|_| {
                shape_error!("C has shape {:?}, but the result has {result:?}", spec.shape())
            })?;
            addends.extend((factor != 0.0).then_some(Addend { input, dtype, layout, factor }));
        }

        let w_batch = if op.groups { &b.shape()[..1] } else { &batch };
        let batches = batch.iter().product::<usize>();
        // Against one matrix of weights, a batch of activations is one tall matrix.
        let (batches, m) = if b.layout().rows() == n { (1, batches * m) } else { (batches, m) };
        let pitch = pitch(n, op.output);
        Ok(Self {
            x: OperandShape::new(a, &batch, runs)?,
            w: OperandShape::new(b, w_batch, runs)?,
            batches,
            m,
            n,
            k: if k == 0 { RUN } else { k },
            groups: sizes.map(|sizes| sizes.layout().len()),
            fast_accumulation: op.fast_accumulation,
            alpha: op.alpha,
            addends,
            activation: op.activation,
            output: op.output,
            quantized: None,
            result: Layout::pitched(result, pitch)?,
            placed: false,
            odd_rows: pitch % 2 == 1,
        })
    }

    /// The outputs that are written together: a pair, or a block of a quantized result.
    pub(super) fn run_len(&self) -> usize {
        self.quantized.map_or(2, |quantized| run_len(Some(quantized.scheme), self.n))
    }

    /// The distance between the rows of a new result.
    pub(super) fn pitch(&self) -> usize {
        pitch(self.n, self.output)
    }
}

/// N, rounded up to whole words.
fn pitch(n: usize, output: DType) -> usize {
    n.next_multiple_of(32 / output.bits() as usize)
}

/// The aligned codes of an operand, with its scales.
pub(super) struct ScaledCodes<'a> {
    pub codes: &'a Tensor,
    /// The scales that change along K.
    pub inner: Option<Cow<'a, Scaling>>,
    /// The scales that do not, which are applied to the finished sums.
    pub outer: Option<Cow<'a, Scaling>>,
}

impl<'a> ScaledCodes<'a> {
    fn new(shape: &OperandShape, codes: &'a Tensor, input: Operand<'a>) -> Self {
        let (inner, outer) = match input.scaling().filter(|_| shape.types.scheme.is_some()) {
            Some(scaling @ Scaling { global: Some((global, convention)), .. }) => {
                let inner = Scaling { scales: scaling.scales.clone(), global: None, ..*scaling };
                let inverted = *convention == Global::Divides;
                let outer = Scaling {
                    scales: global.clone(),
                    block: Block::Tensor,
                    global: None,
                    inverted,
                };
                (Some(Cow::Owned(inner)), Some(Cow::Owned(outer)))
            }
            Some(tiled @ Scaling { block: Block::Tile { .. }, .. }) => {
                (Some(Cow::Borrowed(tiled)), None)
            }
            scaling => (None, scaling.map(Cow::Borrowed)),
        };
        Self { codes, inner, outer }
    }
}

/// The tensors that one run of a [`Problem`] reads.
pub(super) struct Operands<'a> {
    pub x: ScaledCodes<'a>,
    pub w: ScaledCodes<'a>,
    /// One for each of the problem's, with the result's shape.
    pub addends: SmallVec<[Tensor; 2]>,
    /// The `u32` rows of each group. Rows past their sum have a product of zero.
    pub groups: Option<&'a Tensor>,
}

impl<'a> Operands<'a> {
    /// `x` and `w` stand in for the codes of the first two inputs.
    pub(super) fn new(
        problem: &Problem,
        [x, w]: [&'a Tensor; 2],
        inputs: &[Operand<'a>],
    ) -> Result<Self> {
        let addend = |addend: &Addend| {
            let tensor = inputs[addend.input].codes();
            tensor.with_layout(addend.layout.at(tensor.layout().offset()))
        };
        Ok(Self {
            x: ScaledCodes::new(&problem.x, x, inputs[0]),
            w: ScaledCodes::new(&problem.w, w, inputs[1]),
            addends: problem.addends.iter().map(addend).collect::<Result<_>>()?,
            groups: problem.groups.and(inputs.last()).map(|sizes| sizes.codes()),
        })
    }
}
