//! Launching the quantizing kernels.
//!
//! The unchecked launches here are sound for one reason. Each kernel keeps to the patches of its
//! `Tiling`, which was made for the very shapes that the runtime has checked. Making an argument
//! checks its offset and its buffer, and partial maxima are allocated for their tiling.

use super::plan::Tensors;
use super::tiling::{self, Addressing, Tiling};
use super::{QuantizeOp, ScaleSource};
use crate::error::Result;
use crate::gpu::{Gpu, arguments};
use crate::launch_unchecked;
use crate::memory::Buffer;
use crate::runtime::arguments::Rows;
use crate::runtime::{Launcher, Runs};
use crate::tensor::{Output, OutputParts, Scaling, Spec, Tensor};
use cubecl::prelude::{ComptimeOption, ComptimeOptionArgs};
use lowbit_formats::{Block, Format, Scheme};
use lowbit_kernels::isa::{Target, arithmetic::Division};
use lowbit_kernels::ops::quantize::*;
use lowbit_kernels::quantize::{Order, QuantizerLaunch};

/// Scratch for the maxima of a tiling's cubes, which a second kernel reduces.
struct Maxima {
    tiling: Tiling,
    count: usize,
    buffer: Buffer,
}

impl Maxima {
    fn new(gpu: &Gpu, tiling: Tiling) -> Result<Self> {
        let count = tiling.cubes() * tiling.shape().units / tiling.shape().partial_team();
        Ok(Self { tiling, count, buffer: gpu.output(count, Format::F32)? })
    }

    fn argument(&self, gpu: &Gpu, finite_only: bool) -> PartialsLaunch {
        PartialsLaunch::new(gpu.words(&self.buffer, 1), self.tiling.cubes(), finite_only)
    }

    /// Reads the input once, for the amax of each cube's patches.
    fn take(&self, launcher: Launcher, input: &Tensor, finite_only: bool) -> Result<()> {
        let (tiling, partials) = (&self.tiling, self.argument(launcher.gpu, finite_only));
        let (input, grid) = (
            tiling.input(launcher.gpu, input)?,
            launcher.grid(tiling.cubes(), tiling.shape().units)?,
        );
        // SAFETY: see the top of this file.
        unsafe {
            launch_unchecked!(grid, partial_amax::PartialAmax, input, tiling.patches()?, partials)
        }
    }

    /// Reduces them to each row of an f32 tensor that has one column, and of any copy of it.
    fn finish(
        &self,
        launcher: Launcher,
        purpose: AmaxUse,
        output: &Tensor,
        copy: Option<&Tensor>,
    ) -> Result<()> {
        let (gpu, groups) = (launcher.gpu, output.len());
        let column = |tensor| -> Result<_> {
            let column = gpu.destination(tensor, 1, Rows::new(self.tiling.is_placed(), groups))?;
            Ok(ColumnLaunch::new(column.words, column.placement))
        };
        let (output, copy) =
            (column(output)?, ComptimeOptionArgs::from(copy.map(column).transpose()?));
        let (partials, count, target) =
            (gpu.words(&self.buffer, 1), self.count / groups, self.tiling.target());
        let grid = launcher.grid(groups, FINISH_UNITS)?;
        // SAFETY: it reads `count` maxima for each of `groups` values, and the buffer has as many.
        unsafe {
            launch_unchecked!(grid, finish_amax::FinishAmax, partials, output, copy, groups, count; purpose, target)
        }
    }
}

/// The quantization of the input, or of its transpose.
struct Way {
    tiling: Tiling,
    /// For the scales of rows that span several patches.
    row_maxima: Option<Maxima>,
    /// For the amax that the caller wants.
    amax: Option<Maxima>,
}

/// The kernels of a quantization, and their scratch.
pub(super) struct Kernels {
    /// For a whole-tensor scale, of the input or of a known amax.
    tensor_maxima: Option<Maxima>,
    ways: Vec<Way>,
}

/// The patches of each way.
pub(super) fn tilings(
    gpu: &Gpu,
    op: &QuantizeOp,
    input: &Spec,
    addressing: Addressing,
    target: Target,
) -> Result<Vec<Tiling>> {
    let ways = op.ways(input.layout())?;
    let tiling = |(way, input)| {
        Tiling::new(op, input, tiling::order(op, way, input, gpu), addressing, target)
    };
    Ok(ways.iter().enumerate().map(tiling).collect())
}

fn tensor_scale<'a>(output: &'a OutputParts) -> Option<&'a Tensor> {
    output.tensor_scale.as_ref().map(Output::codes)
}

impl Kernels {
    pub(super) fn new(
        launcher: Launcher,
        op: &QuantizeOp,
        inputs: &[Spec],
        addressing: Addressing,
        target: Target,
    ) -> Result<Self> {
        let gpu = launcher.gpu;
        let tensor_maxima = op.writes_tensor_scale().then(|| {
            // Wide patches in the order of memory read faster than the scheme's own.
            let (source, addressing) = match inputs.get(1) {
                Some(amax) => (amax.layout().flattened(), Addressing { flat: false, ..addressing }),
                None => (inputs[0].layout().clone(), addressing),
            };
            let (source, hadamard) = op.amax_pass(&source);
            let wide = QuantizeOp { hadamard, ..QuantizeOp::new(Scheme::FP8_TENSOR) };
            Maxima::new(gpu, Tiling::new(&wide, &source, Order::Rows, addressing, target))
        });
        let way = |(way, tiling): (usize, Tiling)| {
            let maxima = |wanted: bool| wanted.then(|| Maxima::new(gpu, tiling)).transpose();
            let row_maxima = maxima(op.writes_block_scales() && !tiling.holds_blocks())?;
            Ok(Way { tiling, row_maxima, amax: maxima(op.amax && way == 0)? })
        };
        let tilings = tilings(gpu, op, &inputs[0], addressing, target)?;
        let ways = tilings.into_iter().enumerate().map(way).collect::<Result<_>>()?;
        Ok(Self { tensor_maxima: tensor_maxima.transpose()?, ways })
    }

