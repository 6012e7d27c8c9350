//! Tensors as the views that kernels take.

use super::{Access, Grid, Launcher};
use crate::error::{Error, Result, shape_error};
use crate::gpu::{arguments, handle};
use crate::tensor::{Layout, Operand, Output, Scaling, Spec, Tensor, check_rows_writable};
use cubecl::prelude::ComptimeOptionArgs;
use lowbit_formats::{Block, DType, Format, Global, Overflow, Scheme};
use lowbit_kernels::isa::Target;
use lowbit_kernels::packing::{RUN, word_group, words_for};
use lowbit_kernels::tile::Tiling;
use lowbit_kernels::view::*;
use lowbit_kernels::{InputLaunch, Scales, ScalesLaunch, Width, WordsArg};

/// The longest block that one unit is asked to hold in registers.
const LONGEST_BLOCK: usize = 256;
/// The units of a cube in which each unit takes a run.
const RUN_UNITS: usize = 128;

arguments!(ReadOnly: AnyViewLaunch => AnyView, IntViewLaunch => IntView);
arguments!(ReadWrite: AnyViewMutLaunch => AnyViewMut, IntViewMutLaunch => IntViewMut);

/// How a kernel means to write a view.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Writing {
    multiple: Option<usize>,
    in_parts: bool,
    overflow: Option<Overflow>,
}

impl Writing {
    /// One value at a time. Narrow values share words, so each takes two atomic operations.
    pub const BY_VALUE: Self = Self::multiples_of(1);

    /// In runs of 16 values with [`AnyViewMut::write_part`], so that a team can share a block of any
    /// length.
    pub const IN_PARTS: Self = Self { in_parts: true, ..Self::multiples_of(RUN) };

    /// In runs whose lengths are multiples of `len`: 1, 2, 4, 8 or 16. Longer ones are faster. By
    /// default it is the values in 16 bytes, or 16 if that is fewer. A quantized view whose scales
    /// are written takes whole blocks, whatever this says.
    pub const fn multiples_of(len: usize) -> Self {
        Self { multiple: Some(len), in_parts: false, overflow: None }
    }

    /// Chooses what becomes of a value that is out of range. By default, plain FP8, FP6 and FP4
    /// saturate, as in a cast (FP6 and FP4 always do), and wider types give infinity. A value that a given scale cannot
    /// reach gives NaN.
    pub const fn overflow(self, overflow: Overflow) -> Self {
        Self { overflow: Some(overflow), ..self }
    }
}

/// The columns that share a scale, unless a whole row does.
fn scale_width(block: Block, cols: usize) -> Option<usize> {
    match block {
        Block::Tile { cols: width, .. } if (width as usize) < cols => Some(width as usize),
        _ => None,
    }
}

/// The length of the blocks whose scales each write chooses. `None` if scales span rows, and so stay.
fn written_block(scheme: Scheme, cols: usize) -> Option<usize> {
    scheme
        .block()
        .is_within_a_row()
        .then(|| scale_width(scheme.block(), cols).unwrap_or(cols.max(1).next_multiple_of(RUN)))
}

/// The length of the runs that a view of such a tensor is cut into.
pub(crate) fn run_len(scheme: Option<Scheme>, cols: usize) -> usize {
    scheme.and_then(|scheme| written_block(scheme, cols)).unwrap_or(RUN)
}

fn view_type(codes: DType, cols: usize, scales: Option<(Scheme, DType)>) -> Result<ViewType> {
    let format = |role, found: DType| {
        found.format().ok_or(Error::Type { role, expected: "a float type", found })
    };
    let scales = scales.map(|(scheme, dtype)| {
        let (width, global) = (scale_width(scheme.block(), cols), scheme.global().is_some());
        format("scales", dtype).map(|format| ScaleType { format, width, global })
    });
    // E8M0 has no zero for a view to give outside the tensor.
    let signed = codes.format().filter(|format| format.is_signed());
    let refusal = Error::Type { role: "a view", expected: "a signed float type", found: codes };
    Ok(ViewType { format: signed.ok_or(refusal)?, scales: scales.transpose()? })
}

impl Spec {
    /// What a kernel is compiled to know of a view of such a tensor.
    ///
    /// # Errors
    /// If it is not of a signed float type.
    pub fn view_type(&self) -> Result<ViewType> {
        let scales = self.scheme().zip(self.scales().map(Spec::dtype));
        view_type(self.dtype(), self.layout().cols(), scales)
    }
}

impl Operand<'_> {
    fn view_type(self) -> Result<ViewType> {
        let scales = self.scheme().zip(self.scales().map(Tensor::dtype));
        view_type(self.dtype(), self.layout().cols(), scales)
    }
}

