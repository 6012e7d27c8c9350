//! GGUF's own types, whose blocks each hold their scales and then their codes.

use lowbit::{Scheme, f16};
use std::fmt;
use std::ops::Range;

/// A type that safetensors lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GgufType {
    /// An E8M0 scale and 32 E2M1 codes.
    Mxfp4,
    /// Four E4M3 scales and 64 E2M1 codes.
    Nvfp4,
    /// An f16 scale and 32 signed bytes.
    Q8_0,
    /// One of the other integer quantizations, which lowbit does not decode.
    Other(u32),
}

impl fmt::Display for GgufType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mxfp4 => f.write_str("MXFP4"),
            Self::Nvfp4 => f.write_str("NVFP4"),
            Self::Q8_0 => f.write_str("Q8_0"),
            Self::Other(number) => write!(f, "GGUF type {number}"),
        }
    }
}

impl GgufType {
    pub(crate) fn scheme(self) -> Option<Scheme> {
        match self {
            Self::Mxfp4 => Some(Scheme::MXFP4),
            Self::Nvfp4 => Some(Scheme::NVFP4),
            Self::Q8_0 | Self::Other(_) => None,
        }
    }

    /// The values of a block.
    pub(super) fn block_len(self) -> usize {
        if self == Self::Nvfp4 { 64 } else { 32 }
    }

    /// The bytes of whole blocks of so many values.
    pub(crate) fn size(self, len: usize) -> usize {
        let block_bytes = match self {
            Self::Mxfp4 => 1 + 16,
            Self::Nvfp4 => 4 + 32,
            Self::Q8_0 => 2 + 32,
            Self::Other(_) => 0,
        };
        len / self.block_len() * block_bytes
    }

    /// Splits whole blocks of an FP4 type into codes, with the even one in the low nibble, and scales.
    pub(crate) fn split(self, blocks: &[u8]) -> (Vec<u8>, Vec<u8>) {
        let values = self.block_len();
        let count = self.size(values) - values / 2;
        let (mut codes, mut scales) = (Vec::with_capacity(blocks.len()), Vec::new());
        for block in blocks.chunks_exact(count + values / 2) {
            scales.extend(block[..count].iter().map(|&scale| match (self, scale) {
                // These scales have no sign, and their NaN code means zero.
                (Self::Nvfp4, 0x7F) => 0,
                (Self::Nvfp4, _) => scale & 0x7F,
                _ => scale,
            }));
            // Under each scale, low nibbles hold the first half of the values.
            for run in block[count..].chunks_exact(values / count / 2) {
                let pairs = run.as_chunks::<2>().0;
                codes.extend(pairs.iter().map(|[even, odd]| even & 0xF | odd << 4));
                codes.extend(pairs.iter().map(|[even, odd]| even >> 4 | odd & 0xF0));
            }
        }
        (codes, scales)
    }
}

/// A range of the values of a Q8_0 tensor. They are exact: an f16 has 11 significant bits and a byte
/// has 7, and an f32 holds 24.
pub(crate) fn decode_q8_0(bytes: &[u8], range: Range<usize>) -> Vec<f32> {
    let blocks = &bytes.as_chunks::<34>().0[range.start / 32..range.end.div_ceil(32)];
    let mut values = Vec::with_capacity(32 * blocks.len());
    for [low, high, codes @ ..] in blocks {
        let scale = f16::from_le_bytes([*low, *high]).to_f32();
        values.extend(codes.iter().map(|&code| scale * f32::from(code.cast_signed())));
    }
    values.drain(..range.start % 32);
    values.truncate(range.len());
    values
}
