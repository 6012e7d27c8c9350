//! How a product is laid on a chip's matrix instruction.

use super::work::Side;
use crate::isa::Target;
use crate::isa::mma::{Fragments, Mma};
use crate::packing::{RUN, words_for};
use lowbit_formats::Format;

/// How an operand's scales change along K.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum InnerScales {
    /// They do not.
    None,
    /// They do, and a code times its scale is exactly a bf16.
    Short,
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
        Self {
            format,
            scales,
            feed,
        }
    }

    pub fn terms(self) -> usize {
        if let Feed::Split(terms) = self.feed {
            terms
        } else {
            1
        }
    }

    /// Whether its scales are applied to the sums of each stage.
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
    /// The values along K in a stage.
    pub depth: usize,
    pub(super) stages: usize,
    pub(super) target: Target,
}

impl TensorPlan {
    /// The plan for `m` rows of activations, if the chip has an instruction that is exact for these
    /// operands.
    pub fn new(x: OperandType, w: OperandType, m: usize, target: Target) -> Option<Self> {
        let (mma, depth) = Self::instruction(x, w, target)?;
        let (x, w) = (Fed::new(x, mma.x), Fed::new(w, mma.w));
        if w.terms() > 1 {
            return None;
        }
        // Largest first. A model takes small ones, with several waves and strips where they fit.
        let tiles: &[((usize, usize), (usize, usize))] = match (target.is_modelled(), m) {
            (true, _) => &[
                ((2, 2), (32, 16)),
                ((2, 1), (16, 32)),
                ((1, 2), (16, 16)),
                ((1, 1), (16, 16)),
            ],
            (_, ..=16) => &[((1, 4), (16, 16))],
            (_, ..=32) => &[((1, 4), (32, 16))],
            (_, ..=64) => &[((1, 4), (64, 32)), ((2, 2), (32, 32))],
            _ => &[((2, 4), (64, 32)), ((1, 4), (64, 32)), ((2, 2), (32, 32))],
        };
        // Copies through registers are only ever one stage ahead.
        let rings: &[usize] = if target.copies_asynchronously() {
            &[3, 2]
        } else {
            &[2]
        };
        let candidates = tiles.iter().flat_map(|&(waves, wave_tile)| {
            rings.iter().map(move |&stages| Self {
                mma,
                x,
                w,
                waves,
                wave_tile,
                depth,
                stages,
                target,
            })
        });
        candidates.into_iter().find(|plan| {
            plan.shared_bytes() <= target.shared_bytes() && plan.units() <= target.max_units()
        })
    }

    /// The FP8 instruction if it takes both operands, and else a 16-bit one, with a stage's depth.
    fn instruction(x: OperandType, w: OperandType, target: Target) -> Option<(Mma, usize)> {
        let both = [x, w];
        let steady = |depth: usize| {
            both.iter()
                .all(|it| !matches!(it.scales, InnerScales::Long(every) if every < depth))
        };
        let folds = both.iter().any(|it| it.scales == InnerScales::Short);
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
        target
            .mma(format, format)
            .filter(|_| steady(64))
            .map(|mma| (mma, 64))
    }

    pub(super) fn operand(self, side: Side) -> Fed {
        if side == Side::Weights {
            self.w
        } else {
            self.x
        }
    }

    pub(super) fn tile_rows(self, side: Side) -> usize {
        if side == Side::Weights {
            self.tile().1
        } else {
            self.tile().0
        }
    }

    /// The rows and columns of a cube's tile.
    pub fn tile(self) -> (usize, usize) {
        (
            self.waves.0 * self.wave_tile.0,
            self.waves.1 * self.wave_tile.1,
        )
    }

    /// The units of a cube.
    pub fn units(self) -> usize {
        self.waves.0 * self.waves.1 * self.mma.wave()
    }

    /// The bands of 16 rows in a wave's tile.
    pub(super) fn bands(self) -> usize {
        self.wave_tile.0 / 16
    }

    /// The runs of each row of a stage that one lane feeds.
    pub(super) fn lane_runs(self) -> usize {
        self.depth / RUN / self.mma.groups()
    }

    pub(super) fn fragments(self) -> Fragments {
        Fragments {
            mma: self.mma,
            w_strips: self.wave_tile.1 / self.mma.strip(),
            words: self.lane_runs() * words_for(RUN, self.mma.w),
            terms: self.x.terms(),
            units: self.units(),
        }
    }

    /// Whether each stage starts from zero, and is then added to the f32 sums.
    pub(super) fn promotes(self) -> bool {
        self.mma.has_short_accumulator() || self.x.scales_sums() || self.w.scales_sums()
    }

    /// What the instruction's sums must be multiplied by.
    pub(super) fn correction(self) -> f32 {
        [self.x, self.w]
            .iter()
            .map(|it| if it.feed == Feed::Halved { 2.0 } else { 1.0 })
            .product()
    }

    fn shared_bytes(self) -> usize {
        let model = if self.target.is_modelled() {
            self.bands() * self.fragments().model_bytes()
        } else {
            0
        };
        self.stage_bytes() + model
    }

    /// An upper bound on the loop iterations of one stage.
    pub fn stage_iterations(self) -> usize {
        1 + if self.target.is_modelled() {
            self.bands() * self.fragments().model_iterations()
        } else {
            0
        }
    }

    /// Whether operands are decoded before the instruction reads them.
    pub fn decodes(self) -> bool {
        [self.x, self.w]
            .iter()
            .any(|it| matches!(it.feed, Feed::Widened | Feed::Split(_)))
    }
}
