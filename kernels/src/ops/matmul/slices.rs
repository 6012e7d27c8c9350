//! Finishing a product whose K was cut into slices.

use super::problem::Problem;
use crate::Words;
use crate::tile::Epilogue;
use crate::view::Values;
use cubecl::prelude::*;

/// The units of a cube of [`sum_slices()`].
pub const SUM_UNITS: usize = 128;

/// Adds the slices of a split product in order, and applies the epilogue. Each unit makes as many
/// outputs as the epilogue writes together. `partials` has rows of N rounded up to even.
#[cube(launch_unchecked, create_dummy_kernel)]
pub fn sum_slices(partials: &Words, problem: &Problem, epilogue: &mut Epilogue) {
    let len = comptime![epilogue.run_len];
    let number = CUBE_POS * SUM_UNITS + UNIT_POS as usize;
    let piece = problem.piece(number, len);
    if piece.output_row < problem.rows() {
        let work = problem.whole(piece.batch);
        let (slices, rows, row_pairs) = (problem.slices(), problem.rows(), (work.n + 1) / 2);
        let mut sums = Values::zeros(len);
        for slice in 0..slices {
            #[unroll]
            for i in 0..len / 2 {
                let pair = if len == 2 {
                    number
                } else {
                    piece.output_row * row_pairs + usize::min(piece.col / 2 + i, row_pairs - 1)
                };
                let words = partials.read((slice * rows * row_pairs + pair) * 2, 2usize);
                sums.array[2 * i] += f32::from_bits(words[0]);
                sums.array[2 * i + 1] += f32::from_bits(words[1]);
            }
        }
        epilogue.store_run(&work, piece.row, piece.col, &sums);
    }
}
