//! lowbit's kernels and the building blocks that they are made of, each written once in CubeCL.
//!
//! Elements live packed in `u32` words, and their [`Format`](lowbit_formats::Format) is a comptime
//! value. So is the [`Target`](isa::Target), which only [`isa`] looks inside.

// `#[cube]` generates public items that carry no docs, and has no iterators, `div_ceil` or
// `is_multiple_of`. A comptime `if` around a run-time one emits nothing, so the two are kept apart.
#![allow(
    missing_docs,
    clippy::collapsible_if,
    clippy::manual_div_ceil,
    clippy::manual_is_multiple_of,
    clippy::needless_range_loop
)]

pub mod hadamard;
pub mod isa;
pub mod ops;
pub mod packed;
pub mod packing;
mod placement;
pub mod quantize;
// `#[cube]` gives each function a module of its own name, so this module needs another.
#[path = "require.rs"]
mod requirement;
pub mod rounding;
pub mod source;
pub mod tile;
pub mod view;

pub use placement::*;
pub use requirement::{broken_rule, require, require_cube_of, require_items};
pub use view::{
    Axis, AxisLaunch, Input, InputLaunch, Scales, ScalesLaunch, Width, Words, WordsArg, strided,
};
