//! Defining operations, preparing them and running them.

mod allocate;
pub(crate) mod arguments;
mod device;
mod launcher;
pub(crate) mod mirror;
mod op;
pub(crate) mod self_check;
mod views;

pub(crate) use arguments::Access;
pub use launcher::{Grid, Launcher};
pub use op::{Io, Op, Prepared};
pub use views::Writing;
