//! The kernels of lowbit's built-in operations. They use only what this crate makes public.

pub mod attention;
pub mod cast;
pub mod gather;
pub mod hadamard;
pub mod matmul;
pub mod quantize;
pub mod scatter;
pub mod store;
pub mod tile_check;
