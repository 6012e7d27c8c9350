//! From an operand's stage to the registers that the matrix instruction reads.

use super::plan::Feed;
use super::stages::{Stages, StagesExpand};
use crate::isa::convert::widen_to_f16;
use crate::isa::mma::{lane_group, lane_row};
use crate::isa::widen::{take_bf16, widen_to_bf16};
use crate::packing::{RUN, copy, words_for};
use crate::tile::BlockScales;
use cubecl::prelude::*;
use lowbit_formats::Format;

/// Where in the ring some fragments start.
#[derive(CubeType)]
pub(super) struct Place {
    pub stage: usize,
    /// The stage's first column in the operand.
    pub k: usize,
    /// The fragments' first run in the stage.
    pub first_run: usize,
}

#[cube]
impl<'a> Stages<'a> {
    /// The scale that changes along K, for a row of the tile, at column `k`.
    fn block_scale(&self, offset: usize, k: usize) -> f32 {
        let role = comptime![self.role];
        #[comptime]
        match &self.view.scales {
            ComptimeOption::Some(scales) => {
                if comptime![self.plan.operand(role).scales == BlockScales::None] {
                    1.0f32.runtime()
                } else {
                    scales.local(self.work.row(role, offset), k)
                }
            }
            ComptimeOption::None => 1.0f32.runtime(),
        }
    }

    /// What multiplies the sums of a row of the tile over the step at column `k`.
    pub fn step_scale(&self, offset: usize, k: usize) -> f32 {
        if comptime![self.plan.operand(self.role).scales_sums()] {
            self.block_scale(offset, k)
        } else {
            1.0f32.runtime()
        }
    }

    /// A finished sum of a row of the tile, times the scales that are the same all along K.
    pub fn apply_outer_scale(&self, offset: usize, sum: f32) -> f32 {
        let (role, kind) = comptime![(self.role, self.view.kind)];
        #[comptime]
        match &self.view.scales {
            ComptimeOption::Some(scales) => {
                if comptime![self.plan.operand(role).scales == BlockScales::None] {
                    sum * scales.at(self.work.row(role, offset), 0usize)
                } else if comptime![kind != kind.without_global()] {
                    sum * scales.global_factor()
                } else {
                    sum
                }
            }
            ComptimeOption::None => sum,
        }
    }

    /// This lane's words of the `rows` rows from `first + below` on, as `[row][term][word]`.
    pub fn fragments(
        &self,
        at: &Place,
        first: usize,
        #[comptime] below: usize,
        #[comptime] rows: usize,
    ) -> Array<u32> {
        let (role, plan) = comptime![(self.role, self.plan)];
        let (kind, mma, runs, target) =
            (plan.operand(role), plan.mma, plan.lane_runs(), plan.target);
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
                let codes = self.run(at.stage, row, below, run);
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
                    let scale =
                        self.block_scale(self.tile_row(row + below), at.k + block_start * RUN);
                    let pairs =
                        widen_to_bf16(&codes, scale, kind.is_folded(), RUN, kind.format, target);
                    copy::<u32>(&pairs, 0usize, &mut words, start, count);
                } else {
                    let mut values = self.view.codes.decode(&codes, RUN);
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
}
