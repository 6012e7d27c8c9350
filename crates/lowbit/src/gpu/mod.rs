//! The backend for every CubeCL runtime: CUDA, HIP and wgpu. It allocates memory and launches
//! kernels, and knows nothing of tensors.

mod buffers;
mod clear;
mod failures;
mod launch;
mod planes;
pub(crate) mod streams;
mod verdicts;
mod wgsl_cache;

use crate::error::{Error, Result};
use crate::memory::{DeviceInfo, DeviceKind};
pub(crate) use buffers::{GpuMemory, handle};
use cubecl::ir::{DeviceProperties, ElemType, UIntKind};
use cubecl::prelude::{Client, CubeCount, CubeKernel};
use failures::Unread;
pub use launch::Argument;
pub(crate) use launch::arguments;
use lowbit_formats::Format;
use lowbit_kernels::isa::{Target, wgmma::Wgmma};
pub use lowbit_kernels::source::KernelSource;
use lowbit_kernels::source::offline_properties;
pub use lowbit_kernels::tile::Tuning;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
pub(crate) use verdicts::Verdicts;

/// The multiprocessors assumed of a GPU that does not say.
const USUAL_MULTIPROCESSORS: usize = 32;
/// Kernels index with 32 bits, and need room to overshoot.
const MAX_VALUES: usize = 1 << 31;

/// Where launches go.
#[derive(Clone)]
pub(crate) enum Runtime {
    Client(Client),
    /// Nowhere. Kernels are lowered if there is a place to keep their source.
    Offline(Arc<DeviceProperties>, Option<Arc<Mutex<Vec<KernelSource>>>>),
}

/// Settings that the conformance cases change.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TestSettings {
    /// Fills outputs with a pattern first, so that a kernel that writes nothing cannot pass on the
    /// strength of recycled memory.
    pub poison_outputs: bool,
    /// Lowers the limit on cubes along each axis of a dispatch.
    pub max_cubes_per_axis: Option<u32>,
    /// Uses the plane operations that CubeCL hides on a software adapter. They stay on in every
    /// device that is made from this one.
    pub force_planes: bool,
}

/// A device that runs kernels. [`Device::launcher`](crate::Device::launcher) is the way to use it.
#[derive(Clone)]
pub struct Gpu {
    pub(crate) runtime: Runtime,
    pub(crate) target: Target,
    pub(crate) settings: TestSettings,
    pub(crate) tuning: Tuning,
    pub(crate) info: DeviceInfo,
    /// What the self-checks have found. `None` where there are none to run.
    pub(crate) verdicts: Option<Arc<Verdicts>>,
    /// Whether memory has run out since the last allocation.
    starved: Arc<AtomicBool>,
    unread: Arc<Unread>,
}

impl Gpu {
    pub(crate) fn new(name: String, client: Client, kind: DeviceKind) -> Self {
        let properties = client.properties();
        let target = match kind {
            DeviceKind::Software => Target::WGSL_CPU,
            _ => Target::of_fingerprint(&properties.identity.fingerprint),
        };
        let info = DeviceInfo {
            name,
            model: properties.identity.name.clone(),
            kind,
            target: None,
            conversions: Vec::new(),
            products: Vec::new(),
            plane_width: 1,
            max_buffer_bytes: properties.memory.max_page_size,
            memory_id: client.service_id().to_string(),
        };
        let target = planes::with_adapters_planes(target, properties, false)
            .with_shared_bytes(properties.hardware.max_shared_memory_size)
            .with_u64(properties.supports_type(ElemType::UInt(UIntKind::U64)));
        // A self-check has to wait for its results, which a browser cannot.
        let verdicts =
            (kind == DeviceKind::Gpu && !cfg!(target_family = "wasm")).then(Arc::default);
        Self {
            runtime: Runtime::Client(client),
            target,
            settings: TestSettings::default(),
            tuning: Tuning::default(),
            info,
            verdicts,
            starved: Arc::default(),
            unread: Arc::default(),
        }
        .retargeted(target)
    }

    pub(crate) fn offline(target: Target) -> Self {
        let info = DeviceInfo {
            name: format!("offline {target}"),
            model: "no device".into(),
            kind: DeviceKind::Gpu,
            target: None,
            conversions: Vec::new(),
            products: Vec::new(),
            plane_width: 1,
            max_buffer_bytes: 4 * MAX_VALUES as u64,
            memory_id: "offline".into(),
        };
        Self {
            runtime: Runtime::Offline(offline_properties(target), Some(Arc::default())),
            target,
            settings: TestSettings::default(),
            tuning: Tuning::default(),
            info,
            verdicts: None,
            starved: Arc::default(),
            unread: Arc::default(),
        }
        .retargeted(target)
    }

