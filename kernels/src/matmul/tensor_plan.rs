//! How a product is laid on a chip's matrix instruction.

use super::work::Side;
use crate::isa::Target;
use crate::isa::mma::{BAND, Fragments, Mma};
use crate::packing::{RUN, words_for};
use lowbit_formats::Format;

/// How an operand's scales change along K.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum InnerScales {
    /// They do not.
    None,
    /// They do, every so many values, and a code times its scale is exactly a bf16.
    Short(usize),
    /// They do, every so many values, and may be any f32.
    Long(usize),
}

/// What the planner knows of an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OperandType {
    /// The format of its codes.
    pub format: Format,
    /// Its scales along K.
    pub scales: InnerScales,
}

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Fed {
    pub format: Format,
    pub scales: InnerScales,
    pub feed: Feed,
}

impl Fed {
    fn new(operand: OperandType, read_as: Format) -> Self {
        let OperandType { format, scales } = operand;
        let feed = match (format.bits(), read_as.bits()) {
            _ if format == read_as => Feed::Direct,
            (8, 8) => Feed::Halved,
            (..=8, _) => Feed::Widened,
            _ => Feed::Split((format.mantissa_bits as usize + 1).div_ceil(8)),
        };
        Self { format, scales, feed }
    }

    pub fn terms(self) -> usize {
        if let Feed::Split(terms) = self.feed { terms } else { 1 }
    }

    /// The adjacent runs that share a scale which is folded into their values, if there is one.
    pub fn folded_runs(self) -> Option<usize> {
        if let InnerScales::Short(every) = self.scales { Some(every / RUN) } else { None }
    }

    /// Whether its scales are applied to the sums of each step.
    pub fn scales_sums(self) -> bool {
        matches!(self.scales, InnerScales::Long(_))
    }
}

/// The comptime shape of [`super::tensor_product()`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorPlan {
    /// The instruction.
    pub mma: Mma,
    x: Fed,
    w: Fed,
    /// The waves of a cube, down and across.
    pub(super) waves: (usize, usize),
    /// The rows and columns of a wave's tile.
    pub(super) wave_tile: (usize, usize),
    /// The values along K that are multiplied before sums are scaled or promoted.
    pub(super) step: usize,
    /// The values along K in a stage: whole steps.
    pub depth: usize,
    pub(super) stages: usize,
    pub(super) target: Target,
}

impl TensorPlan {
    /// The plan for `m` rows of activations, if the chip has an instruction that is exact for these
    /// operands.
    pub fn new(x: OperandType, w: OperandType, m: usize, target: Target) -> Option<Self> {
        let (mma, step) = Self::instruction(x, w, target)?;
        let (x, w) = (Fed::new(x, mma.x), Fed::new(w, mma.w));
        if w.terms() > 1 {
            return None;
        }
        // With few activations the weights only stream past, best in pieces of a cache line.
        let streaming = step.max((1024 / w.format.bits() as usize).next_power_of_two());
        let strip = mma.strip();
        // The waves, a wave's tile and a stage's depth, best first. A model takes small ones.
        let shapes: &[_] = match (target.is_modelled(), m) {
            (true, ..=8) => &[((1, 2), (strip, 16), 2 * step), ((1, 1), (strip, 16), step)],
            (true, _) => &[
                ((2, 2), (16, 32), step),
                ((1, 2), (32, 16), step),
                ((1, 2), (16, 16), step),
                ((1, 1), (16, 16), step),
            ],
            (_, ..=32) => {
                let rows = m.next_power_of_two().max(strip);
                &[
                    ((1, 4), (rows, 32), streaming),
                    ((1, 4), (rows, 16), streaming),
                    ((1, 4), (rows, 16), step),
                ]
            }
            (_, ..=64) => &[((1, 4), (64, 32), step), ((2, 2), (32, 32), step)],
            // Sums that are scaled by block need registers for the scales.
            _ if x.scales_sums() || w.scales_sums() => {
                &[((2, 4), (32, 32), step), ((2, 2), (32, 32), step)]
            }
            _ => &[((2, 4), (64, 32), step), ((1, 4), (64, 32), step), ((2, 2), (32, 32), step)],
        };
        // Copies through registers are only ever one stage ahead.
        let rings: &[usize] = if target.copies_asynchronously() { &[3, 2] } else { &[2] };
        let candidates = shapes.iter().flat_map(|&(waves, wave_tile, depth)| {
            rings.iter().map(move |&stages| {
                // Longer steps let a lane's runs share their scales.
                let step = if x.scales_sums() || w.scales_sums() || x.terms() > 1 {
                    step
                } else {
                    depth.min(128)
                };
                Self { mma, x, w, waves, wave_tile, step, depth, stages, target }
            })
        });
        candidates.into_iter().find(|plan| {
            plan.shared_bytes() <= target.shared_bytes() && plan.units() <= target.max_units()
        })
    }

