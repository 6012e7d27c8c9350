//! Reductions over a team: units of a cube that are adjacent, or evenly spaced.

use super::{Language, Target, native, ptx};
use crate::requirement::{require, require_cube_of, require_items};
use cubecl::prelude::*;

/// How a team's values are combined. They travel as bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fold {
    /// The largest, as integers.
    Max,
    /// The largest, as f32 values. A NaN may or may not come through.
    MaxF32,
    /// The sum, as f32 values, in a fixed order.
    Sum,
}

#[cube]
fn combine(a: u32, b: u32, #[comptime] fold: Fold) -> u32 {
    match fold {
        Fold::Max => u32::max(a, b),
        Fold::MaxF32 => f32::max(f32::from_bits(a), f32::from_bits(b)).to_bits(),
        Fold::Sum => (f32::from_bits(a) + f32::from_bits(b)).to_bits(),
    }
}

/// The value of the unit whose number differs from this one's in the bits of `lanes`. Both are in one
/// plane, and every unit of it must call this.
#[cube]
pub fn shuffle_xor(value: u32, lanes: u32, #[comptime] target: Target) -> u32 {
    if comptime![target.language() == Language::Cuda] {
        native::binary::<u32, u32>(ptx::SHUFFLE_XOR.to_owned(), value, lanes)
    } else {
        plane_shuffle_xor(value, lanes)
    }
}

/// One exchange through shared memory, in which each unit folds `radix` values `stride` units apart.
#[derive(Clone, Copy)]
struct Round {
    stride: usize,
    radix: usize,
}

/// How many of a team's units, `stride` apart, can fold their values with shuffles. A butterfly
/// needs a power of two of them, all in one plane.
fn shuffled_units(team: usize, stride: usize, target: Target) -> usize {
    let in_plane = if stride.is_power_of_two() { target.plane_width() / stride } else { 1 };
    in_plane.clamp(1, 1 << team.trailing_zeros())
}

/// The rounds that fold `partials` values, which lie `stride` units apart.
fn rounds(mut partials: usize, mut stride: usize, max_radix: usize) -> Vec<Round> {
    let mut rounds = Vec::new();
    while partials > 1 {
        // The largest divisor within the limit, or else the smallest above it.
        let mut radices = (2..=max_radix).rev().chain(max_radix + 1..partials);
        let radix = radices.find(|radix| partials % radix == 0).unwrap_or(partials);
        rounds.push(Round { stride, radix });
        (partials, stride) = (partials / radix, stride * radix);
    }
    rounds
}

/// Replaces each of `count` values by its fold over the `team` units that are `stride` apart.
///
/// With a team of 4 and a stride of 16, unit 5 folds with units 21, 37 and 53. Every unit of the
/// cube, which has `units`, must call it. `team * stride` must divide `units`.
#[cube]
pub fn reduce_strided(
    values: &mut Array<u32>,
    #[comptime] count: usize,
    #[comptime] fold: Fold,
    #[comptime] team: usize,
    #[comptime] stride: usize,
    #[comptime] units: usize,
    #[comptime] target: Target,
) {
    let span = comptime![team.saturating_mul(stride)];
    let divides = comptime![units > 0 && units.is_multiple_of(span)];
    require(
        divides,
        comptime![format!(
            "a team must divide its cube, but the team spans {span} units and the cube has {units}"
        )],
    );
    require_cube_of(units, "team::reduce");
    require_items(values.len(), count, "team::reduce");
    if divides {
        let shuffled = comptime![shuffled_units(team, stride, target)];
        #[unroll]
        for round in 0..shuffled.ilog2() {
            #[unroll]
            for i in 0..count {
                let other = shuffle_xor(values[i], (stride as u32) << round, target);
                values[i] = combine(values[i], other, fold);
            }
        }
        if team > shuffled {
            let max_radix = comptime![if shuffled > 1 { 16 } else { 4 }];
            let rounds = comptime![rounds(team / shuffled, stride * shuffled, max_radix)];
            reduce_in_shared(values, count, fold, rounds, units);
        }
    }
}

#[cube]
fn reduce_in_shared(
    values: &mut Array<u32>,
    #[comptime] count: usize,
    #[comptime] fold: Fold,
    #[comptime] rounds: Vec<Round>,
    #[comptime] units: usize,
) {
    // Rounds take turns in two halves, so that one's barrier guards the other's memory.
    let mut shared = Shared::<[u32]>::new_slice(comptime![rounds.len().min(2)] * count * units);
    let unit = UNIT_POS as usize;
    #[unroll]
    for round in 0..rounds.len() {
        let (stride, radix) = comptime![(rounds[round].stride, rounds[round].radix)];
        let half = round % 2 * (count * units);
        #[unroll]
        for i in 0..count {
            shared[half + unit + i * units] = values[i];
        }
        sync_cube();
        let first = half + unit - unit / stride % radix * stride;
        #[unroll]
        for i in 0..count {
            values[i] = shared[first + i * units];
            #[unroll]
            for other in 1..radix {
                values[i] = combine(values[i], shared[first + (i * units + other * stride)], fold);
            }
        }
    }
    if rounds.len() % 2 == 1 {
        sync_cube();
    }
}

/// Replaces each of `count` values by its fold over a team of adjacent units. Every unit of the
/// cube, which has `units`, must call it. `team` may be any number that divides `units`.
#[cube]
pub fn reduce_each(
    values: &mut Array<u32>,
    #[comptime] count: usize,
    #[comptime] fold: Fold,
    #[comptime] team: usize,
    #[comptime] units: usize,
    #[comptime] target: Target,
) {
    reduce_strided(values, count, fold, team, 1usize, units, target);
}

/// [`reduce_each()`] for one value.
#[cube]
pub fn reduce(
    value: u32,
    #[comptime] fold: Fold,
    #[comptime] team: usize,
    #[comptime] units: usize,
    #[comptime] target: Target,
) -> u32 {
    let mut values = Array::<u32>::new(1usize);
    values[0] = value;
    reduce_each(&mut values, 1usize, fold, team, units, target);
    values[0]
}
