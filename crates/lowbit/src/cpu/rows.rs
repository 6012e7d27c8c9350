//! Reading and writing pieces of rows, for the host bodies of operations.

use super::bits::{self, CHUNK};
use super::lanes::{self, Encoding};
use super::memory::{Memory, memory_of};
use super::reader::{Reader, ScaleReader};
use crate::error::{Error, Result, shape_error};
use crate::tensor::{Axes, Layout, Operand, Output, Tensor, locate, packed_size, storage_format};
use lowbit_formats::{DType, Format, Overflow};

/// Reads an operand on the host, with any strides. Threads can share it.
///
/// Rows count through all axes but the last, in row-major order.
pub struct RowReader<'a> {
    tensor: &'a Tensor,
    codes: Reader,
    scales: Option<ScaleReader>,
}

/// Writes a plain output on the host, with any strides. Rows count as for a [`RowReader`].
pub struct RowWriter<'a> {
    pub(super) bytes: &'a mut [u8],
    pub(super) dtype: DType,
    format: Format,
    pub(super) layout: &'a Layout,
    row_axes: Axes,
    pub(super) overflow: Overflow,
}

fn not_on_host(tensor: &Tensor) -> Error {
    Error::MixedDevices("host".into(), tensor.device().to_string())
}

/// Refuses a piece that is not inside a row, or values of the wrong kind.
pub(super) fn check_piece(
    (layout, dtype): (&Layout, DType),
    [row, col, len]: [usize; 3],
    floats: bool,
) -> Result<()> {
    if dtype.format().is_some() != floats {
        let expected = if floats { "a float type" } else { "an integer type" };
        return Err(Error::Type { role: "this tensor", expected, found: dtype });
    } else if row >= layout.rows() || col.checked_add(len).is_none_or(|end| end > layout.cols()) {
        let shape = layout.shape();
        return Err(shape_error!("{len} values at row {row}, column {col} are outside {shape:?}"));
    }
    Ok(())
}

impl<'a> Operand<'a> {
    /// The means to read it in the host body of an [`Op`](crate::Op).
    ///
    /// # Errors
    /// If it is not on the host.
    pub fn reader(self) -> Result<RowReader<'a>> {
        let tensor = self.codes();
        memory_of(tensor.buffer()).ok_or_else(|| not_on_host(tensor))?;
        let scales = self.scaling().map(|scaling| ScaleReader::new(scaling, tensor));
        Ok(RowReader { tensor, codes: Reader::new(tensor), scales })
    }
}

impl RowReader<'_> {
    /// Fills `out` with the values of a row from `col` on, times their scales.
    ///
    /// # Errors
    /// If the piece is not inside the row, or the tensor holds integers.
    pub fn values(&self, row: usize, col: usize, out: &mut [f32]) -> Result<()> {
        check_piece((self.tensor.layout(), self.tensor.dtype()), [row, col, out.len()], true)?;
        for (col, out) in (col..).step_by(CHUNK).zip(out.chunks_mut(CHUNK)) {
            let out = bytemuck::cast_slice_mut(out);
            self.codes.values(row, col, out);
            self.scales.iter().for_each(|scales| scales.apply(row, col, out));
        }
        Ok(())
    }

    /// Fills `out` with whole rows from `first` on, times their scales. For short rows this is several
    /// times faster than [`RowReader::values`] on each.
    ///
    /// # Errors
    /// If `out` is not whole rows of the tensor, or the tensor holds integers.
    pub fn rows(&self, first: usize, out: &mut [f32]) -> Result<()> {
        let (layout, len) = (self.tensor.layout(), out.len());
        let cols = layout.cols();
        if len == 0 {
            return Ok(());
        } else if !len.is_multiple_of(cols) {
            return Err(shape_error!("{len} values are not whole rows of {:?}", layout.shape()));
        }
        let last = first.saturating_add(len / cols - 1);
        check_piece((layout, self.tensor.dtype()), [last, 0, cols], true)?;
        if cols > CHUNK / 2 {
            return (first..)
                .zip(out.chunks_mut(cols))
                .try_for_each(|(row, out)| self.values(row, 0, out));
        }
        let out: &mut [u32] = bytemuck::cast_slice_mut(out);
        self.codes.rows(first, cols, out);
        self.scales.iter().for_each(|scales| scales.apply_to_rows(first, cols, out));
        Ok(())
    }

    /// Fills `out` with the bits of the integers of a row from `col` on.
    ///
    /// # Errors
    /// If the piece is not inside the row, or the tensor holds floats.
    pub fn integers(&self, row: usize, col: usize, out: &mut [u32]) -> Result<()> {
        check_piece((self.tensor.layout(), self.tensor.dtype()), [row, col, out.len()], false)?;
        for (col, out) in (col..).step_by(CHUNK).zip(out.chunks_mut(CHUNK)) {
            self.codes.codes(row, col, out);
        }
        Ok(())
    }
}

