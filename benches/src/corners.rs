//! Every operation and scheme on shapes that nothing was tuned on, each beside an aligned one.

use crate::Result;
use crate::burn_peer::{self, floats_of, upload};
use crate::measure::*;
use burn::tensor::s;
use lowbit::{DType, Device, Quantized, Scheme, Tensor};
use lowbit_burn::checkpoint::{Checkpoint, Existing, Output, save};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

#[derive(clap::Args)]
pub struct Options {
    /// cuda, wgpu or host
    #[arg(long, default_value = "wgpu")]
    device: String,
    /// The side of the aligned square
    #[arg(long, default_value_t = 1024)]
    side: usize,
    /// Only rows whose names contain this
    #[arg(long, default_value = "")]
    only: String,
    /// The `lowbit` binary, to time its commands too
    #[arg(long)]
    cli: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq)]
enum View {
    Dense,
    Transposed,
    /// Without the first three columns.
    Sliced,
}

/// A matrix to work on. The first is the neighbour of the rest.
#[derive(Clone, Copy)]
struct Corner {
    name: &'static str,
    shape: [usize; 2],
    view: View,
}

fn corners(side: usize) -> [Corner; 8] {
    let corner = |name, shape, view| Corner { name, shape, view };
    [
        corner("aligned", [side, side], View::Dense),
        corner("ragged", [side - 3, side + 7], View::Dense),
        corner("transposed", [side, side], View::Transposed),
        corner("sliced", [side, side], View::Sliced),
        corner("short rows", [side * side / 96, 96], View::Dense),
        corner("long rows", [12, side * side / 1536 * 128], View::Dense),
        corner("10×", [side * 5 / 2, side * 4], View::Dense),
        corner("tiny", [3, 40], View::Dense),
    ]
}

impl Corner {
    fn stored(self) -> (Vec<f32>, [usize; 2]) {
        let shape = [self.shape[0], self.shape[1] + if self.view == View::Sliced { 3 } else { 0 }];
        (weights(shape[0] * shape[1], 1), shape)
    }

    fn on(self, device: &Device, dtype: DType) -> Result<Tensor> {
        let (values, shape) = self.stored();
        let stored = Device::host().tensor(&values, shape)?.cast(dtype)?.to_device(device)?;
        Ok(match self.view {
            View::Dense => stored,
            View::Transposed => stored.transpose()?,
            View::Sliced => stored.slice(1, 3..shape[1])?,
        })
    }

    fn in_burn(self, device: &burn::tensor::Device) -> burn::tensor::Tensor<2> {
        let (values, shape) = self.stored();
        let stored = upload(&values, shape, device);
        match self.view {
            View::Dense => stored,
            View::Transposed => stored.transpose(),
            View::Sliced => stored.slice(s![.., 3..]),
        }
    }

    /// Activations to multiply it by.
    fn rows(self, m: usize, device: &Device) -> Result<Tensor> {
        Ok(device.tensor(&weights(m * self.shape[1], 2), [m, self.shape[1]])?)
    }
}

/// The seconds of the first call and of a warm one, after checking that result.
fn measure<T>(
    call: impl Fn() -> Result<T>,
    sync: impl Fn() -> Result,
    read: impl Fn(T) -> Result<Vec<f32>>,
    expected: &[f32],
) -> Result<[f64; 2]> {
    sync()?;
    let start = Instant::now();
    let first = call()?;
    sync()?;
    let first_seconds = start.elapsed().as_secs_f64();
    check(relative_error(&read(first)?, expected) < 1e-5, "a corner")?;
    // The better of two, as one can fall wholly in a moment when the machine is busy.
    let warm = || time_for(Duration::from_millis(25), &call, &sync);
    Ok([first_seconds, warm()?.min(warm()?)])
}

struct Bench<'a> {
    options: &'a Options,
    device: Device,
}

