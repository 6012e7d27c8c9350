//! The codec by float arithmetic, for a format that an IEEE chip has no instruction for. It takes
//! half the instructions of the integer codec, and most of them leave the integer pipe free.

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

/// Encodes a value that is not NaN in a narrow format, saturating. Adding a large power of two
/// makes the adder round at the format's last place.
#[cube]
pub(super) fn encode(value: f32, #[comptime] format: Format) -> u32 {
    let magnitude = f32::min(f32::abs(value), format.max_value());
    let lowest_normal = comptime![f32::from_bits((128 - format.bias) << 23)];
    let binade = f32::from_bits(f32::max(magnitude, lowest_normal).to_bits() & INFINITY);
    let lever = binade * ((1u32 << (23 - format.mantissa_bits)) as f32);
    let rounded = (magnitude + lever) - lever;
    let unbias = comptime![f32::from_bits(format.bias << 23)];
    let code = (rounded * unbias).to_bits() >> (23 - format.mantissa_bits);
    let signed = code | ((value.to_bits() >> (32 - format.bits())) & format.sign_mask());
    if format.is_fnuz() {
        select(code == 0, 0u32, signed)
    } else {
        signed
    }
}

#[cfg(test)]
mod tests {
    use lowbit_formats::{DType, Format, Overflow, codec};

    fn narrow_formats() -> impl Iterator<Item = Format> {
        DType::FLOATS
            .into_iter()
            .filter_map(DType::format)
            .filter(|format| format.is_narrow())
    }

    #[test]
    fn every_code_decodes_as_the_integer_codec_does() {
        for format in narrow_formats() {
            for code in 0..=format.mask() {
                let with_neighbours = code << (32 - format.bits()) | u32::MAX >> format.bits();
                let decoded = super::decode(with_neighbours, format).to_bits();
                assert_eq!(decoded, codec::decode(code, format), "{format:?} {code:#x}");
            }
        }
    }

    #[test]
    fn values_around_every_bf16_encode_as_the_integer_codec_does() {
        for format in narrow_formats() {
            let around = (0..=0xFFFFu32)
                .flat_map(|top| [-1, 0, 1].map(|step| (top << 16).wrapping_add_signed(step)));
            for value in around.map(f32::from_bits).filter(|value| !value.is_nan()) {
                let expected = codec::encode(value.to_bits(), format, Overflow::Saturate);
                assert_eq!(
                    super::encode(value, format),
                    expected,
                    "{format:?} {value:e}"
                );
            }
        }
    }
}
