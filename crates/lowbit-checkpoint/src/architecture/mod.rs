//! What each tensor of a model is. The facts are in [`table`], and this looks names up in them.

mod table;

use crate::{Checkpoint, Loader};
use lowbit::{Block, Scheme};
use table::{
    ARCHITECTURES, EMBEDDINGS, GATES, HEADS, HOLDS_GATE_AND_UP, HOLDS_QKV, OTHER_LINEAR, STACKS,
    TOWERS,
};

/// Linear layers with one parent: the end of the parent's name with `#` for each number, and the
/// layers' own names. Those that a loader joins into one matrix are joined by `+`.
type Layers = (&'static str, &'static str);
/// Replacements that turn a pattern of the file's names into one of a loaded model's.
type Spelling = &'static [(&'static str, &'static str)];

/// Models whose tensors are named alike, and that the loaders treat alike.
pub(crate) struct Architecture {
    /// The values of `model_type` in their configs.
    types: &'static str,
    linear: &'static [Layers],
    /// Whether [`TOWERS`] names encoders that feed the model, rather than the model itself.
    has_towers: bool,
    spellings: &'static [Spelling],
    /// The names of an expert's gate, up and down matrices, if loaders take a stack in that form.
    pub expert_parts: Option<[&'static str; 3]>,
    /// Whether `transformers` takes each expert's own matrices only when they are quantized.
    pub plain_experts_are_stacked: bool,
    pub takes_deepseeks_layout: bool,
    pub takes_gpt_oss_layout: bool,
    /// Whether vLLM loads the model at all.
    pub in_vllm: bool,
    /// Whether vLLM numbers the layers in its own way, so that a config cannot pick some out.
    pub vllm_renumbers_layers: bool,
    /// The schemes in which the model is of use only if `transformers` decodes it as it loads.
    pub decoded_on_load: fn(Scheme) -> bool,
    pub faults: &'static [Fault],
}

/// Something that a loader gets wrong in one architecture.
pub(crate) struct Fault {
    pub loader: Loader,
    /// Parts of the names of the layers that it affects. An empty one is part of every name.
    pub layers: &'static [&'static str],
    pub schemes: fn(Scheme) -> bool,
    /// What the loader does, as the end of a sentence.
    pub what: &'static str,
}

/// FP6 and FP4, whose codes are not in a tensor named `weight`.
fn packed(scheme: Scheme) -> bool {
    scheme.element().bits() < 8
}

fn spans_rows(scheme: Scheme) -> bool {
    matches!(scheme.block(), Block::Tile { rows: 2.., .. })
}

/// A module that an architecture has as a linear layer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Linear {
    pub parent: &'static str,
    pub leaf: &'static str,
    /// What stands for each `#` of `parent`.
    pub numbers: Vec<usize>,
    /// The leaves that it is joined with, itself among them.
    pub joined: &'static str,
}

impl Linear {
    /// The output head, which can be quantized on request.
    pub(crate) const HEAD: Self =
        Self { parent: "", leaf: "lm_head", numbers: Vec::new(), joined: "lm_head" };

    /// The rows of the parts that vLLM takes a matrix of this shape as, but for the last part.
    pub(crate) fn leading_parts(&self, rows: usize, cols: usize) -> Vec<usize> {
        match () {
            // The queries are about as wide as the input.
            () if HOLDS_QKV.contains(&self.leaf) => vec![cols, rows.saturating_sub(cols) / 2],
            () if HOLDS_GATE_AND_UP.contains(&self.leaf) => vec![rows / 2],
            () if self.joined.ends_with(self.leaf) => Vec::new(),
            () => vec![rows],
        }
    }

    /// Whether it belongs to one of the experts that a router picks from.
    pub(crate) fn is_expert(&self) -> bool {
        self.parent.ends_with("experts.#")
    }
}

/// The numbers in `name`, if it ends with the modules of `pattern`.
fn match_end(name: &str, pattern: &str) -> Option<Vec<usize>> {
    let (mut parts, mut numbers) = (name.rsplit('.'), Vec::new());
    for expected in pattern.rsplit('.') {
        match parts.next()? {
            part if expected == "#" => numbers.insert(0, part.parse().ok()?),
            part if part == expected => {}
            _ => return None,
        }
    }
    Some(numbers)
}

fn module_of(name: &str) -> &str {
    name.strip_suffix(".weight").unwrap_or(name)
}

fn leaf_of(name: &str) -> &str {
    module_of(name).rsplit('.').next().unwrap_or(name)
}

impl Architecture {
    /// The linear layer that a tensor is the weight of.
    pub(crate) fn linear(&self, name: &str) -> Option<Linear> {
        let (path, own) = name.strip_suffix(".weight")?.rsplit_once('.')?;
        if self.tower(name).is_some() {
            return None;
        }
        // Comparing last letters first passes over most rows quickly.
        let may_match = |parent: &str| {
            parent.ends_with('#') || path.as_bytes().last() == parent.as_bytes().last()
        };
        self.linear.iter().filter(|(parent, _)| may_match(parent)).find_map(|&(parent, leaves)| {
            let numbers = match_end(path, parent)?;
            leaves.split(' ').find_map(|joined| {
                let leaf = joined.split('+').find(|leaf| *leaf == own)?;
                Some(Linear { parent, leaf, numbers: numbers.clone(), joined })
            })
        })
    }

    /// The tower that a tensor is in.
    pub(crate) fn tower<'a>(&self, name: &'a str) -> Option<&'a str> {
        tower(name).filter(|_| self.has_towers)
    }

    /// A module's name or pattern as the file has it, and then as each loader does.
    pub(crate) fn spellings(&self, name: &str) -> Vec<String> {
        let spell = |spelling: &Spelling| {
            spelling.iter().fold(name.to_owned(), |name, (from, to)| name.replace(from, to))
        };
        let mut all = vec![name.to_owned()];
        for spelt in self.spellings.iter().map(spell) {
            if !all.contains(&spelt) {
                all.push(spelt);
            }
        }
        all
    }
}

