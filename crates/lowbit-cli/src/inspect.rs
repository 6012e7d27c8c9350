//! `lowbit inspect`.

use crate::Result;
use crate::files::INPUT_HELP;
use crate::output::{print, print_json, size, table};
use lowbit_checkpoint::Checkpoint;
use serde::Serialize;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Options {
    #[arg(value_name = "IN", help = INPUT_HELP)]
    input: PathBuf,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row<'a> {
    name: &'a str,
    shape: &'a [usize],
    /// The scheme, or else the stored type.
    scheme: String,
    quantized: bool,
    bytes: usize,
    bits_per_weight: f64,
}

fn bits_each(bytes: usize, values: f64) -> f64 {
    if values == 0.0 { 0.0 } else { 8.0 * bytes as f64 / values }
}

fn count(shape: &[usize]) -> f64 {
    shape.iter().map(|&size| size as f64).product()
}

pub fn run(options: &Options) -> Result {
    let input = Checkpoint::open(&options.input)?;
    let contents = input.contents()?;
    let weights = contents.weights.iter();
    let weights =
        weights.map(|it| (&*it.name, &*it.shape, it.scheme.to_string(), true, it.size_bytes()));
    let plain =
        contents.plain.iter().map(|it| (it.name, it.shape, it.type_name(), false, it.size_bytes()));
    let row = |(name, shape, scheme, quantized, bytes)| Row {
        name,
        shape,
        scheme,
        quantized,
        bytes,
        bits_per_weight: bits_each(bytes, count(shape)),
    };
    let mut rows: Vec<_> = weights.chain(plain).map(row).collect();
    rows.sort_by_key(|row| row.name);
    let bytes: usize = rows.iter().map(|row| row.bytes).sum();
    let bits = bits_each(bytes, rows.iter().map(|row| count(row.shape)).sum());
    if options.json {
        return print_json(
            &serde_json::json!({"tensors": rows, "bytes": bytes, "bits_per_weight": bits}),
        );
    }
    let cells = |row: &Row| {
        let (shape, bits) = (format!("{:?}", row.shape), format!("{:.2}", row.bits_per_weight));
        vec![row.name.to_owned(), row.scheme.clone(), shape, size(row.bytes as u64), bits]
    };
    print(table(
        &["Tensor", "Scheme", "Shape", ">Size", ">Bits per weight"],
        rows.iter().map(cells),
    ))?;
    let (tensors, quantized, size) = (rows.len(), contents.weights.len(), size(bytes as u64));
    print(format!(
        "\n{tensors} tensors, {quantized} of them quantized: {size}, {bits:.2} bits per weight"
    ))
}
