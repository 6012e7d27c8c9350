//! What the planners are told of a product.

use crate::isa::Target;
use crate::packing::RUN;
use crate::view::{ScaleType, ViewType};
use lowbit_formats::Format;

/// How an operand's scales change along K.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BlockScales {
    /// They do not.
    None,
    /// They do, every so many values, and a code times its scale is exactly a bf16.
    Folded(usize),
    /// They do, every so many values, and may be any f32.
    Promoted(usize),
}

/// What the planner knows of an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OperandType {
    /// The format of its codes.
    pub format: Format,
    /// Its scales along K.
    pub scales: BlockScales,
    /// The rows that share each of them.
    pub scale_rows: usize,
}

impl OperandType {
    /// The adjacent runs that share a scale which is folded into their values, if there is one.
    pub fn folded_runs(self) -> Option<usize> {
        if let BlockScales::Folded(every) = self.scales { Some(every / RUN) } else { None }
    }

    /// Whether its scales are multiplied into its values.
    pub fn is_folded(self) -> bool {
        self.folded_runs().is_some()
    }

    /// Whether its scales are applied to sums.
    pub fn scales_sums(self) -> bool {
        matches!(self.scales, BlockScales::Promoted(_))
    }

    /// Whether a view's codes, and its scales along K, are of this type.
    pub fn describes(self, view: ViewType) -> bool {
        let fits = |scales: ScaleType| match self.scales {
            BlockScales::None => scales.width.is_none(),
            BlockScales::Folded(every) => {
                scales.width.is_none_or(|width| width == every)
                    && matches!(scales.format, Format::E8M0 | Format::E4M3)
            }
            BlockScales::Promoted(every) => scales.width.is_none_or(|width| width == every),
        };
        self.format == view.format && view.scales.is_none_or(fits)
    }

    /// Whether sums over `depth` values have one scale.
    pub fn is_steady_over(self, depth: usize) -> bool {
        !matches!(self.scales, BlockScales::Promoted(every) if every < depth)
    }
}

/// Overrides of the planner's choices, for benchmarks and for first runs on new hardware.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tuning {
    /// Takes the fastest kernel without its self-check, to see what it does on a chip where that
    /// check fails. Results may then be wrong.
    pub unproven: bool,
    /// The rows and columns of a cube's tile, for a matrix instruction.
    pub tile: Option<(usize, usize)>,
    /// The stages in shared memory, for a matrix instruction.
    pub stages: Option<usize>,
    /// The slices that K is cut into, as far as it is long enough.
    pub slices: Option<usize>,
}

/// A product to plan.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// The activations.
    pub x: OperandType,
    /// The weights.
    pub w: OperandType,
    /// The rows of activations that meet each matrix of weights.
    pub m: usize,
    /// Whether a short accumulator may keep its sums to the end.
    pub fast_accumulation: bool,
    /// The caller's overrides.
    pub tuning: Tuning,
    /// The chip.
    pub target: Target,
}

/// The rows and columns of a tile of the output, or of a grid of such tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TileSize {
    /// The extent along M.
    pub rows: usize,
    /// The extent along N.
    pub cols: usize,
}

/// As [`Tuning::tile`] has it.
impl From<TileSize> for (usize, usize) {
    fn from(tile: TileSize) -> Self {
        (tile.rows, tile.cols)
    }
}
