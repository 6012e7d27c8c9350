//! Devices, and choosing one.

#[cfg(all(target_family = "wasm", feature = "wgpu"))]
mod browser;
mod discover;
mod driver;

pub use driver::{UnusedDriver, unused_drivers};

use crate::backend::{Backend, DeviceInfo, DeviceKind};
use crate::gpu::{self, Gpu, KernelSource, Runtime, TestSettings, Tuning};
use crate::host::{self, Host};
use crate::{Error, Layout, Result, Tensor};
use cubecl::prelude::Client;
use cubecl::server::Handle;
use discover::Api;
use lowbit_formats::DType;
use lowbit_kernels::isa::Target;
use std::any::Any;
use std::fmt;
use std::sync::{Arc, LazyLock, PoisonError};

/// A place where tensors live and operations run. Clones share it, also between threads.
#[derive(Clone)]
pub struct Device {
    backend: Arc<dyn Backend>,
}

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

    /// The CPU. It needs no driver, and runs on the current rayon thread pool.
    pub fn host() -> Self {
        static HOST: LazyLock<Device> = LazyLock::new(|| Device::from_backend(Host::new()));
        HOST.clone()
    }

    /// Wraps a CubeCL client. [`Device::wrap`] and [`Tensor::handle`] share buffers with it.
    pub fn from_client(client: Client) -> Self {
        let kind = discover::kind_of(&client);
        Self::from_backend(Gpu::new(client.name().to_owned(), client, kind))
    }

    /// A device that runs nothing, and keeps the source of each kernel that it is asked to launch.
    /// See [`Device::take_sources`].
    pub fn offline(target: Target) -> Self {
        Self::from_backend(Gpu::offline(target))
    }

    /// Wraps any backend.
    pub fn from_backend(backend: impl Backend) -> Self {
        Self { backend: Arc::new(backend) }
    }

    /// This device, running the kernels of `target` with a model of each of its instructions.
    pub fn modelling(&self, target: Target) -> Result<Self> {
        Ok(Self::from_backend(self.gpu()?.modelling(target)))
    }

    /// This device, with no memory and no launches. Operations on its [`Device::zeros`] give the
    /// shapes and errors that the real ones would, so work can be checked before it is deferred.
    pub fn rehearsal(&self) -> Result<Self> {
        Ok(Self::from_backend(self.gpu()?.rehearsal()))
    }

    /// This device with overrides of the planner's choices. The host has none.
    pub fn with_tuning(&self, tuning: Tuning) -> Self {
        self.adjusted(|gpu| gpu.tuning = tuning)
    }

    /// The overrides that this device was given.
    pub fn tuning(&self) -> Tuning {
        self.gpu().map(|gpu| gpu.tuning).unwrap_or_default()
    }

    /// This device with settings for tests. The host has none.
    #[doc(hidden)]
    pub fn with_test_settings(&self, settings: TestSettings) -> Self {
        self.adjusted(|gpu| gpu.settings = settings)
    }

    fn adjusted(&self, adjust: impl FnOnce(&mut Gpu)) -> Self {
        let Ok(mut gpu) = self.gpu().cloned() else { return self.clone() };
        adjust(&mut gpu);
        Self::from_backend(gpu)
    }

    /// What it is and can do.
    pub fn info(&self) -> &DeviceInfo {
        self.backend.info()
    }

    /// The backend behind it.
    pub fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    /// CubeCL's client, unless this is the host or offline.
    pub fn client(&self) -> Option<&Client> {
        self.gpu().ok()?.client()
    }

    /// Waits for all work.
    ///
    /// # Errors
    /// If the device has had a fault, or if a tensor that was made since the last call, and has not
    /// been dropped, could not be computed.
    pub fn sync(&self) -> Result<()> {
        self.backend.sync()
    }

    /// [`Device::sync`], without blocking.
    pub async fn sync_async(&self) -> Result<()> {
        self.backend.sync_async().await
    }

    /// Blocks on work that reads from this device.
    pub(crate) fn wait<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        match self.gpu() {
            Ok(gpu) => gpu.wait(work),
            Err(_) => cubecl::future::block_on(work),
        }
    }

    /// The kernels that have failed their self-check, and given way to plainer ones.
    pub fn fallbacks(&self) -> Vec<String> {
        self.gpu().map(Gpu::fallbacks).unwrap_or_default()
    }

    /// The kernels that an offline device has been asked to launch since the last call, in order.
    pub fn take_sources(&self) -> Vec<KernelSource> {
        match self.gpu().map(|gpu| &gpu.runtime) {
            Ok(Runtime::Offline(_, Some(sources))) => {
                std::mem::take(&mut sources.lock().unwrap_or_else(PoisonError::into_inner))
            }
            _ => Vec::new(),
        }
    }

    /// Views memory of this device's CubeCL client as a tensor, with no copy. The memory must start
    /// on 16 bytes, and be a whole number of words.
    pub fn wrap(&self, handle: Handle, dtype: DType, layout: Layout) -> Result<Tensor> {
        if self.client().is_none_or(|client| client.service_id() != handle.service) {
            return Err(Error::MixedDevices(self.to_string(), handle.service.to_string()));
        }
        let size = handle.size_in_used() as usize;
        if !size.is_multiple_of(4) || !handle.offset_start.unwrap_or(0).is_multiple_of(16) {
            return Err(Error::Shape(format!(
                "wrapped memory must start on 16 bytes and be whole words, not {size} bytes"
            )));
        }
        Tensor::new(
            self.clone(),
            crate::backend::Buffer::new(Some(handle), size),
            dtype.unpacked(),
            layout,
        )
    }

    pub(crate) fn gpu(&self) -> Result<&Gpu> {
        let unsupported = || Error::Unsupported {
            device: self.to_string(),
            action: "run CubeCL kernels: choose cuda, hip or wgpu".into(),
        };
        (&*self.backend as &dyn Any).downcast_ref().ok_or_else(unsupported)
    }

    pub(crate) fn shares_memory_with(&self, other: &Self) -> bool {
        self.info().memory_id == other.info().memory_id
    }
}

impl Tensor {
    /// Views packed little-endian values as a tensor of the host, with no copy.
    pub fn from_host_memory(
        memory: impl AsRef<[u8]> + Send + Sync + 'static,
        dtype: DType,
        layout: Layout,
    ) -> Result<Self> {
        Self::new(Device::host(), host::lent(memory), dtype.unpacked(), layout)
    }

    /// All of the memory that the tensor is a view of, if it is on the host.
    pub fn host_memory(&self) -> Option<&[u8]> {
        host::memory_of(self.buffer())
    }

    /// CubeCL's handle to the tensor's memory, unless it is on the host.
    pub fn handle(&self) -> Option<Handle> {
        gpu::handle(self.buffer())
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.info().name)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}
