//! The products: `D = activation(alpha·A·Bᵀ + beta·C + bias)`. Here A is the activations `x`, and B
//! the weights `w`. Four kernels share their division of work and their epilogue.
//!
//! Their views have aligned rows, and only the scales that change along K. The epilogue has the others.

mod mma;
mod problem;
mod slices;
mod streamed;
mod tiled;
mod wgmma;

pub use mma::*;
pub use problem::{Problem, ProblemLaunch};
pub use slices::*;
pub use streamed::*;
pub use tiled::*;
pub use wgmma::*;
