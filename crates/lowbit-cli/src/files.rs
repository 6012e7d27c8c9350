//! The arguments of the commands that write a checkpoint.

use crate::Result;
use crate::output::{print, progress};
use lowbit_checkpoint::{Checkpoint, Error, Existing, Output};
use std::path::PathBuf;

pub const INPUT_HELP: &str = "A safetensors file, a GGUF file or a model folder";

#[derive(clap::Args)]
pub struct Destination {
    /// The safetensors file to write, or the folder if a folder is converted
    #[arg(value_name = "OUT")]
    output: PathBuf,
    /// Replace OUT if it exists; a folder that holds more than a model is never replaced
    #[arg(long)]
    force: bool,
}

/// Makes Ctrl-C and SIGTERM remove what is half written, before they end the process as usual.
fn clean_up_on_signals() -> std::io::Result<()> {
    #[cfg(unix)]
    {
        use signal_hook::consts::{SIGINT, SIGTERM};
        let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM])?;
        std::thread::spawn(move || {
            if let Some(signal) = signals.forever().next() {
                lowbit_checkpoint::abandon_outputs();
                let _ = signal_hook::low_level::emulate_default_handler(signal);
            }
        });
    }
    Ok(())
}

/// A line for each thing in the input's folder that the output lacks.
pub fn left_out(input: &Checkpoint) -> Result<Vec<String>> {
    Ok(input.left_out()?.iter().map(|it| format!("{:?}: {}", it.path, it.reason)).collect())
}

pub fn show_left_out(lines: &[String]) -> Result {
    lines.iter().try_for_each(|line| print(format!("Left out {line}")))
}

impl Destination {
    pub fn path(&self) -> &PathBuf {
        &self.output
    }

    pub fn is_forced(&self) -> bool {
        self.force
    }

    /// Runs `write` under a progress bar.
    pub fn write<T>(
        &self,
        write: impl FnOnce(Output) -> lowbit_checkpoint::Result<T>,
    ) -> Result<T> {
        clean_up_on_signals()?;
        let bar = progress(1);
        let progress = |done, total| {
            bar.set_length(total);
            bar.set_position(done);
        };
        let existing = if self.force { Existing::Replace } else { Existing::Keep };
        match write(Output { path: &self.output, existing, progress: &progress }) {
            Err(error @ Error::Exists(_)) => {
                Err(format!("{error}; pass --force to replace it").into())
            }
            result => Ok(result?),
        }
    }
}
