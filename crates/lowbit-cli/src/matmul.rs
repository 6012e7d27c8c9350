//! `lowbit matmul`.

use crate::files::{Destination, INPUT_HELP};
use crate::output::{print, print_json};
use crate::{Common, Result};
use lowbit::{DType, Matmul, Operand};
use lowbit_checkpoint::Checkpoint;
use lowbit_conformance::compare::Activations;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Options {
    #[arg(value_name = "IN", help = INPUT_HELP)]
    input: PathBuf,
    /// A safetensors file with a tensor x, of shape [..., K]
    #[arg(value_name = "X")]
    x: PathBuf,
    #[command(flatten)]
    destination: Destination,
    /// The quantized weight, of shape [N, K], by the name that `inspect` shows
    #[arg(long, value_name = "NAME")]
    weight: String,
    /// A scheme or a type for x [default: as it is stored]
    #[arg(long)]
    activations: Option<Activations>,
    #[command(flatten)]
    common: Common,
}

pub fn run(options: &Options) -> Result {
    let (input, x_file) = (Checkpoint::open(&options.input)?, Checkpoint::open(&options.x)?);
    let (contents, device) = (input.contents()?, options.common.device()?);
    let weight = contents.weight(&options.weight)?.load(&device)?;
    let x = match x_file.contents()?.weight("x") {
        Ok(x) => x.load(&device)?.dequantize(DType::F32)?,
        Err(_) => x_file.entry("x")?.load(&device)?,
    };
    let (x, quantized) = match options.activations {
        Some(Activations::Plain(dtype)) => (x.cast(dtype)?, None),
        Some(Activations::In(scheme)) => (x.clone(), Some(x.quantize(scheme)?)),
        None => (x, None),
    };
    let matmul = Matmul::new(quantized.as_ref().map_or((&x).into(), Operand::from), &weight);
    let (path, y) = (matmul.path()?, matmul.run()?);
    options
        .destination
        .write(|output| lowbit_checkpoint::save("y", &y, output, &[&input, &x_file]))?;
    if options.common.json {
        return print_json(&serde_json::json!({
            "device": device.to_string(),
            "scheme": weight.scheme().to_string(),
            "shape": y.shape(),
            "path": path.to_string(),
        }));
    }
    print(format!("Wrote y {:?} from {} weights on {device} ({path})", y.shape(), weight.scheme()))
}
