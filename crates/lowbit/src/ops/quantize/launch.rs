//! Planning and launching the quantizing kernels.

use super::{QuantizeBuffers, QuantizeWork};
use crate::error::Result;
use crate::gpu::arguments;
use crate::launch_unchecked;
use crate::memory::Buffer;
use crate::runtime::arguments::seed;
use crate::runtime::{Access, Launcher};
use crate::tensor::{Layout, Scaling, Tensor};
use cubecl::prelude::{ComptimeOption, ComptimeOptionArgs};
use lowbit_formats::{Block, DType, Format, Scheme};
use lowbit_kernels::InputLaunch;
use lowbit_kernels::isa::{Target, arithmetic::Division};
use lowbit_kernels::ops::quantize::{self as kernels, *};
use lowbit_kernels::packing::{RUN, words_for};
use lowbit_kernels::quantize::*;

/// A tensor's patches, and the work that they serve.
pub(crate) struct Tiling<'a> {
    gpu: Launcher<'a>,
    work: &'a QuantizeWork<'a>,
    pub(crate) shape: PatchShape,
    order: Order,
    /// The patches in a row of patches, which is also the distance between rows of scales.
    pub(crate) across: usize,
}

/// What a tensor's shape and strides decide about its kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Variant {
    shape: PatchShape,
    order: Order,
    one_pass: bool,
    one_axis: bool,
    aligned: bool,
}

impl<'a> Tiling<'a> {
    pub(crate) fn new(gpu: Launcher<'a>, work: &'a QuantizeWork<'a>, target: Target) -> Self {
        let order = if work.runs_down_columns() { Order::TransposedTiles } else { Order::Rows };
        Self::in_order(gpu, work, order, target)
    }

    fn in_order(
        gpu: Launcher<'a>,
        work: &'a QuantizeWork<'a>,
        order: Order,
        target: Target,
    ) -> Self {
        let shape = match work.scheme.block() {
            Block::Tile { rows, cols } => {
                // A matrix that is shorter than a block needs no units for the rows that it lacks.
                let needed = work.input.layout().height().next_power_of_two().max(16);
                let rows =
                    if order == Order::Rows { needed.min(rows as usize) } else { rows as usize };
                PatchShape::tile(rows, cols as usize, target)
            }
            Block::Tensor => PatchShape::row(work.pitch.min(PatchShape::STREAMING_COLS), target),
            Block::Row => PatchShape::row(work.pitch, target),
        };
        let shape = if order == Order::Rows { shape } else { shape.in_panels() };
        let across =
            if order == Order::Rows { work.pitch } else { work.pitch.next_multiple_of(TILE) }
                .div_ceil(shape.cols());
        Self { gpu, work, shape, order, across }
    }

    pub(super) fn variant(&self) -> Variant {
        let layout = self.work.input.layout();
        Variant {
            shape: self.shape,
            order: self.order,
            one_pass: self.holds_blocks(),
            one_axis: layout.shape().len() == 1,
            aligned: layout.is_aligned(RUN),
        }
    }

    fn matrices(&self) -> usize {
        self.work.input.layout().rows() / self.work.input.layout().height()
    }

    /// The patches in all.
    fn count(&self) -> usize {
        self.matrices() * self.work.input.layout().height().div_ceil(self.shape.rows) * self.across
    }

    fn tiles(&self) -> usize {
        self.matrices()
            * self.work.input.layout().height().div_ceil(TILE)
            * self.work.pitch.div_ceil(TILE)
    }

    fn target(&self) -> Target {
        self.shape.target
    }

    pub(crate) fn cubes(&self) -> usize {
        if self.order == Order::Rows {
            self.count().div_ceil(self.shape.per_cube())
        } else {
            self.tiles() * self.shape.panels()
        }
    }

    /// Whether each block is one patch, so that one pass finds its scale and writes its codes.
    pub(crate) fn holds_blocks(&self) -> bool {
        match self.work.scheme.block() {
            Block::Tile { .. } => true,
            Block::Row => self.across == 1,
            Block::Tensor => false,
        }
    }

    pub(crate) fn input(&self, tensor: &Tensor) -> Result<InputLaunch> {
        self.gpu.gpu.input(tensor, Access::best(tensor, RUN), self.target())
    }

    fn patches(&self) -> PatchesLaunch {
        PatchesLaunch::new(
            self.across,
            self.work.input.layout().height(),
            self.count(),
            self.shape,
            self.order,
            self.work.input.shape().len() == 1,
        )
    }

