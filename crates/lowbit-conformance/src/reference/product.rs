//! The product in f64, and how far from it a result may be.

use lowbit::{DType, Device, Scale, Scheme};

/// One output of `X·Wᵀ`.
#[derive(Clone, Copy, Debug)]
pub struct Product {
    /// The sum of the terms.
    pub sum: f64,
    /// The sum of their magnitudes.
    pub magnitude: f64,
}

impl Product {
    /// The dot product of two rows.
    pub fn of(x: &[f32], w: &[f32]) -> Self {
        let terms = x.iter().zip(w).map(|(&x, &w)| f64::from(x) * f64::from(w));
        terms.fold(Self { sum: 0.0, magnitude: 0.0 }, |total, term| Self {
            sum: total.sum + term,
            magnitude: total.magnitude + term.abs(),
        })
    }
}

/// The documented bound on an f32 result's error, as a fraction of the sum of the magnitudes of
/// its `k` terms and its addends.
pub fn error_bound(k: usize, short_accumulator: bool) -> f64 {
    (k + 16) as f64 * 2f64.powi(-23) + if short_accumulator { 136.0 * 2f64.powi(-13) } else { 0.0 }
}

/// Whether the manual lets `device` use a short accumulator on `rows` rows of activations. Each
/// operand is given by its element type, and its scheme if it has one.
///
/// The device is not asked which path it took: what is being tested must not choose its own bound.
pub fn may_be_short(device: &Device, rows: usize, operands: [(DType, Option<Scheme>); 2]) -> bool {
    let chip_has_one = device.info().target.is_some_and(|target| match target.name() {
        "sm_89" | "sm_120a" => true,
        "sm_90a" => rows > 64 && !target.is_modelled(),
        _ => false,
    });
    let goes_to_it = |(element, scheme): (DType, Option<Scheme>)| {
        matches!(element, DType::E4M3 | DType::E5M2)
            && scheme.is_none_or(|it| matches!(it.scale(), Scale::F32 | Scale::PowerOfTwo(_)))
    };
    chip_has_one && operands.into_iter().all(goes_to_it)
}
