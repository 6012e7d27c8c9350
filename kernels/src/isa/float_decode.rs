//! Decoding by float arithmetic, for a format that an IEEE chip has no instruction for. It takes
//! half the instructions of the codec, but needs subnormals.

use cubecl::prelude::*;
use lowbit_formats::codec::{INFINITY, NAN, SIGN};
use lowbit_formats::{Format, Specials};

/// Decodes the narrow code in the top bits of `top`. Its fields are laid over an f32's, subnormals
/// on subnormals, and one product mends the bias.
#[cube]
pub(super) fn decode(top: u32, #[comptime] format: Format) -> f32 {
    let fields = format.magnitude_mask() << (23 - format.mantissa_bits);
    let laid = ((top as i32) >> (8 - format.exponent_bits as i32)) as u32 & (SIGN | fields);
    let rebias = comptime![f32::from_bits((254 - format.bias) << 23)];
    let finite = (f32::from_bits(laid) * rebias).to_bits();
    let special = (laid & fields) > (format.max_code() << (23 - format.mantissa_bits));
    let bits = match format.specials {
        Specials::Ieee => select(special, finite | INFINITY, finite),
        Specials::NanOnly => select(special, NAN, finite),
        Specials::Fnuz => select(laid == SIGN, NAN, finite),
        _ => finite,
    };
    f32::from_bits(bits)
}

#[cfg(test)]
mod tests {
    use lowbit_formats::{DType, Format, codec};

    fn narrow_formats() -> impl Iterator<Item = Format> {
        DType::FLOATS.into_iter().filter_map(DType::format).filter(|format| format.is_narrow())
    }

    #[test]
    fn every_code_decodes_as_the_codec_does() {
        for format in narrow_formats() {
            for code in 0..=format.mask() {
                let with_neighbours = code << (32 - format.bits()) | u32::MAX >> format.bits();
                let decoded = super::decode(with_neighbours, format).to_bits();
                assert_eq!(decoded, codec::decode(code, format), "{format:?} {code:#x}");
            }
        }
    }
}
