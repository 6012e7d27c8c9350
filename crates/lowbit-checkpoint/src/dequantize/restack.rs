//! Llama 4's experts have a matrix each while they are quantized. A plain model has them only as
//! stacks, and `transformers` would fill those with random values if the file lacked them.

use crate::architecture::Model;
use crate::{Checkpoint, Weight};
use std::collections::{HashMap, HashSet};

pub(super) struct Restacked<'a> {
    pub name: String,
    /// The matrices of each expert, which all have one shape and one scheme.
    pub experts: Vec<Vec<&'a Weight<'a>>>,
}

impl Restacked<'_> {
    /// Its shape before it is transposed.
    pub(super) fn shape(&self) -> Vec<usize> {
        let parts = &self.experts[0];
        vec![self.experts.len(), parts.len() * parts[0].shape[0], parts[0].shape[1]]
    }
}

/// The stacks that `weights` make up, and the weights that are in none.
pub(super) fn restack<'a>(
    input: &Checkpoint,
    weights: &'a [Weight<'a>],
) -> (Vec<Restacked<'a>>, Vec<&'a Weight<'a>>) {
    let known = Model::of(input).architecture().filter(|it| it.plain_experts_are_stacked);
    let Some([gate, up, down]) = known.and_then(|it| it.expert_parts) else {
        return (Vec::new(), weights.iter().collect());
    };
    let by_name: HashMap<_, _> = weights.iter().map(|weight| (&*weight.name, weight)).collect();
    let mut stacks = Vec::new();
    for (leaves, name) in [(&[gate, up][..], "gate_up_proj"), (&[down], "down_proj")] {
        let ending = format!("experts.0.{}.weight", leaves[0]);
        for first in weights.iter().filter(|weight| weight.shape.len() == 2) {
            let Some(parent) = first.name.strip_suffix(&ending) else { continue };
            let path = |expert: usize, leaf| format!("{parent}experts.{expert}.{leaf}.weight");
            let part = |expert, leaf| {
                let found = by_name.get(&*path(expert, leaf)).copied();
                found.filter(|it| (&it.shape, it.scheme) == (&first.shape, first.scheme))
            };
            let numbers = (0..)
                .take_while(|&expert| input.names_from(&path(expert, leaves[0])).next().is_some());
            let experts = numbers.map(|it| leaves.iter().map(|leaf| part(it, *leaf)).collect());
            let name = format!("{parent}experts.{name}");
            stacks
                .extend(experts.collect::<Option<_>>().map(|experts| Restacked { name, experts }));
        }
    }
    let parts = stacks.iter().flat_map(|stack| stack.experts.iter().flatten());
    let taken: HashSet<_> = parts.map(|weight| &weight.name).collect();
    let rest = weights.iter().filter(|weight| !taken.contains(&weight.name)).collect();
    (stacks, rest)
}
