//! An output that appears whole or not at all, and never in place of an input.

use crate::{Error, Result};
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use tempfile::TempDir;

const FLUSH_INTERVAL: Duration = Duration::from_millis(20);

/// What to do about an output that is there already.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Existing {
    /// Fail.
    #[default]
    Keep,
    /// Replace it, once the new one is complete.
    Replace,
}

/// Where a conversion writes: a file for a file, and a folder for a folder.
#[derive(Clone, Copy)]
pub struct Output<'a> {
    /// The file or folder.
    pub path: &'a Path,
    /// What to do if it is there already.
    pub existing: Existing,
    /// Is told the bytes written so far, and their total.
    pub progress: &'a (dyn Fn(u64, u64) + Sync),
}

impl<'a> Output<'a> {
    /// An output that must not exist yet, with no reports of progress.
    pub fn new(path: &'a (impl AsRef<Path> + ?Sized)) -> Self {
        Self { path: path.as_ref(), existing: Existing::Keep, progress: &|_, _| {} }
    }
}

/// A hidden folder beside the output, which holds it until it is complete. Dropping it removes it.
pub(crate) struct Staging<'a> {
    output: Output<'a>,
    is_folder: bool,
    /// The output, with its parent resolved.
    destination: PathBuf,
    hidden: TempDir,
}

/// Whether this is a folder that a user more likely means to write into than to lose.
fn holds_more_than_a_model(folder: &Path) -> bool {
    let paths: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path()).collect();
    let has_model = paths.iter().any(|path| path.extension().is_some_and(|it| it == "safetensors"));
    let working = Path::new(".").canonicalize().is_ok_and(|it| it.starts_with(folder));
    working || !has_model && paths.iter().any(|path| path.is_dir())
}

impl<'a> Staging<'a> {
    /// `inputs` are every file and folder that is read.
    pub(crate) fn new(output: Output<'a>, is_folder: bool, inputs: &[&Path]) -> Result<Self> {
        let (path, failed) = (output.path, Error::io("write", output.path));
        let destination = match (path.parent(), path.file_name()) {
            (Some(parent), Some(name)) => {
                Path::new(".").join(parent).canonicalize().map(|it| it.join(name))
            }
            _ => path.canonicalize(),
        };
        let destination = destination.map_err(&failed)?;
        let outputs =
            [destination.canonicalize().unwrap_or(destination.clone()), destination.clone()];
        // An input may be reached through a link that lies inside the output.
        let holds = |input: &Path, output: &Path| {
            let input = std::path::absolute(input).unwrap_or(input.to_owned());
            input.canonicalize().is_ok_and(|it| output.starts_with(&it) || it.starts_with(output))
                || input
                    .parent()
                    .and_then(|it| it.canonicalize().ok())
                    .is_some_and(|it| it.starts_with(output))
        };
        if inputs.iter().any(|input| outputs.iter().any(|output| holds(input, output))) {
            return Err(Error::OutputIsInput(path.to_owned()));
        }
        if is_folder && holds_more_than_a_model(&destination) {
            let problem = "is the working folder or holds more than a model, so it is never replaced; name a new folder";
            return Err(Error::unsupported(path, problem));
        }
        if output.existing == Existing::Keep && destination.symlink_metadata().is_ok() {
            return Err(Error::Exists(path.to_owned()));
        }
        let same_kind =
            |found: fs::Metadata| if is_folder { found.is_dir() } else { found.is_file() };
        if !destination.metadata().map_or(true, same_kind) {
            let kind = if is_folder { "folder" } else { "regular file" };
            return Err(failed(std::io::Error::other(format!("it is there, and is not a {kind}"))));
        }
        let hidden = tempfile::Builder::new()
            .prefix(".lowbit-")
            .suffix(".partial")
            .tempdir_in(destination.parent().unwrap_or(&destination))
            .map_err(|error| failed(error.kind().into()))?;
        Ok(Self { output, is_folder, destination, hidden })
    }

    fn root(&self) -> PathBuf {
        self.hidden.path().join("new")
    }

    /// Writes the output's file, or the file at `relative` in its folder, and flushes it to disk.
    pub(crate) fn write<T>(
        &self,
        relative: &Path,
        fill: impl FnOnce(&mut File, &Path) -> Result<T>,
    ) -> Result<T> {
        let within =
            |root: &Path| if self.is_folder { root.join(relative) } else { root.to_owned() };
        let (path, shown) = (within(&self.root()), within(self.output.path));
        let failed = Error::io("write", &shown);
        path.parent().map_or(Ok(()), fs::create_dir_all).map_err(&failed)?;
        let mut file = File::create_new(&path).map_err(&failed)?;
        let twin = file.try_clone().map_err(&failed)?;
        let (filling, filled) = mpsc::channel::<()>();
        std::thread::scope(|scope| {
            // The disk works while tensors are converted, and not only afterwards.
            let flusher = scope.spawn(move || {
                while filled.recv_timeout(FLUSH_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    twin.sync_data()?;
                }
                twin.sync_all()
            });
            let result = fill(&mut file, &shown);
            drop(filling);
            let flushed = flusher.join().expect("flushing does not panic");
            result.and_then(|result| flushed.map(|()| result).map_err(&failed))
        })
    }

    /// Gives the output its name.
    pub(crate) fn finish(self) -> Result<()> {
        let (path, old) = (&self.destination, self.hidden.path().join("old"));
        let is_there = path.symlink_metadata().is_ok();
        let renamed = match self.output.existing {
            Existing::Keep if is_there => Err(ErrorKind::AlreadyExists.into()),
            // No folder can be renamed over one that has files.
            _ if is_there && self.is_folder => fs::rename(path, &old).and_then(|()| {
                fs::rename(self.root(), path)
                    .or_else(|error| fs::rename(&old, path).and(Err(error)))
            }),
            _ => fs::rename(self.root(), path),
        };
        renamed.map_err(Error::io("write", self.output.path))
    }
}
