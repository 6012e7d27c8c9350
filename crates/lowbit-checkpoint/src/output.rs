//! An output that appears whole or not at all, and never in place of an input.

use crate::folder::first_stranger;
use crate::{Error, Result};
use std::cell::Cell;
use std::collections::HashSet;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use tempfile::TempDir;

const FLUSH_INTERVAL: Duration = Duration::from_millis(20);

/// What to do about an output that is there already.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Existing {
    /// Fail, unless it is an empty folder.
    #[default]
    Keep,
    /// Replace it, once the new one is complete. A folder that holds more than a model is refused.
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

/// The hidden folders of this process. Its lock is held while anything in one is created or renamed.
static PARTIAL: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn partial_outputs() -> MutexGuard<'static, Vec<PathBuf>> {
    PARTIAL.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Removes every output that is still being written, for a program that is about to exit on a signal.
/// Conversions never finish after this.
pub fn abandon_outputs() {
    let folders = partial_outputs();
    for folder in folders.iter() {
        // Nothing more can be done about one that cannot be removed.
        let _ = fs::remove_dir_all(folder);
    }
    std::mem::forget(folders);
}

/// A hidden folder beside the output, which holds it until it is complete. Dropping it removes it.
pub(crate) struct Staging<'a> {
    output: Output<'a>,
    /// The input, if it is a folder. The output is then one too.
    folder: Option<&'a Path>,
    inputs: &'a [&'a Path],
    /// The output, with its parent resolved.
    destination: PathBuf,
    hidden: TempDir,
    bytes: Cell<u64>,
}

/// `path` with the links in its parent resolved. Folders that do not exist yet are kept by name.
fn resolved(path: &Path) -> std::io::Result<PathBuf> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return path.canonicalize();
    };
    match Path::new(".").join(parent).canonicalize() {
        Err(error) if error.kind() == ErrorKind::NotFound => resolved(parent),
        parent => parent,
    }
    .map(|parent| parent.join(name))
}

/// Takes from `path` each permission that `like` does not give to its group or to others.
fn restrict(path: &Path, like: &Path) -> std::io::Result<()> {
    #[cfg(unix)]
    if let Ok(like) = like.metadata() {
        use std::os::unix::fs::{MetadataExt, PermissionsExt};
        let own = path.metadata()?;
        // To `like`, the members of another group are others.
        let group =
            if own.gid() == like.gid() { like.mode() & 0o070 } else { (like.mode() & 0o007) << 3 };
        let allowed = 0o7700 | group | like.mode() & 0o007;
        fs::set_permissions(path, fs::Permissions::from_mode(own.mode() & allowed))?;
    }
    Ok(())
}

/// Refuses to replace what must not be, or what was not asked to be.
fn check_replaceable(
    output: Output,
    destination: &Path,
    folder: Option<&Path>,
    inputs: &[&Path],
) -> Result<()> {
    let path = output.path;
    if destination.symlink_metadata().is_err() {
        return Ok(());
    }
    if let Some(input) = folder.filter(|_| destination.is_dir()) {
        let rewritten: HashSet<_> =
            inputs.iter().filter_map(|it| Some(it.strip_prefix(input).ok()?.to_owned())).collect();
        let refuse = |why: String| {
            Err(Error::unsupported(
                path,
                format!("{why}, so it is never replaced; name a new folder"),
            ))
        };
        if Path::new(".").canonicalize().is_ok_and(|it| it.starts_with(destination)) {
            return refuse("is the working folder or holds it".into());
        } else if let Some(stranger) = first_stranger(destination, &rewritten)? {
            return refuse(format!("holds {stranger:?}, which is no part of a model"));
        } else if fs::read_dir(destination).is_ok_and(|mut entries| entries.next().is_none()) {
            return Ok(());
        }
    }
    let same_kind =
        |found: fs::Metadata| if folder.is_some() { found.is_dir() } else { found.is_file() };
    if output.existing == Existing::Keep {
        Err(Error::Exists(path.to_owned()))
    } else if !destination.metadata().map_or(true, same_kind) {
        let kind = if folder.is_some() { "folder" } else { "regular file" };
        Err(Error::io("write", path)(std::io::Error::other(format!(
            "it is there, and is not a {kind}"
        ))))
    } else {
        Ok(())
    }
}

