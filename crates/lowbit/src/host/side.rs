//! One side of a product on the host, read as scaled f32 values.

use super::bits::CHUNK;
use super::dot::{LANES, WEIGHT_ROWS};
use super::reader::{Reader, ScaleReader};
#[cfg(target_arch = "x86_64")]
use super::widen::{Piece, Widener};
use crate::backend::Factor;
use std::ops::Range;

/// Decoded weights in L1. One more vector keeps their rows from sharing cache sets.
#[repr(align(64))]
pub(super) struct Staged(pub [[u32; CHUNK + LANES]; WEIGHT_ROWS]);

pub(super) struct Side<'a> {
    factor: &'a Factor,
    codes: Reader,
    inner: Option<ScaleReader>,
    outer: Option<ScaleReader>,
    #[cfg(target_arch = "x86_64")]
    widener: Option<Widener>,
}

impl<'a> Side<'a> {
    pub(super) fn new(factor: &'a Factor) -> Self {
        let reader = |scaling: &Option<_>| {
            scaling.as_ref().map(|scaling| ScaleReader::new(scaling, &factor.codes))
        };
        Self {
            factor,
            codes: Reader::new(&factor.codes),
            inner: reader(&factor.inner),
            outer: reader(&factor.outer),
            #[cfg(target_arch = "x86_64")]
            widener: Widener::new(factor.codes.format()),
        }
    }

    /// Fills `out`, of at most [`CHUNK`], with a row's scaled values from `col` on, and then zeros.
    pub(super) fn values(&self, row: usize, col: usize, out: &mut [u32]) {
        let (inside, padding) =
            out.split_at_mut(out.len().min(self.factor.codes.layout().cols() - col));
        self.codes.values(row, col, inside);
        self.inner.iter().for_each(|scales| scales.apply(row, col, inside));
        padding.fill(0);
    }

    /// [`Side::values`] for a few adjacent rows, of `len` values each.
    pub(super) fn rows(&self, rows: Range<usize>, col: usize, len: usize, out: &mut Staged) {
        #[cfg(target_arch = "x86_64")]
        if let Some(widener) = &self.widener {
            let width = self.inner.as_ref().map(ScaleReader::width);
            let count = width.map_or(0, |width| len.div_ceil(width));
            let mut scales = [0; WEIGHT_ROWS * CHUNK / LANES];
            if let Some(inner) = &self.inner {
                inner.read_rows(
                    rows.clone(),
                    col / inner.width(),
                    &mut scales[..rows.len() * count],
                );
            }
            let pieces = self.codes.bytes_from(rows, col).zip(&mut out.0).enumerate().map(
                |(i, (bytes, out))| Piece {
                    bytes,
                    scales: &scales[i * count..][..count],
                    out: &mut out[..len],
                },
            );
            return widener.run(width.unwrap_or(LANES), pieces);
        }
        rows.zip(&mut out.0).for_each(|(row, out)| self.values(row, col, &mut out[..len]));
    }

    /// Fills `out` with the scales that do not change along K, of the rows from `first` on.
    pub(super) fn outer_scales(&self, first: usize, out: &mut [u32]) {
        match &self.outer {
            Some(scales) => scales.read_rows(first..first + out.len(), 0, out),
            None => out.fill(1.0f32.to_bits()),
        }
    }
}
