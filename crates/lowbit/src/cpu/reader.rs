//! Reading strided tensors and their scales, a piece of a row at a time.

use super::bits::CHUNK;
use super::memory::bytes;
use super::{blocks, lanes};
use crate::memory::Buffer;
use crate::tensor::{Axes, BlockGrid, Scaling, Tensor, locate};
use lowbit_formats::{Block, Format, Global, codec, exact::Floats, scale::block_scale};
use lowbit_kernels::packing::RUN;
use std::ops::Range;

/// A tensor as rows. Floats are read as the bits of an f32.
pub(crate) struct Reader {
    buffer: Buffer,
    format: Format,
    offset: usize,
    row_axes: Axes,
    col_stride: usize,
}

impl Reader {
    pub(crate) fn new(tensor: &Tensor) -> Self {
        let layout = tensor.layout();
        Self {
            buffer: tensor.buffer().clone(),
            format: tensor.format(),
            offset: layout.offset(),
            row_axes: layout.merged_row_axes(),
            col_stride: layout.col_stride(),
        }
    }

    fn index(&self, row: usize, col: usize) -> usize {
        self.offset + locate(&self.row_axes, row) + col * self.col_stride
    }

    /// Fills `out`, of at most [`CHUNK`], with the values of a row from `col` on.
    pub(crate) fn values(&self, row: usize, col: usize, out: &mut [u32]) {
        lanes::decode(bytes(&self.buffer), self.format, self.index(row, col), self.col_stride, out);
    }

    /// The same, for codes as they are.
    pub(crate) fn codes(&self, row: usize, col: usize, out: &mut [u32]) {
        lanes::codes(bytes(&self.buffer), self.format, self.index(row, col), self.col_stride, out);
    }

    /// Fills `out` with whole rows of `cols` values, at most [`CHUNK`] each, from row `first` on.
    pub(crate) fn rows(&self, mut first: usize, cols: usize, mut out: &mut [u32]) {
        let (height, pitch) = self.row_axes[0];
        let bytes = bytes(&self.buffer);
        while !out.is_empty() {
            // These rows are evenly spaced, and fit a chunk.
            let count = (height - first % height).min(out.len().min(CHUNK) / cols);
            let (rows, rest) = out.split_at_mut(count * cols);
            let start = self.index(first, 0);
            if pitch == cols && self.col_stride == 1 {
                lanes::decode(bytes, self.format, start, 1, rows);
            } else if cols < RUN {
                // A row of a few scales is not worth a call, so they are read by column.
                let column = &mut [0; CHUNK][..count];
                for col in 0..cols {
                    lanes::decode(bytes, self.format, start + col * self.col_stride, pitch, column);
                    rows.chunks_mut(cols).zip(&*column).for_each(|(row, &value)| row[col] = value);
                }
            } else {
                for (i, row) in rows.chunks_mut(cols).enumerate() {
                    lanes::decode(bytes, self.format, start + i * pitch, self.col_stride, row);
                }
            }
            (first, out) = (first + count, rest);
        }
    }

    /// The memory of each row from a column on, which starts on a byte.
    #[cfg(target_arch = "x86_64")]
    pub(crate) fn bytes_from<const N: usize>(&self, rows: [usize; N], col: usize) -> [&[u8]; N] {
        let (bytes, bits) = (bytes(&self.buffer), self.format.bits() as usize);
        rows.map(|row| &bytes[self.index(row, col) * bits / 8..])
    }

    /// The distance between adjacent rows.
    #[cfg(target_arch = "x86_64")]
    pub(crate) fn row_bytes(&self) -> usize {
        self.row_axes[0].1 * self.format.bits() as usize / 8
    }

    pub(crate) fn value(&self, row: usize, col: usize) -> u32 {
        codec::decode(
            super::bits::code(bytes(&self.buffer), self.format.bits(), self.index(row, col)),
            self.format,
        )
    }
}

