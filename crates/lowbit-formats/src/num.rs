//! `num-traits` for the scalar types. Arithmetic rounds the exact result once, and saturates.

use crate::{E2M1, E2M3, E3M2, E4M3, E4M3Fnuz, E5M2, E5M2Fnuz, E8M0};
use num_traits::{AsPrimitive, Bounded, FromPrimitive, Num, NumCast, One, ToPrimitive, Zero};
use std::ops::{Add, Div, Mul, Rem, Sub};

/// An integer as an f64 that rounds to a narrow format as the integer does.
fn sticky(magnitude: u64) -> f64 {
    let low = magnitude & 0x7FF;
    let odd = if magnitude >> 53 == 0 || low == 0 { magnitude } else { (magnitude - low) | 0x800 };
    odd as f64
}

macro_rules! operators {
    ($name:ident: $($trait:ident $method:ident),*) => {$(
        impl $trait for $name {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                Self::from_f64(self.to_f64().$method(other.to_f64()))
            }
        }
    )*};
}

macro_rules! conversions {
    ($($name:ident),*) => {$(
        impl Bounded for $name {
            fn min_value() -> Self {
                Self::MIN
            }

            fn max_value() -> Self {
                Self::MAX
            }
        }

        impl ToPrimitive for $name {
            fn to_i64(&self) -> Option<i64> {
                Self::to_f64(*self).to_i64()
            }

            fn to_u64(&self) -> Option<u64> {
                Self::to_f64(*self).to_u64()
            }

            fn to_f64(&self) -> Option<f64> {
                Some(Self::to_f64(*self))
            }
        }

        impl FromPrimitive for $name {
            fn from_i64(value: i64) -> Option<Self> {
                Some(Self::from_f64(sticky(value.unsigned_abs()).copysign(value as f64)))
            }

            fn from_u64(value: u64) -> Option<Self> {
                Some(Self::from_f64(sticky(value)))
            }

            fn from_f64(value: f64) -> Option<Self> {
                Some(Self::from_f64(value))
            }
        }

        impl NumCast for $name {
            fn from<T: ToPrimitive>(value: T) -> Option<Self> {
                value.to_f64().map(Self::from_f64)
            }
        }

        impl<T: Copy + 'static> AsPrimitive<T> for $name
        where
            f64: AsPrimitive<T>,
        {
            fn as_(self) -> T {
                self.to_f64().as_()
            }
        }

        impl One for $name {
            fn one() -> Self {
                Self::ONE
            }
        }

        operators!($name: Mul mul, Div div);
    )*};
}

macro_rules! arithmetic {
    ($($name:ident),*) => {$(
        impl Zero for $name {
            fn zero() -> Self {
                Self::ZERO
            }

            fn is_zero(&self) -> bool {
                *self == Self::ZERO
            }
        }

        impl Num for $name {
            type FromStrRadixErr = num_traits::ParseFloatError;

            fn from_str_radix(text: &str, radix: u32) -> Result<Self, Self::FromStrRadixErr> {
                f64::from_str_radix(text, radix).map(Self::from_f64)
            }
        }

        operators!($name: Add add, Sub sub, Rem rem);
    )*};
}

conversions!(E4M3, E5M2, E4M3Fnuz, E5M2Fnuz, E2M3, E3M2, E2M1, E8M0);
arithmetic!(E4M3, E5M2, E4M3Fnuz, E5M2Fnuz, E2M3, E3M2, E2M1);
