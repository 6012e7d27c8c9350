//! Quantized checkpoints in and out of lowbit tensors.
//!
//! A [`Checkpoint`] is a safetensors file, a GGUF file or a model folder. It is read through memory
//! maps and converted in pieces, so it need not fit in memory or in one device buffer. An output
//! appears whole or not at all.

mod architecture;
mod calibration;
mod cast;
mod checkpoint;
mod config;
mod container;
mod dequantize;
mod described;
mod entry;
mod error;
mod folder;
mod layout;
mod output;
mod piece;
mod quantize;
mod read;
mod rewrite;
mod select;
mod weight;
mod writer;

pub use architecture::{Reason, is_layer};
pub use cast::{CastReport, cast};
pub use checkpoint::Checkpoint;
pub use container::gguf::GgufValue;
pub use dequantize::dequantize;
pub use entry::Entry;
pub use error::{Error, Result};
pub use folder::LeftOut;
pub use layout::Layout;
pub use output::{Existing, Output, abandon_outputs};
pub use quantize::{LayerReport, Loader, QuantizeOptions, QuantizeReport, Unquantized, quantize};
pub use rewrite::{Sizes, save};
pub use weight::{Contents, Weight};
pub use writer::Writer;
