//! What the page's worker calls. Everything that it shows comes from `lowbit-conformance`.

#![cfg(target_family = "wasm")]

use js_sys::Function;
use lowbit::Device;
use lowbit_conformance::compare::Layer;
use lowbit_conformance::{Description, Report};
use wasm_bindgen::prelude::*;

/// An open device.
#[wasm_bindgen]
pub struct Session {
    device: Device,
}

fn tell(listener: &Function, json: serde_json::Value) -> Result<(), JsError> {
    let told = listener.call1(&JsValue::NULL, &json.to_string().into());
    told.map(drop).map_err(|error| JsError::new(&format!("{error:?}")))
}

#[wasm_bindgen]
impl Session {
    /// Opens a device by name. With a target, it runs that target's kernels.
    pub async fn open(name: &str, target: Option<String>) -> Result<Session, JsError> {
        // Otherwise the page is told only of an unreachable instruction.
        std::panic::set_hook(Box::new(|panic| wasm_bindgen::throw_str(&panic.to_string())));
        let device = Device::parse_async(name).await?;
        let model = target.map(|target| target.parse()).transpose()?;
        Ok(Self { device: model.map_or(Ok(device.clone()), |target| device.modelling(target))? })
    }

    /// The device's description, as JSON.
    pub fn describe(&self) -> Result<String, JsError> {
        Ok(serde_json::to_string(&Description::of(&self.device))?)
    }

    /// Measures a seeded square layer in each scheme, and gives each row to `listener` as JSON.
    pub async fn compare(
        &self,
        side: usize,
        rows: usize,
        listener: &Function,
    ) -> Result<(), JsError> {
        let layer = Layer::new(&Layer::seeded_weights(side)?, rows, &self.device).await?;
        for scheme in layer.schemes() {
            tell(listener, serde_json::to_value(layer.measure(scheme, None).await?)?)?;
        }
        Ok(())
    }

    /// Runs the cases whose name contains one of `only`, and gives each verdict to `listener`. The
    /// result is the report of `lowbit conform --json`.
    pub async fn conform(&self, only: Vec<String>, listener: &Function) -> Result<String, JsError> {
        let mut cases = lowbit_conformance::cases();
        cases.retain(|case| only.iter().any(|part| case.name.contains(part)));
        if cases.is_empty() {
            return Err(JsError::new(&format!("no case has any of {only:?} in its name")));
        }
        let mut verdicts = Vec::new();
        for case in &cases {
            let verdict = case.judge(&self.device).await;
            tell(listener, serde_json::json!({ "verdict": verdict, "total": cases.len() }))?;
            verdicts.push(verdict);
        }
        Ok(serde_json::to_string(&Report::new(Description::of(&self.device), verdicts))?)
    }
}
