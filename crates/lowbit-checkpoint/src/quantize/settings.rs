//! What a plan changes in the model's config.

use super::loaders::decodes_on_load;
use super::plan::{Plan, Request};
use super::targets::groups;
use crate::architecture::{Architecture, Reason};
use crate::layout::config;
use crate::{Layout, Loader, described};
use lowbit::DType;
use serde_json::{Value, json};
use std::collections::BTreeSet;

/// The `quantization_config` of a plan.
pub(super) fn quantization_config(request: Request, plan: &Plan) -> Value {
    let known = request.model.architecture();
    match plan.layout {
        Layout::Lowbit => {
            config::lowbit(described::version(plan.layers.iter().any(|it| it.source.transposed)))
        }
        Layout::GptOss => config::gpt_oss(),
        Layout::DeepSeek => config::deepseek(&plain_modules(plan, known, true)),
        Layout::CompressedTensors => {
            let towers = plan.left.iter().filter_map(|(entry, _)| known?.tower(entry.name));
            let towers: BTreeSet<_> = towers.map(|name| format!(r"re:(.*\.)?{name}\..*")).collect();
            let ignored: Vec<_> =
                plain_modules(plan, known, false).into_iter().chain(towers).collect();
            config::compressed_tensors(&groups(plan, known), &ignored)
        }
    }
}

/// Adds to `settings`, whose first is the `quantization_config`, what these loaders need. Gives a note if
/// that changes how the model runs.
///
/// Told to `dequantize`, `transformers` decodes weights as it loads them. Otherwise it waits for a call
/// of the whole model, which not every program makes, and decodes MX and NVFP4 only to bf16.
pub(super) fn suit_loaders(
    request: Request,
    plan: &Plan,
    loaders: &[Loader],
    settings: &mut Vec<(&'static str, Value)>,
) -> Option<String> {
    let (known, config) = (request.model.architecture()?, &request.input.config);
    let decodes =
        loaders.contains(&Loader::Transformers) && plan.layout == Layout::CompressedTensors;
    let on_load = decodes && decodes_on_load(known, plan);
    if on_load {
        settings[0].1["dequantize"] = json!(true);
    } else if !decodes && plan.layout == Layout::CompressedTensors {
        // `transformers` might run this model wrongly with no complaint. It alone reads a nested config
        // in place of the outer one, and it raises an error that quotes this text.
        settings[0].1["quantization_config"] =
            json!({"config_groups": "only vllm runs this model correctly"});
    }

    // Older configs have the second name.
    let mut keys = vec!["dtype", "torch_dtype"];
    keys.retain(|key| !config.get(key).is_null());
    let says = |dtype: &str| keys.iter().any(|key| config.get(key) == dtype);
    let has_scales = |dtype| plan.layers.iter().any(|layer| layer.scheme.scale_dtype() == dtype);
    let why = if decodes
        && !on_load
        && !says("bfloat16")
        && (has_scales(DType::E8M0) || has_scales(DType::E4M3))
    {
        "transformers runs this mix of schemes in no other type"
    } else if loaders.contains(&Loader::Vllm) && says("float16") && has_scales(DType::E8M0) {
        "vllm's kernels for MX weights do not take float16 on every card"
    } else {
        return None;
    };
    keys.extend(keys.is_empty().then_some("dtype"));
    settings.extend(keys.into_iter().map(|key| (key, json!("bfloat16"))));
    Some(format!("The config's dtype is now bfloat16, since {why}"))
}

/// The modules whose matrices are left as floats. Where that list is all that a loader goes by, it is
/// `complete`: it has the towers too, and each loader's spelling of every name.
fn plain_modules(plan: &Plan, known: Option<&Architecture>, complete: bool) -> Vec<String> {
    let left = plan
        .left
        .iter()
        .filter(|(it, why)| it.shape.len() == 2 && (complete || *why != Reason::Tower));
    // A tied head is in no file, but is a linear module all the same.
    let has_head = plan.layers.iter().any(|layer| layer.source.name == "lm_head.weight");
    let names = left.map(|(entry, _)| entry.name).chain((!has_head).then_some("lm_head.weight"));
    let spell =
        |name: &str| known.filter(|_| complete).map_or(vec![name.into()], |it| it.spellings(name));
    let names: BTreeSet<_> =
        names.filter_map(|it| it.strip_suffix(".weight")).flat_map(spell).collect();
    names.into_iter().collect()
}
