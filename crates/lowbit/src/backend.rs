//! The trait that every device is behind, and the validated work that it is handed.
//!
//! Work is never empty, its operands are on the backend's own device, and its shapes agree.

use crate::{Result, Tensor};
use lowbit_formats::{Block, DType, Global, Overflow, Scheme};
use lowbit_kernels::isa::Target;
use std::{any::Any, fmt, future::ready, pin::Pin, sync::Arc, sync::Weak};

/// A result that the device has yet to give.
pub type Pending<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>;

/// CUDA, HIP, wgpu or the host.
pub trait Backend: Any + Send + Sync {
    /// What the device is and can do.
    fn info(&self) -> &DeviceInfo;

    /// Copies bytes to the device.
    fn upload(&self, bytes: &[u8]) -> Result<Buffer>;

    /// Allocates `len` zero bytes.
    fn zeros(&self, len: usize) -> Result<Buffer>;

    /// Waits for a buffer to be written, and shows its first `len` bytes to `visit`.
    fn read(&self, buffer: &Buffer, len: usize, visit: &mut dyn FnMut(&[u8])) -> Result<()>;

    /// Waits for all work.
    fn sync(&self) -> Result<()>;

    /// [`Backend::read`], without blocking.
    fn read_async<'a>(&'a self, buffer: &'a Buffer, len: usize) -> Pending<'a, Vec<u8>> {
        let mut copy = Vec::new();
        let read = self.read(buffer, len, &mut |bytes| copy = bytes.to_vec());
        Box::pin(ready(read.map(|()| copy)))
    }

    /// [`Backend::sync`], without blocking.
    fn sync_async(&self) -> Pending<'_, ()> {
        Box::pin(ready(self.sync()))
    }

    /// Casts, dequantizes or copies.
    fn cast(&self, work: &CastWork) -> Result<Buffer>;

    /// Quantizes.
    fn quantize(&self, work: &QuantizeWork) -> Result<QuantizeBuffers>;

    /// Quantizes a tensor and its transpose in one pass. Their blocks are tiles, and they have no
    /// given scales and want no amax.
    fn quantize_both(
        &self,
        rows: &QuantizeWork,
        columns: &QuantizeWork,
    ) -> Result<[QuantizeBuffers; 2]>;

    /// Multiplies. Rows of the result are [`MatmulWork::pitch`] apart.
    fn matmul(&self, work: &MatmulWork) -> Result<Buffer>;

    /// How [`Backend::matmul`] would do it.
    fn matmul_path(&self, work: &MatmulWork) -> Result<MatmulPath>;
}

/// Memory that belongs to some backend.
#[derive(Clone)]
pub struct Buffer {
    memory: Arc<dyn Any + Send + Sync>,
    len: usize,
}

impl Buffer {
    /// Wraps a backend's own handle to `len` bytes.
    pub fn new(memory: impl Any + Send + Sync, len: usize) -> Self {
        Self { memory: Arc::new(memory), len }
    }

    /// The backend's own handle, if it is a `T`.
    pub fn memory<T: Any>(&self) -> Option<&T> {
        self.memory.downcast_ref()
    }

    /// The backend's own handle, in a form that does not keep the memory allocated.
    pub(crate) fn downgrade(&self) -> Weak<dyn Any + Send + Sync> {
        Arc::downgrade(&self.memory)
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.len
    }
}

/// What kind of processor a device is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceKind {
    /// A GPU.
    Gpu,
    /// A GPU driver that runs on the CPU, such as lavapipe.
    Software,
    /// The CPU, with no driver.
    Host,
}

/// What a device is and can do.
#[derive(Clone, Debug)]
pub struct DeviceInfo {
    /// The name that selects it, such as `cuda:0`.
    pub name: String,
    /// What its maker calls it.
    pub model: String,
    /// What kind of processor it is.
    pub kind: DeviceKind,
    /// What kernels are lowered for. The host runs none.
    pub target: Option<Target>,
    /// The types that it converts in hardware, each with its instruction.
    pub conversions: Vec<(DType, String)>,
    /// The instructions that it multiplies with.
    pub products: Vec<String>,
    /// The size of the largest buffer, in bytes.
    pub max_buffer_bytes: u64,
    /// Equal for devices that share their buffers.
    pub memory_id: String,
}

/// The scales of some codes.
#[derive(Clone, Debug)]
pub struct Scaling {
    /// One for each block, in any float type.
    pub scales: Tensor,
    /// The values that share a scale.
    pub block: Block,
    /// A whole-tensor scale, and how it applies.
    pub global: Option<(Tensor, Global)>,
    /// Whether `scales` holds reciprocals.
    pub inverted: bool,
}

