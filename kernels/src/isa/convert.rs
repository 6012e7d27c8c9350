//! Conversions between f32 values and packed words: the chip's instructions, their models, or the
//! codec.

use super::{Language, Target, amd, float_decode, native, ptx};
use crate::packing::{code_at, put_code, require_whole_words, top_aligned, words_for};
use crate::requirement::require_items;
use cubecl::prelude::*;
use lowbit_formats::codec::{self, INFINITY, MAGNITUDE};
use lowbit_formats::{Format, Overflow, exact::Floats};

/// What an encoder may meet, and what to make of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Range {
    /// Any f32.
    Any(Overflow),
    /// No NaN, which saves a test for each value. Overflow saturates.
    NoNan,
}

impl Range {
    /// What overflow gives.
    pub fn overflow(self) -> Overflow {
        match self {
            Self::Any(overflow) => overflow,
            Self::NoNan => Overflow::Saturate,
        }
    }
}

/// Which body of a conversion runs.
#[derive(Clone, Copy, PartialEq)]
enum Body {
    Nvidia,
    Amd,
    /// AMD's FP6 instructions take whole runs.
    AmdSixes,
    Codec,
}

fn body(format: Format, overflow: Overflow, target: Target) -> Body {
    // FP8 instructions are only asked to saturate. The vendors' other modes disagree.
    let usual = overflow == Overflow::Saturate || format.bits() != 8;
    match target.vendor {
        Language::Cuda if usual && target.converts(format) => Body::Nvidia,
        Language::Hip if target.converts(format) && format.bits() == 6 && target.is_native() => {
            Body::AmdSixes
        }
        Language::Hip if usual && target.converts(format) => Body::Amd,
        _ => Body::Codec,
    }
}

/// The format that a modelled chip's instruction computes with, whatever the kernel meant.
fn silicon(format: Format, target: Target) -> Format {
    target.fp8.map_or(format, |fp8| fp8.reading(format))
}

/// The `len` values packed in `words`. They must fill whole words.
#[cube]
pub fn decode(
    words: &Array<u32>,
    #[comptime] len: usize,
    #[comptime] format: Format,
    #[comptime] target: Target,
) -> Array<f32> {
    require_whole_words(len, format, "decode");
    require_items(words.len(), comptime![words_for(len, format)], "decode");
    decode_pairs(words, len, format, target)
}

/// [`decode()`], for any even `len`. AMD's FP6 instructions still need whole runs.
#[cube]
pub(super) fn decode_pairs(
    words: &Array<u32>,
    #[comptime] len: usize,
    #[comptime] format: Format,
    #[comptime] target: Target,
) -> Array<f32> {
    let mut values = Array::<f32>::new(len);
    let body = comptime![body(format, Overflow::Saturate, target)];
    if comptime![body == Body::AmdSixes] {
        #[unroll]
        for run in 0..len / 16 {
            let mut operands = Sequence::<u32>::new();
            #[unroll]
            for word in 0..3usize {
                operands.push(words[run * 3 + word]);
            }
            let decoded = native::apply::<u32, Vector<f32, Const<16>>>(
                comptime![amd::decode_sixes(format)],
                &operands,
            );
            #[unroll]
            for i in 0..16usize {
                values[run * 16 + i] = decoded.extract(i);
            }
        }
    } else if comptime![matches!(body, Body::Nvidia | Body::Amd) && format != Format::BF16] {
        #[unroll]
        for pair in 0..len / 2 {
            let (first, second) = decode_pair(words, pair, format, target);
            values[2 * pair] = first;
            values[2 * pair + 1] = second;
        }
    } else {
        #[unroll]
        for i in 0..len {
            values[i] = if comptime![format.is_narrow() && target.floats() == Floats::Ieee] {
                float_decode::decode(top_aligned(words, i, format), format)
            } else {
                f32::from_bits(codec::decode(code_at(words, i, format.bits()), format))
            };
        }
    }
    values
}

