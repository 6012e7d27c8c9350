//! Choosing attention's kernel, its tile and its splits, from the shapes and the target.

use super::problem::{K, Problem, Q, V};
use super::{AttentionMask, AttentionPath};
use crate::error::{Error, Result};
use crate::runtime::Launcher;
use crate::tensor::Spec;
use lowbit_formats::Format;
use lowbit_kernels::isa::Target;
use lowbit_kernels::ops::attention::{ProblemType, StreamedPlan, TiledPlan};
use lowbit_kernels::packing::RUN;
use lowbit_kernels::tile::Tiling;
use lowbit_kernels::view::ViewType;

/// A cache is not split for speed into fewer keys than this, since each split writes a partial result.
const FEWEST_KEYS: usize = 64;
/// From this many queries for each head of the cache, the work is a prompt's and not decoding.
const MANY_LINES: usize = 16;
/// Keeps the loop over partial results, and its rounding error, short.
const MAX_PARTS: usize = 1 << 14;
/// Kernels add to a token's number in 32 bits.
const MAX_CAPACITY: usize = 1 << 31;
/// The units that a multiprocessor holds of these kernels, which take about 200 registers each.
const RESIDENT_UNITS: usize = 256;
/// The registers that a unit may spend on a tile whose loads are in flight.
const WORDS_IN_FLIGHT: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kernel {
    Tiled(TiledPlan),
    Streamed(StreamedPlan),
}

/// What the kernels see of q, k and v. Whole-tensor scales are applied apart.
pub(super) fn view_types(inputs: &[Spec]) -> Result<[ViewType; 3]> {
    let [q, k, v] = [Q, K, V].map(|index| inputs[index].view_type().map(ViewType::without_global));
    Ok([q?, k?, v?])
}

impl Problem {
    /// The queries that share a head of the cache.
    fn lines(&self) -> usize {
        self.queries * self.group()
    }
}

impl Kernel {
    /// The kernels that can take a problem on a target, fastest first.
    pub fn candidates(
        problem: &Problem,
        kinds: [ViewType; 3],
        target: Target,
    ) -> impl Iterator<Item = Self> + use<> {
        // With no matrix instruction, a few queries would leave most of a tile's arithmetic idle.
        let in_f32 =
            (problem.lines() >= MANY_LINES).then(|| Self::tiled(problem, kinds, target, false));
        let tiled = [Self::tiled(problem, kinds, target, true), in_f32.flatten()];
        tiled.into_iter().flatten().chain([Self::streamed(problem, target)])
    }

    /// The largest tile that fits the registers and the shared memory.
    fn tiled(
        problem: &Problem,
        kinds: [ViewType; 3],
        target: Target,
        on_matrix_unit: bool,
    ) -> Option<Self> {
        let (size, output) = (problem.head_size, problem.output.format()?);
        let plain_f16 = ViewType { format: Format::F16, scales: None };
        let in_f16 = kinds == [plain_f16; 3] && output != Format::F32;
        let tallest = match (on_matrix_unit, size) {
            (true, _) => 64,
            (false, ..=128) if !target.on_cpu() => 32,
            (false, _) => 16,
        };
        let tallest = problem.lines().next_power_of_two().clamp(16, tallest);
        // Narrower codes come with scales, and take more registers to decode.
        let widest = kinds[K].format.bits().max(kinds[V].format.bits()).max(8) as usize;
        let shapes = [64, 32, 16].into_iter().filter(|&rows| rows <= tallest);
        let mut plans = shapes.flat_map(|rows| [64, 32, 16].map(|keys| (rows, keys))).filter_map(
            |(rows, keys)| {
                let tiling = Tiling::new(target, rows).ok()?;
                let tiling = match (on_matrix_unit, in_f16) {
                    (false, _) => tiling.in_f32(),
                    (true, true) => tiling.in_f16(),
                    (true, false) => tiling,
                };
                // Two bf16 terms keep 15 bits of each weight, which is what an f32 result promises.
                let weights = if output == Format::BF16 { Format::BF16 } else { Format::F16 };
                let in_flight = keys * size * widest / 32 / tiling.units();
                // The sums of a wide head leave few registers for scores.
                let longest = match (size, on_matrix_unit) {
                    (129.., _) => 16,
                    (_, true) => 64,
                    (_, false) => 32,
                };
                let suits = keys == 16 || keys <= longest && in_flight <= WORDS_IN_FLIGHT;
                let has_unit = tiling.instruction().is_some();
                (suits && has_unit == on_matrix_unit).then_some(TiledPlan { tiling, keys, weights })
            },
        );
        plans.find(|plan| plan.shared_bytes(size, kinds) <= target.shared_bytes()).map(Self::Tiled)
    }

