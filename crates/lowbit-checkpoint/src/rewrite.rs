//! Writing a checkpoint anew, with some of its tensors converted and everything else carried along.

use crate::config::{CONFIG, json_text};
use crate::container::gguf::split;
use crate::container::{Planned, Shard, open_file, safetensors};
use crate::described::{self, Description};
use crate::entry::{Stored, stored_type};
use crate::output::Staging;
use crate::piece::PIECE;
use crate::read::markers;
use crate::{Checkpoint, Entry, Error, Output, Result};
use lowbit::{DType, Device, Tensor};
use rayon::prelude::*;
use serde_json::{Value, json};
use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

/// The tensors that are converted at once. It bounds memory on a machine with many cores.
const MAX_LANES: usize = 8;
/// The bytes of a copy that hold the file's lock at a time.
const COPY_BYTES: usize = 8 << 20;

/// The size before and after: of all files for a folder, and of its tensors for a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sizes {
    /// The input's.
    pub input_bytes: u64,
    /// The output's.
    pub output_bytes: u64,
}

/// The making of some new tensors out of stored ones.
pub(crate) trait Conversion: Sync {
    type Report: Send;

    /// What it replaces. The new tensors go in the shard of the first.
    fn inputs(&self) -> Vec<Entry<'_>>;
    fn outputs(&self) -> Vec<Planned>;
    /// What lowbit's own layout must say of the first output.
    fn description(&self) -> Option<Description> {
        None
    }
    fn run(&self, sink: &Sink) -> Result<Self::Report>;
}

/// A file whose header is written, and whose tensors can be filled in any order.
pub(crate) struct Sink<'a> {
    file: Mutex<&'a mut File>,
    path: &'a Path,
    starts: HashMap<&'a str, usize>,
    written: &'a (dyn Fn(usize) + Sync),
}

impl Sink<'_> {
    /// Writes bytes at an offset within a planned tensor.
    pub(crate) fn write(&self, name: &str, offset: usize, bytes: &[u8]) -> Result<()> {
        let mut file = self.file.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        file.seek(SeekFrom::Start((self.starts[name] + offset) as u64))
            .and_then(|_| file.write_all(bytes))
            .map_err(Error::io("write", self.path))?;
        (self.written)(bytes.len());
        Ok(())
    }

    /// Writes values from a position within a planned tensor, which must be on a byte.
    pub(crate) fn write_values(&self, name: &str, first: usize, values: &Tensor) -> Result<()> {
        let bits = values.dtype().bits() as usize;
        let write = |bytes: &[u8]| self.write(name, first * bits / 8, bytes);
        // Spare bits must be cleared, which takes a copy.
        if (values.len() * bits).is_multiple_of(8) {
            values.with_bytes(write)?
        } else {
            write(&values.to_bytes()?)
        }
    }
}

/// What goes into one output file.
struct ShardPlan<'a, C> {
    shard: &'a Shard,
    conversions: Vec<&'a C>,
    copies: Vec<Entry<'a>>,
    tensors: Vec<Planned>,
    header: Vec<u8>,
}

