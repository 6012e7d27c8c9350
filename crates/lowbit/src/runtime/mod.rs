//! Defining operations, preparing them and running them.

mod allocate;
pub(crate) mod arguments;
mod device;
mod launcher;
mod mirror;
mod op;
mod prepared;
pub(crate) mod self_check;
mod views;

pub(crate) use arguments::Access;
pub use launcher::{Grid, Launcher};
pub(crate) use op::Runs;
pub use op::{Io, Op};
pub use prepared::Prepared;
pub use views::Writing;
pub(crate) use views::run_len;
