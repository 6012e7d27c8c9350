//! Writing blocks of codes with their scales, each block by a team of units.

mod output;
mod patch;
mod rotated;
mod typed;

pub use output::*;
pub use patch::*;
pub use typed::{BlockOutput, BlockOutputArg};