impl<'a, C: Conversion> ShardPlan<'a, C> {
    /// The file takes its name and metadata from the first of `parts`, and its tensors from them all.
    fn new(parts: &'a [Shard], all: &'a [C], replaced: &HashSet<&str>) -> Result<Self> {
        let shard = &parts[0];
        let is_here = |path: &Path| parts.iter().any(|part| part.path == path);
        let conversions: Vec<_> = all.iter().filter(|it| is_here(it.inputs()[0].path)).collect();
        let entries = parts.iter().flat_map(Shard::entries);
        let copies: Vec<_> = entries.filter(|entry| !replaced.contains(entry.name)).collect();
        let copied = |entry: &Entry| {
            let dtype = match entry.stored {
                Stored::Plain(dtype) => dtype,
                Stored::Gguf(_) if entry.is_q8_0() => stored_type(DType::F32),
                Stored::Gguf(_) => return Err(entry.unreadable()),
            };
            Ok(Planned { name: entry.name.to_owned(), dtype, shape: entry.shape.to_vec() })
        };
        let mut tensors = copies.iter().map(copied).collect::<Result<Vec<_>>>()?;
        tensors.extend(conversions.iter().flat_map(|conversion| conversion.outputs()));
        // Widest first, so that every tensor stays aligned to its own type.
        tensors.sort_by_key(|tensor| std::cmp::Reverse(tensor.dtype.bitsize()));

        let mut metadata = shard.text_metadata();
        for key in markers::METADATA {
            if metadata.as_mut().is_some_and(|entries| entries.remove(key).is_some()) {
                metadata.take_if(|entries| entries.is_empty());
            }
        }
        let describe = |it: &&C| Some((it.outputs().swap_remove(0).name, it.description()?));
        let descriptions: BTreeMap<_, _> = conversions.iter().filter_map(describe).collect();
        if !descriptions.is_empty() {
            let text = described::write(descriptions);
            metadata.get_or_insert_default().insert(described::KEY.into(), text);
        }
        let header = safetensors::write(&shard.path, &tensors, metadata)?;
        Ok(Self { shard, conversions, copies, tensors, header })
    }

    fn write(
        &self,
        file: &mut File,
        path: &Path,
        written: &(dyn Fn(usize) + Sync),
    ) -> Result<Vec<C::Report>> {
        file.write_all(&self.header).map_err(Error::io("write", path))?;
        let starts = self.tensors.iter().scan(self.header.len(), |end, tensor| {
            Some((&*tensor.name, std::mem::replace(end, *end + tensor.bits() / 8)))
        });
        let sink = Sink { file: Mutex::new(file), path, starts: starts.collect(), written };
        let jobs = self.copies.len() + self.conversions.len();
        let reports = in_lanes(jobs, |job| match self.copies.get(job) {
            Some(entry) => copy(entry, &sink).map(|()| None),
            None => self.conversions[job - self.copies.len()].run(&sink).map(Some),
        })?;
        Ok(reports.into_iter().flatten().collect())
    }
}

/// Carries a tensor along. Safetensors has no Q8_0, so that becomes f32, which holds it exactly.
fn copy(entry: &Entry, sink: &Sink) -> Result<()> {
    if entry.is_q8_0() {
        return (0..entry.len()).step_by(PIECE).try_for_each(|start| {
            let range = start..entry.len().min(start + PIECE);
            let values = entry.load_range(&Device::host(), range, DType::F32)?;
            sink.write_values(entry.name, start, &values)
        });
    }
    let mut chunks = entry.bytes.chunks(COPY_BYTES).enumerate();
    chunks.try_for_each(|(i, chunk)| sink.write(entry.name, i * COPY_BYTES, chunk))
}

/// Runs jobs a few at a time, until one fails. Results come in no fixed order.
fn in_lanes<T: Send>(jobs: usize, run: impl Fn(usize) -> Result<T> + Sync) -> Result<Vec<T>> {
    let next = AtomicUsize::new(0);
    let lane = |_| {
        std::iter::from_fn(|| Some(next.fetch_add(1, Relaxed)).filter(|&job| job < jobs))
            .map(|job| run(job).inspect_err(|_| next.store(jobs, Relaxed)))
    };
    (0..rayon::current_num_threads().min(MAX_LANES)).into_par_iter().flat_map_iter(lane).collect()
}

/// Refuses a safetensors file that was made from one part of a split GGUF model.
fn check_whole(input: &Checkpoint) -> Result<()> {
    match input.shards.iter().find_map(|it| it.metadata_entry(split::COUNT)?.parse::<u64>().ok()) {
        Some(parts @ 2..) => {
            let problem =
                format!("is one of the {parts} parts of a model; convert the GGUF files instead");
            Err(Error::unsupported(input.path(), problem))
        }
        _ => Ok(()),
    }
}

