//! What can go wrong.

use lowbit_formats::{DType, SchemeError, UnknownName};

/// The result of a fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Each message is one line.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Shapes do not fit each other, or the data.
    #[error("{0}")]
    Shape(String),
    /// An operation does not take this element type.
    #[error("{role} must be {expected}, not {found}")]
    Type {
        /// What had the type.
        role: &'static str,
        /// What it may be.
        expected: &'static str,
        /// What it was.
        found: DType,
    },
    /// An option has a value that the operation does not take.
    #[error("{0}")]
    Option(String),
    /// A scheme makes no sense.
    #[error(transparent)]
    Scheme(#[from] SchemeError),
    /// Scales do not fit their scheme or their codes.
    #[error("{0}")]
    Scales(String),
    /// A name is not one of the choices.
    #[error(transparent)]
    Name(#[from] UnknownName),
    /// A device that was asked for is not there.
    #[error("device {name:?} is not available: {reason}")]
    NoDevice {
        /// The name asked for.
        name: String,
        /// What is missing.
        reason: String,
    },
    /// Operands live on different devices.
    #[error("operands are on different devices: {0} and {1}")]
    MixedDevices(String, String),
    /// A tensor cannot be written.
    #[error("this tensor cannot be written: {0}")]
    NotWritable(&'static str),
    /// A cache has no room for more rows.
    #[error("a cache with {len} of its {capacity} rows filled has no room for {added} more")]
    Full {
        /// The rows that it has.
        len: usize,
        /// The rows that were to be added.
        added: usize,
        /// The rows that it has room for.
        capacity: usize,
    },
    /// A new value is too large for a scale that earlier rows depend on.
    #[error("{0}")]
    OutOfReach(String),
    /// Operands differ from what an operation was prepared for.
    #[error("{0}")]
    NotPrepared(String),
    /// No kernel that could do the work gives the right answers on this device.
    #[error("no kernel for this passed its self-check on {device}")]
    SelfCheck {
        /// The device's name.
        device: String,
    },
    /// The device cannot do this at all.
    #[error("{device} cannot {action}")]
    Unsupported {
        /// The device's name.
        device: String,
        /// What was asked of it.
        action: String,
    },
    /// A size is past one of the device's limits.
    #[error("{size} {what} is past the limit of {limit} on {device}")]
    TooLarge {
        /// What was counted, such as "bytes in one buffer".
        what: &'static str,
        /// How many there are.
        size: u128,
        /// How many there may be.
        limit: u128,
        /// The device's name.
        device: String,
    },
    /// The device's memory is full. It works again once tensors are dropped.
    #[error("{device} is out of memory")]
    OutOfMemory {
        /// The device's name.
        device: String,
    },
    /// A kernel broke a rule of [`require`](crate::kernel::require()), and so was not compiled.
    #[error("a kernel broke a rule: {0}")]
    Rule(String),
    /// The device or its driver reported a failure.
    #[error("{device} failed: {message}")]
    Device {
        /// The device's name.
        device: String,
        /// What it reported.
        message: String,
    },
}

/// An [`Error::Shape`], from the arguments of `format!`.
macro_rules! shape_error {
    ($($arguments:tt)*) => {
        $crate::error::Error::Shape(format!($($arguments)*))
    };
}

pub(crate) use shape_error;
