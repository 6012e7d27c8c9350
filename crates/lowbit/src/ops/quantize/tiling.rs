//! How a tensor is cut into patches for the quantizing kernels, and the arguments that say so.

use super::QuantizeOp;
use crate::error::Result;
use crate::gpu::{Gpu, arguments};
use crate::runtime::arguments::{Rows, seed};
use crate::runtime::{Access, Runs};
use crate::tensor::{Hadamard, Layout, Tensor};
use lowbit_formats::{Block, Scheme};
use lowbit_kernels::InputLaunch;
use lowbit_kernels::isa::{Target, arithmetic::Division};
use lowbit_kernels::packing::RUN;
use lowbit_kernels::quantize::*;

/// How the kernels of one plan find their rows.
#[derive(Clone, Copy)]
pub(crate) struct Addressing {
    pub runs: Runs,
    /// Whether the input is taken as one long row.
    pub flat: bool,
    /// Whether they follow the outputs' layouts. If not, those are new and compact.
    pub placed: bool,
}

impl Addressing {
    /// One run into new, compact outputs.
    pub(crate) const COMPACT: Self = Self { runs: Runs::Once, flat: false, placed: false };
}

/// What a tensor's shape and strides decide about its kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Variant {
    shape: PatchShape,
    order: Order,
    one_pass: bool,
    one_axis: bool,
    access: Access,
    placed: bool,
}

/// A tensor's patches.
#[derive(Clone, Copy)]
pub(crate) struct Tiling {
    scheme: Scheme,
    seed: Option<u64>,
    hadamard: Option<Hadamard>,
    variant: Variant,
    /// The patches in a row of patches.
    across: usize,
    rows: usize,
    /// The rows of each matrix.
    height: usize,
    cols: usize,
    pitch: usize,
}

/// Whether one kernel quantizes both ways. Each way binds its input, codes, scales and any
/// whole-tensor scale.
pub(super) fn fuses(op: &QuantizeOp, gpu: &Gpu) -> bool {
    op.shares_tiles() && 2 * (3 + op.scheme.global().iter().count()) <= gpu.max_bindings()
}

/// The order of the patches of the first or second way, whose input has this layout.
pub(super) fn order(op: &QuantizeOp, way: usize, input: &Layout, gpu: &Gpu) -> Order {
    match op.scheme.block() {
        _ if fuses(op, gpu) => [Order::Tiles, Order::TransposedTiles][way],
        Block::Tile { .. } if input.is_transposed() => Order::TransposedTiles,
        _ => Order::Rows,
    }
}

/// The columns that patches cover, in rows of `pitch`.
pub(super) fn covered(pitch: usize, order: Order) -> usize {
    if order == Order::Rows { pitch } else { pitch.next_multiple_of(TILE) }
}

impl Tiling {
    /// The patches of an operation that quantizes one way.
    pub(crate) fn one_way(op: &QuantizeOp, input: &Layout, gpu: &Gpu, target: Target) -> Self {
        Self::new(op, input, order(op, 0, input, gpu), Addressing::COMPACT, target)
    }

    pub(super) fn new(
        op: &QuantizeOp,
        input: &Layout,
        order: Order,
        addressing: Addressing,
        target: Target,
    ) -> Self {
        let aligned = addressing.runs.is_aligned(input, RUN);
        let input = if addressing.flat { &input.flattened() } else { input };
        let (block, pitch, placed) = (op.scheme.block(), op.pitch(input.cols()), addressing.placed);
        let shape = match block {
            Block::Tile { rows, cols } => {
                // A matrix that is shorter than a block needs no units for the rows that it lacks.
                let needed = input.height().next_power_of_two().max(16);
                let rows =
                    if order == Order::Rows { needed.min(rows as usize) } else { rows as usize };
                PatchShape::tile(rows, cols as usize, target)
            }
            Block::Tensor => PatchShape::row(pitch.min(PatchShape::STREAMING_COLS), target),
            Block::Row => PatchShape::row(pitch, target),
        };
        let shape = if order == Order::Rows { shape } else { shape.in_panels() };
        // Adjacent patches write a word of scales together, so placed rows have whole words of them.
        let in_a_word = if placed { 32 / op.scheme.scale_dtype().bits() as usize } else { 1 };
        let across = covered(pitch, order).div_ceil(shape.cols()).next_multiple_of(in_a_word);
        let variant = Variant {
            shape,
            order,
            one_pass: matches!(block, Block::Tile { .. }) || block == Block::Row && across == 1,
            one_axis: input.shape().len() == 1,
            access: if aligned { Access::Pieces(RUN) } else { Access::Gather },
            placed,
        };
        let (rows, height, cols) = (input.rows(), input.height(), input.cols());
        let QuantizeOp { scheme, seed, hadamard, .. } = *op;
        Self { scheme, seed, hadamard, variant, across, rows, height, cols, pitch }
    }