/// The most values, up to `multiple`, that one store can hold without touching any others.
fn stored_together(layout: &Layout, format: Format, multiple: usize) -> Option<usize> {
    let word = word_group(format);
    let mut lengths = [16, 8, 4, 2].into_iter().filter(|&len| len >= word);
    let aligned = lengths.find(|&len| multiple.is_multiple_of(len) && layout.is_aligned(len));
    aligned.or((word == 1).then_some(1))
}

impl<'a> Launcher<'a> {
    /// An [`AnyView`] of a plain or quantized tensor, with any strides, for a kernel that is built
    /// for `target`.
    ///
    /// # Errors
    /// If it is on another device, is not of a signed float type, or has over 2^31 values.
    pub fn any_view(&self, operand: Operand, target: Target) -> Result<AnyViewLaunch> {
        self.view_with(operand, operand.scaling(), operand.view_type()?, target)
    }

    /// [`Launcher::any_view`] with any whole-tensor scale left out, and that scale by itself. A
    /// kernel can then apply it once to each result.
    ///
    /// # Errors
    /// As [`Launcher::any_view`].
    pub fn any_view_and_global_scale(
        &self,
        operand: Operand,
        target: Target,
    ) -> Result<(AnyViewLaunch, ComptimeOptionArgs<Scales>)> {
        let Some(scaling @ Scaling { global: Some((global, convention)), .. }) = operand.scaling()
        else {
            return Ok((self.any_view(operand, target)?, None.into()));
        };
        let local = Scaling { global: None, scales: scaling.scales.clone(), ..*scaling };
        let kind = operand.view_type()?.without_global();
        let view = self.view_with(operand, Some(&local), kind, target)?;
        let (stored, divides) =
            (self.gpu.input(global, Access::Gather, target)?, *convention == Global::Divides);
        let global = ScalesLaunch::new(stored, None.into(), 1, Block::Tensor, None, divides);
        Ok((view, Some(global).into()))
    }

    fn view_with(
        &self,
        operand: Operand,
        scaling: Option<&Scaling>,
        kind: ViewType,
        target: Target,
    ) -> Result<AnyViewLaunch> {
        self.device.check_same(operand.device())?;
        let (codes, layout) = (operand.codes(), operand.layout());
        let scales = scaling.map(|scaling| self.gpu.scales(scaling, codes, target)).transpose()?;
        let input = self.gpu.input(codes, Access::best(codes, RUN), target)?;
        Ok(AnyViewLaunch::new(input, scales.into(), layout.rows(), layout.cols(), kind))
    }

    /// An [`AnyViewMut`] of a plain or quantized tensor, with any strides, for a kernel that is built
    /// for `target`.
    ///
    /// Scales that lie within a row are chosen and written with their codes. Scales that span rows
    /// stay as they are: those of `fp8-tensor` and `fp8-block`, and the whole-tensor scale of `nvfp4`.
    ///
    /// # Errors
    /// As [`Launcher::any_view`]. Also [`Error::Scales`] if one scale spans a row of over 256 values,
    /// which takes [`Writing::IN_PARTS`], or if a value past a scale's reach could only saturate.
    pub fn any_view_mut(
        &self,
        output: &mut Output,
        writing: Writing,
        target: Target,
    ) -> Result<AnyViewMutLaunch> {
        output.claim()?;
        let operand = output.as_operand();
        self.device.check_same(operand.device())?;
        let (codes, layout, kind) = (operand.codes(), operand.layout(), operand.view_type()?);
        let writes = writes(operand, kind.format, writing)?;
        let width = writes.stored_together.map_or(Width::ATOMIC, |len| {
            Width::widest(words_for(len, kind.format), self.gpu.target)
        });
        let aligned = writes.stored_together.is_some() && layout.is_aligned(RUN);
        let input = self.writable(codes, width, aligned, target)?;
        let scales = operand.scaling().map(|scaling| {
            let mut scales = self.gpu.scales(scaling, codes, target)?;
            if writes.new_scales.is_some() && scaling.scales.dtype().bits() < 32 {
                scales.stored = self.writable(&scaling.scales, Width::ATOMIC, false, target)?;
            }
            Ok::<_, Error>(scales)
        });
        let scales = scales.transpose()?.into();
        let view = AnyViewLaunch::new(input, scales, layout.rows(), layout.cols(), kind);
        Ok(AnyViewMutLaunch::new(view, writes))
    }

