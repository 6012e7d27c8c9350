//! Packed codes as packed bf16, which is what a 16-bit matrix instruction reads.

use super::convert::decode_pairs;
use super::{Language, Target, native, ptx};
use crate::packing::{code_at, copy};
use cubecl::prelude::*;
use lowbit_formats::Format;
use lowbit_formats::codec::{INFINITY, MAGNITUDE};
use lowbit_formats::exact::{Floats, multiply};

/// The low halves (0) or the top halves (1) of two words, the first's in the low bits.
#[cube]
pub fn halves(first: u32, second: u32, #[comptime] half: usize, #[comptime] target: Target) -> u32 {
    if comptime![target.is_native() && target.vendor == Language::Cuda] {
        native::binary::<u32, u32>(comptime![ptx::halves(half)], first, second)
    } else if half == 0 {
        (first & 0xFFFF) | (second << 16)
    } else {
        (first >> 16) | (second & 0xFFFF_0000)
    }
}

/// The top halves of two f32 values, the first in the low bits.
#[cube]
fn top_halves(first: u32, second: u32, #[comptime] target: Target) -> u32 {
    halves(first, second, 1usize, target)
}

/// NVIDIA's product of two pairs of bf16, for results that are exact. It keeps subnormals.
#[cube]
fn multiply_pairs(a: u32, b: u32, #[comptime] target: Target) -> u32 {
    if target.is_native() {
        native::binary::<u32, u32>(comptime![ptx::multiply_bf16_pairs()], a, b)
    } else {
        let high = multiply(a & 0xFFFF_0000, b & 0xFFFF_0000, Floats::Loose);
        top_halves(multiply(a << 16, b << 16, Floats::Loose), high, target)
    }
}

/// `len` narrow codes times a scale, as packed bf16. Each product must be a bf16, as it is with an
/// E8M0 or E4M3 scale. With `scaled` false the scale is ignored.
#[cube]
pub fn widen_to_bf16(
    words: &Array<u32>,
    scale: f32,
    #[comptime] scaled: bool,
    #[comptime] len: usize,
    #[comptime] format: Format,
    #[comptime] target: Target,
) -> Array<u32> {
    let mut pairs = Array::<u32>::new(len / 2);
    let has_bf16 = comptime![target.mma(Format::BF16, Format::BF16).is_some()];
    if comptime![!format.has_nan() && target.vendor == Language::Cuda && has_bf16] {
        // A product copies a pair of codes to both halves of a word, once with the signs in place
        // and once with the other fields over a bf16's. One more mends the bias.
        let bits = format.bits();
        let spread = (1u32 << (16 - bits)) | (1u32 << (32 - 2 * bits));
        let fields = (format.magnitude_mask() << (7 - format.mantissa_bits)) * 0x0001_0001;
        let rebias = ((254 - format.bias) << 7) * 0x0001_0001;
        let scales = top_halves(scale.to_bits(), scale.to_bits(), target);
        #[unroll]
        for pair in 0..len / 2 {
            let codes = if bits == 4 && target.is_native() {
                native::unary::<u32, u32>(comptime![ptx::byte(pair % 4)], words[pair / 4])
            } else {
                code_at(words, pair, 2 * bits) & ((1u32 << (2 * bits)) - 1)
            };
            let (signs, rest) = if bits == 4 {
                (codes * spread, codes * (spread >> (8 - format.exponent_bits)))
            } else {
                // Two copies of twelve bits would overlap.
                let top = ((codes << 10) & 0xFFFF) | ((codes >> 6) << 26);
                (top, top >> (8 - format.exponent_bits))
            };
            let values = multiply_pairs((signs & 0x8000_8000) | (rest & fields), rebias, target);
            pairs[pair] = if scaled { multiply_pairs(values, scales, target) } else { values };
        }
    } else {
        let mut values = decode_pairs(words, len, format, target);
        #[unroll]
        for i in 0..len {
            if scaled {
                values[i] *= scale;
            }
        }
        copy::<u32>(&take_bf16(&mut values, len, target), 0usize, &mut pairs, 0usize, len / 2);
    }
    pairs
}

/// Packs the top halves of `len` values, and leaves in each what its top half missed.
#[cube]
pub fn take_bf16(
    values: &mut Array<f32>,
    #[comptime] len: usize,
    #[comptime] target: Target,
) -> Array<u32> {
    let mut pairs = Array::<u32>::new(len / 2);
    #[unroll]
    for pair in 0..len / 2 {
        pairs[pair] =
            top_halves(values[2 * pair].to_bits(), values[2 * pair + 1].to_bits(), target);
    }
    #[unroll]
    for i in 0..len {
        let bits = values[i].to_bits();
        values[i] = select(
            (bits & MAGNITUDE) == INFINITY,
            0.0f32,
            values[i] - f32::from_bits(bits & 0xFFFF_0000),
        );
    }
    pairs
}
