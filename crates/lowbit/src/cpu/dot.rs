//! The host's inner product kernel. Both operands run along K, so each accumulator is a vector of
//! partial sums of one output, and nothing needs transposing.

use super::bits::CHUNK;
use pulp::{Simd, WithSimd};

/// The rows of weights that are multiplied together.
pub(crate) const WEIGHT_ROWS: usize = 6;
/// Lengths and pitches are multiples of this, so that rows are whole vectors on every CPU.
pub(crate) const LANES: usize = 16;

/// Rows of f32 values.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a> {
    pub values: &'a [f32],
    pub pitch: usize,
}

/// Adds to each row of `sums` the products of a row of `x` with [`WEIGHT_ROWS`] rows of `w`, over
/// their first `len` values.
pub(crate) struct Dots<'a> {
    pub x: Rows<'a>,
    pub w: Rows<'a>,
    pub len: usize,
    pub sums: &'a mut [[f32; WEIGHT_ROWS]],
}

impl WithSimd for Dots<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let mut row = 0;
        while row < self.sums.len() {
            row += match self.sums.len() - row {
                4.. if S::REGISTER_COUNT >= 32 => self.tile::<S, 4>(simd, row),
                2.. => self.tile::<S, 2>(simd, row),
                _ => self.tile::<S, 1>(simd, row),
            };
        }
    }
}

impl Dots<'_> {
    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize>(&mut self, simd: S, first: usize) -> usize {
        let count = self.len / S::F32_LANES;
        let mut x = [&[][..]; ROWS];
        let mut w = [&[][..]; WEIGHT_ROWS];
        for (i, x) in x.iter_mut().enumerate() {
            *x = &S::as_simd_f32s(&self.x.values[(first + i) * self.x.pitch..]).0[..count];
        }
        for (j, w) in w.iter_mut().enumerate() {
            *w = &S::as_simd_f32s(&self.w.values[j * self.w.pitch..]).0[..count];
        }
        let mut sums = [[simd.splat_f32s(0.0); WEIGHT_ROWS]; ROWS];
        for k in 0..count {
            for j in 0..WEIGHT_ROWS {
                for i in 0..ROWS {
                    sums[i][j] = simd.mul_add_e_f32s(x[i][k], w[j][k], sums[i][j]);
                }
            }
        }
        for (totals, sums) in self.sums[first..].iter_mut().zip(sums) {
            for (total, sum) in totals.iter_mut().zip(sums) {
                *total += simd.reduce_sum_f32s(sum);
            }
        }
        ROWS
    }
}

/// Decoded weights in L1. One more vector keeps their rows from sharing cache sets.
#[repr(align(64))]
pub(crate) struct Staged(pub [[u32; CHUNK + LANES]; WEIGHT_ROWS]);