/// Scales, by the position of the values that they multiply.
pub(crate) struct ScaleReader {
    stored: Reader,
    global: Option<(u32, Global)>,
    inverted: bool,
    block: Block,
    grid: BlockGrid,
}

impl ScaleReader {
    pub(crate) fn new(scaling: &Scaling, codes: &Tensor) -> Self {
        let global = scaling
            .global
            .as_ref()
            .map(|(global, convention)| (Reader::new(global).value(0, 0), *convention));
        Self {
            stored: Reader::new(&scaling.scales),
            global,
            inverted: scaling.inverted,
            block: scaling.block,
            grid: BlockGrid::new(scaling.block, codes.layout()),
        }
    }

    /// Fills `out` with the scales of a row's blocks from number `first` on.
    pub(crate) fn read(&self, row: usize, first: usize, out: &mut [u32]) {
        let row = self.grid.scale_row(row);
        for (i, out) in out.chunks_mut(CHUNK).enumerate() {
            self.stored.values(row, first + i * CHUNK, out);
        }
        self.finish(out);
    }

    /// Turns stored scales into the factors of their blocks.
    fn finish(&self, out: &mut [u32]) {
        if self.inverted {
            out.iter_mut().for_each(|scale| {
                *scale = block_scale(codec::ONE, *scale, Some(Global::Divides), Floats::Ieee)
            });
        } else if let Some((global, convention)) = self.global {
            lanes::apply_global(out, global, convention);
        }
    }

    /// [`ScaleReader::read`] for adjacent rows, which share `out` equally.
    pub(crate) fn read_rows(&self, rows: Range<usize>, first: usize, out: &mut [u32]) {
        let count = out.len() / rows.len();
        let adjoin = matches!(self.stored.row_axes[..], [(_, stride)] if stride == count);
        match self.block {
            Block::Row | Block::Tile { rows: 1, .. } if adjoin && self.stored.col_stride == 1 => {
                self.read(rows.start, first, out)
            }
            Block::Tensor => {
                self.read(0, 0, &mut out[..1]);
                out.fill(out[0]);
            }
            _ => rows.zip(out.chunks_mut(count)).for_each(|(row, out)| self.read(row, first, out)),
        }
    }

    /// The width of a block.
    pub(crate) fn width(&self) -> usize {
        self.grid.width()
    }

    /// Multiplies whole rows of `cols` values, at most [`CHUNK`] each, from row `first` on, by their scales.
    pub(crate) fn apply_to_rows(&self, first: usize, cols: usize, values: &mut [u32]) {
        let width = self.width().min(cols);
        let (per_row, mut scales) = (cols.div_ceil(width), [0; CHUNK / 2]);
        let height = scales.len() / per_row;
        for (first, values) in (first..).step_by(height).zip(values.chunks_mut(height * cols)) {
            let count = values.len() / cols;
            let scales = &mut scales[..count * per_row];
            if matches!(self.block, Block::Row | Block::Tile { rows: 1, .. }) {
                self.stored.rows(first, per_row, scales);
                self.finish(scales);
            } else {
                self.read_rows(first..first + count, 0, scales);
            }
            if cols.is_multiple_of(width) {
                blocks::multiply(values, width, scales);
            } else {
                let rows = values.chunks_mut(cols).zip(scales.chunks(per_row));
                rows.for_each(|(values, scales)| blocks::multiply(values, width, scales));
            }
        }
    }

    /// Multiplies at most [`CHUNK`] values, which lie in a row from `col` on, by their scales.
    pub(crate) fn apply(&self, row: usize, col: usize, values: &mut [u32]) {
        let width = self.width();
        let head_len = ((width - col % width) % width).min(values.len());
        let (head, rest) = values.split_at_mut(head_len);
        let mut scales = [0; CHUNK / RUN];
        for (values, col) in [(head, col), (rest, col + head_len)] {
            if !values.is_empty() {
                let first = self.grid.scale_col(col);
                let scales = &mut scales[..values.len().div_ceil(width)];
                self.read(row, first, scales);
                blocks::multiply(values, width, scales);
            }
        }
    }
}
