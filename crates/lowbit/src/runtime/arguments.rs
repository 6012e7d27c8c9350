//! Tensors as kernel arguments.

use crate::error::Result;
use crate::gpu::{Gpu, handle};
use crate::memory::Buffer;
use crate::tensor::{Scaling, Tensor};
use cubecl::prelude::*;
use lowbit_formats::random;
use lowbit_kernels::isa::Target;
use lowbit_kernels::packing::words_for;
use lowbit_kernels::rounding::{Seed, SeedLaunch};
use lowbit_kernels::{Axis, AxisLaunch, Input, InputLaunch, ScalesLaunch, Width, WordsArg};

/// How a kernel reads a tensor.
#[derive(Clone, Copy)]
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
            Access::Pieces(len) => (true, words_for(len, format)),
        };
        let (words, rows) = (self.words(tensor.buffer(), width), axes(&layout.row_axes()));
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
