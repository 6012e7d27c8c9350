//! The products: `D = alpha·A·Bᵀ + beta·C + bias`. Here A is the activations `x`, and B the weights
//! `w`. Four kernels share their operands, their division of work and their epilogue.

mod epilogue;
mod request;
mod ring;
mod specialised;
mod specialised_plan;
mod stage;
mod streamed;
mod tensor;
mod tensor_plan;
mod tiled;
mod work;

pub use epilogue::*;
pub use request::*;
pub use ring::{Mapped, MappedLaunch};
pub use specialised::*;
pub use specialised_plan::SpecialisedPlan;
pub use streamed::*;
pub use tensor::*;
pub use tensor_plan::TensorPlan;
pub use tiled::*;
pub use work::{Operand, OperandLaunch, Problem, ProblemLaunch};
