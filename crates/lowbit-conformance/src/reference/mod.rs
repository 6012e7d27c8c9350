//! The numeric contract, written slowly and plainly in f64. It shares no code with lowbit: it takes
//! only the names of types, schemes and chips from there.

mod activation;
mod attention;
mod float;
mod hadamard;
mod product;
mod scheme;

pub use activation::activated;
pub use attention::{Attended, Term, Token, attend, weight_rounding};
pub use float::Float;
pub use hadamard::{rotate, rotate_exactly};
pub use product::{Product, error_bound, may_be_short};
pub use scheme::Blocks;
