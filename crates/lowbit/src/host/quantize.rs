//! Quantizing on the host. Each task takes its blocks' amax and then encodes them while they are
//! still in cache.

use super::bits::CHUNK;
use super::lanes::{self, Encoding};
use super::memory::Memory;
use super::reader::{Reader, ScaleReader, block_width};
use super::{Lanes, TASK, blocks};
use crate::Result;
use crate::backend::{QuantizeBuffers, QuantizeWork};
use crate::tensor::packed_size;
use lowbit_formats::scale::{global_scale, scale_code};
use lowbit_formats::{Block, Overflow, codec, exact::Floats};
use rayon::prelude::*;
use std::ops::Range;

/// Whole blocks: some rows, and either all their padded columns or a span of a single row.
struct Band {
    rows: Range<usize>,
    cols: Range<usize>,
}

/// Where a band's scales come from.
enum Source<'a> {
    Given(ScaleReader<'a>),
    /// The one scale of the whole tensor.
    Fixed(u32),
    /// Each block's amax, and the whole-tensor scale.
    Computed(u32),
}

struct Job<'a> {
    work: &'a QuantizeWork<'a>,
    reader: Reader<'a>,
    width: usize,
}

pub(super) fn quantize(work: &QuantizeWork) -> Result<QuantizeBuffers> {
    let (scheme, layout) = (work.scheme, work.input.layout());
    let job = Job {
        work,
        reader: Reader::new(work.input),
        width: block_width(scheme.block()),
    };
    let scalar = |bits: u32| Memory::of(&bits.to_le_bytes()).map(Into::into);
    let tasks = job.tasks();

    let (mut scales, mut global) = (None, None);
    let source = if let Some(given) = work.given {
        Source::Given(ScaleReader::new(given, work.input))
    } else if scheme.block() == Block::Tensor {
        let scale = scale_code(
            job.amax(&tasks, lanes::amax),
            codec::ONE,
            scheme,
            Floats::Ieee,
        );
        scales = Some(scalar(scale)?);
        Source::Fixed(scale)
    } else if scheme.global().is_some() {
        let scale = global_scale(job.amax(&tasks, lanes::finite_amax), scheme, Floats::Ieee);
        global = Some(scalar(scale)?);
        Source::Computed(scale)
    } else {
        Source::Computed(codec::ONE)
    };

    let code_bytes = |band: &Band| packed_size(band.rows.len() * band.cols.len(), scheme.element());
    let stores = matches!(source, Source::Computed(_));
    let scale_bytes = |band: &Band| {
        if stores {
            packed_size(job.blocks(band), scheme.scale_dtype())
        } else {
            0
        }
    };
    let mut codes = Memory::new(packed_size(layout.rows() * work.pitch, scheme.element()))?;
    let mut stored = Memory::new(
        tasks
            .par_iter()
            .map(|task| {
                job.bands(task)
                    .map(|band| scale_bytes(&band))
                    .sum::<usize>()
            })
            .sum(),
    )?;

    let (mut codes_left, mut stored_left) = (&mut codes[..], &mut stored[..]);
    let outputs: Vec<_> = tasks
        .iter()
        .map(|task| {
            (
                task,
                take(&mut codes_left, code_bytes(task)),
                take(
                    &mut stored_left,
                    job.bands(task).map(|band| scale_bytes(&band)).sum(),
                ),
            )
        })
        .collect();
    let largest = outputs
        .into_par_iter()
        .map(|(task, mut codes, mut stored)| {
            let (mut values, mut scales) = (Lanes::new(), Vec::new());
            let each = job.bands(task).map(|band| {
                job.scales(
                    &band,
                    &source,
                    &mut values,
                    &mut scales,
                    take(&mut stored, scale_bytes(&band)),
                );
                job.encode(
                    &band,
                    &scales,
                    &mut values,
                    take(&mut codes, code_bytes(&band)),
                )
            });
            each.max().unwrap_or(0)
        });
    let largest = largest.max().unwrap_or(0);

    Ok(QuantizeBuffers {
        codes: codes.into(),
        scales: if stores { Some(stored.into()) } else { scales },
        global,
        amax: work.amax.then(|| scalar(largest)).transpose()?,
    })
}

fn take<'a>(bytes: &mut &'a mut [u8], len: usize) -> &'a mut [u8] {
    bytes
        .split_off_mut(..len)
        .expect("the output was sized for all bands")
}

