//! Multiplying on the host. A panel of activations is decoded once; weights are decoded a few rows
//! at a time into L1, and used there by every row of the panel.

use super::MatmulPath;
use super::host_operand::OperandReader;
use super::problem::{Operands, Problem};
use crate::backend::Device;
use crate::cpu::bits::CHUNK;
use crate::cpu::dot::{LANES, Rows, Staged, WEIGHT_ROWS};
use crate::cpu::lanes::{self, Encoding};
use crate::cpu::memory::Memory;
use crate::cpu::reader::Reader;
use crate::cpu::{Lanes, TASK};
use crate::error::Result;
use crate::tensor::{Tensor, locate, packed_size};
use lowbit_formats::{Format, Overflow};
use lowbit_kernels::tile::activate;
use rayon::prelude::*;

/// The most rows and columns of the output that one task computes.
const TILE: (usize, usize) = (128, 16 * WEIGHT_ROWS);
/// The values of activations that stay in L2 while weights stream past.
const RESIDENT: usize = 1 << 17;

/// Adjacent rows of activations that meet one matrix of weights.
#[derive(Clone, Copy)]
struct Segment {
    height: usize,
    /// The first row, in the activations and in the output, and the matrix's first row of weights.
    x_first: usize,
    output_first: usize,
    w_first: usize,
    /// Whether the rows are past the last group, and so have a product of zero.
    spare: bool,
}

impl Segment {
    fn part(self, top: usize, height: usize) -> Self {
        Self { height, x_first: self.x_first + top, output_first: self.output_first + top, ..self }
    }
}

/// The batches, or the groups, in the order of the output.
fn segments(problem: &Problem, groups: Option<&Tensor>) -> Result<Vec<Segment>> {
    let Some(sizes) = groups else {
        let batch = |batch| {
            let (x_first, w_first) =
                (locate(&problem.x.batches, batch), locate(&problem.w.batches, batch));
            Segment {
                height: problem.m,
                x_first,
                output_first: batch * problem.m,
                w_first,
                spare: false,
            }
        };
        return Ok((0..problem.batches).map(batch).collect());
    };
    let (sizes, mut next) = (sizes.to_vec::<u32>()?, 0);
    let group = |group: usize| {
        let (first, spare) = (next, group == sizes.len());
        next = if spare {
            problem.m
        } else {
            problem.m.min(first.saturating_add(sizes[group] as usize))
        };
        Segment {
            height: next - first,
            x_first: first,
            output_first: first,
            w_first: group.min(sizes.len() - 1) * problem.n,
            spare,
        }
    };
    Ok((0..=sizes.len()).map(group).collect())
}

struct Product<'a> {
    problem: &'a Problem,
    x: OperandReader,
    w: OperandReader,
    addends: Vec<(Reader, f32)>,
    /// K, in whole vectors.
    k: usize,
}

pub(super) fn path(problem: &Problem) -> MatmulPath {
    MatmulPath {
        kernel: "host",
        instruction: Device::host().info().products[0].clone(),
        decodes: [&problem.x, &problem.w].iter().any(|operand| operand.types.dtype.bits() < 32),
        short_accumulator: false,
        tile: TILE,
        slices: 1,
    }
}

/// Fills `output`, whose rows are [`Problem::pitch`] apart.
pub(super) fn matmul(problem: &Problem, operands: &Operands, output: &mut [u8]) -> Result<()> {
    let factors = problem.addends.iter().map(|addend| addend.factor);
    let addends = operands.addends.iter().map(Reader::new).zip(factors).collect();
    let product = Product {
        problem,
        x: OperandReader::new(&operands.x),
        w: OperandReader::new(&operands.w),
        addends,
        k: problem.k.next_multiple_of(LANES),
    };
    let row_bytes = packed_size(problem.pitch(), problem.output);
    // Long rows make shorter panels, to bound the memory that each thread takes.
    let height = (16 * RESIDENT / product.k).clamp(4, TILE.0);
    let mut rest = output;
    let panels = segments(problem, operands.groups)?.into_iter().flat_map(|segment| {
        let rows = rest.split_off_mut(..segment.height * row_bytes).unwrap_or_default();
        rows.chunks_mut(height * row_bytes)
            .enumerate()
            .map(move |(i, rows)| (segment.part(i * height, rows.len() / row_bytes), rows))
    });
    panels
        .collect::<Vec<_>>()
        .into_par_iter()
        .try_for_each(|(segment, output)| product.panel(segment, output))
}

