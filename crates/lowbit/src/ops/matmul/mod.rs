//! Multiplying.

mod host;
mod host_operand;
mod launch;
mod plan;
mod self_check;

use crate::backend::Device;
use crate::error::{Error, Result, shape_error};
use crate::memory::Buffer;
use crate::runtime::mirror::copy;
use crate::tensor::{Layout, Operand, Quantized, Scaling, Tensor, check_wide, merge};
use lowbit_formats::{Block, DType, Global};
use lowbit_kernels::packing::RUN;
use plan::Plan;
use std::fmt;

/// `D = alpha·A·Bᵀ + beta·C + bias`, with A `[..., M, K]` and B `[..., N, K]`. Leading axes
/// broadcast, and A may be a single row `[K]`. [`Tensor::matmul`] is the short way.
///
/// Sums are taken in f32, in the same order on every run. Overflow gives infinity.
#[derive(Clone, Debug)]
#[must_use = "nothing happens until `run`"]
pub struct Matmul<'a> {
    a: Operand<'a>,
    b: Operand<'a>,
    alpha: f32,
    c: Option<(&'a Tensor, f32)>,
    bias: Option<&'a Tensor>,
    output: DType,
    groups: Option<&'a Tensor>,
    fast_accumulation: bool,
}

impl<'a> Matmul<'a> {
    /// `A·Bᵀ`, in f32.
    pub fn new(a: impl Into<Operand<'a>>, b: impl Into<Operand<'a>>) -> Self {
        Self {
            a: a.into(),
            b: b.into(),
            alpha: 1.0,
            c: None,
            bias: None,
            output: DType::F32,
            groups: None,
            fast_accumulation: false,
        }
    }

    /// Multiplies the product by `alpha`.
    pub fn alpha(self, alpha: f32) -> Self {
        Self { alpha, ..self }
    }

    /// Adds `beta·C`, where C broadcasts to the result. With a `beta` of zero, C is not read.
    pub fn plus(self, beta: f32, c: &'a Tensor) -> Self {
        Self { c: Some((c, beta)), ..self }
    }

    /// Adds a bias of shape `[N]` to every row.
    pub fn bias(self, bias: &'a Tensor) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Chooses the result's type: f32, f16 or bf16.
    pub fn output(self, output: DType) -> Self {
        Self { output, ..self }
    }

    /// Multiplies for a mixture of experts, in one launch. A is `[M, K]` and B is `[G, N, K]`, and
    /// `sizes` is `[G]` of `u32`: the first `sizes[0]` rows of A meet matrix 0 of B, and so on.
    ///
    /// Sizes are read on the device, and may be zero. Rows past their sum have a product of zero,
    /// and groups end at row M whatever their sizes say.
    pub fn groups(self, sizes: &'a Tensor) -> Self {
        Self { groups: Some(sizes), ..self }
    }

    /// Lets an FP8 instruction with a short accumulator keep its sums to the end, which is faster
    /// and less accurate. Scales that change along K still need promotion, and get it.
    pub fn fast_accumulation(self) -> Self {
        Self { fast_accumulation: true, ..self }
    }

    /// Multiplies.
    pub fn run(&self) -> Result<Tensor> {
        let (work, shape) = self.work()?;
        let backend = self.a.codes.device().backend();
        let layout = Layout::pitched(shape, work.pitch())?;
        let buffer = if layout.is_empty() { backend.zeros(0)? } else { compute(&work)? };
        self.a.codes.sibling(buffer, self.output, layout)
    }

    /// The kernel and instruction that [`Matmul::run`] takes.
    pub fn path(&self) -> Result<MatmulPath> {
        let (work, _) = self.work()?;
        let work =
            MatmulWork { batches: work.batches.max(1), m: work.m.max(1), n: work.n.max(1), ..work };
        let gpu = self.a.codes.device().backend().gpu();
        let plan = gpu.map(|gpu| Plan::proven(gpu, &work)).transpose()?.flatten();
        Ok(plan.map(|plan| plan.path()).unwrap_or_else(|| MatmulPath {
            kernel: "host",
            instruction: Device::host().info().products[0].clone(),
            decodes: [&work.x, &work.w].iter().any(|factor| factor.codes.dtype().bits() < 32),
            short_accumulator: false,
            tile: host::TILE,
            slices: 1,
        }))
    }

    /// The validated work, and the shape of its result.
    fn work(&self) -> Result<(MatmulWork, Vec<usize>)> {
        let (a, b) = (self.a.codes, self.b.codes);
        a.check_signed("A")?;
        b.check_signed("B")?;
        a.check_beside(b)?;
        check_wide("the result of matmul", self.output)?;
        let Shapes { batch, m, n, k, result } = match self.groups {
            Some(sizes) => Shapes::grouped(a, b, sizes)?,
            None => Shapes::of(a.shape(), b.shape())?,
        };

        if let Some(bias) = self.bias.filter(|bias| bias.shape() != [n]) {
            return Err(shape_error!("the bias has shape {:?}, but N is {n}", bias.shape()));
        }
        let mut addends = Vec::new();
        for (tensor, factor) in self.c.into_iter().chain(self.bias.map(|bias| (bias, 1.0))) {
            tensor.check_signed("C and the bias")?;
            a.check_beside(tensor)?;
            let spread = tensor.broadcast(&result).map_err(|_| {
                shape_error!("C has shape {:?}, but the result has {result:?}", tensor.shape())
            })?;
            addends.extend((factor != 0.0).then_some((spread, factor)));
        }

        let w_batch = if self.groups.is_some() { &b.shape()[..1] } else { &batch };
        let (x, w) = (self.a.factor(&batch)?, self.b.factor(w_batch)?);
        let batches = batch.iter().product::<usize>();
        // Against one matrix of weights, a batch of activations is one tall matrix.
        let (batches, m) = if b.layout().rows() == n { (1, batches * m) } else { (batches, m) };
        let k = if k == 0 { RUN } else { k };
        let Self { alpha, output, fast_accumulation, .. } = *self;
        let groups = self.groups.cloned();
        Ok((
            MatmulWork {
                x,
                w,
                batches,
                m,
                n,
                k,
                groups,
                fast_accumulation,
                alpha,
                addends,
                output,
            },
            result,
        ))
    }
}

struct Shapes {
    batch: Vec<usize>,
    m: usize,
    n: usize,
    k: usize,
    result: Vec<usize>,
}

/// Keeps a kernel's search for its group short.
const MAX_GROUPS: usize = 4096;

impl Shapes {
    fn grouped(a: &Tensor, b: &Tensor, sizes: &Tensor) -> Result<Self> {
        a.check_beside(sizes)?;
        if sizes.dtype() != DType::U32 {
            return Err(Error::Type {
                role: "the sizes of groups",
                expected: "u32",
                found: sizes.dtype(),
            });
        }
        match (a.shape(), b.shape(), sizes.shape()) {
            ([_, _], [groups, _, _], [count])
                if groups == count && (1..=MAX_GROUPS).contains(groups) =>
            {
                Self::of(a.shape(), &b.shape()[1..])
            }
            (a, b, sizes) => Err(shape_error!(
                "groups need A [M, K], B [G, N, K] and sizes [G], with G from 1 to {MAX_GROUPS}, not {a:?}, {b:?} and {sizes:?}"
            )),
        }
    }

