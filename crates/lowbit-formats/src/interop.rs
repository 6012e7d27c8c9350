//! Free conversions with the types of `float8` and CubeCL, which have the same bits.

use crate::{E4M3, E5M2, E8M0};

macro_rules! same_bits {
    ($($ours:ty = $theirs:ty),*) => {$(
        impl From<$theirs> for $ours {
            fn from(value: $theirs) -> Self {
                Self::from_bits(value.to_bits())
            }
        }

        impl From<$ours> for $theirs {
            fn from(value: $ours) -> Self {
                Self::from_bits(value.to_bits())
            }
        }
    )*};
}

same_bits!(
    E4M3 = float8::F8E4M3,
    E5M2 = float8::F8E5M2,
    E4M3 = cubecl_common::e4m3,
    E5M2 = cubecl_common::e5m2,
    E8M0 = cubecl_common::ue8m0
);
