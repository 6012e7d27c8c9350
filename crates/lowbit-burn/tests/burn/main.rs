//! The plug-in on Flex and on a GPU backend, judged by the conformance suite's reference.

mod apply;
mod attention;
mod errors;
mod modules;
mod ops;
mod qfloat;
mod training;

use burn::prelude::*;
use burn::tensor::DeviceKind;
use lowbit_burn::Scheme;
use lowbit_conformance::Random;
use lowbit_conformance::reference::{Blocks, Product, error_bound};

/// `scripts/test` runs these tests a second time, with Burn's CUDA backend on a simulated sm_90a.
fn on_hopper() -> bool {
    std::env::var_os("LOWBIT_TEST_BURN_CUDA").is_some()
}

fn gpu() -> Device {
    if on_hopper() {
        cfg_select! {
            feature = "cuda" => { return Device::cuda(0); }
            _ => { panic!("this build lacks the cuda feature"); }
        }
    }
    Device::wgpu(DeviceKind::DefaultDevice)
}

fn devices() -> [Device; 2] {
    [Device::flex(), gpu()]
}

fn schemes() -> [Scheme; 8] {
    Scheme::PRESETS.map(|(_, scheme)| scheme)
}

fn random<const D: usize>(shape: [usize; D], seed: u64, device: &Device) -> Tensor<D> {
    let values = Random::new(seed).normals(shape.iter().product());
    Tensor::from_data(TensorData::new(values, shape), device)
}

fn values<const D: usize>(tensor: &Tensor<D>) -> Vec<f32> {
    tensor.to_data().try_to_vec_as().unwrap()
}

/// The reference's values for a tensor that is quantized and dequantized.
fn rounded<const D: usize>(tensor: &Tensor<D>, scheme: Scheme) -> Vec<f32> {
    Blocks::quantize(&values(tensor), &tensor.dims(), scheme).dequantize()
}

/// Checks `actual` against `x · wᵀ + bias` in f64, to the documented bound.
#[track_caller]
fn assert_product(actual: &[f32], x: &[f32], w: &[f32], k: usize, bias: &[f32]) {
    assert_within(error_bound(k, false), actual, x, w, k, bias);
}

#[track_caller]
fn assert_within(bound: f64, actual: &[f32], x: &[f32], w: &[f32], k: usize, bias: &[f32]) {
    let n = w.len() / k;
    assert_eq!(actual.len(), x.len() / k * n);
    for (i, &actual) in actual.iter().enumerate() {
        let Product { sum, magnitude } = Product::of(&x[i / n * k..][..k], &w[i % n * k..][..k]);
        let bias = f64::from(bias.get(i % n).copied().unwrap_or(0.0));
        let (error, expected) = ((f64::from(actual) - sum - bias).abs(), sum + bias);
        let bound = bound * (magnitude + bias.abs());
        assert!(error <= bound, "value {i} is {actual}, not {expected}");
    }
}

#[track_caller]
fn assert_refused<T>(result: Result<T, impl ToString>, causes: &[&str]) {
    let message = result.err().expect("it should be refused").to_string();
    assert!(causes.iter().all(|cause| message.contains(cause)), "{message}");
    assert!(!message.contains('\n'), "{message}");
}
