//! How a product is laid on warpgroups and the copy engine.

use super::request::{BlockScales, OperandType, Request};
use super::work::Role;
use crate::isa::Target;
use crate::isa::barrier::BARRIER_BYTES;
use crate::isa::tma::TileShape;
use crate::isa::wgmma::{A_ROWS, WARPGROUP, Wgmma};
use lowbit_formats::Format;

/// The warpgroups that multiply. While one scales or decodes, the other keeps the tensor cores busy.
pub(super) const CONSUMERS: usize = 2;
/// A swizzle repeats every so many bytes, and tiles must start where it does.
pub(super) const ALIGNMENT: usize = 1024;
/// More stages than this only delay the first product.
const MAX_STAGES: usize = 8;

/// The comptime shape of [`super::wgmma_product()`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WgmmaPlan {
    /// The instruction.
    pub wgmma: Wgmma,
    /// The operand that is A, and the one that is B. Weights that need decoding must be A, which
    /// can come from registers. Otherwise activations are, since a unit holds only two rows of A,
    /// and so needs only two of their scales.
    pub(super) roles: (Role, Role),
    pub(super) a: OperandType,
    pub(super) b: OperandType,
    pub(super) stages: usize,
    /// Whether each stage starts from zero, and is then added to the f32 sums.
    pub promotes: bool,
    pub(super) target: Target,
}

impl WgmmaPlan {
    /// The plan, if the chip has the instructions and they take these operands as they are.
    pub fn new(request: &Request) -> Option<Self> {
        let Request { x, w, target, tuning, .. } = *request;
        let fp8 =
            |it: OperandType| matches!(it.format, Format::E4M3 | Format::E5M2) && !it.is_folded();
        let decodable = w.format.is_narrow()
            && x.scales == BlockScales::None
            && (x.format == Format::BF16 || x.format == Format::F16 && !w.is_folded());
        let (roles, a, b, read_as) = match () {
            () if !target.has_warpgroups() => return None,
            () if fp8(x) && fp8(w) => ((Role::Activations, Role::Weights), x, w, x.format),
            () if decodable => ((Role::Weights, Role::Activations), w, x, x.format),
            () => return None,
        };
        let promotes =
            a.scales_sums() || b.scales_sums() || read_as.bits() == 8 && !request.fast_accumulation;
        // Promotion takes a second set of sums, and a unit has 232 registers.
        let widest = if promotes { 192 } else { 256 };
        let n = match tuning.tile {
            Some((m, n)) => {
                Some(if roles.0 == Role::Weights { (n, m) } else { (m, n) })
                    .filter(|tile| tile.0 == CONSUMERS * A_ROWS)?
                    .1
            }
            None if promotes || request.m <= 128 => 128,
            None => widest,
        };
        let wgmma = Wgmma { a: read_as, b: b.format, n };
        // One scale of B must serve a whole stage.
        let steady = a.is_steady_over(wgmma.depth())
            && b.is_steady_over(wgmma.depth())
            && (!b.scales_sums() || b.scale_rows.is_multiple_of(n));
        let mut plans = (1..=MAX_STAGES).rev().map(|stages| Self {
            wgmma,
            roles,
            a,
            b,
            stages,
            promotes,
            target,
        });
        let fits = |plan: &Self| {
            plan.shared_bytes() <= target.shared_bytes()
                && tuning.stages.is_none_or(|stages| stages == plan.stages)
        };
        plans.find(fits).filter(|_| steady && n.is_multiple_of(8) && (8..=widest).contains(&n))
    }

    /// The tiles that are copied for each stage: of A, and of B.
    pub(super) fn copies(self) -> (TileShape, TileShape) {
        let bytes = |operand: OperandType| self.wgmma.depth() * operand.format.bits() as usize / 8;
        (
            TileShape { rows: CONSUMERS * A_ROWS, bytes: bytes(self.a) },
            TileShape { rows: self.wgmma.n, bytes: bytes(self.b) },
        )
    }

    /// Whether weights are A, and activations B.
    pub fn swaps(self) -> bool {
        self.roles.0 == Role::Weights
    }

    /// The tiles that are copied for each stage: of activations, and of weights.
    pub fn operand_copies(self) -> (TileShape, TileShape) {
        let (a, b) = self.copies();
        if self.swaps() { (b, a) } else { (a, b) }
    }

    /// The rows and columns of a cube's tile.
    pub fn tile(self) -> (usize, usize) {
        (self.operand_copies().0.rows, self.operand_copies().1.rows)
    }

    /// The units of a cube: the consumers, and the producer's warpgroup.
    pub fn units(self) -> usize {
        (CONSUMERS + 1) * WARPGROUP
    }

    pub(super) fn stage_bytes(self) -> usize {
        self.copies().0.size() + self.copies().1.size()
    }

    /// The stages, and then two barriers for each.
    pub(super) fn ring_bytes(self) -> usize {
        self.stages * (self.stage_bytes() + 2 * BARRIER_BYTES)
    }

    fn shared_bytes(self) -> usize {
        self.ring_bytes().next_multiple_of(ALIGNMENT)
    }
}
