//! Quantizing a checkpoint, so that it is right wherever it is loaded.

mod choose;
mod decide;
mod joined;
mod layer;
mod loaders;
mod options;
mod plan;
mod settings;
mod source;
mod targets;

use crate::architecture::{Model, Reason};
use crate::calibration::{self, Removed};
use crate::rewrite::rewrite;
use crate::{Checkpoint, Contents, Error, Layout, Output, Result, Sizes};
use decide::{alternatives, decide};
use lowbit::Device;
use plan::{Objection, Plan, Request};

pub use layer::LayerReport;
pub use options::{Loader, QuantizeOptions};

/// What quantizing did.
#[derive(Clone, Debug)]
pub struct QuantizeReport {
    /// The quantized tensors, worst first.
    pub layers: Vec<LayerReport>,
    /// The other tensors, largest first.
    pub unquantized: Vec<Unquantized>,
    /// The layout that was written.
    pub layout: Layout,
    /// The loaders that compute the right result from it.
    pub runs_in: Vec<Loader>,
    /// For each other loader that might open it, why that would be wrong.
    pub wrong_in: Vec<(Loader, String)>,
    /// Why it is in lowbit's layout, if that was not asked for.
    pub objection: Option<String>,
    /// In that case, similar options under which other loaders take the model.
    pub alternatives: Vec<QuantizeOptions>,
    /// What the config tells loaders to do besides decoding the weights.
    pub notes: Vec<String>,
    /// The input's settings that the new weights or layout cannot keep. Their tensors are removed too.
    pub removed: Vec<String>,
    /// The size before and after.
    pub sizes: Sizes,
}

/// A tensor that was left as it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unquantized {
    /// Its name.
    pub name: String,
    /// Its size.
    pub bytes: usize,
    /// Why it was left.
    pub reason: Reason,
}

/// Writes `input` with its linear layers and experts quantized. Of a model that is already
/// quantized, it takes the quantized tensors instead: exactly where the blocks stay and the element
/// is the same or its FNUZ or OCP twin, and else through f32.
///
/// # Errors
/// [`Error::Unloadable`] if `options` name a loader, a layout or activations that the model cannot
/// have. Nothing is written then. Other errors name a file, a tensor or a pattern that is at fault.
pub fn quantize(
    input: &Checkpoint,
    output: Output,
    device: &Device,
    options: &QuantizeOptions,
) -> Result<QuantizeReport> {
    let (contents, model) = (input.contents()?, Model::of(input));
    let request = Request { input, model: &model, device };
    let (plan, objection, alternatives) = match decide(request, &contents, options)? {
        Ok(plan) => (plan, None, Vec::new()),
        Err(mut objection) => {
            if !contents.weights.is_empty() && matches!(model, Model::Known(_)) {
                objection.cause +=
                    " (the input is quantized already, and its dequantized copy has more options)";
            }
            let (plan, alternatives) = fall_back(request, &contents, options, &objection)?;
            (plan, Some(objection.cause), alternatives)
        }
    };

    let (mut runs_in, mut wrong_in) = (Vec::new(), Vec::new());
    if let Some(known) = model.architecture().filter(|_| plan.layout != Layout::Lowbit) {
        for loader in [Loader::Transformers, Loader::Vllm] {
            match loaders::check(loader, known, &plan) {
                Ok(()) => runs_in.push(loader),
                Err(objection) => wrong_in.push((loader, objection.cause)),
            }
        }
    }
    runs_in.push(Loader::Lowbit);

    let mut config = settings::quantization_config(request, &plan);
    let same_layers = plan.layers.iter().all(|layer| layer.source.weight().is_some());
    let Removed { settings: removed, tensors } =
        calibration::carry_over(input, &contents, &mut config, same_layers && !options.activations);
    let mut settings = vec![("quantization_config", config)];
    let mut notes = Vec::from_iter(activations_note(&plan, options));
    notes.extend(settings::suit_loaders(request, &plan, &runs_in, &mut settings));

    let (mut layers, sizes) = rewrite(input, output, &plan.layers, &tensors, &settings)?;
    layers.sort_by(|a, b| b.error.abs().total_cmp(&a.error.abs()).then(a.name.cmp(&b.name)));
    let gone: std::collections::HashSet<_> = tensors.iter().map(|entry| entry.name).collect();
    let mut unquantized: Vec<_> = (plan
        .left
        .iter()
        .filter(|(entry, _)| !gone.contains(entry.name)))
    .map(|&(it, reason)| Unquantized { name: it.name.into(), bytes: it.size_bytes(), reason })
    .collect();
    unquantized.sort_by(|a, b| b.bytes.cmp(&a.bytes).then(a.name.cmp(&b.name)));
    let layout = plan.layout;
    Ok(QuantizeReport {
        layers,
        unquantized,
        layout,
        runs_in,
        wrong_in,
        objection,
        alternatives,
        notes,
        removed,
        sizes,
    })
}

/// The plan in lowbit's layout and what else would work, unless something was asked for that this
/// layout does not give.
fn fall_back<'a>(
    request: Request<'a>,
    contents: &'a Contents<'a>,
    options: &QuantizeOptions,
    objection: &Objection,
) -> Result<(Plan<'a>, Vec<QuantizeOptions>)> {
    let mut alternatives = alternatives(request, contents, options, objection);
    let own = QuantizeOptions {
        loaders: vec![Loader::Lowbit],
        layout: None,
        activations: false,
        ..options.clone()
    };
    let is_free = options.loaders.is_empty() && options.layout.is_none() && !options.activations;
    let cause = match decide(request, contents, &own)? {
        Ok(plan) if is_free => return Ok((plan, alternatives)),
        Ok(_) if alternatives.contains(&own) => objection.cause.clone(),
        Ok(_) => {
            alternatives.push(own);
            objection.cause.clone()
        }
        Err(even_there) => even_there.cause,
    };
    Err(Error::Unloadable { path: contents.path.into(), cause, alternatives })
}

fn activations_note(plan: &Plan, options: &QuantizeOptions) -> Option<String> {
    let rounded = plan.layers.iter().filter(|layer| layer.activations).count();
    let why = match plan.layout {
        _ if rounded == 0 => return None,
        Layout::DeepSeek => "all layers, as the deepseek layout always does",
        _ if !options.activations => "the experts, since vllm runs FP8 experts in no other way",
        _ if rounded < plan.layers.len() => "all layers but those in NVFP4",
        _ => "all layers",
    };
    Some(format!("The config announces dynamic FP8 activations for {why}"))
}
