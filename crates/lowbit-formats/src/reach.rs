//! What a scale can reach, when it was fixed before the values were known. Floats travel as bits.
//!
//! Under [`Overflow::NonFinite`], what is out of reach becomes NaN. Under [`Overflow::Saturate`] it
//! becomes the largest value that there is.

use crate::codec::{MAGNITUDE, NAN};
use crate::exact::{Floats, multiply};
use crate::scale::{block_scale_of_code, is_divisor, scale_code};
use crate::{Format, Overflow, Scheme, cubecl};
use cubecl::prelude::*;

/// The largest f32 that rounds to a finite value of a narrow format. For E4M3 that is 464.
#[inline(always)]
fn rounding_limit(format: Format) -> u32 {
    let half_step = 1 << (22 - format.mantissa_bits);
    // A tie goes to the even code, which is past the largest one if that is odd.
    format.max_value().to_bits() + half_step - (format.max_code() & 1)
}

/// The largest amax, in units of the largest block scale, whose scale still rounds to that one.
#[inline(always)]
fn block_limit(scheme: Scheme) -> u32 {
    let slack = f32::from_bits(rounding_limit(Format::E4M3)) / Format::E4M3.max_value();
    (scheme.element_format().max_value() * slack).to_bits()
}

/// [`scale_code()`] under a whole-tensor scale that is fixed. A block is out of reach if it would
/// need more than the largest block scale.
#[cube]
#[inline(always)]
pub fn checked_scale_code(
    amax: u32,
    global: u32,
    #[comptime] scheme: Scheme,
    #[comptime] overflow: Overflow,
    #[comptime] floats: Floats,
) -> u32 {
    let code = scale_code(amax, global, scheme, floats);
    if comptime![scheme.global().is_some() && overflow == Overflow::NonFinite] {
        let largest = block_scale_of_code(Format::E4M3.max_code(), global, scheme, floats);
        let limit = multiply(largest, comptime![block_limit(scheme)], floats);
        select(amax > limit, Format::E4M3.nan_code(), code)
    } else {
        code
    }
}

/// What to encode, saturating, for a value under a scale that is fixed. `quotient` is the value over
/// the scale, and is not used if the scale is no divisor.
///
/// A value is out of reach if its quotient rounds past the format's largest value. A scale that is no
/// divisor reaches only zero.
#[cube]
#[inline(always)]
pub fn checked_quotient(
    value: u32,
    quotient: u32,
    scale: u32,
    #[comptime] format: Format,
    #[comptime] overflow: Overflow,
) -> u32 {
    let usable = select(is_divisor(scale), quotient, 0u32);
    if comptime![overflow == Overflow::NonFinite] {
        let overflows = (quotient & MAGNITUDE) > comptime![rounding_limit(format)];
        select(select(is_divisor(scale), overflows, (value & MAGNITUDE) != 0), NAN, usable)
    } else {
        usable
    }
}
