//! From sums to outputs: `activation(alpha·scales·sum + beta·C + bias)`, rounded or quantized.

mod activation;
mod exchange;
mod rows;
mod sums;

pub use activation::{Activation, activate};
pub use exchange::Exchange;
pub use rows::{WideRows, WideRowsLaunch};
pub use sums::{Sums, SumsExpand};

use super::{Role, Tile, Work};
use crate::require;
use crate::view::{AnyViewMut, Input, Run, Scales, Values, scale_or_one};
use cubecl::prelude::*;
use sums::Pair;

/// A tensor of the output's shape that is added to the product, times a factor.
#[derive(CubeType, CubeLaunch)]
pub struct Addend {
    values: Input,
    factor: f32,
}

/// Where an [`Epilogue`] writes.
#[derive(CubeType, CubeLaunch)]
#[allow(clippy::large_enum_variant, reason = "it exists only while a kernel is compiled")]
pub enum Destination {
    /// Rows that take no arithmetic to find.
    Rows(WideRows),
    /// Any plain or quantized tensor.
    View(AnyViewMut),
}

/// The arithmetic of an [`Epilogue`].
#[derive(CubeType, CubeLaunch)]
pub struct Formula {
    alpha: f32,
    /// The operands' scales that are the same all along K, unless the sums already have them.
    x_scales: ComptimeOption<Scales>,
    w_scales: ComptimeOption<Scales>,
    addends: Sequence<Addend>,
    #[cube(comptime)]
    activation: Option<Activation>,
}

#[cube]
impl Formula {
    /// The output for the sum at a place in the tile.
    fn apply(&self, work: &Work, down: usize, across: usize, sum: f32) -> f32 {
        let x_scale = scale_or_one(&self.x_scales, work.row(Role::Activations, down), 0usize);
        let w_scale = scale_or_one(&self.w_scales, work.row(Role::Weights, across), 0usize);
        let mut value = sum * w_scale * x_scale * self.alpha;
        let row = work.output_first + usize::min(work.m_start + down, work.m - 1);
        let col = usize::min(work.n_start + across, work.n - 1);
        #[unroll]
        for i in 0..self.addends.len() {
            let addend = self.addends.index(i);
            value += addend.factor * f32::from_bits(addend.values.bits(row, col));
        }
        if comptime![self.activation.is_some()] {
            value = activate(value, comptime![self.activation.expect("it was just seen")]);
        }
        value
    }
}

/// All that is done once for each output of a product, and the tensor that takes the outputs.
/// `Launcher::epilogue` makes one.
#[derive(CubeType, CubeLaunch)]
pub struct Epilogue {
    destination: Destination,
    formula: Formula,
    /// The values that are written together: two, or a view's multiple if that is more.
    #[cube(comptime)]
    pub run_len: usize,
}

#[cube]
impl Epilogue {
    /// Finishes and writes a cube's sums. Every unit that holds some must call it.
    pub fn store(&mut self, sums: Sums) {
        let (len, shape) = comptime![(self.run_len, sums.exchange)];
        let work = sums.work;
        let mut finished = Sequence::<Pair>::new();
        #[unroll]
        for i in 0..sums.pairs.len() {
            let pair = sums.pairs.index(i);
            let (down, across) = (pair.down, pair.across);
            if len == 2 {
                self.store_pair(work, down, across, pair.first, pair.second);
            } else {
                let first = self.formula.apply(work, down, across, pair.first);
                let second = self.formula.apply(work, down, across + 1, pair.second);
                finished.push(Pair { down, across, first, second });
            }
        }
        if len > 2 {
            #[comptime]
            let mut memory = match sums.memory {
                ComptimeOption::Some(memory) => memory,
                ComptimeOption::None => exchange::new_memory(shape, len),
            };
            #[comptime]
            match &mut self.destination {
                Destination::View(view) => {
                    exchange::write_runs(view, work, &finished, &mut memory, shape)
                }
                Destination::Rows(_rows) => needs_a_view(),
            }
        }
    }

    /// Finishes `sums`, and writes them as tile `(i, j)` of the output, counted in tiles. Every unit
    /// must call it. With a quantized output, the tile must be whole blocks wide.
    pub fn store_tile(&mut self, i: usize, j: usize, sums: &Tile) {
        let (rows, cols) = comptime![(sums.tiling.rows(), sums.cols)];
        #[comptime]
        match &mut self.destination {
            Destination::View(view) => {
                let work = Work {
                    m_start: i * rows,
                    n_start: j * cols,
                    k_start: 0usize,
                    k_end: 0usize,
                    m: usize::max(view.view.rows, 1usize),
                    n: usize::max(view.view.cols, 1usize),
                    x_first: 0usize,
                    w_first: 0usize,
                    output_first: 0usize,
                };
                let finished =
                    sums.map_indexed(|row, col, sum| self.formula.apply(&work, row, col, sum));
                view.store(i, j, &finished);
            }
            Destination::Rows(_rows) => needs_a_view(),
        }
    }

    /// [`AnyViewMut::tile_of_cube`] of the output.
    pub fn tile_of_cube(&self, #[comptime] cols: usize) -> (usize, usize) {
        #[comptime]
        match &self.destination {
            Destination::View(view) => view.tile_of_cube(cols),
            Destination::Rows(_rows) => {
                needs_a_view();
                (0usize.runtime(), 0usize.runtime())
            }
        }
    }

    /// Finishes and writes the sums of one unit from a place in the tile on, as far as they exist.
    /// There are [`Epilogue::run_len`] of them, and they start on a multiple of that in the output.
    pub fn store_run(&mut self, work: &Work, down: usize, across: usize, sums: &Values) {
        let (len, given) = comptime![(self.run_len, sums.len)];
        require(
            len == given,
            comptime![format!("this epilogue writes {len} values together, not {given}")],
        );
        let (row, col) = (work.m_start + down, work.n_start + across);
        // Outside the branch, loads of scales are shared between calls and overlap.
        let mut values = Values::zeros(len);
        #[unroll]
        for i in 0..len {
            values.set(i, self.formula.apply(work, down, across + i, sums.get(i)));
        }
        if row < work.m && col < work.n {
            #[comptime]
            match &mut self.destination {
                Destination::Rows(rows) => rows.write(work, row, col, &values.array),
                Destination::View(view) => {
                    view.write(&Run::new(work.output_first + row, col / len, len), &values)
                }
            }
        }
    }

    /// [`Epilogue::store_run`] for two sums, which is what an output of f32, f16 or bf16 takes.
    pub fn store_pair(&mut self, work: &Work, down: usize, across: usize, first: f32, second: f32) {
        let mut sums = Values::zeros(2usize);
        sums.set(0usize, first);
        sums.set(1usize, second);
        self.store_run(work, down, across, &sums);
    }
}

#[cube]
fn needs_a_view() {
    require(false, comptime!["this call takes an epilogue from `Launcher::epilogue`".to_owned()]);
}
