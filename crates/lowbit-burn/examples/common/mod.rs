//! What the examples share.

use burn::tensor::{Device, DeviceKind};
use lowbit_burn::lowbit;
use std::path::Path;
use std::process::ExitCode;

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Burn's device for one of lowbit's names. lowbit looks first, as Burn panics on a missing one.
pub fn device(name: Option<&str>) -> Result<Device> {
    let found = name.map_or_else(lowbit::Device::auto, lowbit::Device::parse)?;
    eprintln!("{found}: {}", found.info().model);
    Ok(match found.info().name.split_once(':') {
        #[cfg(feature = "cuda")]
        Some(("cuda", index)) => Device::cuda(index.parse::<usize>()?),
        #[cfg(feature = "rocm")]
        Some(("hip", index)) => Device::rocm(index.parse::<usize>()?),
        Some(_) if found.info().kind == lowbit::DeviceKind::Software => {
            Device::wgpu(DeviceKind::Cpu)
        }
        Some((_, "0")) => Device::wgpu(DeviceKind::DefaultDevice),
        Some((_, index)) => Device::wgpu(DeviceKind::DiscreteGpu(index.parse()?)),
        None => Device::flex(),
    })
}

pub fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).map_err(|error| format!("{}: {error}", path.display()))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.replace("\r\n", "\n"))
}

/// Prints an error as one line.
pub fn exit(outcome: Result) -> ExitCode {
    outcome.map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
