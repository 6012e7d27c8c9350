//! The layers that a loader joins into one matrix, which then has one global scale.

use super::layer::Source;
use crate::Result;
use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

/// vLLM joins the modules of a row where they have the same parent.
const JOINED: [&[&str]; 5] = [
    &["q_proj", "k_proj", "v_proj"],
    &["query", "key", "value"],
    &["q_a_proj", "kv_a_proj_with_mqa"],
    &["gate_proj", "up_proj"],
    &["w1", "w3"],
];

/// The parent module of a tensor, and its row of [`JOINED`].
fn group_of(name: &str) -> Option<(&str, usize)> {
    let module = name.strip_suffix(".weight")?;
    let (parent, leaf) = module.rsplit_once('.').unwrap_or(("", module));
    Some((parent, JOINED.iter().position(|row| row.contains(&leaf))?))
}

/// Tensors that must share a global scale, each with its amax once that is known.
#[derive(Default)]
pub(super) struct Group<'a>(Vec<(Source<'a>, OnceLock<f32>)>);

impl<'a> Group<'a> {
    /// The group of each tensor that is joined with another, by the tensor's name.
    pub(super) fn find(sources: impl Iterator<Item = Source<'a>>) -> HashMap<&'a str, Arc<Self>> {
        let mut groups = HashMap::<_, Self>::new();
        for source in sources {
            if let Some(key) = group_of(source.name()) {
                groups.entry(key).or_default().0.push((source, OnceLock::new()));
            }
        }
        let mut by_name = HashMap::new();
        for group in groups.into_values().filter(|group| group.0.len() > 1).map(Arc::new) {
            by_name.extend(group.0.iter().map(|(source, _)| (source.name(), group.clone())));
        }
        by_name
    }

    /// The largest of the members' amaxes.
    pub(super) fn amax(&self, measure: impl Fn(Source) -> Result<f32>) -> Result<f32> {
        self.0.iter().try_fold(0f32, |largest, (source, known)| {
            // Two threads may measure the same tensor. Waiting for one another could deadlock, since
            // a thread of the pool can take up another member while it is measuring.
            let amax = known.get().copied().map_or_else(|| measure(*source), Ok)?;
            Ok(largest.max(*known.get_or_init(|| amax)))
        })
    }
}
