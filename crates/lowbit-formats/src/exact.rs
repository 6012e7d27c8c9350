//! IEEE f32 multiplication and division on bits: to nearest, ties to even, subnormals kept, on any
//! device.

use crate::codec::{INFINITY, MAGNITUDE, MIN_NORMAL, NAN, SIGN, shift_to_even};
use crate::cubecl;
use crate::wrapping::{wrapping_mul, wrapping_sub};
use cubecl::prelude::*;

/// Whether a device's own f32 arithmetic can be trusted with the last bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Floats {
    /// It follows IEEE 754, as the host's, CUDA's and HIP's do.
    Ieee,
    /// It may flush subnormals or divide inexactly, as WGSL's may. Integers do the work.
    Loose,
}

/// `a * b`.
#[cube]
#[inline(always)]
pub fn multiply(a: u32, b: u32, #[comptime] floats: Floats) -> u32 {
    match floats {
        Floats::Ieee => (f32::from_bits(a) * f32::from_bits(b)).to_bits(),
        Floats::Loose => multiply_bits(a, b),
    }
}

/// `x / divisor`, for a divisor that is finite and not zero.
#[cube]
#[inline(always)]
pub fn divide(x: u32, divisor: u32, #[comptime] floats: Floats) -> u32 {
    match floats {
        Floats::Ieee => (f32::from_bits(x) / f32::from_bits(divisor)).to_bits(),
        Floats::Loose => divide_bits(x, divisor),
    }
}

/// A finite magnitude as a significand from 2^23 up to 2^24, and a biased exponent, which is
/// below 1 for subnormals. Zero comes out as 2^-276.
#[cube]
#[inline(always)]
fn unpack(magnitude: u32) -> (u32, i32) {
    let subnormal = magnitude < MIN_NORMAL;
    let normal = select(subnormal, (magnitude as f32).to_bits(), magnitude);
    let exponent = (normal >> 23) as i32 - select(subnormal, 149i32, 0i32);
    ((normal & (MIN_NORMAL - 1)) | MIN_NORMAL, exponent)
}

/// Joins a rounded significand to its biased exponent. A subnormal has exponent 1.
#[cube]
#[inline(always)]
fn join(significand: u32, exponent: i32) -> u32 {
    let field = i32::min(i32::max(exponent, 1), 255) - 1;
    u32::min(((field as u32) << 23) + significand, INFINITY)
}

/// Rounds a significand from 2^29 up to 2^30, whose low bits are sticky.
#[cube]
#[inline(always)]
fn pack(wide: u32, exponent: i32) -> u32 {
    let shift = i32::min(i32::max(7i32 - exponent, 6), 31);
    join(shift_to_even(wide, shift as u32), exponent)
}

/// Rounds a product of significands, from 2^28 up to 2^30, and settles the special operands.
#[cube]
#[inline(always)]
fn product(a: u32, b: u32, wide: u32, exponents: i32) -> u32 {
    let carry = wide >> 29;
    let finite = pack(wide << (carry ^ 1), exponents + carry as i32 - 127);
    let larger = u32::max(a & MAGNITUDE, b & MAGNITUDE);
    let zero = u32::min(a & MAGNITUDE, b & MAGNITUDE) == 0;
    let special = select(zero, NAN, larger);
    ((a ^ b) & SIGN) | select(larger >= INFINITY, special, select(zero, 0u32, finite))
}

#[cube]
#[inline(always)]
fn multiply_bits(a: u32, b: u32) -> u32 {
    let (x, x_exponent) = unpack(a & MAGNITUDE);
    let (y, y_exponent) = unpack(b & MAGNITUDE);
    let (x_high, x_low, y_high, y_low) = (x >> 12, x & 0xFFF, y >> 12, y & 0xFFF);
    let low = x_low * y_low;
    let middle = x_high * y_low + x_low * y_high + (low >> 12);
    let sticky = ((low & 0xFFF) | (middle & 0x3F)) != 0;
    let wide = (((x_high * y_high) << 6) + (middle >> 6)) | sticky as u32;
    product(a, b, wide, x_exponent + y_exponent)
}

/// `element * scale` on integers, where `element` is a decoded FP8, FP6 or FP4 code. It has few significant
/// bits and is no f32 subnormal, so the whole product fits one word.
#[cube]
#[inline(always)]
pub fn multiply_element(element: u32, scale: u32) -> u32 {
    let (y, y_exponent) = unpack(scale & MAGNITUDE);
    let x = ((element >> 18) & 0x1F) | 0x20;
    product(element, scale, x * y, ((element >> 23) & 0xFF) as i32 + y_exponent)
}

/// The rounded quotient of two finite magnitudes: its significand, its biased exponent, and the
/// remainder, whose sign says which way it was rounded.
#[cube]
#[inline(always)]
fn long_division(x: u32, divisor: u32) -> (u32, i32, i32) {
    let (a, a_exponent) = unpack(x);
    let (d, d_exponent) = unpack(divisor);
    let borrow = (a < d) as u32;
    let a = a << borrow;
    // The estimate is a few units off, so the remainder is small and survives the wrap.
    let inverse = 1.0f32 / d as f32;
    let estimate = (a as f32 * (inverse * 8_388_608.0)) as i32 - 16;
    let remainder = wrapping_sub(a << 23, wrapping_mul(estimate as u32, d)) as i32;
    // Rounding down may be one off next to a whole number, where the test below mends it.
    let steps = (remainder as f32 * inverse) as i32;
    let remainder = remainder - steps * d as i32;
    // No quotient of two significands lies halfway.
    let up = remainder * 2 > d as i32;
    (
        (estimate + steps + up as i32) as u32,
        a_exponent - d_exponent + 127 - borrow as i32,
        remainder - select(up, d as i32, 0i32),
    )
}

#[cube]
#[inline(always)]
fn divide_bits(x: u32, divisor: u32) -> u32 {
    let (significand, exponent, remainder) = long_division(x & MAGNITUDE, divisor & MAGNITUDE);
    let wide = (significand << 6) as i32 + i32::min(i32::max(remainder, -1), 1);
    // Zero, infinity and NaN keep their magnitude.
    let magnitude = x & MAGNITUDE;
    ((x ^ divisor) & SIGN)
        | select(magnitude >= INFINITY || magnitude == 0, magnitude, pack(wide as u32, exponent))
}

/// [`divide()`] on integers, for a finite `x` and a quotient that does not overflow. One under 2^-126
/// comes out as some value under 2^-125, which is zero in every narrow format all the same.
#[cube]
#[inline(always)]
pub fn divide_bounded(x: u32, divisor: u32) -> u32 {
    let (significand, exponent, _) = long_division(x & MAGNITUDE, divisor & MAGNITUDE);
    join_bounded(x ^ divisor, significand, exponent)
}

/// [`divide_bounded()`] for a divisor that is a power of two.
#[cube]
#[inline(always)]
pub fn divide_by_power(x: u32, divisor: u32) -> u32 {
    let (significand, exponent) = unpack(x & MAGNITUDE);
    let (_, power) = unpack(divisor & MAGNITUDE);
    join_bounded(x ^ divisor, significand, exponent - (power - 127))
}

#[cube]
#[inline(always)]
fn join_bounded(sign: u32, significand: u32, exponent: i32) -> u32 {
    (sign & SIGN) | (((i32::max(exponent - 1, 0) as u32) << 23) + significand)
}
