//! The product on a matrix instruction, fed through a pipeline of shared-memory stages.

use super::epilogue::Epilogue;
use super::mma_plan::{Feed, MmaPlan};
use super::stage::Stages;
use super::work::{Operand, Problem, Role, Work};
use crate::isa::convert::widen_to_f16;
use crate::isa::copy::{commit_copies, wait_for_copies};
use crate::isa::mma::{lane_group, lane_row, multiply, output_place, pin_register_order};
use crate::isa::widen::{take_bf16, widen_to_bf16};
use crate::packing::{RUN, copy, part, words_for};
use cubecl::prelude::*;
use lowbit_formats::Format;

/// Computes one tile for each cube.
#[cube(launch_unchecked, create_dummy_kernel)]
pub fn mma_product(
    x: &Operand,
    w: &Operand,
    problem: &Problem,
    epilogue: &mut Epilogue,
    #[comptime] plan: MmaPlan,
) {
    let (mma, shape, target) = (plan.mma, plan.fragments(), plan.target);
    let (outputs, ahead) = (shape.outputs(), plan.stages - 1);
    let work = problem.work(plan.tile().rows, plan.tile().cols);
    let wave = UNIT_POS as usize / mma.wave();
    let (top, left) = (
        wave / plan.waves.cols * plan.wave_tile.rows,
        wave % plan.waves.cols * plan.wave_tile.cols,
    );

    let mut x_stages = Stages::new(Role::Activations, plan);
    let mut w_stages = Stages::new(Role::Weights, plan);
    #[unroll]
    for stage in 0..ahead {
        let k = work.k_start + stage * plan.depth;
        let (x_held, w_held) =
            (x_stages.start_load(x, &work, stage, k), w_stages.start_load(w, &work, stage, k));
        commit_copies(target);
        x_stages.finish_load(&x_held, stage);
        w_stages.finish_load(&w_held, stage);
    }

    let mut sums = Array::<f32>::new(plan.strips() * outputs);
    let mut stage = 0usize;
    let mut spare = ahead.runtime();
    for k in range_stepped(work.k_start, work.k_end, plan.depth) {
        // One barrier does two jobs: this stage has landed, and the spare is no longer being read.
        wait_for_copies(ahead - 1, target);
        sync_cube();
        let next = k + ahead * plan.depth;
        let (x_held, w_held) = (
            x_stages.start_load(x, &work, spare, next),
            w_stages.start_load(w, &work, spare, next),
        );
        commit_copies(target);

        #[unroll]
        for step in 0..plan.depth / plan.step {
            let at = Place { stage, k, first_run: step * plan.step / RUN };
            let mut weights =
                fragments(&w_stages, w, &work, &at, left, 0usize, plan.wave_tile.cols);
            if comptime![plan.feed(Role::Weights) == Feed::Direct] {
                pin_register_order(&mut weights, k as u32 % 2, shape);
            }
            #[unroll]
            for strip in 0..plan.strips() {
                let below = strip * mma.strip();
                let activations = fragments(&x_stages, x, &work, &at, top, below, mma.strip());
                let mut partial = if plan.promotes {
                    Array::<f32>::new(outputs)
                } else {
                    part::<f32>(&sums, strip * outputs, outputs)
                };
                multiply(&activations, &weights, &mut partial, shape, target);
                #[unroll]
                for i in 0..outputs {
                    if plan.promotes {
                        let (down, across) = output_place(i, mma);
                        let x_scale = step_scale(
                            &x_stages,
                            x,
                            &work,
                            top + below + down,
                            k + step * plan.step,
                        );
                        let w_scale =
                            step_scale(&w_stages, w, &work, left + across, k + step * plan.step);
                        sums[strip * outputs + i] += partial[i] * w_scale * x_scale;
                    } else {
                        sums[strip * outputs + i] = partial[i];
                    }
                }
            }
        }

        x_stages.finish_load(&x_held, spare);
        w_stages.finish_load(&w_held, spare);
        spare = stage;
        stage = select(stage == ahead, 0usize, stage + 1);
    }
    // Shared memory must outlive the copies that were started past the end.
    wait_for_copies(0usize, target);

    #[unroll]
    for strip in 0..plan.strips() {
        #[unroll]
        for pair in 0..outputs / 2 {
            let (down, across) = output_place(2 * pair, mma);
            let first = strip * outputs + 2 * pair;
            epilogue.store(
                &work,
                top + down + strip * mma.strip(),
                left + across,
                sums[first] * plan.correction(),
                sums[first + 1] * plan.correction(),
            );
        }
    }
}

/// A step of the main loop: its stage, that stage's first column, and its first run there.
#[derive(CubeType)]
struct Place {
    stage: usize,
    k: usize,
    first_run: usize,
}

/// The scale of a tile row's sums over the step at column `k`.
#[cube]
fn step_scale(stages: &Stages, operand: &Operand, work: &Work, offset: usize, k: usize) -> f32 {
    let role = comptime![stages.role];
    if comptime![stages.plan.operand(role).scales_sums()] {
        operand.scale(work.row(role, offset), k)
    } else {
        1.0f32.runtime()
    }
}

/// This lane's words of the `rows` rows from `first + below` on, as `[row][term][word]`.
#[cube]
fn fragments(
    stages: &Stages,
    operand: &Operand,
    work: &Work,
    at: &Place,
    first: usize,
    #[comptime] below: usize,
    #[comptime] rows: usize,
) -> Array<u32> {
    let (role, plan) = comptime![(stages.role, stages.plan)];
    let (kind, mma, runs, target) = (plan.operand(role), plan.mma, plan.lane_runs(), plan.target);
    let feed = plan.feed(role);
    let count = comptime![words_for(RUN, mma.w)];
    let mut words = Array::<u32>::new(rows / mma.strip() * feed.terms() * runs * count);
    #[unroll]
    for held in 0..rows / mma.strip() {
        let row = first + lane_row(mma);
        let below = below + held * mma.strip();
        #[unroll]
        for i in 0..runs {
            let run = at.first_run + lane_group(mma) * runs + i;
            let codes = stages.run(at.stage, row, below, run);
            let start = (held * feed.terms() * runs + i) * count;
            if comptime![matches!(feed, Feed::Direct | Feed::Halved)] {
                copy::<u32>(&codes, 0usize, &mut words, start, count);
            } else if comptime![mma.w == Format::F16] {
                copy::<u32>(
                    &widen_to_f16(&codes, RUN, kind.format, target),
                    0usize,
                    &mut words,
                    start,
                    count,
                );
            } else if comptime![feed == Feed::Widened] {
                // Runs of one block ask for its scale in the same words, so it is loaded once.
                let sharing = kind.folded_runs().unwrap_or(1);
                let block_start = at.first_run + lane_group(mma) * runs + i / sharing * sharing;
                let scale = operand
                    .scale(work.row(role, stages.tile_row(row + below)), at.k + block_start * RUN);
                let pairs =
                    widen_to_bf16(&codes, scale, kind.is_folded(), RUN, kind.format, target);
                copy::<u32>(&pairs, 0usize, &mut words, start, count);
            } else {
                let mut values = operand.codes.decode(&codes, RUN);
                #[unroll]
                for term in 0..feed.terms() {
                    copy::<u32>(
                        &take_bf16(&mut values, RUN, target),
                        0usize,
                        &mut words,
                        start + term * runs * count,
                        count,
                    );
                }
            }
        }
    }
    words
}
