//! Tiles: matrices that the units of a cube hold together, and their products.
//!
//! A kernel copies a tile of a view to shared memory, which gives a [`Staged`] operand. [`mma()`]
//! multiplies two of those into a [`Tile`] of f32 values in registers, on the chip's matrix
//! instruction if it has one. Which unit holds which value differs between chips, and a kernel never
//! needs to know.
//!
//! A large product is faster through a [`Pipeline`], which keeps codes packed in shared memory and
//! loads several steps ahead. An [`Epilogue`] turns the sums of either kind into outputs.
//!
//! These functions hold barriers, so every unit of the cube must reach each call.

mod epilogue;
mod loader;
mod pipeline;
mod product;
mod registers;
mod request;
pub mod ring;
mod shares;
mod staged;
mod store;
mod tiling;
mod work;

pub use epilogue::*;
pub use loader::{Loader, LoaderExpand, NO_ROW};
pub use pipeline::*;
pub use product::{mma, mma_into, mma_tile_into};
pub use registers::{Index, Tile, TileExpand};
pub use request::*;
pub use staged::{Staged, StagedExpand};
pub use tiling::{TileShape, Tiling, TilingError};
pub use work::*;
