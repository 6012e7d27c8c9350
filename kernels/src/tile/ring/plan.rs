//! How a product is laid on warpgroups and the copy engine.

use crate::isa::Target;
use crate::isa::barrier::BARRIER_BYTES;
use crate::isa::tma::TileShape;
use crate::isa::wgmma::{A_ROWS, WARPGROUP, Wgmma};
use crate::tile::{BlockScales, Exchange, OperandType, Request, Role, TileSize};
use lowbit_formats::Format;

/// The warpgroups that multiply. While one scales or decodes, the other keeps the tensor cores busy.
pub const CONSUMERS: usize = 2;
/// A swizzle repeats every so many bytes, and tiles must start where it does.
pub(super) const ALIGNMENT: usize = 1024;
/// More stages than this only delay the first product.
const MAX_STAGES: usize = 8;

/// The comptime shape of a [`Ring`](super::Ring), and of the product that it feeds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WgmmaPlan {
    /// The instruction.
    pub wgmma: Wgmma,
    /// The operand that is A. Weights that need decoding must be, since A can come from registers.
    /// Otherwise activations are, since a unit holds only two rows of A, and so needs only two of
    /// their scales.
    pub a_role: Role,
    /// The type of A.
    pub a: OperandType,
    pub(super) b: OperandType,
    pub(super) stages: usize,
    /// Whether each stage starts from zero, and is then added to the f32 sums.
    pub promotes: bool,
    /// The chip.
    pub target: Target,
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
        let (a_role, a, b, read_as) = match () {
            () if !target.has_warpgroups() => return None,
            () if fp8(x) && fp8(w) => (Role::Activations, x, w, x.format),
            () if decodable => (Role::Weights, w, x, x.format),
            () => return None,
        };
        let promotes =
            a.scales_sums() || b.scales_sums() || read_as.bits() == 8 && !request.fast_accumulation;
        // Promotion takes a second set of sums, and a unit has 232 registers.
        let widest = if promotes { 192 } else { 256 };
        let n = match tuning.tile {
            Some((rows, cols)) => {
                let (a_rows, b_rows) =
                    if a_role == Role::Weights { (cols, rows) } else { (rows, cols) };
                (a_rows == CONSUMERS * A_ROWS).then_some(b_rows)?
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
            a_role,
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

    /// How the consumers regroup their sums for a quantized output.
    pub fn exchange(self) -> Exchange {
        let spare = self.target.shared_bytes() - self.shared_bytes();
        Exchange::new(self.tile(), CONSUMERS * WARPGROUP, spare / ALIGNMENT * ALIGNMENT)
            .among_first_units()
    }

    /// The same with fewer stages, if that is what leaves room for a full-sized exchange. The sums
    /// do not depend on the stages.
    pub fn with_room_for_exchange(self) -> Self {
        let has_room =
            |plan: &Self| plan.shared_bytes() + Exchange::MAX_BYTES <= self.target.shared_bytes();
        (2..=self.stages).rev().map(|stages| Self { stages, ..self }).find(has_room).unwrap_or(self)
    }

    /// The tile of A that is copied for each stage.
    pub fn a_copy(self) -> TileShape {
        TileShape { rows: CONSUMERS * A_ROWS, bytes: self.row_bytes(self.a) }
    }

    /// The tile of B that is copied for each stage.
    fn b_copy(self) -> TileShape {
        TileShape { rows: self.wgmma.n, bytes: self.row_bytes(self.b) }
    }

    fn row_bytes(self, operand: OperandType) -> usize {
        self.wgmma.depth() * operand.format.bits() as usize / 8
    }

    /// The operand that is B.
    pub fn b_role(self) -> Role {
        if self.swaps() { Role::Activations } else { Role::Weights }
    }

    /// Whether weights are A, and activations B.
    pub fn swaps(self) -> bool {
        self.a_role == Role::Weights
    }

    /// The tile of activations that is copied for each stage.
    pub fn x_copy(self) -> TileShape {
        if self.swaps() { self.b_copy() } else { self.a_copy() }
    }

    /// The tile of weights that is copied for each stage.
    pub fn w_copy(self) -> TileShape {
        if self.swaps() { self.a_copy() } else { self.b_copy() }
    }

    /// The rows and columns of a cube's tile.
    pub fn tile(self) -> TileSize {
        TileSize { rows: self.x_copy().rows, cols: self.w_copy().rows }
    }

    /// The units of a cube: the consumers, and the producer's warpgroup.
    pub fn units(self) -> usize {
        (CONSUMERS + 1) * WARPGROUP
    }

    pub(super) fn stage_bytes(self) -> usize {
        self.a_copy().size() + self.b_copy().size()
    }

    /// The stages, and then two barriers for each.
    pub(super) fn ring_bytes(self) -> usize {
        self.stages * (self.stage_bytes() + 2 * BARRIER_BYTES)
    }

    fn shared_bytes(self) -> usize {
        self.ring_bytes().next_multiple_of(ALIGNMENT)
    }
}
