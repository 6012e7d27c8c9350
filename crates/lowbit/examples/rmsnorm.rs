//! RMSNorm fused with per-row quantize: each row is read once, and written only as codes.

use lowbit::cubecl::{self, prelude::*};
use lowbit::kernel::{BlockOutput, Fusion, Input};
use lowbit::{Device, E4M3, Element, Quantized, Scheme, Tensor};

#[cube(launch, create_dummy_kernel)]
fn rmsnorm_kernel<E: Element>(
    x: &Input,
    weight: &Input,
    epsilon: f32,
    output: &mut BlockOutput<E>,
) {
    // A block is a whole row, so the team that takes its amax can take its sum too.
    let patch = output.patch();
    let count = comptime![patch.shape.values()];
    let mut values = patch.load(x);
    let weights = patch.load(weight);
    let mut squares = 0.0f32;
    #[unroll]
    for i in 0..count {
        squares += values[i] * values[i];
    }
    let factor = 1.0f32 / f32::sqrt(patch.sum(squares) / x.cols as f32 + epsilon);
    #[unroll]
    for i in 0..count {
        values[i] *= factor * weights[i];
    }
    output.store(&patch, &values);
}

/// `x / rms(x) * weight`, with element `E` and one scale for each row.
pub fn rmsnorm<E: Element>(x: &Tensor, weight: &Tensor, epsilon: f32) -> lowbit::Result<Quantized> {
    let fusion = Fusion::<E>::new(x, Scheme::FP8_ROW)?;
    let (x, weight) = (fusion.input(x)?, fusion.input(weight)?);
    lowbit::launch!(fusion.grid()?, rmsnorm_kernel::<E>, x, weight, epsilon, fusion.output()?)?;
    fusion.finish()
}

/// Runs on the device that the first argument names, or on the first wgpu adapter.
pub fn main() -> lowbit::Result<()> {
    let device = Device::parse(&std::env::args().nth(1).unwrap_or("wgpu".into()))?;
    let x = device.tensor(&[1.0f32, -2.0, 3.0, -4.0], [1, 4])?;
    let result = rmsnorm::<E4M3>(&x, &device.tensor(&[1.0f32; 4], [4])?, 1e-6)?;
    println!("{:?}", result.dequantize(lowbit::DType::F32)?.to_vec::<f32>()?);
    Ok(())
}
