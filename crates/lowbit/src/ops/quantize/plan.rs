//! Planning a quantization: who computes it, and which of its outputs need scratch.

use super::launch::Kernels;
use super::tiling::{self, Addressing};
use super::{QuantizeOp, ScaleSource, host};
use crate::backend::Device;
use crate::error::{Error, Result, shape_error};
use crate::ops::cast::Staging;
use crate::runtime::Runs;
use crate::tensor::{Layout, Operand, Output, OutputParts, Scaling, Spec, Tensor, row_alignment};
use lowbit_formats::scale::{global_scale, scale_code};
use lowbit_formats::{Block, codec, exact::Floats};
use lowbit_kernels::quantize::Order;

/// How a [`QuantizeOp`] runs.
pub struct QuantizePlan {
    op: QuantizeOp,
    engine: Engine,
    /// Whether the tensor is taken as one long row, which costs less when rows are short.
    flat: bool,
    /// One for each output.
    staging: Vec<PartStaging>,
}

enum Engine {
    Host,
    Gpu(Box<Kernels>),
    /// The input has no values, so each result is a constant.
    Constants,
}

struct PartStaging {
    codes: Staging,
    block_scales: Staging,
    tensor_scale: Staging,
}

impl PartStaging {
    const NONE: Self = Self {
        codes: Staging::Direct,
        block_scales: Staging::Direct,
        tensor_scale: Staging::Direct,
    };

    fn target<'a>(&'a mut self, output: &'a mut Output) -> Result<OutputParts<'a>> {
        let OutputParts { codes, block_scales, tensor_scale } = output.split();
        let block_scales =
            block_scales.map(|scales| self.block_scales.target(scales)).transpose()?;
        Ok(OutputParts { codes: self.codes.target(codes)?, block_scales, tensor_scale })
    }

    fn finish(&self, device: &Device, output: &mut Output) -> Result<()> {
        let OutputParts { mut codes, block_scales, tensor_scale } = output.split();
        self.codes.finish(device, &mut codes)?;
        block_scales.map_or(Ok(()), |mut it| self.block_scales.finish(device, &mut it))?;
        tensor_scale.map_or(Ok(()), |mut it| self.tensor_scale.finish(device, &mut it))
    }
}

/// The tensors of one run.
pub(super) struct Tensors<'a> {
    /// The input, and then its transpose if that is quantized too.
    pub inputs: &'a [&'a Tensor],
    pub given: Option<Scaling>,
    /// A known amax, as one row.
    pub known_amax: Option<Tensor>,
    /// One for each of `inputs`.
    pub outputs: Vec<OutputParts<'a>>,
    pub amax: Option<Output<'a>>,
}

impl QuantizeOp {
    /// The outputs with no more padding than `device` writes anyway.
    pub(crate) fn compact_outputs(&self, inputs: &[Spec], device: &Device) -> Result<Vec<Spec>> {
        self.outputs_with(inputs, |way, input| {
            let scales = self.compact_scales(way, input, device)?;
            Spec::quantized_with(
                self.scheme,
                input.shape(),
                Spec::with_layout(self.scheme.scale_dtype(), scales),
            )
        })
    }

    fn compact_scales(&self, way: usize, input: &Layout, device: &Device) -> Result<Layout> {
        let order =
            device.backend().gpu().map_or(Order::Rows, |gpu| tiling::order(self, way, input, gpu));
        let pitch = match self.scheme.block() {
            Block::Tile { cols, .. } => {
                tiling::covered(self.pitch(input.cols()), order).div_ceil(cols as usize)
            }
            Block::Row | Block::Tensor => 1,
        };
        Layout::pitched(self.scheme.scale_shape(input.shape()), pitch)
    }

    /// Whether the tensor gives the same bytes as one long row.
    fn ignores_rows(&self, input: &Layout) -> bool {
        let blocks_adjoin = match self.scheme.block() {
            Block::Tensor => true,
            Block::Tile { rows: 1, cols } => {
                self.writes_block_scales() && input.cols().is_multiple_of(cols as usize)
            }
            _ => false,
        };
        blocks_adjoin
            && !self.both_ways
            && input.is_dense()
            && self.pitch(input.cols()) == input.cols()
    }

    /// Refuses to change a scale that other rows depend on.
    fn check_tensor_scale(&self, outputs: &[Spec]) -> Result<()> {
        let scheme = self.scheme;
        if self.writes_tensor_scale() && outputs.iter().any(Spec::shares_tensor_scale) {
            return Err(Error::Scales(format!(
                "the other rows of a tensor in {scheme} depend on its whole-tensor scale: use a `Cache` or `ScatterRows` to write only some"
            )));
        }
        Ok(())
    }
}

impl QuantizePlan {
    pub(super) fn new(
        op: &QuantizeOp,
        inputs: &[Spec],
        outputs: &[Spec],
        device: &Device,
        runs: Runs,
    ) -> Result<Self> {
        op.validate(inputs)?;
        op.check_tensor_scale(outputs)?;
        let (input, ways) = (inputs[0].layout(), op.ways(inputs[0].layout())?);
        if outputs.len() != ways.len() + usize::from(op.amax) {
            return Err(shape_error!("this quantization does not have {} outputs", outputs.len()));
        } else if input.is_empty() {
            return Self::of_nothing(op, inputs, outputs, device);
        }

        // New outputs in the layout that suits the device are written with no addressing at all.
        let mut compact = runs == Runs::Once;
        for (way, (input, output)) in ways.iter().zip(outputs).enumerate() {
            if let Some(scales) = output.scales().filter(|_| compact) {
                compact = scales.layout().matches(&op.compact_scales(way, input, device)?);
            }
        }
        let gpu = device.launcher().ok();
        let flat = op.ignores_rows(input) && (compact || gpu.is_none());
        let engine = match gpu {
            None => Engine::Host,
            Some(gpu) => {
                let addressing = Addressing { runs, flat, placed: !compact };
                let target = gpu.quantize_target(op, inputs, addressing)?;
                Engine::Gpu(Box::new(Kernels::new(gpu, op, inputs, addressing, target)?))
            }
        };
        let mut plan = Self::direct(op, engine, flat, outputs.len());
        for (way, input) in ways.iter().enumerate().filter(|_| !compact) {
            plan.staging[way] = plan.staging_for(way, input, &outputs[way], device)?;
        }
        Ok(plan)
    }

