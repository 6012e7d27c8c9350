//! PTX's type names, which the CUDA lowering spells its instructions with.

use crate::Format;
use std::fmt;

#[derive(Clone, Copy, PartialEq)]
enum Class {
    Unsigned,
    Signed,
    Float,
    Untyped,
}

macro_rules! ptx_types {
    ($($name:ident: $text:literal, $bits:literal, $class:ident, $register:ident;)*) => {
        /// A type in NVIDIA's PTX instruction set.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum PtxType {
            $(#[doc = concat!("`", $text, "`")] $name,)*
        }

        impl PtxType {
            /// Every type.
            pub const ALL: &'static [Self] = &[$(Self::$name),*];

            /// The suffix that instructions carry, such as `.f32`.
            pub const fn as_ptx_str(self) -> &'static str {
                match self { $(Self::$name => $text,)* }
            }

            /// The bits that hold the value: 4 for `e2m1`, 32 for the pairs, 1 for `pred`.
            pub const fn bit_width(self) -> u32 {
                match self { $(Self::$name => $bits,)* }
            }

            /// The type that a `.reg` declares it with. The alternate floats are not fundamental
            /// types, so they live in untyped registers of their size.
            pub const fn reg_type(self) -> Self {
                match self { $(Self::$name => Self::$register,)* }
            }

            const fn class(self) -> Class {
                match self { $(Self::$name => Class::$class,)* }
            }
        }
    };
}

ptx_types! {
    U8: ".u8", 8, Unsigned, U8;
    U16: ".u16", 16, Unsigned, U16;
    U32: ".u32", 32, Unsigned, U32;
    U64: ".u64", 64, Unsigned, U64;
    S8: ".s8", 8, Signed, S8;
    S16: ".s16", 16, Signed, S16;
    S32: ".s32", 32, Signed, S32;
    S64: ".s64", 64, Signed, S64;
    F16: ".f16", 16, Float, F16;
    F16x2: ".f16x2", 32, Float, F16x2;
    BF16: ".bf16", 16, Float, B16;
    BF16x2: ".bf16x2", 32, Float, B32;
    F32: ".f32", 32, Float, F32;
    F64: ".f64", 64, Float, F64;
    TF32: ".tf32", 32, Float, B32;
    E4M3: ".e4m3", 8, Float, B8;
    E5M2: ".e5m2", 8, Float, B8;
    E2M3: ".e2m3", 6, Float, B8;
    E3M2: ".e3m2", 6, Float, B8;
    E2M1: ".e2m1", 4, Float, B8;
    B8: ".b8", 8, Untyped, B8;
    B16: ".b16", 16, Untyped, B16;
    B32: ".b32", 32, Untyped, B32;
    B64: ".b64", 64, Untyped, B64;
    B128: ".b128", 128, Untyped, B128;
    Pred: ".pred", 1, Untyped, Pred;
}

impl PtxType {
    /// PTX's name for a format. FNUZ has none, and E8M0 only comes in pairs.
    pub const fn of(format: Format) -> Option<Self> {
        Some(match format {
            Format::F32 => Self::F32,
            Format::F16 => Self::F16,
            Format::BF16 => Self::BF16,
            Format::E4M3 => Self::E4M3,
            Format::E5M2 => Self::E5M2,
            Format::E2M3 => Self::E2M3,
            Format::E3M2 => Self::E3M2,
            Format::E2M1 => Self::E2M1,
            _ => return None,
        })
    }

    /// The bytes that one value takes: at least one.
    pub const fn size_bytes(self) -> usize {
        self.bit_width().div_ceil(8) as usize
    }

    /// Whether this is a signed or unsigned integer. Untyped bits are not.
    pub const fn is_integer(self) -> bool {
        matches!(self.class(), Class::Unsigned | Class::Signed)
    }

    /// Whether this is a float, or a pair of them.
    pub const fn is_float(self) -> bool {
        matches!(self.class(), Class::Float)
    }

    /// Whether values can be negative, as floats can.
    pub const fn is_signed(self) -> bool {
        matches!(self.class(), Class::Signed | Class::Float)
    }
}

/// Writes the name without its dot, such as `f32`.
impl fmt::Display for PtxType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.as_ptx_str()[1..])
    }
}
