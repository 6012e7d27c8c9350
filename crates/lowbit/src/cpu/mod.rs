//! The host backend: its memory, and the vectorised loops that operations on it are built from.

pub(crate) mod bits;
pub(crate) mod blocks;
pub(crate) mod dot;
mod fill;
pub(crate) mod hadamard;
pub(crate) mod lanes;
pub(crate) mod memory;
pub(crate) mod quantizer;
pub(crate) mod reader;
mod rows;
pub(crate) mod transfer;
pub(crate) mod transpose;
#[cfg(target_arch = "x86_64")]
pub(crate) mod widen;

pub use quantizer::RowQuantizer;
pub(crate) use rows::values_in_whole_bytes;
pub use rows::{RowReader, RowWriter};

use crate::backend::{Backend, Device};
use crate::error::Result;
use crate::memory::{Buffer, DeviceInfo, DeviceKind};
use crate::tensor::{Layout, Tensor};
use lowbit_formats::DType;
use memory::Memory;
use std::sync::LazyLock;

/// About how many values a thread takes at a time: enough to pay for waking it, and few enough to
/// stay in L2.
pub(crate) const TASK: usize = 1 << 16;

/// A chunk of values on the stack, aligned so that no vector straddles two cache lines.
#[repr(align(64))]
pub(crate) struct Lanes(pub [u32; bits::CHUNK]);

impl Lanes {
    pub(crate) fn new() -> Self {
        Self([0; bits::CHUNK])
    }
}

pub(crate) struct Host {
    info: DeviceInfo,
}

fn instruction_set() -> &'static str {
    match pulp::Arch::new() {
        #[cfg(target_arch = "x86_64")]
        pulp::Arch::V4(_) => "AVX-512",
        #[cfg(target_arch = "x86_64")]
        pulp::Arch::V3(_) => "AVX2",
        #[cfg(target_arch = "aarch64")]
        pulp::Arch::Neon(_) => "NEON",
        _ => "scalar",
    }
}

impl Host {
    pub(crate) fn new() -> Self {
        let info = DeviceInfo {
            name: "host".into(),
            model: format!(
                "{} CPU, {}, {} threads",
                std::env::consts::ARCH,
                instruction_set(),
                rayon::current_num_threads()
            ),
            kind: DeviceKind::Host,
            target: None,
            conversions: Vec::new(),
            products: vec![format!("{} f32 fma", instruction_set())],
            plane_width: 1,
            max_buffer_bytes: isize::MAX as u64,
            memory_id: "host".into(),
        };
        Self { info }
    }
}

impl Backend for Host {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn upload(&self, bytes: &[u8]) -> Result<Buffer> {
        Ok(Memory::of(bytes)?.into())
    }

    fn zeros(&self, len: usize) -> Result<Buffer> {
        let mut memory = Memory::new(len)?;
        memory.fill(0);
        Ok(memory.into())
    }

    fn read(&self, buffer: &Buffer, len: usize, visit: &mut dyn FnMut(&[u8])) -> Result<()> {
        visit(&memory::bytes(buffer)[..len]);
        Ok(())
    }

    fn sync(&self) -> Result<()> {
        Ok(())
    }
}

impl Device {
    pub(crate) fn is_host(&self) -> bool {
        self.info().memory_id == "host"
    }

    /// The CPU. It needs no driver, and runs on the current rayon thread pool.
    pub fn host() -> Self {
        static HOST: LazyLock<Device> = LazyLock::new(|| Device::from_backend(Host::new()));
        HOST.clone()
    }
}

impl Tensor {
    /// Views packed little-endian values as a tensor of the host, with no copy.
    pub fn from_host_memory(
        memory: impl AsRef<[u8]> + Send + Sync + 'static,
        dtype: DType,
        layout: Layout,
    ) -> Result<Self> {
        Self::new(Device::host(), memory::lent(memory), dtype.unpacked(), layout)
    }

    /// All of the memory that the tensor is a view of, if it is on the host.
    pub fn host_memory(&self) -> Option<&[u8]> {
        memory::memory_of(self.buffer())
    }
}