#[cube]
fn decode_pair(
    words: &Array<u32>,
    #[comptime] pair: usize,
    #[comptime] format: Format,
    #[comptime] target: Target,
) -> (f32, f32) {
    let bits = format.bits();
    if !target.is_native() {
        let (codes, read_as) = (code_at(words, pair, 2 * bits), comptime![silicon(format, target)]);
        (
            f32::from_bits(codec::decode(codes, read_as)),
            f32::from_bits(codec::decode(codes >> bits, read_as)),
        )
    } else if comptime![target.vendor == Language::Hip] {
        let per_word = 16 / bits as usize;
        let text = comptime![amd::decode_pair(format, pair % per_word)];
        let decoded = native::unary::<u32, Vector<f32, Const<2>>>(text, words[pair / per_word]);
        (decoded.extract(0usize), decoded.extract(1usize))
    } else {
        let halves = widen_pair(words, pair, format);
        (
            native::unary::<u32, f32>(comptime![ptx::decode_half(0)], halves),
            native::unary::<u32, f32>(comptime![ptx::decode_half(1)], halves),
        )
    }
}

/// Pair number `pair` of some codes as two f16 values, by NVIDIA's instruction.
#[cube]
fn widen_pair(words: &Array<u32>, #[comptime] pair: usize, #[comptime] format: Format) -> u32 {
    let codes = code_at(words, pair, 2 * format.bits());
    if format.bits() == 16 {
        codes
    } else if format.bits() == 8 && pair % 2 == 1 {
        native::unary::<u32, u32>(comptime![ptx::widen_top_pair(format)], words[pair / 2])
    } else {
        let spread =
            if format.bits() == 6 { (codes & 0x3F) | ((codes << 2) & 0x3F00) } else { codes };
        native::unary::<u32, u32>(comptime![ptx::widen_pair(format)], spread)
    }
}

/// `len` narrow codes as packed f16, which holds them all exactly.
#[cube]
pub fn widen_to_f16(
    words: &Array<u32>,
    #[comptime] len: usize,
    #[comptime] format: Format,
    #[comptime] target: Target,
) -> Array<u32> {
    if comptime![target.is_native() && body(format, Overflow::Saturate, target) == Body::Nvidia] {
        let mut halves = Array::<u32>::new(len / 2);
        #[unroll]
        for pair in 0..len / 2 {
            halves[pair] = widen_pair(words, pair, format);
        }
        halves
    } else {
        let values = decode_pairs(words, len, format, target);
        encode(&values, len, Format::F16, comptime![Range::Any(Overflow::NonFinite)], target)
    }
}

/// `len` values as packed codes, rounded to nearest, ties to even. They must fill whole words.
#[cube]
pub fn encode(
    values: &Array<f32>,
    #[comptime] len: usize,
    #[comptime] format: Format,
    #[comptime] range: Range,
    #[comptime] target: Target,
) -> Array<u32> {
    require_whole_words(len, format, "encode");
    require_items(values.len(), len, "encode");
    let mut words = Array::<u32>::new(comptime![words_for(len, format)]);
    let (body, bits) = comptime![(body(format, range.overflow(), target), format.bits())];
    if comptime![body == Body::AmdSixes] {
        #[unroll]
        for run in 0..len / 16 {
            let mut operands = Sequence::<f32>::new();
            #[unroll]
            for i in 0..16usize {
                operands.push(amd_operand(values[run * 16 + i], format, range, target));
            }
            let packed = native::apply::<f32, Vector<u32, Const<4>>>(
                comptime![amd::encode_sixes(format)],
                &operands,
            );
            #[unroll]
            for word in 0..3usize {
                words[run * 3 + word] = packed.extract(word);
            }
        }
    } else if comptime![matches!(body, Body::Nvidia | Body::Amd)] {
        #[unroll]
        for pair in 0..len / 2 {
            let (first, second) = (values[2 * pair], values[2 * pair + 1]);
            let codes = if comptime![body == Body::Nvidia] {
                nvidia_pair(first, second, format, range, target)
            } else {
                amd_pair(first, second, format, range, target)
            };
            put_code(&mut words, pair, 2 * bits, codes);
        }
    } else {
        #[unroll]
        for i in 0..len {
            let code = if comptime![range == Range::NoNan && target.floats() == Floats::Ieee] {
                // One float instruction takes the magnitude and clamps it.
                let magnitude = f32::min(f32::abs(values[i]), format.max_value());
                codec::encode_clamped(
                    values[i].to_bits(),
                    magnitude.to_bits(),
                    format,
                    Overflow::Saturate,
                )
            } else if comptime![range == Range::NoNan] {
                codec::encode_number(values[i].to_bits(), format, Overflow::Saturate)
            } else {
                codec::encode(values[i].to_bits(), format, range.overflow())
            };
            put_code(&mut words, i, bits, code);
        }
    }
    words
}