    fn writable(
        &self,
        tensor: &Tensor,
        width: Width,
        aligned: bool,
        target: Target,
    ) -> Result<InputLaunch> {
        let mut input = self.gpu.input(tensor, Access::Gather, target)?;
        (input.words, input.aligned) =
            (WordsArg { handle: handle(tensor.buffer()), width }, aligned);
        Ok(input)
    }

    /// An [`IntView`] of a tensor of `u32` or `u8`, with any strides.
    ///
    /// # Errors
    /// If it is on another device, is of another type, or has over 2^31 values.
    pub fn int_view<'b>(&self, operand: impl Into<Operand<'b>>) -> Result<IntViewLaunch> {
        let tensor = operand.into().codes();
        self.device.check_same(tensor.device())?;
        let (found, layout) = (tensor.dtype(), tensor.layout());
        if found.format().is_some() {
            return Err(Error::Type { role: "a view of integers", expected: "u32 or u8", found });
        }
        let codes = self.gpu.input(tensor, Access::Gather, self.gpu.target)?;
        Ok(IntViewLaunch::new(codes, layout.rows(), layout.cols()))
    }

    /// An [`IntViewMut`] of a tensor of `u32`, with any strides.
    ///
    /// # Errors
    /// As [`Launcher::int_view`].
    pub fn int_view_mut(&self, output: &mut Output) -> Result<IntViewMutLaunch> {
        output.claim()?;
        match output.dtype() {
            DType::U32 => Ok(IntViewMutLaunch::new(self.int_view(output.as_operand())?)),
            found => Err(Error::Type { role: "integers that are written", expected: "u32", found }),
        }
    }

    /// A unit for each run that [`AnyViewMut::run`] gives of a tensor, numbered by `ABSOLUTE_POS`.
    ///
    /// # Errors
    /// If that is more cubes than the device can launch.
    pub fn grid_of_runs<'b>(&self, output: impl Into<Operand<'b>>) -> Result<Grid<'a>> {
        let output: Operand = output.into();
        let (rows, cols) = (output.layout().rows(), output.layout().cols());
        let runs = rows * cols.div_ceil(run_len(output.scheme(), cols));
        self.grid(runs.div_ceil(RUN_UNITS), RUN_UNITS)
    }

    /// A cube for each tile that [`AnyViewMut::tile_of_cube`] gives of a tensor.
    ///
    /// # Errors
    /// If that is more cubes than the device can launch.
    pub fn grid_of_tiles<'b>(
        &self,
        output: impl Into<Operand<'b>>,
        tiling: Tiling,
        cols: usize,
    ) -> Result<Grid<'a>> {
        let layout = output.into().layout();
        let tiles = layout.rows().div_ceil(tiling.rows()) * layout.cols().div_ceil(cols.max(1));
        self.grid(tiles, tiling.units())
    }

    /// The most buffers that one kernel may take. WebGPU promises only seven. A view takes one, and
    /// one more for each level of its scales.
    pub fn max_buffers(&self) -> usize {
        self.gpu.max_bindings()
    }

    /// How many multiprocessors there are to keep busy, or a usual number if the device does not say.
    pub fn multiprocessors(&self) -> usize {
        self.gpu.multiprocessors()
    }
}

fn writes(output: Operand, format: Format, writing: Writing) -> Result<Writes> {
    let (scheme, cols) = (output.scheme(), output.layout().cols());
    let asked = writing.multiple.unwrap_or(RUN.min(4 * word_group(format)));
    if !asked.is_power_of_two() || asked > RUN {
        return Err(shape_error!(
            "a view is written in multiples of 1, 2, 4, 8 or 16, not {asked}"
        ));
    }
    let block = scheme.and_then(|scheme| written_block(scheme, cols));
    let saturates = scheme.is_none() && format.is_narrow();
    let overflow = writing.overflow.unwrap_or(if saturates {
        Overflow::Saturate
    } else {
        Overflow::NonFinite
    });
    let in_parts = writing.in_parts && block.is_some();
    if let (Some(scheme), Some(scales)) = (scheme, output.scales()) {
        check_rows_writable(scheme, scales.dtype(), overflow)?;
        if !in_parts && block.is_some_and(|len| len > LONGEST_BLOCK) {
            return Err(Error::Scales(format!(
                "{scheme} cannot be written through a view: one unit writes a whole block, and its rows are longer than {LONGEST_BLOCK}: use `Writing::IN_PARTS` or a `Fusion`"
            )));
        }
    }
    let multiple = block.filter(|_| !in_parts).unwrap_or(asked);
    Ok(Writes {
        multiple,
        stored_together: stored_together(output.layout(), format, multiple),
        run: run_len(scheme, cols),
        new_scales: block.and(scheme),
        in_parts,
        overflow,
    })
}
