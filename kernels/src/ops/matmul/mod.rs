//! The products: `D = alpha·A·Bᵀ + beta·C + bias`. Here A is the activations `x`, and B the weights
//! `w`. Four kernels share their operands, their division of work and their epilogue.

mod epilogue;
mod mma;
mod mma_plan;
mod request;
mod ring;
mod stage;
mod streamed;
mod tiled;
mod wgmma;
mod wgmma_plan;
mod work;

pub use epilogue::*;
pub use mma::*;
pub use mma_plan::MmaPlan;
pub use request::*;
pub use ring::{Mapped, MappedLaunch};
pub use streamed::*;
pub use tiled::*;
pub use wgmma::*;
pub use wgmma_plan::WgmmaPlan;
pub use work::{Operand, OperandLaunch, Problem, ProblemLaunch};