#[cube]
fn is_nan(value: f32, #[comptime] range: Range) -> bool {
    ((value.to_bits() & MAGNITUDE) > INFINITY) & comptime![range != Range::NoNan]
}

/// The model of a paired conversion.
#[cube]
fn modelled_pair(
    first: f32,
    second: f32,
    #[comptime] format: Format,
    #[comptime] overflow: Overflow,
) -> u32 {
    codec::encode(first.to_bits(), format, overflow)
        | (codec::encode(second.to_bits(), format, overflow) << format.bits())
}

/// NVIDIA's conversion already follows the numeric contract.
#[cube]
fn nvidia_pair(
    first: f32,
    second: f32,
    #[comptime] format: Format,
    #[comptime] range: Range,
    #[comptime] target: Target,
) -> u32 {
    if target.is_native() {
        let saturate = comptime![format.is_narrow() || range.overflow() == Overflow::Saturate];
        let codes = native::binary::<f32, u32>(
            comptime![ptx::encode_pair(format, saturate)],
            first,
            second,
        );
        if format.bits() == 6 { (codes & 0x3F) | ((codes >> 2) & 0xFC0) } else { codes }
    } else {
        modelled_pair(first, second, comptime![silicon(format, target)], range.overflow())
    }
}

/// AMD's conversion overflows to NaN or infinity, so values are clamped first. That loses NaN,
/// which is put back afterwards.
#[cube]
fn amd_pair(
    first: f32,
    second: f32,
    #[comptime] format: Format,
    #[comptime] range: Range,
    #[comptime] target: Target,
) -> u32 {
    let (a, b) =
        (amd_operand(first, format, range, target), amd_operand(second, format, range, target));
    let codes = if target.is_native() {
        native::binary::<f32, u32>(comptime![amd::encode_pair(format)], a, b)
    } else {
        modelled_pair(a, b, comptime![silicon(format, target)], Overflow::NonFinite)
    };
    let (low, nan) = (format.mask(), format.nan_code());
    let codes = select(is_nan(first, range), (codes & !low) | nan, codes);
    select(is_nan(second, range), (codes & low) | (nan << format.bits()), codes)
}

#[cube]
fn amd_operand(
    value: f32,
    #[comptime] format: Format,
    #[comptime] range: Range,
    #[comptime] target: Target,
) -> f32 {
    let max = format.max_value();
    if comptime![format.has_nan() && range.overflow() == Overflow::NonFinite] {
        value
    } else {
        let clamped = if target.is_native() {
            native::unary::<f32, f32>(comptime![amd::clamp(max)], value)
        } else {
            let magnitude = u32::min(value.to_bits() & MAGNITUDE, max.to_bits());
            f32::from_bits(magnitude | (value.to_bits() & !MAGNITUDE))
        };
        if format.has_nan() { clamped } else { select(is_nan(value, range), max, clamped) }
    }
}

/// Four OCP codes as FNUZ codes of half the value. -0 becomes 0. NaN, and infinity, which FNUZ
/// lacks, become its NaN.
#[cube]
pub fn halve_as_fnuz(word: u32, #[comptime] format: Format) -> u32 {
    let magnitudes = word & 0x7F7F_7F7F;
    let nonzero = (magnitudes + 0x7F7F_7F7F) & 0x8080_8080;
    let special = (magnitudes + (0x7F - format.max_code()) * 0x0101_0101) & 0x8080_8080;
    (magnitudes & !(special - (special >> 7))) | (word & nonzero) | special
}
