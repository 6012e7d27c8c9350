//! The random bits of stochastic rounding: a hash of the seed and an element's logical index, so
//! they do not depend on the backend or on how the work is split.

use crate::cubecl;
use crate::wrapping::wrapping_mul;
use cubecl::prelude::*;

/// The two keys that [`random_bits()`] takes, for the indices whose top 32 bits are `index_high`.
pub fn keys(seed: u64, index_high: u32) -> [u32; 2] {
    let first = mix(seed as u32 ^ 0x9E37_79B9);
    let second = mix((seed >> 32) as u32 ^ first ^ mix(index_high));
    [mix(first ^ second.rotate_left(16)), second]
}

/// 32 uniform bits for the element at `index`.
#[cube]
#[inline(always)]
pub fn random_bits(index: u32, first_key: u32, second_key: u32) -> u32 {
    mix(mix(index ^ first_key) ^ second_key)
}

/// A bijection in which every input bit reaches every output bit: MurmurHash3's finaliser.
#[cube]
#[inline(always)]
fn mix(x: u32) -> u32 {
    let x = wrapping_mul(x ^ (x >> 16), 0x85EB_CA6Bu32);
    let x = wrapping_mul(x ^ (x >> 13), 0xC2B2_AE35u32);
    x ^ (x >> 16)
}