    fn direct(op: &QuantizeOp, engine: Engine, flat: bool, outputs: usize) -> Self {
        Self { op: *op, engine, flat, staging: (0..outputs).map(|_| PartStaging::NONE).collect() }
    }

    /// A plan that runs just these kernels, for their self-check.
    pub(super) fn of_kernels(op: &QuantizeOp, kernels: Kernels, outputs: usize) -> Self {
        Self::direct(op, Engine::Gpu(Box::new(kernels)), false, outputs)
    }

    /// The plan for a tensor with no values, whose blocks, if it has any, are as if zero.
    fn of_nothing(
        op: &QuantizeOp,
        inputs: &[Spec],
        outputs: &[Spec],
        device: &Device,
    ) -> Result<Self> {
        let scheme = op.scheme;
        let global = global_scale(0, scheme, Floats::Ieee);
        let scale =
            codec::decode(scale_code(0, global, scheme, Floats::Ieee), scheme.scale_format());
        let filled = |part: Option<&Spec>, bits| {
            part.map_or(Ok(Staging::Direct), |part| Staging::filled(device, part, bits))
        };
        let engine = match device.launcher() {
            _ if op.scales != ScaleSource::KnownAmax => Engine::Constants,
            Ok(gpu) => Engine::Gpu(Box::new(Kernels::of_amax_alone(gpu, op, &inputs[1])?)),
            Err(_) => Engine::Host,
        };
        let mut plan = Self::direct(op, engine, false, outputs.len());
        for (staging, output) in plan.staging.iter_mut().zip(outputs) {
            // Only the amax has any values.
            staging.codes = filled(Some(output), 0)?;
            staging.block_scales =
                filled(output.scales().filter(|_| op.writes_block_scales()), scale)?;
            if op.has_tensor_scale() && op.scales == ScaleSource::Computed {
                staging.tensor_scale = match output.global_scale() {
                    Some(part) => filled(Some(part), global)?,
                    None => filled(output.scales(), scale)?,
                };
            }
        }
        Ok(plan)
    }

    /// Scratch for each part of an output that the engine cannot write where it lies.
    fn staging_for(
        &self,
        way: usize,
        input: &Layout,
        output: &Spec,
        device: &Device,
    ) -> Result<PartStaging> {
        let (op, on_host) = (&self.op, matches!(self.engine, Engine::Host));
        let (mut staging, alignment) = (PartStaging::NONE, row_alignment(op.scheme.element()));
        let direct = match on_host {
            true => Staging::host_writes(output, op.pitch(input.cols())),
            false => output.layout().stays_aligned(alignment),
        };
        if !direct {
            staging.codes =
                Staging::new(device, output, Layout::padded(input.shape(), alignment)?)?;
        }
        if let Some(scales) = output.scales().filter(|_| op.writes_block_scales()) {
            let in_a_word = 32 / scales.dtype().bits() as usize;
            let (direct, layout) = if on_host {
                let compact = op.compact_scales(way, input, device)?;
                let cols = compact.cols();
                let unpadded = host::scale_pitch(op, input) == cols;
                (unpadded && Staging::host_writes(scales, cols), compact)
            } else {
                (
                    scales.layout().stays_aligned(in_a_word),
                    Layout::padded(scales.shape(), in_a_word)?,
                )
            };
            if !direct {
                staging.block_scales = Staging::new(device, scales, layout)?;
            }
        }
        Ok(staging)
    }

    pub(super) fn run(
        &mut self,
        device: &Device,
        inputs: &[Operand],
        outputs: &mut [Output],
    ) -> Result<()> {
        let op = &self.op;
        let input = inputs[0].codes().flattened_if(self.flat)?;
        let transposed = op.both_ways.then(|| input.transpose()).transpose()?;
        let ways = [&*input, transposed.as_ref().unwrap_or(&input)];
        let second = |source| inputs.get(1).filter(|_| op.scales == source).map(|it| it.codes());
        let given = second(ScaleSource::Given).map(|scales| {
            Scaling::of(op.scheme, inputs[0].shape(), scales, inputs.get(2).map(|it| it.codes()))
        });
        let known_amax =
            second(ScaleSource::KnownAmax).map(|amax| amax.with_layout(amax.layout().flattened()));

        let targets =
            self.staging.iter_mut().zip(&mut *outputs).map(|(it, output)| it.target(output));
        let mut targets = targets.collect::<Result<Vec<_>>>()?;
        let mut tensors = Tensors {
            inputs: &ways[..1 + usize::from(op.both_ways)],
            given: given.transpose()?,
            known_amax: known_amax.transpose()?,
            amax: op.amax.then(|| targets.pop()).flatten().map(|amax| amax.codes),
            outputs: targets,
        };
        match &self.engine {
            Engine::Host => host::quantize(op, &mut tensors)?,
            Engine::Gpu(kernels) => kernels.launch(device.launcher()?, op, &tensors)?,
            Engine::Constants => {}
        }
        drop(tensors);
        self.staging.iter().zip(outputs).try_for_each(|(it, output)| it.finish(device, output))
    }
}
