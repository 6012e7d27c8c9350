//! The product in f64, and how far from it a result may be.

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
