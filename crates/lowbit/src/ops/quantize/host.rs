//! Quantizing on the host: how the work is dealt out to threads.

use super::host_blocks::{Band, Job, Scratch, Source, cut};
use super::{QuantizeBuffers, QuantizeWork};
use crate::cpu::memory::Memory;
use crate::cpu::reader::{Reader, ScaleReader};
use crate::cpu::transpose::{BUDGET, Transposed};
use crate::cpu::{TASK, lanes};
use crate::error::Result;
use crate::memory::Buffer;
use crate::tensor::packed_size;
use lowbit_formats::scale::{global_scale, scale_code};
use lowbit_formats::{Block, codec, exact::Floats};
use rayon::prelude::*;

/// The rows and columns, as they lie in memory, of a tile that is quantized down its columns.
const TILE: (usize, usize) = (128, 512);

/// A task's rows of codes, and its rows of scales.
type Pieces<'a> = (Vec<&'a mut [u8]>, Vec<&'a mut [u8]>);

/// The buffers of one quantization, while they are written.
struct Outputs {
    codes: Memory,
    /// Empty, unless each block's scale is computed.
    scales: Memory,
}

fn scalar(bits: u32) -> Result<Buffer> {
    Memory::of(&bits.to_le_bytes()).map(Into::into)
}

pub(super) fn quantize(work: &QuantizeWork) -> Result<QuantizeBuffers> {
    let job = Job::new(work);
    // Memory that is not there is refused before any pass over the input.
    let mut outputs = job.outputs()?;
    let source = job.source()?;
    let amax = if let Some(tile) = job.turned_tile() {
        let reader = Reader::new(&work.input.transpose()?);
        let tiles = job.tiles(tile, &mut outputs);
        tiles
            .into_par_iter()
            .map(|(tile, pieces)| job.run_transposed(&tile, &reader, &source, pieces))
            .max()
    } else {
        let tasks = job.tasks();
        let (mut codes, mut scales) = (&mut outputs.codes[..], &mut outputs.scales[..]);
        let mut take = |task: &Band| {
            let (code_bytes, scale_bytes) = job.row_bytes(task.cols.len());
            let bands = task.rows.len().div_ceil(job.block_height());
            let scales = scales.split_off_mut(..bands * scale_bytes).unwrap_or_default();
            (
                codes
                    .split_off_mut(..task.rows.len() * code_bytes)
                    .unwrap_or_default()
                    .chunks_mut(code_bytes),
                scales.chunks_mut(scale_bytes),
            )
        };
        let tasks: Vec<_> = tasks.iter().map(|task| (task, take(task))).collect();
        tasks
            .into_par_iter()
            .map(|(task, (codes, scales))| job.run(task, &job.fetch(), &source, codes, scales))
            .max()
    };
    job.finish(&source, outputs, amax.unwrap_or(0))
}

/// Quantizes each tile along its rows, and then down its columns while it is in cache.
pub(super) fn quantize_both(
    rows: &QuantizeWork,
    columns: &QuantizeWork,
) -> Result<[QuantizeBuffers; 2]> {
    let (rows, columns) = (Job::new(rows), Job::new(columns));
    let (mut first, mut second) = (rows.outputs()?, columns.outputs()?);
    let source = rows.source()?;
    let along = rows.tiles(TILE, &mut first);
    let mut down = columns.tiles((TILE.1, TILE.0), &mut second);
    let height = columns.work.input.layout().height();
    down.sort_by_key(|(tile, _)| (tile.rows.start / height, tile.cols.start, tile.rows.start));
    along.into_par_iter().zip(down).for_each(|((tile, (codes, scales)), (twin, pieces))| {
        rows.run(&tile, &rows.fetch(), &source, codes.into_iter(), scales.into_iter());
        columns.run_transposed(&twin, &rows.reader, &source, pieces);
    });
    Ok([rows.finish(&source, first, 0)?, columns.finish(&source, second, 0)?])
}