    pub(crate) fn new_codes(&self) -> Result<Buffer> {
        self.gpu.gpu.output(
            self.work.input.layout().rows() * self.work.pitch,
            self.work.scheme.element_format(),
        )
    }

    pub(crate) fn new_scales(&self) -> Result<Buffer> {
        self.gpu.gpu.output(self.count(), self.work.scheme.scale_format())
    }

    fn codes(&self, codes: &Buffer) -> CodesLaunch {
        let (work, format) = (self.work, self.work.scheme.element_format());
        CodesLaunch::new(
            self.gpu.gpu.words(codes, words_for(RUN, format)),
            work.input.layout().cols(),
            work.pitch,
            seed(work.seed),
            format,
        )
    }

    pub(crate) fn quantizer(
        &self,
        codes: &Buffer,
        scales: &Buffer,
        global: Option<&Tensor>,
    ) -> Result<QuantizerLaunch> {
        let global = self.gpu.gpu.global(global, self.target())?;
        let division = match (self.work.scheme.rule(), self.work.global) {
            (Some(_), _) => Division::ByPower,
            (None, None) => Division::Bounded,
            // Under a given whole-tensor scale, a block's own scale may be far too small for it.
            (None, Some(_)) => Division::Any,
        };
        Ok(QuantizerLaunch::new(
            self.patches(),
            self.codes(codes),
            self.gpu.gpu.words(scales, 1),
            global,
            self.work.scheme,
            division,
        ))
    }

    fn partial_count(&self) -> usize {
        self.cubes() * self.shape.units / self.shape.partial_team()
    }

    fn new_partials(&self) -> Result<Buffer> {
        self.gpu.gpu.output(self.partial_count(), Format::F32)
    }

    fn partials(&self, partials: &Buffer, finite_only: bool) -> PartialsLaunch {
        PartialsLaunch::new(self.gpu.gpu.words(partials, 1), self.cubes(), finite_only)
    }

    /// Reads the input once, for the amax of each cube's patches.
    fn partial_amax(&self, finite_only: bool) -> Result<Buffer> {
        let (partials, input) = (self.new_partials()?, self.input(self.work.input)?);
        let (patches, output) = (self.patches(), self.partials(&partials, finite_only));
        let (cubes, units) = (self.cubes(), self.shape.units);
        // SAFETY: the kernel keeps to the extents in its arguments, which were checked against their buffers.
        unsafe {
            launch_unchecked!(
                self.gpu.grid(cubes, units)?,
                partial_amax::PartialAmax,
                input,
                patches,
                output
            )
        }?;
        Ok(partials)
    }

    /// Reduces the partial maxima to an f32 tensor of this shape.
    fn finish(&self, partials: &Buffer, shape: Vec<usize>, purpose: AmaxUse) -> Result<Tensor> {
        let layout = Layout::dense(shape)?;
        let (groups, output) = (layout.len(), self.gpu.gpu.output(layout.len(), Format::F32)?);
        let [from, to] = [partials, &output].map(|buffer| self.gpu.gpu.words(buffer, 1));
        let (count, target) = (self.partial_count() / groups, self.target());
        // SAFETY: the kernel keeps to the extents in its arguments, which were checked against their buffers.
        unsafe {
            launch_unchecked!(self.gpu.grid(groups, FINISH_UNITS)?, finish_amax::FinishAmax, from, to, groups, count; purpose, target)
        }?;
        self.work.input.sibling(output, DType::F32, layout)
    }

    /// The whole-tensor scale, if the scheme has one.
    pub(super) fn global_scale(&self) -> Result<Option<Tensor>> {
        let scheme = self.work.scheme;
        if scheme.global().is_none() || self.work.global.is_some() {
            return Ok(self.work.global.cloned());
        }
        // Wide patches in the order of memory read faster than the scheme's own.
        let input = self.work.input.in_memory_order();
        let flat = QuantizeWork::new(&input, Scheme::FP8_TENSOR)?;
        let wide = Tiling::new(self.gpu, &flat, self.target());
        wide.finish(&wide.partial_amax(true)?, vec![], AmaxUse::Global(scheme)).map(Some)
    }

    /// The scales of blocks that span several patches.
    fn reduced_scales(&self) -> Result<Scaling> {
        let scheme = self.work.scheme;
        let scales = self.finish(
            &self.partial_amax(false)?,
            scheme.scale_shape(self.work.input.shape()),
            AmaxUse::Scale(scheme),
        )?;
        Ok(Scaling { scales, block: scheme.block(), global: None, inverted: false })
    }
}

