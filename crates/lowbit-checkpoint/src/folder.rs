//! The files of a model folder that are not its tensors: which are carried along, and which may be
//! deleted when the model is replaced.

use crate::checkpoint::list;
use crate::config::{CONFIG, MODELOPT_CONFIG};
use crate::{Checkpoint, Error, Result};
use glob::Pattern;
use std::collections::HashSet;
use std::path::{Path, PathBuf};
use walkdir::{DirEntry, WalkDir};

/// The names under which publishers put the same weights in other formats. Weights under any other
/// name, such as an adapter's or those in `2_Dense`, are another part of the model.
const COPIES: &[&str] = &[
    "model*.safetensors*",
    "*pytorch_model*",
    "consolidated*",
    "tf_model*",
    "flax_model*",
    "rust_model*",
    "model.ckpt*",
    "model.pt*",
    "*.gguf",
    "*.onnx*",
    "*.tflite",
    "original/*",
    "onnx/*",
    "openvino/*",
    "coreml/*",
    "metal/*",
];
/// What `transformers` saves beside the weights.
const SETTINGS: &[&str] = &[
    "*config.json",
    "tokenizer*.json",
    "*.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.j*",
];

/// Whether a path in a folder matches a pattern. One with no `/` matches only at the top.
fn is_among(patterns: &[&str], relative: &Path) -> bool {
    let nested = relative.components().count() > 1;
    let matches = |text: &&str| Pattern::new(text).is_ok_and(|it| it.matches_path(relative));
    patterns.iter().filter(|text| text.contains('/') == nested).any(matches)
}

/// Something in a model's folder that a conversion does not carry along.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeftOut {
    /// Its path in the folder.
    pub path: PathBuf,
    /// Why, as in "another copy of the weights".
    pub reason: &'static str,
}

/// What lies in a model's folder, less version control and caches.
#[derive(Default)]
pub(crate) struct Listing {
    /// The files to copy as they are.
    pub copied: Vec<PathBuf>,
    pub left_out: Vec<LeftOut>,
    /// The size of all its files.
    pub bytes: u64,
}

/// Everything under `folder` but the folders themselves, in order. Links are not followed.
fn walk(folder: &Path, enter: impl FnMut(&DirEntry) -> bool) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for found in
        WalkDir::new(folder).min_depth(1).sort_by_file_name().into_iter().filter_entry(enter)
    {
        let found = found.map_err(|error| {
            let path = error.path().unwrap_or(folder).to_owned();
            Error::io("read", &path)(error.into())
        })?;
        if !found.file_type().is_dir() {
            paths.push(found.into_path());
        }
    }
    Ok(paths)
}

impl Checkpoint {
    pub(crate) fn listing(&self) -> Result<Listing> {
        let mut listing = Listing::default();
        if !self.is_folder {
            return Ok(listing);
        }
        let index = self.index.as_ref().map(|index| &index.path);
        let tensors = self.shards.iter().map(|shard| &shard.path).chain(index);
        let rewritten: HashSet<_> = tensors
            .map(|path| self.relative(path))
            .chain([CONFIG, MODELOPT_CONFIG].map(Path::new))
            .collect();
        for path in walk(self.path(), |it| it.file_name() != ".git" && it.file_name() != ".cache")?
        {
            // A download cache keeps each file as a link, so links to files are followed.
            let found = path.metadata().map_err(Error::io("read", &path))?;
            listing.bytes += if found.is_file() { found.len() } else { 0 };
            let relative = self.relative(&path);
            let reason = match () {
                () if rewritten.contains(relative) => continue,
                () if found.is_dir() => "a link to a folder",
                () if !found.is_file() => "not a regular file",
                () if is_among(COPIES, relative) => "another copy of the weights",
                () => {
                    listing.copied.push(path);
                    continue;
                }
            };
            listing.left_out.push(LeftOut { path: relative.into(), reason });
        }
        Ok(listing)
    }

    /// What a conversion of this folder does not carry along.
    ///
    /// # Errors
    /// If part of the folder cannot be read.
    pub fn left_out(&self) -> Result<Vec<LeftOut>> {
        Ok(self.listing()?.left_out)
    }
}

/// The first thing in `folder` that is no part of a model there. `rewritten` is the paths in it that
/// the new model has too.
pub(crate) fn first_stranger(
    folder: &Path,
    rewritten: &HashSet<PathBuf>,
) -> Result<Option<PathBuf>> {
    let old_model = list(folder).ok();
    let is_the_models = |path: &Path, relative: &Path| {
        old_model.as_ref().is_some_and(|(index, shards)| {
            shards.contains(path)
                || index.as_ref().is_some_and(|index| index.path == path)
                || rewritten.contains(relative)
                || is_among(SETTINGS, relative)
        })
    };
    let stranger = |path: PathBuf| {
        let relative = path.strip_prefix(folder).ok()?;
        // macOS leaves this file in any folder that is looked at.
        (!is_the_models(&path, relative) && !path.ends_with(".DS_Store"))
            .then(|| relative.to_owned())
    };
    Ok(walk(folder, |_| true)?.into_iter().find_map(stranger))
}
