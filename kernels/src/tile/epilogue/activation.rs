//! Activation functions. They keep to plain operations, so the host runs the same source.

use cubecl::prelude::*;
use lowbit_formats::codec::{INFINITY, MAGNITUDE, SIGN};
use std::f32::consts::FRAC_1_SQRT_2;

/// A function that is applied to each result.
///
/// `Relu` is exact. The others are within `2^-19·|x|` of their formulas, unless the result is
/// subnormal. All keep NaN and positive infinity, and give zero for negative infinity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    /// `max(x, 0)`.
    Relu,
    /// `x·Φ(x)`, where Φ is the standard normal distribution function.
    Gelu,
    /// `x/2·(1 + tanh(√(2/π)·(x + 0.044715·x³)))`.
    GeluTanh,
    /// `x / (1 + exp(-x))`, also called Swish.
    Silu,
}

/// Past this magnitude, every function is `x` or zero.
const FLAT: u32 = 128f32.to_bits();

/// `activation` of `x`, in a kernel or on the host.
#[cube]
pub fn activate(x: f32, #[comptime] activation: Activation) -> f32 {
    // The test is on bits, since a compiler with fast math may take NaN for any number.
    let negative = (x.to_bits() ^ SIGN) <= INFINITY;
    let size = f32::from_bits(u32::min(x.to_bits() & MAGNITUDE, FLAT));
    // Each smooth function is `x·P(x)`, with `P(x) = 1 - P(-x)`. Computing only the small side
    // avoids both overflow and cancellation.
    match activation {
        Activation::Relu => f32::from_bits(select(negative, 0u32, x.to_bits())),
        Activation::Gelu => gate(x, negative, size, normal_tail(size)),
        Activation::GeluTanh => {
            let twice_the_argument = size * (1.595_769_2f32 + 0.071_354_814f32 * size * size);
            gate(x, negative, size, logistic_tail(twice_the_argument))
        }
        Activation::Silu => gate(x, negative, size, logistic_tail(size)),
    }
}

/// `x·P(x)`, where `tail` is `P(-size)`.
#[cube]
fn gate(x: f32, negative: bool, size: f32, tail: f32) -> f32 {
    select(negative, -size * tail, x * (1.0f32 - tail))
}

/// `exp(-x)`, or zero where that is not normal, since devices differ there.
#[cube]
fn decay(x: f32) -> f32 {
    select(x > 87.0f32, 0.0f32, f32::exp(-f32::min(x, 87.0f32)))
}

/// `1 / (1 + exp(x))`.
#[cube]
fn logistic_tail(x: f32) -> f32 {
    let small = decay(x);
    small / (1.0f32 + small)
}

/// `Φ(-x)`, by formula 7.1.26 of Abramowitz and Stegun, whose error is under 10^-7.
#[cube]
fn normal_tail(x: f32) -> f32 {
    let z = x * FRAC_1_SQRT_2;
    let t = 1.0f32 / (1.0f32 + 0.327_591_1f32 * z);
    let high = 1.421_413_8f32 + t * (t * 1.061_405_4f32 - 1.453_152_1f32);
    0.5f32 * t * (0.254_829_6f32 + t * (t * high - 0.284_496_72f32)) * decay(z * z)
}