    /// For an input with no values: only a known amax is turned into a scale.
    pub(super) fn of_amax_alone(launcher: Launcher, op: &QuantizeOp, amax: &Spec) -> Result<Self> {
        let amax = Spec::with_layout(amax.dtype(), amax.layout().flattened());
        let (op, inputs) = (
            QuantizeOp { hadamard: None, both_ways: false, amax: false, ..*op },
            [amax.clone(), amax],
        );
        let addressing = Addressing { runs: Runs::Many, flat: false, placed: true };
        let target = launcher.quantize_target(&op, &inputs, addressing)?;
        Ok(Self { ways: Vec::new(), ..Self::new(launcher, &op, &inputs, addressing, target)? })
    }

    pub(super) fn launch(
        &self,
        launcher: Launcher,
        op: &QuantizeOp,
        tensors: &Tensors,
    ) -> Result<()> {
        let Tensors { inputs, outputs, .. } = tensors;
        if let Some((maxima, scale)) = self.tensor_maxima.as_ref().zip(tensor_scale(&outputs[0])) {
            let source = tensors.known_amax.as_ref().unwrap_or(inputs[0]);
            let two_level = op.scheme.global().is_some();
            maxima.take(
                launcher,
                &source.with_layout(op.amax_pass(source.layout()).0)?,
                two_level,
            )?;
            let purpose =
                if two_level { AmaxUse::Global(op.scheme) } else { AmaxUse::Scale(op.scheme) };
            maxima.finish(launcher, purpose, scale, outputs.get(1).and_then(tensor_scale))?;
        }
        if let [rows, columns] = &self.ways[..]
            && tiling::fuses(op, launcher.gpu)
            && let Some(along) = rows.quantizer(launcher.gpu, op, &outputs[0])?
            && let Some(down) = columns.quantizer(launcher.gpu, op, &outputs[1])?
        {
            let input = rows.tiling.input(launcher.gpu, inputs[0])?;
            let transposed = columns.tiling.input(launcher.gpu, inputs[1])?;
            let grid = launcher.grid(rows.tiling.tiles(), rows.tiling.shape().units)?;
            // SAFETY: see the top of this file.
            return unsafe {
                launch_unchecked!(grid, quantize_both::QuantizeBoth, input, transposed, along, down)
            };
        }
        for (way, (input, output)) in self.ways.iter().zip(inputs.iter().zip(outputs)) {
            way.launch(launcher, op, input, tensors.given.as_ref(), output)?;
            if let Some((maxima, amax)) = way.amax.as_ref().zip(tensors.amax.as_ref()) {
                maxima.finish(launcher, AmaxUse::Amax, amax.codes(), None)?;
            }
        }
        Ok(())
    }
}

impl Way {
    /// The output of a kernel that finds each block's scale itself, if one pass can.
    fn quantizer(
        &self,
        gpu: &Gpu,
        op: &QuantizeOp,
        output: &OutputParts,
    ) -> Result<Option<QuantizerLaunch>> {
        let scales = output.block_scales.as_ref().filter(|_| self.tiling.holds_blocks());
        let global = tensor_scale(output).map(|it| (it, op.scales == ScaleSource::Computed));
        scales
            .map(|scales| self.tiling.quantizer(gpu, output.codes.codes(), scales.codes(), global))
            .transpose()
    }

    fn launch(
        &self,
        launcher: Launcher,
        op: &QuantizeOp,
        input: &Tensor,
        given: Option<&Scaling>,
        output: &OutputParts,
    ) -> Result<()> {
        let (gpu, tiling) = (launcher.gpu, &self.tiling);
        let (values, grid) =
            (tiling.input(gpu, input)?, launcher.grid(tiling.cubes(), tiling.shape().units)?);
        let amax = ComptimeOptionArgs::from(self.amax.as_ref().map(|it| it.argument(gpu, false)));
        if let Some(quantizer) = self.quantizer(gpu, op, output)? {
            // SAFETY: see the top of this file.
            return unsafe { launch_unchecked!(grid, quantize::Quantize, values, quantizer, amax) };
        }

        let codes = tiling.codes(gpu, output.codes.codes())?;
        let block_scales = output.block_scales.as_ref().map(Output::codes);
        if let Some((maxima, scales)) = self.row_maxima.as_ref().zip(block_scales) {
            maxima.take(launcher, input, false)?;
            maxima.finish(launcher, AmaxUse::Scale(op.scheme), scales, None)?;
        }
        let own = block_scales.or(tensor_scale(output)).map(|scales| Scaling {
            scales: scales.clone(),
            block: if block_scales.is_some() { Block::Row } else { Block::Tensor },
            global: None,
            inverted: false,
        });
        let scaling = given.or(own.as_ref()).expect("scales are given, or are part of the output");
        let scales = gpu.scales(scaling, input, tiling.target())?;
        let division =
            if op.scales == ScaleSource::Computed { Division::Bounded } else { Division::Any };
        // SAFETY: see the top of this file.
        unsafe {
            launch_unchecked!(grid, encode_with_scales::EncodeWithScales, values, tiling.patches()?, scales, codes, amax; division)
        }
    }
}

arguments!(ReadWrite:
    PartialsLaunch => Partials,
    ComptimeOptionArgs<Partials> => ComptimeOption<Partials>,
    ColumnLaunch => Column,
    ComptimeOptionArgs<Column> => ComptimeOption<Column>,
);
