//! What `transformers` and vLLM get wrong in any architecture.
//!
//! Both carry on after most mistakes, so these rules are all that stands between a user and a model
//! that runs and gives nonsense. `scripts/check_loaders.py` checks them.

use super::joined::groups;
use super::layer::Layer;
use super::plan::{Objection, Plan};
use crate::architecture::{Architecture, Linear, Reason};
use crate::{Layout, Loader};
use lowbit::{Block, DType, Scheme};
use std::collections::HashMap;

/// Why a loader would not compute the right result from a plan, if it would not.
pub(super) fn check(loader: Loader, model: &Architecture, plan: &Plan) -> Result<(), Objection> {
    if loader == Loader::Vllm && !model.in_vllm {
        return Err("vllm does not know this architecture".into());
    } else if plan.layout == Layout::GptOss {
        let all = plan.left.iter().all(|(it, _)| it.shape.len() < 3);
        return all.then_some(()).ok_or(format!("{loader} needs every expert quantized").into());
    }
    for layer in &plan.layers {
        let name = &layer.source.name;
        for fault in model.faults.iter().filter(|it| it.loader == loader) {
            let affected = fault.layers.iter().any(|part| name.contains(part));
            if affected && (fault.schemes)(layer.scheme) {
                let layers = fault.layers.iter().filter(|part| !part.is_empty());
                return Err(Objection::from(format!("{loader} {}", fault.what)).unless(layers));
            }
        }
    }
    check_experts(loader, model, plan)?;
    match loader {
        Loader::Transformers => transformers(model, plan),
        _ => vllm(model, plan),
    }
}

fn experts<'a, 'b>(plan: &'a Plan<'b>) -> impl Iterator<Item = &'a Layer<'b>> {
    plan.layers.iter().filter(|layer| layer.is_expert())
}

/// A pattern for the routed experts, which does not match the shared ones.
const EXPERTS: [&str; 1] = [".experts."];

/// The linear layers that are left as floats, each with its name.
fn left<'a>(model: &'a Architecture, plan: &'a Plan) -> impl Iterator<Item = (&'a str, Linear)> {
    plan.left.iter().filter_map(|(entry, _)| Some((entry.name, model.linear(entry.name)?)))
}

/// Both loaders stack a layer's experts, so they must all be alike.
fn check_experts(loader: Loader, model: &Architecture, plan: &Plan) -> Result<(), Objection> {
    let quantized = experts(plan).map(|it| (&*it.source.name, Some(it.stored_scheme())));
    let plain = left(model, plan).filter(|(_, it)| it.is_expert()).map(|(name, _)| name);
    let stacks =
        plan.left.iter().filter(|(it, why)| it.shape.len() == 3 && *why == Reason::Excluded);
    let plain = plain.chain(stacks.map(|(entry, _)| entry.name)).map(|name| (name, None));
    let mut seen = HashMap::new();
    for (name, scheme) in quantized.chain(plain) {
        if scheme.is_none() && plan.layout == Layout::DeepSeek {
            return Err(format!("{loader} needs {name:?} quantized in this layout").into());
        }
        let layer = name.split(".experts.").next();
        // `transformers` also takes one scheme for the experts of all layers.
        let scope = layer.filter(|_| loader == Loader::Vllm);
        let (other, first) = *seen.entry(scope).or_insert((name, scheme));
        if first != scheme {
            return Err(format!("{loader} needs {name:?} in the same scheme as {other:?}").into());
        }
    }
    Ok(())
}

/// Whether `transformers` can decode a plan's weights as it loads them. It then uses one scheme for
/// the routed experts and one for all else, and tells the two apart by the word "experts".
pub(super) fn decodes_on_load(model: &Architecture, plan: &Plan) -> bool {
    let mut dense = plan.layers.iter().filter(|layer| !layer.is_expert());
    let scheme = dense.clone().next().map(Layer::stored_scheme);
    plan.has_one_scheme()
        || !model.plain_experts_are_stacked
            && dense
                .all(|it| Some(it.stored_scheme()) == scheme && !it.source.name.contains("experts"))
}

