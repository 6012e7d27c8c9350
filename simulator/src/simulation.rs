//! Setting a program up to find the simulator where it looks for a driver.

use crate::journal::{Journal, Topic};
use crate::settings::Setup;
use crate::{Chip, Settings};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};
use tempfile::TempDir;

/// CubeCL asks this program where HIP's headers are, and its build script asks for the version.
const HIPCONFIG: &str = "#!/bin/sh\n\
    if [ \"$1\" = --version ]; then echo 6.3.42134-0; else dirname \"$0\"; fi\n";

/// A simulated chip, for as long as this value lives.
pub struct Simulation {
    /// Holds the driver, under the names that programs load.
    folder: TempDir,
    setup: Setup,
    cuda: PathBuf,
}

fn existing(path: PathBuf, remedy: &str) -> io::Result<PathBuf> {
    let missing = |_| io::Error::other(format!("{} is missing; {remedy}", path.display()));
    path.canonicalize().map_err(missing)
}

/// Cargo leaves the shared library in `deps`, which holds tests and lies beside programs.
fn driver() -> io::Result<PathBuf> {
    let mut path = env::current_exe()?;
    path.pop();
    if !path.ends_with("deps") {
        path.push("deps");
    }
    existing(path.join("liblowbit_simulator.so"), "scripts/simulate builds it")
}

/// A search path with `folders` in front of those that it has now.
fn prepended(variable: &str, folders: &[&Path]) -> std::ffi::OsString {
    let mut path = std::ffi::OsString::new();
    let present = env::var_os(variable).filter(|present| !present.is_empty());
    for part in folders.iter().map(|folder| folder.as_os_str()).chain(present.as_deref()) {
        if !path.is_empty() {
            path.push(":");
        }
        path.push(part);
    }
    path
}

impl Simulation {
    /// Prepares a chip. `tools` is the folder that `scripts/tools.sh` fills.
    ///
    /// # Errors
    /// If the driver has not been built, or the chip's compiler is not among the tools.
    pub fn new(chip: Chip, mut settings: Settings, tools: &Path) -> io::Result<Self> {
        if let Some(folder) = &mut settings.keep_ptx {
            fs::create_dir_all(&folder)?;
            *folder = folder.canonicalize()?;
        }
        let (folder, driver) = (tempfile::tempdir()?, driver()?);
        let (cuda, clang) = (tools.join("cuda"), tools.join("llvm/bin/clang"));
        let (compiler, names) = match chip {
            Chip::Nvidia(_) => (&cuda, &["libcuda.so", "libcuda.so.1"]),
            Chip::Amd(_) => (&clang, &["libamdhip64.so", "libhiprtc.so"]),
        };
        existing(compiler.clone(), "scripts/simulate installs it")?;
        names.iter().try_for_each(|name| symlink(&driver, folder.path().join(name)))?;
        if let Chip::Amd(_) = chip {
            let hipconfig = folder.path().join("hipconfig");
            fs::write(&hipconfig, HIPCONFIG)?;
            fs::set_permissions(hipconfig, fs::Permissions::from_mode(0o755))?;
        }
        let (journal, clang) = (Journal(folder.path().into()), std::path::absolute(clang)?);
        let setup = Setup { chip, settings, journal, clang };
        Ok(Self { folder, setup, cuda: std::path::absolute(cuda)? })
    }

    /// Makes `command`, and the programs that it starts, run on this chip.
    pub fn apply<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let (folder, chip) = (self.folder.path(), self.setup.chip);
        let setup = serde_json::to_string(&self.setup).expect("the paths are Unicode");
        command
            .env(Setup::VARIABLE, setup)
            // If the chip cannot be opened, lowbit must say so, and not pass its tests on the host.
            .env("LOWBIT_DEVICE", if matches!(chip, Chip::Nvidia(_)) { "cuda" } else { "hip" })
            .env("LD_LIBRARY_PATH", prepended("LD_LIBRARY_PATH", &[folder, &self.cuda.join("lib")]))
            // A real card must never be given our compiled HIP kernels, or choices that were
            // tuned on our times. So CubeCL keeps them under another name.
            .env("CUBECL_ENVIRONMENT", format!("simulated-{chip}"));
        match chip {
            // NVRTC's own cache goes through calls that NVIDIA does not document.
            Chip::Nvidia(_) => command.env("CUDA_PATH", &self.cuda).env("CUDA_CACHE_DISABLE", "1"),
            Chip::Amd(_) => command
                .env("PATH", prepended("PATH", &[folder]))
                .env_remove("ROCM_PATH")
                .env_remove("HIP_PATH"),
        }
    }

    /// The faults that have been found in kernels so far, a line for each.
    pub fn findings(&self) -> Vec<String> {
        self.setup.journal.entries(Topic::Finding)
    }

    /// How many kernels have been launched so far.
    pub fn launches(&self) -> usize {
        self.setup.journal.entries(Topic::Launch).len()
    }

    /// The text of a fault that was to be planted, and that no kernel so far has had.
    pub fn unplanted(&self) -> Option<&str> {
        let planted = self.setup.journal.entries(Topic::Planted);
        let mut wanted = self.setup.settings.plant.iter().map(|(old, _)| old.as_str());
        wanted.find(|old| !planted.contains(&format!("{old:?}")))
    }
}
