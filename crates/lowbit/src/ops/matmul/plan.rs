//! Choosing a product's kernel, tile and slices, from its shape and the target.
//!
//! M counts only by its power of two up to 256, so a handful of kernels serve every M.

use super::MatmulPath;
use super::launch::byte_matrix;
use super::problem::{OperandShape, Problem};
use crate::error::{Error, Result};
use crate::gpu::Gpu;
use crate::tensor::storage_format;
use lowbit_formats::{Block, DType};
use lowbit_kernels::isa::Target;
use lowbit_kernels::ops::matmul::{StreamedPlan, TiledPlan};
use lowbit_kernels::packing::{RUN, word_group};
use lowbit_kernels::tile::ring::WgmmaPlan;
use lowbit_kernels::tile::{BlockScales, OperandType, PipelinePlan, Request};

/// Slices of K start on a multiple of every stage depth and block width.
const SLICE_STEP: usize = 256;
/// K is not split for speed into slices shorter than this.
const SHORTEST_SLICE: usize = 512;
/// Keeps the loop over slices, and its rounding error, short.
const MAX_SLICES: usize = 1 << 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kernel {
    Streamed(StreamedPlan),
    Tiled(TiledPlan),
    Mma(PipelinePlan),
    Wgmma(WgmmaPlan),
}

pub(super) struct Plan {
    pub kernel: Kernel,
    pub request: Request,
    /// The tiles of all batches. With groups, as many as any sizes could need.
    pub tiles: usize,
    pub slice_len: usize,
    pub slices: usize,
    pub multiprocessors: usize,
}

fn operand_type(operand: &OperandShape) -> OperandType {
    let (scales, scale_rows) =
        match operand.types.scales.zip(operand.types.scheme.map(|scheme| scheme.block())) {
            Some((DType::E8M0 | DType::E4M3, Block::Tile { cols, .. })) => {
                (BlockScales::Folded(cols as usize), 1)
            }
            Some((_, Block::Tile { rows, cols })) => {
                (BlockScales::Promoted(cols as usize), rows as usize)
            }
            _ => (BlockScales::None, 1),
        };
    OperandType { format: storage_format(operand.types.dtype), scales, scale_rows }
}

impl Problem {
    /// What the kernels' planners are told.
    pub(super) fn request(&self, gpu: &Gpu, target: Target) -> Request {
        Request {
            x: operand_type(&self.x),
            w: operand_type(&self.w),
            m: self.m.div_ceil(self.groups.unwrap_or(1)),
            fast_accumulation: self.fast_accumulation,
            tuning: gpu.tuning,
            target,
        }
    }
}

impl Kernel {
    /// The kernels on matrix instructions that take this product, fastest first.
    fn on_matrix_units(problem: &Problem, request: Request) -> impl Iterator<Item = Self> {
        // With few rows the product is bound by memory, and a warpgroup's tile would be mostly empty.
        let suits = request.m > 64
            && byte_matrix(&problem.x.layout, problem.x.types.dtype).is_some()
            && byte_matrix(&problem.w.layout, problem.w.types.dtype).is_some();
        let specialised = suits.then(|| WgmmaPlan::new(&request)).flatten();
        let quantizes = problem.quantized.is_some();
        let specialised = specialised
            .map(|plan| Self::Wgmma(if quantizes { plan.with_room_for_exchange() } else { plan }));
        let tensor = std::iter::once_with(move || PipelinePlan::new(&request).map(Self::Mma));
        specialised.into_iter().chain(tensor.flatten())
    }

    /// The kernel that needs no matrix instruction.
    fn plain(problem: &Problem, request: &Request) -> Self {
        let Request { x, w, m, target, .. } = *request;
        if target.on_cpu() {
            // Loads cost far more than sums, so each unit takes a large tile, and no barriers.
            let rows = m.next_power_of_two().min(16);
            let narrowest = word_group(x.format).max(word_group(w.format)).max(4);
            let len = if rows < 4 { RUN } else { narrowest };
            // Few rows of weights would leave a wide cube empty, so it narrows to one vector's
            // lanes. Then those share K, in a tile whose reduction compiles quickly.
            let (rows, cols, team, units) = match (problem.n, problem.k) {
                (..48, 2048..) => (rows.min(8), 4, 8, 8),
                (..1024, _) => (rows, 8, 1, 8),
                _ => (rows, 8, 1, 32),
            };
            return Self::Streamed(StreamedPlan { rows, cols, len, team, units, target });
        }
        let shared_bytes = target.shared_bytes();
        match m {
            ..=16 => Self::Streamed(StreamedPlan {
                rows: m.next_power_of_two().min(4),
                cols: 4,
                len: RUN,
                team: 32,
                units: 128,
                target,
            }),
            17..=64 => {
                Self::Tiled(TiledPlan { tile_m: m.next_power_of_two(), tile_n: 64, shared_bytes })
            }
            _ => Self::Tiled(TiledPlan { tile_m: 128, tile_n: 128, shared_bytes }),
        }
    }

