//! The main loop of a large product, on the chip's matrix instruction.
//!
//! Packed codes go through a ring of stages in shared memory, by `cp.async` where the chip has it,
//! so that later steps load while this one is multiplied. They are decoded in registers, if at all.

mod fragments;
mod plan;
mod stages;

pub use plan::PipelinePlan;

use super::{Role, Sums, Work};
use crate::isa::copy::{commit_copies, wait_for_copies};
use crate::isa::mma::{multiply, output_place, pin_register_order};
use crate::packing::{RUN, part};
use crate::view::AnyView;
use crate::{require, require_cube_of};
use cubecl::prelude::*;
use fragments::Place;
use plan::Feed;
use stages::Stages;

/// Computes one cube's tile of `X·Wᵀ`, with all of both views' scales applied. Every unit of the
/// cube must make each call.
///
/// ```
/// # use cubecl::prelude::*;
/// # use lowbit_kernels::{tile::*, view::*};
/// #[cube]
/// fn squares(x: &AnyView, w: &AnyView, y: &mut AnyViewMut, #[comptime] plan: PipelinePlan) {
///     let work = Work::of_cube(x, w, plan.tile());
///     let mut pipeline = Pipeline::new(x, w, &work, plan);
///     while pipeline.has_steps() {
///         let step = pipeline.advance();
///         pipeline.multiply(step);
///     }
///     pipeline.finish().for_each(|row, col, sum| y.set(row, col, sum * sum));
/// }
/// # fn main() {}
/// ```
#[derive(CubeType)]
pub struct Pipeline<'a> {
    x: Stages<'a>,
    w: Stages<'a>,
    work: &'a Work,
    sums: Array<f32>,
    /// The first column of the next step.
    k: usize,
    /// The stage that is multiplied next, and the one that is filled meanwhile.
    stage: usize,
    spare: usize,
    /// The first row and column of this wave's part of the tile.
    top: usize,
    left: usize,
    /// The calls to `advance` that no `multiply` has followed, while the kernel is compiled.
    #[cube(comptime)]
    waiting: isize,
    #[cube(comptime)]
    plan: PipelinePlan,
}

/// A step whose codes have arrived in shared memory. Give it to [`Pipeline::multiply`].
#[derive(CubeType)]
#[must_use = "the pipeline goes on only once the step is multiplied"]
pub struct Step {
    k: usize,
    /// A later step's codes, on a chip that copies through registers.
    x_held: Array<u32>,
    w_held: Array<u32>,
}

