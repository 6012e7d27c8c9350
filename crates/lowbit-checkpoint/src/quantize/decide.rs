//! Picking the layout, and finding what would work when none does.

use super::choose::choose;
use super::plan::{Objection, Plan, Request};
use crate::architecture::Model;
use crate::{Contents, Layout, Loader, QuantizeOptions, Result};
use lowbit::Scheme;

/// The loaders besides lowbit that the result must be right in.
fn required(model: &Model, options: &QuantizeOptions) -> Vec<Loader> {
    let named: Vec<_> =
        options.loaders.iter().copied().filter(|it| *it != Loader::Lowbit).collect();
    match model {
        _ if !named.is_empty() => named,
        Model::Known(known) if !known.in_vllm => vec![Loader::Transformers],
        _ => vec![Loader::Transformers, Loader::Vllm],
    }
}

/// Whether lowbit's own layout is what was asked for.
fn wants_own_layout(options: &QuantizeOptions) -> bool {
    let only_lowbit = options.loaders.iter().all(|it| *it == Loader::Lowbit);
    only_lowbit && options.layout.map_or(!options.loaders.is_empty(), |it| it == Layout::Lowbit)
}

/// The plan in the layout that was asked for, or else in the first that suits the loaders.
pub(super) fn decide<'a>(
    request: Request<'a>,
    contents: &'a Contents<'a>,
    options: &QuantizeOptions,
) -> Result<Result<Plan<'a>, Objection>> {
    let choice = choose(contents, request.model, options)?;
    let loaders = required(request.model, options);
    let plan = |layout| Plan::new(request, &choice, options, layout, &loaders);
    Ok(match (request.model, options.layout) {
        _ if wants_own_layout(options) => plan(Layout::Lowbit),
        (_, Some(Layout::Lowbit)) => Err("only lowbit reads its own layout".into()),
        // No loader takes tensors that come with no architecture, so none can get them wrong.
        (Model::Unnamed, Some(layout))
            if options.loaders.iter().all(|it| *it == Loader::Lowbit) =>
        {
            plan(layout)
        }
        (Model::Unnamed, _) => {
            Err("the input is not a folder whose config names its architecture".into())
        }
        (Model::Unknown(name), _) => {
            Err(format!("lowbit does not know the architecture {name:?}").into())
        }
        (Model::Known(_), Some(layout)) => plan(layout),
        (Model::Known(known), None) => {
            let own = known.takes_gpt_oss_layout.then(|| plan(Layout::GptOss));
            own.unwrap_or_else(|| plan(Layout::CompressedTensors)).or_else(|objection| {
                // DeepSeek's layout rounds activations, which only experts or the user may call for.
                let rounds = |plan: &Plan| {
                    options.activations || plan.layers.iter().any(|it| it.is_expert())
                };
                let deepseek = plan(Layout::DeepSeek).ok().filter(rounds);
                deepseek.or_else(|| plan(Layout::CompressedTensors).ok()).ok_or(objection)
            })
        }
    })
}

/// Options near to these under which another loader takes the model. Each has been planned.
pub(super) fn alternatives<'a>(
    request: Request<'a>,
    contents: &'a Contents<'a>,
    options: &QuantizeOptions,
    objection: &Objection,
) -> Vec<QuantizeOptions> {
    let works = |it: &QuantizeOptions| matches!(decide(request, contents, it), Ok(Ok(_)));
    let loaders = required(request.model, options);
    let base = QuantizeOptions { layout: None, ..options.clone() };
    // Named loaders also let a whole-tensor scale be stored their way.
    let named = QuantizeOptions { loaders: loaders.clone(), ..base.clone() };
    if let Some(same) = [&base, &named].into_iter().find(|it| works(it)) {
        return vec![same.clone()];
    }

    let alone = |&loader| QuantizeOptions { loaders: vec![loader], ..base.clone() };
    let mut found: Vec<_> =
        [Loader::Transformers, Loader::Vllm].iter().map(alone).filter(works).collect();
    let mut schemes = [Scheme::FP8_ROW, Scheme::MXFP8, Scheme::MXFP6, Scheme::NVFP4, Scheme::MXFP4];
    schemes.sort_by_key(|it| it.element().bits().abs_diff(options.scheme.element().bits()));
    let rescheme = |scheme| QuantizeOptions { scheme, schemes: Vec::new(), ..base.clone() };
    found.extend(schemes.into_iter().map(rescheme).find(works));
    let exclude = [&options.exclude[..], &objection.exclude].concat();
    let others = [
        QuantizeOptions { exclude, ..base.clone() },
        QuantizeOptions { activations: false, ..base.clone() },
        QuantizeOptions { include: Vec::new(), ..base.clone() },
        QuantizeOptions { exclude: Vec::new(), ..base.clone() },
    ];
    found.extend(others.into_iter().filter(|it| *it != base).find(works));
    found
}
