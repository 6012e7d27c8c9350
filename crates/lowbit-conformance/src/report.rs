//! Reports, which one machine writes and another compares itself with.

use lowbit::{DType, Device, DeviceKind};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// A device, as reports describe it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Description {
    /// The name that selects it.
    pub name: String,
    /// What its maker calls it.
    pub model: String,
    /// Its driver and that driver's version, if known.
    pub driver: Option<String>,
    /// `gpu`, `software adapter` or `host`.
    pub kind: String,
    /// What kernels are lowered for.
    pub target: Option<String>,
    /// The size of its largest buffer.
    pub max_buffer_bytes: u64,
    /// For each format, the instruction that converts to it, or `software`.
    pub conversions: BTreeMap<String, String>,
    /// The instructions that it multiplies with.
    pub products: Vec<String>,
    /// The units that its kernels' plane operations span, if they use any. Older reports lack it.
    #[serde(default)]
    pub plane_width: Option<usize>,
}

impl Description {
    /// Describes a device.
    pub fn of(device: &Device) -> Self {
        let info = device.info();
        let conversion = |dtype: DType| {
            let native = info.conversions.iter().find(|(native, _)| *native == dtype);
            (dtype.to_string(), native.map_or("software".into(), |(_, how)| how.clone()))
        };
        let narrow = DType::FLOATS.into_iter().filter(|dtype| dtype.bits() < 32);
        let kind = match info.kind {
            DeviceKind::Gpu => "gpu",
            DeviceKind::Software => "software adapter",
            DeviceKind::Host => "host",
        };
        Self {
            name: info.name.clone(),
            model: info.model.clone(),
            driver: device.driver(),
            kind: kind.into(),
            target: info.target.map(|target| target.name().into()),
            max_buffer_bytes: info.max_buffer_bytes,
            conversions: narrow.map(conversion).collect(),
            products: info.products.clone(),
            plane_width: Some(info.plane_width).filter(|&width| width > 1),
        }
    }
}

impl std::fmt::Display for Description {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} ({})", self.name, self.model)
    }
}

/// How one case went.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Verdict {
    /// The case's name.
    pub name: String,
    /// Why it failed, if it did.
    pub failure: Option<String>,
    /// A hash of the results that every device must give bit for bit, if it has any.
    pub digest: Option<String>,
    /// The kernels and instructions that its products took.
    #[serde(default)]
    pub paths: Vec<String>,
    /// How long it ran.
    pub seconds: f64,
}

/// How the cases went on a device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    /// The version of this format. It was absent before digests.
    #[serde(default)]
    pub format: u32,
    /// The device.
    pub device: Description,
    /// How many passed.
    pub passed: usize,
    /// How many failed.
    pub failed: usize,
    /// Each case, in the order run.
    pub cases: Vec<Verdict>,
}

/// How the cases that two reports share compare.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Agreement {
    /// How many have the same digest.
    pub identical: usize,
    /// How many have no exact results, and are within their bounds on both sides.
    pub bounded: usize,
    /// The names of the rest, in order.
    pub different: Vec<String>,
    /// How many cases only one of the reports has.
    pub unshared: usize,
}

impl Report {
    /// The version of the format that is written.
    pub const FORMAT: u32 = 1;

    /// The report of these verdicts.
    pub fn new(device: Description, cases: Vec<Verdict>) -> Self {
        let failed = cases.iter().filter(|case| case.failure.is_some()).count();
        Self { format: Self::FORMAT, device, passed: cases.len() - failed, failed, cases }
    }

    /// Compares each case with the one of the same name in `other`.
    pub fn against(&self, other: &Self) -> Agreement {
        let mut theirs: BTreeMap<_, _> = other.cases.iter().map(|it| (&it.name, it)).collect();
        let mut agreement = Agreement::default();
        for ours in &self.cases {
            match theirs.remove(&ours.name) {
                None => agreement.unshared += 1,
                Some(it) if it.digest != ours.digest || it.failure != ours.failure => {
                    agreement.different.push(ours.name.clone());
                }
                Some(it) if it.digest.is_some() => agreement.identical += 1,
                Some(it) if it.failure.is_none() => agreement.bounded += 1,
                Some(_) => agreement.different.push(ours.name.clone()),
            }
        }
        Agreement { unshared: agreement.unshared + theirs.len(), ..agreement }
    }
}
