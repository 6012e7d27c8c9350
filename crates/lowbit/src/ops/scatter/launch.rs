//! Launching the scatter's kernel, and the sample that checks it.

use super::problem::Problem;
use super::{Positions, ScatterRowsOp};
use crate::backend::Device;
use crate::error::Result;
use crate::gpu::arguments;
use crate::launch_unchecked;
use crate::ops::exact::{ExactOp, Sample, sample_cols, sample_values};
use crate::runtime::{Launcher, Writing};
use crate::tensor::{BlockGrid, Operand, Output, Spec};
use lowbit_kernels::isa::Target;
use lowbit_kernels::ops::scatter::*;
use lowbit_kernels::packing::RUN;
use std::hash::Hash;

arguments!(ReadOnly: PlacesLaunch => Places);

/// The runs that share a new scale: 1 if no scale is written.
fn runs_in_a_block(cache: &Output) -> usize {
    let block = cache.scheme().map(|scheme| scheme.block()).filter(|block| block.is_within_a_row());
    let width = block.map_or(RUN, |block| BlockGrid::new(block, cache.layout()).width());
    width.min(cache.layout().cols()).div_ceil(RUN)
}

impl ExactOp for ScatterRowsOp {
    const NAME: &'static str = "scatter";

    fn options(&self) -> impl Hash + 'static {
        let positions = match self.positions {
            Positions::From(_) => Positions::From(0),
            lengths => lengths,
        };
        (positions, self.overflow)
    }

    /// Some of the new values are out of reach of any scale that stays.
    fn sample(&self, inputs: &[Spec]) -> Result<Sample<Self>> {
        let (host, cols) = (Device::host(), sample_cols(&self.cache));
        let output = sample_values(&self.cache, &[2, 2, 4, cols], 3.0)?;
        let mut inputs = vec![sample_values(&inputs[0], &[2, 2, 3, cols], 6.0)?];
        let mut positions = Positions::From(1);
        if let Positions::Lengths { has_counts, has_pages } = self.positions {
            positions = self.positions;
            for (present, integers, shape) in [
                (true, &[4u32, 3][..], &[2][..]),
                (has_counts, &[2, 3], &[2]),
                (has_pages, &[1, 0], &[2, 1]),
            ] {
                let tensor = present.then(|| host.tensor(integers, shape)).transpose()?;
                inputs.extend(tensor.map(Into::into));
            }
        }
        let op = Self { cache: output.spec(), positions, overflow: self.overflow };
        Ok(Sample { op, inputs, output })
    }

    fn launch_for(
        &self,
        gpu: &Launcher,
        target: Target,
        inputs: &[Operand],
        cache: &mut Output,
    ) -> Result<()> {
        let (problem, runs) = (Problem::new(self, inputs), runs_in_a_block(cache));
        let units = runs.next_power_of_two().min(SCATTER_UNITS);
        // A unit loops twice over its share of a block.
        let longest = (target.max_iterations() / 2).saturating_mul(units);
        if runs > longest {
            let (size, limit) = (runs * RUN, longest as u128 * RUN as u128);
            return Err(gpu.gpu.too_large("values that share a scale", size, limit));
        }
        let layout = inputs[0].layout();
        let blocks = layout.rows() * layout.cols().div_ceil(runs * RUN);
        let grid = gpu.grid(blocks.div_ceil(SCATTER_UNITS / units), SCATTER_UNITS)?;
        let integers = |operand: Option<Operand>| operand.map(|it| gpu.int_view(it)).transpose();
        let places = PlacesLaunch::new(
            integers(problem.lengths)?.into(),
            integers(problem.counts)?.into(),
            integers(problem.table)?.into(),
            problem.length,
            problem.heads,
            problem.given,
            problem.pages,
            problem.page_size,
            problem.capacity,
        );
        let rows = gpu.any_view(inputs[0], target)?;
        let cache = gpu.any_view_mut(cache, Writing::IN_PARTS.overflow(self.overflow), target)?;
        let teams = Teams { units, loops: runs > units };
        // SAFETY: the kernel touches memory only through views, whatever the lengths and pages say, and
        // its loops end with a row.
        unsafe {
            launch_unchecked!(grid, scatter_rows::ScatterRows, rows, places, cache, runs; teams)
        }
    }
}
