//! The float formats that instructions read and write, converted to and from f64.

/// How a format spends its highest codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Specials {
    /// The top exponent is infinity and NaN.
    Ieee,
    /// The code of all ones is NaN.
    TopIsNan,
    /// The code of -0 is NaN.
    Fnuz,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Float {
    exponent_bits: u32,
    mantissa_bits: u32,
    bias: i32,
    specials: Specials,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    NearestEven,
    NearestAway,
    TowardZero,
    Down,
    Up,
}

impl Rounding {
    pub fn to_integer(self, value: f64) -> f64 {
        match self {
            Self::NearestEven => value.round_ties_even(),
            Self::NearestAway => value.round(),
            Self::TowardZero => value.trunc(),
            Self::Down => value.floor(),
            Self::Up => value.ceil(),
        }
    }
}

/// `2^exponent`, within f64's normal range.
pub fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

impl Float {
    pub const F64: Self = Self::new(11, 52, Specials::Ieee);
    pub const F32: Self = Self::new(8, 23, Specials::Ieee);
    /// An f32 less its low 13 bits.
    pub const TF32: Self = Self::new(8, 10, Specials::Ieee);
    pub const F16: Self = Self::new(5, 10, Specials::Ieee);
    pub const BF16: Self = Self::new(8, 7, Specials::Ieee);
    pub const E4M3: Self = Self::new(4, 3, Specials::TopIsNan);
    pub const E5M2: Self = Self::new(5, 2, Specials::Ieee);

    const fn new(exponent_bits: u32, mantissa_bits: u32, specials: Specials) -> Self {
        Self { exponent_bits, mantissa_bits, bias: (1 << (exponent_bits - 1)) - 1, specials }
    }

    /// The format that PTX names so.
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "f64" => Self::F64,
            "f32" => Self::F32,
            "tf32" => Self::TF32,
            "f16" => Self::F16,
            "bf16" => Self::BF16,
            "e4m3" => Self::E4M3,
            "e5m2" => Self::E5M2,
            "e2m3" => Self::new(2, 3, Specials::None),
            "e3m2" => Self::new(3, 2, Specials::None),
            "e2m1" => Self::new(2, 1, Specials::None),
            _ => return None,
        })
    }

    /// The MI300's format with the same fields.
    pub fn fnuz(self) -> Self {
        Self { bias: self.bias + 1, specials: Specials::Fnuz, ..self }
    }

    /// The bits that a value takes in a register. FP6 takes a byte.
    pub fn width(self) -> u32 {
        (1 + self.exponent_bits + self.mantissa_bits).next_power_of_two()
    }

    /// The unused bits below TF32, which is kept in an f32.
    fn padding(self) -> u32 {
        if self.width() == 32 { 23 - self.mantissa_bits } else { 0 }
    }

    fn sign(self) -> u64 {
        1 << (self.exponent_bits + self.mantissa_bits)
    }

    /// The code of the largest finite value.
    fn largest(self) -> u64 {
        match self.specials {
            Specials::Ieee => self.sign() - 1 - (1 << self.mantissa_bits),
            Specials::TopIsNan => self.sign() - 2,
            Specials::Fnuz | Specials::None => self.sign() - 1,
        }
    }

    pub fn smallest_normal(self) -> f64 {
        power_of_two(1 - self.bias)
    }

    /// The value in the low bits of `bits`.
    #[inline]
    pub fn value(self, bits: u64) -> f64 {
        match self {
            Self::F64 => return f64::from_bits(bits),
            Self::F32 => return f32::from_bits(bits as u32).into(),
            _ => {}
        }
        let code = bits >> self.padding();
        let (negative, magnitude) = (code & self.sign() != 0, code & (self.sign() - 1));
        let exponent = (magnitude >> self.mantissa_bits) as i32;
        let fraction = magnitude & ((1 << self.mantissa_bits) - 1);
        let value = match self.specials {
            Specials::Fnuz if negative && magnitude == 0 => f64::NAN,
            Specials::Ieee if magnitude == self.largest() + 1 => f64::INFINITY,
            _ if magnitude > self.largest() => f64::NAN,
            _ => {
                let significand = fraction | u64::from(exponent > 0) << self.mantissa_bits;
                let step = power_of_two(exponent.max(1) - self.bias - self.mantissa_bits as i32);
                significand as u32 as f64 * step
            }
        };
        if negative { -value } else { value }
    }

    /// The bits of `value`, rounded. With `saturate`, overflow and infinity give the largest finite
    /// value. Every NaN gives NVIDIA's, which is all ones but the sign.
    #[inline]
    pub fn bits(self, value: f64, rounding: Rounding, saturate: bool) -> u64 {
        let nan = if self.specials == Specials::Fnuz { self.sign() } else { self.sign() - 1 };
        if value.is_nan() {
            return nan << self.padding();
        } else if self == Self::F64 {
            return value.to_bits();
        }
        let exponent = ((value.abs().to_bits() >> 52) as i32 - 1023).clamp(1 - self.bias, 512);
        let steps = rounding.to_integer(value * power_of_two(self.mantissa_bits as i32 - exponent));
        // A value that rounds up to the next power of two carries into the exponent.
        let magnitude = (((exponent + self.bias - 1) as u64) << self.mantissa_bits)
            + u64::from(steps.abs() as u32);
        let negative = value.is_sign_negative();
        let rounds_inward = match rounding {
            Rounding::TowardZero => true,
            Rounding::Down => !negative,
            Rounding::Up => negative,
            _ => false,
        };
        let magnitude = match self.specials {
            Specials::Fnuz if magnitude == 0 => return 0,
            _ if magnitude <= self.largest() => magnitude,
            _ if saturate || rounds_inward && value.is_finite() => self.largest(),
            Specials::Ieee | Specials::TopIsNan => self.largest() + 1,
            Specials::Fnuz => return nan,
            Specials::None => self.largest(),
        };
        (magnitude | if negative { self.sign() } else { 0 }) << self.padding()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn f32_rounds_as_the_cpu_does() {
        let mut state = 1u64;
        for _ in 0..200_000 {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            // Exponents from below f32's subnormals to above its largest value.
            let value =
                f64::from_bits((state & 0x800F_FFFF_FFFF_FFFF) | (860 + (state >> 52) % 300) << 52);
            let bits = Float::F32.bits(value, Rounding::NearestEven, false);
            assert_eq!(bits, u64::from((value as f32).to_bits()), "{value:e}");
        }
    }

    #[test]
    fn the_narrow_formats_end_where_their_specifications_say() {
        let named = |name| Float::named(name).unwrap();
        for (format, largest) in [
            (Float::E4M3, 448.0),
            (Float::E5M2, 57_344.0),
            (Float::E4M3.fnuz(), 240.0),
            (Float::E5M2.fnuz(), 57_344.0),
            (named("e2m3"), 7.5),
            (named("e3m2"), 28.0),
            (named("e2m1"), 6.0),
        ] {
            let bits = format.bits(f64::NEG_INFINITY, Rounding::NearestEven, true);
            assert_eq!(format.value(bits), -largest, "{format:?}");
        }
    }
}
