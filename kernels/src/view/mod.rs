//! A kernel's view of a tensor: rows of values, whatever their format, strides and scales.
//!
//! The last axis is the columns, and all the others together are the rows. Values are read and
//! written as f32. Outside the tensor, reads give zero and writes are dropped.

mod input;
mod integers;
mod read;
mod run;
mod scales;
mod typed;
mod values;
mod words;
mod write;

pub use input::*;
pub use integers::*;
pub use read::*;
pub use run::{Run, RunExpand};
pub use scales::*;
pub use typed::{Typed, View, ViewMut};
pub use values::{Float, Values, ValuesExpand};
pub use words::{Width, Words, WordsArg, WordsExpand};
pub use write::*;