impl<'a> Staging<'a> {
    /// `inputs` are every file and folder that is read.
    pub(crate) fn new(
        output: Output<'a>,
        folder: Option<&'a Path>,
        inputs: &'a [&'a Path],
    ) -> Result<Self> {
        let (path, failed) = (output.path, Error::io("write", output.path));
        let destination = resolved(path).map_err(&failed)?;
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
        let ending = path.extension().unwrap_or_default();
        if ["gguf", "onnx", "pt", "pth", "ckpt", "npz", "h5"]
            .iter()
            .any(|other| ending.eq_ignore_ascii_case(other))
        {
            return Err(Error::unsupported(
                path,
                "is named as another format, and lowbit writes only safetensors",
            ));
        }
        check_replaceable(output, &destination, folder, inputs)?;

        let (parent, mut partial) =
            (destination.parent().unwrap_or(&destination), partial_outputs());
        fs::create_dir_all(parent).map_err(&failed)?;
        let mut builder = tempfile::Builder::new();
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
        let hidden = builder.prefix(".lowbit-").suffix(".partial").tempdir_in(parent);
        let hidden = hidden.map_err(|error| failed(error.kind().into()))?;
        partial.retain(|folder| folder.exists());
        partial.push(hidden.path().into());
        Ok(Self { output, folder, inputs, destination, hidden, bytes: Cell::new(0) })
    }

    /// A file with no name, on the output's disk.
    pub(crate) fn scratch(&self) -> Result<File> {
        tempfile::tempfile_in(self.hidden.path()).map_err(Error::io("write", self.output.path))
    }

    fn root(&self) -> PathBuf {
        self.hidden.path().join("new")
    }

    /// Creates the output's twin of an input file, and the folders above it. None is more readable
    /// than its original.
    fn create(&self, source: &Path) -> std::io::Result<File> {
        let _not_abandoned = partial_outputs();
        let Some((folder, relative)) =
            self.folder.and_then(|it| Some((it, source.strip_prefix(it).ok()?)))
        else {
            let file = File::create_new(self.root())?;
            let mut files = self.inputs.iter().filter(|input| input.is_file());
            return files.try_for_each(|input| restrict(&self.root(), input)).map(|()| file);
        };
        let path = self.root().join(relative);
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let file = File::create_new(&path)?;
        relative
            .ancestors()
            .try_for_each(|it| restrict(&self.root().join(it), &folder.join(it)))?;
        Ok(file)
    }

    /// Writes the output's file, or its folder's twin of the file `source`, and flushes it to disk.
    pub(crate) fn write<T>(
        &self,
        source: &Path,
        fill: impl FnOnce(&mut File, &Path) -> Result<T>,
    ) -> Result<T> {
        let relative = self.folder.and_then(|folder| source.strip_prefix(folder).ok());
        let shown = relative.map_or(self.output.path.to_owned(), |it| self.output.path.join(it));
        let failed = Error::io("write", &shown);
        let mut file = self.create(source).map_err(&failed)?;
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
            let size = flushed
                .and_then(|()| file.metadata())
                .map(|it| self.bytes.update(|all| all + it.len()));
            result.and_then(|result| size.map(|()| result).map_err(&failed))
        })
    }

    /// Gives the output its name. The result is the size of its files.
    pub(crate) fn finish(self) -> Result<u64> {
        let (path, old) = (&self.destination, self.hidden.path().join("old"));
        // Something may have been put there meanwhile.
        check_replaceable(self.output, path, self.folder, self.inputs)?;
        let _not_abandoned = partial_outputs();
        let failed = Error::io("write", self.output.path);
        restrict(&self.root(), path).map_err(&failed)?;
        let renamed = match path.symlink_metadata() {
            // No folder can be renamed over one that has files.
            Ok(_) if self.folder.is_some() => fs::rename(path, &old).and_then(|()| {
                fs::rename(self.root(), path)
                    .or_else(|error| fs::rename(&old, path).and(Err(error)))
            }),
            _ => fs::rename(self.root(), path),
        };
        renamed.map(|()| self.bytes.get()).map_err(failed)
    }
}
