//! `lowbit compare`.

use crate::devices::Description;
use crate::emit::{Activations, fp8_partner, in_native_fp8};
use crate::output::{driver_hints, print, print_json, printable, progress, size, table};
use crate::{Common, Result};
use lowbit::{DType, Device, Matmul, Operand, Scheme, Tensor};
use lowbit_checkpoint::{Checkpoint, Entry, is_layer};
use lowbit_conformance::Random;
use lowbit_conformance::reference::{Product, error_bound};
use serde::Serialize;
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// The side of the built-in layer.
const BUILT_IN: usize = 2048;
/// How many outputs of each product are checked against f64 before it is timed.
const CHECKED: usize = 256;

#[derive(clap::Args)]
pub struct Options {
    /// A safetensors file, a GGUF file or a model folder [default: a seeded 2048×2048 layer]
    #[arg(value_name = "IN")]
    input: Option<PathBuf>,
    /// The matrix to take [default: the largest that is not an embedding or the output head]
    #[arg(long, value_name = "NAME", requires = "input")]
    weight: Option<String>,
    /// The rows of activations, M
    #[arg(long, default_value = "64")]
    rows: NonZeroU16,
    /// A scheme or a type for the activations [default: FP8 where an instruction takes it, else bf16]
    #[arg(long)]
    activations: Option<Activations>,
    #[command(flatten)]
    common: Common,
}

#[derive(Serialize)]
struct Row {
    scheme: String,
    activations: String,
    bytes: usize,
    bits_per_weight: f64,
    /// Relative root-mean-square errors, against the unquantized layer.
    weight_error: f64,
    output_error: f64,
    quantize_ms: Option<f64>,
    matmul_ms: f64,
    gflops: f64,
    path: String,
}

#[derive(Serialize)]
struct Report {
    device: Description,
    layer: String,
    m: usize,
    n: usize,
    k: usize,
    rows: Vec<Row>,
    hints: Vec<String>,
}

/// A layer and its activations, with their values and their unquantized product on the host.
struct Layer {
    weights: Tensor,
    x: Tensor,
    values: Vec<f32>,
    product: Vec<f32>,
}

fn floats(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(tensor.to_device(&Device::host())?.cast(DType::F32)?.to_vec()?)
}

fn is_matrix(entry: &Entry) -> bool {
    entry.is_float() && entry.shape.len() == 2 && !entry.is_empty()
}

