//! Planning the built-in product's main loop for a user's kernel.

use super::MatmulOp;
use super::plan::{Kernel, Plan};
use super::problem::Problem;
use crate::error::{Result, shape_error};
use crate::gpu::Tuning;
use crate::runtime::{Access, Grid, Launcher, Runs};
use crate::tensor::{Operand, row_alignment};
use lowbit_kernels::tile::{PipelinePlan, Request};
use lowbit_kernels::view::AnyViewLaunch;

/// What a kernel needs to run a [`Pipeline`](crate::kernel::tile::Pipeline) over two operands.
pub struct PipelineArguments<'a> {
    /// A cube for each tile that [`Work::of_cube`](crate::kernel::tile::Work::of_cube) gives.
    pub grid: Grid<'a>,
    /// The activations, with rows that are aligned for the pipeline's copies.
    pub x: AnyViewLaunch,
    /// The weights, likewise.
    pub w: AnyViewLaunch,
    /// The instruction, the tile and the stages.
    pub plan: PipelinePlan,
}

impl<'a> Launcher<'a> {
    /// Plans a pipeline for `X·Wᵀ`, with X `[..., K]` and W `[N, K]`, each plain or quantized. The
    /// built-in product checks that very plan on first use. Unaligned rows are copied.
    ///
    /// It gives `None` if the chip has no matrix instruction that is exact for these operands, or if
    /// the check fails. [`tile::mma_into`](crate::kernel::tile::mma_into()) serves there.
    ///
    /// # Errors
    /// If the operands have other shapes, are empty, are not of signed float types, or are on another
    /// device.
    pub fn pipeline<'b>(
        &self,
        x: impl Into<Operand<'b>>,
        w: impl Into<Operand<'b>>,
    ) -> Result<Option<PipelineArguments<'a>>> {
        let (gpu, x, w): (_, Operand, Operand) = (self.gpu, x.into(), w.into());
        [x, w].iter().try_for_each(|operand| self.device.check_same(operand.device()))?;
        let problem = Problem::new(&MatmulOp::default(), &[x.spec(), w.spec()], Runs::Once)?;
        if w.shape().len() != 2 || x.layout().is_empty() || w.layout().is_empty() {
            let (x, w) = (x.shape(), w.shape());
            return Err(shape_error!(
                "a pipeline takes X [..., K] and W [N, K] with some values, not {x:?} and {w:?}"
            ));
        }
        let tuning = Tuning { slices: Some(1), ..gpu.tuning };
        let request = Request { tuning, ..problem.request(gpu, gpu.target) };
        let Some(plan) = PipelinePlan::new(&request) else { return Ok(None) };
        let product = Plan::new(gpu, &problem, Kernel::Mma(plan), request)?;
        if product.slices > 1 {
            return Err(gpu.too_large("values along K", problem.k, product.slice_len as u128));
        } else if !gpu.trusts_product(&problem, &product)? {
            return Ok(None);
        }
        let view = |operand: Operand| -> Result<_> {
            let mut view = self.any_view(operand, gpu.target)?;
            let access = Access::Pieces(row_alignment(operand.dtype()));
            view.codes = gpu.input(&operand.codes().aligned()?, access, gpu.target)?;
            Ok(view)
        };
        let grid = self.grid(product.tiles, plan.units())?;
        Ok(Some(PipelineArguments { grid, x: view(x)?, w: view(w)?, plan }))
    }
}
