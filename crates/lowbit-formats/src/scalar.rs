//! The scalar types: one byte each, thin over the codec.

use crate::element::byte_element;
use crate::narrow::parse_to_odd;
use crate::{Element, Format, FormatFields, Overflow, bf16, codec, f16, narrow_to_odd};
use std::{cmp::Ordering, fmt, num::ParseFloatError, ops::Neg, str::FromStr};

/// The conversions between a scalar and one wider float.
macro_rules! conversions {
    ($name:ident, $wide:ty, $narrow:expr, $widen:expr,
     $from:ident, $from_with:ident, $to:ident, $from_pair:ident, $to_pair:ident) => {
        impl $name {
            /// The nearest value, rounding once. Overflow and ±inf give ±max.
            #[inline]
            pub fn $from(value: $wide) -> Self {
                Self::$from_with(value, Overflow::Saturate)
            }

            /// The nearest value, rounding once, with overflow as `overflow` says.
            #[inline]
            pub fn $from_with(value: $wide, overflow: Overflow) -> Self {
                let value: f32 = $narrow(value);
                Self(codec::encode(value.to_bits(), Self::FORMAT, overflow) as u8)
            }

            /// The same value in the wider type. Exact, but for E8M0 outside f16's range.
            #[inline]
            pub fn $to(self) -> $wide {
                $widen(f32::from_bits(codec::decode(self.0.into(), Self::FORMAT)))
            }

            /// Converts two values, as the hardware's paired conversions do.
            #[inline]
            pub fn $from_pair(values: [$wide; 2], overflow: Overflow) -> [Self; 2] {
                values.map(|value| Self::$from_with(value, overflow))
            }

            /// Widens two values.
            #[inline]
            pub fn $to_pair(pair: [Self; 2]) -> [$wide; 2] {
                pair.map(Self::$to)
            }
        }
    };
}

macro_rules! scalar {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        ///
        /// Conversions to it round to nearest, ties to even, and keep subnormals. It compares by
        /// value; use [`total_cmp`](Self::total_cmp) and [`to_bits`](Self::to_bits) for keys.
        #[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
        #[cfg_attr(feature = "serde", serde(transparent))]
        #[repr(transparent)]
        pub struct $name(u8);

        byte_element!($name);

        impl $name {
            /// The format, as a value.
            pub const FORMAT: Format = <Self as Element>::FORMAT;
            /// The largest finite value.
            pub const MAX: Self = Self(Self::FORMAT.max_code() as u8);
            /// The lowest finite value.
            pub const MIN: Self = if Self::FORMAT.is_signed() {
                Self(Self::MAX.0 | Self::FORMAT.sign_mask() as u8)
            } else {
                Self(0)
            };
            /// The smallest positive normal value.
            pub const MIN_POSITIVE: Self =
                Self((Self::FORMAT.is_signed() as u8) << Self::FORMAT.fields().mantissa_bits);
            /// One.
            pub const ONE: Self = Self((Self::FORMAT.fields().bias << Self::FORMAT.fields().mantissa_bits) as u8);

            /// The value with this code. Bits above the format's width are dropped.
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits & Self::FORMAT.mask() as u8)
            }

            /// The code, in the low bits.
            pub const fn to_bits(self) -> u8 {
                self.0 & Self::FORMAT.mask() as u8
            }

            /// Whether this is NaN.
            pub fn is_nan(self) -> bool {
                self.to_f32().is_nan()
            }

            /// Whether this is ±inf.
            pub fn is_infinite(self) -> bool {
                self.to_f32().is_infinite()
            }

            /// Whether this is neither NaN nor ±inf.
            pub fn is_finite(self) -> bool {
                self.to_f32().is_finite()
            }

            /// Whether the sign bit is set, as it is in -0 and in FNUZ's NaN.
            pub const fn is_sign_negative(self) -> bool {
                self.0 & Self::FORMAT.sign_mask() as u8 != 0
            }

            /// A total order on codes, as [`f32::total_cmp`] is: -0 is below 0, and NaN lies
            /// outside the numbers, on the side of its sign bit.
            pub fn total_cmp(&self, other: &Self) -> Ordering {
                let key = |value: &Self| {
                    let magnitude = i32::from(value.0) & Self::FORMAT.magnitude_mask() as i32;
                    let rank = magnitude + if value.is_nan() { 256 } else { 0 };
                    if value.is_sign_negative() { !rank } else { rank }
                };
                key(self).cmp(&key(other))
            }
        }

        conversions!($name, f64, narrow_to_odd, f64::from,
            from_f64, from_f64_with, to_f64, from_f64x2, to_f64x2);
        conversions!($name, f32, std::convert::identity, std::convert::identity,
            from_f32, from_f32_with, to_f32, from_f32x2, to_f32x2);
        conversions!($name, f16, f16::to_f32, f16::from_f32,
            from_f16, from_f16_with, to_f16, from_f16x2, to_f16x2);
        conversions!($name, bf16, bf16::to_f32, bf16::from_f32,
            from_bf16, from_bf16_with, to_bf16, from_bf16x2, to_bf16x2);

        impl From<$name> for f32 {
            fn from(value: $name) -> f32 {
                value.to_f32()
            }
        }

        impl From<$name> for f64 {
            fn from(value: $name) -> f64 {
                value.to_f64()
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl PartialOrd for $name {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                self.to_f32().partial_cmp(&other.to_f32())
            }
        }

        /// Reads a decimal, `inf` or `NaN`, rounding once and saturating only finite text.
        impl FromStr for $name {
            type Err = ParseFloatError;

            fn from_str(text: &str) -> Result<Self, ParseFloatError> {
                let value = parse_to_odd(text)?;
                let named = value.is_infinite() && !text.contains(|c: char| c.is_ascii_digit());
                let keep = named && Self::FORMAT.has_infinity();
                Ok(Self::from_f32_with(value, if keep { Overflow::NonFinite } else { Overflow::Saturate }))
            }
        }

        scalar!(@format $name: Debug, Display, LowerExp, UpperExp);
    };
    (@format $name:ident: $($trait:ident),*) => {$(
        impl fmt::$trait for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::$trait::fmt(&self.to_f32(), f)
            }
        }
    )*};
}

