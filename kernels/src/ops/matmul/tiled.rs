//! The register-tiled product, for chips with no matrix instruction. Each value is decoded once
//! into shared memory, and then meets a whole tile of the other operand.

use super::epilogue::Epilogue;
use super::work::{Operand, Problem, Role, Work};
use crate::Words;
use crate::packing::{RUN, copy, words_for};
use cubecl::prelude::*;

/// The units along each side of a cube.
const SIDE: usize = 16;

/// The comptime shape of [`tiled_product()`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TiledPlan {
    /// The rows of a cube's tile: 32, 64 or 128.
    pub tile_m: usize,
    /// The columns of a cube's tile: 64 or 128.
    pub tile_n: usize,
}

impl TiledPlan {
    /// The units of a cube.
    pub const UNITS: usize = SIDE * SIDE;
}

/// The column of the tile that a unit's column number `j` is. Pairs are adjacent, for the epilogue.
#[cube]
fn tile_col(across: usize, j: usize) -> usize {
    j / 2 * (2 * SIDE) + across * 2 + j % 2
}

/// One operand's run of each tile row. Shared memory is `[quad][slot]` of four values, so adjacent
/// units touch adjacent banks.
#[derive(CubeType)]
struct Panel {
    shared: Words,
    /// Whether this unit loads a row, which one, and where it puts it.
    loads: bool,
    row: usize,
    slot: usize,
    #[cube(comptime)]
    slots: usize,
}

#[cube]
impl Panel {
    fn new(
        work: &Work,
        #[comptime] role: Role,
        #[comptime] first_unit: usize,
        #[comptime] slots: usize,
    ) -> Panel {
        let unit = UNIT_POS as usize;
        let slot = (unit + (slots - first_unit % slots)) % slots;
        let offset = if comptime![role == Role::Weights] {
            tile_col(slot % SIDE, slot / SIDE)
        } else {
            slot
        };
        Panel {
            shared: Words::shared(slots * RUN, 4usize),
            loads: unit >= first_unit && unit < first_unit + slots,
            row: work.row(role, offset),
            slot,
            slots,
        }
    }

    fn fetch(&self, operand: &Operand, k: usize, into: &mut Array<u32>) {
        let words = operand.codes.load_packed_if(self.loads, self.row, k, RUN);
        copy::<u32>(&words, 0usize, into, 0usize, comptime![words_for(RUN, operand.codes.format)]);
    }

    fn publish(&mut self, operand: &Operand, k: usize, words: &Array<u32>) {
        if self.loads {
            let values = operand.values(words, self.row, k, RUN);
            #[unroll]
            for quad in 0..RUN / 4 {
                let mut bits = Array::<u32>::new(4usize);
                #[unroll]
                for i in 0..4usize {
                    bits[i] = values[quad * 4 + i].to_bits();
                }
                self.shared.write((quad * comptime![self.slots] + self.slot) * 4, &bits, 4usize);
            }
        }
    }

    fn quad(&self, quad: usize, slot: usize) -> Array<u32> {
        self.shared.read((quad * comptime![self.slots] + slot) * 4, 4usize)
    }
}

/// Computes one tile for each cube.
#[cube(launch_unchecked, create_dummy_kernel)]
pub fn tiled_product(
    x: &Operand,
    w: &Operand,
    problem: &Problem,
    epilogue: &mut Epilogue,
    #[comptime] plan: TiledPlan,
) {
    let (rows, cols) = (plan.tile_m / SIDE, plan.tile_n / SIDE);
    let work = problem.work(plan.tile_m, plan.tile_n);
    let (down, across) = (UNIT_POS as usize / SIDE, UNIT_POS as usize % SIDE);
    let mut w_panel = Panel::new(&work, Role::Weights, 0usize, plan.tile_n);
    let mut x_panel = Panel::new(&work, Role::Activations, plan.tile_n, plan.tile_m);
    let mut x_next = Array::<u32>::new(RUN);
    let mut w_next = Array::<u32>::new(RUN);
    x_panel.fetch(x, work.k_start, &mut x_next);
    w_panel.fetch(w, work.k_start, &mut w_next);

    let mut sums = Array::<f32>::new(rows * cols);
    for k in range_stepped(work.k_start, work.k_end, RUN) {
        x_panel.publish(x, k, &x_next);
        w_panel.publish(w, k, &w_next);
        sync_cube();
        // The next loads are in flight while this run is multiplied.
        x_panel.fetch(x, k + RUN, &mut x_next);
        w_panel.fetch(w, k + RUN, &mut w_next);
        for quad in 0..RUN / 4 {
            let mut weights = Array::<u32>::new(cols * 4);
            #[unroll]
            for j in 0..cols {
                copy::<u32>(
                    &w_panel.quad(quad, across + j * SIDE),
                    0usize,
                    &mut weights,
                    j * 4,
                    4usize,
                );
            }
            #[unroll]
            for i in 0..rows {
                let values = x_panel.quad(quad, down + i * SIDE);
                #[unroll]
                for step in 0..4usize {
                    #[unroll]
                    for j in 0..cols {
                        sums[i * cols + j] +=
                            f32::from_bits(values[step]) * f32::from_bits(weights[j * 4 + step]);
                    }
                }
            }
        }
        sync_cube();
    }

    #[unroll]
    for i in 0..rows {
        #[unroll]
        for pair in 0..cols / 2 {
            let first = i * cols + pair * 2;
            epilogue.store(
                &work,
                down + i * SIDE,
                tile_col(across, pair * 2),
                sums[first],
                sums[first + 1],
            );
        }
    }
}
