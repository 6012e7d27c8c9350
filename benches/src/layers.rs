//! The Burn plug-in's layers beside Burn's own, and beside the direct call.

use crate::Result;
use crate::burn_peer::{Burn, floats_of, upload};
use crate::measure::*;
use burn::module::{Module, Param};
use burn::nn::Linear;
use burn::tensor::{DType, Tensor};
use lowbit::{Device, DeviceKind, Matmul, Scheme};
use lowbit_burn::{Fp8Linear, QuantizedLinear, Recipe};

#[derive(clap::Args)]
pub struct Options {
    /// cuda, wgpu or host, which is Burn's Flex
    #[arg(long, default_value = "wgpu")]
    device: String,
    /// N and K of the weights [default: 8192 on a GPU, else 2048]
    #[arg(long, num_args = 2, value_names = ["N", "K"])]
    weights: Option<Vec<usize>>,
    /// The values of M [default: 1 and 64, and 16 and N on a GPU]
    #[arg(long, num_args = 1..)]
    rows: Option<Vec<usize>>,
}

struct Bench {
    device: Device,
    burn: Burn,
    shape: [usize; 2],
    values: Vec<f32>,
    /// bf16 on a vendor's own runtime, and else f32.
    dtype: DType,
}

pub fn run(options: &Options) -> Result {
    let device = Device::parse(&options.device)?;
    let hardware = device.info().kind == DeviceKind::Gpu;
    let side = if hardware { 8192 } else { 2048 };
    let shape = options.weights.as_ref().map_or([side; 2], |sizes| [sizes[0], sizes[1]]);
    let values = weights(shape[0] * shape[1], 1);
    let native = device.info().target.is_some_and(|target| target.is_native());
    let dtype = if native { DType::BF16 } else { DType::F32 };
    let bench = Bench { burn: Burn::new(&device, &values, shape)?, device, shape, values, dtype };

    header(&format!("Burn on {} ({}), weights {shape:?}", bench.device, bench.device.info().model));
    let default = if hardware { vec![1, 16, 64, shape[0]] } else { vec![1, 64] };
    options.rows.as_ref().unwrap_or(&default).iter().try_for_each(|&m| bench.inference(m))?;
    bench.training(if hardware { shape[0] } else { 256 })?;
    bench.memory()
}

impl Bench {
    fn is_native(&self) -> bool {
        self.dtype == DType::BF16
    }

    fn linear(&self, device: &burn::tensor::Device) -> Linear {
        let [n, k] = self.shape;
        let by_input: Vec<_> = (0..n * k).map(|i| self.values[i % n * k + i / n]).collect();
        let weight = upload(&by_input, [k, n], device).cast(self.dtype);
        Linear { weight: Param::from_tensor(weight), bias: None }
    }

    fn time<T>(&self, mut call: impl FnMut() -> T) -> Result<f64> {
        time(|| Ok(call()), || Ok(self.burn.device.sync()?))
    }

