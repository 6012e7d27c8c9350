//! A kernel's view of a tensor: rows of values, whatever their format, strides and scales.
//!
//! The last axis is the columns, and all the others together are the rows. Values are read and
//! written as f32. Outside the tensor, reads give zero and writes are dropped.

mod integers;
mod read;
mod run;
mod typed;
mod values;
mod write;

pub use integers::*;
pub use read::*;
pub use run::{Run, RunExpand};
pub use typed::{Typed, View, ViewMut};
pub use values::{Float, Values, ValuesExpand};
pub use write::*;
