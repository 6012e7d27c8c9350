//! The only code that knows vendors. Each hardware operation is one `#[cube]` function with a CUDA
//! spelling, a HIP spelling and a software body, chosen by a comptime [`Target`]. Hopper's
//! asynchronous instructions have only their CUDA spelling.

mod amd;
pub mod arithmetic;
pub mod barrier;
pub mod convert;
pub mod copy;
mod float_decode;
pub mod mma;
mod mma_model;
mod native;
pub mod occupancy;
mod ptx;
mod target;
pub mod team;
pub mod tma;
pub mod wgmma;
pub mod widen;

pub use target::{Language, Target};
