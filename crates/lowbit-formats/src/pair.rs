//! Two FP4 values in a byte.

use crate::element::byte_element;
use crate::{E2M1, Overflow, bf16, f16};
use std::{fmt, num::ParseFloatError, str::FromStr};

/// Two [`E2M1`] values, the first in the low nibble. Compares by value.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(transparent))]
#[repr(transparent)]
pub struct E2M1x2(u8);

byte_element!(E2M1x2);

impl E2M1x2 {
    /// Both values 6.
    pub const MAX: Self = Self::pack([E2M1::MAX; 2]);
    /// Both values -6.
    pub const MIN: Self = Self::pack([E2M1::MIN; 2]);

    /// Packs two values.
    pub const fn pack([first, second]: [E2M1; 2]) -> Self {
        Self(first.to_bits() | second.to_bits() << 4)
    }

    /// The two values, in order.
    pub const fn unpack(self) -> [E2M1; 2] {
        [E2M1::from_bits(self.0), E2M1::from_bits(self.0 >> 4)]
    }

    /// The pair with this byte.
    pub const fn from_bits(bits: u8) -> Self {
        Self(bits)
    }

    /// The byte.
    pub const fn to_bits(self) -> u8 {
        self.0
    }

    /// Whether either value is NaN, which FP4 cannot be.
    pub fn is_nan(self) -> bool {
        self.unpack().into_iter().any(E2M1::is_nan)
    }

    /// Whether either value is infinite, which FP4 cannot be.
    pub fn is_infinite(self) -> bool {
        self.unpack().into_iter().any(E2M1::is_infinite)
    }
}

macro_rules! conversions {
    ($($wide:ty: $from:ident, $to:ident;)*) => {
        impl E2M1x2 {$(
            /// Rounds two values to nearest, ties to even, and saturates. NaN gives 6.
            pub fn $from(values: [$wide; 2]) -> Self {
                Self::pack(E2M1::$from(values, Overflow::Saturate))
            }

            /// The two values, exactly.
            pub fn $to(self) -> [$wide; 2] {
                E2M1::$to(self.unpack())
            }
        )*}
    };
}

conversions! {
    f64: from_f64x2, to_f64x2;
    f32: from_f32x2, to_f32x2;
    f16: from_f16x2, to_f16x2;
    bf16: from_bf16x2, to_bf16x2;
}

impl From<[E2M1; 2]> for E2M1x2 {
    fn from(values: [E2M1; 2]) -> Self {
        Self::pack(values)
    }
}

impl From<E2M1x2> for [E2M1; 2] {
    fn from(pair: E2M1x2) -> Self {
        pair.unpack()
    }
}

impl PartialEq for E2M1x2 {
    fn eq(&self, other: &Self) -> bool {
        self.unpack() == other.unpack()
    }
}

impl fmt::Debug for E2M1x2 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.unpack().fmt(f)
    }
}

/// Writes `[1, 6]`.
impl fmt::Display for E2M1x2 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [first, second] = self.unpack();
        f.pad(&format!("[{first}, {second}]"))
    }
}

/// Why text is not an [`E2M1x2`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ParsePairError {
    /// It is not two items in brackets.
    #[error("expected two numbers, as in [1, 6]")]
    Shape,
    /// An item is not a number.
    #[error(transparent)]
    Number(#[from] ParseFloatError),
}

/// Reads `[1, 6]`.
impl FromStr for E2M1x2 {
    type Err = ParsePairError;

    fn from_str(text: &str) -> Result<Self, ParsePairError> {
        let items = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        let (first, second) =
            items.and_then(|items| items.split_once(',')).ok_or(ParsePairError::Shape)?;
        Ok(Self::pack([first.trim().parse()?, second.trim().parse()?]))
    }
}
