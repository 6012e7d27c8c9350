//! A quantization scheme as a value: element, block shape and kind of scale.

use crate::{DType, Format, UnknownName};

/// The values that share one scale. Tiles cover the last two axes, and may overhang them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Block {
    /// The whole tensor.
    Tensor,
    /// Each run along the last axis.
    Row,
    /// Each `rows` × `cols` tile.
    Tile {
        /// Height of a tile.
        rows: u32,
        /// Width of a tile.
        cols: u32,
    },
}

impl Block {
    /// Whether no block spans two rows.
    pub const fn is_within_a_row(self) -> bool {
        matches!(self, Self::Row | Self::Tile { rows: 1, .. })
    }
}

/// How a power-of-two scale follows from a block's amax, with `emax` the element's top exponent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum ScaleRule {
    /// `⌊log2 amax⌋ − emax`, OCP's rule. The largest values may clip.
    #[default]
    Floor,
    /// `⌈log2 amax⌉ − emax`.
    Ceil,
    /// `⌈log2(amax / max)⌉`: the smallest scale that clips nothing.
    RatioCeil,
    /// `Floor`, after rounding amax to the element's mantissa width.
    Even,
}

/// How a whole-tensor scale `g` combines with a block's `s`. Producers differ, and `s / g` is not
/// `s · (1 / g)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Global {
    /// The scale is `s · g`.
    Multiplies,
    /// The scale is `s / g`.
    Divides,
}

/// What is stored for each block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scale {
    /// `amax / max`, as an f32.
    F32,
    /// A power of two, as an f32.
    PowerOfTwo(ScaleRule),
    /// A power of two, as an E8M0 byte.
    E8M0(ScaleRule),
    /// An E4M3 byte, relative to one f32 for the whole tensor.
    E4M3(Global),
}

/// Why a scheme makes no sense.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SchemeError {
    /// The element is not FP8, FP6 or FP4.
    #[error("{0} cannot be a scheme's element: it must be an FP8, FP6 or FP4 format")]
    Element(DType),
    /// The tile is outside the supported shapes.
    #[error(
        "a block of {rows}x{cols} is not supported: rows must be a power of two up to 128, and columns one from 16 to 128"
    )]
    Tile {
        /// Height of the tile.
        rows: u32,
        /// Width of the tile.
        cols: u32,
    },
    /// One-byte scales were asked for with a block other than 1×16 or 1×32.
    #[error("{0} scales need blocks of 1x16 or 1x32")]
    ByteScales(DType),
    /// A rule was given to a scheme whose scales cannot be powers of two.
    #[error("a scale rule chooses a power of two, and {0} has E4M3 scales")]
    Rule(Scheme),
    /// An element was to stand in for a scheme's own, which has another width.
    #[error("the element must be as wide as the scheme's, but {element} has {} bits and {scheme} has {}", .element.unpacked().bits(), .scheme.element().bits())]
    Width {
        /// The element given.
        element: DType,
        /// The scheme given.
        scheme: Scheme,
    },
    /// Text is not a scheme's name, or one of its parts is unknown.
    #[error(transparent)]
    Name(#[from] UnknownName),
}

/// How a tensor is quantized. The constants are the usual ones; [`Scheme::new`] makes the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scheme {
    element: Format,
    block: Block,
    scale: Scale,
}

const fn row_tile(cols: u32) -> Block {
    Block::Tile { rows: 1, cols }
}

const MX: Scale = Scale::E8M0(ScaleRule::Floor);

impl Scheme {
    /// E4M3 with one f32 scale.
    pub const FP8_TENSOR: Self = Self::of(Format::E4M3, Block::Tensor, Scale::F32);
    /// E4M3 with an f32 scale for each row.
    pub const FP8_ROW: Self = Self::of(Format::E4M3, Block::Row, Scale::F32);
    /// E4M3 with an f32 scale for each 1×128.
    pub const FP8_GROUP: Self = Self::of(Format::E4M3, row_tile(128), Scale::F32);
    /// E4M3 with an f32 scale for each 128×128.
    pub const FP8_BLOCK: Self =
        Self::of(Format::E4M3, Block::Tile { rows: 128, cols: 128 }, Scale::F32);
    /// E4M3 with an E8M0 scale for each 32.
    pub const MXFP8: Self = Self::of(Format::E4M3, row_tile(32), MX);
    /// E2M3 with an E8M0 scale for each 32.
    pub const MXFP6: Self = Self::of(Format::E2M3, row_tile(32), MX);
    /// E2M1 with an E8M0 scale for each 32.
    pub const MXFP4: Self = Self::of(Format::E2M1, row_tile(32), MX);
    /// E2M1 with an E4M3 scale for each 16, times one f32.
    pub const NVFP4: Self = Self::of(Format::E2M1, row_tile(16), Scale::E4M3(Global::Multiplies));
    pub(crate) const NVFP4_DIVIDED: Self =
        Self { scale: Scale::E4M3(Global::Divides), ..Self::NVFP4 };