    /// The FP8 instruction if it takes both operands, and else a 16-bit one, with a step's depth.
    fn instruction(x: OperandType, w: OperandType, target: Target) -> Option<(Mma, usize)> {
        let both = [x, w];
        let steady = |depth: usize| {
            both.iter().all(|it| !matches!(it.scales, InnerScales::Long(every) if every < depth))
        };
        let folds = both.iter().any(|it| matches!(it.scales, InnerScales::Short(_)));
        if !both.iter().all(|it| it.format.is_signed()) {
            return None;
        }
        if x.format.bits() == 8
            && !folds
            && steady(128)
            && let Some(mma) = target.mma(x.format, w.format)
        {
            return Some((mma, 128));
        }
        // Folded scales, and bf16 or f32 values, need bf16's range.
        let wide = folds || both.iter().any(|it| it.format.exponent_bits == 8);
        let format = if wide { Format::BF16 } else { Format::F16 };
        target.mma(format, format).filter(|_| steady(64)).map(|mma| (mma, 64))
    }

    pub(super) fn operand(self, side: Side) -> Fed {
        if side == Side::Weights { self.w } else { self.x }
    }

    pub(super) fn tile_rows(self, side: Side) -> usize {
        if side == Side::Weights { self.tile().1 } else { self.tile().0 }
    }

    /// The rows and columns of a cube's tile.
    pub fn tile(self) -> (usize, usize) {
        (self.waves.0 * self.wave_tile.0, self.waves.1 * self.wave_tile.1)
    }

    /// The units of a cube.
    pub fn units(self) -> usize {
        self.waves.0 * self.waves.1 * self.mma.wave()
    }

    /// The strips of activations in a wave's tile.
    pub(super) fn strips(self) -> usize {
        self.wave_tile.0 / self.mma.strip()
    }

    /// The runs of each row that one lane feeds at each step.
    pub(super) fn lane_runs(self) -> usize {
        self.step / RUN / self.mma.groups()
    }

    /// The calls to multiply fragments in one stage.
    fn products(self) -> usize {
        self.depth / self.step * self.strips()
    }

    pub(super) fn fragments(self) -> Fragments {
        Fragments {
            mma: self.mma,
            bands: self.wave_tile.1 / BAND,
            words: self.lane_runs() * words_for(RUN, self.mma.w),
            terms: self.x.terms(),
            units: self.units(),
        }
    }

    /// Whether each step starts from zero, and is then added to the f32 sums.
    pub(super) fn promotes(self) -> bool {
        self.mma.short_accumulator || self.x.scales_sums() || self.w.scales_sums()
    }

    /// What the instruction's sums must be multiplied by.
    pub(super) fn correction(self) -> f32 {
        [self.x, self.w].iter().map(|it| if it.feed == Feed::Halved { 2.0 } else { 1.0 }).product()
    }

    fn shared_bytes(self) -> usize {
        let model = if self.target.is_modelled() {
            self.products() * self.fragments().model_bytes()
        } else {
            0
        };
        self.stage_bytes() + model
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
        [self.x, self.w].iter().any(|it| matches!(it.feed, Feed::Widened | Feed::Split(_)))
    }
}