impl Output<'_> {
    /// The means to write it in the host body of an [`Op`](crate::Op).
    ///
    /// # Errors
    /// If it is not on the host, or is quantized: use [`Output::quantizer`] then, or write
    /// [`Output::codes_mut`] and [`Output::scales_mut`].
    pub fn writer(&mut self) -> Result<RowWriter<'_>> {
        if let Some(scheme) = self.scheme() {
            return Err(Error::Scales(format!("{scheme} has scales, so it takes `quantizer`")));
        }
        let (tensor, bytes) = self.host_memory()?;
        let format = storage_format(tensor.dtype);
        Ok(RowWriter {
            bytes,
            dtype: tensor.dtype,
            format,
            layout: tensor.layout,
            row_axes: tensor.layout.merged_row_axes(),
            overflow: if format.is_narrow() { Overflow::Saturate } else { Overflow::NonFinite },
        })
    }

    /// The bytes of all rows of a layout that has this pitch.
    pub(crate) fn host_rows(&mut self, pitch: usize) -> Result<&mut [u8]> {
        let (View { dtype, layout }, bytes) = self.host_memory()?;
        layout.check_offset(values_in_whole_bytes(dtype))?;
        let (start, len) =
            (packed_size(layout.offset(), dtype), packed_size(layout.rows() * pitch, dtype));
        bytes
            .get_mut(start..start + len)
            .ok_or_else(|| shape_error!("rows of {pitch} run past their buffer"))
    }

    /// All of the memory that the codes lie in, and how they lie there.
    fn host_memory(&mut self) -> Result<(View<'_>, &mut [u8])> {
        self.claim()?;
        let tensor = self.codes();
        memory_of(tensor.buffer()).ok_or_else(|| not_on_host(tensor))?;
        // SAFETY: the memory has one owner, which this output borrows mutably. The result borrows
        // this output mutably in turn, and has no other way to the memory.
        let memory = unsafe { tensor.buffer().memory_mut::<Memory>() };
        let view = View { dtype: tensor.dtype(), layout: tensor.layout() };
        Ok((view, memory.ok_or_else(|| not_on_host(tensor))?))
    }
}

/// A tensor without its memory.
struct View<'a> {
    dtype: DType,
    layout: &'a Layout,
}

/// The fewest values that fill whole bytes.
pub(crate) fn values_in_whole_bytes(dtype: DType) -> usize {
    8 >> dtype.bits().trailing_zeros().min(3)
}

impl RowWriter<'_> {
    /// Chooses what overflow gives. By default FP8 saturates and wider types give infinity, as in a
    /// kernel's view. FP6 and FP4 always saturate.
    pub fn overflow(self, overflow: Overflow) -> Self {
        Self { overflow, ..self }
    }

    /// Writes values to a row from `col` on, rounded to nearest, ties to even.
    ///
    /// # Errors
    /// If the piece is not inside the row, or the tensor holds integers.
    pub fn values(&mut self, row: usize, col: usize, values: &[f32]) -> Result<()> {
        check_piece((self.layout, self.dtype), [row, col, values.len()], true)?;
        self.write(row, col, bytemuck::cast_slice(values), Encoding::Nearest(self.overflow));
        Ok(())
    }

    /// Writes the bits of integers to a row from `col` on.
    ///
    /// # Errors
    /// If the piece is not inside the row, the tensor holds floats, or its type is too narrow.
    pub fn integers(&mut self, row: usize, col: usize, values: &[u32]) -> Result<()> {
        check_piece((self.layout, self.dtype), [row, col, values.len()], false)?;
        if values.iter().any(|&value| u64::from(value) >> self.dtype.bits() != 0) {
            let (role, expected) = ("this tensor", "wide enough for its integers");
            return Err(Error::Type { role, expected, found: self.dtype });
        }
        self.write(row, col, values, Encoding::Raw);
        Ok(())
    }

    /// Writes to a row from `col` on, which may run into its padding.
    pub(crate) fn write(&mut self, row: usize, col: usize, values: &[u32], encoding: Encoding) {
        let (stride, width) = (self.layout.col_stride(), self.format.bits());
        let start = self.layout.offset() + locate(&self.row_axes, row) + col * stride;
        let whole = values_in_whole_bytes(self.dtype);
        for (first, values) in (start..).step_by(CHUNK * stride.max(1)).zip(values.chunks(CHUNK)) {
            if stride == 1 && first.is_multiple_of(whole) && values.len().is_multiple_of(whole) {
                let out = &mut self.bytes[packed_size(first, self.dtype)..];
                lanes::encode(values, self.format, encoding, 0, out);
            } else {
                let mut packed = [0; 4 * CHUNK];
                lanes::encode(values, self.format, encoding, 0, &mut packed);
                for i in 0..values.len() {
                    let code = bits::code(&packed, width, i);
                    bits::set_code(self.bytes, width, first + i * stride, code);
                }
            }
        }
    }
}
