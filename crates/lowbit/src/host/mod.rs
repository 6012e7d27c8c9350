//! The host backend: the shared codec and scale rules, vectorised and threaded. It runs on the
//! current rayon pool.

mod bands;
pub(crate) mod bits;
mod blocks;
mod cast;
mod dot;
mod lanes;
mod matmul;
mod memory;
mod quantize;
mod reader;
mod side;
mod transpose;
#[cfg(target_arch = "x86_64")]
mod widen;

use crate::Result;
use crate::backend::*;
use memory::Memory;
pub(crate) use memory::{lent, memory_of};

/// About how many values a thread takes at a time: enough to pay for waking it, and few enough to
/// stay in L2.
const TASK: usize = 1 << 16;

/// A chunk of values on the stack, aligned so that no vector straddles two cache lines.
#[repr(align(64))]
struct Lanes([u32; bits::CHUNK]);

impl Lanes {
    fn new() -> Self {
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

    fn cast(&self, work: &CastWork) -> Result<Buffer> {
        cast::cast(work)
    }

    fn quantize(&self, work: &QuantizeWork) -> Result<QuantizeBuffers> {
        quantize::quantize(work)
    }

    fn quantize_both(
        &self,
        rows: &QuantizeWork,
        columns: &QuantizeWork,
    ) -> Result<[QuantizeBuffers; 2]> {
        quantize::quantize_both(rows, columns)
    }

    fn matmul(&self, work: &MatmulWork) -> Result<Buffer> {
        matmul::matmul(work)
    }

    fn matmul_path(&self, work: &MatmulWork) -> Result<MatmulPath> {
        let decodes = [&work.x, &work.w].iter().any(|factor| factor.codes.dtype().bits() < 32);
        Ok(MatmulPath {
            kernel: "host",
            instruction: self.info.products[0].clone(),
            decodes,
            short_accumulator: false,
            tile: matmul::TILE,
            slices: 1,
        })
    }
}
