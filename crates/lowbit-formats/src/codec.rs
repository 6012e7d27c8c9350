//! The codec: between the bits of an f32 and a code of any [`Format`].
//!
//! Values travel as bits and are classified as integers, because WGSL promises nothing about NaN,
//! -0 or subnormals. The only float operations are on normal numbers. There are no branches on
//! data, so the host's loops vectorise.

use crate::{Format, Overflow, Specials, cubecl};
use cubecl::prelude::*;

/// The sign bit of an f32.
pub const SIGN: u32 = 0x8000_0000;
/// The bits of an f32, less its sign.
pub const MAGNITUDE: u32 = 0x7FFF_FFFF;
/// The bits of f32 infinity. Larger magnitudes are NaN.
pub const INFINITY: u32 = 0x7F80_0000;
/// The bits of the f32 NaN that decoding gives.
pub const NAN: u32 = 0x7FC0_0000;
/// The bits of 2^-126, the smallest normal f32.
pub const MIN_NORMAL: u32 = 0x0080_0000;
/// The bits of 1.0.
pub const ONE: u32 = 0x3F80_0000;

/// The bits of the f32 that `code` stands for. Exact. Bits above the code's width are ignored.
#[cube]
#[inline(always)]
pub fn decode(code: u32, #[comptime] format: Format) -> u32 {
    let magnitude = code & format.magnitude_mask();
    if !format.is_signed() {
        // 2^-127 is an f32 subnormal.
        select(magnitude == 0xFF, NAN, u32::max(magnitude << 23, MIN_NORMAL / 2))
    } else if format.exponent_bits == 8 {
        code << (32 - format.bits())
    } else {
        let sign = (code << (32 - format.bits())) & SIGN;
        let normal = (magnitude << (23 - format.mantissa_bits)) + ((127 - format.bias) << 23);
        let quantum = comptime![f32::from_bits((128 - format.bias - format.mantissa_bits) << 23)];
        let subnormal = (magnitude as f32 * quantum).to_bits();
        let finite = sign | select(magnitude < (1u32 << format.mantissa_bits), subnormal, normal);
        match format.specials {
            Specials::Ieee => select(magnitude > format.max_code(), finite | INFINITY, finite),
            Specials::NanOnly => select(magnitude > format.max_code(), NAN, finite),
            Specials::Fnuz => select(finite == SIGN, NAN, finite),
            _ => finite,
        }
    }
}

/// The code nearest to the f32 with these bits, ties to even. E8M0 takes the magnitude and rounds
/// ties up.
#[cube]
#[inline(always)]
pub fn encode(bits: u32, #[comptime] format: Format, #[comptime] overflow: Overflow) -> u32 {
    if comptime![format.bits() == 32 && matches!(overflow, Overflow::NonFinite)] {
        bits
    } else {
        keep_nan(bits, encode_number(bits, format, overflow), format)
    }
}

/// [`encode()`], for bits that are not a NaN.
#[cube]
#[inline(always)]
pub fn encode_number(bits: u32, #[comptime] format: Format, #[comptime] overflow: Overflow) -> u32 {
    encode_clamped(bits, u32::min(bits & MAGNITUDE, format.limit(overflow)), format, overflow)
}

/// [`encode_number()`], given the value's magnitude already clamped to the format's range.
#[cube]
#[inline(always)]
pub fn encode_clamped(
    bits: u32,
    magnitude: u32,
    #[comptime] format: Format,
    #[comptime] overflow: Overflow,
) -> u32 {
    let dropped = 23 - format.mantissa_bits;
    let rounded = if dropped == 0 {
        magnitude
    } else if !format.is_signed() {
        (exponent_grid(magnitude) + MIN_NORMAL / 2) >> 23
    } else if format.exponent_bits == 8 {
        shift_to_even(magnitude, dropped)
    } else {
        // Adding a number whose last place is the format's makes the adder do the rounding. Its
        // low bits hold the first code of the binade, so the sum's hold the answer.
        let lowest_normal = 128 - format.bias;
        let binade = u32::max(magnitude, lowest_normal << 23) & INFINITY;
        let lever = binade
            + (binade >> dropped)
            + ((dropped << 23) - (lowest_normal << format.mantissa_bits));
        (f32::from_bits(magnitude) + f32::from_bits(lever)).to_bits() & format.mask()
    };
    with_sign(bits, rounded, format, overflow)
}

/// One of the two codes around the f32 with these bits, the farther the less likely. `random` is
/// 32 uniform bits. A value that the format holds never moves.
#[cube]
#[inline(always)]
pub fn encode_stochastic(
    bits: u32,
    random: u32,
    #[comptime] format: Format,
    #[comptime] overflow: Overflow,
) -> u32 {
    let magnitude = u32::min(bits & MAGNITUDE, format.limit(overflow));
    let rounded = if format.mantissa_bits == 23 {
        magnitude
    } else if !format.is_signed() {
        (exponent_grid(magnitude) + (random >> 9)) >> 23
    } else {
        let (fixed, dropped) = align(magnitude, format);
        let kept = u32::min(dropped, 31);
        ((fixed >> u32::min(dropped - kept, 31)) + (random >> (32u32 - kept))) >> kept
    };
    keep_nan(bits, with_sign(bits, rounded, format, overflow), format)
}

/// `value / 2^shift`, to nearest, ties to even. `shift` is from 1 to 31.
#[cube]
#[inline(always)]
pub(crate) fn shift_to_even(value: u32, shift: u32) -> u32 {
    (value + (MAGNITUDE >> (32u32 - shift)) + ((value >> shift) & 1)) >> shift
}

/// A magnitude as a fixed-point code, and the number of its fraction bits. A carry out of the
/// mantissa lands in the exponent, so one addition rounds normals and subnormals alike.
#[cube]
#[inline(always)]
fn align(magnitude: u32, #[comptime] format: Format) -> (u32, u32) {
    let lowest_normal = 128 - format.bias;
    let exponent = u32::min(u32::max(magnitude >> 23, 1), lowest_normal);
    let fixed = magnitude - ((exponent - 1) << 23);
    (fixed, (23 - format.mantissa_bits + lowest_normal) - exponent)
}

/// A magnitude as an E8M0 code with 23 fraction bits. Below 2^-126 the f32 grid is linear.
#[cube]
#[inline(always)]
fn exponent_grid(magnitude: u32) -> u32 {
    let lowest = MIN_NORMAL / 2;
    u32::min(magnitude, (u32::max(magnitude, lowest) - lowest) << 1)
}

/// Signs a rounded magnitude, which is at most the code after the largest finite one.
#[cube]
#[inline(always)]
fn with_sign(
    bits: u32,
    magnitude: u32,
    #[comptime] format: Format,
    #[comptime] overflow: Overflow,
) -> u32 {
    let signed = magnitude | ((bits >> (32 - format.bits())) & format.sign_mask());
    if format.is_fnuz() {
        select(magnitude == 0, 0u32, signed)
    } else if format.escapes(overflow) && !format.has_infinity() {
        select(magnitude == format.nan_code(), magnitude, signed)
    } else {
        signed
    }
}

#[cube]
#[inline(always)]
fn keep_nan(bits: u32, code: u32, #[comptime] format: Format) -> u32 {
    select((bits & MAGNITUDE) > INFINITY, format.nan_code(), code)
}
