//! Safetensors files in and out of lowbit tensors.
//!
//! Files are read through memory maps and written in pieces, so neither has to fit in memory or in
//! one device buffer. An output appears whole or not at all.

mod cast;
mod error;
mod read;
mod write;

pub use cast::{CastOptions, CastReport, cast};
pub use error::{Error, Result};
pub use read::{Entry, SafetensorsFile};
pub use write::Existing;
