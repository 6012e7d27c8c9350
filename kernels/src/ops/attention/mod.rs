//! Attention over a key-value cache that may be quantized and paged.
//!
//! Both kernels keep a running maximum and sum for each query (an *online softmax*), so scores never
//! reach memory. A long cache is split between cubes, and [`merge_splits()`] joins their results in a
//! fixed order.

mod merge;
mod problem;
mod sequences;
mod streamed;
mod tiled;

pub use merge::*;
pub use problem::{Problem, ProblemLaunch, ProblemType};
pub use sequences::*;
pub use streamed::*;
pub use tiled::*;
