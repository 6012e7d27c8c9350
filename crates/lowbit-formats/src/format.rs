//! A floating-point format as a value.

use crate::DType;
use std::ops::Deref;

/// How a format codes NaN, infinity and zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Specials {
    /// The top exponent holds infinity and the NaNs, as in IEEE 754.
    Ieee,
    /// No infinity. The all-ones magnitude is NaN, with either sign.
    NanOnly,
    /// No infinity and no -0, whose code is the one NaN.
    Fnuz,
    /// Every code is a finite number.
    Finite,
    /// A bare exponent: no sign and no zero. All ones is NaN.
    Exponent,
}

/// What a conversion does with a value that rounds past the format's largest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Overflow {
    /// Overflow and ±inf give ±max. NaN stays NaN.
    #[default]
    Saturate,
    /// Overflow gives ±inf, or NaN in a format with no infinity. FP6 and FP4 still saturate.
    NonFinite,
}

/// A floating-point format. The constants are the only ones: its [fields](FormatFields) can be
/// read, but not changed.
///
/// ```
/// assert_eq!(lowbit_formats::Format::E4M3.bias, 7);
/// ```
///
/// ```compile_fail,E0594
/// let mut format = lowbit_formats::Format::E4M3;
/// format.bias = 9;
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Format(FormatFields);

/// The widths, bias and special codes of a [`Format`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FormatFields {
    /// Width of the exponent field.
    pub exponent_bits: u32,
    /// Width of the mantissa field, without the implicit one.
    pub mantissa_bits: u32,
    /// What is taken from the exponent field to give the power of two.
    pub bias: u32,
    /// How NaN, infinity and zero are coded.
    pub specials: Specials,
    dtype: DType,
}

impl Deref for Format {
    type Target = FormatFields;

    #[inline(always)]
    fn deref(&self) -> &FormatFields {
        &self.0
    }
}

impl From<Format> for DType {
    fn from(format: Format) -> Self {
        format.dtype
    }
}

impl Format {
    /// IEEE single precision.
    pub const F32: Self = Self::new(DType::F32, 8, 23, 127, Specials::Ieee);
    /// IEEE half precision.
    pub const F16: Self = Self::new(DType::F16, 5, 10, 15, Specials::Ieee);
    /// The top half of an f32.
    pub const BF16: Self = Self::new(DType::BF16, 8, 7, 127, Specials::Ieee);
    /// OCP FP8, up to 448.
    pub const E4M3: Self = Self::new(DType::E4M3, 4, 3, 7, Specials::NanOnly);
    /// OCP FP8, up to 57344.
    pub const E5M2: Self = Self::new(DType::E5M2, 5, 2, 15, Specials::Ieee);
    /// AMD's FP8, up to 240.
    pub const E4M3_FNUZ: Self = Self::new(DType::E4M3Fnuz, 4, 3, 8, Specials::Fnuz);
    /// AMD's FP8, up to 57344.
    pub const E5M2_FNUZ: Self = Self::new(DType::E5M2Fnuz, 5, 2, 16, Specials::Fnuz);
    /// OCP FP6, up to 7.5.
    pub const E2M3: Self = Self::new(DType::E2M3, 2, 3, 1, Specials::Finite);
    /// OCP FP6, up to 28.
    pub const E3M2: Self = Self::new(DType::E3M2, 3, 2, 3, Specials::Finite);
    /// OCP FP4, up to 6.
    pub const E2M1: Self = Self::new(DType::E2M1, 2, 1, 1, Specials::Finite);
    /// The MX scale: a power of two from 2^-127 to 2^127.
    pub const E8M0: Self = Self::new(DType::E8M0, 8, 0, 127, Specials::Exponent);

    const fn new(
        dtype: DType,
        exponent_bits: u32,
        mantissa_bits: u32,
        bias: u32,
        specials: Specials,
    ) -> Self {
        Self(FormatFields { exponent_bits, mantissa_bits, bias, specials, dtype })
    }

    /// A copy of the fields, for `const` code, which cannot read them directly.
    #[inline(always)]
    pub const fn fields(self) -> FormatFields {
        self.0
    }

    /// Whether there is a sign bit.
    #[inline(always)]
    pub const fn is_signed(self) -> bool {
        !matches!(self.0.specials, Specials::Exponent)
    }

