//! Opening a file or a model folder.

use crate::config::{Config, read_json};
use crate::container::Shard;
use crate::container::gguf::split;
use crate::{Entry, Error, GgufValue, Result};
use serde::Deserialize;
use serde_json::{Map, Value};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

const INDEX_ENDING: &str = ".safetensors.index.json";
const SINGLE: &str = "model.safetensors";

/// The file that says which shard holds each tensor.
#[derive(Deserialize)]
pub(crate) struct Index {
    #[serde(skip)]
    pub path: PathBuf,
    weight_map: BTreeMap<String, String>,
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

/// A safetensors file, a GGUF file with its other parts, or a model folder of safetensors files.
pub struct Checkpoint {
    path: PathBuf,
    pub(crate) is_folder: bool,
    pub(crate) shards: Vec<Shard>,
    pub(crate) index: Option<Index>,
    pub(crate) config: Config,
    /// For a model's file that is opened without its folder, that folder's config. It is not written.
    folders_config: Option<Config>,
    /// Each tensor's shard, and its place there.
    places: BTreeMap<String, (usize, usize)>,
}

impl Index {
    /// Where the shards are. Each must be inside the folder, and be there.
    fn shards(&self, folder: &Path) -> Result<BTreeSet<PathBuf>> {
        let mut shards = BTreeSet::new();
        for (tensor, shard) in &self.weight_map {
            let fault =
                |what| Error::tensor(&self.path, tensor, format!("is in {shard:?}, {what}"));
            let inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
            if !Path::new(shard).components().all(inside) || shard.contains('\\') {
                return Err(fault("which is outside the folder"));
            }
            let path: PathBuf = folder.join(shard).components().collect();
            if !shards.contains(&path) && !path.is_file() {
                return Err(fault("which is missing"));
            }
            shards.insert(path);
        }
        Ok(shards)
    }
}

/// A folder's index if it has one, and its shards.
pub(crate) fn list(folder: &Path) -> Result<(Option<Index>, BTreeSet<PathBuf>)> {
    let names = std::fs::read_dir(folder)
        .and_then(|files| files.map(|file| Ok(file?.file_name())).collect::<Result<Vec<_>, _>>())
        .map_err(Error::io("read", folder))?;
    // macOS leaves a hidden twin beside each file that it copies.
    let ending_in = |ending: &str| -> BTreeSet<_> {
        let fits = |name: &&str| name.ends_with(ending) && !name.starts_with('.');
        names.iter().filter_map(|name| name.to_str()).filter(fits).collect()
    };
    let (indexes, files) = (ending_in(INDEX_ENDING), ending_in(".safetensors"));
    if folder.join("model_index.json").exists() {
        let problem = "is a diffusers pipeline: name the folder of one of its models, such as transformer or unet";
        return Err(Error::unsupported(folder, problem));
    } else if files.contains(SINGLE) {
        // This is the file that `transformers` reads, even where there is an index too.
        return Ok((None, [folder.join(SINGLE)].into()));
    }
    let usual = format!("model{INDEX_ENDING}");
    let index = match (indexes.get(&*usual).or(indexes.first()), indexes.len()) {
        (Some(&name), count) if name == usual || count == 1 => name,
        (Some(_), _) => {
            return Err(Error::unsupported(folder, format!("has several indexes: {indexes:?}")));
        }
        (None, _) if files.is_empty() => {
            return Err(Error::unsupported(folder, "holds no safetensors file"));
        }
        (None, _) if files.len() > 1 || files.iter().any(|name| is_numbered(name)) => {
            let problem = format!("has {files:?} but no {usual} to say which make up the model");
            return Err(Error::unsupported(folder, problem));
        }
        (None, _) => return Ok((None, files.iter().map(|name| folder.join(name)).collect())),
    };
    let path = folder.join(index);
    let index = Index { path: path.clone(), ..read_json("index", &path)? };
    let shards = index.shards(folder)?;
    Ok((Some(index), shards))
}

/// Whether a file is named as one of several.
fn is_numbered(name: &str) -> bool {
    name.contains("-of-0") && !name.contains("-of-00001")
}

/// The config beside a file that is named as a model's weights. It may be all that tells their
/// layout from another with the same names and shapes.
fn folders_config(file: &Path) -> Option<Config> {
    let stem = file.file_name()?.to_str()?.strip_suffix(".safetensors")?;
    let is_the_models =
        ["model", "diffusion_pytorch_model"].contains(&stem) || stem.contains("-of-0");
    Config::read(file.parent().filter(|_| is_the_models)?).ok()
}

impl Checkpoint {
    /// Maps a checkpoint's files, which must not change while it is open. Any part of a split GGUF
    /// model opens all of them. A file that is named as a model's weights, such as
    /// `model.safetensors`, is read as the config beside it says.
    ///
    /// # Errors
    /// If a file is missing or damaged, or if a folder does not hold one model.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let (path, is_folder) = (path.as_ref().to_owned(), path.as_ref().is_dir());
        let (index, config, shards) = if is_folder {
            let ((index, paths), config) = (list(&path)?, Config::read(&path)?);
            (index, config, paths.into_iter().map(Shard::open).collect::<Result<_>>()?)
        } else {
            (None, Config::default(), split::all_parts(Shard::open(path.clone())?)?)
        };
        let folders_config = if is_folder { None } else { folders_config(&path) };

        let mut places = BTreeMap::new();
        for (number, shard) in shards.iter().enumerate() {
            for (place, entry) in shard.entries().enumerate() {
                if let Some((other, _)) = places.insert(entry.name.to_owned(), (number, place)) {
                    return Err(entry.error(format!("is also in {:?}", shards[other].path)));
                }
            }
        }
        let mut listed = index.iter().flat_map(|index| &index.weight_map);
        if let Some((name, shard)) = listed.find(|(name, _)| !places.contains_key(*name)) {
            let problem = "is missing, though the index lists it";
            return Err(Error::tensor(&path.join(shard), name, problem));
        }
        Ok(Self { path, is_folder, shards, index, config, folders_config, places })
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The metadata of a GGUF file, in the file's order and types. Of a split model it is the first
    /// part's, which holds the model's own. It is `None` for safetensors.
    pub fn gguf_metadata(&self) -> Option<&[(String, GgufValue)]> {
        self.shards.first()?.gguf.as_deref()
    }

    /// The config that says how to read the tensors.
    pub(crate) fn describing_config(&self) -> &Config {
        self.folders_config.as_ref().unwrap_or(&self.config)
    }

    /// The tensors as they are stored, in the order of their data. [`Checkpoint::contents`] joins
    /// codes to their scales.
    pub fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        self.shards.iter().flat_map(Shard::entries)
    }

    /// The stored tensor with this name.
    pub fn entry(&self, name: &str) -> Result<Entry<'_>> {
        self.find(name).ok_or_else(|| Error::tensor(&self.path, name, "does not exist"))
    }

    pub(crate) fn find(&self, name: &str) -> Option<Entry<'_>> {
        self.places.get(name).map(|&(shard, place)| self.shards[shard].entry(place))
    }

    /// The names that start with `prefix`.
    pub(crate) fn names_from<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a String> {
        let names = self.places.range(prefix.to_owned()..).map(|(name, _)| name);
        names.take_while(move |name| name.starts_with(prefix))
    }

    /// A path of this checkpoint, from its folder.
    pub(crate) fn relative<'a>(&self, path: &'a Path) -> &'a Path {
        path.strip_prefix(&self.path).unwrap_or(path)
    }
}
