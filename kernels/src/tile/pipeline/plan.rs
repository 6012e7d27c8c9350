//! How a product is laid on a chip's matrix instruction.

use crate::isa::Target;
use crate::isa::mma::{BAND, Fragments, Mma};
use crate::packing::{RUN, words_for};
use crate::tile::{OperandType, Request, Role, TileSize};
use lowbit_formats::Format;

/// How codes become what the instruction reads. Each way is exact.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Feed {
    /// They are that already.
    Direct,
    /// OCP codes are read as FNUZ, at half their value.
    Halved,
    /// They are decoded to 16 bits, with short scales folded in.
    Widened,
    /// Each value is the sum of this many bf16 terms.
    Split(usize),
}

impl Feed {
    fn new(format: Format, read_as: Format) -> Self {
        match (format.bits(), read_as.bits()) {
            _ if format == read_as => Self::Direct,
            (8, 8) => Self::Halved,
            (..=8, _) => Self::Widened,
            _ => Self::Split((format.mantissa_bits as usize + 1).div_ceil(8)),
        }
    }

    pub fn terms(self) -> usize {
        if let Self::Split(terms) = self { terms } else { 1 }
    }
}

/// The comptime shape of a [`Pipeline`](super::Pipeline).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PipelinePlan {
    /// The instruction.
    pub(super) mma: Mma,
    x: OperandType,
    w: OperandType,
    /// The waves of a cube, down and across.
    pub(super) waves: TileSize,
    /// The rows and columns of a wave's tile.
    pub(super) wave_tile: TileSize,
    /// The values along K that are multiplied before sums are scaled or promoted.
    pub(super) step: usize,
    /// The values along K in a stage: whole steps.
    pub(super) depth: usize,
    pub(super) stages: usize,
    /// Whether each step starts from zero, and is then added to the f32 sums.
    pub(super) promotes: bool,
    pub(super) target: Target,
}

/// One way to lay a cube's waves over its tile.
#[derive(Clone, Copy)]
struct Shape {
    waves: TileSize,
    wave_tile: TileSize,
    /// Whether each stage holds a long piece of K.
    deep: bool,
}

const fn size(rows: usize, cols: usize) -> TileSize {
    TileSize { rows, cols }
}

/// The shapes to try, best first. A model takes small ones.
fn shapes(request: &Request, min_rows: usize) -> Vec<Shape> {
    let Request { x, w, m, tuning, target, .. } = *request;
    let shallow = |waves, wave_tile| Shape { waves, wave_tile, deep: false };
    let deep = |waves, wave_tile| Shape { waves, wave_tile, deep: true };
    let smallest = shallow(size(2, 2), size(32, 32));
    match (tuning.tile, target.is_modelled(), m) {
        (Some((rows, cols)), ..) => {
            let wave_tile =
                size(rows.clamp(min_rows, 64), if cols <= 64 { BAND } else { 2 * BAND });
            let divides = rows * cols > 0
                && wave_tile.rows.is_multiple_of(min_rows)
                && rows.is_multiple_of(wave_tile.rows)
                && cols.is_multiple_of(wave_tile.cols);
            let waves = size(rows / wave_tile.rows, cols / wave_tile.cols);
            let depths = [rows <= 32, false].into_iter().filter(|_| divides);
            depths.map(|deep| Shape { waves, wave_tile, deep }).collect()
        }
        (_, true, ..=8) => {
            vec![deep(size(1, 2), size(min_rows, 16)), shallow(size(1, 1), size(min_rows, 16))]
        }
        (_, true, _) => vec![
            shallow(size(2, 2), size(16, 32)),
            shallow(size(1, 2), size(32, 16)),
            shallow(size(1, 2), size(16, 16)),
            shallow(size(1, 1), size(16, 16)),
        ],
        (.., ..=32) => {
            let (waves, rows) = (size(1, 4), m.next_power_of_two().max(min_rows));
            let (wide, narrow) = (size(rows, 32), size(rows, 16));
            vec![deep(waves, wide), deep(waves, narrow), shallow(waves, narrow)]
        }
        (.., ..=64) => vec![shallow(size(1, 4), size(64, 32)), smallest],
        // Sums that are scaled by block need registers for the scales.
        _ if x.scales_sums() || w.scales_sums() => {
            vec![shallow(size(2, 4), size(32, 32)), smallest]
        }
        _ => vec![shallow(size(2, 4), size(64, 32)), shallow(size(1, 4), size(64, 32)), smallest],
    }
}