#[cube]
impl<'a> Pipeline<'a> {
    /// Starts loading the first steps. The result must be bound as mutable.
    pub fn new(
        x: &'a AnyView,
        w: &'a AnyView,
        work: &'a Work,
        #[comptime] plan: PipelinePlan,
    ) -> Pipeline<'a> {
        require_cube_of(plan.units(), "Pipeline");
        let wave = UNIT_POS as usize / plan.mma.wave();
        let top = wave / plan.waves.cols * plan.wave_tile.rows;
        let left = wave % plan.waves.cols * plan.wave_tile.cols;
        let mut x = Stages::new(x, work, Role::Activations, plan);
        let mut w = Stages::new(w, work, Role::Weights, plan);
        #[unroll]
        for stage in 0..plan.stages - 1 {
            let k = work.k_start + stage * plan.depth;
            let (x_held, w_held) = (x.start_load(stage, k), w.start_load(stage, k));
            commit_copies(plan.target);
            x.finish_load(&x_held, stage);
            w.finish_load(&w_held, stage);
        }
        Pipeline::<'a> {
            x,
            w,
            work,
            sums: Array::<f32>::new(plan.x_fragments() * plan.fragments().outputs()),
            k: work.k_start,
            stage: 0usize,
            spare: comptime![plan.stages - 1].runtime(),
            top,
            left,
            waiting: comptime![0isize],
            plan,
        }
    }

    /// Whether some of K is left.
    pub fn has_steps(&self) -> bool {
        self.k < self.work.k_end
    }

    /// Waits for the next step's codes, and starts loading those of a later one.
    pub fn advance(&mut self) -> Step {
        let plan = comptime![self.plan];
        self.require_no_step_waiting();
        // One barrier does two jobs: this stage has landed, and the spare is no longer being read.
        wait_for_copies(plan.stages - 2, plan.target);
        sync_cube();
        let (k, spare) = (self.k, self.spare);
        let later = k + (plan.stages - 1) * plan.depth;
        let (x_held, w_held) = (self.x.start_load(spare, later), self.w.start_load(spare, later));
        commit_copies(plan.target);
        comptime![self.waiting += 1];
        Step { k, x_held, w_held }
    }

    /// Adds a step's products to the sums.
    pub fn multiply(&mut self, step: Step) {
        let plan = comptime![self.plan];
        let (stage, spare) = (self.stage, self.spare);
        #[unroll]
        for i in 0..plan.depth / plan.step {
            let at = Place { stage, k: step.k, first_run: i * plan.step / RUN };
            self.multiply_fragments(&at, step.k + i * plan.step);
        }
        self.x.finish_load(&step.x_held, spare);
        self.w.finish_load(&step.w_held, spare);
        comptime![self.waiting -= 1];
        self.spare = stage;
        self.stage = select(stage == plan.stages - 1, 0usize, stage + 1);
        self.k += plan.depth;
    }

    /// Adds the products of the fragments at one place, whose first column is `k`.
    fn multiply_fragments(&mut self, at: &Place, k: usize) {
        let plan = comptime![self.plan];
        let (mma, shape) = (plan.mma, plan.fragments());
        let (outputs, height) = (shape.outputs(), mma.strip());
        let mut weights = self.w.fragments(at, self.left, 0usize, plan.wave_tile.cols);
        if comptime![plan.feed(Role::Weights) == Feed::Direct] {
            pin_register_order(&mut weights, at.k as u32 % 2, shape);
        }
        #[unroll]
        for fragment in 0..plan.x_fragments() {
            let (below, first) = (fragment * height, fragment * outputs);
            let activations = self.x.fragments(at, self.top, below, height);
            let mut partial = if plan.promotes {
                Array::<f32>::new(outputs)
            } else {
                part::<f32>(&self.sums, first, outputs)
            };
            multiply(&activations, &weights, &mut partial, shape, plan.target);
            #[unroll]
            for i in 0..outputs {
                if plan.promotes {
                    let (down, across) = output_place(i, mma);
                    let x_scale = self.x.step_scale(self.top + below + down, k);
                    let w_scale = self.w.step_scale(self.left + across, k);
                    self.sums[first + i] += partial[i] * w_scale * x_scale;
                } else {
                    self.sums[first + i] = partial[i];
                }
            }
        }
    }

    /// The finished sums.
    pub fn finish(self) -> Sums<'a> {
        let plan = comptime![self.plan];
        let outputs = plan.fragments().outputs();
        self.require_no_step_waiting();
        // Shared memory must outlive the copies that were started past the end.
        wait_for_copies(0usize, plan.target);
        let mut sums = Sums::new(self.work, plan.exchange());
        #[unroll]
        for fragment in 0..plan.x_fragments() {
            #[unroll]
            for pair in 0..outputs / 2 {
                let (down, across) = output_place(2 * pair, plan.mma);
                let (down, across) =
                    (self.top + down + fragment * plan.mma.strip(), self.left + across);
                let first = fragment * outputs + 2 * pair;
                sums.push(
                    down,
                    across,
                    self.sum(first, down, across),
                    self.sum(first + 1, down, across + 1),
                );
            }
        }
        if comptime![plan.lender() == Role::Weights] {
            sums.reusing(self.w.shared)
        } else {
            sums.reusing(self.x.shared)
        }
    }

    /// Only `multiply` moves on along K, so without it the loop would never end.
    fn require_no_step_waiting(&self) {
        require(
            comptime![self.waiting == 0],
            comptime!["each `Pipeline::advance` is followed by one `multiply`".to_owned()],
        );
    }

    /// This unit's sum number `i`, which lies at a place in the tile, with its last scales applied.
    fn sum(&self, #[comptime] i: usize, down: usize, across: usize) -> f32 {
        let sum = self.sums[i] * comptime![self.plan.correction()];
        self.x.apply_outer_scale(down, self.w.apply_outer_scale(across, sum))
    }
}
