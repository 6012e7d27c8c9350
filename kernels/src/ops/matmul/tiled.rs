//! The register-tiled product, for chips with no matrix instruction. Each value is decoded once
//! into shared memory, and then meets a whole tile of the other operand.

use super::problem::Problem;
use crate::Words;
use crate::packing::{RUN, copy, words_for};
use crate::tile::{Epilogue, Exchange, Role, Sums, TileSize, Work};
use crate::view::AnyView;
use cubecl::prelude::*;

/// The units of a cube form a square, with this many in each row.
const UNITS_ACROSS: usize = 16;

/// The comptime shape of [`tiled_product()`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TiledPlan {
    /// The rows of a cube's tile: 32, 64 or 128.
    pub tile_m: usize,
    /// The columns of a cube's tile: 64 or 128.
    pub tile_n: usize,
    /// The shared memory that a cube may have.
    pub shared_bytes: usize,
}

impl TiledPlan {
    /// The units of a cube.
    pub const UNITS: usize = UNITS_ACROSS * UNITS_ACROSS;

    /// How the units regroup their sums for a quantized output, in the memory that the panels leave.
    pub fn exchange(self) -> Exchange {
        let spare = self.shared_bytes.saturating_sub(4 * RUN * (self.tile_m + self.tile_n));
        Exchange::new(TileSize { rows: self.tile_m, cols: self.tile_n }, Self::UNITS, spare)
    }
}

/// The column of the tile that a unit's column number `j` is. Pairs are adjacent, for the epilogue.
#[cube]
fn tile_col(across: usize, j: usize) -> usize {
    j / 2 * (2 * UNITS_ACROSS) + across * 2 + j % 2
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
            tile_col(slot % UNITS_ACROSS, slot / UNITS_ACROSS)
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

    fn fetch(&self, operand: &AnyView, k: usize, into: &mut Array<u32>) {
        let words = operand.codes.load_packed_if(self.loads, self.row, k, RUN);
        copy::<u32>(&words, 0usize, into, 0usize, comptime![words_for(RUN, operand.codes.format)]);
    }

    fn publish(&mut self, operand: &AnyView, k: usize, words: &Array<u32>) {
        if self.loads {
            let values = operand.decode_scaled(words, self.row, k, RUN);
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
    x: &AnyView,
    w: &AnyView,
    problem: &Problem,
    epilogue: &mut Epilogue,
    #[comptime] plan: TiledPlan,
) {
    let (rows, cols) = (plan.tile_m / UNITS_ACROSS, plan.tile_n / UNITS_ACROSS);
    let work = problem.work(plan.tile_m, plan.tile_n);
    let (down, across) = (UNIT_POS as usize / UNITS_ACROSS, UNIT_POS as usize % UNITS_ACROSS);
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
                    &w_panel.quad(quad, across + j * UNITS_ACROSS),
                    0usize,
                    &mut weights,
                    j * 4,
                    4usize,
                );
            }
            #[unroll]
            for i in 0..rows {
                let values = x_panel.quad(quad, down + i * UNITS_ACROSS);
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

    let mut finished = Sums::new(&work, plan.exchange());
    #[unroll]
    for i in 0..rows {
        #[unroll]
        for pair in 0..cols / 2 {
            let first = i * cols + pair * 2;
            finished.push(
                down + i * UNITS_ACROSS,
                tile_col(across, pair * 2),
                sums[first],
                sums[first + 1],
            );
        }
    }
    epilogue.store(finished);
}
