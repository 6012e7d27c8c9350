//! The public interface, as a user meets it.

mod arithmetic;
mod attention;
mod devices;
mod errors;
#[path = "../examples/mod.rs"]
mod examples;
mod layers;
mod load;
mod misuse;
mod ops;
mod own_kernels;
mod packed;
mod planning;
mod ptx;
mod quantized_products;
mod rows;
mod scalars;
mod tensors;
mod views;
mod vocabulary;

use lowbit::Device;

/// The host and a device that runs kernels.
fn devices() -> [Device; 2] {
    [Device::host(), Device::parse("wgpu").unwrap()]
}
