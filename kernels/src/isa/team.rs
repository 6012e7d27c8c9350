//! Reductions over a team: a power-of-two number of adjacent units.

use super::{Language, Target, native, ptx};
use cubecl::prelude::*;

/// How a team's values are combined. They travel as bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fold {
    /// The largest, as integers.
    Max,
    /// The sum, as f32 values, in a fixed order.
    Sum,
}

#[cube]
fn combine(a: u32, b: u32, #[comptime] fold: Fold) -> u32 {
    match fold {
        Fold::Max => u32::max(a, b),
        Fold::Sum => (f32::from_bits(a) + f32::from_bits(b)).to_bits(),
    }
}

#[cube]
fn shuffle_xor(value: u32, lanes: u32, #[comptime] target: Target) -> u32 {
    if comptime![target.vendor == Language::Cuda] {
        native::binary::<u32, u32>(ptx::SHUFFLE_XOR.to_owned(), value, lanes)
    } else {
        plane_shuffle_xor(value, lanes)
    }
}

/// The strides and radices of a butterfly from teams of `from` units to teams of `to`.
fn rounds(from: usize, to: usize, max_radix: usize) -> Vec<(usize, usize)> {
    let strides = std::iter::successors(Some(from), |stride| Some(stride * max_radix));
    strides
        .take_while(|&stride| stride < to)
        .map(|stride| (stride, max_radix.min(to / stride)))
        .collect()
}

/// Replaces each of `count` values by its fold over the unit's team. Every unit of the cube, which
/// has `units`, must call it.
#[cube]
pub fn reduce_each(
    values: &mut Array<u32>,
    #[comptime] count: usize,
    #[comptime] fold: Fold,
    #[comptime] team: usize,
    #[comptime] units: usize,
    #[comptime] target: Target,
) {
    let shuffled = comptime![team.min(target.shuffle_width())];
    #[unroll]
    for round in 0..shuffled.ilog2() {
        #[unroll]
        for i in 0..count {
            values[i] = combine(values[i], shuffle_xor(values[i], 1u32 << round, target), fold);
        }
    }
    if team > shuffled {
        let rounds = comptime![rounds(shuffled, team, if shuffled > 1 { 16 } else { 4 })];

        // Rounds take turns in two halves, so that one's barrier guards the other's memory.
        let mut shared = Shared::<[u32]>::new_slice(comptime![rounds.len().min(2)] * count * units);
        let unit = UNIT_POS as usize;
        #[unroll]
        for round in 0..rounds.len() {
            let (stride, radix) = comptime![rounds[round]];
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
                    values[i] =
                        combine(values[i], shared[first + (i * units + other * stride)], fold);
                }
            }
        }
        if rounds.len() % 2 == 1 {
            sync_cube();
        }
    }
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