fn tower(name: &str) -> Option<&str> {
    name.split('.').find(|part| TOWERS.contains(part))
}

/// What a checkpoint says that it is.
#[derive(Clone)]
pub(crate) enum Model {
    Known(&'static Architecture),
    /// The `model_type` of its config.
    Unknown(String),
    /// A file, or a folder with no `model_type`.
    Unnamed,
}

/// Why a tensor was not quantized.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Reason {
    /// A pattern excluded it.
    Excluded,
    /// It is a table of embeddings.
    Embedding,
    /// It is part of an output head.
    Head,
    /// It picks experts, or gates a block, so its errors change what is computed.
    Router,
    /// It is in a vision or audio tower, a projector or a draft model.
    Tower,
    /// It is a norm, a bias, a convolution or not floats.
    NotAMatrix,
    /// It is a matrix that is not known to belong to a linear layer.
    Unknown,
    /// The input is quantized, and has this tensor as floats.
    PlainInInput,
    /// The layout has no place for it.
    Layout,
}

impl std::fmt::Display for Reason {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Excluded => "excluded",
            Self::Embedding => "an embedding",
            Self::Head => "an output head",
            Self::Router => "a router or gate",
            Self::Tower => "in a tower, projector or draft model",
            Self::NotAMatrix => "a norm, bias or other tensor that is no float matrix",
            Self::Unknown => "not known to be a linear layer",
            Self::PlainInInput => "not quantized in the input",
            Self::Layout => "this layout holds only experts",
        })
    }
}

/// What a matrix is, where its name shows in any architecture that it is not an ordinary layer.
fn special(name: &str) -> Option<Reason> {
    let leaf = leaf_of(name);
    match () {
        () if leaf.ends_with("bias") => Some(Reason::NotAMatrix),
        () if name.split('.').any(|part| HEADS.contains(&part)) || name == "output.weight" => {
            Some(Reason::Head)
        }
        () if leaf.contains("embed") || leaf.contains("embd") || EMBEDDINGS.contains(&leaf) => {
            Some(Reason::Embedding)
        }
        () if GATES.contains(&leaf) || name.contains(".router.") => Some(Reason::Router),
        () => None,
    }
}

/// Whether a matrix with this name is not an embedding, an output head or a router.
pub fn is_layer(name: &str) -> bool {
    special(name).is_none()
}

impl Model {
    pub(crate) fn of(checkpoint: &Checkpoint) -> Self {
        let named = checkpoint.config.get("model_type");
        let Some(name) = named.as_str().filter(|name| !name.is_empty()) else {
            return Self::Unnamed;
        };
        let found =
            ARCHITECTURES.iter().find(|it| it.types.split_whitespace().any(|it| it == name));
        found.map_or_else(|| Self::Unknown(name.into()), Self::Known)
    }

    pub(crate) fn architecture(&self) -> Option<&'static Architecture> {
        if let Self::Known(architecture) = self { Some(architecture) } else { None }
    }

    /// Why a matrix or a stack of experts is not quantized unless it is asked for, if it is not.
    pub(crate) fn reason_to_leave(&self, name: &str, is_stack: bool) -> Option<Reason> {
        let (in_tower, is_linear) = match self {
            Self::Known(it) => (it.tower(name).is_some(), it.linear(name).is_some()),
            Self::Unknown(_) => (tower(name).is_some(), is_linear_somewhere(name)),
            // These may be any program's matrices, so the name is all that there is to go by.
            Self::Unnamed => (false, name == "weight" || name.ends_with(".weight")),
        };
        match special(name) {
            _ if in_tower => Some(Reason::Tower),
            None => (!is_linear && !is_stack).then_some(Reason::Unknown),
            special => special,
        }
    }
}

/// Whether a tensor has the name of a linear layer's weight in some architecture.
fn is_linear_somewhere(name: &str) -> bool {
    let known = ARCHITECTURES.iter().flat_map(|it| it.linear).map(|(_, leaves)| *leaves);
    let mut leaves = known.chain([OTHER_LINEAR]).flat_map(|leaves| leaves.split([' ', '+']));
    name.ends_with(".weight") && leaves.any(|leaf| leaf == leaf_of(name))
}

/// Which of its experts' matrices a tensor with three axes stacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stack {
    /// The gate's rows and then the up projection's.
    GateUp,
    Down,
    /// One matrix of each expert, in a model that has no loader for its parts.
    Other,
}

impl Stack {
    /// What a tensor with three axes and this name is, and the name without that ending.
    pub(crate) fn of(name: &str) -> Option<(Self, &str)> {
        STACKS.iter().find_map(|&(ending, stack)| Some((stack, name.strip_suffix(ending)?)))
    }

    /// Whether a model's stacks are `[experts, in, out]`. The shapes of the pair tell, since only the
    /// output of the gate and up projections is twice the input of the down projection.
    pub(crate) fn are_transposed(gate_up: &[usize], down: &[usize]) -> bool {
        matches!((gate_up, down), (&[_, hidden, both], &[_, inner, out]) if hidden == out && both == 2 * inner)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_has_results_for_every_architecture() {
        let page = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/loaders.md");
        let page = std::fs::read_to_string(page).unwrap();
        let table = page.split("## What runs where").nth(1).unwrap().split("\n## ").next().unwrap();
        for name in super::ARCHITECTURES.iter().flat_map(|it| it.types.split_whitespace()) {
            assert!(table.contains(&format!("`{name}`")), "{name} has not been checked");
        }
    }
}
