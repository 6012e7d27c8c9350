//! Attention in f64, and how far from it a result may be.

use lowbit::{DType, Device};

/// One value of an operand.
#[derive(Clone, Copy, Debug)]
pub struct Term {
    /// What it stands for, with its scale applied.
    pub value: f64,
    /// What the bound counts it as: a subnormal counts as the smallest normal value of its type.
    pub magnitude: f64,
}

/// A key and its value.
#[derive(Clone, Copy, Debug)]
pub struct Token<'a> {
    /// The key's row.
    pub key: &'a [Term],
    /// The value's row.
    pub value: &'a [Term],
}

/// One output of attention.
#[derive(Clone, Copy, Debug)]
pub struct Attended {
    /// The exact result.
    pub value: f64,
    /// The documented bound on its error, before rounding to the output type.
    pub bound: f64,
}

/// One query's outputs, from the tokens that it sees. `rounding` is what [`weight_rounding`] gives.
pub fn attend(query: &[Term], tokens: &[Token], scale: f64, rounding: f64) -> Vec<Attended> {
    let dot = |token: &Token, part: fn(&Term) -> f64| -> f64 {
        query.iter().zip(token.key).map(|(q, k)| part(q) * part(k)).sum()
    };
    let scores: Vec<_> = tokens.iter().map(|token| scale * dot(token, |it| it.value)).collect();
    let maximum = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = scores.iter().map(|score| (score - maximum).exp()).sum();
    let weights: Vec<_> = scores.iter().map(|score| (score - maximum).exp() / total).collect();

    let ulp = 2f64.powi(-23);
    let largest = tokens.iter().map(|token| dot(token, |it| it.magnitude)).fold(0.0, f64::max);
    let score_error = (query.len() + 32) as f64 * ulp * scale.abs() * largest;
    let relative = (2.0 * score_error).exp_m1() + rounding + (2 * tokens.len() + 64) as f64 * ulp;
    let output = |col: usize| {
        let mut output = Attended { value: 0.0, bound: 0.0 };
        for (token, weight) in tokens.iter().zip(&weights) {
            output.value += weight * token.value[col].value;
            output.bound += (relative * weight + 2f64.powi(-38)) * token.value[col].magnitude;
        }
        output
    };
    (0..query.len()).map(output).collect()
}

/// The relative error that the manual lets `device` add by rounding the softmax weights, for a result
/// of type `output`. Only a chip with a matrix instruction may round them.
///
/// The device is not asked which path it took: what is being tested must not choose its own bound.
pub fn weight_rounding(device: &Device, output: DType) -> f64 {
    let chips = ["sm_80", "sm_89", "sm_90a", "sm_120a", "gfx942", "gfx950", "gfx1201"];
    match output {
        _ if !device.info().target.is_some_and(|target| chips.contains(&target.name())) => 0.0,
        DType::BF16 => 2f64.powi(-8),
        DType::F16 => 2f64.powi(-10),
        _ => 2f64.powi(-15),
    }
}
