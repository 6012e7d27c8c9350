//! Writing whole rows of a quantized output, for the host bodies of operations.

use super::blocks;
use super::lanes::Encoding;
use super::reader::{Reader, ScaleReader};
use super::rows::check_piece;
use crate::error::{Result, shape_error};
use crate::tensor::{BlockGrid, Output, check_rows_writable, check_signed};
use lowbit_formats::codec::ONE;
use lowbit_formats::exact::Floats;
use lowbit_formats::reach::{checked_quotient, checked_scale_code};
use lowbit_formats::scale::block_scale_of_code;
use lowbit_formats::{Overflow, Scheme};

/// Writes whole rows of a plain or quantized output on the host, with the bits that a kernel's
/// [`AnyViewMut`](crate::kernel::AnyViewMut) gives. Rows count as for a [`RowReader`](super::RowReader).
///
/// Scales that lie within a row are chosen and written with their codes. Scales that span rows stay
/// as they are.
///
/// ```
/// # use lowbit::{DType, Device, Overflow, Quantized, Scheme};
/// let mut rows = Quantized::zeros(&Device::host(), Scheme::FP8_ROW, [2, 3])?;
/// rows.output()?.quantizer(Overflow::NonFinite)?.row(1, &[896.0, 2.0, -4.0])?;
/// assert_eq!(rows.dequantize(DType::F32)?.to_vec::<f32>()?, [0.0, 0.0, 0.0, 896.0, 2.0, -4.0]);
/// # Ok::<(), lowbit::Error>(())
/// ```
pub struct RowQuantizer<'a> {
    codes: Output<'a>,
    scales: Option<RowScales<'a>>,
    overflow: Overflow,
    /// One row's values, and then their quotients.
    quotients: Vec<u32>,
}

struct RowScales<'a> {
    scheme: Scheme,
    /// The columns of a block.
    width: usize,
    source: Source<'a>,
    /// The scales of one row's blocks.
    of_row: Vec<u32>,
}

enum Source<'a> {
    /// Each block's amax, and this whole-tensor scale.
    Chosen {
        stored: Output<'a>,
        global: u32,
    },
    Fixed(ScaleReader),
}

impl Output<'_> {
    /// The means to write whole rows of it in the host body of an [`Op`](crate::Op). `overflow` says
    /// what becomes of a value that its type, or a scale that stays, cannot reach.
    ///
    /// # Errors
    /// If it is not on the host, or not of a signed float type. [`Error::Scales`](crate::Error::Scales)
    /// if it would have to mark a value as out of its scale's reach in a type that has no NaN. Plain FP6
    /// and FP4 always saturate, as in a cast.
    pub fn quantizer(&mut self, overflow: Overflow) -> Result<RowQuantizer<'_>> {
        check_signed("a tensor that is written in rows", self.dtype())?;
        self.codes_mut().writer()?;
        let (operand, cols) = (self.as_operand(), self.layout().cols());
        let Some((scheme, scaling)) = operand.scheme().zip(operand.scaling()) else {
            let codes = self.codes_mut();
            return Ok(RowQuantizer { codes, scales: None, overflow, quotients: Vec::new() });
        };
        check_rows_writable(scheme, scaling.scales.dtype(), overflow)?;
        let width = BlockGrid::new(scheme.block(), operand.layout()).width();
        let global = operand.global_scale().map_or(ONE, |global| Reader::new(global).value(0, 0));
        let fixed =
            (!scheme.block().is_within_a_row()).then(|| ScaleReader::new(scaling, operand.codes()));
        let parts = self.split();
        let source = match fixed {
            Some(scales) => Source::Fixed(scales),
            None => {
                let stored = parts.block_scales.expect("blocks within a row have their own scales");
                Source::Chosen { stored, global }
            }
        };
        let scales = RowScales { scheme, width, source, of_row: vec![0; cols.div_ceil(width)] };
        Ok(RowQuantizer {
            codes: parts.codes,
            scales: Some(scales),
            overflow,
            quotients: vec![0; cols],
        })
    }
}

impl RowQuantizer<'_> {
    /// Writes one row, rounded to nearest, ties to even.
    ///
    /// # Errors
    /// If there is no such row, or `values` is not as long as it.
    pub fn row(&mut self, row: usize, values: &[f32]) -> Result<()> {
        let (layout, len) = (self.codes.layout(), values.len());
        if len != layout.cols() {
            return Err(shape_error!("{len} values are not a row of {:?}", layout.shape()));
        }
        check_piece((layout, self.codes.dtype()), [row, 0, len], true)?;
        let Some(scales) = &mut self.scales else {
            return self.codes.writer()?.overflow(self.overflow).values(row, 0, values);
        };
        self.quotients.copy_from_slice(bytemuck::cast_slice(values));
        scales.divide(row, &mut self.quotients, self.overflow)?;
        self.codes.writer()?.write(row, 0, &self.quotients, Encoding::Nearest(Overflow::Saturate));
        Ok(())
    }
}

impl RowScales<'_> {
    /// Replaces a row's values by what is encoded for them, and stores any new scales.
    fn divide(&mut self, row: usize, values: &mut [u32], overflow: Overflow) -> Result<()> {
        let (scheme, scales) = (self.scheme, &mut self.of_row);
        match &mut self.source {
            Source::Chosen { stored, global } => {
                scales.fill(0);
                blocks::raise_amax(values, self.width, scales);
                for amax in &mut *scales {
                    *amax = checked_scale_code(*amax, *global, scheme, overflow, Floats::Ieee);
                }
                stored.writer()?.write(row, 0, scales, Encoding::Raw);
                for code in &mut *scales {
                    *code = block_scale_of_code(*code, *global, scheme, Floats::Ieee);
                }
                blocks::divide(values, self.width, scales);
            }
            Source::Fixed(fixed) => {
                fixed.read(row, 0, scales);
                for (block, &scale) in values.chunks_mut(self.width).zip(&*scales) {
                    for value in block {
                        *value = quotient_under(*value, scale, scheme, overflow);
                    }
                }
            }
        }
        Ok(())
    }
}

/// What is encoded for a value under a scale that stays.
#[inline(always)]
pub(crate) fn quotient_under(value: u32, scale: u32, scheme: Scheme, overflow: Overflow) -> u32 {
    let quotient = (f32::from_bits(value) / f32::from_bits(scale)).to_bits();
    checked_quotient(value, quotient, scale, scheme.element_format(), overflow)
}
