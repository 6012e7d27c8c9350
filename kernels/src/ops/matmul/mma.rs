//! The product on a matrix instruction, fed through a pipeline of shared-memory stages.

use super::problem::Problem;
use crate::tile::{Epilogue, Pipeline, PipelinePlan};
use crate::view::AnyView;
use cubecl::prelude::*;

/// Computes one tile for each cube.
#[cube(launch_unchecked, create_dummy_kernel)]
pub fn mma_product(
    x: &AnyView,
    w: &AnyView,
    problem: &Problem,
    epilogue: &mut Epilogue,
    #[comptime] plan: PipelinePlan,
) {
    let work = problem.work(plan.tile().rows, plan.tile().cols);
    let mut pipeline = Pipeline::new(x, w, &work, plan);
    while pipeline.has_steps() {
        let step = pipeline.advance();
        pipeline.multiply(step);
    }
    epilogue.store(pipeline.finish());
}
