//! The stages that a producer fills through the copy engine, and consumers empty.
//!
//! Each stage has two barriers. `full` completes when its bytes have landed, and `empty` when every
//! consuming wave has finished with it. Each unit walks the ring with a stage and a phase of its own.

use super::specialised_plan::{ALIGNMENT, CONSUMERS, SpecialisedPlan};
use super::work::{Operand, Work};
use crate::Words;
use crate::isa::tma::{BarrierOp, TileMap, address, barrier};
use crate::isa::wgmma::WARPGROUP;
use crate::packing::word_of;
use cubecl::prelude::*;

const WAVE: usize = 32;

/// An operand, and the way that the engine reads its codes.
#[derive(CubeType, CubeLaunch)]
pub struct Mapped {
    pub(super) operand: Operand,
    map: TileMap,
}

#[derive(CubeType)]
pub(super) struct Ring {
    pub shared: Words,
    /// The current stage, and the parity of its phase.
    position: Array<u32>,
    #[cube(comptime)]
    plan: SpecialisedPlan,
}

#[cube]
impl Ring {
    /// Sets up the barriers. Every unit of the cube must call it.
    pub fn new(#[comptime] plan: SpecialisedPlan) -> Ring {
        let shared = Words::aligned_shared(plan.ring_bytes() / 4, 1usize, ALIGNMENT);
        let ring = Ring { shared, position: Array::<u32>::new(2usize), plan };
        if UNIT_POS < plan.stages as u32 {
            let full = ring.full(UNIT_POS as usize);
            barrier(BarrierOp::Init, full, 1u32, plan.target);
            barrier(BarrierOp::Init, full + 8, (CONSUMERS * WARPGROUP / WAVE) as u32, plan.target);
        }
        sync_cube();
        ring
    }

    /// The address of a stage's `full` barrier. Its `empty` one follows.
    fn full(&self, stage: usize) -> u32 {
        let plan = comptime![self.plan];
        address(&self.shared, stage * 16 + plan.stages * plan.stage_bytes(), plan.target)
    }

    fn stage(&self) -> usize {
        self.position[0] as usize
    }

    /// Where the current stage's tiles of A and of B start, in bytes.
    pub fn tiles(&self) -> (usize, usize) {
        let plan = comptime![self.plan];
        let start = self.stage() * plan.stage_bytes();
        (start, start + plan.copies().0.size())
    }

    fn advance(&mut self) {
        let wraps = self.stage() + 1 == comptime![self.plan.stages];
        self.position[0] = select(wraps, 0u32, self.position[0] + 1);
        self.position[1] ^= wraps as u32;
    }

    fn copy(&mut self, a: &Mapped, b: &Mapped, work: &Work, k: usize) {
        let plan = comptime![self.plan];
        let (full, tiles) = (self.full(self.stage()), self.tiles());
        let (a_col, b_col) = (word_of(k, plan.a.format) * 4, word_of(k, plan.b.format) * 4);
        a.map.load(
            &a.operand.codes.words,
            work.row(plan.sides.0, 0usize),
            a_col,
            &mut self.shared,
            tiles.0,
            full,
        );
        b.map.load(
            &b.operand.codes.words,
            work.row(plan.sides.1, 0usize),
            b_col,
            &mut self.shared,
            tiles.1,
            full,
        );
    }

    /// The producer's step: waits for the stage to be free, and starts filling it from column `k`.
    pub fn produce(&mut self, a: &Mapped, b: &Mapped, work: &Work, k: usize) {
        let plan = comptime![self.plan];
        let full = self.full(self.stage());
        // A new barrier counts the phase before its first as complete, so the first lap does not wait.
        barrier(BarrierOp::Wait, full + 8, self.position[1] ^ 1, plan.target);
        barrier(BarrierOp::ArriveExpecting, full, plan.stage_bytes() as u32, plan.target);
        self.copy(a, b, work, k);
        self.advance();
    }

    /// Waits for the stage at column `k` to be full. In the model, fills it.
    pub fn acquire(&mut self, a: &Mapped, b: &Mapped, work: &Work, k: usize) {
        let target = comptime![self.plan.target];
        if target.is_native() {
            barrier(BarrierOp::Wait, self.full(self.stage()), self.position[1], target);
        } else {
            self.copy(a, b, work, k);
            sync_cube();
        }
    }

    /// Hands the stage back. This wave's reads of it must have finished.
    pub fn release(&mut self) {
        if UNIT_POS as usize % WAVE == 0 {
            barrier(
                BarrierOp::Arrive,
                self.full(self.stage()) + 8,
                1u32,
                comptime![self.plan.target],
            );
        }
        self.advance();
    }
}
