//! The scale rules: from a block's amax to its stored scale, and from that to the f32 that
//! multiplies its codes. Floats travel as bits. An amax is the largest magnitude *as an integer*,
//! so that NaN wins.

use crate::codec::{INFINITY, MAGNITUDE, MIN_NORMAL, ONE, SIGN, decode, encode};
use crate::exact::{Floats, divide, multiply};
use crate::{Format, Global, Overflow, Scale, ScaleRule, Scheme, cubecl};
use cubecl::prelude::*;

/// 2^126: the largest divisor whose reciprocal is a normal f32.
const MAX_DIVISOR: u32 = 0x7E80_0000;

/// The code to store, in the scheme's scale format, for a block with this amax. `global` is read
/// only by schemes that have one.
#[cube]
#[inline(always)]
pub fn scale_code(
    amax: u32,
    global: u32,
    #[comptime] scheme: Scheme,
    #[comptime] floats: Floats,
) -> u32 {
    let element = scheme.element_format();
    let max = element.max_value().to_bits();
    let code = match scheme.scale() {
        Scale::F32 => u32::max(divide(amax, max, floats), MIN_NORMAL),
        Scale::PowerOfTwo(rule) => u32::max(exponent(amax, element, comptime![rule]), 1) << 23,
        Scale::E8M0(rule) => exponent(amax, element, comptime![rule]),
        Scale::E4M3(convention) => {
            let relative = if comptime![matches!(convention, Global::Multiplies)] {
                divide(divide(amax, max, floats), global, floats)
            } else {
                multiply(divide(amax, max, floats), global, floats)
            };
            u32::max(encode(relative, Format::E4M3, Overflow::Saturate), 1)
        }
    };
    select(amax >= INFINITY, scheme.scale_format().nan_code(), code)
}

/// The biased exponent of a power-of-two scale, at least 0.
#[cube]
#[inline(always)]
fn exponent(amax: u32, #[comptime] element: Format, #[comptime] rule: ScaleRule) -> u32 {
    // Each rule steps up an exponent from some mantissa on: add what makes that one carry.
    let carry = comptime![match rule {
        ScaleRule::Floor => 0,
        ScaleRule::Ceil => MIN_NORMAL - 1,
        ScaleRule::RatioCeil => !element.max_value().to_bits() & (MIN_NORMAL - 1),
        ScaleRule::Even => (MIN_NORMAL / 2) >> element.mantissa_bits,
    }];
    u32::max((amax + carry) >> 23, element.max_exponent()) - element.max_exponent()
}

/// The whole-tensor scale of a two-level scheme, from the amax of the tensor's finite values.
#[cube]
#[inline(always)]
pub fn global_scale(amax: u32, #[comptime] scheme: Scheme, #[comptime] floats: Floats) -> u32 {
    let range =
        comptime![(scheme.element_format().max_value() * Format::E4M3.max_value()).to_bits()];
    if comptime![matches!(scheme.global(), Some(Global::Divides))] {
        u32::min(divide(range, u32::max(amax, 1), floats), MAX_DIVISOR)
    } else {
        u32::max(divide(amax, range, floats), MIN_NORMAL)
    }
}

/// The f32 that multiplies a block's codes, from the value of its stored scale.
#[cube]
#[inline(always)]
pub fn block_scale(
    stored: u32,
    global: u32,
    #[comptime] convention: Option<Global>,
    #[comptime] floats: Floats,
) -> u32 {
    if convention.is_none() {
        stored
    } else {
        let scale = if comptime![matches!(convention, Some(Global::Multiplies))] {
            multiply(stored, global, floats)
        } else {
            divide(stored, select(is_divisor(global), global, ONE), floats)
                | select(is_divisor(global), 0u32, MAGNITUDE)
        };
        let floor = select((stored & MAGNITUDE) == 0, 0u32, MIN_NORMAL);
        (scale & SIGN) | u32::max(scale & MAGNITUDE, floor)
    }
}

/// [`block_scale()`] from the scale's code.
#[cube]
#[inline(always)]
pub fn block_scale_of_code(
    code: u32,
    global: u32,
    #[comptime] scheme: Scheme,
    #[comptime] floats: Floats,
) -> u32 {
    block_scale(decode(code, scheme.scale_format()), global, scheme.global(), floats)
}

/// A key whose signed maximum over some values, starting from `finite_key(0)`, is the key of their
/// largest finite magnitude. Infinity and NaN carry into the sign, and lose.
#[cube]
#[inline(always)]
pub fn finite_key(bits: u32) -> i32 {
    ((bits & MAGNITUDE) + MIN_NORMAL) as i32
}

/// The magnitude that a [`finite_key()`] stands for.
#[cube]
#[inline(always)]
pub fn magnitude_of_key(key: i32) -> u32 {
    key as u32 - MIN_NORMAL
}

/// Whether a scale is finite and not zero. A block with any other stores zero codes.
#[cube]
#[inline(always)]
pub fn is_divisor(scale: u32) -> bool {
    let magnitude = scale & MAGNITUDE;
    magnitude != 0 && magnitude < INFINITY
}
