//! Finding devices. CubeCL panics on one that is missing, so each is probed before it is opened.

use crate::backend::Device;
use crate::error::{Error, Result};
use crate::gpu::Gpu;
use crate::memory::DeviceKind;
use cubecl::device::{Device as CubeDevice, WgpuDevice, WgpuDeviceKind};
use cubecl::prelude::Client;
use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, PoisonError};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Api {
    Cuda,
    Hip,
    Wgpu,
}

/// Each device is opened once, so that its self-checks run once.
pub(super) static OPEN: LazyLock<Mutex<HashMap<(Api, usize), Device>>> =
    LazyLock::new(Mutex::default);

/// wgpu's adapters, hardware first.
static ADAPTERS: LazyLock<Vec<CubeDevice>> = LazyLock::new(|| {
    let mut adapters = CubeDevice::enumerate_all();
    adapters.retain(|device| matches!(device, CubeDevice::Wgpu(_)));
    adapters.sort_by_key(|device| device.to_id().type_id);
    adapters.sort_by_key(is_software);
    adapters
});

fn is_software(device: &CubeDevice) -> bool {
    matches!(device, CubeDevice::Wgpu(WgpuDevice { kind: WgpuDeviceKind::Cpu, .. }))
}

/// What kind of device a client that lowbit did not open is on.
pub(super) fn kind_of(client: &Client) -> DeviceKind {
    let name = &client.properties().identity.name;
    let software =
        ["llvmpipe", "SwiftShader", "Basic Render"].iter().any(|known| name.contains(known));
    if software { DeviceKind::Software } else { DeviceKind::Gpu }
}

impl Api {
    pub(super) const ALL: [Self; 3] = [Self::Cuda, Self::Hip, Self::Wgpu];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Cuda => "cuda",
            Self::Hip => "hip",
            Self::Wgpu => "wgpu",
        }
    }

    pub(super) fn is_built(self) -> bool {
        match self {
            Self::Cuda => cfg!(feature = "cuda"),
            Self::Hip => cfg!(feature = "hip"),
            Self::Wgpu => cfg!(feature = "wgpu"),
        }
    }

    fn find(self, index: usize) -> Option<CubeDevice> {
        match self {
            _ if cfg!(target_family = "wasm") => None,
            _ if !self.is_built() || index > u16::MAX.into() => None,
            Self::Cuda => CubeDevice::cuda(index).ok(),
            Self::Hip => CubeDevice::rocm(index).ok(),
            Self::Wgpu => ADAPTERS.get(index).cloned(),
        }
    }

    pub(super) fn count(self) -> usize {
        (0..).map_while(|index| self.find(index)).count()
    }

    pub(super) fn has_hardware(self) -> bool {
        self.find(0).is_some_and(|device| !is_software(&device))
    }

    pub(super) fn open(self, index: usize) -> Result<Device> {
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(device) = open.get(&(self, index)) {
            return Ok(device.clone());
        }
        let name = format!("{}:{index}", self.name());
        let missing = |reason: String| Error::NoDevice { name: name.clone(), reason };
        let device = self.find(index).ok_or_else(|| missing(self.why_missing()))?;
        match self {
            Self::Cuda => cuda_toolkit(),
            Self::Hip => hip_toolkit(),
            Self::Wgpu => Ok(()),
        }
        .map_err(|reason| missing(reason.into()))?;
        // CubeCL has no fallible way to open a client, and panics on a chip that it does not know.
        let client = std::panic::catch_unwind(|| device.client())
            .map_err(|_| missing("CubeCL's runtime cannot start on it".into()))?;
        let kind = if is_software(&device) { DeviceKind::Software } else { DeviceKind::Gpu };
        let gpu = Gpu::new(name.clone(), client, kind);
        // Only running a kernel shows that the run-time compiler, the driver and the chip fit together.
        if self != Self::Wgpu {
            probe(&gpu).map_err(|error| match error {
                Error::Device { message, .. } => missing(why_dead(&message)),
                other => other,
            })?;
        }
        Ok(open.entry((self, index)).or_insert(Device::from_backend(gpu)).clone())
    }

    fn why_missing(self) -> String {
        match (self.is_built(), self.count()) {
            (false, _) => format!(
                "this build lacks the `{0}` feature; build with `--features {0}`",
                self.name()
            ),
            _ if cfg!(target_family = "wasm") => {
                "a browser has only wgpu:0, which Device::auto_async and parse_async open".into()
            }
            (_, 0) if self == Self::Wgpu => {
                "no Vulkan, Metal or DirectX 12 adapter was found".into()
            }
            (_, 0) if !self.has_driver() => {
                format!("its driver, {}, was not found", self.libraries()[0])
            }
            (_, count) => format!("this machine has {count} {} devices", self.name()),
        }
    }
}

fn why_dead(message: &str) -> String {
    let cause = match message {
        _ if message.contains("UNSUPPORTED_PTX_VERSION") => {
            "NVRTC is newer than the driver, so update the driver or use an older CUDA toolkit"
        }
        _ if message.contains("--gpu-architecture") => {
            "this version of NVRTC does not know the chip"
        }
        _ => "it cannot run a kernel",
    };
    format!("{cause} ({message})")
}

/// CubeCL runs `hipconfig` for each kernel. It prints to stdout if that is missing, and panics if it complains.
fn hip_toolkit() -> Result<(), &'static str> {
    match std::process::Command::new("hipconfig").arg("-p").output() {
        Ok(output) if output.status.success() && output.stderr.is_empty() => Ok(()),
        Ok(_) => Err("`hipconfig -p` reports an error"),
        Err(_) => Err("hipconfig, which comes with ROCm, is not on PATH"),
    }
}

/// Kernels are compiled at run time, which takes more than the driver.
#[cfg(feature = "cuda")]
fn cuda_toolkit() -> Result<(), &'static str> {
    // SAFETY: this only loads NVIDIA's own library, as compiling a kernel would.
    if !unsafe { cudarc::nvrtc::sys::is_culib_present() } {
        return Err("libnvrtc is not on the library path");
    }
    let headers = cubecl::cuda::install::cuda_path()
        .is_some_and(|path| path.join("include/cuda_runtime.h").exists());
    if headers { Ok(()) } else { Err("CUDA's headers were not found; set CUDA_PATH") }
}

#[cfg(not(feature = "cuda"))]
fn cuda_toolkit() -> Result<(), &'static str> {
    Ok(())
}

/// Runs the smallest kernel that there is, a copy.
fn probe(gpu: &Gpu) -> Result<()> {
    let _even_in_a_dry_run = cubecl_runtime::dry_run::RealRun::new();
    let device = Device::from_backend(gpu.for_trials());
    if device.tensor(&[0u32, 7], [2])?.slice(0, 1..2)?.contiguous()?.to_vec::<u32>()? == [7] {
        return Ok(());
    }
    Err(Error::Device { device: device.to_string(), message: "a copy gave a wrong result".into() })
}
