//! Attention on a device that runs kernels.

use super::{AttentionOp, AttentionPath, Problem};
use crate::backend::Device;
use crate::error::{Error, Result};
use crate::runtime::{Io, Launcher};

pub(super) fn path(_: &Problem, device: &Device) -> Result<AttentionPath> {
    Err(unsupported(device))
}

pub(super) fn launch(_: &Problem, gpu: &Launcher, _: Io<AttentionOp>) -> Result<()> {
    Err(unsupported(gpu.device()))
}

fn unsupported(device: &Device) -> Error {
    Error::Unsupported { device: device.to_string(), action: "run attention".into() }
}
