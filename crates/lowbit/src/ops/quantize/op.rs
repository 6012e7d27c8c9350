//! Quantizing as an operation: its options, and what it takes and gives.

use super::parts::check_scales;
use super::plan::QuantizePlan;
use crate::backend::Device;
use crate::error::{Error, Result, shape_error};
use crate::runtime::{Io, Launcher, Op, Runs};
use crate::tensor::{Hadamard, Layout, Operand, Spec, check_signed, row_alignment};
use lowbit_formats::{Block, DType, Scheme};
use smallvec::{SmallVec, smallvec};

/// Where a quantization's scales come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ScaleSource {
    /// Each comes from the amax of its values.
    Computed,
    /// The whole-tensor scale comes from a second input, which is one float: an amax. Values past it
    /// may saturate.
    KnownAmax,
    /// The scales are a second input, and in a two-level scheme the whole-tensor scale is a third.
    /// The result is the codes alone. Values past the scales' reach saturate.
    Given,
}

/// Quantizes its first input. [`Quantize`](super::Quantize) builds one from tensors.
///
/// The outputs are the quantized tensor, then its transpose if `both_ways`, then the amax if `amax`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QuantizeOp {
    /// The scheme, whose blocks lie along the last axis.
    pub scheme: Scheme,
    /// Where the scales come from.
    pub scales: ScaleSource,
    /// The seed of stochastic rounding. With none, it rounds to nearest, ties to even.
    pub seed: Option<u64>,
    /// What the input is rotated by first. It does not go with `both_ways`.
    pub hadamard: Option<Hadamard>,
    /// Whether it also quantizes the input's transpose.
    pub both_ways: bool,
    /// Whether it also gives the input's largest magnitude, as an f32 scalar.
    pub amax: bool,
}

impl QuantizeOp {
    /// Takes each block's scale from its amax, and rounds to nearest, ties to even.
    pub fn new(scheme: Scheme) -> Self {
        let scales = ScaleSource::Computed;
        Self { scheme, scales, seed: None, hadamard: None, both_ways: false, amax: false }
    }

    pub(super) fn has_tensor_scale(&self) -> bool {
        self.scheme.block() == Block::Tensor || self.scheme.global().is_some()
    }

    /// Whether it writes a scale for each block that is smaller than the tensor.
    pub(super) fn writes_block_scales(&self) -> bool {
        self.scales != ScaleSource::Given && self.scheme.block() != Block::Tensor
    }

    /// Whether it works out a whole-tensor scale, and writes it.
    pub(super) fn writes_tensor_scale(&self) -> bool {
        self.has_tensor_scale()
            && matches!(self.scales, ScaleSource::Computed | ScaleSource::KnownAmax)
    }

    /// Whether it takes each tile both ways at once, while the tile is in cache.
    pub(super) fn shares_tiles(&self) -> bool {
        let tiled = matches!(self.scheme.block(), Block::Tile { .. });
        self.both_ways && tiled && !self.amax
    }

    /// The values written for each row of codes. Those past `cols` are zeros.
    pub(super) fn pitch(&self, cols: usize) -> usize {
        cols.next_multiple_of(row_alignment(self.scheme.element()))
    }

    /// How a pass for the whole tensor's amax reads its source, and what it rotates that by. A rotation
    /// applies to the input and not to a known amax, and it needs the rows as they are.
    pub(super) fn amax_pass(&self, source: &Layout) -> (Layout, Option<Hadamard>) {
        match self.hadamard.filter(|_| self.scales != ScaleSource::KnownAmax) {
            Some(rotation) => (source.clone(), Some(rotation)),
            None => (source.in_memory_order(), None),
        }
    }

    /// The layout of the input for each way that it is quantized.
    pub(super) fn ways(&self, input: &Layout) -> Result<SmallVec<[Layout; 2]>> {
        let mut ways: SmallVec<_> = smallvec![input.clone()];
        if self.both_ways {
            ways.push(input.transposed()?);
        }
        Ok(ways)
    }

    pub(super) fn validate(&self, inputs: &[Spec]) -> Result<()> {
        let scheme = self.scheme;
        let [input, rest @ ..] = inputs else {
            return Err(shape_error!("quantize needs an input"));
        };
        inputs.iter().try_for_each(|spec| spec.check_plain("an input of quantize"))?;
        check_signed("the input of quantize", input.dtype())?;
        if input.shape().is_empty() && scheme.block() != Block::Tensor {
            return Err(shape_error!("{scheme} needs a tensor with at least one axis"));
        }
        if let Some(rotation) = self.hadamard {
            rotation.check(input.shape())?;
            if self.both_ways {
                return Err(Error::Option(
                    "a rotation lies along one axis, so one quantization cannot take it both ways"
                        .into(),
                ));
            }
        }
        let refuse = |why: String| Err(Error::Scales(why));
        match (self.scales, rest) {
            (ScaleSource::Computed, []) => Ok(()),
            (ScaleSource::KnownAmax, [_]) if !self.has_tensor_scale() => {
                refuse(format!("{scheme} has no whole-tensor scale for an amax"))
            }
            (ScaleSource::KnownAmax, [amax]) if amax.layout().len() != 1 => {
                refuse(format!("an amax is one value, not {:?}", amax.shape()))
            }
            (ScaleSource::KnownAmax, [amax]) => check_signed("an amax", amax.dtype()).map(drop),
            (ScaleSource::Given, _) if self.both_ways && scheme.block() != Block::Tensor => {
                refuse(format!("given scales of {scheme} fit one axis, not both"))
            }
            (ScaleSource::Given, [scales] | [scales, _]) => {
                check_scales(scheme, input.shape(), scales, rest.get(1))
            }
            (source, _) => {
                Err(shape_error!("quantize with {source:?} does not take {} inputs", inputs.len()))
            }
        }
    }

    /// The outputs, where `quantized` gives the spec for each way's number and input.
    pub(super) fn outputs_with(
        &self,
        inputs: &[Spec],
        quantized: impl Fn(usize, &Layout) -> Result<Spec>,
    ) -> Result<Vec<Spec>> {
        self.validate(inputs)?;
        let element = self.scheme.element();
        let output = |(way, input): (usize, &Layout)| match self.scales {
            ScaleSource::Given => Ok(Spec::with_layout(
                element,
                Layout::padded(input.shape(), row_alignment(element))?,
            )),
            _ => quantized(way, input),
        };
        let amax = self.amax.then(|| Spec::new(DType::F32, []));
        self.ways(inputs[0].layout())?.iter().enumerate().map(output).chain(amax).collect()
    }
}

impl Op for QuantizeOp {
    type Plan = QuantizePlan;
    const FILLS_OUTPUTS: bool = true;

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        self.outputs_with(inputs, |_, input| Spec::quantized(self.scheme, input.shape()))
    }

    fn plan(&self, inputs: &[Spec], outputs: &[Spec], device: &Device) -> Result<QuantizePlan> {
        QuantizePlan::new(self, inputs, outputs, device, Runs::Many)
    }

    fn plan_once(
        &self,
        inputs: &[Spec],
        outputs: &[Spec],
        device: &Device,
        _: &[Operand],
    ) -> Result<QuantizePlan> {
        QuantizePlan::new(self, inputs, outputs, device, Runs::Once)
    }

    fn launch(&self, plan: &mut QuantizePlan, gpu: &Launcher, io: Io<Self>) -> Result<()> {
        plan.run(gpu.device(), io.inputs, io.outputs)
    }

    fn host(&self, plan: &mut QuantizePlan, io: Io<Self>) -> Result<()> {
        plan.run(io.inputs[0].device(), io.inputs, io.outputs)
    }
}