    fn of(a: &[usize], b: &[usize]) -> Result<Self> {
        let refuse = |why: &str| shape_error!("cannot multiply A {a:?} by B {b:?}: {why}");
        let ([a_rows @ .., k], [b_batch @ .., n, b_k]) = (a, b) else {
            return Err(refuse("A must be [..., M, K] and B [..., N, K]"));
        };
        if k != b_k {
            return Err(refuse(&format!("their last axes, K, are {k} and {b_k}")));
        }
        let (m, a_batch) =
            a_rows.split_last().map_or((None, &[][..]), |(&m, batch)| (Some(m), batch));
        let rank = a_batch.len().max(b_batch.len());
        let size = |batch: &[usize], axis: usize| {
            (axis + batch.len()).checked_sub(rank).map_or(1, |axis| batch[axis])
        };
        let broadcast = |axis| match (size(a_batch, axis), size(b_batch, axis)) {
            (1, other) | (other, 1) => Ok(other),
            (left, right) if left == right => Ok(left),
            _ => Err(refuse("their leading axes do not broadcast")),
        };
        let batch = (0..rank).map(broadcast).collect::<Result<Vec<_>>>()?;
        let result: Vec<_> = batch.iter().copied().chain(m).chain([*n]).collect();
        Layout::dense(result.clone())?;
        Ok(Self { batch, m: m.unwrap_or(1), n: *n, k: *k, result })
    }
}

impl Operand<'_> {
    fn factor(self, batch: &[usize]) -> Result<Factor> {
        let (shape, height) = (self.codes.shape(), self.codes.layout().height());
        // The layout of row numbers: broadcasting it says where each batch's rows start.
        let rows = Layout::dense([&shape[..shape.len().saturating_sub(2)], &[height]].concat())?;
        let rows = rows.broadcast(&[batch, &[height]].concat())?;
        let batches = merge(batch.iter().copied().zip(rows.strides().iter().copied()).rev());

        if self.codes.layout().cols() == 0 {
            // An empty sum is a sum of zeros.
            let zeros = self.codes.device().zeros(DType::F32, [RUN])?;
            let codes = zeros.broadcast(&[self.codes.layout().rows(), RUN])?;
            return Ok(Factor { codes, inner: None, outer: None, batches });
        }
        let (inner, outer) = match self.scaling() {
            Some(scaling @ Scaling { block: Block::Tile { .. }, .. }) => (
                Some(Scaling { global: None, ..scaling.clone() }),
                scaling.global.as_ref().map(global_as_scaling),
            ),
            scaling => (None, scaling.cloned()),
        };
        Ok(Factor { codes: self.codes.aligned()?, inner, outer, batches })
    }
}