pub(super) fn quantize(
    gpu: Launcher,
    work: &QuantizeWork,
    target: Target,
) -> Result<QuantizeBuffers> {
    let tiling = Tiling::new(gpu, work, target);
    let (cubes, units, input) = (tiling.cubes(), tiling.shape.units, tiling.input(work.input)?);
    let codes = tiling.new_codes()?;
    let partials = work.amax.then(|| tiling.new_partials()).transpose()?;
    let amax: ComptimeOptionArgs<Partials> =
        partials.as_ref().map(|partials| tiling.partials(partials, false)).into();

    let (scales, global) = if work.given.is_none() && tiling.holds_blocks() {
        use kernels::quantize as kernel;
        let (scales, global) = (tiling.new_scales()?, tiling.global_scale()?);
        let output = tiling.quantizer(&codes, &scales, global.as_ref())?;
        // SAFETY: the kernel keeps to the extents in its arguments, which were checked against their buffers.
        unsafe {
            launch_unchecked!(gpu.grid(cubes, units)?, kernel::Quantize, input, output, amax)
        }?;
        (Some(scales), global.map(|global| global.buffer().clone()))
    } else {
        let (scaling, division) = match work.given {
            Some(given) => (given.clone(), Division::Any),
            None => (tiling.reduced_scales()?, Division::Bounded),
        };
        let scales = gpu.gpu.scales(&scaling, work.input, tiling.target())?;
        let (patches, output) = (tiling.patches(), tiling.codes(&codes));
        // SAFETY: the kernel keeps to the extents in its arguments, which were checked against their buffers.
        unsafe {
            launch_unchecked!(gpu.grid(cubes, units)?, encode_with_scales::EncodeWithScales, input, patches, scales, output, amax; division)
        }?;
        (work.given.is_none().then(|| scaling.scales.buffer().clone()), None)
    };
    let amax =
        partials.map(|partials| tiling.finish(&partials, vec![], AmaxUse::Amax)).transpose()?;
    let scale_pitch = if tiling.holds_blocks() { tiling.across } else { 1 };
    Ok(QuantizeBuffers {
        codes,
        scales,
        scale_pitch,
        global,
        amax: amax.map(|amax| amax.buffer().clone()),
    })
}

pub(super) fn quantize_both(
    gpu: Launcher,
    rows: &QuantizeWork,
    columns: &QuantizeWork,
    target: Target,
) -> Result<[QuantizeBuffers; 2]> {
    use kernels::quantize_both as kernel;
    // Each way binds its input, codes, scales and any whole-tensor scale.
    if 2 * (3 + rows.scheme.global().iter().count()) > gpu.gpu.max_bindings() {
        return Ok([quantize(gpu, rows, target)?, quantize(gpu, columns, target)?]);
    }
    let (rows, columns) = (
        Tiling::in_order(gpu, rows, Order::Tiles, target),
        Tiling::in_order(gpu, columns, Order::TransposedTiles, target),
    );
    let global = rows.global_scale()?;
    let outputs = |tiling: &Tiling| -> Result<_> {
        let (codes, scales) = (tiling.new_codes()?, tiling.new_scales()?);
        let quantizer = tiling.quantizer(&codes, &scales, global.as_ref())?;
        let global = global.as_ref().map(|global| global.buffer().clone());
        Ok((
            quantizer,
            QuantizeBuffers {
                codes,
                scales: Some(scales),
                scale_pitch: tiling.across,
                global,
                amax: None,
            },
        ))
    };
    let ((along, first), (down, second)) = (outputs(&rows)?, outputs(&columns)?);
    let (input, turned) = (rows.input(rows.work.input)?, columns.input(columns.work.input)?);
    // SAFETY: the kernel keeps to the extents in its arguments, which were checked against their buffers.
    unsafe {
        launch_unchecked!(
            gpu.grid(rows.tiles(), rows.shape.units)?,
            kernel::QuantizeBoth,
            input,
            turned,
            along,
            down
        )
    }?;
    Ok([first, second])
}

arguments!(ReadOnly: PatchesLaunch => Patches);
arguments!(ReadWrite:
    CodesLaunch => Codes,
    QuantizerLaunch => Quantizer,
    PartialsLaunch => Partials,
    ComptimeOptionArgs<Partials> => ComptimeOption<Partials>,
);
