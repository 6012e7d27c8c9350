//! The groups of a compressed-tensors config, and the regular expressions that pick their layers.

use super::plan::Plan;
use crate::architecture::{Architecture, Linear};
use crate::layout::config::Group;
use lowbit::Block;
use std::collections::{BTreeMap, BTreeSet};

/// A linear layer's pattern, and the numbers that pick out its layers.
type Members<'a> = BTreeMap<(&'static str, &'static str), BTreeSet<&'a [usize]>>;

/// The layers in groups that are quantized alike.
///
/// Targets name what is quantized, where most producers target every `Linear` and list what is not. A
/// loaded model can have linear layers that are in no file: a tied head, or a new classifier.
pub(super) fn groups(plan: &Plan, known: Option<&Architecture>) -> Vec<Group> {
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
    let linear = plan.layers.iter().flat_map(|layer| &layer.linear).chain(&left);
    complete_joined(&mut groups, linear.filter(|it| !it.is_expert()));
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

/// A layer may lack one of a joined group, as Gemma 4 does where values are keys. vLLM looks for them
/// all, so the missing one goes with the others.
fn complete_joined<'a>(
    groups: &mut [(Group, Members<'a>)],
    layers: impl Iterator<Item = &'a Linear> + Clone,
) {
    let present: BTreeSet<_> =
        layers.clone().map(|it| (it.parent, it.leaf, &it.numbers[..])).collect();
    let somewhere: BTreeSet<_> = present.iter().map(|it| (it.0, it.1)).collect();
    for Linear { parent, leaf, numbers, joined } in layers {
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