impl Product<'_> {
    /// Computes a segment's rows of the output, decoding its activations once.
    fn panel(&self, panel: Segment, output: &mut [u8]) -> Result<()> {
        let (problem, Segment { height, x_first, .. }) = (self.problem, panel);
        let row_bytes = packed_size(problem.pitch(), problem.output);
        // One more vector keeps rows of a power of two from sharing cache sets.
        let pitch = self.k + LANES;
        let mut memory = Memory::new(4 * (height * pitch + LANES))?;
        let decoded: &mut [u32] = bytemuck::cast_slice_mut(&mut memory);
        let skip = decoded.as_ptr().align_offset(4 * LANES).min(LANES);
        let decoded = &mut decoded[skip..][..height * pitch];
        decoded.par_chunks_mut(pitch).with_min_len(TASK.div_ceil(pitch)).enumerate().for_each(
            |(row, out)| {
                for (chunk, out) in out[..self.k].chunks_mut(CHUNK).enumerate() {
                    self.x.values(x_first + row, chunk * CHUNK, out);
                }
            },
        );
        let rows = Rows { values: bytemuck::cast_slice(decoded), pitch };

        // Tiles narrow until every thread has one. No sum depends on their width.
        let shared = problem.n.div_ceil(rayon::current_num_threads());
        let tile_width = shared.next_multiple_of(WEIGHT_ROWS).min(TILE.1);
        let mut tiles: Vec<Vec<&mut [u8]>> =
            (0..problem.n.div_ceil(tile_width)).map(|_| Vec::with_capacity(height)).collect();
        for row in output.chunks_mut(row_bytes) {
            let pieces = row.chunks_mut(packed_size(tile_width, problem.output));
            tiles.iter_mut().zip(pieces).for_each(|(tile, piece)| tile.push(piece));
        }
        // Waking a thread takes as long as about a million products.
        let per_task = (16 * TASK).div_ceil((height * tile_width).saturating_mul(self.k));
        tiles.into_par_iter().enumerate().with_min_len(per_task).for_each(|(tile, output)| {
            let left = tile * tile_width;
            let width = tile_width.min(problem.n - left);
            self.finish(&panel, left, width, &self.sums(&panel, rows, left, width), output);
        });
        Ok(())
    }

    /// The sums of a tile, as `[group of weight rows][row]`.
    fn sums(&self, panel: &Segment, x: Rows, left: usize, width: usize) -> Vec<[f32; WEIGHT_ROWS]> {
        let mut weights = Staged([[0; CHUNK + LANES]; WEIGHT_ROWS]);
        let mut sums = vec![[0.0; WEIGHT_ROWS]; width.div_ceil(WEIGHT_ROWS) * panel.height];
        let span = (RESIDENT / panel.height).next_multiple_of(CHUNK);
        for start in (0..if panel.spare { 0 } else { self.k }).step_by(span) {
            for (group, sums) in sums.chunks_mut(panel.height).enumerate() {
                for col in (start..self.k.min(start + span)).step_by(CHUNK) {
                    let len = CHUNK.min(self.k - col);
                    let first = panel.w_first + left + group * WEIGHT_ROWS;
                    let rows = first..first + WEIGHT_ROWS.min(width - group * WEIGHT_ROWS);
                    self.w.multiply((rows, col, len), x, &mut weights, sums);
                }
            }
        }
        sums
    }

    /// Scales a tile's sums, adds the addends, and writes its rows.
    fn finish(
        &self,
        panel: &Segment,
        left: usize,
        width: usize,
        sums: &[[f32; WEIGHT_ROWS]],
        output: Vec<&mut [u8]>,
    ) {
        let mut w_scales = [0; TILE.1];
        self.w.outer_scales(panel.w_first + left, &mut w_scales[..width]);
        let w_scales = w_scales.map(f32::from_bits);
        let format = self.problem.output.format().unwrap_or(Format::F32);
        let (mut values, mut added) = ([0.0; TILE.1], Lanes::new());
        for (row, output) in output.into_iter().enumerate() {
            let (values, mut x_scale) = (&mut values[..width], [0]);
            self.x.outer_scales(panel.x_first + row, &mut x_scale);
            let x_scale = f32::from_bits(x_scale[0]);
            for (col, (value, w_scale)) in values.iter_mut().zip(&w_scales).enumerate() {
                *value = sums[col / WEIGHT_ROWS * panel.height + row][col % WEIGHT_ROWS]
                    * w_scale
                    * x_scale
                    * self.problem.alpha;
            }
            for (reader, factor) in &self.addends {
                reader.values(panel.output_first + row, left, &mut added.0[..width]);
                values
                    .iter_mut()
                    .zip(&added.0)
                    .for_each(|(value, &added)| *value += factor * f32::from_bits(added));
            }
            if let Some(activation) = self.problem.activation {
                values.iter_mut().for_each(|value| *value = activate(*value, activation));
            }
            lanes::encode(
                bytemuck::cast_slice(values),
                format,
                Encoding::Nearest(Overflow::NonFinite),
                0,
                output,
            );
        }
    }
}
