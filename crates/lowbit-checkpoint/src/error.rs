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
    #[error("{path:?} is not a valid {kind}: {reason}")]
    Damaged {
        /// The file.
        path: PathBuf,
        /// What it should be.
        kind: &'static str,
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
    /// The checkpoint as a whole cannot be read or converted as asked.
    #[error("{path:?} {problem}")]
    Unsupported {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong, as the end of a sentence.
        problem: String,
    },
    /// A quantized model would not run, or not be right, where it was asked to.
    #[error("{path:?} cannot be quantized as asked: {cause}")]
    Unloadable {
        /// The input.
        path: PathBuf,
        /// What would go wrong.
        cause: String,
        /// Similar options that work.
        alternatives: Vec<crate::QuantizeOptions>,
    },
    /// A pattern for tensors' names is malformed, or matches none.
    #[error("the pattern {pattern:?} {problem}")]
    Pattern {
        /// The pattern.
        pattern: String,
        /// What is wrong, as the end of a sentence.
        problem: String,
    },
    /// The output is there already.
    #[error("{0:?} already exists")]
    Exists(PathBuf),
    /// The output is the input, holds part of it, or lies inside it.
    #[error("{0:?} is the input or overlaps it, and the input is never changed")]
    OutputIsInput(PathBuf),
    /// The device failed.
    #[error(transparent)]
    Compute(#[from] lowbit::Error),
}

impl Error {
    pub(crate) fn io(action: &'static str, path: &Path) -> impl Fn(std::io::Error) -> Self {
        move |source| Self::Io { action, path: path.to_owned(), source }
    }

    pub(crate) fn damaged(kind: &'static str, path: &Path, reason: impl ToString) -> Self {
        // A parser's message may quote the file.
        let escape = |c: char| if c.is_control() { c.escape_default().collect() } else { vec![c] };
        let reason = reason.to_string().chars().flat_map(escape).collect();
        Self::Damaged { path: path.to_owned(), kind, reason }
    }

    pub(crate) fn tensor(path: &Path, name: &str, problem: impl ToString) -> Self {
        Self::Tensor { path: path.to_owned(), name: name.to_owned(), problem: problem.to_string() }
    }

    pub(crate) fn unsupported(path: &Path, problem: impl ToString) -> Self {
        Self::Unsupported { path: path.to_owned(), problem: problem.to_string() }
    }
}
