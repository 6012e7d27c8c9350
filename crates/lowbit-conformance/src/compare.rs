//! A layer in every scheme: size, error and speed. `lowbit compare` and the web page both show it.

use crate::check::{Failure, Outcome, ensure};
use crate::random::Random;
use crate::reference::{Product, error_bound, may_be_short};
use lowbit::{Block, DType, Device, Matmul, Operand, Scale, Scheme, Target, Tensor};
use serde::Serialize;
use std::str::FromStr;
use web_time::{Duration, Instant};

/// How many outputs of each product are checked against f64 before it is timed.
const CHECKED: usize = 256;

/// How the activations of a product are held.
#[derive(Clone, Copy, Debug)]
pub enum Activations {
    /// In a float type, unscaled.
    Plain(DType),
    /// In a scheme.
    In(Scheme),
}

impl FromStr for Activations {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let plain = name.parse().map(Self::Plain);
        plain
            .or_else(|_| name.parse().map(Self::In))
            .map_err(|error| format!("{error}, or a format such as bf16"))
    }
}

/// The scheme of activations that go through an FP8 instruction with weights in `scheme`, if any do.
pub fn fp8_partner(scheme: Scheme) -> Option<Scheme> {
    let block = match scheme.block() {
        Block::Tile { cols, .. } => Block::Tile { rows: 1, cols },
        other => other,
    };
    let fits =
        scheme.element().bits() == 8 && matches!(scheme.scale(), Scale::F32 | Scale::PowerOfTwo(_));
    Scheme::new(scheme.element(), block, scheme.scale()).ok().filter(|_| fits)
}

/// `scheme`, in FNUZ if that is the FP8 that `target` converts.
pub fn in_native_fp8(scheme: Scheme, target: Option<Target>) -> Scheme {
    let fnuz = scheme.element_format().to_fnuz();
    let native = target.is_some_and(|target| target.converts(fnuz));
    scheme.with_element(fnuz.into()).ok().filter(|_| native).unwrap_or(scheme)
}

/// One scheme's figures.
#[derive(Clone, Debug, Serialize)]
pub struct Row {
    /// The scheme of the weights, or their type.
    pub scheme: String,
    /// The same, for the activations.
    pub activations: String,
    /// The size of the codes and scales.
    pub bytes: usize,
    /// That size, in bits for each weight.
    pub bits_per_weight: f64,
    /// The weights' relative root-mean-square error, against the unquantized layer.
    pub weight_error: f64,
    /// The same, for the product.
    pub output_error: f64,
    /// The time to quantize.
    pub quantize_ms: Option<f64>,
    /// The time to multiply.
    pub matmul_ms: f64,
    /// The rate of that product.
    pub gflops: f64,
    /// Its kernel and instruction.
    pub path: String,
}

/// A layer and its activations, with their values and their unquantized product on the host.
pub struct Layer {
    weights: Tensor,
    x: Tensor,
    values: Vec<f32>,
    product: Vec<f32>,
}

async fn floats(tensor: &Tensor) -> Outcome<Vec<f32>> {
    Ok(tensor.to_device_async(&Device::host()).await?.cast(DType::F32)?.to_vec()?)
}

fn relative_error(actual: &[f32], expected: &[f32]) -> f64 {
    let squares = actual
        .iter()
        .zip(expected)
        .map(|(&a, &e)| ((f64::from(a) - f64::from(e)).powi(2), f64::from(e).powi(2)));
    let (error, signal) =
        squares.fold((0.0, 0.0), |sums, squares| (sums.0 + squares.0, sums.1 + squares.1));
    if error == 0.0 { 0.0 } else { (error / signal).sqrt() }
}

/// The median time of warm calls, in milliseconds. Fast calls are timed in batches, so that waiting
/// for the device does not dominate.
async fn time<T>(device: &Device, call: impl Fn() -> lowbit::Result<T>) -> Outcome<f64> {
    let batch = async |calls: u32| -> Outcome<Duration> {
        let start = Instant::now();
        (0..calls).try_for_each(|_| call().map(drop))?;
        device.sync_async().await?;
        Ok(start.elapsed() / calls)
    };
    let calls = (0.01 / batch(1).await?.as_secs_f64()).clamp(1.0, 100.0) as u32;
    let mut times = [Duration::ZERO; 5];
    for time in &mut times {
        *time = batch(calls).await?;
    }
    times.sort();
    Ok(times[2].as_secs_f64() * 1e3)
}

impl Layer {
    /// A seeded layer of bf16 on the host, with `side` inputs and outputs.
    pub fn seeded_weights(side: usize) -> Outcome<Tensor> {
        let values: Vec<_> =
            Random::new(0).normals(side * side).iter().map(|it| 0.02 * it).collect();
        Ok(Device::host().tensor(&values, [side; 2])?.cast(DType::BF16)?)
    }

