//! The online softmax: a weighted sum of values that takes its keys a block at a time.

use super::matrix::Matrix;
use pulp::{Arch, Simd, WithSimd};
use std::f32::consts::{LN_2, LOG2_E};
use std::ops::Range;

/// What some queries have seen so far. Scores are kept in base 2, so a key's weight is
/// `2^(score - maximum)`.
pub(super) struct Softmax {
    /// Each query's largest score.
    maxima: Vec<f32>,
    /// The sum of each query's weights.
    totals: Vec<f32>,
    /// Each query's weighted sum of values.
    sums: Matrix,
}

impl Softmax {
    pub fn new(queries: usize, head_size: usize) -> Self {
        // A finite start gives a masked key a weight of zero, where -∞ - -∞ would give NaN.
        let maxima = vec![f32::MIN; queries];
        Self { maxima, totals: vec![0.0; queries], sums: Matrix::zeros(queries, head_size) }
    }

    /// Turns a block of dot products into weights, in place. `visible` gives the columns that a row sees.
    pub fn weigh(
        &mut self,
        products: &mut Matrix,
        scale: f32,
        visible: impl Fn(usize) -> Range<usize>,
    ) {
        Arch::new().dispatch(Weigh { softmax: self, products, scale: scale * LOG2_E, visible });
    }

    /// Adds the first `count` rows of `values`, with the weights that [`Softmax::weigh`] gave.
    pub fn add_values(&mut self, weights: &Matrix, values: &Matrix, count: usize) {
        self.sums.add_product(weights, values, count);
    }

    /// Joins what the same queries saw in another part of the cache.
    pub fn merge(mut self, mut other: Self) -> Self {
        for row in 0..self.maxima.len() {
            self.raise_maximum(row, other.maxima[row]);
            other.raise_maximum(row, self.maxima[row]);
            self.totals[row] += other.totals[row];
        }
        let sums = self.sums.values_mut().iter_mut();
        sums.zip(other.sums.values()).for_each(|(sum, other)| *sum += other);
        self
    }

    /// Finishes a query, and gives its result.
    pub fn finish(&mut self, row: usize) -> &[f32] {
        let (total, sums) = (self.totals[row], self.sums.row_mut(row));
        sums.iter_mut().for_each(|sum| *sum /= total);
        sums
    }

    /// If `score` is a new maximum, shrinks the earlier weights to match.
    #[inline(always)]
    fn raise_maximum(&mut self, row: usize, score: f32) {
        if score > self.maxima[row] {
            let factor = exp2(pulp::Scalar::new(), self.maxima[row] - score);
            self.maxima[row] = score;
            self.totals[row] *= factor;
            self.sums.row_mut(row).iter_mut().for_each(|sum| *sum *= factor);
        }
    }
}

struct Weigh<'a, F> {
    softmax: &'a mut Softmax,
    products: &'a mut Matrix,
    scale: f32,
    visible: F,
}

impl<F: Fn(usize) -> Range<usize>> WithSimd for Weigh<'_, F> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        for row in 0..self.products.rows {
            let (scores, visible) = (self.products.row_mut(row), (self.visible)(row));
            for score in S::as_mut_simd_f32s(scores).0 {
                *score = simd.mul_f32s(*score, simd.splat_f32s(self.scale));
            }
            scores[..visible.start].fill(f32::NEG_INFINITY);
            scores[visible.end..].fill(f32::NEG_INFINITY);

            // A NaN may be lost from the maximum, but it reaches the total through its own weight.
            let (scores, mut largest) = (S::as_mut_simd_f32s(scores).0, simd.splat_f32s(f32::MIN));
            for &score in &*scores {
                largest = simd.max_f32s(largest, score);
            }
            self.softmax.raise_maximum(row, simd.reduce_max_f32s(largest));

            let maximum = simd.splat_f32s(self.softmax.maxima[row]);
            let mut total = simd.splat_f32s(0.0);
            for score in scores {
                *score = exp2(simd, simd.sub_f32s(*score, maximum));
                total = simd.add_f32s(total, *score);
            }
            self.softmax.totals[row] += simd.reduce_sum_f32s(total);
        }
    }
}

/// `2^x` for `x <= 0`, within 2 ulp. It keeps NaN.
#[inline(always)]
fn exp2<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    /// Adding this rounds `x` to a whole number `n`, and leaves the exponent field of `2^n` in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32 + 127.0;
    /// Smaller weights become zero. They are far below the error bound, and multiplying them would give
    /// subnormals, which are slow.
    const LOWEST: f32 = -64.0;
    /// The Taylor series of `2^f`, which is enough for `|f| <= 1/2`.
    const SERIES: [f32; 8] = {
        let (mut terms, mut i) = ([1.0; 8], 1);
        while i < terms.len() {
            terms[i] = terms[i - 1] * LN_2 / i as f32;
            i += 1;
        }
        terms
    };
    let rounded = simd.add_f32s(x, simd.splat_f32s(ROUNDER));
    let fraction = simd.sub_f32s(x, simd.sub_f32s(rounded, simd.splat_f32s(ROUNDER)));
    let mut series = simd.splat_f32s(SERIES[7]);
    for i in (0..7).rev() {
        series = simd.mul_add_e_f32s(series, fraction, simd.splat_f32s(SERIES[i]));
    }
    let power = simd.wrapping_dyn_shl_u32s(simd.transmute_u32s_f32s(rounded), simd.splat_u32s(23));
    let result = simd.mul_f32s(series, simd.transmute_f32s_u32s(power));
    simd.select_f32s(simd.less_than_f32s(x, simd.splat_f32s(LOWEST)), simd.splat_f32s(0.0), result)
}
