//! Quantizing on the host: how the work is dealt out to threads.

use super::host_blocks::{BlockQuantizer, Rect, Source, cut};
use crate::cpu::TASK;
use crate::cpu::reader::Reader;
use crate::cpu::transpose::{BUDGET, Transposed};
use crate::error::Result;
use crate::tensor::packed_size;
use lowbit_formats::Block;
use rayon::prelude::*;

/// The rows and columns, as they lie in memory, of a tile that is quantized down its columns.
const TILE: (usize, usize) = (128, 512);

/// A tile's part of each of its rows of codes, and of scales.
#[derive(Default)]
struct Pieces<'a> {
    codes: Vec<&'a mut [u8]>,
    scales: Vec<&'a mut [u8]>,
}

/// The memory that one quantization writes.
pub(super) struct Outputs<'a> {
    pub codes: &'a mut [u8],
    /// Empty, unless each block's scale is computed.
    pub scales: &'a mut [u8],
}

impl BlockQuantizer<'_> {
    /// Quantizes the tensor. Gives its amax, if that is wanted.
    pub(super) fn one_way(&self, source: &Source, outputs: &mut Outputs) -> Result<u32> {
        if let Some(tile) = self.turned_tile() {
            let (reader, tiles) =
                (Reader::new(&self.input.transpose()?), self.tiles(tile, outputs));
            let run = |(tile, pieces)| self.run_transposed(&tile, &reader, source, pieces);
            return Ok(tiles.into_par_iter().map(run).max().unwrap_or(0));
        }
        let (mut codes, mut scales) = (&mut outputs.codes[..], &mut outputs.scales[..]);
        let with_memory = |task: Rect| {
            let (code_bytes, scale_bytes) = self.row_bytes(task.cols.len());
            let block_rows = task.rows.len().div_ceil(self.blocks.height());
            let scales = scales.split_off_mut(..block_rows * scale_bytes).unwrap_or_default();
            let codes = codes.split_off_mut(..task.rows.len() * code_bytes).unwrap_or_default();
            (task, codes.chunks_mut(code_bytes), scales.chunks_mut(scale_bytes))
        };
        let tasks: Vec<_> = self.tasks().into_iter().map(with_memory).collect();
        let run = |(task, codes, scales)| self.run(&task, &self.fetch(), source, codes, scales);
        Ok(tasks.into_par_iter().map(run).max().unwrap_or(0))
    }

    /// Quantizes each tile along its rows, and then down its columns while it is in cache.
    pub(super) fn both_ways(
        &self,
        columns: &Self,
        source: &Source,
        first: &mut Outputs,
        second: &mut Outputs,
    ) {
        let along = self.tiles(TILE, first);
        let mut down = columns.tiles((TILE.1, TILE.0), second);
        let height = columns.input.layout().height();
        down.sort_by_key(|(tile, _)| (tile.rows.start / height, tile.cols.start, tile.rows.start));
        along.into_par_iter().zip(down).for_each(
            |((tile, Pieces { codes, scales }), (twin, pieces))| {
                self.run(&tile, &self.fetch(), source, codes.into_iter(), scales.into_iter());
                columns.run_transposed(&twin, &self.reader, source, pieces);
            },
        );
    }

    /// The tile in which an input whose columns are dense is turned. It holds whole blocks, unless
    /// their scale is known.
    fn turned_tile(&self) -> Option<(usize, usize)> {
        let (layout, pitch) = (self.input.layout(), self.pitch);
        match self.op.scheme.block() {
            _ if !layout.is_transposed() => None,
            Block::Row if pitch > BUDGET => None,
            Block::Row => Some(((BUDGET / pitch).next_power_of_two().clamp(16, TILE.1), pitch)),
            Block::Tensor | Block::Tile { .. } => Some((TILE.1, TILE.0)),
        }
    }

    fn fetch(&self) -> impl Fn(usize, usize, &mut [u32]) {
        |row, col, out| self.reader.values(row, col, out)
    }

    /// The bytes of so many columns of a row of codes, and of a row of scales.
    fn row_bytes(&self, cols: usize) -> (usize, usize) {
        let scheme = self.op.scheme;
        (
            packed_size(cols, scheme.element()),
            packed_size(cols.div_ceil(self.blocks.width()), scheme.scale_dtype()),
        )
    }

    /// Whole rows, or spans of one row, in the order of the output.
    fn tasks(&self) -> Vec<Rect> {
        let (layout, pitch, block_height) = (self.input.layout(), self.pitch, self.blocks.height());
        let height = if block_height == 1 { layout.rows() } else { layout.height() };
        let span =
            if block_height == 1 && self.op.scheme.block() != Block::Row { TASK } else { pitch };
        let rows = cut(0..layout.rows(), height)
            .flat_map(|matrix| cut(matrix, (TASK / pitch).max(1).next_multiple_of(block_height)));
        rows.flat_map(|rows| cut(0..pitch, span).map(move |cols| Rect { rows: rows.clone(), cols }))
            .collect()
    }

    /// Tiles of a shape in row-major order, each with its pieces of the outputs.
    fn tiles<'b>(
        &self,
        (height, width): (usize, usize),
        outputs: &'b mut Outputs,
    ) -> Vec<(Rect, Pieces<'b>)> {
        let (layout, pitch) = (self.input.layout(), self.pitch);
        let ((code_row, scale_row), (code_piece, scale_piece)) =
            (self.row_bytes(pitch), self.row_bytes(width));
        let (mut codes, mut scales) =
            (outputs.codes.chunks_mut(code_row), outputs.scales.chunks_mut(scale_row));
        let mut tiles: Vec<(Rect, Pieces)> = Vec::new();
        for rows in cut(0..layout.rows(), layout.height()).flat_map(|matrix| cut(matrix, height)) {
            let first = tiles.len();
            tiles.extend(
                cut(0..pitch, width)
                    .map(|cols| (Rect { rows: rows.clone(), cols }, Pieces::default())),
            );
            for row in codes.by_ref().take(rows.len()) {
                tiles[first..]
                    .iter_mut()
                    .zip(row.chunks_mut(code_piece))
                    .for_each(|((_, tile), piece)| tile.codes.push(piece));
            }
            for row in scales.by_ref().take(rows.len().div_ceil(self.blocks.height())) {
                tiles[first..]
                    .iter_mut()
                    .zip(row.chunks_mut(scale_piece))
                    .for_each(|((_, tile), piece)| tile.scales.push(piece));
            }
        }
        tiles
    }

    /// Quantizes a tile, reading it through `reader`, which has the input's last axes swapped.
    fn run_transposed(
        &self,
        tile: &Rect,
        reader: &Reader,
        source: &Source,
        Pieces { codes, scales }: Pieces,
    ) -> u32 {
        let layout = self.input.layout();
        let (matrix, top) = (tile.rows.start / layout.height(), tile.rows.start % layout.height());
        let first = matrix * layout.cols();
        let staged = Transposed::read(
            |row, col, out| reader.values(row, col, out),
            first + tile.cols.start..first + tile.cols.end.min(layout.cols()),
            top..top + tile.rows.len(),
        );
        let fetch = |row: usize, col: usize, out: &mut [u32]| {
            out.copy_from_slice(
                &staged.column(row - tile.rows.start)[col - tile.cols.start..][..out.len()],
            )
        };
        self.run(tile, &fetch, source, codes.into_iter(), scales.into_iter())
    }
}
