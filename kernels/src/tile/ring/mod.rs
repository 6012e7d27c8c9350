//! Hopper's ring: the stages that a producer fills through the copy engine, and consumers empty.
//! It is for a kernel that calls [`wgmma`](crate::isa::wgmma) itself, as `wgmma_product` does.
//!
//! Each stage has two barriers. `full` completes when its bytes have landed, and `empty` when every
//! consuming wave has finished with it. Each unit walks the ring with a stage and a phase of its own.
//!
//! A unit whose wait has run out of time no longer waits, signals or copies. It runs on to the end
//! of the kernel, and so does every other unit once its own wait has run out.

mod plan;

pub use plan::{CONSUMERS, WgmmaPlan};

use super::Work;
use crate::Words;
use crate::isa::barrier::{BARRIER_BYTES, Signal, Watchdog, signal, wait};
use crate::isa::tma::{TileMap, address, start_tile_copy};
use crate::isa::wgmma::WARPGROUP;
use crate::packing::word_of;
use crate::view::AnyView;
use cubecl::prelude::*;
use plan::ALIGNMENT;

const WAVE: usize = 32;

/// An operand, and the way that the engine reads its codes.
#[derive(CubeType, CubeLaunch)]
pub struct Mapped {
    /// The operand.
    pub view: AnyView,
    map: TileMap,
}

/// The stages, and one unit's place among them.
#[derive(CubeType)]
pub struct Ring {
    /// The memory of the stages and their barriers.
    pub shared: Words,
    stage: usize,
    /// The parity of the current lap.
    phase: u32,
    /// Whether all of this unit's waits have ended in time.
    in_time: bool,
    /// Its shape.
    #[cube(comptime)]
    pub plan: WgmmaPlan,
}

#[cube]
impl Ring {
    /// Sets up the barriers. Every unit of the cube must call it, and bind the result as mutable.
    pub fn new(#[comptime] plan: WgmmaPlan) -> Ring {
        let ring = Ring {
            shared: Words::aligned_shared(plan.ring_bytes() / 4, 1usize, ALIGNMENT),
            stage: 0usize,
            phase: 0u32,
            in_time: true,
            plan,
        };
        if UNIT_POS < plan.stages as u32 {
            signal(Signal::Init, ring.full(UNIT_POS as usize), 1u32);
            signal(
                Signal::Init,
                ring.empty(UNIT_POS as usize),
                (CONSUMERS * WARPGROUP / WAVE) as u32,
            );
        }
        sync_cube();
        ring
    }

    /// The address of a stage's `full` barrier. The barriers follow the stages.
    fn full(&self, stage: usize) -> u32 {
        let plan = comptime![self.plan];
        address(&self.shared, stage * (2 * BARRIER_BYTES) + plan.stages * plan.stage_bytes())
    }

    fn empty(&self, stage: usize) -> u32 {
        self.full(stage) + BARRIER_BYTES as u32
    }

    /// Where the current stage's tile of A starts in [`Ring::shared`], in bytes.
    pub fn a_tile(&self) -> usize {
        self.stage * comptime![self.plan.stage_bytes()]
    }

    /// The same for its tile of B.
    pub fn b_tile(&self) -> usize {
        self.a_tile() + comptime![self.plan.a_copy().size()]
    }

    fn advance(&mut self) {
        let wraps = self.stage + 1 == comptime![self.plan.stages];
        self.stage = select(wraps, 0usize, self.stage + 1);
        self.phase ^= wraps as u32;
    }

    /// The producer's step: waits for the stage to be free, starts filling it from column `k`, and
    /// moves on to the next.
    pub fn fill(&mut self, a: &Mapped, b: &Mapped, work: &Work, k: usize, watchdog: &mut Watchdog) {
        let plan = comptime![self.plan];
        if self.in_time {
            // A new barrier counts the phase before its first as complete, so the first lap does not wait.
            self.in_time = wait(self.empty(self.stage), self.phase ^ 1, watchdog);
        }
        if self.in_time {
            let (full, a_tile, b_tile) = (self.full(self.stage), self.a_tile(), self.b_tile());
            signal(Signal::ArriveExpecting, full, plan.stage_bytes() as u32);
            let (a_row, b_row) = (work.row(plan.a_role, 0usize), work.row(plan.b_role(), 0usize));
            let (a_col, b_col) = (word_of(k, plan.a.format) * 4, word_of(k, plan.b.format) * 4);
            let (a_to, b_to) = (address(&self.shared, a_tile), address(&self.shared, b_tile));
            start_tile_copy(&a.map, &a.view.codes.words, a_row, a_col, a_to, full);
            start_tile_copy(&b.map, &b.view.codes.words, b_row, b_col, b_to, full);
        }
        self.advance();
    }

    /// Waits for the stage to be full.
    pub fn acquire(&mut self, watchdog: &mut Watchdog) {
        if self.in_time {
            self.in_time = wait(self.full(self.stage), self.phase, watchdog);
        }
    }

    /// Hands the stage back, and moves on to the next. This wave's reads of it must have finished.
    pub fn release(&mut self) {
        if self.in_time && UNIT_POS as usize % WAVE == 0 {
            signal(Signal::Arrive, self.empty(self.stage), 1u32);
        }
        self.advance();
    }
}
