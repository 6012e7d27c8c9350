//! The text form of a scheme: a name, or else its parts, such as `e5m2/1x32/e8m0-ceil`.

use crate::dtype::lookup;
use crate::{Block, Global, Scale, ScaleRule, Scheme, SchemeError, UnknownName};
use std::{fmt, str::FromStr};

/// The name of each kind of scale, for both writing and reading.
const SCALES: [(&str, Scale); 11] = [
    ("f32", Scale::F32),
    ("f32-floor", Scale::PowerOfTwo(ScaleRule::Floor)),
    ("f32-ceil", Scale::PowerOfTwo(ScaleRule::Ceil)),
    ("f32-rceil", Scale::PowerOfTwo(ScaleRule::RatioCeil)),
    ("f32-even", Scale::PowerOfTwo(ScaleRule::Even)),
    ("e8m0-floor", Scale::E8M0(ScaleRule::Floor)),
    ("e8m0-ceil", Scale::E8M0(ScaleRule::Ceil)),
    ("e8m0-rceil", Scale::E8M0(ScaleRule::RatioCeil)),
    ("e8m0-even", Scale::E8M0(ScaleRule::Even)),
    ("e4m3", Scale::E4M3(Global::Multiplies)),
    ("e4m3-divided", Scale::E4M3(Global::Divides)),
];

/// The schemes that have a name: the presets, and NVFP4 in its other convention.
fn named_schemes() -> impl Iterator<Item = (&'static str, Scheme)> {
    Scheme::PRESETS.into_iter().chain([("nvfp4-divided", Scheme::NVFP4_DIVIDED)])
}

/// The scheme's name if it has one, and else `ELEMENT/BLOCK/SCALE`. [`FromStr`] reads both.
///
/// ```
/// use lowbit_formats::{DType, Scheme};
///
/// let scheme = Scheme::MXFP8.with_element(DType::E5M2)?;
/// assert_eq!(scheme.to_string(), "e5m2/1x32/e8m0-floor");
/// assert_eq!("e5m2/1x32/e8m0-floor".parse(), Ok(scheme));
/// # Ok::<(), lowbit_formats::SchemeError>(())
/// ```
impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match named_schemes().find(|(_, scheme)| scheme == self) {
            Some((name, _)) => f.pad(name),
            None => f.pad(&format!("{}/{}/{}", self.element(), self.block(), self.scale())),
        }
    }
}

/// Reads what [`Display`](fmt::Display) writes, in either case.
impl FromStr for Scheme {
    type Err = SchemeError;

    fn from_str(text: &str) -> Result<Self, SchemeError> {
        if let [element, block, scale] = text.split('/').collect::<Vec<_>>()[..] {
            return Self::new(element.parse()?, block.parse()?, scale.parse()?);
        }
        lookup("scheme", text, named_schemes()).map_err(|mut unknown| {
            unknown.choices.push("ELEMENT/BLOCK/SCALE");
            unknown.into()
        })
    }
}

impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tensor => f.write_str("tensor"),
            Self::Row => f.write_str("row"),
            Self::Tile { rows, cols } => write!(f, "{rows}x{cols}"),
        }
    }
}

/// Reads `tensor`, `row`, or a tile such as `1x32`.
impl FromStr for Block {
    type Err = UnknownName;

    fn from_str(text: &str) -> Result<Self, UnknownName> {
        let tile = text.split_once(['x', 'X']).and_then(|(rows, cols)| {
            Some(Self::Tile { rows: rows.parse().ok()?, cols: cols.parse().ok()? })
        });
        let named = lookup("block", text, [("tensor", Self::Tensor), ("row", Self::Row)]);
        named.or_else(|mut unknown| {
            unknown.choices.push("ROWSxCOLS");
            tile.ok_or(unknown)
        })
    }
}

impl fmt::Display for Scale {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, _) = SCALES.iter().find(|(_, scale)| scale == self).ok_or(fmt::Error)?;
        f.pad(name)
    }
}

impl FromStr for Scale {
    type Err = UnknownName;

    fn from_str(name: &str) -> Result<Self, UnknownName> {
        lookup("scale", name, SCALES)
    }
}

impl ScaleRule {
    /// Every rule.
    pub const ALL: [Self; 4] = [Self::Floor, Self::Ceil, Self::RatioCeil, Self::Even];

    /// `floor`, `ceil`, `rceil` or `even`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Floor => "floor",
            Self::Ceil => "ceil",
            Self::RatioCeil => "rceil",
            Self::Even => "even",
        }
    }
}

impl fmt::Display for ScaleRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for ScaleRule {
    type Err = UnknownName;

    fn from_str(name: &str) -> Result<Self, UnknownName> {
        lookup("scale rule", name, Self::ALL.map(|rule| (rule.name(), rule)))
    }
}
