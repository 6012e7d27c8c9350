//! Finding devices, and choosing one.

#[cfg(all(target_family = "wasm", feature = "wgpu"))]
mod browser;
mod driver;
mod open;

pub use driver::{UnusedDriver, unused_drivers};

use crate::backend::Device;
use crate::error::{Error, Result};
use crate::gpu::Gpu;
use crate::memory::DeviceKind;
use cubecl::prelude::Client;
use open::Api;

impl Device {
    /// The device that `LOWBIT_DEVICE` names. If that is unset: CUDA, HIP, a hardware WebGPU adapter
    /// or the host, whichever comes first.
    pub fn auto() -> Result<Self> {
        match std::env::var_os("LOWBIT_DEVICE").filter(|name| !name.is_empty()) {
            Some(name) => Self::parse(&name.to_string_lossy()),
            None => Self::best(),
        }
    }

    /// [`Device::auto`], for a browser too.
    pub async fn auto_async() -> Result<Self> {
        #[cfg(all(target_family = "wasm", feature = "wgpu"))]
        {
            let hardware =
                browser::open().await.ok().filter(|it| it.info().kind == DeviceKind::Gpu);
            Ok(hardware.unwrap_or_else(Self::host))
        }
        #[cfg(not(all(target_family = "wasm", feature = "wgpu")))]
        Self::auto()
    }

    /// [`Device::parse`], for a browser too.
    pub async fn parse_async(name: &str) -> Result<Self> {
        #[cfg(all(target_family = "wasm", feature = "wgpu"))]
        match name.trim().to_ascii_lowercase().as_str() {
            "auto" => return Self::auto_async().await,
            "wgpu" | "wgpu:0" => return browser::open().await,
            _ => {}
        }
        Self::parse(name)
    }

    fn best() -> Result<Self> {
        if cfg!(all(target_family = "wasm", feature = "wgpu")) {
            // Giving the host would hide a GPU that was never asked for.
            return Api::Wgpu.open(0);
        }
        let first = |api: Api| api.open(0).inspect_err(|error| log::debug!("{error}")).ok();
        let mut found = Api::ALL.into_iter().filter(|api| api.has_hardware()).filter_map(first);
        Ok(found.next().unwrap_or_else(Self::host))
    }

    /// The device with this name: `host`, `auto`, or `cuda`, `hip` or `wgpu` with an optional index
    /// as in `cuda:1`. One that is missing is an error, never a silent switch.
    pub fn parse(name: &str) -> Result<Self> {
        let lowered = name.trim().to_ascii_lowercase();
        let (api, index) = lowered.split_once(':').unwrap_or((&lowered, "0"));
        match (Api::ALL.into_iter().find(|known| known.name() == api), index.parse()) {
            (Some(api), Ok(index)) => api.open(index),
            _ if lowered == "host" => Ok(Self::host()),
            _ if lowered == "auto" => Self::best(),
            _ => Err(Error::NoDevice {
                name: name.to_owned(),
                reason:
                    "expected host, auto, cuda, hip or wgpu, with an optional index as in cuda:1"
                        .into(),
            }),
        }
    }

    /// Every device that this build finds, in order of preference, or why it cannot be opened.
    pub fn all() -> Vec<Result<Self>> {
        let found =
            Api::ALL.into_iter().flat_map(|api| (0..api.count()).map(move |index| api.open(index)));
        let (software, mut devices): (Vec<_>, Vec<_>) = found.partition(|device| {
            device.as_ref().is_ok_and(|device| device.info().kind == DeviceKind::Software)
        });
        devices.push(Ok(Self::host()));
        devices.extend(software);
        devices
    }

    /// Wraps a CubeCL client. [`Device::wrap`] and [`Tensor::handle`] share buffers with it.
    pub fn from_client(client: Client) -> Self {
        let kind = open::kind_of(&client);
        Self::from_backend(Gpu::new(client.name().to_owned(), client, kind))
    }
}
