//! The product and the quotient that the numeric contract fixes to the last bit.

use super::Target;
use cubecl::prelude::*;
use lowbit_formats::codec::{INFINITY, MAGNITUDE, MIN_NORMAL, SIGN};
use lowbit_formats::exact::{self, Floats};

/// What is known of a divisor and its dividends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Division {
    /// The divisor is a power of two from 2^-127 to 2^127.
    ByPower,
    /// The dividends are finite, and their quotients far from overflow.
    Bounded,
    /// Only that the divisor is finite and not zero.
    Any,
}

/// The IEEE product of a decoded narrow code and a scale.
#[cube]
pub fn scale_element(element: f32, scale: u32, #[comptime] target: Target) -> f32 {
    match target.floats() {
        Floats::Ieee => element * f32::from_bits(scale),
        Floats::Loose => f32::from_bits(exact::multiply_element(element.to_bits(), scale)),
    }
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
        f32::from_bits(if comptime![division == Division::ByPower] {
            exact::divide_by_power(x.to_bits(), divisor)
        } else {
            exact::divide_element(x.to_bits(), divisor)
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
        select(
            (estimate.to_bits() & MAGNITUDE) < (200u32 << 23),
            quotient,
            estimate,
        )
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
            let x = if i % 8 == 1 {
                f32::from_bits(random_bits(i, 5, 6))
            } else {
                near
            };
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
