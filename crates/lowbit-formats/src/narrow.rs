//! Narrowing to f32 without rounding twice.

/// `value` as an f32, with the last bit set if anything was lost. Rounding the result to f16, bf16
/// or any narrower format gives what rounding `value` once would.
pub fn narrow_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    if value.is_nan() || f64::from(nearest) == value {
        return nearest;
    }
    let overshot = f64::from(nearest).abs() > value.abs();
    f32::from_bits((nearest.to_bits() - u32::from(overshot)) | 1)
}

/// Reads a decimal as an f32 with the same property as [`narrow_to_odd`].
pub(crate) fn parse_to_odd(text: &str) -> Result<f32, std::num::ParseFloatError> {
    let value: f64 = text.parse()?;
    let narrowed = narrow_to_odd(value);
    if !value.is_normal() || narrowed.to_bits() & 1 == 1 {
        return Ok(narrowed);
    }
    // Reading as f64 may itself have rounded onto a tie. An f32 has under 120 significant digits.
    let exact = format!("{value:.120e}");
    let step = digits(text).cmp(&digits(&exact)) as i32;
    // Digits compare as numbers unless the text lies just under the power of ten it rounded to.
    let step = if digits(&exact) == "1" && digits(text).starts_with('9') { -1 } else { step };
    Ok(f32::from_bits(narrowed.to_bits().wrapping_add_signed(step)))
}

/// The significant digits of a decimal.
fn digits(text: &str) -> String {
    let mantissa = text.split(['e', 'E']).next().unwrap_or_default();
    let digits: String = mantissa.chars().filter(char::is_ascii_digit).collect();
    digits.trim_matches('0').to_owned()
}
