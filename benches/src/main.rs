//! lowbit beside its peers, in one run. Every result is checked before it is timed.

mod burn_peer;
mod gpu;
mod host;
mod measure;

use clap::Parser;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Times lowbit beside its peers, and prints Markdown tables.
#[derive(Parser)]
enum Command {
    /// Kernels beside Burn's on the same device, and beside a copy
    Gpu(gpu::Options),
    /// The host backend beside PyTorch, torchao, ml_dtypes and float8
    Host(host::Options),
}

fn main() -> Result {
    match Command::parse() {
        Command::Gpu(options) => gpu::run(&options),
        Command::Host(options) => host::run(&options),
    }
}
