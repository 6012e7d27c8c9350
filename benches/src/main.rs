//! lowbit beside its peers, in one run. Every result is checked before it is timed.

mod attention;
mod burn_peer;
mod calls;
mod corners;
mod gpu;
mod host;
mod layers;
mod measure;
mod products;
mod sweep;

use clap::Parser;

type Error = Box<dyn std::error::Error>;
type Result<T = ()> = std::result::Result<T, Error>;

/// Times lowbit beside its peers, and prints Markdown tables.
#[derive(Parser)]
enum Command {
    /// Kernels beside Burn's on the same device, and beside a copy
    Gpu(gpu::Options),
    /// The host backend beside PyTorch, torchao, ml_dtypes and float8
    Host(host::Options),
    /// The Burn plug-in's layers beside Burn's own, and beside the direct call
    Layers(layers::Options),
    /// Every operation and scheme on awkward shapes, through each interface
    Corners(corners::Options),
    /// A prepared call's cost to its caller, beside a bare CubeCL launch
    Calls(calls::Options),
    /// Products of real layers on a GPU, beside PyTorch
    Products(products::Options),
    /// Attention over quantized caches, beside Burn, PyTorch and a copy
    Attention(attention::Options),
    /// `products` in many configurations, each under a time limit
    Sweep(sweep::Options),
}

fn main() -> Result {
    match Command::parse() {
        Command::Gpu(options) => gpu::run(&options),
        Command::Host(options) => host::run(&options),
        Command::Layers(options) => layers::run(&options),
        Command::Corners(options) => corners::run(&options),
        Command::Calls(options) => calls::run(&options),
        Command::Products(options) => products::run(&options),
        Command::Attention(options) => attention::run(&options),
        Command::Sweep(options) => sweep::run(&options),
    }
}