    pub(super) fn tile(self) -> (usize, usize) {
        match self {
            Self::Streamed(plan) => (plan.rows, plan.tile_n()),
            Self::Tiled(plan) => (plan.tile_m, plan.tile_n),
            Self::Mma(plan) => plan.tile().into(),
            Self::Wgmma(plan) => plan.tile().into(),
        }
    }

    /// Whether it can bring `len` adjacent outputs together in one unit.
    pub(super) fn writes_runs_of(self, len: usize) -> bool {
        match self {
            _ if len == 2 => true,
            Self::Streamed(_) => false,
            Self::Tiled(plan) => plan.exchange().takes(len),
            Self::Mma(plan) => plan.exchange().takes(len),
            Self::Wgmma(plan) => plan.exchange().takes(len),
        }
    }

    /// The longest K that keeps a unit within the target's limit on loop iterations.
    fn longest(self, target: Target) -> usize {
        let (step, iterations) = match self {
            Self::Streamed(plan) => (plan.team * plan.len, 1),
            Self::Tiled(_) => (RUN, 2 + RUN / 4),
            Self::Mma(plan) => (plan.depth(), plan.stage_iterations()),
            Self::Wgmma(plan) => (plan.wgmma.depth(), 1),
        };
        (target.max_iterations() / iterations).saturating_mul(step) / SLICE_STEP * SLICE_STEP
    }
}

impl Plan {
    /// The fastest plan that passes its self-check, or else [`Error::SelfCheck`].
    pub(super) fn proven(gpu: &Gpu, problem: &Problem) -> Result<Self> {
        let (tuning, request) = (gpu.tuning, |target| problem.request(gpu, target));
        let native = request(gpu.target);
        let fast = Kernel::on_matrix_units(problem, native).map(|kernel| (kernel, native));
        let plain =
            gpu.targets().map(request).map(|request| (Kernel::plain(problem, &request), request));
        for (kernel, request) in fast.chain(plain) {
            if matches!(kernel, Kernel::Streamed(_) | Kernel::Tiled(_))
                && (tuning.tile.is_some() || tuning.stages.is_some())
            {
                return Err(Error::Unsupported {
                    device: gpu.info.name.clone(),
                    action: format!("multiply these operands with {tuning:?}"),
                });
            }
            let plan = Self::new(gpu, problem, kernel, request)?;
            if gpu.trusts_product(problem, &plan)? {
                return Ok(plan);
            }
        }
        Err(gpu.untrusted())
    }

    /// Lays a kernel's tiles and slices over a product.
    pub(super) fn new(
        gpu: &Gpu,
        problem: &Problem,
        kernel: Kernel,
        request: Request,
    ) -> Result<Self> {
        let Request { tuning, target, .. } = request;
        let groups = problem.groups.unwrap_or(0);
        let (rows, cols) = kernel.tile();
        let tiles =
            (problem.batches * problem.m.div_ceil(rows) + groups) * problem.n.div_ceil(cols);

        // K is split to give every multiprocessor work, and to keep within the loop limit.
        let multiprocessors = gpu.multiprocessors();
        let resident = if target.on_cpu() || matches!(kernel, Kernel::Wgmma(_)) { 1 } else { 2 };
        let for_speed = match tuning.slices {
            Some(slices) => problem.k.div_ceil(slices.clamp(1, MAX_SLICES)),
            None => {
                problem.k.div_ceil((resident * multiprocessors / tiles).max(1)).max(SHORTEST_SLICE)
            }
        };
        let slice_len = for_speed.next_multiple_of(SLICE_STEP).min(kernel.longest(target));
        let slices = problem.k.div_ceil(slice_len);
        if slices > MAX_SLICES {
            return Err(gpu.too_large(
                "values along K",
                problem.k,
                (MAX_SLICES * slice_len) as u128,
            ));
        }
        Ok(Self { kernel, request, tiles, slice_len, slices, multiprocessors })
    }

    pub(super) fn path(&self) -> MatmulPath {
        let narrow = self.request.x.format.bits().min(self.request.w.format.bits()) < 32;
        let (kernel, instruction, decodes, short_accumulator) = match self.kernel {
            Kernel::Streamed(_) => ("streamed", "f32 fma".to_owned(), narrow, false),
            Kernel::Tiled(_) => ("tiled", "f32 fma".to_owned(), narrow, false),
            Kernel::Mma(plan) => (
                "tensor",
                plan.instruction().to_string(),
                plan.decodes(),
                plan.instruction().short_accumulator,
            ),
            Kernel::Wgmma(plan) => {
                ("specialised", plan.wgmma.to_string(), plan.swaps(), plan.wgmma.is_fp8())
            }
        };
        MatmulPath {
            kernel,
            instruction,
            decodes,
            short_accumulator,
            tile: self.kernel.tile(),
            slices: self.slices,
        }
    }
}