    fn streamed(problem: &Problem, target: Target) -> Self {
        let size = problem.head_size;
        // The lines are dealt out evenly, four at most to a cube.
        let lines = problem.lines().max(1);
        let lines = lines.div_ceil(lines.div_ceil(4));
        let (len, units, keys) = if target.on_cpu() {
            // On a CPU the exchange within a team costs four times the arithmetic, and spilled
            // registers cost little. So a unit takes as much of a head as compiles quickly.
            let len = (1..=128 / RUN).map(|runs| runs * RUN).rfind(|&len| size.is_multiple_of(len));
            (len.unwrap_or(RUN), 8, 1)
        } else {
            (RUN, target.plane_width().max(32), if lines > 2 { 2 } else { 4 })
        };
        let team = (size / len).next_power_of_two();
        // Teams that cannot join their results each write one. A prompt's many queries keep the device
        // busy without that.
        let alone = problem.lines() >= MANY_LINES && units > target.plane_width();
        let teams = if alone { 1 } else { (units / team).max(1) };
        Self::Streamed(StreamedPlan { lines, len, team, teams, keys, target })
    }

    pub fn target(self) -> Target {
        match self {
            Self::Tiled(plan) => plan.tiling.target(),
            Self::Streamed(plan) => plan.target,
        }
    }

    pub fn units(self) -> usize {
        match self {
            Self::Tiled(plan) => plan.tiling.units(),
            Self::Streamed(plan) => plan.units(),
        }
    }

    /// The queries that a cube takes.
    pub fn lines(self) -> usize {
        match self {
            Self::Tiled(plan) => plan.tiling.rows(),
            Self::Streamed(plan) => plan.lines,
        }
    }

    /// The keys that a cube takes at each step.
    pub fn step(self) -> usize {
        match self {
            Self::Tiled(plan) => plan.keys,
            Self::Streamed(plan) => plan.step(),
        }
    }

    /// The most keys that keep a unit within the target's limit on loop iterations.
    fn most_keys(self, head_size: usize) -> usize {
        let iterations = match self {
            Self::Tiled(plan) => {
                4 + plan.tiling.iterations(head_size) + plan.tiling.iterations(plan.keys)
            }
            Self::Streamed(_) => 1,
        };
        (self.target().max_iterations() / iterations).saturating_mul(self.step())
    }
}

/// A kernel, laid over a problem.
#[derive(Clone, Copy, Debug)]
pub(super) struct Schedule {
    pub kernel: Kernel,
    /// The tiles of queries, in all the heads and sequences.
    pub tiles: usize,
    pub splits: usize,
    /// Whether the small inputs are first packed in one buffer.
    pub packs: bool,
}

impl Schedule {
    /// Splits the cache to give every multiprocessor work, and to keep within the loop limit.
    pub fn new(problem: &Problem, inputs: &[Spec], kernel: Kernel, gpu: &Launcher) -> Result<Self> {
        let tiles = problem.batch * problem.kv_heads * problem.lines().div_ceil(kernel.lines());
        let keys = match problem.mask {
            AttentionMask::Window(tokens) => problem.capacity.min(tokens + kernel.lines()),
            _ => problem.capacity,
        };
        let resident = if kernel.target().on_cpu() { 1 } else { RESIDENT_UNITS / kernel.units() };
        let for_speed = (gpu.multiprocessors() * resident.max(1) / tiles.max(1))
            .min(keys / FEWEST_KEYS.max(4 * kernel.step()));
        let splits = for_speed.max(keys.div_ceil(kernel.most_keys(problem.head_size))).max(1);

        let levels =
            |spec: &Spec| 1 + spec.scales().iter().count() + spec.global_scale().iter().count();
        let packs = inputs.iter().map(levels).sum::<usize>() + 1 > gpu.max_buffers();
        let schedule = Self { kernel, tiles, splits, packs };
        let limit = MAX_CAPACITY.min(
            (MAX_PARTS / (schedule.parts() / splits))
                .saturating_mul(kernel.most_keys(problem.head_size)),
        );
        if problem.capacity > limit {
            return Err(Error::TooLarge {
                what: "tokens in one sequence",
                size: problem.capacity as u128,
                limit: limit as u128,
                device: gpu.device().to_string(),
            });
        }
        Ok(schedule)
    }

    /// The partial results of each query.
    pub fn parts(self) -> usize {
        match self.kernel {
            Kernel::Tiled(_) => self.splits,
            Kernel::Streamed(plan) => self.splits * plan.parts(),
        }
    }

    pub fn problem_type(self, problem: &Problem) -> ProblemType {
        ProblemType {
            head_size: problem.head_size,
            group: problem.group().max(1),
            page_size: problem.page_table.map(|_| problem.page_size),
            partial: self.parts() > 1,
        }
    }

    pub fn path(self) -> AttentionPath {
        let (kernel, instruction) = match self.kernel {
            Kernel::Tiled(plan) => ("tiled", plan.tiling.instruction()),
            Kernel::Streamed(_) => ("streamed", None),
        };
        let instruction = instruction.map_or("f32 fma".into(), |it| it.to_string());
        AttentionPath { kernel, instruction, splits: self.splits }
    }
}
