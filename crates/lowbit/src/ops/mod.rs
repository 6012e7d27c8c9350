//! The operations: each validates its operands and hands work to a backend.

mod cast;
mod matmul;
mod quantize;
mod transcode;

pub use cast::Cast;
pub use matmul::{Matmul, Operand};
pub use quantize::Quantize;

use crate::{Error, Result};
use lowbit_formats::DType;

/// Refuses anything but f32, f16 and bf16.
pub(crate) fn check_wide(role: &'static str, dtype: DType) -> Result<()> {
    match dtype {
        DType::F32 | DType::F16 | DType::BF16 => Ok(()),
        found => Err(Error::Type { role, expected: "f32, f16 or bf16", found }),
    }
}