impl PipelinePlan {
    /// The plan, if the chip has an instruction that is exact for these operands.
    pub fn new(request: &Request) -> Option<Self> {
        let Request { x, w, tuning, target, .. } = *request;
        let (mma, least) = Self::choose_instruction(x, w, target)
            .filter(|(mma, _)| Feed::new(w.format, mma.w).terms() == 1)?;
        let scales_sums = x.scales_sums() || w.scales_sums();
        let promotes = scales_sums || mma.short_accumulator && !request.fast_accumulation;
        // With few activations the weights only stream past, best in pieces of a cache line.
        let deep = if target.is_modelled() {
            2 * least
        } else {
            least.max((1024 / w.format.bits() as usize).next_power_of_two())
        };
        // Copies through registers are only ever one stage ahead.
        let rings = tuning
            .stages
            .map_or(if target.copies_asynchronously() { vec![3, 2] } else { vec![2] }, |stages| {
                vec![stages]
            });
        let mut plans = shapes(request, mma.strip()).into_iter().flat_map(|shape| {
            let depth = if shape.deep { deep } else { least };
            // Longer steps let a lane's runs share their scales.
            let step = if scales_sums || Feed::new(x.format, mma.x).terms() > 1 {
                least
            } else {
                depth.min(128)
            };
            rings.iter().map(move |&stages| Self {
                mma,
                x,
                w,
                waves: shape.waves,
                wave_tile: shape.wave_tile,
                step,
                depth,
                stages,
                promotes,
                target,
            })
        });
        plans.find(|plan| {
            (2..=16).contains(&plan.stages)
                && plan.units() <= target.max_units()
                && plan.shared_bytes() <= target.shared_bytes()
        })
    }

    /// The FP8 instruction if it takes both operands, and else a 16-bit one, with its shortest step.
    fn choose_instruction(x: OperandType, w: OperandType, target: Target) -> Option<(Mma, usize)> {
        let steady = |depth: usize| x.is_steady_over(depth) && w.is_steady_over(depth);
        let folds = x.is_folded() || w.is_folded();
        if x.format.bits() == 8
            && !folds
            && steady(128)
            && let Some(mma) = target.mma(x.format, w.format)
        {
            return Some((mma, 128));
        }
        // Folded scales, and bf16 or f32 values, need bf16's range.
        let wide = folds || x.format.exponent_bits == 8 || w.format.exponent_bits == 8;
        let format = if wide { Format::BF16 } else { Format::F16 };
        target.mma(format, format).filter(|_| steady(64)).map(|mma| (mma, 64))
    }

    pub(super) fn operand(self, role: Role) -> OperandType {
        if role == Role::Weights { self.w } else { self.x }
    }

    pub(super) fn feed(self, role: Role) -> Feed {
        Feed::new(
            self.operand(role).format,
            if role == Role::Weights { self.mma.w } else { self.mma.x },
        )
    }

    fn feeds(self) -> [Feed; 2] {
        [Role::Activations, Role::Weights].map(|role| self.feed(role))
    }

    pub(super) fn tile_rows(self, role: Role) -> usize {
        if role == Role::Weights { self.tile().cols } else { self.tile().rows }
    }

    /// The matrix instruction.
    pub fn instruction(self) -> Mma {
        self.mma
    }

    /// The values along K that each step of the main loop takes.
    pub fn depth(self) -> usize {
        self.depth
    }

    /// The rows and columns of a cube's tile.
    pub fn tile(self) -> TileSize {
        size(self.waves.rows * self.wave_tile.rows, self.waves.cols * self.wave_tile.cols)
    }

    /// The units of a cube.
    pub fn units(self) -> usize {
        self.waves.rows * self.waves.cols * self.mma.wave()
    }

    /// The fragments of activations in a wave's tile, one above the other.
    pub(super) fn x_fragments(self) -> usize {
        self.wave_tile.rows / self.mma.strip()
    }

    /// The runs of each row that one lane feeds at each step.
    pub(super) fn lane_runs(self) -> usize {
        self.step / RUN / self.mma.groups()
    }

    /// The calls to multiply fragments in one stage.
    fn products(self) -> usize {
        self.depth / self.step * self.x_fragments()
    }

    pub(super) fn fragments(self) -> Fragments {
        Fragments {
            mma: self.mma,
            bands: self.wave_tile.cols / BAND,
            words: self.lane_runs() * words_for(RUN, self.mma.w),
            terms: self.feed(Role::Activations).terms(),
            units: self.units(),
        }
    }

    /// What the instruction's sums must be multiplied by.
    pub(super) fn correction(self) -> f32 {
        self.feeds().iter().map(|&feed| if feed == Feed::Halved { 2.0 } else { 1.0 }).product()
    }

    fn shared_bytes(self) -> usize {
        self.stage_bytes()
            + if self.target.is_modelled() {
                self.products() * self.fragments().model_bytes()
            } else {
                0
            }
    }

    /// An upper bound on the loop iterations of one stage.
    pub fn stage_iterations(self) -> usize {
        1 + if self.target.is_modelled() {
            self.products() * self.fragments().model_iterations()
        } else {
            0
        }
    }

    /// Whether operands are decoded before the instruction reads them.
    pub fn decodes(self) -> bool {
        self.feeds().iter().any(|feed| matches!(feed, Feed::Widened | Feed::Split(_)))
    }
}
