//! Joining the partial results of a cache that was split.

use super::problem::NO_MAXIMUM;
use crate::isa::Target;
use crate::isa::arithmetic::exp2;
use crate::isa::team::{Fold, reduce, reduce_each};
use crate::packing::RUN;
use crate::view::{AnyView, AnyViewMut, Values};
use cubecl::prelude::*;
use lowbit_formats::codec::{INFINITY, MAGNITUDE};

/// The units of a cube of [`merge_splits()`].
pub const MERGE_UNITS: usize = 64;
/// The columns of a partial result past its head: its maximum, the sum of its weights, and padding.
pub const PARTIAL_EXTRA_COLS: usize = RUN;

/// The units that share each run of [`merge_splits()`]'s output, and take the parts in turn.
pub fn merge_team(target: Target) -> usize {
    target.plane_width().min(32)
}

/// Averages `parts` results for each row of `output`, each by its share of the softmax's weights.
#[cube(launch_unchecked, create_dummy_kernel)]
pub fn merge_splits(
    partials: &AnyView,
    parts: usize,
    output: &mut AnyViewMut,
    #[comptime] target: Target,
) {
    let (team, unit) = (comptime![merge_team(target)], CUBE_POS * MERGE_UNITS + UNIT_POS as usize);
    let (rows, head_size) = (output.view.rows, output.view.cols);
    let run = output.view.run_of(unit / team, RUN);

    let mut maximum = NO_MAXIMUM.runtime();
    for part in range_stepped(unit % team, parts, team) {
        maximum = f32::max(maximum, partials.at(part * rows + run.row(), head_size));
    }
    let maximum =
        f32::from_bits(reduce(maximum.to_bits(), Fold::MaxF32, team, MERGE_UNITS, target));

    // The sum of the weights follows the run's sums, so that one reduction takes both.
    let mut sums = Array::<u32>::new(RUN + 1);
    for part in range_stepped(unit % team, parts, team) {
        let row = part * rows + run.row();
        let decay = exp2(partials.at(row, head_size) - maximum, target);
        let weight = partials.at(row, head_size + 1) * decay;
        let values = partials.read(&run.in_row(row));
        #[unroll]
        for i in 0..RUN {
            sums[i] = (f32::from_bits(sums[i]) + weight * values.get(i)).to_bits();
        }
        sums[RUN] = (f32::from_bits(sums[RUN]) + weight).to_bits();
    }
    reduce_each(&mut sums, RUN + 1, Fold::Sum, team, MERGE_UNITS, target);

    // With no weight at all, the sums are already zero or NaN.
    let has_weight = sums[RUN] != 0 && (sums[RUN] & MAGNITUDE) <= INFINITY;
    let total = select(has_weight, f32::from_bits(sums[RUN]), 1.0f32);
    let mut values = Values::zeros(RUN);
    #[unroll]
    for i in 0..RUN {
        values.set(i, f32::from_bits(sums[i]) / total);
    }
    if unit % team == 0 {
        output.write(&run, &values);
    }
}
