//! Choosing a product's kernel, tile and slices, from its shape and the target.

use super::Gpu;
use crate::Result;
use crate::backend::{Factor, MatmulPath, MatmulWork};
use lowbit_formats::{Block, DType};
use lowbit_kernels::isa::Target;
use lowbit_kernels::matmul::{InnerScales, OperandType, StreamedPlan, TensorPlan, TiledPlan};
use lowbit_kernels::packing::{RUN, word_group};

/// Slices of K start on a multiple of every stage depth and block width.
const SLICE_STEP: usize = 256;
/// K is not split for speed into slices shorter than this.
const SHORTEST_SLICE: usize = 512;
/// Keeps the loop over slices, and its rounding error, short.
const MAX_SLICES: usize = 1 << 15;
/// The multiprocessors assumed of a GPU that does not say.
const USUAL_MULTIPROCESSORS: usize = 32;

#[derive(Clone, Copy)]
pub(super) enum Kernel {
    Streamed(StreamedPlan),
    Tiled(TiledPlan),
    Tensor(TensorPlan),
}

pub(super) struct Plan {
    pub kernel: Kernel,
    pub target: Target,
    /// The tiles of all batches.
    pub tiles: usize,
    pub slice_len: usize,
    pub slices: usize,
    decodes: bool,
}

fn operand_type(factor: &Factor) -> OperandType {
    let scales = match factor.inner.as_ref().map(|inner| (inner.scales.dtype(), inner.block)) {
        Some((DType::E8M0 | DType::E4M3, Block::Tile { cols, .. })) => {
            InnerScales::Short(cols as usize)
        }
        Some((_, Block::Tile { cols, .. })) => InnerScales::Long(cols as usize),
        _ => InnerScales::None,
    };
    OperandType { format: factor.codes.format(), scales }
}

impl Kernel {
    fn choose(gpu: &Gpu, work: &MatmulWork, target: Target) -> Self {
        let (x, w, m) = (operand_type(&work.x), operand_type(&work.w), work.m);
        if target.on_cpu() {
            // Loads cost far more than sums, so each unit takes a large tile, and no barriers.
            let len = word_group(x.format).max(word_group(w.format)).max(4);
            let rows = m.next_power_of_two().min(16);
            let cols = if rows < 4 { 4 } else { 8 };
            return Self::Streamed(StreamedPlan { rows, cols, len, team: 1, units: 32, target });
        }
        let tensor = TensorPlan::new(x, w, m, target).filter(|_| gpu.trusts(x, w));
        match (m, tensor) {
            (_, Some(plan)) => Self::Tensor(plan),
            (..=16, _) => {
                let rows = m.next_power_of_two().min(4);
                Self::Streamed(StreamedPlan {
                    rows,
                    cols: 4,
                    len: RUN,
                    team: 32,
                    units: 128,
                    target,
                })
            }
            (..=64, _) => Self::Tiled(TiledPlan { tile_m: m.next_power_of_two(), tile_n: 64 }),
            _ => Self::Tiled(TiledPlan { tile_m: 128, tile_n: 128 }),
        }
    }

    fn tile(self) -> (usize, usize) {
        match self {
            Self::Streamed(plan) => (plan.rows, plan.tile_n()),
            Self::Tiled(plan) => (plan.tile_m, plan.tile_n),
            Self::Tensor(plan) => plan.tile(),
        }
    }

    /// The values along K of one pass of the main loop, and the iterations that it takes.
    fn step(self) -> (usize, usize) {
        match self {
            Self::Streamed(plan) => (plan.team * plan.len, 1),
            Self::Tiled(_) => (RUN, 2 + RUN / 4),
            Self::Tensor(plan) => (plan.depth, plan.stage_iterations()),
        }
    }
}

impl Plan {
    pub(super) fn new(gpu: &Gpu, work: &MatmulWork) -> Result<Self> {
        let formats = [
            work.x.codes.format(),
            work.w.codes.format(),
            work.output.format().unwrap_or(work.x.codes.format()),
        ];
        let target = gpu.target_for(&formats);
        let kernel = Kernel::choose(gpu, work, target);
        let ((rows, cols), (step, iterations)) = (kernel.tile(), kernel.step());
        let tiles = work.batches * work.m.div_ceil(rows) * work.n.div_ceil(cols);

        // K is split to give every multiprocessor work, and to keep within the loop limit.
        let reported = gpu
            .client()
            .and_then(|client| client.properties().hardware.num_streaming_multiprocessors);
        let multiprocessors = if target.on_cpu() {
            1
        } else {
            reported.map_or(USUAL_MULTIPROCESSORS, |count| count as usize)
        };
        let for_speed = work
            .k
            .div_ceil((2 * multiprocessors / tiles).max(1))
            .max(SHORTEST_SLICE)
            .next_multiple_of(SLICE_STEP);
        let longest =
            (target.max_iterations() / iterations).saturating_mul(step) / SLICE_STEP * SLICE_STEP;
        let slice_len = for_speed.min(longest);
        let slices = work.k.div_ceil(slice_len);
        if slices > MAX_SLICES {
            return Err(gpu.too_large("values along K", work.k, (MAX_SLICES * slice_len) as u128));
        }
        let decodes = match kernel {
            Kernel::Tensor(plan) => plan.decodes(),
            _ => formats[..2].iter().any(|format| format.bits() < 32),
        };
        Ok(Self { kernel, target, tiles, slice_len, slices, decodes })
    }

    pub(super) fn path(&self) -> MatmulPath {
        let (kernel, instruction) = match self.kernel {
            Kernel::Streamed(_) => ("streamed", "f32 fma".to_owned()),
            Kernel::Tiled(_) => ("tiled", "f32 fma".to_owned()),
            Kernel::Tensor(plan) => ("tensor", plan.mma.to_string()),
        };
        let short_accumulator =
            matches!(self.kernel, Kernel::Tensor(plan) if plan.mma.short_accumulator);
        MatmulPath {
            kernel,
            instruction,
            decodes: self.decodes,
            short_accumulator,
            tile: self.kernel.tile(),
            slices: self.slices,
        }
    }
}
