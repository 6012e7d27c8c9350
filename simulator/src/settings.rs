//! What can be chosen about a simulation.

use crate::Chip;
use crate::journal::Journal;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

/// How a simulated chip behaves.
#[derive(Clone, Debug, Default, clap::Args, Serialize, Deserialize)]
pub struct Settings {
    /// Decides the order in which warps run and copies land
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// Print each launch's instructions, bank conflicts and global memory sectors
    #[arg(long)]
    pub counts: bool,
    /// The device's memory [default: 8192]
    #[arg(long, value_name = "MIB")]
    pub memory: Option<u32>,
    /// Fail this allocation of device memory, counting from 1; can be repeated
    #[arg(long, value_name = "N")]
    pub fail_allocation: Vec<usize>,
    /// Refuse PTX that is newer than this, as an old driver does
    #[arg(long, value_name = "VERSION")]
    pub max_ptx: Option<f32>,
    /// Plant a fault: replace this text wherever it stands in a kernel's PTX; can be repeated
    #[arg(long, value_name = "OLD=>NEW", value_parser = replacement)]
    pub plant: Vec<(String, String)>,
    /// Write each kernel's PTX, whose lines the messages cite, to NAME.ptx in this folder
    #[arg(long, value_name = "FOLDER")]
    pub keep_ptx: Option<PathBuf>,
}

fn replacement(text: &str) -> Result<(String, String), &'static str> {
    let (old, new) =
        text.split_once("=>").filter(|it| !it.0.is_empty()).ok_or("expected OLD=>NEW")?;
    Ok((old.into(), new.into()))
}

/// All that the driver is told, as JSON in the variable [`Setup::VARIABLE`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Setup {
    pub chip: Chip,
    pub settings: Settings,
    pub journal: Journal,
    /// The compiler that stands in for hipRTC's.
    pub clang: PathBuf,
}

impl Setup {
    pub const VARIABLE: &str = "LOWBIT_SIMULATION";

    pub fn from_environment() -> Option<Self> {
        serde_json::from_str(&std::env::var(Self::VARIABLE).ok()?).ok()
    }
}
