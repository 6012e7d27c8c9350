//! `lowbit compare`.

use crate::output::{driver_hints, print, print_json, printable, progress, size, table};
use crate::{Common, Result};
use lowbit::cubecl::future::block_on;
use lowbit::{DType, Device, Tensor};
use lowbit_checkpoint::{Checkpoint, Entry, is_layer};
use lowbit_conformance::Description;
use lowbit_conformance::compare::{Activations, Layer, Row};
use serde::Serialize;
use std::num::NonZeroU16;
use std::path::PathBuf;

/// The side of the built-in layer.
const BUILT_IN: usize = 2048;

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
struct Report {
    device: Description,
    layer: String,
    m: usize,
    n: usize,
    k: usize,
    rows: Vec<Row>,
    hints: Vec<String>,
}

fn is_matrix(entry: &Entry) -> bool {
    entry.is_float() && entry.shape.len() == 2 && !entry.is_empty()
}

/// The layer's name, and its weights on the host.
fn load(options: &Options) -> Result<(String, Tensor)> {
    let Some(path) = &options.input else {
        return Ok(("built-in".into(), Layer::seeded_weights(BUILT_IN)?));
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

pub fn run(options: &Options) -> Result {
    let (name, weights) = load(options)?;
    let device = options.common.device()?;
    let (m, n, k) = (usize::from(options.rows.get()), weights.shape()[0], weights.shape()[1]);
    let layer = block_on(Layer::new(&weights, m, &device))
        .map_err(|failure| format!("tensor {name:?} {failure}"))?;
    let bar = progress(layer.schemes().len() as u64);
    let measure = |scheme| block_on(layer.measure(scheme, options.activations));
    let rows = bar.wrap_iter(layer.schemes().into_iter()).map(measure).collect::<Result<_, _>>()?;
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
    print(format!("device  {}", printable(&report.device.to_string())))?;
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
