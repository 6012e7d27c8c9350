//! What a plan changes in the model's config.

use super::loaders::decodes_on_load;
use super::plan::{Plan, Request};
use crate::architecture::{Architecture, Linear, Reason};
use crate::layout::config::{self, Group};
use crate::{Layout, Loader, described};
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

/// A linear layer's pattern, and the numbers that pick out its layers.
type Members<'a> = BTreeMap<(&'static str, &'static str), BTreeSet<&'a [usize]>>;

/// The layers in groups that are quantized alike.
///
/// Targets name what is quantized, where most producers target every `Linear` and list what is not. A
/// loaded model can have linear layers that are in no file: a tied head, or a new classifier.
fn groups(plan: &Plan, known: Option<&Architecture>) -> Vec<Group> {
    let left: Vec<_> =
        plan.left.iter().filter_map(|(entry, _)| known?.linear(entry.name)).collect();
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

    let plain: BTreeSet<_> = left.iter().map(|linear| (linear.parent, linear.leaf)).collect();
    // A layer may lack one of a joined group, as Gemma 4 does where values are keys. vLLM looks for
    // them all, so the missing one goes with the others.
    let all = || {
        plan.layers.iter().flat_map(|layer| &layer.linear).chain(&left).filter(|it| !it.is_expert())
    };
    let present: BTreeSet<_> = all().map(|it| (it.parent, it.leaf, &it.numbers[..])).collect();
    let somewhere: BTreeSet<_> = present.iter().map(|it| (it.0, it.1)).collect();
    for Linear { parent, leaf, numbers, joined } in all() {
        let is_missing = |it: &&str| {
            somewhere.contains(&(parent, it)) && !present.contains(&(parent, it, numbers))
        };
        let owns = |members: &Members| {
            members.get(&(*parent, *leaf)).is_some_and(|it| it.contains(&numbers[..]))
        };
        for missing in joined.split('+').filter(is_missing) {
            for (_, members) in groups.iter_mut().filter(|(_, members)| owns(members)) {
                members.entry((parent, missing)).or_default().insert(numbers);
            }
        }
    }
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