/// Writes `input` with these conversions made, less the `removed` tensors and the markers of its
/// layout, and with these `settings` in its config in place of what that said about quantization.
pub(crate) fn rewrite<C: Conversion>(
    input: &Checkpoint,
    output: Output,
    conversions: &[C],
    removed: &[Entry],
    settings: &[(&str, Value)],
) -> Result<(Vec<C::Report>, Sizes)> {
    check_whole(input)?;
    let replaced = conversions.iter().flat_map(C::inputs).map(|entry| entry.name);
    let marks = input.entries().filter(|entry| input.is_marker(entry));
    let dropped = removed.iter().copied().chain(marks).map(|entry| entry.name);
    let replaced = replaced.chain(dropped).collect();
    // A folder keeps its shards, and the parts of a split GGUF model become one file.
    let files = input.shards.chunks(if input.is_folder { 1 } else { input.shards.len() });
    let plan = |parts| ShardPlan::new(parts, conversions, &replaced);
    let plans = files.map(plan).collect::<Result<Vec<_>>>()?;
    let (mut places, mut output_bytes) = (BTreeMap::new(), 0);
    for (shard, tensor) in plans.iter().flat_map(|it| std::iter::repeat(it.shard).zip(&it.tensors))
    {
        output_bytes += tensor.bits() as u64 / 8;
        if places.insert(&tensor.name, input.relative(&shard.path).to_string_lossy()).is_some() {
            return Err(Error::tensor(&shard.path, &tensor.name, "has a name that a result needs"));
        }
    }
    let (listing, config_path) = (input.listing()?, input.path().join(CONFIG));
    let files =
        input.shards.iter().map(|shard| &shard.path).chain(&listing.copied).chain([&config_path]);
    let inputs: Vec<_> = files.map(PathBuf::as_path).chain([input.path()]).collect();
    let staging = Staging::new(output, input.is_folder.then(|| input.path()), &inputs)?;

    let done = AtomicU64::new(0);
    let written = |bytes: usize| {
        (output.progress)(done.fetch_add(bytes as u64, Relaxed) + bytes as u64, output_bytes);
    };
    let mut reports = Vec::new();
    for plan in &plans {
        reports.extend(
            staging.write(&plan.shard.path, |file, path| plan.write(file, path, &written))?,
        );
    }
    for other in &listing.copied {
        staging.write(other, |file, path| {
            std::io::copy(&mut open_file(other)?, file).map_err(Error::io("write", path))
        })?;
    }
    let index = input.index.as_ref().map(|index| {
        let mut text = Value::Object(index.rest.clone());
        text["weight_map"] = json!(places);
        if let Some(total) = text.pointer_mut("/metadata/total_size") {
            *total = json!(output_bytes);
        }
        (&index.path, json_text(&text))
    });
    let config = input.config.rewritten(settings).map(|text| (&config_path, text));
    for (source, text) in index.into_iter().chain(config) {
        staging.write(source, |file, path| {
            file.write_all(text.as_bytes()).map_err(Error::io("write", path))
        })?;
    }
    let folder_bytes = staging.finish()?;
    let sizes = match input.is_folder {
        true => Sizes { input_bytes: listing.bytes, output_bytes: folder_bytes },
        false => Sizes {
            input_bytes: input.entries().map(|entry| entry.size_bytes() as u64).sum(),
            output_bytes,
        },
    };
    Ok((reports, sizes))
}

/// Writes one tensor as a safetensors file, which must not overlap any of `inputs`.
pub fn save(name: &str, tensor: &Tensor, output: Output, inputs: &[&Checkpoint]) -> Result<()> {
    let (dtype, shape) = (stored_type(tensor.dtype()), tensor.shape().to_vec());
    let header =
        safetensors::write(output.path, &[Planned { name: name.into(), dtype, shape }], None)?;
    let shards = inputs.iter().flat_map(|input| &input.shards).map(|shard| shard.path.as_path());
    let inputs: Vec<_> = inputs.iter().map(|input| input.path()).chain(shards).collect();
    let (staging, bytes) = (Staging::new(output, None, &inputs)?, tensor.to_bytes()?);
    staging.write(output.path, |file, path| {
        file.write_all(&header)
            .and_then(|()| file.write_all(&bytes))
            .map_err(Error::io("write", path))
    })?;
    staging.finish().map(drop)
}
