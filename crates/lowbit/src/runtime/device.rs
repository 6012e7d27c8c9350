//! What only a device that runs kernels has: a client, a target, tuning and sources.

use crate::backend::Device;
use crate::error::{Error, Result};
use crate::gpu::{Gpu, GpuMemory, KernelSource, Runtime, TestSettings, Tuning, handle};
use crate::memory::Buffer;
use crate::tensor::{Layout, Tensor};
use cubecl::prelude::Client;
use cubecl::server::Handle;
use lowbit_formats::DType;
use lowbit_kernels::isa::Target;
use std::sync::PoisonError;

impl Device {
    /// A device that runs nothing, and keeps the source of each kernel that it is asked to launch.
    /// See [`Device::take_sources`].
    pub fn offline(target: Target) -> Self {
        Self::from_backend(Gpu::offline(target))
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
        self.adjusted(|gpu| {
            gpu.settings = settings;
            if settings.force_planes {
                *gpu = gpu.clone().forcing_planes();
            }
        })
    }

    fn adjusted(&self, adjust: impl FnOnce(&mut Gpu)) -> Self {
        let Ok(mut gpu) = self.gpu().cloned() else { return self.clone() };
        adjust(&mut gpu);
        Self::from_backend(gpu)
    }

    /// CubeCL's client, unless this is the host or offline.
    pub fn client(&self) -> Option<&Client> {
        self.backend().gpu()?.client()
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
            Buffer::new(GpuMemory::new(Some(handle), self.client()), size),
            dtype.unpacked(),
            layout,
        )
    }
}

impl Tensor {
    /// CubeCL's handle to the tensor's memory, unless it is on the host.
    pub fn handle(&self) -> Option<Handle> {
        handle(self.buffer())
    }
}
