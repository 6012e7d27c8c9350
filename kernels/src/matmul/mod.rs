//! The products: `D = alpha·A·Bᵀ + beta·C + bias`. Here A is the activations `x`, and B the weights
//! `w`. Three kernels share their operands, their division of work and their epilogue.

mod epilogue;
mod stage;
mod streamed;
mod tensor;
mod tensor_plan;
mod tiled;
mod work;

pub use epilogue::*;
pub use streamed::*;
pub use tensor::*;
pub use tensor_plan::{InnerScales, OperandType, TensorPlan};
pub use tiled::*;
pub use work::{Operand, OperandLaunch, Problem, ProblemLaunch};