scalar!(
    /// OCP FP8 with 4 exponent bits and 3 of mantissa. Up to 448; NaN but no infinity.
    E4M3
);
scalar!(
    /// OCP FP8 with 5 exponent bits and 2 of mantissa. Up to 57344; NaN and infinity.
    E5M2
);
scalar!(
    /// AMD's FP8 with 4 exponent bits and 3 of mantissa. Up to 240; one NaN, no infinity, no -0.
    E4M3Fnuz
);
scalar!(
    /// AMD's FP8 with 5 exponent bits and 2 of mantissa. Up to 57344; one NaN, no infinity, no -0.
    E5M2Fnuz
);
scalar!(
    /// OCP FP6 with 2 exponent bits and 3 of mantissa. Up to 7.5; NaN converts to +max.
    E2M3
);
scalar!(
    /// OCP FP6 with 3 exponent bits and 2 of mantissa. Up to 28; NaN converts to +max.
    E3M2
);
scalar!(
    /// OCP FP4, one to a byte. Up to 6; NaN converts to +max.
    E2M1
);
scalar!(
    /// The MX scale: 2^-127 to 2^127, and NaN. Unlike the others, it takes a value's magnitude,
    /// rounds ties up, and maps zero to 2^-127.
    E8M0
);

macro_rules! signed {
    ($($name:ident),*) => {$(
        impl $name {
            /// Positive zero.
            pub const ZERO: Self = Self(0);
            /// The smallest positive value.
            pub const MIN_POSITIVE_SUBNORMAL: Self = Self(1);
            /// The distance from one to the next larger value.
            pub const EPSILON: Self = {
                let FormatFields { bias, mantissa_bits, .. } = Self::FORMAT.fields();
                Self(if bias > mantissa_bits { (bias - mantissa_bits) << mantissa_bits } else { 1 << (bias - 1) } as u8)
            };

            /// The magnitude.
            pub fn abs(self) -> Self {
                if self.is_sign_negative() { -self } else { self }
            }
        }

        impl Neg for $name {
            type Output = Self;

            fn neg(self) -> Self {
                // FNUZ's zero and NaN differ only in the sign bit.
                let unsigned = Self::FORMAT.is_fnuz() && self.0 << 1 == 0;
                if unsigned { self } else { Self(self.0 ^ Self::FORMAT.sign_mask() as u8) }
            }
        }
    )*};
}

signed!(E4M3, E5M2, E4M3Fnuz, E5M2Fnuz, E2M3, E3M2, E2M1);

macro_rules! with_nan {
    ($($name:ident),*) => {$(
        impl $name {
            /// The NaN that conversions write.
            pub const NAN: Self = Self(Self::FORMAT.nan_code() as u8);
        }
    )*};
}

with_nan!(E4M3, E5M2, E4M3Fnuz, E5M2Fnuz, E8M0);

impl E5M2 {
    /// Positive infinity.
    pub const INFINITY: Self = Self(Self::MAX.0 + 1);
    /// Negative infinity.
    pub const NEG_INFINITY: Self = Self(Self::MIN.0 + 1);
}