    pub(super) fn variant(&self) -> Variant {
        self.variant
    }

    pub(crate) fn shape(&self) -> PatchShape {
        self.variant.shape
    }

    pub(super) fn target(&self) -> Target {
        self.shape().target
    }

    pub(super) fn is_placed(&self) -> bool {
        self.variant.placed
    }

    /// Whether each block is one patch, so that one pass finds its scale and writes its codes.
    pub(crate) fn holds_blocks(&self) -> bool {
        self.variant.one_pass
    }

    /// The patches in all.
    fn count(&self) -> usize {
        self.rows / self.height * self.height.div_ceil(self.shape().rows) * self.across
    }

    pub(super) fn tiles(&self) -> usize {
        self.rows / self.height * self.height.div_ceil(TILE) * self.pitch.div_ceil(TILE)
    }

    pub(crate) fn cubes(&self) -> usize {
        match self.variant.order {
            Order::Rows => self.count().div_ceil(self.shape().per_cube()),
            _ => self.tiles() * self.shape().panels(),
        }
    }

    pub(super) fn input(&self, gpu: &Gpu, tensor: &Tensor) -> Result<InputLaunch> {
        gpu.input(tensor, self.variant.access, self.target())
    }

    pub(super) fn patches(&self) -> Result<PatchesLaunch> {
        let Variant { shape, order, one_axis, .. } = self.variant;
        let rotation = self.hadamard.map(Hadamard::argument).transpose()?.into();
        Ok(PatchesLaunch::new(
            self.across,
            self.height,
            self.count(),
            rotation,
            shape,
            order,
            one_axis,
        ))
    }

    pub(super) fn codes(&self, gpu: &Gpu, codes: &Tensor) -> Result<CodesLaunch> {
        let codes =
            gpu.destination(codes, RUN, Rows::new(self.is_placed(), self.rows * self.pitch))?;
        let (seed, format) = (seed(self.seed), self.scheme.element_format());
        Ok(CodesLaunch::new(codes.words, self.cols, self.pitch, codes.placement, seed, format))
    }

    /// `global` is a whole-tensor scale, with whether it came from these very values.
    pub(crate) fn quantizer(
        &self,
        gpu: &Gpu,
        codes: &Tensor,
        scales: &Tensor,
        global: Option<(&Tensor, bool)>,
    ) -> Result<QuantizerLaunch> {
        let division = match (self.scheme.rule(), global) {
            (Some(_), _) => Division::ByPower,
            // Under another tensor's scale, a block's own scale may be far too small for it.
            (None, Some((_, false))) => Division::Any,
            (None, _) => Division::Bounded,
        };
        let in_a_word = 32 / scales.dtype().bits() as usize;
        let rows = Rows::new(self.is_placed(), self.count().next_multiple_of(in_a_word));
        let scales = gpu.destination(scales, in_a_word, rows)?;
        Ok(QuantizerLaunch::new(
            self.patches()?,
            self.codes(gpu, codes)?,
            scales.words,
            scales.placement,
            gpu.global(global.map(|(global, _)| global), self.target())?,
            self.scheme,
            division,
        ))
    }
}

arguments!(ReadOnly: PatchesLaunch => Patches);
arguments!(ReadWrite: CodesLaunch => Codes, QuantizerLaunch => Quantizer);
