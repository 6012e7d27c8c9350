//! lowbit's own layout, in which a metadata entry describes each quantized tensor.

use crate::{Checkpoint, Error, Result, Weight};
use lowbit::{Block, Global, Scale, ScaleRule, Scheme};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The name of the metadata entry, and of the method in a config.
pub(crate) const KEY: &str = "lowbit";
const LATEST: u32 = 2;
pub(crate) const SCALES: &str = "_scale";

/// The ending of a whole-tensor scale's name.
pub(crate) fn global_ending(global: Global) -> &'static str {
    match global {
        Global::Multiplies => "_scale_2",
        Global::Divides => "_global_scale",
    }
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(default)]
    weights: T,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum StoredBlock {
    Tensor,
    Row,
    Tile(u32, u32),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum StoredScale {
    Float,
    E8m0,
    E4m3Multiplied,
    E4m3Divided,
}

/// What a reader needs to know of one tensor.
#[derive(Serialize, Deserialize)]
pub(crate) struct Description {
    shape: Vec<usize>,
    element: String,
    block: StoredBlock,
    scale: StoredScale,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    transposed: bool,
}

impl Description {
    pub(crate) fn new(shape: &[usize], scheme: Scheme, transposed: bool) -> Self {
        let block = match scheme.block() {
            Block::Tensor => StoredBlock::Tensor,
            Block::Row => StoredBlock::Row,
            Block::Tile { rows, cols } => StoredBlock::Tile(rows, cols),
        };
        let scale = match scheme.scale() {
            Scale::F32 | Scale::PowerOfTwo(_) => StoredScale::Float,
            Scale::E8M0(_) => StoredScale::E8m0,
            Scale::E4M3(Global::Multiplies) => StoredScale::E4m3Multiplied,
            Scale::E4M3(Global::Divides) => StoredScale::E4m3Divided,
        };
        Self {
            shape: shape.to_vec(),
            element: scheme.element().name().to_owned(),
            block,
            scale,
            transposed,
        }
    }

    fn scheme(&self) -> Result<Scheme, Box<dyn std::error::Error>> {
        let block = match self.block {
            StoredBlock::Tensor => Block::Tensor,
            StoredBlock::Row => Block::Row,
            StoredBlock::Tile(rows, cols) => Block::Tile { rows, cols },
        };
        let scale = match self.scale {
            StoredScale::Float => Scale::F32,
            StoredScale::E8m0 => Scale::E8M0(ScaleRule::Floor),
            StoredScale::E4m3Multiplied => Scale::E4M3(Global::Multiplies),
            StoredScale::E4m3Divided => Scale::E4M3(Global::Divides),
        };
        Ok(Scheme::new(self.element.parse()?, block, scale)?)
    }
}

/// The earliest version that can describe the tensors, so that older readers open what they can.
pub(crate) fn version(any_transposed: bool) -> u32 {
    if any_transposed { LATEST } else { 1 }
}

/// The text of the metadata entry.
pub(crate) fn write(weights: BTreeMap<String, Description>) -> String {
    let version = version(weights.values().any(|it| it.transposed));
    serde_json::to_string(&Versioned { version, weights }).expect("it is serializable")
}

/// The tensors that a checkpoint's metadata describes.
pub(crate) fn read(checkpoint: &Checkpoint) -> Result<Vec<Weight<'_>>> {
    let mut weights = Vec::new();
    for shard in &checkpoint.shards {
        let Some(text) = shard.metadata.as_ref().and_then(|all| all.get(KEY)) else { continue };
        let damaged = |error| {
            Error::damaged("lowbit file", &shard.path, format!("its {KEY:?} metadata: {error}"))
        };
        let Versioned::<serde::de::IgnoredAny> { version, .. } =
            serde_json::from_str(text).map_err(damaged)?;
        if !(1..=LATEST).contains(&version) {
            let problem =
                format!("is in layout version {version}, and this lowbit reads up to {LATEST}");
            return Err(Error::unsupported(&shard.path, problem));
        }
        let listed: Versioned<BTreeMap<String, Description>> =
            serde_json::from_str(text).map_err(damaged)?;
        for (name, description) in listed.weights {
            let part = |ending: &str| checkpoint.entry(&[&name, ending].concat());
            let (codes, scales) = (part("")?, Some(part(SCALES)?));
            let scheme = description
                .scheme()
                .map_err(|error| codes.error(format!("is described wrongly: {error}")))?;
            let global = scheme.global().map(|global| part(global_ending(global))).transpose()?;
            // Version 1 has no such field, and holds gpt-oss's experts as their blocks did.
            let from_blocks = version == 1
                && description.shape.len() == 3
                && checkpoint.describing_config().get("model_type") == "gpt_oss";
            let (shape, transposed) = (description.shape, description.transposed || from_blocks);
            let weight = Weight { transposed, global, ..Weight::new(codes, shape, scheme, scales) };
            weights.push(weight.checked()?);
        }
    }
    Ok(weights)
}
