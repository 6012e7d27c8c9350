//! The traits that tie a Rust type to its tag and its format.

use crate::{DType, Format, bf16, cubecl::prelude::CubeElement, f16};

/// A type that tensors are made from and read into.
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

/// Implements `CubeElement` and [`Element`] for a one-byte type with `MAX` and `MIN`.
macro_rules! byte_element {
    ($name:ident, $cube_type:expr) => {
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
                $cube_type.into()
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
