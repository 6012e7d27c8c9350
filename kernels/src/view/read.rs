//! Reading values and runs.

use super::{Run, Values, scale_or_one};
use crate::isa::arithmetic::scale_elements;
use crate::packing::{RUN, copy};
use crate::{Input, Scales};
use cubecl::prelude::*;
use lowbit_formats::Format;
use lowbit_formats::codec::ONE;

/// What a kernel is compiled to know of a view's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ViewType {
    /// The format of the codes.
    pub format: Format,
    /// The scales, if the tensor is quantized.
    pub scales: Option<ScaleType>,
}

/// What a kernel is compiled to know of a view's scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ScaleType {
    /// The format that they are stored in.
    pub format: Format,
    /// The columns that share one. `None` if a whole row does.
    pub width: Option<usize>,
    /// Whether a whole-tensor scale applies on top.
    pub global: bool,
}

/// A [`View`](super::View) whose element type is chosen at run time.
#[derive(CubeType, CubeLaunch)]
pub struct AnyView {
    /// The codes, for a kernel that handles packed words itself.
    pub codes: Input,
    /// The scales, if the tensor is quantized.
    pub scales: ComptimeOption<Scales>,
    /// The number of rows.
    pub rows: usize,
    /// The number of columns.
    pub cols: usize,
    /// The formats of the codes and scales.
    #[cube(comptime)]
    pub kind: ViewType,
}

#[cube]
impl AnyView {
    /// Whether the view has a value at this row and column.
    pub fn contains(&self, row: usize, col: usize) -> bool {
        row < self.rows && col < self.cols
    }

    /// Run number `index`, counting through all the rows, when each is cut into runs of `len`.
    pub fn run_of(&self, index: usize, #[comptime] len: usize) -> Run {
        let step = comptime![len.max(1)];
        let across = usize::max((self.cols + (step - 1)) / step, 1usize);
        Run::new(index / across, index % across, len)
    }

    /// What multiplies the code at a row and column: 1 if there are no scales, or no such place.
    pub fn scale(&self, row: usize, col: usize) -> f32 {
        let mut bits = ONE.runtime();
        #[comptime]
        match &self.scales {
            ComptimeOption::Some(scales) => {
                if self.contains(row, col) {
                    bits = scales.bits(row, col);
                }
            }
            ComptimeOption::None => {}
        }
        f32::from_bits(bits)
    }

    /// One value, with its scale applied.
    pub fn at(&self, row: usize, col: usize) -> f32 {
        let mut value = Values::zeros(1usize);
        if self.contains(row, col) {
            value.set(0usize, f32::from_bits(self.codes.bits(row, col)));
        }
        self.apply_scale(&mut value, 0usize, 1usize, row, col);
        value.get(0usize)
    }

    /// A run's values, with their scales applied. They have the bits that dequantizing gives.
    pub fn read(&self, run: &Run) -> Values {
        let len = comptime![run.len];
        let mut values = self.read_unscaled(run);
        let together = comptime![self.kind.values_sharing_a_scale(len)];
        #[unroll]
        for group in 0..len / together {
            let first = group * together;
            self.apply_scale(&mut values, first, together, run.row(), run.col() + first);
        }
        values
    }

    /// The values of a run's codes alone. A dot product can apply [`AnyView::scale`] once, to its sum.
    pub fn read_unscaled(&self, run: &Run) -> Values {
        let len = comptime![run.len];
        let row = run.row();
        let mut values = Values::zeros(len);
        if len % RUN == 0 {
            #[unroll]
            for i in 0..len / RUN {
                let codes =
                    self.codes.load_packed_if(row < self.rows, row, run.col() + i * RUN, RUN);
                let decoded = self.codes.decode(&codes, RUN);
                copy::<f32>(&decoded, 0usize, &mut values.array, i * RUN, RUN);
            }
        } else {
            #[unroll]
            for i in 0..len {
                if self.contains(row, run.col() + i) {
                    values.set(i, f32::from_bits(self.codes.bits(row, run.col() + i)));
                }
            }
        }
        values
    }

    /// The values of `len` packed codes, times the scale at a row and column. The row must exist.
    /// Unlike [`AnyView::read`], it leaves subnormal and overflowing products to the chip.
    pub fn decode_scaled(
        &self,
        words: &Array<u32>,
        row: usize,
        col: usize,
        #[comptime] len: usize,
    ) -> Array<f32> {
        let mut values = self.codes.decode(words, len);
        if self.scales.is_some().comptime() {
            let scale = scale_or_one(&self.scales, row, col);
            #[unroll]
            for i in 0..len {
                values[i] *= scale;
            }
        }
        values
    }

    /// Multiplies `len` values, from number `first` on, by the scale at a row and column.
    fn apply_scale(
        &self,
        values: &mut Values,
        #[comptime] first: usize,
        #[comptime] len: usize,
        row: usize,
        col: usize,
    ) {
        let (kind, target) = comptime![(self.kind, self.codes.target)];
        if kind.scales.is_some() {
            let scale = self.scale(row, col).to_bits();
            scale_elements(&mut values.array, first, len, scale, kind.format, true, target);
        }
    }
}

impl ViewType {
    /// The same, with any whole-tensor scale left out.
    pub fn without_global(self) -> Self {
        Self { scales: self.scales.map(|scales| ScaleType { global: false, ..scales }), ..self }
    }

    /// The most adjacent values of a run of `len` that are sure to lie in one block.
    pub fn values_sharing_a_scale(self, len: usize) -> usize {
        let width = self.scales.and_then(|scales| scales.width);
        // Widths are powers of two.
        width.map_or(len, |width| width.min(1 << len.trailing_zeros()))
    }
}
