//! The product that reads operands straight into registers. With few rows of activations, weights
//! are used once, and staging them in shared memory would only add a copy.

use super::problem::Problem;
use crate::isa::Target;
use crate::isa::team::{Fold, reduce_each};
use crate::packing::copy;
use crate::tile::{Epilogue, Role};
use crate::view::AnyView;
use cubecl::prelude::*;

/// The comptime shape of [`streamed_product()`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamedPlan {
    /// The rows of activations that a unit takes.
    pub rows: usize,
    /// The rows of weights that a unit takes: an even number.
    pub cols: usize,
    /// The values along K that it takes at each step.
    pub len: usize,
    /// The adjacent units that share those rows, and read them side by side.
    pub team: usize,
    /// The units of a cube.
    pub units: usize,
    /// The chip.
    pub target: Target,
}

impl StreamedPlan {
    /// The columns of a cube's tile.
    pub const fn tile_n(self) -> usize {
        self.units / self.team * self.cols
    }
}

/// Computes one tile for each cube.
#[cube(launch_unchecked, create_dummy_kernel)]
pub fn streamed_product(
    x: &AnyView,
    w: &AnyView,
    problem: &Problem,
    epilogue: &mut Epilogue,
    #[comptime] plan: StreamedPlan,
) {
    let (rows, cols, len) = (plan.rows, plan.cols, plan.len);
    let work = problem.work(rows, plan.tile_n());
    let lane = if plan.team == 1 { 0usize.runtime() } else { UNIT_POS as usize % plan.team };
    let first_col = UNIT_POS as usize / plan.team * cols;

    let mut sums = Array::<f32>::new(rows * cols);
    for k in range_stepped(work.k_start + lane * len, work.k_end, plan.team * len) {
        let mut weights = Array::<f32>::new(cols * len);
        #[unroll]
        for j in 0..cols {
            let row = work.row(Role::Weights, first_col + j);
            let values = w.decode_scaled(&w.codes.load_packed(row, k, len), row, k, len);
            copy::<f32>(&values, 0usize, &mut weights, j * len, len);
        }
        #[unroll]
        for i in 0..rows {
            let row = work.row(Role::Activations, i);
            let values = x.decode_scaled(&x.codes.load_packed(row, k, len), row, k, len);
            #[unroll]
            for step in 0..len {
                #[unroll]
                for j in 0..cols {
                    sums[i * cols + j] += values[step] * weights[j * len + step];
                }
            }
        }
    }

    let mut totals = Array::<u32>::new(rows * cols);
    #[unroll]
    for i in 0..rows * cols {
        totals[i] = sums[i].to_bits();
    }
    reduce_each(&mut totals, rows * cols, Fold::Sum, plan.team, plan.units, plan.target);
    if lane == 0 {
        // A CPU's tile is large, and its compiler slow on unrolled stores.
        #[unroll(!plan.target.on_cpu())]
        for pair in 0..rows * cols / 2 {
            let (first, second) =
                (f32::from_bits(totals[pair * 2]), f32::from_bits(totals[pair * 2 + 1]));
            epilogue.store_pair(&work, pair * 2 / cols, first_col + pair * 2 % cols, first, second);
        }
    }
}
