//! The `lowbit` command line: arguments and display.

mod cast;
mod compare;
mod conform;
mod dequantize;
mod devices;
mod emit;
mod files;
mod inspect;
mod matmul;
mod output;
mod quantize;

use clap::{Args, Parser, Subcommand};
use lowbit::{Device, Tuning};
use std::io::Write;
use std::process::ExitCode;

type Result<T = (), E = Box<dyn std::error::Error>> = std::result::Result<T, E>;

/// Low-precision compute on every GPU: FP8, FP6 and FP4, with the same bits everywhere.
#[derive(Parser)]
#[command(name = "lowbit", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List devices, and which formats and instructions are native on each
    Devices(devices::Options),
    /// Quantize a layer in every scheme and multiply it: size, error, speed and the path taken
    Compare(compare::Options),
    /// Convert every float tensor of a checkpoint, unscaled, keeping names
    Cast(cast::Options),
    /// Quantize a checkpoint's matrices, or transcode a quantized one
    Quantize(quantize::Options),
    /// Turn a checkpoint's quantized tensors back into floats, under their original names
    Dequantize(dequantize::Options),
    /// Multiply tensor x of a file by a quantized weight, and write f32 tensor y
    Matmul(matmul::Options),
    /// List a checkpoint's schemes, shapes and bits per weight
    Inspect(inspect::Options),
    /// Run the conformance cases, and fail on any difference
    Conform(conform::Options),
    /// Print a kernel's WGSL, CUDA or HIP source; needs no device
    Emit(emit::Options),
}

/// The options of every command that runs on a device.
#[derive(Args)]
struct Common {
    /// host, cuda, hip or wgpu, with an optional index as in cuda:1 [default: LOWBIT_DEVICE, else the host to convert files and the best there is for the rest]
    #[arg(long)]
    device: Option<String>,
    /// Take the fastest kernels without their self-checks, to see what they do where those fail
    #[arg(long)]
    unproven: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

impl Common {
    fn device(&self) -> lowbit::Result<Device> {
        self.device
            .as_deref()
            .map_or_else(Device::auto, Device::parse)
            .map(|device| self.tuned(&device))
    }

    /// The device that is named, or else the host. Converting a file is bound by reading and writing
    /// it, and gives the same bits everywhere, so finding a GPU would only add time.
    fn device_for_files(&self) -> lowbit::Result<Device> {
        let named = std::env::var_os("LOWBIT_DEVICE").is_some_and(|name| !name.is_empty());
        if named || self.device.is_some() { self.device() } else { Ok(Device::host()) }
    }

    fn tuned(&self, device: &Device) -> Device {
        device.with_tuning(Tuning { unproven: self.unproven, ..Tuning::default() })
    }
}

/// Turns on CubeCL's own cache of compiled CUDA and HIP kernels. The library leaves that to its
/// caller, since it would cover the caller's kernels too.
fn keep_compiled_kernels() {
    use lowbit::cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
    let refused = std::env::var_os("LOWBIT_NO_CACHE").is_some_and(|value| !value.is_empty());
    let mut config = CubeClRuntimeConfig::from_current_dir().override_from_env();
    // Without an ID, a new build could not be told from an old one.
    config.compilation.cache = !refused && buildid::build_id().is_some();
    CubeClRuntimeConfig::try_set(config);
}

fn main() -> ExitCode {
    // Without it, Mesa's search for a display prints errors that have nothing to do with compute.
    if cfg!(target_os = "linux") && std::env::var_os("XDG_RUNTIME_DIR").is_none() {
        // SAFETY: no other thread exists yet.
        unsafe { std::env::set_var("XDG_RUNTIME_DIR", "/dev/null") };
    }
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error)
            if error.use_stderr()
                && error.kind()
                    != clap::error::ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand =>
        {
            let text = error.to_string();
            let cause: Vec<_> =
                text.lines().take_while(|line| !line.is_empty()).map(str::trim).collect();
            output::complain(&cause.join(" "));
            return ExitCode::from(2);
        }
        Err(help) => help.exit(),
    };
    env_logger::Builder::from_env(env_logger::Env::new().filter_or("LOWBIT_LOG", "lowbit=warn"))
        .format(|out, record| {
            writeln!(out, "{}: {}", record.level().as_str().to_lowercase(), record.args())
        })
        .init();
    keep_compiled_kernels();
    let outcome = match cli.command {
        Command::Devices(options) => devices::run(&options),
        Command::Compare(options) => compare::run(&options),
        Command::Cast(options) => cast::run(&options),
        Command::Quantize(options) => quantize::run(&options),
        Command::Dequantize(options) => dequantize::run(&options),
        Command::Matmul(options) => matmul::run(&options),
        Command::Inspect(options) => inspect::run(&options),
        Command::Conform(options) => conform::run(&options),
        Command::Emit(options) => emit::run(&options),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::complain(&format!("error: {error}"));
            ExitCode::FAILURE
        }
    }
}
