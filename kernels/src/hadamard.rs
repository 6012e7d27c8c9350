//! The block Hadamard rotation, with the same bits on every device.
//!
//! Its arithmetic is fixed. Each input under 2^-99 becomes zero. Then come the butterflies
//! `(a, b) -> (a + b, a - b)`, first between values half a block apart and last between neighbours.
//! Then each sum is multiplied by the f32 nearest to `1/√size`, and zero comes out as +0.
//!
//! An f32 of at least 2^-99 is a multiple of 2^-122, and so is every sum of such values. So no result
//! is subnormal, and a driver that flushes subnormals changes nothing. Inputs and results pass through
//! integer operations, so a compiler has no product next to a sum to contract into an FMA.

use crate::packing::RUN;
use crate::require;
use crate::view::{Values, ValuesExpand};
use cubecl::prelude::*;
use lowbit_formats::codec::{MAGNITUDE, SIGN};
use lowbit_formats::random::random_bits;

/// The bits of 2^-99.
const SMALLEST_INPUT: u32 = (127 - 99) << 23;

/// The bits of the f32 nearest to `1/√size`, for a power of two.
pub fn normalizer(size: usize) -> u32 {
    let odd = if size.trailing_zeros() % 2 == 1 { std::f32::consts::FRAC_1_SQRT_2 } else { 1.0 };
    (odd / (1u64 << (size.trailing_zeros() / 2)) as f32).to_bits()
}

/// An input as the butterflies take it. `sign` is the sign bit if it is negated, and else zero.
#[cube]
#[inline(always)]
pub fn rotation_input(bits: u32, sign: u32) -> f32 {
    f32::from_bits(select((bits & MAGNITUDE) < SMALLEST_INPUT, 0u32, bits ^ sign))
}

/// The bits of a result, from its sum. `sign` is as for [`rotation_input()`].
#[cube]
#[inline(always)]
pub fn rotation_result(sum: f32, sign: u32, normalizer: u32) -> u32 {
    let product = (sum * f32::from_bits(normalizer)).to_bits();
    select((product & MAGNITUDE) == 0, 0u32, product ^ sign)
}

/// The random signs of run number `run` of a block, as [`sign_of()`] reads them.
#[cube]
#[inline(always)]
pub fn signs_of_run(run: u32, first_key: u32, second_key: u32) -> u32 {
    random_bits(run, first_key, second_key)
}

/// The sign bit of value number `index` of a run.
#[cube]
#[inline(always)]
pub fn sign_of(signs: u32, index: u32) -> u32 {
    (signs << index) & SIGN
}

#[cube]
impl Values {
    /// Each block of `size` values times Sylvester's Hadamard matrix over `√size`. The rotation is its
    /// own inverse. `size` is a power of two up to 256 that divides the number of values.
    ///
    /// Every device gives the same bits. Inputs under 2^-99 count as zero.
    pub fn hadamard(&self, #[comptime] size: usize) -> Values {
        let len = comptime![self.len];
        let valid = comptime![size.is_power_of_two() && size <= 256 && len % size == 0];
        require(
            valid,
            comptime![format!(
                "a Hadamard block is a power of two up to 256 that divides the {len} values, not {size}"
            )],
        );
        let mut values = Values::zeros(len);
        if valid {
            #[unroll]
            for i in 0..len {
                values.set(i, rotation_input(self.get(i).to_bits(), 0u32));
            }
            values.butterflies(size);
            #[unroll]
            for i in 0..len {
                let bits = rotation_result(values.get(i), 0u32, comptime![normalizer(size)]);
                values.set(i, f32::from_bits(bits));
            }
        }
        values
    }

    /// All the stages within each block of `size` values.
    pub fn butterflies(&mut self, #[comptime] size: usize) {
        #[unroll]
        for stage in 0..comptime![size.ilog2() as usize] {
            self.butterfly(comptime![size >> (stage + 1)]);
        }
    }

    /// One stage, between values that are `gap` apart.
    pub fn butterfly(&mut self, #[comptime] gap: usize) {
        #[unroll]
        for pair in 0..comptime![self.len / 2] {
            let first = comptime![pair / gap * 2 * gap + pair % gap];
            let (a, b) = (self.get(first), self.get(first + gap));
            self.set(first, a + b);
            self.set(first + gap, a - b);
        }
    }
}

/// When a rotation's random signs apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Signs {
    /// It has none.
    None,
    /// To its inputs.
    Before,
    /// To its results, which undoes the rotation that has them before.
    After,
}

/// A block Hadamard rotation with its random signs, as a kernel's argument.
#[derive(CubeType, CubeLaunch)]
pub struct Rotation {
    first_key: u32,
    second_key: u32,
    /// The values in a block: a multiple of [`RUN`].
    #[cube(comptime)]
    pub size: usize,
    #[cube(comptime)]
    signs: Signs,
}

#[cube]
impl Rotation {
    /// Rotates whole blocks.
    pub fn apply(&self, blocks: &Values) -> Values {
        let (len, size) = comptime![(blocks.len, self.size)];
        require(
            comptime![len % size == 0],
            comptime![format!("a rotation takes whole blocks of {size} values, not {len}")],
        );
        let mut values = Values::zeros(len);
        if comptime![self.signs == Signs::None] {
            values.assign(&blocks.hadamard(size));
        } else if len % size == 0 {
            values.assign(blocks);
            #[unroll]
            for run in 0..len / RUN {
                self.begin(&mut values, run, (run * RUN).runtime());
            }
            values.butterflies(size);
            #[unroll]
            for run in 0..len / RUN {
                self.finish(&mut values, run, (run * RUN).runtime());
            }
        }
        values
    }

    /// The signs of the run at column `col`, if they apply at this time.
    fn signs_at(&self, col: usize, #[comptime] when: Signs) -> u32 {
        if comptime![self.signs == when] {
            let run = col / RUN % comptime![self.size / RUN];
            signs_of_run(run as u32, self.first_key, self.second_key)
        } else {
            0u32.runtime()
        }
    }

    /// Readies run number `run` of `values`, which lies at column `col`, for the butterflies.
    pub fn begin(&self, values: &mut Values, #[comptime] run: usize, col: usize) {
        let signs = self.signs_at(col, Signs::Before);
        #[unroll]
        for i in 0..RUN {
            let bits = values.get(run * RUN + i).to_bits();
            values.set(run * RUN + i, rotation_input(bits, sign_of(signs, i as u32)));
        }
    }

    /// Turns the sums of such a run into results.
    pub fn finish(&self, values: &mut Values, #[comptime] run: usize, col: usize) {
        let (signs, normalizer) =
            (self.signs_at(col, Signs::After), comptime![normalizer(self.size)]);
        #[unroll]
        for i in 0..RUN {
            let bits =
                rotation_result(values.get(run * RUN + i), sign_of(signs, i as u32), normalizer);
            values.set(run * RUN + i, f32::from_bits(bits));
        }
    }
}
