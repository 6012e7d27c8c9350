//! The built-in operations. Each folder has its validation, plan, launch, host code and self-check.

pub(crate) mod attention;
pub(crate) mod cast;
pub(crate) mod matmul;
pub(crate) mod quantize;
#[cfg(all(test, feature = "wgpu"))]
mod tests;
