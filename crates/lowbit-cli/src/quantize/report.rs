//! What `lowbit quantize` prints.

use crate::Result;
use crate::files::show_left_out;
use crate::output::{print, print_json, printable, size, table};
use lowbit::{Device, Scheme};
use lowbit_checkpoint::{LayerReport, Loader, QuantizeReport, Unquantized};
use serde_json::json;
use std::collections::{BTreeMap, BTreeSet};

pub struct Report {
    pub done: QuantizeReport,
    pub scheme: Scheme,
    pub device: Device,
    /// Commands under which other loaders take the model.
    pub alternatives: Vec<String>,
    pub left_out: Vec<String>,
}

fn bytes<'a>(tensors: impl IntoIterator<Item = &'a Unquantized>) -> u64 {
    tensors.into_iter().map(|it| it.bytes as u64).sum()
}

impl Report {
    fn runs_in(&self) -> Vec<String> {
        self.done.runs_in.iter().map(Loader::to_string).collect()
    }

    pub fn print_json(&self) -> Result {
        let done = &self.done;
        let layer = |LayerReport { name, shape, scheme, bytes, error }: &LayerReport| json!({"name": name, "shape": shape, "scheme": scheme.to_string(), "bytes": bytes, "error": error});
        let plain = |Unquantized { name, bytes, reason }: &Unquantized| json!({"name": name, "bytes": bytes, "reason": reason.to_string()});
        let wrong_in: BTreeMap<_, _> =
            done.wrong_in.iter().map(|(it, why)| (it.to_string(), why)).collect();
        print_json(&json!({
            "device": self.device.to_string(),
            "scheme": self.scheme.to_string(),
            "layout": done.layout.to_string(),
            "runs_in": self.runs_in(),
            "wrong_in": wrong_in,
            "objection": done.objection,
            "alternatives": self.alternatives,
            "notes": done.notes,
            "removed": done.removed,
            "layers": done.layers.iter().map(layer).collect::<Vec<_>>(),
            "unquantized": done.unquantized.iter().map(plain).collect::<Vec<_>>(),
            "unquantized_bytes": bytes(&done.unquantized),
            "input_bytes": done.sizes.input_bytes,
            "output_bytes": done.sizes.output_bytes,
            "left_out": self.left_out,
        }))
    }

    pub fn print(&self) -> Result {
        let Self { done, device, .. } = self;
        self.print_layers()?;
        self.print_unquantized()?;
        let (before, after) = (size(done.sizes.input_bytes), size(done.sizes.output_bytes));
        let schemes: BTreeSet<_> = done.layers.iter().map(|it| it.scheme.to_string()).collect();
        let (count, layout, schemes) = (
            done.layers.len(),
            done.layout,
            Vec::from_iter(schemes).join(" and ").replace("-divided", ""),
        );
        print(format!(
            "\nQuantized {count} tensors to {schemes} on {device}, in the {layout} layout: {before} to {after}"
        ))?;
        show_left_out(&self.left_out)?;
        for setting in &done.removed {
            print(format!("Removed {setting}, which these weights or this layout cannot keep"))?;
        }
        done.notes.iter().try_for_each(print)?;
        self.print_loaders()
    }

    fn print_layers(&self) -> Result {
        let row = |LayerReport { name, shape, scheme, bytes, error }: &LayerReport| {
            let error = if error.is_finite() {
                format!("{:.2}%", 100.0 * error)
            } else {
                "not finite".into()
            };
            vec![name.clone(), format!("{shape:?}"), scheme.to_string(), size(*bytes as u64), error]
        };
        print(table(
            &["Layer", "Shape", "Scheme", ">Size", ">Error"],
            self.done.layers.iter().map(row),
        ))
    }

    /// One row for each reason.
    fn print_unquantized(&self) -> Result {
        let (all, mut by_reason) = (&self.done.unquantized, BTreeMap::<_, Vec<_>>::new());
        all.iter().for_each(|it| by_reason.entry(it.reason).or_default().push(it));
        let row = |alike: Vec<&Unquantized>| {
            let (largest, count) = (alike[0], alike.len().to_string());
            vec![largest.reason.to_string(), count, size(bytes(alike)), largest.name.clone()]
        };
        if all.is_empty() {
            return Ok(());
        }
        print(format!("\nLeft unquantized: {}", size(bytes(all))))?;
        print(table(&["Why", ">Tensors", ">Size", "Largest"], by_reason.into_values().map(row)))
    }

    fn print_loaders(&self) -> Result {
        print(match &self.done.objection {
            Some(why) => {
                format!("Only lowbit reads this layout. It was chosen because {}.", printable(why))
            }
            None => format!("Runs in: {}", self.runs_in().join(", ")),
        })?;
        for (loader, why) in &self.done.wrong_in {
            print(format!("Not for {loader}: {}", printable(why)))?;
        }
        if !self.alternatives.is_empty() {
            print("To run it elsewhere, use one of these:")?;
        }
        self.alternatives.iter().try_for_each(|command| print(format!("  {}", printable(command))))
    }
}