/// `range`, cut every `step`.
fn cut(range: Range<usize>, step: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    range
        .clone()
        .step_by(step)
        .map(move |start| start..range.end.min(start.saturating_add(step)))
}

impl Job<'_> {
    fn block_height(&self) -> usize {
        match self.work.scheme.block() {
            Block::Tile { rows, .. } => rows as usize,
            Block::Tensor | Block::Row => 1,
        }
    }

    /// The pieces that threads take, in the order of the output.
    fn tasks(&self) -> Vec<Band> {
        let (layout, pitch) = (self.work.input.layout(), self.work.pitch);
        let block_height = self.block_height();
        let height = if block_height == 1 {
            layout.rows()
        } else {
            layout.height()
        };
        let span = if block_height == 1 && self.work.scheme.block() != Block::Row {
            TASK
        } else {
            pitch
        };
        let rows = cut(0..layout.rows(), height)
            .flat_map(|matrix| cut(matrix, (TASK / pitch).max(1).next_multiple_of(block_height)));
        rows.flat_map(|rows| {
            cut(0..pitch, span).map(move |cols| Band {
                rows: rows.clone(),
                cols,
            })
        })
        .collect()
    }

    /// A task's rows of blocks.
    fn bands(&self, task: &Band) -> impl Iterator<Item = Band> {
        cut(task.rows.clone(), self.block_height()).map(|rows| Band {
            rows,
            cols: task.cols.clone(),
        })
    }

    fn blocks(&self, band: &Band) -> usize {
        band.cols.len().div_ceil(self.width)
    }

    /// Shows `visit` each chunk of a band, zero-padded, with its row and column.
    fn chunks(
        &self,
        band: &Band,
        values: &mut Lanes,
        mut visit: impl FnMut(usize, usize, &mut [u32]),
    ) {
        let cols = self.work.input.layout().cols();
        for row in band.rows.clone() {
            for chunk in cut(band.cols.clone(), CHUNK) {
                let values = &mut values.0[..chunk.len()];
                let (inside, padding) = values.split_at_mut(chunk.end.min(cols) - chunk.start);
                self.reader.values(row, chunk.start, inside);
                padding.fill(0);
                visit(row, chunk.start, values);
            }
        }
    }

    fn amax(&self, tasks: &[Band], of_chunk: impl Fn(&[u32]) -> u32 + Sync) -> u32 {
        let each = tasks.par_iter().map(|task| {
            let mut amax = 0;
            self.chunks(task, &mut Lanes::new(), |_, _, values| {
                amax = amax.max(of_chunk(values))
            });
            amax
        });
        each.max().unwrap_or(0)
    }

    /// Sets `scales` to the f32 scale of each of a band's blocks, and writes computed ones' codes.
    fn scales(
        &self,
        band: &Band,
        source: &Source,
        values: &mut Lanes,
        scales: &mut Vec<u32>,
        stored: &mut [u8],
    ) {
        let (scheme, width) = (self.work.scheme, self.width);
        scales.clear();
        scales.resize(self.blocks(band), 0);
        match *source {
            Source::Fixed(scale) => scales.fill(scale),
            Source::Given(ref given) => {
                let inside = (band.cols.end.min(self.work.input.layout().cols()) - band.cols.start)
                    .div_ceil(width);
                given.read(
                    band.rows.start,
                    band.cols.start / width,
                    &mut scales[..inside],
                );
            }
            Source::Computed(global) => {
                self.chunks(band, values, |_, col, values| {
                    blocks::raise_amax(
                        values,
                        width,
                        &mut scales[(col - band.cols.start) / width..],
                    )
                });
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
    }

    /// Writes a band's codes. Gives its amax if that is wanted.
    fn encode(&self, band: &Band, scales: &[u32], values: &mut Lanes, mut codes: &mut [u8]) -> u32 {
        let (scheme, cols) = (self.work.scheme, self.work.input.layout().cols());
        let encoding = Encoding::new(Overflow::Saturate, self.work.seed);
        let mut largest = 0;
        self.chunks(band, values, |row, col, values| {
            if self.work.amax {
                largest = largest.max(lanes::amax(values));
            }
            blocks::divide(
                values,
                self.width,
                &scales[(col - band.cols.start) / self.width..],
            );
            let codes = take(&mut codes, packed_size(values.len(), scheme.element()));
            lanes::encode(
                values,
                scheme.element_format(),
                encoding,
                row * cols + col,
                codes,
            );
        });
        largest
    }
}
