//! What a prepared call costs its caller, beside a bare CubeCL launch with as many buffers.

use crate::Result;
use crate::measure::{check, floats, weights};
use lowbit::cubecl::{self, prelude::*, server::Handle};
use lowbit::{Attention, Cast, DType, Device, Matmul, Op, Operand, Prepared, Scheme, Tensor};
use std::time::Instant;

#[derive(clap::Args)]
pub struct Options {
    /// cuda or wgpu, with an optional index
    #[arg(long, default_value = "wgpu")]
    device: String,
}

/// Fewer calls than CubeCL's queue holds, so that the caller never waits for the server's thread.
const BATCH: usize = 16;
const BATCHES: usize = 501;
/// The microseconds that a prepared call may cost more than a bare launch.
const TARGET: f64 = 2.0;
const UNITS: u32 = 32;

#[cube(launch_unchecked)]
fn two_buffers(x: &[u32], y: &mut [u32]) {
    y[ABSOLUTE_POS] = x[ABSOLUTE_POS];
}

#[cube(launch_unchecked)]
fn four_buffers(a: &[u32], b: &[u32], c: &[u32], y: &mut [u32]) {
    y[ABSOLUTE_POS] = a[ABSOLUTE_POS] + b[ABSOLUTE_POS] + c[ABSOLUTE_POS];
}

#[cube(launch_unchecked)]
fn six_buffers(a: &[u32], b: &[u32], c: &[u32], d: &[u32], e: &[u32], y: &mut [u32]) {
    let i = ABSOLUTE_POS;
    y[i] = a[i] + b[i] + c[i] + d[i] + e[i];
}

/// The median microseconds that a warm call keeps its caller. The wait for the device is left out.
fn caller_time(device: &Device, mut call: impl FnMut() -> Result) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..BATCHES {
        let start = Instant::now();
        (0..BATCH).try_for_each(|_| call())?;
        times.push(1e6 * start.elapsed().as_secs_f64() / BATCH as f64);
        device.sync()?;
    }
    times.sort_by(f64::total_cmp);
    Ok(times[BATCHES / 2])
}

/// Prints a row. `one_shot` is the same work with its planning and allocation.
fn compare<O: Op>(
    name: &str,
    mut prepared: Prepared<O>,
    inputs: &[Operand],
    one_shot: impl Fn() -> lowbit::Result<Tensor>,
    bare: impl Fn(),
) -> Result {
    let device = inputs[0].device();
    let mut result = device.allocate(&prepared.outputs()[0])?.into_tensor()?;
    prepared.run(inputs, &mut [result.output()?])?;
    check(floats(&result)? == floats(&one_shot()?)?, name)?;

    let ours = caller_time(device, || Ok(prepared.run(inputs, &mut [result.output()?])?))?;
    let once = caller_time(device, || Ok(one_shot().map(drop)?))?;
    let bare = caller_time(device, || {
        bare();
        Ok(())
    })?;
    let (more, verdict) = (ours - bare, if ours - bare < TARGET { "met" } else { "MISSED" });
    println!("| {name} | {once:.2} | {ours:.2} | {bare:.2} | {more:.2} | {TARGET} µs: {verdict} |");
    Ok(())
}

pub fn run(options: &Options) -> Result {
    let device = Device::parse(&options.device)?;
    let client = device.client().ok_or("choose a device that runs kernels")?;
    let handles: [Handle; 6] =
        std::array::from_fn(|_| client.create_from_slice(&[0; 4 * UNITS as usize]));
    // SAFETY: each handle has a word for each unit.
    let words = |i: usize| unsafe { BufferArg::from_raw_parts(handles[i].clone(), UNITS as usize) };
    let (cubes, units) = (|| CubeCount::Static(1, 1, 1), CubeDim::new_1d(UNITS));

    println!("\nThe caller's time for each call on {}\n", device.info().model);
    println!("| Work | One shot, µs | Prepared, µs | Bare launch, µs | More, µs | Target |");
    println!("|---|--:|--:|--:|--:|---|");
    let x = device.tensor(&weights(256, 1), [1, 256])?.cast(DType::BF16)?;
    let cast = Cast::new(&x, DType::E4M3);
    // SAFETY: each unit touches its own word of each buffer.
    let bare =
        || unsafe { two_buffers::launch_unchecked(client, cubes(), units, words(0), words(1)) };
    compare("cast, 256 values", cast.prepare()?, &[(&x).into()], || cast.clone().run(), bare)?;

    let w = device.tensor(&weights(64 * 256, 2), [64, 256])?.quantize(Scheme::MXFP4)?;
    let product = Matmul::new(&x, &w);
    let bare = || {
        let [a, b, c, y] = std::array::from_fn(words);
        // SAFETY: as above.
        unsafe { four_buffers::launch_unchecked(client, cubes(), units, a, b, c, y) }
    };
    compare(
        "product, 1×64×256 by mxfp4",
        product.prepare()?,
        &product.operands(),
        || product.run(),
        bare,
    )?;

    // A cache this long is split, so a second kernel joins the results.
    let q = device.tensor(&weights(2 * 32, 3), [1, 2, 1, 32])?;
    let cache = device.tensor(&weights(256 * 32, 4), [1, 1, 256, 32])?.quantize(Scheme::MXFP8)?;
    let attention = Attention::new(&q, &cache, &cache).causal();
    // SAFETY: as above.
    let bare = || unsafe {
        let [a, b, c, d, e, y] = std::array::from_fn(words);
        six_buffers::launch_unchecked(client, cubes(), units, a, b, c, d, e, y);
        two_buffers::launch_unchecked(client, cubes(), units, words(5), words(0));
    };
    let name = "attention over mxfp8, two launches";
    compare(name, attention.prepare()?, &attention.inputs(), || attention.run(), bare)
}
