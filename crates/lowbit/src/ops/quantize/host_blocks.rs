//! Quantizing one task's blocks on the host. Each row of blocks has its amax taken, and is then
//! encoded while it is still in cache.

use super::QuantizeOp;
use crate::cpu::bits::CHUNK;
use crate::cpu::hadamard::HostRotation;
use crate::cpu::lanes::{self, Encoding};
use crate::cpu::reader::{Reader, ScaleReader};
use crate::cpu::{Lanes, blocks};
use crate::tensor::{BlockGrid, Tensor, packed_size};
use lowbit_formats::Overflow;
use std::ops::Range;

/// Whole blocks: some rows, and a span of their padded columns.
pub(super) struct Rect {
    pub rows: Range<usize>,
    pub cols: Range<usize>,
}

/// Where scales come from.
pub(super) enum Source {
    Given(ScaleReader),
    /// The one scale of the whole tensor.
    Fixed(u32),
    /// Each block's amax, and this whole-tensor scale.
    Computed(u32),
}

/// Fills a slice with the values of a row from a column on.
pub(super) type Fetch<'a> = dyn Fn(usize, usize, &mut [u32]) + 'a;

/// `range`, cut every `step`.
pub(super) fn cut(range: Range<usize>, step: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    range.clone().step_by(step).map(move |start| start..range.end.min(start.saturating_add(step)))
}

/// A thread's chunk of values, and what they are rotated by as they are read.
pub(super) struct Scratch<'a> {
    chunk: Lanes,
    rotation: Option<&'a HostRotation>,
}

impl<'a> Scratch<'a> {
    pub fn new(rotation: Option<&'a HostRotation>) -> Self {
        Self { chunk: Lanes::new(), rotation }
    }

    /// Shows `visit` each chunk of a rect with its row and column. Past `cols` it is zero.
    pub fn chunks(
        &mut self,
        rect: &Rect,
        cols: usize,
        fetch: &Fetch,
        mut visit: impl FnMut(usize, usize, &mut [u32]),
    ) {
        for row in rect.rows.clone() {
            for chunk in cut(rect.cols.clone(), CHUNK) {
                let values = &mut self.chunk.0[..chunk.len()];
                let (inside, padding) = values.split_at_mut(chunk.end.min(cols) - chunk.start);
                fetch(row, chunk.start, inside);
                self.rotation.iter().for_each(|rotation| rotation.apply(inside));
                padding.fill(0);
                visit(row, chunk.start, values);
            }
        }
    }
}

/// Quantizes one tensor along its rows.
pub(super) struct BlockQuantizer<'a> {
    pub op: &'a QuantizeOp,
    pub input: &'a Tensor,
    pub reader: Reader,
    pub blocks: BlockGrid,
    /// The values written for each row of codes.
    pub pitch: usize,
    rotation: Option<HostRotation>,
}

impl<'a> BlockQuantizer<'a> {
    pub fn new(op: &'a QuantizeOp, input: &'a Tensor) -> Self {
        let (blocks, pitch) =
            (BlockGrid::new(op.scheme.block(), input.layout()), op.pitch(input.layout().cols()));
        Self {
            op,
            input,
            reader: Reader::new(input),
            blocks,
            pitch,
            rotation: op.hadamard.map(HostRotation::new),
        }
    }

    /// Quantizes a task into its rows of codes and of computed scales. Gives its amax, if wanted.
    pub fn run<'b>(
        &self,
        task: &Rect,
        fetch: &Fetch,
        source: &Source,
        mut codes: impl Iterator<Item = &'b mut [u8]>,
        mut stored: impl Iterator<Item = &'b mut [u8]>,
    ) -> u32 {
        let (scheme, cols, width) =
            (self.op.scheme, self.input.layout().cols(), self.blocks.width());
        let (mut scratch, mut scales) =
            (Scratch::new(self.rotation.as_ref()), vec![0; task.cols.len().div_ceil(width)]);
        let (encoding, mut amax) = (Encoding::new(Overflow::Saturate, self.op.seed), 0);
        for rows in cut(task.rows.clone(), self.blocks.height()) {
            let rect = Rect { rows, cols: task.cols.clone() };
            let block = |col: usize| self.blocks.scale_col(col - rect.cols.start);
            match *source {
                Source::Fixed(scale) => scales.fill(scale),
                Source::Given(ref given) => {
                    let inside = block(rect.cols.end.min(cols) - 1) + 1;
                    given.read(
                        rect.rows.start,
                        self.blocks.scale_col(rect.cols.start),
                        &mut scales[..inside],
                    );
                }
                Source::Computed(global) => {
                    scales.fill(0);
                    scratch.chunks(&rect, cols, fetch, |_, col, values| {
                        blocks::raise_amax(values, width, &mut scales[block(col)..])
                    });
                    self.take_scales(
                        &mut scales,
                        global,
                        stored.next().expect("there is a row of scales for each row of blocks"),
                    );
                }
            }
            let mut row_codes = &mut [][..];
            scratch.chunks(&rect, cols, fetch, |row, col, values| {
                if col == rect.cols.start {
                    row_codes = codes.next().expect("there is a row of codes for each row");
                }
                if self.op.amax {
                    amax = amax.max(lanes::amax(values));
                }
                blocks::divide(values, width, &scales[block(col)..]);
                let out = &mut row_codes[packed_size(col - rect.cols.start, scheme.element())..];
                lanes::encode(values, scheme.element_format(), encoding, row * cols + col, out);
            });
        }
        amax
    }

    /// Replaces each block's amax by its f32 scale, and writes the scale's code to `stored`.
    fn take_scales(&self, scales: &mut [u32], global: u32, stored: &mut [u8]) {
        let scheme = self.op.scheme;
        lanes::scale_codes(scales, global, scheme);
        for (scales, stored) in scales
            .chunks_mut(CHUNK)
            .zip(stored.chunks_mut(packed_size(CHUNK, scheme.scale_dtype())))
        {
            lanes::encode(scales, scheme.scale_format(), Encoding::Raw, 0, stored);
            lanes::decode(stored, scheme.scale_format(), 0, 1, scales);
        }
        if let Some(convention) = scheme.global() {
            lanes::apply_global(scales, global, convention);
        }
    }
}