/// The layer's name, and its weights on the host.
fn load(options: &Options) -> Result<(String, Tensor)> {
    let Some(path) = &options.input else {
        let values: Vec<_> =
            Random::new(0).normals(BUILT_IN * BUILT_IN).iter().map(|value| 0.02 * value).collect();
        return Ok((
            "built-in".into(),
            Device::host().tensor(&values, [BUILT_IN; 2])?.cast(DType::BF16)?,
        ));
    };
    let file = Checkpoint::open(path)?;
    let contents = file.contents()?;
    let weights = contents.weights.iter().filter(|weight| weight.shape.len() == 2);
    let matrices = contents.plain.iter().filter(|entry| is_matrix(entry));
    let best = weights
        .map(|weight| (&*weight.name, weight.shape[0] * weight.shape[1]))
        .chain(matrices.map(|entry| (entry.name, entry.len())))
        .min_by_key(|&(name, len)| (!is_layer(name), std::cmp::Reverse(len), name));
    let name = options.weight.as_deref().or(best.map(|(name, _)| name));
    let name = name.ok_or_else(|| format!("{path:?} holds no float matrix"))?;
    if let Some(weight) = contents.weight(name).ok().filter(|weight| weight.shape.len() == 2) {
        return Ok((name.into(), weight.load(&Device::host())?.dequantize(DType::F32)?));
    }
    let entry = file.entry(name)?;
    if !is_matrix(&entry) {
        return Err(format!(
            "tensor {:?} of {path:?} is not a float matrix with values: its shape is {:?}",
            entry.name, entry.shape
        )
        .into());
    }
    Ok((name.into(), entry.load(&Device::host())?))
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
fn time<T>(device: &Device, call: impl Fn() -> lowbit::Result<T>) -> Result<f64> {
    let batch = |calls: u32| -> Result<Duration> {
        let start = Instant::now();
        (0..calls).try_for_each(|_| call().map(drop))?;
        device.sync()?;
        Ok(start.elapsed() / calls)
    };
    let calls = (0.01 / batch(1)?.as_secs_f64()).clamp(1.0, 100.0) as u32;
    let mut times = (0..5).map(|_| batch(calls)).collect::<Result<Vec<_>>>()?;
    times.sort();
    Ok(times[2].as_secs_f64() * 1e3)
}

impl Layer {
    /// Measures the layer in a scheme, or as it is.
    fn measure(&self, scheme: Option<Scheme>, activations: Option<Activations>) -> Result<Row> {
        let device = self.weights.device();
        let quantized = scheme.map(|scheme| self.weights.quantize(scheme)).transpose()?;
        let w: Operand = quantized.as_ref().map_or((&self.weights).into(), Into::into);
        let w_values = quantized.as_ref().map_or(Ok(self.values.clone()), |quantized| {
            floats(&quantized.dequantize(DType::F32)?)
        })?;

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
        let (path, product) = (matmul.path()?, floats(&matmul.run()?)?);
        let name = scheme.map_or(self.weights.dtype().to_string(), |scheme| scheme.to_string());
        if !self.agrees(&product, &floats(&plain)?, &w_values, path.short_accumulator) {
            return Err(format!(
                "the {name} product on {device} ({path}) is wrong; `lowbit conform` may say why"
            )
            .into());
        }

        let bytes = quantized
            .as_ref()
            .map_or(self.weights.size_bytes(), |quantized| quantized.size_bytes());
        let matmul_ms = time(device, || matmul.run())?;
        Ok(Row {
            scheme: name,
            activations: x_quantized
                .as_ref()
                .map_or(plain.dtype().to_string(), |x| x.scheme().to_string()),
            bytes,
            bits_per_weight: 8.0 * bytes as f64 / self.values.len() as f64,
            weight_error: relative_error(&w_values, &self.values),
            output_error: relative_error(&product, &self.product),
            quantize_ms: scheme
                .map(|scheme| time(device, || self.weights.quantize(scheme)))
                .transpose()?,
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

pub fn run(options: &Options) -> Result {
    let (name, weights) = load(options)?;
    let device = options.common.device()?;
    let (m, n, k) = (usize::from(options.rows.get()), weights.shape()[0], weights.shape()[1]);
    let values = floats(&weights)?;
    if let Some(place) = values.iter().position(|value| !value.is_finite()) {
        return Err(format!(
            "tensor {name:?} has {} at [{}, {}], so its error cannot be measured",
            values[place],
            place / k,
            place % k
        )
        .into());
    }
    let x = Device::host().tensor(&Random::new(1).normals(m * k), [m, k])?.cast(DType::BF16)?;
    let layer = Layer {
        product: floats(&x.matmul(&weights)?)?,
        weights: weights.to_device(&device)?,
        x: x.to_device(&device)?,
        values,
    };

    let schemes =
        Scheme::PRESETS.map(|(_, scheme)| Some(in_native_fp8(scheme, device.info().target)));
    let bar = progress(1 + schemes.len() as u64);
    let rows = bar
        .wrap_iter([None].into_iter().chain(schemes))
        .map(|scheme| layer.measure(scheme, options.activations));
    let rows = rows.collect::<Result<Vec<_>>>()?;
    drop(bar);

    let report = Report {
        device: Description::of(&device),
        layer: name,
        m,
        n,
        k,
        rows,
        hints: driver_hints("compare"),
    };
    if options.common.json { print_json(&report) } else { show(&report) }
}

fn show(report: &Report) -> Result {
    let Report { m, n, k, .. } = report;
    print(format!("device  {}", report.device.headline()))?;
    print(format!(
        "layer   {} [{n}, {k}], times {m} rows of random activations\n",
        printable(&report.layer)
    ))?;
    let header = [
        "weights",
        "activations",
        ">size",
        ">bits",
        ">weight error",
        ">output error",
        ">quantize",
        ">matmul",
        ">GFLOP/s",
        "path",
    ];
    let cells = |row: &Row| {
        vec![
            row.scheme.clone(),
            row.activations.clone(),
            size(row.bytes as u64),
            format!("{:.2}", row.bits_per_weight),
            format!("{:.2}%", 100.0 * row.weight_error),
            format!("{:.2}%", 100.0 * row.output_error),
            row.quantize_ms.map_or("-".into(), |ms| format!("{ms:.3} ms")),
            format!("{:.3} ms", row.matmul_ms),
            format!("{:.1}", row.gflops),
            row.path.clone(),
        ]
    };
    print(table(&header, report.rows.iter().map(cells)))?;
    report.hints.iter().try_for_each(print)
}