/// A whole-tensor scale as the scaling of a whole-tensor block.
fn global_as_scaling((global, convention): &(Tensor, Global)) -> Scaling {
    Scaling {
        scales: global.clone(),
        block: Block::Tensor,
        global: None,
        inverted: *convention == Global::Divides,
    }
}

impl Tensor {
    /// `self · weightsᵀ`, in f32. See [`Matmul`] for the options.
    pub fn matmul<'a>(&'a self, weights: impl Into<Operand<'a>>) -> Result<Tensor> {
        Matmul::new(self, weights).run()
    }
}

impl Quantized {
    /// `self · weightsᵀ`, in f32. See [`Matmul`] for the options.
    pub fn matmul<'a>(&'a self, weights: impl Into<Operand<'a>>) -> Result<Tensor> {
        Matmul::new(self, weights).run()
    }
}

/// One side of a product. Its rows are aligned to 16 bytes and 16 values, and padded with zeros.
#[derive(Clone, Debug)]
pub(crate) struct Factor {
    /// The codes, or plain values.
    pub codes: Tensor,
    /// The scales that change along K.
    pub inner: Option<Scaling>,
    /// The scales that do not, which are applied to the finished sums.
    pub outer: Option<Scaling>,
    /// The sizes and strides, innermost first, that take a batch number to its first row.
    pub batches: Vec<(usize, usize)>,
}

/// A batch of products `alpha·X·Wᵀ`, plus some addends.
#[derive(Clone, Debug)]
pub(crate) struct MatmulWork {
    /// The activations, `m` rows in each batch.
    pub x: Factor,
    /// The weights, `n` rows in each batch.
    pub w: Factor,
    /// The number of products.
    pub batches: usize,
    /// The rows of each result.
    pub m: usize,
    /// The columns of each result.
    pub n: usize,
    /// The length of each sum.
    pub k: usize,
    /// The `u32` rows of activations that go in turn to each matrix of weights. With these there is
    /// one batch. Rows past their sum have a product of zero.
    pub groups: Option<Tensor>,
    /// Whether a short accumulator may keep its sums to the end.
    pub fast_accumulation: bool,
    /// The factor of the product.
    pub alpha: f32,
    /// Tensors of the result's shape, each with its factor.
    pub addends: Vec<(Tensor, f32)>,
    /// The type written.
    pub output: DType,
}

impl MatmulWork {
    /// The distance between output rows: N, rounded up to whole words.
    pub fn pitch(&self) -> usize {
        self.n.next_multiple_of(32 / self.output.bits() as usize)
    }
}

/// How a product is computed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MatmulPath {
    /// The kernel: `specialised`, `tensor`, `tiled`, `streamed` or `host`.
    pub kernel: &'static str,
    /// The instruction that multiplies.
    pub instruction: String,
    /// Whether codes are decoded before it reads them.
    pub decodes: bool,
    /// Whether its accumulator keeps about 13 bits, and is emptied into f32 every 128 values.
    pub short_accumulator: bool,
    /// The rows and columns of a tile of the output.
    pub tile: (usize, usize),
    /// The slices that K is cut into.
    pub slices: usize,
}

impl fmt::Display for MatmulPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kernel, instruction, decodes, tile: (rows, cols), slices, .. } = self;
        write!(
            f,
            "{kernel} {rows}x{cols}: {}{instruction}",
            if *decodes { "decode, " } else { "" }
        )?;
        if *slices > 1 { write!(f, ", K in {slices} slices") } else { Ok(()) }
    }
}

impl MatmulWork {
    pub(crate) fn mirrored(&self, to: &Device) -> Result<Self> {
        let scaling = |it: &Option<Scaling>| it.as_ref().map(|it| it.mirrored(to)).transpose();
        let factor = |it: &Factor| -> Result<_> {
            let (inner, outer) = (scaling(&it.inner)?, scaling(&it.outer)?);
            Ok(Factor { codes: it.codes.mirrored(to)?, inner, outer, batches: it.batches.clone() })
        };
        let addend = |(tensor, factor): &(Tensor, f32)| Ok((tensor.mirrored(to)?, *factor));
        Ok(Self {
            x: factor(&self.x)?,
            w: factor(&self.w)?,
            groups: self.groups.as_ref().map(|sizes| sizes.mirrored(to)).transpose()?,
            addends: self.addends.iter().map(addend).collect::<Result<_>>()?,
            ..*self
        })
    }
}

fn compute(work: &MatmulWork) -> Result<Buffer> {
    let (device, host) = (work.x.codes.device(), Device::host());
    let Some(gpu) = device.backend().gpu() else { return host::matmul(work) };
    match Plan::proven(gpu, work)? {
        Some(plan) => launch::matmul(device.launcher()?, work, &plan, None),
        None => copy(&host::matmul(&work.mirrored(&host)?)?, host.backend(), gpu),
    }
}