    fn inference(&self, m: usize) -> Result {
        let (host, k) = (Device::host(), self.shape[1]);
        let values = weights(m * k, 2);
        let (x, w) = (host.tensor(&values, [m, k])?, host.tensor(&self.values, self.shape)?);
        let (linear, input) =
            (self.linear(&self.burn.device), upload(&values, [m, k], &self.burn.device));
        let (input, exact) = (input.cast(self.dtype), floats(&x.matmul(&w)?)?);
        check(relative_error(&floats_of(linear.forward(input.clone()))?, &exact) < 0.01, "Linear")?;
        let plain = ("Burn Linear".to_owned(), self.time(|| linear.forward(input.clone()))?);
        let (others, quantized) = self.burn.products(&values, &exact);
        let peer = fastest([plain].into_iter().chain(others).chain(quantized));

        let wide = if self.is_native() { lowbit::DType::BF16 } else { lowbit::DType::F32 };
        let direct = x.cast(wide)?.to_device(&self.device)?;
        for scheme in [Scheme::FP8_ROW, Scheme::MXFP4, Scheme::NVFP4] {
            let (work, fp8) = (format!("M = {m}, {scheme}"), scheme == Scheme::FP8_ROW);
            let mut layer = QuantizedLinear::from_linear(&linear, scheme)?;
            layer.activations = (self.is_native() && fp8 && m > 64).then_some(scheme);
            let w = w.quantize(scheme)?.to_device(&self.device)?;
            let call = || match layer.activations {
                Some(scheme) => Matmul::new(&direct.quantize(scheme)?, &w).output(wide).run(),
                None => Matmul::new(&direct, &w).output(wide).run(),
            };
            let actual = floats_of(layer.forward(input.clone()))?;
            check(actual == floats(&call()?)? && relative_error(&actual, &exact) < 0.2, &work)?;
            let target = match (self.is_native(), fp8) {
                (false, _) => self.device.client().map(|_| 2.0),
                (true, true) => (m >= 8192).then_some(1.5),
                (true, false) => (m <= 16).then_some(2.5),
            };
            // The two take turns, as the machine's speed drifts by more than their difference.
            let mut best = [f64::MAX; 2];
            for _ in 0..3 {
                best[0] = best[0].min(self.time(|| layer.forward(input.clone()))?);
                best[1] = best[1].min(time(|| Ok(call()?), || Ok(self.device.sync()?))?);
            }
            row(&work, best[0], peer.as_ref(), target);
            row(&work, best[0], Some(&("the direct call".into(), best[1])), Some(0.91));
        }
        Ok(())
    }

    fn training(&self, m: usize) -> Result {
        let (device, [n, k]) = (self.burn.device.clone().autodiff(), self.shape);
        let x =
            upload(&weights(m * k, 3), [m, k], &device).cast(self.dtype).detach().require_grad();
        let dy = upload(&weights(m * n, 4), [m, n], &device).cast(self.dtype);
        let linear = self.linear(&device).train();
        let step = |y: Tensor<2>| {
            let grads = (y * dy.clone()).sum().backward();
            [x.grad(&grads), linear.weight.grad(&grads)].map(|grad| grad.expect("it is tracked"))
        };
        let read =
            |[dx, dw]: [Tensor<2>; 2]| Ok::<_, crate::Error>([floats_of(dx)?, floats_of(dw)?]);
        let exact = read(step(linear.forward(x.clone())))?;
        let peer = ("Burn Linear".to_owned(), self.time(|| step(linear.forward(x.clone())))?);
        let recipes = [
            ("tensor", Recipe::tensor()),
            ("row", Recipe::row()),
            ("block", Recipe::block()),
            ("mx", Recipe::mx()),
        ];
        for (name, recipe) in recipes {
            let work = format!("training step, M = {m}, {name}");
            let layer = Fp8Linear::new(linear.clone(), recipe);
            let actual = read(step(layer.forward(x.clone())))?;
            check(actual.iter().zip(&exact).all(|(a, e)| relative_error(a, e) < 0.1), &work)?;
            let ours = self.time(|| step(layer.forward(x.clone())))?;
            row(&work, ours, Some(&peer), self.is_native().then_some(1.3));
        }
        Ok(())
    }

    /// What a layer holds of the device's memory pool, beside its packed size.
    fn memory(&self) -> Result {
        let device = &self.burn.device;
        let used = || Ok::<_, crate::Error>(device.sync().map(|()| device.memory_pool_usage())?);
        let (linear, w) = (self.linear(device), Device::host().tensor(&self.values, self.shape)?);
        println!();
        for (name, scheme) in Scheme::PRESETS {
            let (before, layer) = (used()?, QuantizedLinear::from_linear(&linear, scheme)?);
            let held =
                used()?.zip(before).map_or(layer.weight.size_bytes() as u64, |(after, before)| {
                    after.bytes_in_use.saturating_sub(before.bytes_in_use)
                });
            let ratio = held as f64 / w.quantize(scheme)?.size_bytes() as f64;
            println!("{name} weights hold {held} bytes, {ratio:.3}× their packed size");
        }
        Ok(())
    }
}