    fn retargeted(mut self, target: Target) -> Self {
        let conversion =
            |dtype: lowbit_formats::DType| Some((dtype, target.conversion(dtype.format()?)?));
        let formats = [Format::E4M3, Format::E5M2, Format::BF16, Format::F16];
        // The width of a warpgroup's product varies with the shape. This is the most common one.
        let of_warpgroups = formats
            .map(|it| target.has_warpgroups().then(|| Wgmma { a: it, b: it, n: 128 }.to_string()));
        let of_warps = formats.map(|it| target.mma(it, it).map(|it| it.to_string()));
        self.info.conversions =
            lowbit_formats::DType::FLOATS.into_iter().filter_map(conversion).collect();
        self.info.products =
            of_warpgroups.into_iter().chain(of_warps).flatten().chain(["f32 fma".into()]).collect();
        self.info.plane_width = target.plane_width();
        self.info.target = Some(target);
        Self { target, ..self }
    }

    /// The same device, running `target`'s kernels with a model of each instruction.
    pub(crate) fn modelling(&self, target: Target) -> Self {
        let mut model = Self { verdicts: None, ..self.clone() };
        model.info.name = format!("{} as {target}", self.info.name);
        model.retargeted(
            target
                .modelled()
                .with_planes(self.planes_for_models())
                .with_shared_bytes(target.shared_bytes().min(self.target.shared_bytes())),
        )
    }

    /// The same device, with no memory and no launches.
    pub(crate) fn rehearsal(&self) -> Self {
        let runtime = Runtime::Offline(offline_properties(self.target), None);
        let mut rehearsal =
            Self { runtime, verdicts: None, starved: Arc::default(), ..self.clone() };
        rehearsal.info.memory_id.insert_str(0, "rehearsal of ");
        rehearsal
    }

    /// The same device with no self-checks, and whose failures no sync of the caller's will report.
    pub(crate) fn for_trials(&self) -> Self {
        Self { verdicts: None, unread: Arc::default(), ..self.clone() }
    }

    pub(crate) fn client(&self) -> Option<&Client> {
        match &self.runtime {
            Runtime::Client(client) => Some(client),
            Runtime::Offline(..) => None,
        }
    }

    pub(crate) fn too_large(&self, what: &'static str, size: usize, limit: u128) -> Error {
        Error::TooLarge { what, size: size as u128, limit, device: self.info.name.clone() }
    }

    /// The buffers that a kernel may bind, besides its scalars. WebGPU promises only seven.
    pub(crate) fn max_bindings(&self) -> usize {
        self.client().map_or(usize::MAX, |it| it.properties().hardware.max_bindings as usize)
    }

    /// The multiprocessors to keep busy. A software adapter has the host's cores.
    pub(crate) fn multiprocessors(&self) -> usize {
        static CORES: LazyLock<usize> =
            LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
        let reported =
            self.client().and_then(|it| it.properties().hardware.num_streaming_multiprocessors);
        let of_gpu = reported.map_or(USUAL_MULTIPROCESSORS, |count| count as usize);
        if self.target.on_cpu() { *CORES } else { of_gpu }
    }

    /// Folds `cubes` into as many axes as the device needs. There may be a few too many.
    pub(crate) fn grid(&self, cubes: usize) -> Result<CubeCount> {
        let (x, y, z) = self
            .client()
            .map_or((u32::MAX, 1, 1), |client| client.properties().hardware.max_cube_count);
        let limit = |limit: u32| {
            limit.min(self.settings.max_cubes_per_axis.unwrap_or(i32::MAX as u32)).max(1) as usize
        };
        let cubes = cubes.max(1);
        let planes = cubes.div_ceil(limit(x)).div_ceil(limit(y));
        if planes > limit(z) {
            return Err(self.too_large(
                "cubes in one dispatch",
                cubes,
                limit(x) as u128 * limit(y) as u128 * limit(z) as u128,
            ));
        }
        let rows = cubes.div_ceil(planes).div_ceil(limit(x));
        Ok(CubeCount::Static(cubes.div_ceil(planes * rows) as u32, rows as u32, planes as u32))
    }

    /// Keeps a kernel's source, if this device is offline.
    pub(crate) fn record(&self, kernel: &dyn CubeKernel) -> Result<()> {
        if let Runtime::Offline(_, Some(sources)) = &self.runtime {
            let source = lowbit_kernels::source::lower(kernel, self.target)
                .map_err(|error| self.failure(&error))?;
            sources.lock().unwrap_or_else(PoisonError::into_inner).push(source);
        }
        Ok(())
    }

    pub(crate) fn running(&self) -> Result<&Client> {
        self.client().ok_or_else(|| Error::Unsupported {
            device: self.info.name.clone(),
            action: "run kernels or read their results: it only plans them".into(),
        })
    }

    /// Waits for the device. This fails in a browser, which delivers results only through its event loop.
    pub(crate) fn wait<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        if cfg!(target_family = "wasm") {
            let action = "block in a browser: use the call whose name ends in `_async`".into();
            return Err(Error::Unsupported { device: self.info.name.clone(), action });
        }
        cubecl::future::block_on(work)
    }
}
