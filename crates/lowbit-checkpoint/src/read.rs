//! Finding the quantized tensors of a checkpoint, from its config and from names, types and shapes.
//!
//! To read another layout, write a [`Recognise`] function in a file of its own and add it to
//! [`LAYOUTS`]. If a config announces it, add a row to the table in [`methods`] too.

pub(crate) mod blocks;
mod comfy;
mod companions;
mod deepseek;
mod gguf;
mod gpt_oss;
pub(crate) mod markers;
mod methods;
mod mlx;
mod modelopt;
mod ours;
mod quark;
mod scaled;
mod unscaled;

use crate::{Checkpoint, Contents, Entry, Error, Result, Weight, described};
use lowbit::{Scale, ScaleRule};
use methods::Declared;
use std::collections::HashSet;

pub(crate) use companions::is_unknown_companion;

const MX: Scale = Scale::E8M0(ScaleRule::Floor);

/// Gives the weight whose codes a tensor holds, or `None` if the tensor is not codes of this layout.
type Recognise = for<'a> fn(&Reader<'a>, Entry<'a>) -> Result<Option<Weight<'a>>>;

/// Tried in order. ComfyUI uses the same names as `scaled` for other bytes, so it comes before it.
const LAYOUTS: [Recognise; 6] =
    [gguf::weight, comfy::weight, gpt_oss::weight, mlx::weight, deepseek::weight, scaled::weight];

/// What a layout can look at.
struct Reader<'a> {
    checkpoint: &'a Checkpoint,
    declared: Declared,
    comfy: comfy::Marks,
}

impl Checkpoint {
    /// Joins codes to their scales. Tensors that only mark a layout are left out.
    ///
    /// # Errors
    /// Where the files do not settle what a quantized tensor's values are.
    pub fn contents(&self) -> Result<Contents<'_>> {
        let declared = self.describing_config().declared()?;
        let reader = Reader { checkpoint: self, declared, comfy: comfy::Marks::read(self)? };
        let mut weights = described::read(self)?;
        let (described, taken) = (weights.len(), stored_names(&weights));
        let others = || self.entries().filter(|entry| !self.is_marker(entry));
        for entry in others().filter(|entry| !taken.contains(entry.name)) {
            weights.extend(reader.weight(entry)?);
        }
        let taken = stored_names(&weights);
        let plain: Vec<_> = others().filter(|entry| !taken.contains(entry.name)).collect();
        companions::check(self, &weights[described..], &plain)?;

        // lowbit's layout lists every quantized tensor, so the rest are as they were given to it.
        if described == 0 {
            // ComfyUI takes unmarked FP8 at face value. In the other layouts, nothing tells a lost
            // scale from codes that never had one.
            let quantized = reader.declared.quantized || !weights.is_empty();
            let expects_scales = quantized && !reader.comfy.any();
            plain.iter().try_for_each(|entry| unscaled::check(self, entry, expects_scales))?;
        }
        weights.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Contents { weights, plain, path: self.path() })
    }
}

fn stored_names<'a>(weights: &[Weight<'a>]) -> HashSet<&'a str> {
    weights.iter().flat_map(Weight::entries).map(|entry| entry.name).collect()
}

impl<'a> Reader<'a> {
    fn weight(&self, codes: Entry<'a>) -> Result<Option<Weight<'a>>> {
        let found = LAYOUTS.iter().find_map(|recognise| recognise(self, codes).transpose());
        found.map(|weight| weight?.checked()).transpose()
    }

    /// The tensor named `stem` and then `ending`.
    fn find(&self, stem: &str, ending: &str) -> Option<Entry<'a>> {
        self.checkpoint.find(&[stem, ending].concat())
    }

    /// The same, for a scale that `codes` cannot do without.
    fn scale(&self, codes: &Entry, stem: &str, ending: &str) -> Result<Entry<'a>> {
        self.find(stem, ending).ok_or_else(|| no_scale(codes, &[stem, ending].concat()))
    }
}

fn no_scale(codes: &Entry, name: &str) -> Error {
    codes.error(format!("is missing its scale, such as {name:?}"))
}

/// `a.b.` for `a.b.weight`, and the empty string for `weight`.
fn module_of(name: &str) -> Option<&str> {
    name.strip_suffix("weight").filter(|module| module.is_empty() || module.ends_with('.'))
}

/// The shape in values of a tensor whose elements each hold several codes.
fn widened(codes: &Entry, codes_per_element: usize) -> Vec<usize> {
    let mut shape = codes.shape.to_vec();
    if let Some(last) = shape.last_mut() {
        *last = last.saturating_mul(codes_per_element);
    }
    shape
}