    /// Puts a matrix of the host on `device`, with `m` rows of seeded activations.
    pub async fn new(weights: &Tensor, m: usize, device: &Device) -> Outcome<Self> {
        let (values, k) = (floats(weights).await?, weights.layout().cols());
        ensure!(weights.shape().len() == 2 && m * values.len() > 0, "is not a matrix with values");
        if let Some(place) = values.iter().position(|value| !value.is_finite()) {
            let (value, row, col) = (values[place], place / k, place % k);
            return Err(Failure(format!(
                "has {value} at [{row}, {col}], so its error cannot be measured"
            )));
        }
        let x = Device::host().tensor(&Random::new(1).normals(m * k), [m, k])?.cast(DType::BF16)?;
        Ok(Self {
            product: floats(&x.matmul(weights)?).await?,
            weights: weights.to_device(device)?,
            x: x.to_device(device)?,
            values,
        })
    }

    /// What to measure: the layer as it is, then each preset in the device's own kind of FP8.
    pub fn schemes(&self) -> Vec<Option<Scheme>> {
        let target = self.weights.device().info().target;
        let presets = Scheme::PRESETS.map(|(_, scheme)| Some(in_native_fp8(scheme, target)));
        [None].into_iter().chain(presets).collect()
    }

    /// Measures the layer in a scheme, or as it is.
    pub async fn measure(
        &self,
        scheme: Option<Scheme>,
        activations: Option<Activations>,
    ) -> Outcome<Row> {
        let device = self.weights.device();
        let quantized = scheme.map(|scheme| self.weights.quantize(scheme)).transpose()?;
        let w: Operand = quantized.as_ref().map_or((&self.weights).into(), Into::into);
        let w_values = match &quantized {
            Some(quantized) => floats(&quantized.dequantize(DType::F32)?).await?,
            None => self.values.clone(),
        };

        let takes_fp8 = |scheme: &Scheme| {
            device.info().target.is_some_and(|target| {
                target.mma(scheme.element_format(), scheme.element_format()).is_some()
            })
        };
        let default = scheme
            .and_then(fp8_partner)
            .filter(takes_fp8)
            .map_or(Activations::Plain(DType::BF16), Activations::In);
        let (plain, x_quantized) = match activations.filter(|_| scheme.is_some()).unwrap_or(default)
        {
            Activations::Plain(dtype) => (self.x.cast(dtype)?, None),
            Activations::In(scheme) => {
                let quantized = self.x.quantize(in_native_fp8(scheme, device.info().target))?;
                (quantized.dequantize(DType::F32)?, Some(quantized))
            }
        };
        let matmul = Matmul::new(x_quantized.as_ref().map_or((&plain).into(), Operand::from), w);
        let (path, product) = (matmul.path()?, floats(&matmul.run()?).await?);
        let name = scheme.map_or(self.weights.dtype().to_string(), |scheme| scheme.to_string());
        let held = |quantized: Option<Scheme>, plain: &Tensor| {
            (quantized.map_or(plain.dtype(), Scheme::element), quantized)
        };
        let operands =
            [held(x_quantized.as_ref().map(|x| x.scheme()), &plain), held(scheme, &self.weights)];
        let short_accumulator = may_be_short(device, self.x.shape()[0], operands);
        ensure!(
            self.agrees(&product, &floats(&plain).await?, &w_values, short_accumulator),
            "the {name} product on {device} ({path}) is wrong; `lowbit conform` may say why"
        );

        let bytes = quantized
            .as_ref()
            .map_or(self.weights.size_bytes(), |quantized| quantized.size_bytes());
        let matmul_ms = time(device, || matmul.run()).await?;
        let quantize_ms = match scheme {
            Some(scheme) => Some(time(device, || self.weights.quantize(scheme)).await?),
            None => None,
        };
        Ok(Row {
            scheme: name,
            activations: x_quantized
                .as_ref()
                .map_or(plain.dtype().to_string(), |x| x.scheme().to_string()),
            bytes,
            bits_per_weight: 8.0 * bytes as f64 / self.values.len() as f64,
            weight_error: relative_error(&w_values, &self.values),
            output_error: relative_error(&product, &self.product),
            quantize_ms,
            matmul_ms,
            gflops: 2e-6 * (self.x.shape()[0] * self.values.len()) as f64 / matmul_ms,
            path: path.to_string(),
        })
    }

    /// Whether a sample of outputs is within the documented bound, where that applies.
    fn agrees(&self, product: &[f32], x: &[f32], w: &[f32], short_accumulator: bool) -> bool {
        let (n, k, mut random) = (self.weights.shape()[0], self.weights.shape()[1], Random::new(2));
        (0..CHECKED).map(|_| random.below(product.len())).all(|i| {
            let Product { sum, magnitude } =
                Product::of(&x[i / n * k..][..k], &w[i % n * k..][..k]);
            !(1e-30..1e30).contains(&magnitude)
                || (f64::from(product[i]) - sum).abs()
                    <= error_bound(k, short_accumulator) * magnitude
        })
    }
}
