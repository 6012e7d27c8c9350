//! Attention on tiles, after FlashAttention-2. It serves prompts, and decoding too where the chip has
//! a matrix instruction.

use super::problem::{MASKED, NO_MAXIMUM, Problem, Work};
use crate::isa::arithmetic::exp2;
use crate::isa::occupancy::allow_all_registers;
use crate::isa::team::{Fold, reduce};
use crate::tile::{self, Loader, NO_ROW, Tile, TileShape, Tiling};
use crate::view::{AnyView, AnyViewMut, ViewType};
use cubecl::prelude::*;
use lowbit_formats::Format;

/// The comptime shape of [`tiled_attention()`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TiledPlan {
    /// Its rows are the queries that a cube takes.
    pub tiling: Tiling,
    /// The keys that it takes at each step.
    pub keys: usize,
    /// The precision that a matrix instruction rounds the softmax's weights to.
    pub weights: Format,
}

impl TiledPlan {
    /// The tiles of queries, keys and values.
    fn shapes(self, head_size: usize) -> [TileShape; 3] {
        let keys = self.tiling.shape(self.keys, head_size);
        [self.tiling.shape(self.tiling.rows(), head_size), keys, keys.transposed()]
    }

    /// The shared memory that the kernel takes, for these queries, keys and values.
    pub fn shared_bytes(self, head_size: usize, kinds: [ViewType; 3]) -> usize {
        let staged = self.shapes(head_size).into_iter().zip(kinds);
        let staged: usize = staged.map(|(shape, kind)| shape.shared_bytes(kind)).sum();
        // The search for missing pages reduces one value over the cube, in two turns.
        let search = 2 * 4 * self.tiling.units();
        staged + self.tiling.left_bytes(self.keys) + 2 * self.tiling.reduction_bytes() + search
    }
}

/// Computes one tile of queries against one split of their keys, for each cube.
#[cube(launch_unchecked, create_dummy_kernel)]
pub fn tiled_attention(
    q: &AnyView,
    k: &AnyView,
    v: &AnyView,
    problem: &Problem,
    results: &mut AnyViewMut,
    #[comptime] plan: TiledPlan,
) {
    let (tiling, kind) = comptime![(plan.tiling, problem.kind)];
    let (shapes, target) = (plan.shapes(kind.head_size), tiling.target());
    allow_all_registers(target);
    let work = problem.work(tiling.rows(), plan.keys);
    let mut queries = Loader::new(q, comptime![shapes[0]]);
    let mut keys = Loader::new(k, comptime![shapes[1]]);
    let mut values = Loader::new(v, comptime![shapes[2]]);
    queries.fetch_rows(q, 0usize, |line| problem.query_row(&work, line));
    keys.fetch_rows(k, 0usize, |key| problem.cache_row(&work, work.first_key + key));
    let queries = queries.stage(q);

    // Every line sees the keys between these two, so most steps need no mask.
    let all_see_from = problem.visible(&work, tiling.rows() - 1).first;
    let all_see_up_to = usize::min(problem.visible(&work, 0usize).end, work.end_key);
    let all_live = problem.visible(&work, tiling.rows() - 1).end > 0;

    // f16 has little range below 1, so weights that are rounded to it are lifted to its top.
    let lift = comptime![if tiling.is_in_f16() { 32768.0f32 } else { 1.0f32 }];
    let mut maximum = Tile::filled(NO_MAXIMUM, 1usize, tiling);
    let mut total = Tile::zeros(1usize, tiling);
    let mut sums = Tile::zeros(kind.head_size, tiling);
    for first in range_stepped(work.first_key, work.end_key, plan.keys) {
        // Each tile's loads are in flight while the one before it is multiplied.
        let staged_keys = keys.stage(k);
        values.fetch_rows(v, 0usize, |key| problem.cache_row(&work, first + key));
        let mut scores = tile::mma(&queries, &staged_keys).map(|dot| dot * work.score_scale);
        if !all_live || first < all_see_from || first + plan.keys > all_see_up_to {
            let masked = scores.map_indexed(|line, key, score| {
                let seen = problem.visible(&work, line);
                let end = usize::min(seen.end, work.end_key);
                select(first + key >= seen.first && first + key < end, score, MASKED)
            });
            scores.assign(&masked);
        }

        let raised = maximum.zip(&scores.row_max(), |old, new| old.max(new));
        let decay = maximum.zip(&raised, |old, new| exp2(old - new, target));
        let weights = scores.zip(&raised, |score, top| exp2(score - top, target) * lift);
        total.update(&decay, |total, decay| total * decay);
        total.update(&weights.row_sum(), |total, added| total + added);
        maximum.assign(&raised);
        sums.update(&decay, |sum, decay| sum * decay);

        let staged_values = values.stage(v);
        keys.fetch_rows(k, 0usize, |key| problem.cache_row(&work, first + plan.keys + key));
        tile::mma_tile_into(&mut sums, &weights, &staged_values, plan.weights);
    }

    let broken = lacks_a_page(problem, &work, tiling);
    let normalised = sums.zip(&total, |sum, total| work.normalise(sum, total, broken));
    results.store_rows(0usize, &normalised, |line| problem.result_row(&work, line, work.split));
    if kind.partial {
        let size = kind.head_size;
        results.store_rows(size, &maximum, |line| problem.result_row(&work, line, work.split));
        results.store_rows(size + 1, &total, |line| problem.result_row(&work, line, work.split));
    }
}

/// Whether any page of the cube's keys does not exist.
#[cube]
fn lacks_a_page(problem: &Problem, work: &Work, #[comptime] tiling: Tiling) -> bool {
    let mut lacking = 0u32;
    let page_size = comptime![problem.kind.page_size];
    if page_size.is_some() {
        let (size, units) = comptime![(page_size.unwrap_or(1), tiling.units())];
        let pages = (work.end_key + (size - 1)) / size;
        for page in range_stepped(work.first_key / size + UNIT_POS as usize, pages, units) {
            let key = usize::max(page * size, work.first_key);
            lacking |= (key < work.end_key && problem.cache_row(work, key) == NO_ROW) as u32;
        }
        lacking = reduce(lacking, Fold::Max, units, units, tiling.target());
    }
    lacking != 0
}