fn transformers(model: &Architecture, plan: &Plan) -> Result<(), Objection> {
    if plan.layout == Layout::DeepSeek {
        return Ok(());
    }
    if !decodes_on_load(model, plan)
        && plan.layers.iter().any(|it| (model.decoded_on_load)(it.scheme))
    {
        return Err(
            "transformers takes this architecture only with one scheme for all layers".into()
        );
    }
    // Where it has a module for each expert, they are linear layers like any other.
    if model.plain_experts_are_stacked {
        let stacked = plan.left.iter().any(|(entry, _)| entry.shape.len() == 3);
        return (!stacked).then_some(()).ok_or("transformers needs these experts quantized".into());
    }
    // It passes experts through the decoder of the first scheme, and FP4's cannot take floats.
    let has_plain_experts = left(model, plan).any(|(_, linear)| linear.is_expert());
    if has_plain_experts && plan.layers.iter().any(|layer| layer.scheme.element().bits() < 8) {
        return Err("transformers raises on unquantized experts beside FP6 or FP4 layers".into());
    }
    for layer in experts(plan) {
        let scales = layer.scheme.scale_shape(&layer.source.shape);
        let what = match (layer.scheme.element().bits(), layer.scheme.scale_dtype()) {
            (_, DType::E4M3) => "drops the global scale of NVFP4 experts",
            (8, DType::E8M0) => "raises on MXFP8 experts",
            (8, _) if scales.last() > Some(&1) || layer.spans_rows() && scales[0] > 1 => {
                "raises on FP8 experts of more than one block"
            }
            _ => continue,
        };
        return Err(Objection::from(format!("transformers {what}")).unless(EXPERTS));
    }
    Ok(())
}

/// The side of the only blocks that vLLM has FP8 kernels for.
const BLOCK: usize = 128;
/// vLLM does not pad NVFP4 experts to this, the tile of their kernel before Blackwell.
const MARLIN_TILE: usize = 64;

fn vllm(model: &Architecture, plan: &Plan) -> Result<(), Objection> {
    if model.vllm_renumbers_layers && (!plan.has_one_scheme() || left(model, plan).next().is_some())
    {
        return Err("vllm takes this architecture only with one scheme for all layers".into());
    }
    for layer in &plan.layers {
        let (scheme, name) = (layer.scheme, &layer.source.name);
        let tile = match () {
            () if layer.spans_rows() => BLOCK,
            () if scheme.global().is_some() => MARLIN_TILE,
            () => 1,
        };
        let is_tiled = matches!(scheme.block(), Block::Tile { .. });
        if is_tiled
            && scheme.scale_dtype() == DType::F32
            && scheme.block() != Scheme::FP8_BLOCK.block()
        {
            return Err(format!("vllm has no kernel for {scheme}").into());
        } else if layer.is_expert() && scheme.scale_dtype() == DType::F32 && !layer.activations {
            return Err("vllm runs FP8 experts only with FP8 activations".into());
        } else if layer.linear == Some(Linear::HEAD) {
            return Err("vllm raises on a quantized output head".into());
        } else if layer.is_expert() && layer.source.shape.iter().any(|it| it % tile != 0) {
            let cause = format!(
                "vllm needs an expert's sides to be multiples of {tile}, and {name:?} is {:?}",
                layer.source.shape
            );
            return Err(Objection::from(cause).unless(EXPERTS));
        }
    }

    let plain: HashMap<_, _> = left(model, plan)
        .map(|(name, it)| ((name.rsplitn(3, '.').last().unwrap_or(name), it.joined), name))
        .collect();
    for group in groups(&plan.layers) {
        let first = &plan.layers[group[0]];
        let joined = first.linear.as_ref().map_or("", |linear| linear.joined);
        let members = group.iter().map(|&place| &plan.layers[place]);
        let differing = members.clone().find(|it| it.stored_scheme() != first.stored_scheme());
        let differing = differing.map(|it| &*it.source.name);
        if let Some(other) = differing.or(plain.get(&(first.parent(), joined)).copied()) {
            let cause = format!(
                "vllm joins {:?} and {other:?}, so they need one scheme",
                first.source.name
            );
            return Err(
                Objection::from(cause).unless(joined.split('+').map(|leaf| format!(".{leaf}.")))
            );
        }
        for layer in members.filter(|layer| layer.spans_rows()) {
            let (name, shape) = (&layer.source.name, &layer.source.shape);
            let mut parts = layer.linear.iter().flat_map(|it| it.leading_parts(shape[0], shape[1]));
            if let Some(rows) = parts.find(|rows| rows % BLOCK != 0) {
                return Err(format!("vllm needs whole blocks of {BLOCK} rows in each matrix that it joins, and {name:?} has one of {rows} rows").into());
            }
        }
    }
    Ok(())
}
