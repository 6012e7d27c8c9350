//! The stages that a producer fills through the copy engine, and consumers empty.
//!
//! Each stage has two barriers. `full` completes when its bytes have landed, and `empty` when every
//! consuming wave has finished with it. Each unit walks the ring with a stage and a phase of its own.

use super::specialised_plan::{ALIGNMENT, CONSUMERS, SpecialisedPlan};
use super::work::{Operand, Work};
use crate::Words;
use crate::isa::barrier::{BARRIER_BYTES, Signal, signal, wait};
use crate::isa::tma::TileMap;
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
        let mut ring = Ring { shared, position: Array::<u32>::new(2usize), plan };
        let (full, acts) = (ring.full(UNIT_POS as usize), UNIT_POS < plan.stages as u32);
        signal(Signal::Init, &mut ring.shared, full, 1u32, acts, plan.target);
        let waves = CONSUMERS * WARPGROUP / WAVE;
        signal(
            Signal::Init,
            &mut ring.shared,
            full + BARRIER_BYTES,
            waves as u32,
            acts,
            plan.target,
        );
        sync_cube();
        ring
    }

    /// Where a stage's `full` barrier is. Its `empty` one follows.
    fn full(&self, stage: usize) -> usize {
        let plan = comptime![self.plan];
        stage * (2 * BARRIER_BYTES) + plan.stages * plan.stage_bytes()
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

    /// Moves on to the next stage.
    pub fn advance(&mut self) {
        let wraps = self.stage() + 1 == comptime![self.plan.stages];
        self.position[0] = select(wraps, 0u32, self.position[0] + 1);
        self.position[1] ^= wraps as u32;
    }

    /// The producer's step: waits for the stage to be free, and starts filling it from column `k`.
    pub fn fill(&mut self, a: &Mapped, b: &Mapped, work: &Work, k: usize) {
        let (plan, target) = comptime![(self.plan, self.plan.target)];
        let (full, tiles) = (self.full(self.stage()), self.tiles());
        // A new barrier counts the phase before its first as complete, so the first lap does not wait.
        let free = wait(&self.shared, full + BARRIER_BYTES, self.position[1] ^ 1, target);
        let acts = (UNIT_POS == 0 && free) | target.is_native();
        signal(
            Signal::ArriveExpecting,
            &mut self.shared,
            full,
            plan.stage_bytes() as u32,
            acts,
            target,
        );
        let (a_row, b_row) = (work.row(plan.sides.0, 0usize), work.row(plan.sides.1, 0usize));
        let (a_col, b_col) = (word_of(k, plan.a.format) * 4, word_of(k, plan.b.format) * 4);
        a.map.load(&a.operand.codes.words, (a_row, a_col), &mut self.shared, tiles.0, full, target);
        b.map.load(&b.operand.codes.words, (b_row, b_col), &mut self.shared, tiles.1, full, target);
    }

    /// Waits for the stage at column `k` to be full. The model fills it first, and spoils it if the chip
    /// would have hung.
    pub fn acquire(&mut self, a: &Mapped, b: &Mapped, work: &Work, k: usize) {
        let target = comptime![self.plan.target];
        if !target.is_native() {
            self.fill(a, b, work, k);
        }
        let ready = wait(&self.shared, self.full(self.stage()), self.position[1], target);
        if !target.is_native() {
            let first = self.tiles().1 / 4;
            if !ready {
                self.shared.set(first + UNIT_POS as usize, u32::MAX);
            }
            sync_cube();
        }
    }

    /// Hands the stage back. This wave's reads of it must have finished.
    pub fn release(&mut self) {
        let (empty, leads) =
            (self.full(self.stage()) + BARRIER_BYTES, UNIT_POS as usize % WAVE == 0);
        signal(Signal::Arrive, &mut self.shared, empty, 1u32, leads, comptime![self.plan.target]);
        self.advance();
    }
}
