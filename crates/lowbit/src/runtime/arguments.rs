//! Tensors as kernel arguments.

use super::Runs;
use crate::error::{Result, shape_error};
use crate::gpu::{Gpu, handle};
use crate::memory::Buffer;
use crate::tensor::{Layout, Scaling, Tensor, packed_size};
use cubecl::prelude::*;
use lowbit_formats::random;
use lowbit_kernels::isa::Target;
use lowbit_kernels::packing::words_for;
use lowbit_kernels::rounding::{Seed, SeedLaunch};
use lowbit_kernels::{
    Axis, AxisLaunch, Input, InputLaunch, Placement, PlacementLaunch, ScalesLaunch, Width, WordsArg,
};

/// How a kernel reads a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Access {
    /// Value by value.
    Gather,
    /// In pieces of this many values, which the layout and the buffer must allow.
    Pieces(usize),
}

impl Access {
    /// Pieces of `len` where the layout allows them.
    pub(crate) fn best(tensor: &Tensor, len: usize) -> Self {
        if tensor.layout().is_aligned(len) { Self::Pieces(len) } else { Self::Gather }
    }
}

impl Runs {
    /// Whether a plan may rely on a layout being aligned to `len` values.
    pub(crate) fn is_aligned(self, layout: &Layout, len: usize) -> bool {
        if self == Self::Once { layout.is_aligned(len) } else { layout.stays_aligned(len) }
    }
}

/// Whether a layout is one dense row that can be read in pieces of `len`. The last piece may run
/// past the row's end, but not past the buffer's.
pub(crate) fn is_one_row(tensor: &Tensor, layout: &Layout, len: usize) -> bool {
    let end = layout.offset() + layout.cols().next_multiple_of(len);
    layout.rows() == 1
        && layout.col_stride() == 1
        && layout.offset().is_multiple_of(len)
        && packed_size(end, tensor.dtype()) <= tensor.buffer().size()
}

/// How a kernel finds the rows that it writes.
#[derive(Clone, Copy)]
pub(crate) enum Rows {
    /// It fills so many values from the start of the buffer, whatever the layout says.
    FromStart(usize),
    /// By the layout.
    Placed,
}

impl Rows {
    pub(crate) fn new(placed: bool, values: usize) -> Self {
        if placed { Self::Placed } else { Self::FromStart(values) }
    }
}

/// What a kernel needs to write a tensor.
pub(crate) struct Destination {
    pub words: WordsArg,
    pub placement: ComptimeOptionArgs<Placement>,
}

pub(crate) fn axes(axes: &[(usize, usize)]) -> SequenceArg<Axis> {
    axes.iter().map(|&(size, stride)| AxisLaunch::new(size, stride)).collect()
}

pub(crate) fn seed(seed: Option<u64>) -> ComptimeOptionArgs<Seed> {
    seed.map(|seed| random::keys(seed, 0))
        .map(|[first, second]| SeedLaunch::new(first, second))
        .into()
}

impl Gpu {
    /// A buffer that a kernel accesses in pieces of so many words.
    pub(crate) fn words(&self, buffer: &Buffer, piece: usize) -> WordsArg {
        WordsArg { handle: handle(buffer), width: Width::widest(piece, self.target) }
    }

    pub(crate) fn input(
        &self,
        tensor: &Tensor,
        access: Access,
        target: Target,
    ) -> Result<InputLaunch> {
        let (layout, format) = (tensor.layout(), tensor.format());
        self.check_values(layout.end().max(layout.len()))?;
        let (aligned, width) = match access {
            Access::Gather => (false, 1),
            Access::Pieces(len) if layout.is_aligned(len) || is_one_row(tensor, layout, len) => {
                (true, words_for(len, format))
            }
            Access::Pieces(len) => return Err(layout.misaligned(len)),
        };
        let (words, rows) = (self.words(tensor.buffer(), width), axes(&layout.merged_row_axes()));
        Ok(InputLaunch::new(
            words,
            layout.offset(),
            rows,
            layout.cols(),
            layout.col_stride(),
            format,
            aligned,
            target,
        ))
    }

    /// A tensor that a kernel writes in pieces of `len` values. It refuses one that they would not fit.
    pub(crate) fn destination(
        &self,
        tensor: &Tensor,
        len: usize,
        rows: Rows,
    ) -> Result<Destination> {
        let layout = tensor.layout();
        let placement = match rows {
            Rows::FromStart(values) => {
                if layout.offset() > 0
                    || packed_size(values, tensor.dtype()) > tensor.buffer().size()
                {
                    return Err(shape_error!(
                        "{tensor:?} has no room for a kernel's {values} values"
                    ));
                }
                None
            }
            Rows::Placed if layout.is_aligned(len) => {
                self.check_values(layout.padded_end())?;
                Some(PlacementLaunch::new(layout.offset(), axes(&layout.merged_row_axes())))
            }
            Rows::Placed => return Err(layout.misaligned(len)),
        };
        let words = self.words(tensor.buffer(), words_for(len, tensor.format()));
        Ok(Destination { words, placement: placement.into() })
    }

    pub(crate) fn global(
        &self,
        global: Option<&Tensor>,
        target: Target,
    ) -> Result<ComptimeOptionArgs<Input>> {
        Ok(global.map(|global| self.input(global, Access::Gather, target)).transpose()?.into())
    }

    /// The scales of `codes`.
    pub(crate) fn scales(
        &self,
        scaling: &Scaling,
        codes: &Tensor,
        target: Target,
    ) -> Result<ScalesLaunch> {
        let (global, convention) =
            scaling.global.as_ref().map(|(global, convention)| (global, *convention)).unzip();
        let stored = self.input(&scaling.scales, Access::Gather, target)?;
        Ok(ScalesLaunch::new(
            stored,
            self.global(global, target)?,
            codes.layout().height(),
            scaling.block,
            convention,
            scaling.inverted,
        ))
    }
}
