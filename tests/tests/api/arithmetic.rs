//! The integer arithmetic that WGSL relies on, against the host's IEEE arithmetic.

use lowbit::formats::exact::{Floats, divide, divide_bounded, multiply};
use lowbit_conformance::Random;

/// Random bits, often with a short or nearly full significand, a subnormal exponent, or a special.
fn operand(random: &mut Random) -> f32 {
    let bits = random.bits();
    let choices = [
        bits,
        bits,
        bits & 0xFFFF_0000,
        bits | 0x007F_FFF0,
        bits & 0x80FF_FFFF,
        bits & 0xFF80_0003,
        bits & 0xFF80_0000,
    ];
    f32::from_bits(random.pick(&choices))
}

fn same(actual: u32, expected: f32) -> bool {
    actual == expected.to_bits() || f32::from_bits(actual).is_nan() && expected.is_nan()
}

#[test]
fn integer_products_and_quotients_are_the_ieee_ones() {
    let mut random = Random::new(1);
    for _ in 0..5_000_000 {
        let (a, b) = (operand(&mut random), operand(&mut random));
        assert!(same(multiply(a.to_bits(), b.to_bits(), Floats::Loose), a * b), "{a:e} * {b:e}");
        if b.is_finite() && b != 0.0 {
            assert!(same(divide(a.to_bits(), b.to_bits(), Floats::Loose), a / b), "{a:e} / {b:e}");
            if (a / b).is_finite() {
                let bounded = f32::from_bits(divide_bounded(a.to_bits(), b.to_bits()));
                let both_tiny = bounded.abs().max((a / b).abs()) <= 2.0 * f32::MIN_POSITIVE;
                assert!(bounded == a / b || both_tiny, "{a:e} / {b:e}");
            }
        }
    }
}
