//! The built-in operations. Each folder has its validation, plan, launch, host code and self-check.

pub(crate) mod attention;
pub(crate) mod cast;
mod exact;
pub(crate) mod gather;
pub(crate) mod hadamard;
pub(crate) mod matmul;
pub(crate) mod quantize;
pub(crate) mod scatter;
#[cfg(all(test, feature = "wgpu"))]
mod tests;
