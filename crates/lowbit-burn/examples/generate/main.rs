//! Runs a Llama-family model with quantized linear layers.
//!
//! ```sh
//! cargo run --release -p lowbit-burn --example generate -- --scheme mxfp4 --prompt "What is a GPU?"
//! ```

#[path = "../common/mod.rs"]
mod common;
mod config;
mod llama;
mod weights;

use burn::prelude::*;
use burn::tensor::activation::log_softmax;
use clap::Parser;
use common::Result;
use config::Config;
use llama::{Cache, Llama};
use lowbit_burn::checkpoint::Checkpoint;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use tokenizers::{DecodeOptions, EncodeOptions, Tokenizer};
use weights::{Precision, Weights};

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
/// The tokens that perplexity is taken over at once, and that a prompt is read in.
const WINDOW: usize = 256;

/// Runs a Llama-family model with quantized linear layers, choosing the likeliest token each time.
#[derive(Parser)]
struct Options {
    /// A model folder, plain or quantized [default: SmolLM2-135M-Instruct, downloaded]
    #[arg(long)]
    model: Option<PathBuf>,
    /// A scheme such as mxfp4, or none for f32 [default: as the model is stored]
    #[arg(long, value_parser = precision)]
    scheme: Option<Precision>,
    /// cuda, hip, wgpu or host [default: the best there is]
    #[arg(long)]
    device: Option<String>,
    /// What to ask
    #[arg(long, default_value = "What is a GPU good for?")]
    prompt: String,
    /// Continues the prompt as it is, also with a ChatML model
    #[arg(long)]
    raw: bool,
    /// The most tokens to write, or to take perplexity over [default: 128; all]
    #[arg(long)]
    tokens: Option<usize>,
    /// Prints the perplexity of this text, in windows of 256 tokens, and writes nothing
    #[arg(long, value_name = "FILE")]
    perplexity: Option<PathBuf>,
    /// Saves the tokens, and the logits that each written one was chosen from, as JSON
    #[arg(long, value_name = "FILE", conflicts_with = "perplexity")]
    logits: Option<PathBuf>,
}

fn precision(name: &str) -> Result<Precision> {
    Ok(if name == "none" { Precision::F32 } else { Precision::Quantized(name.parse()?) })
}

/// The default model, which is kept beside the executable.
fn download() -> Result<PathBuf> {
    let folder = std::env::current_exe()?.with_file_name("models").join(DEFAULT_MODEL);
    std::fs::create_dir_all(&folder)?;
    let hub = std::env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
    let files = ["config.json", "tokenizer.json", "model.safetensors"];
    for name in files.into_iter().filter(|name| !folder.join(name).exists()) {
        eprintln!("downloading {name} of {DEFAULT_MODEL}");
        let agent = ureq::builder().timeout_read(Duration::from_secs(300)).try_proxy_from_env(true);
        let response =
            agent.build().get(&format!("{hub}/{DEFAULT_MODEL}/resolve/main/{name}")).call()?;
        // It gets its name only once it is whole.
        let mut file = tempfile::NamedTempFile::new_in(&folder)?;
        std::io::copy(&mut response.into_reader(), &mut file)?;
        file.persist(folder.join(name))?;
    }
    Ok(folder)
}

fn encode(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
    Ok(tokenizer.encode(text, &EncodeOptions::default()).wait()?[0].ids().to_vec())
}

fn floats<const D: usize>(tensor: Tensor<D>) -> Result<Vec<f32>> {
    Ok(tensor.try_into_data()?.try_to_vec_as().map_err(|error| format!("{error:?}"))?)
}

fn perplexity(model: &Llama, tokenizer: &Tokenizer, text: &Path, limit: usize) -> Result {
    let mut tokens = encode(tokenizer, &common::read_text(text)?)?;
    tokens.truncate(limit);
    let (mut total, mut count) = (0.0, 0);
    for window in tokens.chunks(WINDOW).filter(|window| window.len() > 1) {
        let (read, next) = (&window[..window.len() - 1], &window[1..]);
        let logits = model.logits(model.read(read, &mut Cache::default())?);
        let next = Tensor::<1, Int>::from_data(next, &logits.device()).unsqueeze_dim(1);
        total -=
            floats(log_softmax(logits, 1).gather(1, next))?.into_iter().map(f64::from).sum::<f64>();
        count += read.len();
    }
    if count == 0 {
        return Err(format!("{} has under two tokens", text.display()).into());
    }
    println!("perplexity {:.3} over {count} tokens", (total / count as f64).exp());
    Ok(())
}

fn generate(model: &Llama, tokenizer: &Tokenizer, options: &Options) -> Result {
    let mut prompt = options.prompt.clone();
    if !options.raw && tokenizer.token_to_id("<|im_start|>").is_some() {
        prompt = format!("<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n");
    }
    let mut tokens = encode(tokenizer, &prompt)?;
    let mut text = tokenizer.decode_stream(tokens.clone(), DecodeOptions::default());
    let (mut cache, mut read, mut seconds, mut seen) = (Cache::default(), 0, vec![], vec![]);
    let room = (model.config.context() + 1).saturating_sub(tokens.len()).max(1);
    for _ in 0..options.tokens.unwrap_or(128).min(room) {
        let start = Instant::now();
        let states = tokens[read..].chunks(WINDOW).map(|chunk| model.read(chunk, &mut cache));
        let states = states.collect::<Result<Vec<_>>>()?.pop().ok_or("the prompt is empty")?;
        let logits = floats(model.logits(states.slice(s![-1..])))?;
        let best = (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b]));
        let token = best.ok_or("the model has no tokens")? as u32;
        seconds.push(start.elapsed().as_secs_f64());
        seen.extend(options.logits.is_some().then_some(logits));
        read = tokens.len();
        tokens.push(token);
        if model.config.ends_text(token) {
            break;
        }
        write!(std::io::stdout(), "{}", text.step(&[token])?.unwrap_or_default())?;
        std::io::stdout().flush()?;
    }
    println!();
    if let [first, rest @ ..] = &mut seconds[..]
        && !rest.is_empty()
    {
        // The median leaves out the steps at which kernels are compiled and tuned.
        rest.sort_by(f64::total_cmp);
        let (count, rate) = (rest.len() + 1, rest[rest.len() / 2].recip());
        eprintln!("{count} tokens: the first in {first:.2} s, then {rate:.1} tokens a second");
    }
    if let Some(path) = &options.logits {
        let json = serde_json::json!({ "tokens": tokens, "logits": seen }).to_string();
        std::fs::write(path, json).map_err(|error| format!("{}: {error}", path.display()))?;
    }
    Ok(())
}

fn run(options: &Options) -> Result {
    let device = common::device(options.device.as_deref())?;
    let folder = options.model.clone().map_or_else(download, Ok)?;
    let config = Config::read(&folder.join("config.json"))?;
    let tokenizer = tokenizers::from_str(&common::read_text(&folder.join("tokenizer.json"))?)
        .map_err(|error| format!("tokenizer.json: {error}"))?;
    let checkpoint = Checkpoint::open(&folder)?;
    let weights = Weights { contents: checkpoint.contents()?, device };
    let model = Llama::load(config, &weights, options.scheme.unwrap_or(Precision::Stored))?;
    eprintln!("linear layers take {:.1} MB", model.size_bytes() as f64 / 1e6);
    match &options.perplexity {
        Some(text) => perplexity(&model, &tokenizer, text, options.tokens.unwrap_or(usize::MAX)),
        None => generate(&model, &tokenizer, options),
    }
}

fn main() -> std::process::ExitCode {
    common::exit(run(&Options::parse()))
}