/// An elementwise conversion into rows that are `pitch` apart and padded with zeros.
#[derive(Clone, Debug)]
pub struct CastWork<'a> {
    /// What is read.
    pub input: &'a Tensor,
    /// What its values are multiplied by.
    pub scaling: Option<&'a Scaling>,
    /// The type written.
    pub to: DType,
    /// What overflow gives. With `None`, codes are moved as they are.
    pub overflow: Option<Overflow>,
    /// The seed of stochastic rounding.
    pub seed: Option<u64>,
    /// The distance between output rows.
    pub pitch: usize,
}

/// A quantization into rows of codes that are `pitch` apart and padded with zeros.
#[derive(Clone, Debug)]
pub struct QuantizeWork<'a> {
    /// What is read.
    pub input: &'a Tensor,
    /// How it is quantized.
    pub scheme: Scheme,
    /// Scales to use in place of computed ones.
    pub given: Option<&'a Scaling>,
    /// The f32 whole-tensor scale to compute block scales under, in place of the input's own.
    pub global: Option<&'a Tensor>,
    /// The seed of stochastic rounding.
    pub seed: Option<u64>,
    /// Whether the input's amax is wanted.
    pub amax: bool,
    /// The distance between rows of codes.
    pub pitch: usize,
}

impl QuantizeWork<'_> {
    /// Whether blocks are tiles of an input whose columns, not its rows, are dense in memory.
    pub(crate) fn runs_down_columns(&self) -> bool {
        matches!(self.scheme.block(), Block::Tile { .. }) && self.input.layout().is_transposed()
    }
}

/// What quantizing wrote.
pub struct QuantizeBuffers {
    /// The codes.
    pub codes: Buffer,
    /// The scales, unless they were given.
    pub scales: Option<Buffer>,
    /// The distance between rows of scales.
    pub scale_pitch: usize,
    /// The whole-tensor f32 scale, if one was computed.
    pub global: Option<Buffer>,
    /// The f32 amax, if it was wanted.
    pub amax: Option<Buffer>,
}

/// One side of a product. Its rows are aligned to 16 bytes and 16 values, and padded with zeros.
#[derive(Clone, Debug)]
pub struct Factor {
    /// The codes, or plain values.
    pub codes: Tensor,
    /// The scales that change along K.
    pub inner: Option<Scaling>,
    /// The scales that do not, which are applied to the finished sums.
    pub outer: Option<Scaling>,
    /// The sizes and strides, innermost first, that take a batch number to its first row.
    pub batches: Vec<(usize, usize)>,
}

/// A batch of products `alpha·X·Wᵀ`, plus some addends.
#[derive(Clone, Debug)]
pub struct MatmulWork {
    /// The activations, `m` rows in each batch.
    pub x: Factor,
    /// The weights, `n` rows in each batch.
    pub w: Factor,
    /// The number of products.
    pub batches: usize,
    /// The rows of each result.
    pub m: usize,
    /// The columns of each result.
    pub n: usize,
    /// The length of each sum.
    pub k: usize,
    /// The `u32` rows of activations that go in turn to each matrix of weights. With these there is
    /// one batch. Rows past their sum have a product of zero.
    pub groups: Option<Tensor>,
    /// Whether a short accumulator may keep its sums to the end.
    pub fast_accumulation: bool,
    /// The factor of the product.
    pub alpha: f32,
    /// Tensors of the result's shape, each with its factor.
    pub addends: Vec<(Tensor, f32)>,
    /// The type written.
    pub output: DType,
}

impl MatmulWork {
    /// The distance between output rows: N, rounded up to whole words.
    pub fn pitch(&self) -> usize {
        self.n.next_multiple_of(32 / self.output.bits() as usize)
    }
}

/// How a product is computed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MatmulPath {
    /// The kernel: `specialised`, `tensor`, `tiled`, `streamed` or `host`.
    pub kernel: &'static str,
    /// The instruction that multiplies.
    pub instruction: String,
    /// Whether codes are decoded before it reads them.
    pub decodes: bool,
    /// Whether its accumulator keeps about 13 bits, and is emptied into f32 every 128 values.
    pub short_accumulator: bool,
    /// The rows and columns of a tile of the output.
    pub tile: (usize, usize),
    /// The slices that K is cut into.
    pub slices: usize,
}

impl fmt::Display for MatmulPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kernel, instruction, decodes, tile: (rows, cols), slices, .. } = self;
        write!(
            f,
            "{kernel} {rows}x{cols}: {}{instruction}",
            if *decodes { "decode, " } else { "" }
        )?;
        if *slices > 1 { write!(f, ", K in {slices} slices") } else { Ok(()) }
    }
}
