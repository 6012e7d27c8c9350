//! SwiGLU fused with quantize: `silu(gate) * up` goes to memory only as codes.

use lowbit::cubecl::{self, prelude::*};
use lowbit::kernel::{BlockOutput, Fusion, Input};
use lowbit::{Device, E2M1, Element, Quantized, Scheme, Tensor};

#[cube(launch, create_dummy_kernel)]
fn swiglu_kernel<E: Element>(gate: &Input, up: &Input, output: &mut BlockOutput<E>) {
    let patch = output.patch();
    let mut values = patch.load(gate);
    let ups = patch.load(up);
    #[unroll]
    for i in 0..comptime![patch.shape.values()] {
        values[i] = values[i] / (1.0f32 + f32::exp(-values[i])) * ups[i];
    }
    output.store(&patch, &values);
}

/// `silu(gate) * up`, in the blocks of `scheme` with element `E`.
pub fn swiglu<E: Element>(gate: &Tensor, up: &Tensor, scheme: Scheme) -> lowbit::Result<Quantized> {
    let fusion = Fusion::<E>::new(gate, scheme)?;
    let (gate, up) = (fusion.input(gate)?, fusion.input(up)?);
    lowbit::launch!(fusion.grid()?, swiglu_kernel::<E>, gate, up, fusion.output()?)?;
    fusion.finish()
}

/// Runs on the device that the first argument names, or on the first wgpu adapter.
pub fn main() -> lowbit::Result<()> {
    let device = Device::parse(&std::env::args().nth(1).unwrap_or("wgpu".into()))?;
    let gate: Vec<f32> = (0..32).map(|i| i as f32 / 8.0 - 1.0).collect();
    let gate = device.tensor(&gate, [1, 32])?;
    let up = device.tensor(&[2.0f32; 32], [1, 32])?;
    let result = swiglu::<E2M1>(&gate, &up, Scheme::MXFP4)?;
    println!("{:?}", result.codes().to_vec::<E2M1>()?);
    Ok(())
}
