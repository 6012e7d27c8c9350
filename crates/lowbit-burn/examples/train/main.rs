//! Trains a small transformer on a text, in f32 and in FP8, from the same weights and batches.
//!
//! ```sh
//! cargo run --release -p lowbit-burn --example train -- book.txt > losses.csv
//! ```

#[path = "../common/mod.rs"]
mod common;
mod model;

use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::*;
use burn::tensor::activation::log_softmax;
use clap::{Parser, ValueEnum};
use common::Result;
use lowbit_burn::Recipe;
use model::{CONTEXT, Transformer};
use std::path::PathBuf;

const BATCH: usize = 16;
const REPORTS: usize = 20;
const RATE: f64 = 3e-3;

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Scaling {
    Tensor,
    Row,
    Block,
    Mx,
}

/// Trains in f32 and in FP8, and prints the loss on held-out text as CSV, in nats for each byte.
#[derive(Parser)]
struct Options {
    /// A text of 100 kB or so. Its last tenth is held out
    text: PathBuf,
    /// The FP8 recipes to train with
    #[arg(long, value_delimiter = ',', default_value = "tensor")]
    recipes: Vec<Scaling>,
    /// The steps of each run
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    steps: u32,
    /// cuda, hip, wgpu or host [default: the best there is]
    #[arg(long)]
    device: Option<String>,
}

/// The mean loss over the windows of `text` that the numbers in `picks` choose.
fn loss(
    model: &Transformer,
    text: &[u8],
    picks: std::ops::Range<usize>,
    device: &Device,
) -> Tensor<1> {
    // Multiples of the golden ratio spread evenly.
    let start = |pick: usize| {
        ((pick as f64 * 0.618_033_988_749_895).fract() * (text.len() - CONTEXT) as f64) as usize
    };
    let [bytes, next] = [0, 1].map(|shift| {
        let windows = picks.clone().flat_map(|pick| &text[start(pick) + shift..][..CONTEXT]);
        let values: Vec<_> = windows.map(|&byte| i32::from(byte)).collect();
        Tensor::<2, Int>::from_data(TensorData::new(values, [picks.len(), CONTEXT]), device)
    });
    -log_softmax(model.forward(bytes), 2).gather(2, next.unsqueeze_dim(2)).mean()
}

/// Trains, and gives the last held-out loss.
fn train(
    name: &str,
    mut model: Transformer,
    text: [&[u8]; 2],
    steps: usize,
    device: &Device,
) -> f32 {
    let (mut optimizer, mut last) = (AdamWConfig::new().init(), f32::NAN);
    for step in 1..=steps {
        let grads = loss(&model, text[0], step * BATCH..(step + 1) * BATCH, device).backward();
        let progress = step as f64 / steps as f64;
        let rate = RATE * (20.0 * progress).min(1.02 - progress);
        let grads = GradientsParams::from_grads(grads, &model);
        model = optimizer.step(rate, model, grads);
        if step % steps.div_ceil(REPORTS) == 0 || step == steps {
            last =
                loss(&model.valid(), text[1], 0..8 * BATCH, &device.clone().inner()).into_scalar();
            println!("{name},{step},{last:.4}");
        }
    }
    last
}

fn run(options: &Options) -> Result {
    let device = common::device(options.device.as_deref())?.autodiff();
    let text = common::read_text(&options.text)?;
    let (learned, held) = text.as_bytes().split_at(text.len() - text.len() / 10);
    if held.len() <= CONTEXT {
        return Err(
            format!("the text needs {} bytes, and has {}", 10 * (CONTEXT + 1), text.len()).into()
        );
    }
    // Burn draws weights when they are first used, and every run uses them in the same order.
    let run = |name: &str, recipe| {
        device.seed(1);
        train(
            name,
            Transformer::new(recipe, &device),
            [learned, held],
            options.steps as usize,
            &device,
        )
    };
    println!("run,step,loss");
    let plain = run("f32", None);
    for scaling in &options.recipes {
        let recipe = match scaling {
            Scaling::Tensor => Recipe::tensor(),
            Scaling::Row => Recipe::row(),
            Scaling::Block => Recipe::block(),
            Scaling::Mx => Recipe::mx(),
        };
        let name = format!("fp8 {scaling:?}").to_lowercase();
        let loss = run(&name, Some(recipe));
        eprintln!("{name}: {loss:.4}, {:+.2}% from f32's {plain:.4}", 100.0 * (loss / plain - 1.0));
    }
    Ok(())
}

fn main() -> std::process::ExitCode {
    common::exit(run(&Options::parse()))
}
