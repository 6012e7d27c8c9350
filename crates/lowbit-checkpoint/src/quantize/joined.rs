//! Layers that a loader joins into one matrix, which then has one whole-tensor scale.

use super::layer::Layer;
use super::source::Source;
use crate::Result;
use std::collections::BTreeMap;
use std::sync::OnceLock;

/// The places in `layers` of each group that is joined. A layer that is joined with none is a group.
pub(super) fn groups(layers: &[Layer]) -> Vec<Vec<usize>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (place, layer) in layers.iter().enumerate() {
        if let Some(linear) = &layer.linear {
            groups.entry((layer.parent().to_owned(), linear.joined)).or_default().push(place);
        }
    }
    groups.into_values().collect()
}

/// Tensors that share a whole-tensor scale, each with its amax once that is known.
pub(super) struct SharedScale<'a>(Vec<(Source<'a>, OnceLock<f32>)>);

impl<'a> SharedScale<'a> {
    pub(super) fn new(members: impl Iterator<Item = Source<'a>>) -> Self {
        Self(members.map(|source| (source, OnceLock::new())).collect())
    }

    /// The largest of the members' amaxes.
    pub(super) fn amax(&self, measure: impl Fn(&Source) -> Result<f32>) -> Result<f32> {
        self.0.iter().try_fold(0f32, |largest, (source, known)| {
            // Two threads may measure the same tensor. Waiting for one another could deadlock, since
            // a thread of the pool can take up another member while it is measuring.
            let amax = known.get().copied().map_or_else(|| measure(source), Ok)?;
            Ok(largest.max(*known.get_or_init(|| amax)))
        })
    }
}
