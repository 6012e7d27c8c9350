//! The arguments of the commands that write a checkpoint.

use crate::Result;
use crate::output::progress;
use lowbit_checkpoint::{Error, Existing, Output};
use std::path::PathBuf;

pub const INPUT_HELP: &str = "A safetensors file, a GGUF file or a model folder";

#[derive(clap::Args)]
pub struct Destination {
    /// The safetensors file to write, or the folder if a folder is converted
    #[arg(value_name = "OUT")]
    output: PathBuf,
    /// Replace OUT if it exists
    #[arg(long)]
    force: bool,
}

impl Destination {
    /// Runs `write` under a progress bar.
    pub fn write<T>(
        &self,
        write: impl FnOnce(Output) -> lowbit_checkpoint::Result<T>,
    ) -> Result<T> {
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
