//! The program behind `scripts/simulate`.

use clap::Parser;
use lowbit_simulator::{Chip, Settings, Simulation};
use std::error::Error;
use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

/// Runs lowbit, or any CubeCL program, on a simulated GPU. Times from it mean nothing. Options go
/// before the chip.
#[derive(Parser)]
#[command(
    name = "scripts/simulate",
    override_usage = "scripts/simulate [OPTIONS] CHIP ARGUMENTS...   runs `lowbit ARGUMENTS...`
       scripts/simulate [OPTIONS] CHIP -- COMMAND...  runs any program"
)]
struct Options {
    #[command(flatten)]
    settings: Settings,
    /// The folder that scripts/tools.sh fills
    #[arg(long, hide = true)]
    tools: PathBuf,
    /// A chip such as sm_75, sm_80, sm_89, sm_90a, sm_120a, gfx942 or gfx1201, then what to run
    #[arg(required = true, trailing_var_arg = true, value_name = "CHIP")]
    rest: Vec<OsString>,
}

fn run(options: Options) -> Result<ExitCode, Box<dyn Error>> {
    let name = options.rest[0].to_string_lossy();
    let chip: Chip = name.parse().map_err(|error| format!("{name:?} is unknown: {error}"))?;
    let (program, arguments) = match &options.rest[1..] {
        [dashes] if dashes == "--" => return Err("expected a command after --".into()),
        [dashes, program, arguments @ ..] if dashes == "--" => (program.into(), arguments),
        arguments => (std::env::current_exe()?.with_file_name("lowbit"), arguments),
    };
    let simulation = Simulation::new(chip, options.settings, &options.tools)?;
    eprintln!("simulator: this {chip} is simulated on the CPU, so times mean nothing");
    let status = simulation.apply(Command::new(&program).args(arguments)).status();
    let status = status.map_err(|error| format!("cannot run {program:?}: {error}"))?;
    if let Some(first) = simulation.findings().first() {
        return Err(format!("the simulator found a fault: {first}").into());
    } else if let Some(text) = simulation.unplanted() {
        return Err(format!("nothing was planted, since no kernel's PTX has {text:?}").into());
    }
    match simulation.launches() {
        0 => eprintln!("simulator: nothing was checked, since no kernel was launched on this chip"),
        launches => eprintln!("simulator: no fault found; kernel launches: {launches}"),
    }
    // Shells report a signal as 128 and its number.
    Ok((status.code().or(status.signal().map(|it| 128 + it)).unwrap_or(1) as u8).into())
}

fn main() -> ExitCode {
    run(Options::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}
