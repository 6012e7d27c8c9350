//! Launching kernels unchecked, under names that caches on disk can tell apart.
//!
//! CubeCL's stable hash of a kernel leaves out which variant each optional argument is, so a
//! stochastic cast has the hash of a plain one. Its generated launchers take no other name, so
//! arguments are registered here.

use super::Gpu;
use cubecl::ir::{DeviceProperties, ElemType};
use cubecl::prelude::*;
use cubecl_runtime::kernel::PrecompiledSource;
use lowbit_kernels::isa::barrier;
use lowbit_kernels::{Input, Scales, Words, rounding};
use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use xxhash_rust::xxh3::xxh3_128;

impl Gpu {
    /// Launches the kernel that `build` makes, which registers its arguments meanwhile.
    ///
    /// # Safety
    /// Bounds are not checked, so the kernel must stay inside its buffers, and its loops must end.
    pub(crate) unsafe fn launch_unchecked<K: CubeKernel>(
        client: &Client,
        cubes: CubeCount,
        units: CubeDim,
        build: impl FnOnce(KernelSettings, &Client, &mut KernelLauncher) -> K,
    ) {
        let settings =
            KernelSettings::new(units.into(), ExecutionMode::Unchecked, AddressType::U32);
        let mut launcher = KernelLauncher::new(settings.clone());
        // CubeCL's own launchers copy the device's properties here, which is most of their cost. No
        // `Argument` reads them.
        let kernel = build(settings.clone(), client, &mut launcher);
        launcher.launch(cubes, Named::new(kernel, settings, client), client)
    }
}

/// A kernel that is known by a hash of its whole description.
struct Named<K> {
    kernel: K,
    settings: KernelSettings,
    /// Left to the first call of `id`, which is on CubeCL's server thread and not the caller's.
    hash: OnceLock<u128>,
    /// The device, if CubeCL gives it WGSL.
    wgsl: Option<Arc<DeviceProperties>>,
}

impl<K: CubeKernel> Named<K> {
    fn new(kernel: K, settings: KernelSettings, client: &Client) -> Self {
        let wgsl = (client.name() == "wgpu<wgsl>").then(|| client.properties_shared());
        Self { kernel, settings, hash: OnceLock::new(), wgsl }
    }

    fn hash(&self) -> u128 {
        thread_local! {
            /// Describing a kernel costs more than launching it.
            static HASHES: RefCell<HashMap<KernelId, u128>> = RefCell::default();
        }
        let describe = |id: &KernelId| xxh3_128(id.stable_format().as_bytes()) ^ id.stable_hash();
        *self.hash.get_or_init(|| {
            HASHES.with_borrow_mut(|all| *all.entry(self.kernel.id()).or_insert_with_key(describe))
        })
    }
}

impl<K: CubeKernel> KernelMetadata for Named<K> {
    fn name(&self) -> &'static str {
        self.kernel.name()
    }

    fn id(&self) -> KernelId {
        let KernelSettings { cube_dim, execution_mode, address_type, .. } = self.settings;
        let id = KernelId::new::<K>().address_type(address_type).mode(execution_mode);
        id.cube_dim(cube_dim).info(self.hash())
    }

    fn address_type(&self) -> ElemType {
        self.kernel.address_type()
    }
}

impl<K: CubeKernel> CubeKernel for Named<K> {
    /// With a source, only the settings are read. Without one, CubeCL lowers the kernel itself.
    fn define(&self) -> KernelDefinition {
        match self.source() {
            Some(_) => KernelBuilder::new(self.settings.clone()).build(),
            None => self.kernel.define(),
        }
    }

    fn source(&self) -> Option<PrecompiledSource> {
        super::wgsl_cache::source(
            &self.kernel,
            self.hash(),
            &self.wgsl.as_ref()?.identity.fingerprint,
        )
    }
}

/// An argument of [`launch_unchecked!`](crate::launch_unchecked), which knows its parameter's type
/// and whether it is written. Implement it for the `...Launch` type of a struct of your own.
pub trait Argument: Sized {
    /// The type that the kernel declares, without its `&` or `&mut`.
    type Parameter: LaunchArg<RuntimeArg = Self>;
    /// Whether the kernel writes it. A launch that fails spoils what it may have written.
    const ACCESS: BufferIOAttr;

    /// Adds it to a launch.
    fn register(
        self,
        launcher: &mut KernelLauncher,
    ) -> <Self::Parameter as LaunchArg>::CompilationArg {
        launcher.declare_io(Self::ACCESS);
        Self::Parameter::register(self, launcher)
    }
}

/// Implements [`Argument`]: `arguments!(ReadOnly: ExtentLaunch => Extent)`.
macro_rules! arguments {
    ($access:ident: $($argument:ty => $parameter:ty),* $(,)?) => {$(
        impl $crate::gpu::Argument for $argument {
            type Parameter = $parameter;
            const ACCESS: cubecl::prelude::BufferIOAttr = cubecl::prelude::BufferIOAttr::$access;
        }
    )*};
}

pub(crate) use arguments;

arguments!(ReadOnly:
    usize => usize,
    u32 => u32,
    i32 => i32,
    f32 => f32,
    lowbit_kernels::InputLaunch => Input,
    lowbit_kernels::ScalesLaunch => Scales,
    ComptimeOptionArgs<Input> => ComptimeOption<Input>,
    ComptimeOptionArgs<Scales> => ComptimeOption<Scales>,
    ComptimeOptionArgs<rounding::Seed> => ComptimeOption<rounding::Seed>,
);
arguments!(ReadWrite:
    lowbit_kernels::WordsArg => Words,
    barrier::WatchdogLaunch => barrier::Watchdog,
);
