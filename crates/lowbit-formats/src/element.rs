//! The traits that tie a Rust type to its tag and its format.

use crate::{DType, Format, bf16, cubecl::prelude::CubeElement, f16};
use cubecl_common::{e2m1x2, e4m3, e5m2, ue8m0};

/// A type that tensors are made from and read into.
///
/// Transfers go through [`CubeElement::as_bytes`] and [`CubeElement::from_bytes`], and refuse a type
/// whose size or [`CubeElement::cube_type`] is not its tag's. FP6 and FP4 values take one byte each.
pub trait Storable: CubeElement {
    /// The run-time tag.
    const DTYPE: DType;
}

/// A floating-point element. A kernel over `E: Element` passes `E::FORMAT` on as a comptime value.
pub trait Element: CubeElement + Storable {
    /// The format of each value.
    const FORMAT: Format = Self::DTYPE.format().expect("elements are floats");
}

impl Storable for u8 {
    const DTYPE: DType = DType::U8;
}

impl Storable for u32 {
    const DTYPE: DType = DType::U32;
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {$(
        impl Storable for $type {
            const DTYPE: DType = DType::$dtype;
        }

        impl Element for $type {}
    )*};
}

elements!(f32 => F32, f16 => F16, bf16 => BF16);
// CubeCL's own low-precision types have the same bits as lowbit's.
elements!(e4m3 => E4M3, e5m2 => E5M2, ue8m0 => E8M0, e2m1x2 => E2M1x2);

/// Implements `CubeElement` and [`Element`] for a one-byte type with `MAX` and `MIN`.
macro_rules! byte_element {
    ($name:ident) => {
        impl $crate::Storable for $name {
            const DTYPE: $crate::DType = $crate::DType::$name;
        }

        impl $crate::Element for $name {}

        impl $crate::cubecl::CubeElement for $name {
            fn type_name() -> &'static str {
                $crate::DType::$name.name()
            }

            fn as_bytes(slice: &[Self]) -> &[u8] {
                bytemuck::cast_slice(slice)
            }

            fn from_bytes(bytes: &[u8]) -> &[Self] {
                bytemuck::cast_slice(bytes)
            }

            fn cube_type() -> $crate::cubecl::ir::ElemType {
                $crate::DType::$name.cube_type()
            }

            fn maximum_value() -> Self {
                Self::MAX
            }

            fn minimum_value() -> Self {
                Self::MIN
            }
        }
    };
}

pub(crate) use byte_element;
