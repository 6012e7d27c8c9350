//! The product and the quotient that the numeric contract fixes to the last bit.

use super::{Language, Target, amd, native, ptx};
use cubecl::prelude::*;
use lowbit_formats::Format;
use lowbit_formats::codec::{INFINITY, MAGNITUDE, MIN_NORMAL, ONE, SIGN};
use lowbit_formats::exact::{self, Floats};

/// What is known of a divisor and its dividends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Division {
    /// As for `Bounded`, and the divisor is a power of two from 2^-127 to 2^127.
    ByPower,
    /// The dividends are finite, and their quotients far from overflow.
    Bounded,
    /// Only that the divisor is finite and not zero.
    Any,
}

/// The larger of a magnitude's bits and those of `value`'s, with NaN above all.
#[cube]
pub fn larger_magnitude(amax: u32, value: f32, #[comptime] target: Target) -> u32 {
    if comptime![target.floats() == Floats::Ieee && target.vendor == Language::Cuda] {
        native::binary::<f32, f32>(comptime![ptx::larger_magnitude()], f32::from_bits(amax), value)
            .to_bits()
    } else {
        u32::max(amax, value.to_bits() & MAGNITUDE)
    }
}

/// Two to the power `x`, within a few units in the last place. NaN stays NaN, and a result below f32's
/// normal range may be zero.
#[cube]
pub fn exp2(x: f32, #[comptime] target: Target) -> f32 {
    if !target.is_native() {
        // WGSL may clamp NaN like any other argument, and leaves an underflow's result open.
        let power = f32::exp(f32::max(x, -126.0f32) * std::f32::consts::LN_2);
        let bits = select(x < -126.0f32, 0u32, power.to_bits());
        f32::from_bits(select((x.to_bits() & MAGNITUDE) > INFINITY, x.to_bits(), bits))
    } else if comptime![target.vendor == Language::Cuda] {
        native::unary::<f32, f32>(comptime![ptx::exp2()], x)
    } else {
        native::unary::<f32, f32>(amd::EXP2.to_owned(), x)
    }
}

/// Scales from 2^-109 up to 2^111 take no narrow value outside the normal range.
const ORDINARY_SCALES: (u32, u32) = (18 << 23, 238 << 23);

/// Replaces `len` values of `format`, from `first` on, by their IEEE products with a scale. With
/// `saturate`, infinity becomes the largest f32.
#[cube]
pub fn scale_elements(
    values: &mut Array<f32>,
    #[comptime] first: usize,
    #[comptime] len: usize,
    scale: u32,
    #[comptime] format: Format,
    #[comptime] saturate: bool,
    #[comptime] target: Target,
) {
    if comptime![target.floats() == Floats::Ieee] {
        #[unroll]
        for i in first..first + len {
            values[i] = clamp_infinity((values[i] * f32::from_bits(scale)).to_bits(), saturate);
        }
    } else {
        let ordinary = scale >= ORDINARY_SCALES.0 && scale < ORDINARY_SCALES.1;
        let factor = f32::from_bits(select(ordinary, scale, ONE));
        #[unroll]
        for i in first..first + len {
            let (bits, magnitude) = (values[i].to_bits(), values[i].to_bits() & MAGNITUDE);
            let product = (f32::from_bits(magnitude) * factor).to_bits() | (bits & SIGN);
            let special = (magnitude >= INFINITY) & format.has_nan();
            let clamped = if format.has_infinity() && saturate {
                select(ordinary, clamp_infinity(bits, true).to_bits(), bits)
            } else {
                bits
            };
            // A CPU's multiplier keeps NaN and -0 whatever WGSL allows.
            values[i] = if target.on_cpu() && !format.has_infinity() {
                values[i] * factor
            } else {
                f32::from_bits(select(special, clamped, product))
            };
        }
        // A loop that rotates the values keeps this rare path short, which matters where both sides
        // of a branch always run.
        for _ in 0..select(ordinary, 0usize, len) {
            let product = exact::multiply_element(values[first].to_bits(), scale);
            #[unroll]
            for i in first..first + len - 1 {
                values[i] = values[i + 1];
            }
            values[first + len - 1] = clamp_infinity(product, saturate);
        }
    }
}

