//! The run-time tag of an element type.

use crate::Format;
use crate::cubecl::ir::{ElemType, FloatKind, UIntKind};
use std::{fmt, str::FromStr};

/// The type of a tensor's elements, or of a scalar, known at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "lowercase"))]
#[non_exhaustive]
pub enum DType {
    /// [`f32`].
    F32,
    /// [`struct@crate::f16`].
    F16,
    /// [`crate::bf16`].
    BF16,
    /// [`crate::E4M3`].
    E4M3,
    /// [`crate::E5M2`].
    E5M2,
    /// [`crate::E4M3Fnuz`].
    E4M3Fnuz,
    /// [`crate::E5M2Fnuz`].
    E5M2Fnuz,
    /// [`crate::E2M3`].
    E2M3,
    /// [`crate::E3M2`].
    E3M2,
    /// [`crate::E2M1`].
    E2M1,
    /// [`crate::E2M1x2`]. Tensors always pack FP4, so they take this as [`DType::E2M1`].
    E2M1x2,
    /// [`crate::E8M0`].
    E8M0,
    /// Bytes that stand for nothing yet.
    U8,
    /// Counts, such as the sizes of groups.
    U32,
}

impl DType {
    /// Every type that holds one float.
    pub const FLOATS: [Self; 11] = [
        Self::E4M3,
        Self::E5M2,
        Self::E4M3Fnuz,
        Self::E5M2Fnuz,
        Self::E2M3,
        Self::E3M2,
        Self::E2M1,
        Self::E8M0,
        Self::F16,
        Self::BF16,
        Self::F32,
    ];

    /// The format of each value, or `None` for integers.
    #[inline(always)]
    pub const fn format(self) -> Option<Format> {
        Some(match self {
            Self::F32 => Format::F32,
            Self::F16 => Format::F16,
            Self::BF16 => Format::BF16,
            Self::E4M3 => Format::E4M3,
            Self::E5M2 => Format::E5M2,
            Self::E4M3Fnuz => Format::E4M3_FNUZ,
            Self::E5M2Fnuz => Format::E5M2_FNUZ,
            Self::E2M3 => Format::E2M3,
            Self::E3M2 => Format::E3M2,
            Self::E2M1 | Self::E2M1x2 => Format::E2M1,
            Self::E8M0 => Format::E8M0,
            Self::U8 | Self::U32 => return None,
        })
    }

    /// The type of one value of this type.
    pub const fn unpacked(self) -> Self {
        match self {
            Self::E2M1x2 => Self::E2M1,
            other => other,
        }
    }

    /// The bits that one element takes when packed.
    pub const fn bits(self) -> u32 {
        match (self, self.format()) {
            (Self::U32, _) => 32,
            (Self::E2M1x2, _) | (_, None) => 8,
            (_, Some(format)) => format.bits(),
        }
    }

    /// The type that CubeCL knows this one as.
    pub fn cube_type(self) -> ElemType {
        match self {
            Self::F32 => FloatKind::F32.into(),
            Self::F16 => FloatKind::F16.into(),
            Self::BF16 => FloatKind::BF16.into(),
            Self::E4M3 => FloatKind::E4M3.into(),
            Self::E5M2 => FloatKind::E5M2.into(),
            Self::E2M3 => FloatKind::E2M3.into(),
            Self::E3M2 => FloatKind::E3M2.into(),
            Self::E2M1 => FloatKind::E2M1.into(),
            Self::E2M1x2 => FloatKind::E2M1x2.into(),
            Self::E8M0 => FloatKind::UE8M0.into(),
            // CubeCL has no FNUZ, and would compute with the wrong bias if told of the OCP cousin.
            Self::E4M3Fnuz | Self::E5M2Fnuz | Self::U8 => UIntKind::U8.into(),
            Self::U32 => UIntKind::U32.into(),
        }
    }

    /// The lower-case name, such as `e4m3fnuz`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::E4M3 => "e4m3",
            Self::E5M2 => "e5m2",
            Self::E4M3Fnuz => "e4m3fnuz",
            Self::E5M2Fnuz => "e5m2fnuz",
            Self::E2M3 => "e2m3",
            Self::E3M2 => "e3m2",
            Self::E2M1 => "e2m1",
            Self::E2M1x2 => "e2m1x2",
            Self::E8M0 => "e8m0",
            Self::U8 => "u8",
            Self::U32 => "u32",
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Reads the name of one of [`DType::FLOATS`], in either case.
impl FromStr for DType {
    type Err = UnknownName;

    fn from_str(name: &str) -> Result<Self, UnknownName> {
        lookup("format", name, Self::FLOATS.map(|dtype| (dtype.name(), dtype)))
    }
}

/// A name that is not one of the choices.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown {kind} {name:?}: expected one of {}", .choices.join(", "))]
pub struct UnknownName {
    /// What was being named, such as "format".
    pub kind: &'static str,
    /// The name given.
    pub name: String,
    /// The names that exist.
    pub choices: Vec<&'static str>,
}

/// The choice with this name, in either case.
pub fn lookup<T>(
    kind: &'static str,
    name: &str,
    choices: impl IntoIterator<Item = (&'static str, T)>,
) -> Result<T, UnknownName> {
    let mut names = Vec::new();
    for (known, choice) in choices {
        if known.eq_ignore_ascii_case(name) {
            return Ok(choice);
        }
        names.push(known);
    }
    Err(UnknownName { kind, name: name.to_owned(), choices: names })
}
