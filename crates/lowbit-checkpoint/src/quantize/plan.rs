//! A quantization in one layout: its layers, its config, and the loaders that it is right in.

use super::choose::Choice;
use super::joined::{SharedScale, groups};
use super::layer::Layer;
use super::loaders;
use super::source::Source;
use crate::architecture::{Architecture, Linear, Model, Reason, Stack};
use crate::read::is_unknown_companion;
use crate::{Checkpoint, Entry, Layout, Loader, QuantizeOptions};
use lowbit::{Block, DType, Device};
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

/// Bounds the tensors that a stack is split into. Real models have a few hundred experts.
const MAX_EXPERTS: usize = 1 << 14;

/// Why a plan will not do.
#[derive(Clone, Debug)]
pub(super) struct Objection {
    pub cause: String,
    /// Patterns whose exclusion might meet it.
    pub exclude: Vec<String>,
}

impl<T: Into<String>> From<T> for Objection {
    fn from(cause: T) -> Self {
        Self { cause: cause.into(), exclude: Vec::new() }
    }
}

impl Objection {
    pub(super) fn unless(self, excluded: impl IntoIterator<Item = impl ToString>) -> Self {
        Self { exclude: excluded.into_iter().map(|it| it.to_string()).collect(), ..self }
    }
}

/// What a plan is made from.
#[derive(Clone, Copy)]
pub(super) struct Request<'a> {
    pub input: &'a Checkpoint,
    pub model: &'a Model,
    pub device: &'a Device,
}

pub(super) struct Plan<'a> {
    pub layout: Layout,
    pub layers: Vec<Layer<'a>>,
    pub left: Vec<(Entry<'a>, Reason)>,
}

impl<'a> Plan<'a> {
    /// Fails if the layout cannot hold the choice, or if one of `loaders` would get it wrong.
    pub(super) fn new(
        request: Request<'a>,
        choice: &Choice<'a>,
        options: &QuantizeOptions,
        layout: Layout,
        loaders: &[Loader],
    ) -> Result<Self, Objection> {
        let mut plan = Self { layout, layers: Vec::new(), left: choice.left.clone() };
        let architecture = request.model.architecture().filter(|_| layout != Layout::Lowbit);
        architecture.map_or(Ok(()), |known| check_suits(layout, known, choice))?;
        // A loader that was asked for matters more than the last bit of a scale.
        let keep_exact = options.loaders.iter().all(|loader| *loader == Loader::Lowbit);
        let has_patterns = !options.include.is_empty() || !options.schemes.is_empty();
        for (source, scheme) in &choice.taken {
            let sources = match (layout, source.shape.len(), architecture) {
                // That layout holds only experts. Patterns could mean to add this layer, so they rule it out.
                (Layout::GptOss, 2, _) if source.weight().is_none() && !has_patterns => {
                    plan.left.push((source.entries()[0], Reason::Layout));
                    continue;
                }
                (Layout::CompressedTensors | Layout::DeepSeek, 3, Some(known)) => {
                    experts_of(source, known)?
                }
                _ => vec![source.clone()],
            };
            for source in sources {
                let mut layer = Layer::new(source, *scheme, layout, keep_exact, request.device);
                layer.check(request.input.config.exists())?;
                if let Some(known) = architecture.filter(|_| layout != Layout::GptOss) {
                    layer.linear = Some(linear(request, known, &layer.source.name)?);
                }
                plan.layers.push(layer);
            }
        }
        if plan.layers.is_empty() {
            return Err(format!("the {layout} layout holds only stacked experts").into());
        } else if layout != Layout::Lowbit {
            plan.check_names(architecture)?;
        }
        plan.announce_activations(options.activations, loaders.contains(&Loader::Vllm))?;
        plan.share_scales();
        if let Some(known) = architecture {
            loaders.iter().try_for_each(|&loader| loaders::check(loader, known, &plan))?;
        }
        Ok(plan)
    }

    /// Refuses names that a reader or a loader would take for something else.
    fn check_names(&self, architecture: Option<&Architecture>) -> Result<(), Objection> {
        let quantized: BTreeSet<_> = self.layers.iter().map(|it| &*it.source.name).collect();
        if let Some((entry, _)) = self.left.iter().find(|(it, _)| misleads(it, &quantized)) {
            let (name, layout) = (entry.name, self.layout);
            return Err(format!("{name:?} would be misread in the {layout} layout").into());
        }
        // A config names layers by the ends of their names.
        let plain = self
            .left
            .iter()
            .map(|(it, _)| (it.name, architecture.and_then(|known| known.linear(it.name))));
        let layers = self.layers.iter().map(|it| (&*it.source.name, it.linear.clone()));
        let mut seen = HashMap::new();
        for (name, linear) in layers.chain(plain) {
            if let Some(other) = linear.and_then(|linear| seen.insert(linear, name)) {
                return Err(format!("a config cannot tell {name:?} from {other:?}").into());
            }
        }
        Ok(())
    }