#[cube]
fn clamp_infinity(bits: u32, #[comptime] saturate: bool) -> f32 {
    f32::from_bits(select(((bits & MAGNITUDE) == INFINITY) & saturate, bits - 1, bits))
}

/// A value that encodes in any narrow format as the IEEE quotient `x / divisor` does. Whatever
/// depends on the divisor alone is shared between calls by the compiler.
#[cube]
pub fn divide(
    x: f32,
    divisor: u32,
    #[comptime] division: Division,
    #[comptime] target: Target,
) -> f32 {
    if comptime![target.floats() == Floats::Loose] {
        f32::from_bits(match division {
            Division::ByPower => exact::divide_by_power(x.to_bits(), divisor),
            Division::Bounded => exact::divide_bounded(x.to_bits(), divisor),
            Division::Any => exact::divide(x.to_bits(), divisor, Floats::Loose),
        })
    } else if comptime![division == Division::ByPower] {
        x * (1.0f32 / f32::from_bits(divisor))
    } else {
        divide_by_reciprocal(x, divisor, comptime![division == Division::Any])
    }
}

/// Markstein's division: with a correctly rounded reciprocal, one fused correction makes the
/// quotient correctly rounded too. Both sides are first scaled to bring the divisor near one, so
/// that the residual cannot underflow.
#[cube]
fn divide_by_reciprocal(x: f32, divisor: u32, #[comptime] may_overflow: bool) -> f32 {
    let exponent = u32::min(u32::max(divisor & INFINITY, MIN_NORMAL), 253u32 << 23);
    let factor = f32::from_bits(((254u32 << 23) - exponent) | (divisor & SIGN));
    let (x, divisor) = (x * factor, f32::from_bits(divisor) * factor);
    let reciprocal = 1.0f32 / divisor;
    let estimate = x * reciprocal;
    // In this order of signs, -0 stays -0.
    let quotient = fused(-fused(estimate, divisor, -x), reciprocal, estimate);
    if may_overflow {
        select((estimate.to_bits() & MAGNITUDE) < (200u32 << 23), quotient, estimate)
    } else {
        quotient
    }
}

/// `a * b + c` with one rounding, on the host too.
fn fused(a: f32, b: f32, c: f32) -> f32 {
    a.mul_add(b, c)
}

mod fused {
    pub(super) use cubecl::prelude::fma::expand;
}

#[cfg(test)]
mod tests {
    use lowbit_formats::{Format, Overflow, codec, random::random_bits};

    #[test]
    fn the_fused_quotient_is_the_ieee_quotient_wherever_it_decides_a_code() {
        for i in 0..4_000_000u32 {
            let mut divisor = random_bits(i, 1, 2);
            // Significands next to two are where a reciprocal is least accurate.
            if i % 4 == 0 {
                divisor |= 0x007F_FFF8;
            }
            let d = f32::from_bits(divisor);
            let near = f32::from_bits(random_bits(i, 3, 4) % (48 << 23) + (100 << 23)) * d;
            let x = if i % 8 == 1 { f32::from_bits(random_bits(i, 5, 6)) } else { near };
            if !d.is_finite() || d == 0.0 {
                continue;
            }
            let (expected, actual) = (x / d, super::divide_by_reciprocal(x, divisor, true));
            if (1e-15..1e15).contains(&expected.abs()) {
                assert_eq!(actual, expected, "{x:e} / {d:e}");
            }
            let code =
                |value: f32| codec::encode(value.to_bits(), Format::E5M2, Overflow::Saturate);
            assert_eq!(code(actual), code(expected), "{x:e} / {d:e}");
        }
    }

    #[test]
    fn the_fused_quotient_keeps_the_sign_of_zero() {
        for (x, divisor) in [(0.0f32, 3.0f32), (-0.0, 3.0), (0.0, -3.0), (-0.0, -3.0)] {
            let actual = super::divide_by_reciprocal(x, divisor.to_bits(), false);
            assert_eq!(actual.to_bits(), (x / divisor).to_bits());
        }
    }
}