impl Bench<'_> {
    /// Prints each corner's time for a value, over the aligned one's.
    fn row(&self, name: &str, time: impl Fn(Corner) -> Result<Option<[f64; 2]>>) -> Result {
        if !name.contains(&self.options.only) {
            return Ok(());
        }
        let (mut line, mut base, mut slowest_first) = (format!("| {name} |"), None, 0f64);
        for corner in corners(self.options.side) {
            let Some([first, warm]) =
                time(corner).map_err(|error| format!("{name}, {}: {error}", corner.name))?
            else {
                line += " |";
                continue;
            };
            let each = warm / corner.shape.iter().product::<usize>() as f64;
            slowest_first = slowest_first.max(first - warm);
            line += &match base {
                None => format!(" {:.3} |", 1e9 * each),
                _ if corner.name == "tiny" => format!(" {:.0} |", 1e6 * warm),
                Some(base) if each > 2.0 * base => format!(" **{:.1}** |", each / base),
                Some(base) => format!(" {:.1} |", each / base),
            };
            base.get_or_insert(each);
        }
        println!("{line} {:.0} |", 1e3 * slowest_first);
        Ok(())
    }

    /// Times an operation on what `prepare` makes, and checks it against the host.
    fn library<I, T>(
        &self,
        name: &str,
        prepare: impl Fn(Corner, &Device) -> Result<I>,
        call: impl Fn(&I) -> lowbit::Result<T>,
        read: impl Fn(T) -> Result<Vec<f32>>,
    ) -> Result {
        self.row(name, |corner| {
            let expected = read(call(&prepare(corner, &Device::host())?)?)?;
            let input = prepare(corner, &self.device)?;
            measure(|| Ok(call(&input)?), || Ok(self.device.sync()?), &read, &expected).map(Some)
        })
    }

    fn operations(&self) -> Result {
        let plain = |tensor: Tensor| floats(&tensor);
        let decoded =
            |it: Quantized| floats(&it.to_device(&Device::host())?.dequantize(DType::F32)?);
        for narrow in [DType::E4M3, DType::E2M3, DType::E2M1] {
            for (from, to) in [(DType::BF16, narrow), (narrow, DType::F32)] {
                let name = format!("cast {from} to {to}");
                self.library(
                    &name,
                    |corner, device| corner.on(device, from),
                    |x| x.cast(to),
                    plain,
                )?;
            }
        }
        for (name, scheme) in Scheme::PRESETS {
            let wide = |corner: Corner, device: &Device| corner.on(device, DType::F32);
            self.library(&format!("quantize {name}"), wide, |x| x.quantize(scheme), decoded)?;
            let narrow = |corner, device: &Device| Ok(wide(corner, device)?.quantize(scheme)?);
            self.library(
                &format!("dequantize {name}"),
                narrow,
                |w| w.dequantize(DType::F32),
                plain,
            )?;
            for m in [1, 7, 50] {
                let both = |corner: Corner, device: &Device| {
                    Ok((corner.rows(m, device)?, narrow(corner, device)?))
                };
                self.library(
                    &format!("matmul {name}, M = {m}"),
                    both,
                    |(x, w)| x.matmul(w),
                    plain,
                )?;
            }
        }
        Ok(())
    }

    fn burn(&self) -> Result {
        let (device, host) = (burn_peer::open(&self.device)?, Device::host());
        let sync = || Ok(device.sync()?);
        for (name, scheme) in Scheme::PRESETS {
            let reference = |corner: Corner| {
                Ok::<_, crate::Error>(corner.on(&host, DType::F32)?.quantize(scheme)?)
            };
            self.row(&format!("Burn: fake_quantize {name}"), |corner| {
                let (x, expected) =
                    (corner.in_burn(&device), reference(corner)?.dequantize(DType::F32)?);
                let call = || Ok(lowbit_burn::fake_quantize(x.clone(), scheme)?);
                measure(call, sync, floats_of, &floats(&expected)?).map(Some)
            })?;
            self.row(&format!("Burn: matmul {name}, M = 7"), |corner| {
                let (x, w) = (
                    corner.rows(7, &host)?,
                    lowbit_burn::quantize(corner.in_burn(&device), scheme)?,
                );
                let input = upload(&floats(&x)?, [7, corner.shape[1]], &device);
                let call = || Ok(lowbit_burn::matmul(input.clone(), &w)?);
                measure(call, sync, floats_of, &floats(&x.matmul(&reference(corner)?)?)?).map(Some)
            })?;
        }
        Ok(())
    }

    /// Whole runs of `quantize` and then `dequantize`, start-up included.
    fn commands(&self, cli: &PathBuf) -> Result {
        let (folder, host) = (tempfile::tempdir()?, Device::host());
        let [plain, narrow, back] = ["a", "b", "c"].map(|name| folder.path().join(name));
        for (name, scheme) in Scheme::PRESETS {
            self.row(&format!("CLI: quantize and dequantize {name}"), |corner| {
                if corner.view != View::Dense {
                    return Ok(None);
                }
                let tensor = corner.on(&host, DType::BF16)?;
                let output = Output { existing: Existing::Replace, ..Output::new(&plain) };
                save("a.weight", &tensor, output, &[])?;
                let run = |arguments: &[&str], files: [&PathBuf; 2]| {
                    let mut command = Command::new(cli);
                    command.args(arguments).args(files).args([
                        "--force",
                        "--device",
                        &self.options.device,
                    ]);
                    check(command.stdout(Stdio::null()).status()?.success(), "a command")
                };
                let call = || {
                    run(&["quantize", "--layout", "lowbit", "--scheme", name], [&plain, &narrow])?;
                    run(&["dequantize", "--dtype", "f32"], [&narrow, &back])
                };
                let read = |()| floats(&Checkpoint::open(&back)?.entry("a.weight")?.load(&host)?);
                let expected = floats(&tensor.quantize(scheme)?.dequantize(DType::F32)?)?;
                measure(call, || Ok(()), read, &expected).map(Some)
            })?;
        }
        Ok(())
    }
}

pub fn run(options: &Options) -> Result {
    let bench = Bench { options, device: Device::parse(&options.device)? };
    let between = &corners(options.side)[1..7];
    let names: Vec<_> = between.iter().map(|corner| corner.name).collect();
    println!(
        "\n{}: the time for each value, as a multiple of the aligned case's\n",
        bench.device.info().model
    );
    println!(
        "| Work | aligned, ns | {} | tiny, µs a call | first call, ms more |",
        names.join(" | ")
    );
    println!("|---|{}", "--:|".repeat(9));
    bench.operations()?;
    bench.burn()?;
    options.cli.iter().try_for_each(|cli| bench.commands(cli))
}
