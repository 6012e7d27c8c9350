//! What can go wrong.

use burn::tensor::DType;

/// The result of a fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Each message is one line.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Shapes, devices or sizes do not fit, or the device failed.
    #[error(transparent)]
    Lowbit(#[from] lowbit::Error),
    /// A checkpoint cannot be read, or lacks a tensor.
    #[error(transparent)]
    Checkpoint(#[from] lowbit_checkpoint::Error),
    /// A tensor or a result has a type that lowbit's kernels do not take.
    #[error("{role} must be f32, f16 or bf16, not {}", found.name())]
    Type {
        /// What had the type.
        role: &'static str,
        /// What it was.
        found: DType,
    },
    /// The tensors are on a backend that this build of the plug-in does not serve.
    #[error(
        "lowbit cannot run on {0}: it needs CUDA, ROCm, wgpu or Flex, with that feature of lowbit-burn on"
    )]
    Backend(String),
    /// One of Burn's quantized tensors has no equal in lowbit, or the reverse.
    #[error("cannot convert between Burn's and lowbit's quantized tensors: {0}")]
    Conversion(String),
}

/// An error about shapes, from the arguments of `format!`.
macro_rules! shape_error {
    ($($arguments:tt)*) => {
        $crate::Error::Lowbit(lowbit::Error::Shape(format!($($arguments)*)))
    };
}

pub(crate) use shape_error;

/// For `forward`, whose signature in Burn has no error.
#[track_caller]
pub(crate) fn or_panic<T>(result: Result<T>) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("{error}"),
    }
}
