//! The host backend beside PyTorch, torchao, ml_dtypes and float8, at the same thread count.

use crate::Result;
use crate::measure::*;
use float8::{F8E4M3, F8E5M2};
use lowbit::{DType, Device, Overflow, Scheme, Tensor};
use lowbit_conformance::expect_quantized;
use lowbit_conformance::reference::{Float, Product};
use rayon::prelude::*;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::{Command, Stdio};

/// The rows whose results are checked against the reference, which is slow.
const CHECKED_ROWS: usize = 128;

#[derive(clap::Args)]
pub struct Options {
    /// The threads of lowbit and of each peer
    #[arg(long, default_value = "1")]
    threads: usize,
    /// N and K of the tensor: multiples of 128
    #[arg(long, num_args = 2, value_names = ["N", "K"], default_values = ["4096", "4096"])]
    weights: Vec<usize>,
    /// A Python with torch, torchao and ml_dtypes
    #[arg(long, default_value = "python3")]
    python: PathBuf,
    /// Leave out the peers in Python
    #[arg(long)]
    no_peers: bool,
}

/// For each piece of work, the seconds of each peer.
type Peers = BTreeMap<String, BTreeMap<String, f64>>;

fn python_peers(options: &Options, input: &Tensor) -> Result<Peers> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, input.to_bytes()?)?;
    let numbers = [input.shape()[1], options.threads].map(|number| number.to_string());
    let mut python = Command::new(&options.python);
    python
        .args(["-c", include_str!("../peers.py")])
        .arg(file.path())
        .args(numbers)
        .stderr(Stdio::inherit());
    let output =
        python.output().map_err(|error| format!("cannot run {:?}: {error}", options.python))?;
    check(output.status.success(), "the Python script")?;
    Ok(serde_json::from_slice(&output.stdout)?)
}

fn timed<T>(call: impl Fn() -> lowbit::Result<T>) -> Result<f64> {
    time(|| Ok(call()?), || Ok(()))
}

pub fn run(options: &Options) -> Result {
    rayon::ThreadPoolBuilder::new().num_threads(options.threads).build_global()?;
    let (device, shape) = (Device::host(), [options.weights[0], options.weights[1]]);
    let values = weights(shape[0] * shape[1], 1);
    let input = device.tensor(&values, shape)?;
    let mut peers = if options.no_peers { Peers::new() } else { python_peers(options, &input)? };
    float8_peer(&values, &mut peers)?;
    let peer = |work: &str, name: &str| {
        fastest(
            peers
                .get(work)?
                .iter()
                .filter(|it| it.0.contains(name))
                .map(|(name, seconds)| (name.clone(), *seconds)),
        )
    };

    header(&format!("{device} ({}), f32 {shape:?}", device.info().model));
    let mut copy = values.clone();
    let span = values.len().div_ceil(options.threads);
    let mut copy_all = || {
        copy.par_chunks_mut(span)
            .zip(values.par_chunks(span))
            .for_each(|(to, from)| to.copy_from_slice(from))
    };
    let seconds = time(
        || {
            copy_all();
            Ok(())
        },
        || Ok(()),
    )?;
    row("f32 copy", seconds, None, None);
    // Work that keeps up with a copy has no other target.
    let at_copy_speed = |ours: f64| ours <= seconds;
    let sample = &values[..CHECKED_ROWS * shape[1]];
    for dtype in DType::FLOATS.into_iter().filter(|dtype| dtype.bits() <= 8) {
        let (codes, float) = (input.cast(dtype)?, Float::of(dtype));
        let expected = sample
            .iter()
            .map(|&value| float.value(float.nearest(value.into(), Overflow::Saturate)) as f32);
        check(
            expected.zip(floats(&codes)?).all(|(expected, actual)| expected == actual),
            dtype.name(),
        )?;
        for (work, seconds) in [
            (format!("f32 to {dtype}"), timed(|| input.cast(dtype))?),
            (format!("{dtype} to f32"), timed(|| codes.cast(DType::F32))?),
        ] {
            row(
                &work,
                seconds,
                peer(&work, "").as_ref(),
                Some(2.0).filter(|_| !at_copy_speed(seconds)),
            );
        }
    }
    for (name, scheme) in Scheme::PRESETS {
        expect_quantized(&input.slice(0, 0..CHECKED_ROWS)?.quantize(scheme)?, sample)?;
        let (work, seconds) = (format!("quantize {name}"), timed(|| input.quantize(scheme))?);
        row(&work, seconds, peer(&work, "eager").as_ref(), Some(10.0));
        row(&work, seconds, peer(&work, "compile").as_ref(), Some(2.0));
    }
    for m in [1, 64] {
        let x_values = weights(m * shape[1], 2);
        let x = device.tensor(&x_values, [m, shape[1]])?;
        for scheme in [Scheme::FP8_ROW, Scheme::MXFP4] {
            let w = input.quantize(scheme)?;
            let rows = floats(&w.dequantize(DType::F32)?)?;
            let expected: Vec<_> = rows
                .chunks(shape[1])
                .map(|row| Product::of(&x_values[..shape[1]], row).sum as f32)
                .collect();
            check(
                relative_error(&floats(&x.matmul(&w)?)?[..shape[0]], &expected) < 1e-5,
                "matmul",
            )?;
            row(
                &format!("M = {m}, f32 by {scheme}"),
                timed(|| x.matmul(&w))?,
                peer(&format!("matmul {m}"), "").as_ref(),
                None,
            );
        }
    }
    Ok(())
}

fn float8_peer(values: &[f32], peers: &mut Peers) -> Result {
    macro_rules! both_ways {
        ($type:ty, $name:literal) => {
            let encode =
                || values.par_iter().map(|&value| <$type>::from_f32(value)).collect::<Vec<_>>();
            let codes = encode();
            let decode = || codes.par_iter().map(|code| code.to_f32()).collect::<Vec<_>>();
            check(relative_error(&decode(), values) < 0.1, "float8")?;
            peers
                .entry(format!("f32 to {}", $name))
                .or_default()
                .insert("float8".into(), timed(|| Ok(encode()))?);
            peers
                .entry(format!("{} to f32", $name))
                .or_default()
                .insert("float8".into(), timed(|| Ok(decode()))?);
        };
    }
    both_ways!(F8E4M3, "e4m3");
    both_ways!(F8E5M2, "e5m2");
    Ok(())
}
