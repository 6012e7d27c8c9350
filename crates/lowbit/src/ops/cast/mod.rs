//! Converting values, with no scale.

mod copy;
mod host;
mod launch;
mod read;
pub(super) mod self_check;

use crate::backend::Device;
use crate::error::{Error, Result};
use crate::gpu::Gpu;
use crate::memory::Buffer;
use crate::runtime::mirror::copy;
use crate::tensor::{Layout, Quantized, Scaling, Tensor, check_wide};
use lowbit_formats::{Block, DType, Overflow};

/// A cast with options. [`Tensor::cast`] is the short way.
#[derive(Clone, Debug)]
#[must_use = "nothing happens until `run`"]
pub struct Cast<'a> {
    input: &'a Tensor,
    to: DType,
    overflow: Overflow,
    seed: Option<u64>,
}

impl<'a> Cast<'a> {
    /// Rounds to nearest, ties to even, and saturates.
    pub fn new(input: &'a Tensor, to: DType) -> Self {
        Self { input, to: to.unpacked(), overflow: Overflow::Saturate, seed: None }
    }

    /// Chooses what overflow gives.
    pub fn overflow(self, overflow: Overflow) -> Self {
        Self { overflow, ..self }
    }

    /// Rounds stochastically, by a function of `seed` and each value's row-major index.
    pub fn stochastic(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Casts, into a dense tensor.
    pub fn run(self) -> Result<Tensor> {
        let Self { input, to, .. } = self;
        let from = input.check_float("the input of a cast")?;
        let format = to.format().ok_or(Error::Type {
            role: "the result of a cast",
            expected: "a float type",
            found: to,
        })?;
        if input.dtype() == to {
            return input.contiguous();
        }
        // Nothing overflows a type that holds every value, so infinity stays what it is.
        let (overflow, seed) = if format.holds(from) {
            (Overflow::NonFinite, None)
        } else {
            (self.overflow, self.seed)
        };
        CastWork {
            input,
            scaling: None,
            to,
            overflow: Some(overflow),
            seed,
            pitch: input.layout().cols(),
        }
        .run()
    }
}

impl Tensor {
    /// The nearest values of another type, saturating. See [`Cast`] for the options.
    pub fn cast(&self, to: DType) -> Result<Tensor> {
        Cast::new(self, to).run()
    }
}

impl Quantized {
    /// The f32 product of each code and its scale, saturated to `dtype`.
    pub fn dequantize(&self, dtype: DType) -> Result<Tensor> {
        check_wide("a dequantized tensor", dtype)?;
        let (input, pitch) = (&self.codes, self.codes.layout().cols());
        CastWork {
            input,
            scaling: Some(&self.scaling),
            to: dtype,
            overflow: Some(Overflow::Saturate),
            seed: None,
            pitch,
        }
        .run()
    }
}

/// An elementwise conversion into rows that are `pitch` apart and padded with zeros.
#[derive(Clone, Debug)]
pub(crate) struct CastWork<'a> {
    /// What is read.
    pub input: &'a Tensor,
    /// What its values are multiplied by.
    pub scaling: Option<&'a Scaling>,
    /// The type written.
    pub to: DType,
    /// What overflow gives. With `None`, codes are moved as they are.
    pub overflow: Option<Overflow>,
    /// The seed of stochastic rounding.
    pub seed: Option<u64>,
    /// The distance between output rows.
    pub pitch: usize,
}

impl CastWork<'_> {
    /// Whether the tensor gives the same bytes as one long row.
    fn ignores_rows(&self) -> bool {
        let layout = self.input.layout();
        let blocks_adjoin = self.scaling.is_none_or(|scaling| match scaling.block {
            Block::Tensor => true,
            Block::Tile { rows: 1, cols } => {
                self.pitch.is_multiple_of(cols as usize) && scaling.scales.layout().is_dense()
            }
            _ => false,
        });
        blocks_adjoin && layout.is_dense() && layout.cols() == self.pitch
    }

    pub(crate) fn run(self) -> Result<Tensor> {
        let (input, backend) = (self.input, self.input.device().backend());
        let layout = Layout::pitched(input.shape().to_vec(), self.pitch)?.zero_padded(self.pitch);
        let buffer = if input.is_empty() {
            backend.zeros(0)?
        } else if self.ignores_rows() {
            // One long row has no ragged ends, and costs less when rows are short.
            let flatten = |scaling: &Scaling| -> Result<_> {
                Ok(Scaling {
                    scales: scaling.scales.reshape([scaling.scales.len()])?,
                    ..scaling.clone()
                })
            };
            compute(&CastWork {
                input: &input.reshape([input.len()])?,
                scaling: self.scaling.map(flatten).transpose()?.as_ref(),
                pitch: input.len(),
                ..self
            })?
        } else {
            compute(&self)?
        };
        input.sibling(buffer, self.to, layout)
    }
}

fn compute(work: &CastWork) -> Result<Buffer> {
    let device = work.input.device();
    let Some(gpu) = device.backend().gpu() else { return host::cast(work) };
    match gpu.cast_target(work)? {
        Some(target) => launch::cast(device.launcher()?, work, target),
        None => on_host(gpu, work),
    }
}

fn on_host(gpu: &Gpu, work: &CastWork) -> Result<Buffer> {
    let host = Device::host();
    let (input, scaling) =
        (work.input.mirrored(&host)?, work.scaling.map(|it| it.mirrored(&host)).transpose()?);
    let result = host::cast(&CastWork { input: &input, scaling: scaling.as_ref(), ..*work })?;
    copy(&result, host.backend(), gpu)
}
