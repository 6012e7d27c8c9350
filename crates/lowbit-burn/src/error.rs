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
    /// An operation's results differ from those asked for in number, kind or rank.
    #[error("{op} gives ({found}), not ({asked})")]
    Results {
        /// The operation's type.
        op: &'static str,
        /// The types that its results have.
        found: String,
        /// The types that were asked for.
        asked: String,
    },
    /// A result has a type that Burn's tensors lack.
    #[error(
        "result {output} of {op} is plain {dtype}, which Burn has no type for: have the operation write f32, f16, bf16 or a quantized tensor"
    )]
    NoBurnType {
        /// The operation's type.
        op: &'static str,
        /// The number of the result, from 0.
        output: usize,
        /// Its type.
        dtype: lowbit::DType,
    },
    /// An input needs a gradient, and the operation has none.
    #[error(
        "input {input} of {op} needs a gradient: give one with `apply_with_gradient`, or pass the tensor `without_autodiff()`"
    )]
    Tracked {
        /// The operation's type.
        op: &'static str,
        /// The number of the input, from 0.
        input: usize,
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
