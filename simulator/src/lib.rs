//! Simulated NVIDIA and AMD chips, for running real CUDA and HIP builds with no card.
//!
//! The shared library stands in for `libcuda`, `libamdhip64` and `libhiprtc`. A [`Simulation`] makes
//! a program load it. `docs/simulator.md` is the guide.
//!
//! | Module | Its job |
//! |---|---|
//! | `driver` | the vendors' C interfaces |
//! | `device` | what a driver keeps: memory, modules, streams and graphs |
//! | `ptx` | reading PTX text into kernels |
//! | `instructions` | what each instruction does |
//! | `machine` | running a thread block, and finding its races and deadlocks |
//!
//! Nothing here comes from lowbit's own crates, so that a mistake there is not repeated here.

mod chip;
mod device;
mod driver;
mod fault;
mod float;
mod instructions;
mod journal;
mod machine;
mod memory;
mod ptx;
mod settings;
mod simulation;
mod tensor_map;
#[cfg(test)]
mod tests;

pub use chip::{Chip, UnknownChip};
pub use settings::Settings;
pub use simulation::Simulation;
