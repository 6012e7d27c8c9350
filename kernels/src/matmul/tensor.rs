//! The product on a matrix instruction, fed through a pipeline of shared-memory stages.

use super::epilogue::Epilogue;
use super::stage::Stages;
use super::tensor_plan::{Feed, InnerScales, TensorPlan};
use super::work::{Operand, Problem, Side, Work};
use crate::isa::convert::widen_to_f16;
use crate::isa::copy::{commit_copies, wait_for_copies};
use crate::isa::mma::{lane_group, lane_row, multiply};
use crate::packing::{RUN, copy, part, words_for};
use cubecl::prelude::*;
use lowbit_formats::Format;
use lowbit_formats::codec::{INFINITY, MAGNITUDE};

/// Computes one tile for each cube.
#[cube(launch_unchecked, create_dummy_kernel)]
pub fn tensor_product(
    x: &Operand,
    w: &Operand,
    problem: &Problem,
    epilogue: &mut Epilogue,
    #[comptime] plan: TensorPlan,
) {
    let (mma, shape, target) = (plan.mma, plan.fragments(), plan.target);
    let (outputs, ahead) = (shape.outputs(), plan.stages - 1);
    let work = problem.work(plan.tile().0, plan.tile().1);
    let wave = UNIT_POS as usize / mma.wave();
    let (top, left) = (
        wave / plan.waves.1 * plan.wave_tile.0,
        wave % plan.waves.1 * plan.wave_tile.1,
    );

    let mut x_stages = Stages::new(Side::Activations, plan);
    let mut w_stages = Stages::new(Side::Weights, plan);
    #[unroll]
    for stage in 0..ahead {
        let k = work.k_start + stage * plan.depth;
        let (x_held, w_held) = (
            x_stages.start_load(x, &work, stage, k),
            w_stages.start_load(w, &work, stage, k),
        );
        commit_copies(target);
        x_stages.finish_load(&x_held, stage);
        w_stages.finish_load(&w_held, stage);
    }

    let mut sums = Array::<f32>::new(plan.bands() * outputs);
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

        let weights = fragments(&w_stages, w, &work, stage, left, k, shape.w_strips);
        #[unroll]
        for band in 0..plan.bands() {
            let band_top = top + band * 16;
            let activations = fragments(&x_stages, x, &work, stage, band_top, k, mma.x_strips());
            let mut partial = if plan.promotes() {
                Array::<f32>::new(outputs)
            } else {
                part::<f32>(&sums, band * outputs, outputs)
            };
            multiply(&activations, &weights, &mut partial, shape, target);
            #[unroll]
            for i in 0..outputs {
                if plan.promotes() {
                    let (down, across) = output_place(band_top, left, i, plan);
                    let x_scale = stage_scale(&x_stages, x, &work, down, k);
                    sums[band * outputs + i] +=
                        partial[i] * stage_scale(&w_stages, w, &work, across, k) * x_scale;
                } else {
                    sums[band * outputs + i] = partial[i];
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
    for band in 0..plan.bands() {
        #[unroll]
        for pair in 0..outputs / 2 {
            let (down, across) = output_place(top + band * 16, left, 2 * pair, plan);
            let first = band * outputs + 2 * pair;
            epilogue.store(
                &work,
                down,
                across,
                sums[first] * plan.correction(),
                sums[first + 1] * plan.correction(),
            );
        }
    }
}

/// Where in the cube's tile this unit's output number `i` of a band lies.
#[cube]
fn output_place(
    top: usize,
    left: usize,
    #[comptime] i: usize,
    #[comptime] plan: TensorPlan,
) -> (usize, usize) {
    let mma = plan.mma;
    let (x_strip, w_strip) = (
        i / mma.sums() % mma.x_strips(),
        i / mma.sums() / mma.x_strips(),
    );
    (
        top + lane_row(mma) + x_strip * mma.strip(),
        left + lane_group(mma) * mma.sums() + (w_strip * mma.strip() + i % mma.sums()),
    )
}

/// The scale of a tile row's sums over the stage at column `k`.
#[cube]
fn stage_scale(stages: &Stages, operand: &Operand, work: &Work, offset: usize, k: usize) -> f32 {
    let side = comptime![stages.side];
    if comptime![stages.plan.operand(side).scales_sums()] {
        operand.scale(work.row(side, offset), k)
    } else {
        1.0f32.runtime()
    }
}

/// This lane's words of `strips` strips from tile row `first` on, as `[strip][term][word]`.
#[cube]
fn fragments(
    stages: &Stages,
    operand: &Operand,
    work: &Work,
    stage: usize,
    first: usize,
    k: usize,
    #[comptime] strips: usize,
) -> Array<u32> {
    let (side, plan) = comptime![(stages.side, stages.plan)];
    let (fed, mma, runs) = (plan.operand(side), plan.mma, plan.lane_runs());
    let count = comptime![words_for(RUN, mma.w)];
    let mut words = Array::<u32>::new(strips * fed.terms() * runs * count);
    #[unroll]
    for strip in 0..strips {
        let offset = first + lane_row(mma) + strip * mma.strip();
        #[unroll]
        for i in 0..runs {
            let run = lane_group(mma) * runs + i;
            let codes = stages.run(stage, offset, run);
            let start = (strip * fed.terms() * runs + i) * count;
            if comptime![matches!(fed.feed, Feed::Direct | Feed::Halved)] {
                copy::<u32>(&codes, 0usize, &mut words, start, count);
            } else if comptime![mma.w == Format::F16] {
                copy::<u32>(
                    &widen_to_f16(&codes, RUN, fed.format, plan.target),
                    0usize,
                    &mut words,
                    start,
                    count,
                );
            } else {
                let mut values = if comptime![fed.scales == InnerScales::Short] {
                    operand.values(&codes, work.row(side, offset), k + run * RUN, RUN)
                } else {
                    operand.codes.decode(&codes, RUN)
                };
                #[unroll]
                for term in 0..fed.terms() {
                    copy::<u32>(
                        &take_bf16(&mut values),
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

/// Packs the top halves of a run of values, and leaves in each what its top half missed.
#[cube]
fn take_bf16(values: &mut Array<f32>) -> Array<u32> {
    let mut words = Array::<u32>::new(RUN / 2);
    #[unroll]
    for i in 0..RUN {
        let bits = values[i].to_bits();
        let top = bits & 0xFFFF_0000;
        words[i / 2] |= if comptime![i % 2 == 0] {
            bits >> 16
        } else {
            top
        };
        values[i] = select(
            (bits & MAGNITUDE) == INFINITY,
            0.0f32,
            values[i] - f32::from_bits(top),
        );
    }
    words
}
