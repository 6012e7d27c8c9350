//! An operand of a product on the host, read as scaled f32 values.

use super::problem::ScaledCodes;
use crate::cpu::bits::CHUNK;
use crate::cpu::dot::{Dots, LANES, Rows, Staged, WEIGHT_ROWS};
use crate::cpu::reader::{Reader, ScaleReader};
#[cfg(target_arch = "x86_64")]
use crate::cpu::widen::{Group, Sink, Widener};
use std::ops::Range;

pub(super) struct OperandReader {
    cols: usize,
    codes: Reader,
    inner: Option<ScaleReader>,
    outer: Option<ScaleReader>,
    #[cfg(target_arch = "x86_64")]
    widener: Option<Widener>,
}

impl OperandReader {
    pub(super) fn new(operand: &ScaledCodes) -> Self {
        let reader = |scaling| ScaleReader::new(scaling, operand.codes);
        Self {
            cols: operand.codes.layout().cols(),
            codes: Reader::new(operand.codes),
            inner: operand.inner.as_deref().map(reader),
            outer: operand.outer.as_deref().map(reader),
            #[cfg(target_arch = "x86_64")]
            widener: Widener::new(operand.codes.format()),
        }
    }

    /// Fills `out`, of at most [`CHUNK`], with a row's scaled values from `col` on, and then zeros.
    pub(super) fn values(&self, row: usize, col: usize, out: &mut [u32]) {
        let (inside, padding) = out.split_at_mut(out.len().min(self.cols - col));
        self.codes.values(row, col, inside);
        self.inner.iter().for_each(|scales| scales.apply(row, col, inside));
        padding.fill(0);
    }

    /// Adds to `sums` the products of the rows of `x` with a few adjacent rows of this operand, over
    /// `len` values from `col` on.
    pub(super) fn multiply(
        &self,
        (rows, col, len): (Range<usize>, usize, usize),
        x: Rows,
        staged: &mut Staged,
        sums: &mut [[f32; WEIGHT_ROWS]],
    ) {
        let x = Rows { values: &x.values[col..], ..x };
        match () {
            #[cfg(target_arch = "x86_64")]
            () if let Some(widener) = &self.widener => {
                let width = self.inner.as_ref().map(ScaleReader::width);
                let count = width.map_or(0, |width| len.div_ceil(width));
                let mut scales = [0; WEIGHT_ROWS * CHUNK / LANES];
                if let Some(inner) = &self.inner {
                    let scales = &mut scales[..rows.len() * count];
                    inner.read_rows(rows.clone(), col / inner.width(), scales);
                }
                let places: [_; WEIGHT_ROWS] = std::array::from_fn(|i| i.min(rows.len() - 1));
                let group = Group {
                    bytes: self.codes.bytes_from(places.map(|i| rows.start + i), col),
                    scales: places.map(|i| &scales[i * count..][..count]),
                    width: width.unwrap_or(LANES),
                    len,
                    ahead: WEIGHT_ROWS * self.codes.row_bytes(),
                };
                // Weights that are used once need not be stored.
                if let [sums] = sums {
                    return widener.run(&group, Sink::Sums(x.values, sums));
                }
                widener.run(&group, Sink::Staged(staged));
            }
            () => rows
                .zip(&mut staged.0)
                .for_each(|(row, out)| self.values(row, col, &mut out[..len])),
        }
        let w =
            Rows { values: bytemuck::cast_slice(staged.0.as_flattened()), pitch: CHUNK + LANES };
        pulp::Arch::new().dispatch(Dots { x, w, len, sums });
    }

    /// Fills `out` with the scales that do not change along K, of the rows from `first` on.
    pub(super) fn outer_scales(&self, first: usize, out: &mut [u32]) {
        match &self.outer {
            Some(scales) => scales.read_rows(first..first + out.len(), 0, out),
            None => out.fill(1.0f32.to_bits()),
        }
    }
}
