//! What can go wrong with a file.

use std::path::{Path, PathBuf};

/// The result of a fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a file could not be read or written. Names are quoted and escaped, so each message is one
/// line.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The system refused.
    #[error("cannot {action} {path:?}: {source}")]
    Io {
        /// "read" or "write".
        action: &'static str,
        /// The file.
        path: PathBuf,
        /// What the system said.
        source: std::io::Error,
    },
    /// The file is not what it should be.
    #[error("{path:?} is not a valid safetensors file: {reason}")]
    Damaged {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// One tensor is missing or cannot be converted.
    #[error("tensor {name:?} of {path:?} {problem}")]
    Tensor {
        /// The file.
        path: PathBuf,
        /// The tensor.
        name: String,
        /// What is wrong, as the end of a sentence.
        problem: String,
    },
    /// The output is there already.
    #[error("{0:?} already exists")]
    Exists(PathBuf),
    /// The output would replace the input.
    #[error("{0:?} is the input, which is never replaced")]
    OutputIsInput(PathBuf),
    /// The device failed.
    #[error(transparent)]
    Compute(#[from] lowbit::Error),
}

impl Error {
    pub(crate) fn io(action: &'static str, path: &Path) -> impl Fn(std::io::Error) -> Self {
        move |source| Self::Io { action, path: path.to_owned(), source }
    }
}
