//! Tensors and metadata that only describe the input's layout. No conversion carries them along,
//! because they would be false of its output. [`crate::config`] does the same for a config's keys.

use super::{comfy, modelopt};
use crate::container::gguf::split;
use crate::{Checkpoint, Entry, described};
use lowbit::Device;

pub(crate) const METADATA: [&str; 7] = [
    described::KEY,
    comfy::METADATA,
    modelopt::METADATA,
    "general.file_type",
    split::COUNT,
    split::NUMBER,
    split::TENSORS,
];

impl Checkpoint {
    pub(crate) fn is_marker(&self, entry: &Entry) -> bool {
        let ending = entry.name.rsplit('.').next().unwrap_or_default();
        let module = &entry.name[..entry.name.len() - ending.len()];
        let beside = |ending| self.find(&[module, ending].concat());
        match ending {
            comfy::LAYER_MARK | comfy::OLD_MARK => true,
            // Some of ComfyUI's files give a scale of one to the layers that they leave unquantized.
            comfy::OLD_SCALE => {
                beside("weight").is_some_and(|it| it.is_float() && !it.is_narrow()) && is_one(entry)
            }
            // compressed-tensors records the shape of packed codes.
            "weight_shape" => beside("weight_packed").is_some(),
            _ => false,
        }
    }
}

fn is_one(entry: &Entry) -> bool {
    let value = || entry.load(&Device::host()).ok()?.cast(lowbit::DType::F32).ok()?.to_vec().ok();
    entry.len() == 1 && value() == Some(vec![1.0f32])
}
