//! Encoding, to nearest or stochastically.

use crate::isa::Target;
use crate::isa::convert::{Range, encode};
use crate::packing::{put_code, words_for};
use cubecl::prelude::*;
use lowbit_formats::{Format, codec::encode_stochastic, random::random_bits};

/// The keys of stochastic rounding.
#[derive(CubeType, CubeLaunch)]
pub struct Seed {
    first: u32,
    second: u32,
}

/// Packs `len` values, the first of which has logical index `index`. With no seed they round to
/// nearest.
#[cube]
pub fn round(
    values: &Array<f32>,
    index: usize,
    seed: &ComptimeOption<Seed>,
    #[comptime] len: usize,
    #[comptime] format: Format,
    #[comptime] range: Range,
    #[comptime] target: Target,
) -> Array<u32> {
    #[comptime]
    match seed {
        ComptimeOption::None => encode(values, len, format, range, target),
        ComptimeOption::Some(seed) => {
            let mut words = Array::<u32>::new(comptime![words_for(len, format)]);
            #[unroll]
            for i in 0..len {
                let random = random_bits((index + i) as u32, seed.first, seed.second);
                let code = encode_stochastic(values[i].to_bits(), random, format, range.overflow());
                put_code(&mut words, i, format.bits(), code);
            }
            words
        }
    }
}
