//! Data, checks, timing and the table.

use crate::Result;
use lowbit::{DType, Device, Tensor, bf16};
use lowbit_conformance::Random;
use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// Weights as models have them: normal, with the precision of bf16, and so full of ties.
pub fn weights(len: usize, seed: u64) -> Vec<f32> {
    Random::new(seed)
        .normals(len)
        .iter()
        .map(|value| bf16::from_f32(0.02 * value).to_f32())
        .collect()
}

pub fn floats(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(tensor.to_device(&Device::host())?.cast(DType::F32)?.to_vec()?)
}

/// The root-mean-square error, relative to the expected values.
pub fn relative_error(actual: &[f32], expected: &[f32]) -> f64 {
    let error: f64 = actual.iter().zip(expected).map(|(a, e)| f64::from(a - e).powi(2)).sum();
    let signal: f64 = expected.iter().map(|&e| f64::from(e).powi(2)).sum();
    if actual.len() == expected.len() {
        (error / signal.max(f64::MIN_POSITIVE)).sqrt()
    } else {
        f64::INFINITY
    }
}

pub fn check(right: bool, what: &str) -> Result {
    if right { Ok(()) } else { Err(format!("{what} gave a wrong result").into()) }
}

/// The median seconds of a warm call. Short calls are batched to 1 ms, with results kept until `sync`,
/// so that a lazy peer cannot skip them.
pub fn time<T>(call: impl FnMut() -> Result<T>, sync: impl Fn() -> Result) -> Result<f64> {
    time_for(Duration::from_millis(500), call, sync)
}

/// [`time`], over at least five batches and about this long.
pub fn time_for<T>(
    span: Duration,
    mut call: impl FnMut() -> Result<T>,
    sync: impl Fn() -> Result,
) -> Result<f64> {
    let mut batch = |calls: usize| -> Result<f64> {
        let start = Instant::now();
        let results = (0..calls).map(|_| call()).collect::<Result<Vec<_>>>()?;
        sync()?;
        let seconds = start.elapsed().as_secs_f64();
        drop(std::hint::black_box(results));
        Ok(seconds / calls as f64)
    };
    batch(1)?;
    let calls = (0.001 / batch(1)?).clamp(1.0, 32.0) as usize;
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < 5 || times.len() < 201 && start.elapsed() < span {
        times.push(batch(calls)?);
    }
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2])
}

/// A peer's name and its seconds.
pub type Timing = (String, f64);

pub fn fastest(timings: impl IntoIterator<Item = Timing>) -> Option<Timing> {
    timings.into_iter().min_by(|a, b| a.1.total_cmp(&b.1))
}

/// Runs a peer's script on a shape, and gives the seconds that it prints, by name.
pub fn run_python(python: &Path, script: &str, shape: &[usize]) -> Result<BTreeMap<String, f64>> {
    let mut command = Command::new(python);
    command.args(["-c", script]).args(shape.iter().map(usize::to_string)).stderr(Stdio::inherit());
    Ok(serde_json::from_slice(&command.output()?.stdout)?)
}

pub fn header(title: &str) {
    println!(
        "\n{title}\n\n| Work | lowbit, ms | Peer | Peer, ms | Ratio | Target |\n|---|--:|---|--:|--:|---|"
    );
}

/// Prints how many times faster than a peer lowbit was, and whether that meets a target.
pub fn row(work: &str, ours: f64, peer: Option<&Timing>, target: Option<f64>) {
    let Some((name, theirs)) = peer else {
        return println!("| {work} | {:.3} | none | | | |", 1e3 * ours);
    };
    let ratio = theirs / ours;
    let verdict = target.map_or(String::new(), |target| {
        format!("{target}×: {}", if ratio >= target { "met" } else { "MISSED" })
    });
    println!(
        "| {work} | {:.3} | {name} | {:.3} | {ratio:.2}× | {verdict} |",
        1e3 * ours,
        1e3 * theirs
    );
}