    /// Whether this is one of AMD's formats with no -0.
    #[inline(always)]
    pub const fn is_fnuz(self) -> bool {
        matches!(self.0.specials, Specials::Fnuz)
    }

    /// Whether there is a code for infinity.
    #[inline(always)]
    pub const fn has_infinity(self) -> bool {
        matches!(self.0.specials, Specials::Ieee)
    }

    /// Whether there is a code for NaN.
    #[inline(always)]
    pub const fn has_nan(self) -> bool {
        !matches!(self.0.specials, Specials::Finite)
    }

    /// Width of a code.
    #[inline(always)]
    pub const fn bits(self) -> u32 {
        self.is_signed() as u32 + self.0.exponent_bits + self.0.mantissa_bits
    }

    /// The bits of a code.
    #[inline(always)]
    pub const fn mask(self) -> u32 {
        u32::MAX >> (32 - self.bits())
    }

    /// The exponent and mantissa bits of a code.
    #[inline(always)]
    pub const fn magnitude_mask(self) -> u32 {
        (1 << (self.0.exponent_bits + self.0.mantissa_bits)) - 1
    }

    /// The sign bit of a code, or zero if there is none.
    #[inline(always)]
    pub const fn sign_mask(self) -> u32 {
        self.mask() ^ self.magnitude_mask()
    }

    /// The code of the largest finite value.
    #[inline(always)]
    pub const fn max_code(self) -> u32 {
        self.magnitude_mask()
            - match self.0.specials {
                Specials::Ieee => 1 << self.0.mantissa_bits,
                Specials::NanOnly | Specials::Exponent => 1,
                Specials::Fnuz | Specials::Finite => 0,
            }
    }

    /// The code that NaN is written as: +max in a format that has no NaN.
    #[inline(always)]
    pub const fn nan_code(self) -> u32 {
        if self.is_fnuz() { self.sign_mask() } else { self.magnitude_mask() }
    }

    /// The exponent of the largest finite value.
    #[inline(always)]
    pub const fn max_exponent(self) -> u32 {
        (self.max_code() >> self.0.mantissa_bits) - self.0.bias
    }

    /// The largest finite value.
    #[inline(always)]
    pub const fn max_value(self) -> f32 {
        f32::from_bits(self.limit(Overflow::Saturate))
    }

    /// Whether overflow gives the code after the largest finite one: infinity, or else NaN.
    #[inline(always)]
    pub(crate) const fn escapes(self, overflow: Overflow) -> bool {
        matches!(overflow, Overflow::NonFinite) && self.has_nan()
    }

    /// The bits of the f32 that magnitudes are clamped to before they are rounded.
    #[inline(always)]
    pub(crate) const fn limit(self, overflow: Overflow) -> u32 {
        let code = self.max_code() + self.escapes(overflow) as u32;
        (code << (23 - self.0.mantissa_bits)) + ((127 - self.0.bias) << 23)
    }

    /// Whether every value of `other`, infinity included, is a value of this format.
    pub fn holds(self, other: Self) -> bool {
        // The smallest value is 2^-depth.
        let depth = |format: Self| format.bias + format.mantissa_bits - format.is_signed() as u32;
        self == other
            || self.has_infinity()
                && self.mantissa_bits >= other.mantissa_bits
                && self.max_exponent() >= other.max_exponent()
                && depth(self) >= depth(other)
    }

    /// The OCP format with this one's field widths: itself, unless it is FNUZ.
    pub const fn to_ocp(self) -> Self {
        match self {
            Self::E4M3_FNUZ => Self::E4M3,
            Self::E5M2_FNUZ => Self::E5M2,
            other => other,
        }
    }

    /// The FNUZ format with this one's field widths: itself, unless it is OCP FP8.
    pub const fn to_fnuz(self) -> Self {
        match self {
            Self::E4M3 => Self::E4M3_FNUZ,
            Self::E5M2 => Self::E5M2_FNUZ,
            other => other,
        }
    }

    /// Whether this is a signed format of at most eight bits: one that values are quantized to.
    pub const fn is_narrow(self) -> bool {
        self.is_signed() && self.bits() <= 8
    }
}