impl Job<'_> {
    fn source(&self) -> Result<Source> {
        let scheme = self.work.scheme;
        if let Some(global) = self.work.global {
            return Ok(Source::Computed(global.to_vec::<f32>()?[0].to_bits()));
        }
        Ok(match self.work.given {
            Some(given) => Source::Given(ScaleReader::new(given, self.work.input)),
            None if scheme.block() == Block::Tensor => {
                Source::Fixed(scale_code(self.amax(lanes::amax), codec::ONE, scheme, Floats::Ieee))
            }
            None if scheme.global().is_some() => {
                Source::Computed(global_scale(self.amax(lanes::finite_amax), scheme, Floats::Ieee))
            }
            None => Source::Computed(codec::ONE),
        })
    }

    /// The tile in which an input whose columns are dense is turned. It holds whole blocks, unless
    /// their scale is known.
    fn turned_tile(&self) -> Option<(usize, usize)> {
        let (layout, pitch) = (self.work.input.layout(), self.work.pitch);
        match self.work.scheme.block() {
            _ if !layout.is_transposed() => None,
            Block::Row if pitch > BUDGET => None,
            Block::Row => Some(((BUDGET / pitch).next_power_of_two().clamp(16, TILE.1), pitch)),
            Block::Tensor | Block::Tile { .. } => Some((TILE.1, TILE.0)),
        }
    }

    /// A pass over the whole tensor, in the order of memory.
    fn amax(&self, of_chunk: impl Fn(&[u32]) -> u32 + Sync) -> u32 {
        let input = self.work.input.in_memory_order();
        let (reader, cols) = (Reader::new(&input), input.layout().cols());
        let tasks = cut(0..input.layout().rows(), (TASK / cols).max(1))
            .flat_map(|rows| cut(0..cols, TASK).map(move |cols| Band { rows: rows.clone(), cols }));
        let each = tasks.collect::<Vec<_>>().into_par_iter().map(|task| {
            let mut amax = 0;
            Scratch::new().chunks(
                &task,
                cols,
                &|row, col, out| reader.values(row, col, out),
                |_, _, values| amax = amax.max(of_chunk(values)),
            );
            amax
        });
        each.max().unwrap_or(0)
    }

    fn fetch(&self) -> impl Fn(usize, usize, &mut [u32]) {
        |row, col, out| self.reader.values(row, col, out)
    }

    /// The bytes of so many columns of a row of codes, and of a row of scales.
    fn row_bytes(&self, cols: usize) -> (usize, usize) {
        let scheme = self.work.scheme;
        (
            packed_size(cols, scheme.element()),
            packed_size(cols.div_ceil(self.width), scheme.scale_dtype()),
        )
    }

    fn outputs(&self) -> Result<Outputs> {
        let (layout, (code_bytes, scale_bytes)) =
            (self.work.input.layout(), self.row_bytes(self.work.pitch));
        let bands = layout.rows() / layout.height() * layout.height().div_ceil(self.block_height());
        let computed = self.work.given.is_none() && self.work.scheme.block() != Block::Tensor;
        let scales = Memory::new(if computed { bands * scale_bytes } else { 0 })?;
        Ok(Outputs { codes: Memory::new(layout.rows() * code_bytes)?, scales })
    }

    fn finish(&self, source: &Source, outputs: Outputs, amax: u32) -> Result<QuantizeBuffers> {
        let (scales, global) = match *source {
            Source::Given(_) => (None, None),
            Source::Fixed(scale) => (Some(scalar(scale)?), None),
            Source::Computed(global) => (
                Some(outputs.scales.into()),
                self.work.scheme.global().map(|_| scalar(global)).transpose()?,
            ),
        };
        let amax = self.work.amax.then(|| scalar(amax)).transpose()?;
        Ok(QuantizeBuffers {
            codes: outputs.codes.into(),
            scales,
            scale_pitch: self.work.pitch.div_ceil(self.width),
            global,
            amax,
        })
    }

    /// Whole rows, or spans of one row, in the order of the output.
    fn tasks(&self) -> Vec<Band> {
        let (layout, pitch, block_height) =
            (self.work.input.layout(), self.work.pitch, self.block_height());
        let height = if block_height == 1 { layout.rows() } else { layout.height() };
        let span =
            if block_height == 1 && self.work.scheme.block() != Block::Row { TASK } else { pitch };
        let rows = cut(0..layout.rows(), height)
            .flat_map(|matrix| cut(matrix, (TASK / pitch).max(1).next_multiple_of(block_height)));
        rows.flat_map(|rows| cut(0..pitch, span).map(move |cols| Band { rows: rows.clone(), cols }))
            .collect()
    }

    /// Tiles of a shape in row-major order, each with its pieces of the outputs.
    fn tiles<'b>(
        &self,
        (height, width): (usize, usize),
        outputs: &'b mut Outputs,
    ) -> Vec<(Band, Pieces<'b>)> {
        let (layout, pitch) = (self.work.input.layout(), self.work.pitch);
        let ((code_row, scale_row), (code_piece, scale_piece)) =
            (self.row_bytes(pitch), self.row_bytes(width));
        let (mut codes, mut scales) =
            (outputs.codes.chunks_mut(code_row), outputs.scales.chunks_mut(scale_row));
        let mut tiles: Vec<(Band, Pieces)> = Vec::new();
        for rows in cut(0..layout.rows(), layout.height()).flat_map(|matrix| cut(matrix, height)) {
            let first = tiles.len();
            tiles.extend(
                cut(0..pitch, width)
                    .map(|cols| (Band { rows: rows.clone(), cols }, Pieces::default())),
            );
            for row in codes.by_ref().take(rows.len()) {
                tiles[first..]
                    .iter_mut()
                    .zip(row.chunks_mut(code_piece))
                    .for_each(|(tile, piece)| tile.1.0.push(piece));
            }
            for row in scales.by_ref().take(rows.len().div_ceil(self.block_height())) {
                tiles[first..]
                    .iter_mut()
                    .zip(row.chunks_mut(scale_piece))
                    .for_each(|(tile, piece)| tile.1.1.push(piece));
            }
        }
        tiles
    }

    /// Quantizes a tile, reading it through `reader`, which has the input's last axes swapped.
    fn run_transposed(
        &self,
        tile: &Band,
        reader: &Reader,
        source: &Source,
        (codes, scales): Pieces,
    ) -> u32 {
        let layout = self.work.input.layout();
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