    fn announce_activations(&mut self, asked: bool, for_vllm: bool) -> Result<(), Objection> {
        for layer in &mut self.layers {
            let is_fp8 = layer.scheme.scale_dtype() == DType::F32;
            layer.activations = match self.layout {
                Layout::DeepSeek => true,
                // vLLM has no kernel for FP8 experts with 16-bit activations, nor for NVFP4 with FP8.
                Layout::CompressedTensors => {
                    asked && layer.scheme.global().is_none()
                        || for_vllm && is_fp8 && layer.is_expert()
                }
                Layout::GptOss | Layout::Lowbit => false,
            };
        }
        match self.layout {
            _ if !asked || self.layers.iter().any(|layer| layer.activations) => Ok(()),
            Layout::CompressedTensors => Err("no loader pairs NVFP4 with FP8 activations".into()),
            layout => Err(format!("the {layout} layout cannot announce activations").into()),
        }
    }

    /// vLLM keeps one NVFP4 global scale for the layers that it joins. With FP8 activations it keeps
    /// one FP8 scale too, and would round their codes again to that.
    fn share_scales(&mut self) {
        for group in groups(&self.layers).into_iter().filter(|group| group.len() > 1) {
            let members = || group.iter().map(|&place| &self.layers[place]);
            let first = &self.layers[group[0]];
            let needs_one = first.scheme.global().is_some()
                || first.scheme.block() == Block::Tensor
                    // A quantized input's activations may carry over.
                    && (first.activations || first.source.weight().is_some())
                    && members().all(|it| it.kept.is_none());
            let global = |layer: &Layer<'a>| layer.kept?.global.map(|entry| entry.bytes);
            let has_one = members().all(|it| global(it).is_some() && global(it) == global(first));
            if needs_one && !has_one && members().all(|it| it.scheme == first.scheme) {
                let shared = Arc::new(SharedScale::new(members().map(|it| it.source.clone())));
                for &place in &group {
                    (self.layers[place].kept, self.layers[place].shared) =
                        (None, Some(shared.clone()));
                }
            }
        }
    }

    pub(super) fn has_one_scheme(&self) -> bool {
        self.layers.iter().all(|layer| layer.stored_scheme() == self.layers[0].stored_scheme())
    }
}

/// Refuses a layout that loaders do not take this architecture, or its stacks of experts, in.
fn check_suits(layout: Layout, known: &Architecture, choice: &Choice) -> Result<(), Objection> {
    let shape_of = |stack| {
        let is_it = |source: &&Source| Stack::of(&source.name).is_some_and(|it| it.0 == stack);
        choice.taken.iter().map(|(source, _)| source).find(is_it).map(|it| &it.shape)
    };
    let stacks = shape_of(Stack::GateUp).zip(shape_of(Stack::Down));
    if layout == Layout::DeepSeek && !known.takes_deepseeks_layout
        || layout == Layout::GptOss && !known.takes_gpt_oss_layout
    {
        Err(format!("the {layout} layout is not known to suit this architecture").into())
    } else if stacks.is_some_and(|(gate_up, down)| Stack::are_transposed(gate_up, down)) {
        Err("the input's experts are quantized along their outputs".into())
    } else {
        Ok(())
    }
}

/// The linear layer that a loader will find a tensor in.
fn linear(request: Request, known: &Architecture, name: &str) -> Result<Linear, Objection> {
    let is_untied = request.input.config.get("tie_word_embeddings") == false;
    let head = (name == "lm_head.weight" && is_untied).then_some(Linear::HEAD);
    known.linear(name).or(head).ok_or_else(|| {
        let what = request.model.reason_to_leave(name, false).unwrap_or(Reason::Unknown);
        format!("loaders are not known to take {name:?} quantized: it is {what}").into()
    })
}

/// The matrices of a stack of experts, under the names that loaders take them by.
fn experts_of<'a>(stack: &Source<'a>, known: &Architecture) -> Result<Vec<Source<'a>>, Objection> {
    let refuse = || {
        let ending = stack.name.trim_end_matches(".weight").rsplit('.').nth(1).unwrap_or("");
        let cause = format!("loaders do not take the stacked experts {:?} quantized", stack.name);
        Objection::from(cause).unless([format!(".{ending}.")])
    };
    let (parent, leaves) = match (Stack::of(&stack.name), &known.expert_parts) {
        _ if stack.shape[0] > MAX_EXPERTS => return Err(refuse()),
        (Some((Stack::GateUp, parent)), Some(parts)) => (parent, &parts[..2]),
        (Some((Stack::Down, parent)), Some(parts)) => (parent, &parts[2..]),
        _ => return Err(refuse()),
    };
    let runs =
        (0..stack.shape[0]).flat_map(|expert| (0..leaves.len()).map(move |run| (expert, run)));
    let part = |(expert, run): (usize, usize)| {
        let name = format!("{parent}experts.{expert}.{}.weight", leaves[run]);
        stack.part(name, expert, run, leaves.len()).ok_or_else(refuse)
    };
    runs.map(part).collect()
}

/// Whether a tensor that is passed through looks like codes that lost their scale, or like part of
/// one of the quantized tensors.
fn misleads(entry: &Entry, quantized: &BTreeSet<&str>) -> bool {
    let extends =
        |(end, _)| quantized.contains(&entry.name[..end]) && &entry.name[end..] != "_bias";
    entry.is_narrow() && entry.name.ends_with("weight")
        || entry.name.match_indices('_').any(extends)
        || entry.name.match_indices('.').any(|(dot, _)| {
            let weight = format!("{}.weight", &entry.name[..dot]);
            quantized.contains(&*weight) && is_unknown_companion(entry.name, &weight)
        })
}
