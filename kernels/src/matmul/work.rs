//! Which part of a product a cube computes.

use crate::input::{Axis, scale_or_one, strided};
use crate::{Input, Scales};
use cubecl::prelude::*;

/// Row tiles that sweep the weights together, so that both operands are reused from L2.
const BAND: usize = 8;

/// The run-time shape of a batch of products, with K cut into slices.
#[derive(CubeType, CubeLaunch)]
pub struct Problem {
    m: usize,
    n: usize,
    k: usize,
    batches: usize,
    /// From a batch number to its first row of activations.
    x_batches: Sequence<Axis>,
    /// From a batch number to its first row of weights.
    w_batches: Sequence<Axis>,
    /// The length of a slice of K: a multiple of 256.
    slice_len: usize,
    cubes: usize,
}

/// One cube's tile of the output, and its slice of K.
#[derive(CubeType)]
pub(super) struct Work {
    /// The tile's first row and column in its matrix.
    pub m_start: usize,
    pub n_start: usize,
    pub k_start: usize,
    pub k_end: usize,
    pub m: usize,
    pub n: usize,
    x_first: usize,
    w_first: usize,
    /// The output row of the matrix's first. Each slice has its own copy of the output.
    pub output_first: usize,
}

#[cube]
impl Problem {
    /// This cube's work. Surplus cubes repeat the last one's, and write the same values.
    pub(super) fn work(&self, #[comptime] tile_m: usize, #[comptime] tile_n: usize) -> Work {
        let (down, across) = ((self.m + (tile_m - 1)) / tile_m, (self.n + (tile_n - 1)) / tile_n);
        let cube = usize::min(CUBE_POS, self.cubes - 1);
        let (tile, layer) = (cube % (down * across), cube / (down * across));
        let band_start = tile / (across * BAND) * BAND;
        let band_height = usize::min(down - band_start, BAND);
        let in_band = tile - band_start * across;
        let k_start = layer / self.batches * self.slice_len;
        Work {
            m_start: (band_start + in_band % band_height) * tile_m,
            n_start: in_band / band_height * tile_n,
            k_start,
            k_end: usize::min(k_start + self.slice_len, self.k),
            m: self.m,
            n: self.n,
            x_first: strided(&self.x_batches, layer % self.batches),
            w_first: strided(&self.w_batches, layer % self.batches),
            output_first: layer * self.m,
        }
    }

    /// The work that covers the whole of one batch's matrix.
    pub(super) fn whole(&self, batch: usize) -> Work {
        Work {
            m_start: 0usize,
            n_start: 0usize,
            k_start: 0usize,
            k_end: self.k,
            m: self.m,
            n: self.n,
            x_first: strided(&self.x_batches, batch),
            w_first: strided(&self.w_batches, batch),
            output_first: batch * self.m,
        }
    }

    /// The batch, row and first column of output pair number `pair`, and whether it exists.
    pub(super) fn pair(&self, pair: usize) -> (usize, usize, usize, bool) {
        let across = (self.n + 1) / 2;
        let row = pair / across;
        (row / self.m, row % self.m, pair % across * 2, row < self.batches * self.m)
    }

    /// The slices of K, and the output rows of each.
    pub(super) fn slices(&self) -> (usize, usize) {
        ((self.k + self.slice_len - 1) / self.slice_len, self.batches * self.m)
    }
}

/// One side of a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Side {
    Activations,
    Weights,
}

#[cube]
impl Work {
    /// The operand's row for row `offset` of the tile. Past the edge it is the last row, whose
    /// products are computed again and dropped.
    pub fn row(&self, #[comptime] side: Side, offset: usize) -> usize {
        match side {
            Side::Activations => self.x_first + usize::min(self.m_start + offset, self.m - 1),
            Side::Weights => self.w_first + usize::min(self.n_start + offset, self.n - 1),
        }
    }
}

/// An operand: aligned rows of codes, and their scales if those change along K.
#[derive(CubeType, CubeLaunch)]
pub struct Operand {
    pub(super) codes: Input,
    pub(super) scales: ComptimeOption<Scales>,
}

#[cube]
impl Operand {
    /// The scale at a row and column, or 1.
    pub(super) fn scale(&self, row: usize, col: usize) -> f32 {
        scale_or_one(&self.scales, row, col)
    }

    /// The scaled values of `len` packed codes, which came from a row and column.
    pub(super) fn values(
        &self,
        words: &Array<u32>,
        row: usize,
        col: usize,
        #[comptime] len: usize,
    ) -> Array<f32> {
        let mut values = self.codes.decode(words, len);
        if self.scales.is_some().comptime() {
            let scale = self.scale(row, col);
            #[unroll]
            for i in 0..len {
                values[i] *= scale;
            }
        }
        values
    }
}
