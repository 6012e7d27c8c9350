//! Which tensors are quantized, in which scheme, and why the others are not.

use super::source::Source;
use crate::architecture::{Model, Reason, Stack};
use crate::select::Patterns;
use crate::{Contents, Entry, Error, QuantizeOptions, Result};
use lowbit::{DType, Scheme};
use std::collections::HashMap;

pub(super) struct Choice<'a> {
    /// The tensors to write as codes. A quantized one that is excluded keeps its scheme.
    pub taken: Vec<(Source<'a>, Scheme)>,
    pub left: Vec<(Entry<'a>, Reason)>,
}

/// A matrix or a stack of experts as a source, and none for any other tensor.
fn source<'a>(entry: Entry<'a>, shapes: &HashMap<&str, &[usize]>) -> Option<Source<'a>> {
    let dtype = entry.dtype().filter(|&dtype| entry.is_float() && dtype != DType::E8M0)?;
    let transposed = match (entry.shape.len(), Stack::of(entry.name)) {
        _ if entry.is_empty() => return None,
        (2, _) | (3, Some((Stack::Other, _))) => false,
        (3, Some((_, parent))) => {
            let shape = |name| shapes.get(&*format!("{parent}experts.{name}"));
            let pair = shape("gate_up_proj").zip(shape("down_proj"));
            pair.is_some_and(|(gate_up, down)| Stack::are_transposed(gate_up, down))
        }
        _ => return None,
    };
    // Columns are gathered as whole bytes of the type that they load as.
    let gathers =
        dtype.bits() >= 8 && entry.size_bytes() == entry.len() * dtype.bits() as usize / 8;
    (!transposed || gathers).then(|| Source::plain(entry, transposed))
}

pub(super) fn choose<'a>(
    contents: &'a Contents<'a>,
    model: &Model,
    options: &QuantizeOptions,
) -> Result<Choice<'a>> {
    let shapes = contents.plain.iter().map(|entry| (entry.name, entry.shape)).collect();
    let plain: Vec<_> = contents.plain.iter().map(|&it| (it, source(it, &shapes))).collect();
    let matrices = plain.iter().filter(|(_, source)| source.is_some()).map(|(entry, _)| entry.name);
    let names: Vec<_> = contents.weights.iter().map(|it| &*it.name).chain(matrices).collect();
    let include = Patterns::new(&options.include, &names)?;
    let schemes = Patterns::new(options.schemes.iter().map(|(pattern, _)| pattern), &names)?;
    // What would not be quantized anyway may be excluded too. A tied head is in no file.
    let others = contents.plain.iter().map(|entry| entry.name).chain(["lm_head.weight"]);
    let exclude = Patterns::new(&options.exclude, &others.chain(names).collect::<Vec<_>>())?;
    let scheme_of =
        |name: &str| schemes.last_match(name).map_or(options.scheme, |i| options.schemes[i].1);

    let mut choice = Choice { taken: Vec::new(), left: Vec::new() };
    for weight in &contents.weights {
        let kept = exclude.matches(&weight.name).then_some(weight.scheme);
        choice.taken.push((Source::quantized(weight), kept.unwrap_or(scheme_of(&weight.name))));
    }
    for (entry, source) in plain {
        let name = entry.name;
        let reason = match source {
            None => Some(Reason::NotAMatrix),
            Some(_) if exclude.matches(name) => Some(Reason::Excluded),
            Some(_) if include.matches(name) => None,
            Some(_) => (model.reason_to_leave(name, entry.shape.len() == 3))
                .or((!contents.weights.is_empty()).then_some(Reason::PlainInInput)),
        };
        match reason {
            Some(reason) => choice.left.push((entry, reason)),
            None => choice.taken.extend(source.map(|source| (source, scheme_of(name)))),
        }
    }

    let taken: Vec<_> = choice.taken.iter().map(|(source, _)| &*source.name).collect();
    if taken.is_empty() {
        let problem = "has no matrix to quantize: those known to be linear layers are taken, and others only if they are included";
        return Err(Error::unsupported(contents.path, problem));
    }
    let idle = options.schemes.iter().find(|(it, _)| Patterns::new([it], &taken).is_err());
    match idle {
        Some((pattern, _)) => Err(Error::Pattern {
            pattern: pattern.clone(),
            problem: "matches only matrices that are not quantized; include them too".into(),
        }),
        None => Ok(choice),
    }
}