    /// The usual schemes, by name.
    pub const PRESETS: [(&'static str, Self); 8] = [
        ("fp8-tensor", Self::FP8_TENSOR),
        ("fp8-row", Self::FP8_ROW),
        ("fp8-group", Self::FP8_GROUP),
        ("fp8-block", Self::FP8_BLOCK),
        ("mxfp8", Self::MXFP8),
        ("mxfp6", Self::MXFP6),
        ("mxfp4", Self::MXFP4),
        ("nvfp4", Self::NVFP4),
    ];

    const fn of(element: Format, block: Block, scale: Scale) -> Self {
        Self { element, block, scale }
    }

    /// A scheme from its parts, if they make sense together.
    pub fn new(element: DType, block: Block, scale: Scale) -> Result<Self, SchemeError> {
        let format = element
            .format()
            .filter(|format| format.is_narrow())
            .ok_or(SchemeError::Element(element))?;
        let scheme = Self::of(format, block, scale);
        if let Block::Tile { rows, cols } = block {
            let fits = |side: u32, least| side.is_power_of_two() && (least..=128).contains(&side);
            if !fits(rows, 1) || !fits(cols, 16) {
                return Err(SchemeError::Tile { rows, cols });
            }
        }
        if scheme.scale_dtype() != DType::F32
            && !matches!(block, Block::Tile { rows: 1, cols: 16 | 32 })
        {
            return Err(SchemeError::ByteScales(scheme.scale_dtype()));
        }
        Ok(scheme)
    }

    /// The same blocks and scales, with another element.
    pub fn with_element(self, element: DType) -> Result<Self, SchemeError> {
        Self::new(element, self.block, self.scale)
    }

    /// Checks that `element` can stand in for the scheme's own, as FNUZ or E5M2 can for E4M3.
    ///
    /// # Errors
    /// [`SchemeError::Width`] if it has another number of bits.
    pub fn check_width(self, element: DType) -> Result<(), SchemeError> {
        let same = element.unpacked().bits() == self.element.bits();
        same.then_some(()).ok_or(SchemeError::Width { element, scheme: self })
    }

    /// The same scheme, with scales that are powers of two chosen by `rule`.
    pub fn with_rule(self, rule: ScaleRule) -> Result<Self, SchemeError> {
        let scale = match self.scale {
            Scale::F32 | Scale::PowerOfTwo(_) => Scale::PowerOfTwo(rule),
            Scale::E8M0(_) => Scale::E8M0(rule),
            Scale::E4M3(_) => return Err(SchemeError::Rule(self)),
        };
        Ok(Self { scale, ..self })
    }

    /// The type of the codes.
    pub fn element(self) -> DType {
        self.element.into()
    }

    /// The values that share a scale.
    pub const fn block(self) -> Block {
        self.block
    }

    /// What is stored for each block.
    #[inline(always)]
    pub const fn scale(self) -> Scale {
        self.scale
    }

    /// The format of the codes.
    #[inline(always)]
    pub const fn element_format(self) -> Format {
        self.element
    }

    /// The type that quantizing stores scales in.
    #[inline(always)]
    pub const fn scale_dtype(self) -> DType {
        match self.scale {
            Scale::F32 | Scale::PowerOfTwo(_) => DType::F32,
            Scale::E8M0(_) => DType::E8M0,
            Scale::E4M3(_) => DType::E4M3,
        }
    }

    /// The format that quantizing stores scales in.
    #[inline(always)]
    pub const fn scale_format(self) -> Format {
        self.scale_dtype().format().expect("scales are floats")
    }

    /// How the whole-tensor scale applies, if there is one.
    #[inline(always)]
    pub const fn global(self) -> Option<Global> {
        match self.scale {
            Scale::E4M3(global) => Some(global),
            _ => None,
        }
    }

    /// Whether some scale spans rows, and so cannot be chosen from one row: the blocks' own, or the
    /// whole-tensor scale of a two-level scheme.
    pub const fn shares_scales_between_rows(self) -> bool {
        !self.block.is_within_a_row() || self.global().is_some()
    }

    /// The rule that chooses scales, if they are powers of two.
    pub const fn rule(self) -> Option<ScaleRule> {
        match self.scale {
            Scale::PowerOfTwo(rule) | Scale::E8M0(rule) => Some(rule),
            _ => None,
        }
    }

    /// The shape of the scales of a tensor of this shape: `[]` for a whole-tensor block, and
    /// otherwise the tensor's, with its last two axes counted in blocks.
    pub fn scale_shape(self, shape: &[usize]) -> Vec<usize> {
        let mut scales = shape.to_vec();
        match self.block {
            Block::Tensor => scales.clear(),
            Block::Row => scales.iter_mut().rev().take(1).for_each(|cols| *cols = 1),
            Block::Tile { rows, cols } => {
                for (size, side) in scales.iter_mut().rev().zip([cols, rows]) {
                    *size = size.div_ceil(side as usize);
                }
            }
        }
        scales
    }
}
