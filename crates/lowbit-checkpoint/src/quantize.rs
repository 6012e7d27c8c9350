//! Quantizing a checkpoint: which tensors, and in which layout.

mod joined;
mod layer;

use crate::calibration::{self, Removed};
use crate::piece::matrices;
use crate::read::is_unknown_companion;
use crate::rewrite::rewrite;
use crate::select::{Patterns, is_layer};
use crate::{Checkpoint, Contents, Entry, Error, Layout, Output, Result, Sizes};
use layer::{Layer, Source};
use lowbit::{Block, Device, Scheme};
use std::collections::BTreeSet;

pub use layer::LayerReport;

/// How to quantize a checkpoint.
#[derive(Clone, Debug)]
pub struct QuantizeOptions {
    /// The scheme.
    pub scheme: Scheme,
    /// The layout. By default it is compressed-tensors if that can hold the result, else lowbit's.
    pub layout: Option<Layout>,
    /// Matrices to take as well as the usual ones. A pattern with `*`, `?` or `[…]` matches whole
    /// names, and one with none matches any part of a name.
    pub include: Vec<String>,
    /// Matrices to leave as they are, also if they are included.
    pub exclude: Vec<String>,
}

impl From<Scheme> for QuantizeOptions {
    fn from(scheme: Scheme) -> Self {
        Self { scheme, layout: None, include: Vec::new(), exclude: Vec::new() }
    }
}

/// What quantizing did.
#[derive(Clone, Debug)]
pub struct QuantizeReport {
    /// The quantized tensors, worst first.
    pub layers: Vec<LayerReport>,
    /// The layout that was written.
    pub layout: Layout,
    /// Why compressed-tensors could not be the default, if it could not.
    pub objection: Option<String>,
    /// The input's settings that the new weights or layout cannot keep. Their tensors are removed too.
    pub removed: Vec<String>,
    /// The size before and after.
    pub sizes: Sizes,
}

/// Writes `input` with its matrices named `*.weight` quantized, less embeddings and the output
/// head. Of a model that is already quantized, it takes the quantized tensors instead: exactly
/// where the blocks stay and the element is the same or its FNUZ or OCP twin, and else through f32.
pub fn quantize(
    input: &Checkpoint,
    output: Output,
    device: &Device,
    options: &QuantizeOptions,
) -> Result<QuantizeReport> {
    let contents = input.contents()?;
    let chosen = choose(&contents, options)?;
    let has_config = input.config.exists();
    let taken: BTreeSet<_> = chosen.iter().map(|(source, _)| source.name()).collect();
    let left = || contents.plain.iter().filter(|entry| !taken.contains(entry.name));
    let in_layout = |layout: Layout| -> Result<Vec<Layer>> {
        let layer = |&(source, scheme): &(_, Scheme)| {
            Layer::new(source, scheme, layout, has_config, device)
        };
        let mut layers: Vec<_> = chosen.iter().map(layer).collect();
        Layer::join(&mut layers);
        layers.iter().try_for_each(|layer| layer.check(&layers[0]))?;
        match left().find(|entry| layout != Layout::Lowbit && misleads(entry, &taken)) {
            Some(entry) => Err(entry.error(format!("would be misread in the {layout} layout"))),
            None => Ok(layers),
        }
    };
    let preferred = options.layout.unwrap_or(Layout::CompressedTensors);
    let (layers, layout, objection) = match in_layout(preferred) {
        Err(Error::Tensor { name, problem, .. }) if options.layout.is_none() => {
            (in_layout(Layout::Lowbit)?, Layout::Lowbit, Some(format!("{name:?} {problem}")))
        }
        layers => (layers?, preferred, None),
    };

    let scheme = layers[0].scheme;
    let width = if let Block::Tile { cols, .. } = scheme.block() { cols as usize } else { 1 };
    let ragged =
        chosen.iter().any(|(source, _)| !matrices(source.shape())[2].is_multiple_of(width));
    // A tied head is in no file, but is a linear module all the same.
    let head = Some("lm_head.weight").filter(|name| !taken.contains(name));
    let left = left().filter(|entry| entry.shape.len() == 2).map(|entry| entry.name).chain(head);
    let ignored: BTreeSet<_> = left.filter_map(|name| name.strip_suffix(".weight")).collect();
    let mut config = layout.config(scheme, ragged, &Vec::from_iter(ignored));
    let Removed { settings: removed, tensors } = calibration::carry_over(input, &mut config);

    let (mut layers, sizes) =
        rewrite(input, output, &layers, &tensors, &[("quantization_config", config)])?;
    layers.sort_by(|a, b| b.error.abs().total_cmp(&a.error.abs()).then(a.name.cmp(&b.name)));
    Ok(QuantizeReport { layers, layout, objection, removed, sizes })
}

/// Whether a tensor that is passed through looks like codes that lost their scale, or like part of
/// one of the quantized tensors.
fn misleads(entry: &Entry, quantized: &BTreeSet<&str>) -> bool {
    let extends = |(end, _)| quantized.contains(&entry.name[..end]);
    entry.is_narrow() && entry.name.ends_with("weight")
        || entry.name.match_indices('_').any(extends)
        || entry.name.match_indices('.').any(|(dot, _)| {
            let weight = format!("{}.weight", &entry.name[..dot]);
            quantized.contains(&*weight) && is_unknown_companion(entry.name, &weight)
        })
}

/// The tensors to write as codes, each with its scheme. A quantized one that is excluded keeps its.
fn choose<'a>(
    contents: &'a Contents<'a>,
    options: &QuantizeOptions,
) -> Result<Vec<(Source<'a>, Scheme)>> {
    let is_matrix = |entry: &&Entry| {
        let signed = entry.dtype().is_some_and(|dtype| dtype != lowbit::DType::E8M0);
        entry.is_float() && signed && entry.shape.len() == 2 && !entry.is_empty()
    };
    let plain = contents.plain.iter().filter(is_matrix).copied().map(Source::Plain);
    let sources: Vec<_> = contents.weights.iter().map(Source::Quantized).chain(plain).collect();
    let names: Vec<_> = sources.iter().map(|source| source.name()).collect();
    let include = Patterns::new(&options.include, &names)?;
    // What would not be quantized anyway may be excluded too. A tied head is in no file.
    let others = contents.plain.iter().map(|entry| entry.name).chain(["lm_head.weight"]);
    let exclude = Patterns::new(&options.exclude, &others.chain(names).collect::<Vec<_>>())?;
    let usual = |name: &str| {
        contents.weights.is_empty()
            && (name == "weight" || name.ends_with(".weight"))
            && is_layer(name)
    };
    let scheme = |source: Source| match (source, exclude.matches(source.name())) {
        (Source::Quantized(weight), true) => Some(weight.scheme),
        (Source::Quantized(_), false) => Some(options.scheme),
        (Source::Plain(Entry { name, .. }), excluded) => {
            (!excluded && (usual(name) || include.matches(name))).then_some(options.scheme)
        }
    };
    let chosen: Vec<_> = sources.into_iter().filter_map(|it| Some((it, scheme(it)?))).collect();
    if chosen.is_empty() {
        let problem = "has no matrix to quantize: those named *.weight are taken, less embeddings and the output head, and others only if they are included";
        return Err(Error::unsupported(contents.path, problem));
    }
    Ok(chosen)
}
