//! Quantizing.

mod host;
mod host_blocks;
mod host_tasks;
mod launch;
mod op;
mod packing;
mod parts;
mod plan;
mod self_check;
mod storage;
mod tiling;
mod transcode;

pub use op::{QuantizeOp, ScaleSource};
pub use packing::Packing;
pub(crate) use storage::check_needs_no_scale;
pub(crate) use tiling::{Addressing, Tiling};

use crate::error::Result;
use crate::runtime::Prepared;
use crate::tensor::{Hadamard, Operand, Quantized, Spec, Tensor, Value};
use lowbit_formats::{Block, Scheme};

/// A quantization with options. [`Tensor::quantize`] is the short way.
#[derive(Clone, Debug)]
#[must_use = "nothing happens until `run`"]
pub struct Quantize<'a> {
    input: &'a Tensor,
    scheme: Scheme,
    given: Option<(&'a Tensor, Option<&'a Tensor>)>,
    amax: Option<&'a Tensor>,
    seed: Option<u64>,
    hadamard: Option<Hadamard>,
}

impl<'a> Quantize<'a> {
    /// Takes each block's scale from its amax, and rounds to nearest, ties to even.
    pub fn new(input: &'a Tensor, scheme: Scheme) -> Self {
        Self { input, scheme, given: None, amax: None, seed: None, hadamard: None }
    }

    /// Uses scales that already exist, as [`Quantized::from_parts`] takes them. Values past their
    /// reach saturate. A block whose scale is zero or not finite gets zero codes.
    pub fn scales(self, scales: &'a Tensor, global: Option<&'a Tensor>) -> Self {
        Self { given: Some((scales, global)), amax: None, ..self }
    }

    /// Takes the whole-tensor scale from a known amax, which is one float on the input's device. That
    /// saves a pass over the input, and tensors that are given the same amax get the same scale.
    /// Values past the amax may saturate. Of this and [`Quantize::scales`], the last call counts.
    ///
    /// ```
    /// # use lowbit::{Device, Quantize, Scheme};
    /// # let device = Device::host();
    /// let (rows, amax) = (device.tensor(&[1.0f32; 32], [2, 16])?, device.tensor(&[896.0f32], [])?);
    /// let quantized = Quantize::new(&rows, Scheme::FP8_TENSOR).amax(&amax).run()?;
    /// assert_eq!(quantized.scales().to_vec::<f32>()?, [896.0 / 448.0]);
    /// # Ok::<(), lowbit::Error>(())
    /// ```
    ///
    /// # Errors
    /// Running gives [`Error::Scales`](crate::Error::Scales) if the scheme has no whole-tensor scale, or if `amax` is not
    /// one value. Of the presets, `fp8-tensor` and `nvfp4` have such a scale.
    pub fn amax(self, amax: &'a Tensor) -> Self {
        Self { amax: Some(amax), given: None, ..self }
    }

    /// Rounds stochastically, by a function of `seed` and each value's row-major index.
    pub fn stochastic(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Rotates the input by a [`Hadamard`] rotation as it is read, with no rotated copy in memory. The
    /// result has the bits of quantizing `input.hadamard(rotation, DType::F32)`. Any amax, given or
    /// taken, is that of the rotated values.
    ///
    /// # Errors
    /// Running gives the errors of [`Tensor::hadamard`].
    pub fn hadamard(self, rotation: impl Into<Hadamard>) -> Self {
        Self { hadamard: Some(rotation.into()), ..self }
    }

    /// Quantizes.
    pub fn run(self) -> Result<Quantized> {
        self.quantized(self.results(self.op())?.remove(0))
    }

    /// Quantizes, and in the same pass takes the largest magnitude of the input, as delayed scaling
    /// needs. It is an f32 scalar on the device, and NaN if any value is.
    pub fn run_with_amax(self) -> Result<(Quantized, Tensor)> {
        let mut results = self.results(QuantizeOp { amax: true, ..self.op() })?;
        Ok((self.quantized(results.remove(0))?, results.remove(0).into_tensor()?))
    }

    /// Quantizes the tensor and its transpose, as a backward pass needs: the results are those of
    /// quantizing each. Tiles are read from memory once for both, unless there is a rotation.
    pub fn run_both_ways(self) -> Result<(Quantized, Quantized)> {
        if self.hadamard.is_some() && (self.given.is_none() || self.scheme.block() == Block::Tensor)
        {
            // Each way is rotated along its own rows, so the two share no values.
            let transposed = self.input.transpose()?;
            return Ok((self.clone().run()?, Quantize { input: &transposed, ..self }.run()?));
        } else if self.scheme.block() == Block::Tensor && self.seed.is_none() {
            // The codes are the same both ways.
            self.input.layout().transposed()?;
            let rows = self.run()?;
            let columns =
                Quantized::from_parts(rows.scheme, &rows.codes.transpose()?, rows.scales(), None)?;
            return Ok((rows, columns));
        }
        let mut results = self.results(QuantizeOp { both_ways: true, ..self.op() })?;
        Ok((self.quantized(results.remove(0))?, self.quantized(results.remove(0))?))
    }

    /// The operation, without its inputs.
    pub fn op(&self) -> QuantizeOp {
        let scales = match (self.given, self.amax) {
            (Some(_), _) => ScaleSource::Given,
            (None, Some(_)) => ScaleSource::KnownAmax,
            (None, None) => ScaleSource::Computed,
        };
        QuantizeOp {
            scales,
            seed: self.seed,
            hadamard: self.hadamard,
            ..QuantizeOp::new(self.scheme)
        }
    }

    /// The inputs, in the order in which [`Quantize::op`] takes them.
    pub fn operands(&self) -> Vec<Operand<'a>> {
        let (scales, global) = self.given.unzip();
        [Some(self.input), self.amax, scales, global.flatten()]
            .into_iter()
            .flatten()
            .map(Operand::from)
            .collect()
    }

    /// Plans the quantization once, for inputs like these.
    ///
    /// # Errors
    /// Those of [`Device::prepare`](crate::Device::prepare).
    pub fn prepare(&self) -> Result<Prepared<QuantizeOp>> {
        self.input.device().prepare(self.op(), &self.specs())
    }

    /// [`Quantize::prepare`], for an output of your own layout.
    ///
    /// # Errors
    /// Those of [`Device::prepare_into`](crate::Device::prepare_into). Rows of a larger tensor cannot
    /// change its whole-tensor scale: use a [`Cache`](crate::Cache) for those.
    pub fn prepare_into(&self, output: Spec) -> Result<Prepared<QuantizeOp>> {
        self.input.device().prepare_into(self.op(), &self.specs(), &[output])
    }

    fn specs(&self) -> Vec<Spec> {
        self.operands().into_iter().map(Operand::spec).collect()
    }

    fn results(&self, op: QuantizeOp) -> Result<Vec<Value>> {
        let device = self.input.device();
        device
            .run_with_layouts(op, &self.operands(), |op, inputs| op.compact_outputs(inputs, device))
    }

    /// A result, joined to any scales that were given.
    fn quantized(&self, result: Value) -> Result<Quantized> {
        match self.given {
            Some((scales, global)) => {
                Quantized::from_parts(self.scheme, &result.into_tensor()?, scales, global)
            }
            None => result.into_quantized(),
        }
    }
}

impl Tensor {
    /// The tensor in a scheme, with blocks along the last axis. See [`Quantize`] for the options.
    pub fn quantize(&self, scheme: Scheme) -> Result<Quantized> {
        Quantize::new(self, scheme).run()
    }
}
