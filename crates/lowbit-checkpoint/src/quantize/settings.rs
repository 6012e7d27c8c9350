//! What a plan changes in the model's config.

use super::plan::{Plan, Request};
use crate::architecture::{Architecture, Linear, Reason};
use crate::layout::config::{self, Group};
use crate::{Layout, described};
use lowbit::{Block, DType};
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};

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

/// Adds to `settings`, whose first is the `quantization_config`, what `transformers` needs. Gives a
/// note if that changes how the model runs.
///
/// By default it decodes weights in the model's first call, and those with one-byte scales only to
/// bf16. Told to `dequantize`, it decodes them as it loads, to any type, but all in one scheme.
pub(super) fn suit_transformers(
    request: Request,
    plan: &Plan,
    settings: &mut Vec<(&'static str, Value)>,
) -> Option<String> {
    let known =
        request.model.architecture().filter(|_| plan.layout == Layout::CompressedTensors)?;
    // Older configs have the second name.
    let mut keys = vec!["dtype", "torch_dtype"];
    keys.retain(|key| !request.input.config.get(key).is_null());
    let is_bf16 =
        !keys.is_empty() && keys.iter().all(|key| request.input.config.get(key) == "bfloat16");
    let mut schemes = plan.layers.iter().map(|layer| layer.scheme);
    let needs_bf16 = !is_bf16 && schemes.clone().any(|it| it.scale_dtype() != DType::F32);
    if plan.has_one_scheme() {
        if needs_bf16 || schemes.any(known.decoded_on_load) {
            settings[0].1["dequantize"] = json!(true);
        }
        return None;
    }
    keys.extend(keys.is_empty().then_some("dtype"));
    settings.extend(keys.into_iter().filter(|_| needs_bf16).map(|key| (key, json!("bfloat16"))));
    needs_bf16.then(|| "The config's dtype is now bfloat16, since transformers runs this mix of schemes in no other type".into())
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

/// A linear layer's pattern, and the numbers that pick out its layers.
type Members<'a> = BTreeMap<(&'static str, &'static str), BTreeSet<&'a [usize]>>;

/// The layers in groups that are quantized alike.
///
/// Targets name what is quantized, where most producers target every `Linear` and list what is not. A
/// loaded model can have linear layers that are in no file: a tied head, or a new classifier.
fn groups(plan: &Plan, known: Option<&Architecture>) -> Vec<Group> {
    let mut groups: Vec<(Group, Members)> = Vec::new();
    for layer in &plan.layers {
        let (scheme, activations, experts) =
            (layer.stored_scheme(), layer.activations, layer.is_expert());
        let fits =
            |it: &Group| (it.scheme, it.activations, it.experts) == (scheme, activations, experts);
        let place = groups.iter().position(|(group, _)| fits(group)).unwrap_or_else(|| {
            let group = Group { scheme, activations, experts, ragged: false, targets: Vec::new() };
            groups.push((group, Members::new()));
            groups.len() - 1
        });
        let (group, members) = &mut groups[place];
        if let Block::Tile { cols, .. } = scheme.block() {
            group.ragged |= !layer.source.shape[1].is_multiple_of(cols as usize);
        }
        match &layer.linear {
            // All of a layer's experts are alike, so the expert's own number is left open.
            Some(Linear { parent, leaf, numbers, .. }) => {
                let numbers = &numbers[..numbers.len() - usize::from(experts)];
                members.entry((parent, leaf)).or_default().insert(numbers);
            }
            None => group.targets.push(layer.source.name.trim_end_matches(".weight").into()),
        }
    }

    let plain = plan.left.iter().filter_map(|(entry, _)| known?.linear(entry.name));
    let plain: BTreeSet<_> = plain.map(|linear| (linear.parent, linear.leaf)).collect();
    let everywhere = |key| {
        !plain.contains(key)
            && groups.iter().filter(|(_, members)| members.contains_key(key)).count() == 1
    };
    let mut finished = Vec::new();
    for (group, members) in &groups {
        let mut group = group.clone();
        for (key @ (parent, leaf), numbers) in members {
            let pattern = format!("{parent}.{leaf}");
            let spellings =
                known.iter().flat_map(|it| it.spellings(pattern.trim_start_matches('.')));
            let numbers = (!everywhere(key)).then_some(numbers);
            let ends: Vec<_> = spellings.flat_map(|spelt| regexes(&spelt, numbers)).collect();
            group.targets.push(format!(r"re:(.*\.)?({})$", ends.join("|")));
        }
        finished.push(group);
    }
    // `transformers` takes the first group that mentions experts as theirs, and shared ones are not.
    finished.sort_by_key(|group| !group.experts);
    finished
}

/// Regular expressions for `pattern`, with these numbers or else with any.
fn regexes(pattern: &str, numbers: Option<&BTreeSet<&[usize]>>) -> Vec<String> {
    let regex = pattern.replace('.', r"\.");
    let fill = |regex: String, number: &usize| regex.replacen('#', &number.to_string(), 1);
    let open = |regex: String| regex.replace('#', r"\d+");
    match numbers {
        Some(all) => all.iter().map(|it| open(it.iter().fold(regex.clone(), fill))).collect(),
        None => vec![open(regex)],
    }
}
