//! Low-precision compute on every GPU: FP8, FP6 and FP4 casts, quantization and matmul, with the
//! same bits on CUDA, HIP, WebGPU and the host.
//!
//! ```
//! use lowbit::{Device, Scheme};
//!
//! let device = Device::auto()?;
//! let weights = device.tensor(&[0.5f32; 4 * 64], [4, 64])?.quantize(Scheme::MXFP4)?;
//! let y = device.tensor(&[2.0f32; 64], [1, 64])?.matmul(&weights)?;
//! assert_eq!(y.to_vec::<f32>()?, [64.0; 4]);
//! # Ok::<(), lowbit::Error>(())
//! ```

// Each module imports only those above it here, by their own paths. A test holds them to that.
mod error;

mod memory;

mod gpu;

pub mod backend;

mod tensor;

mod cpu;

mod runtime;

mod ops;

pub mod kernel;

mod discover;

pub use backend::Device;
pub use cpu::{RowQuantizer, RowReader, RowWriter};
pub use discover::{UnusedDriver, unused_drivers};
pub use error::{Error, Result};
pub use gpu::{KernelSource, TestSettings, Tuning};
pub use lowbit_formats::{
    Block, DType, E2M1, E2M1x2, E2M3, E3M2, E4M3, E4M3Fnuz, E5M2, E5M2Fnuz, E8M0, Element, Format,
    Global, Overflow, PtxType, Scale, ScaleRule, Scheme, SchemeError, Storable, UnknownName, bf16,
    f16,
};
pub use lowbit_kernels::isa::{Language, Target};
pub use lowbit_kernels::tile::Activation;
pub use memory::{DeviceInfo, DeviceKind};
pub use ops::attention::{Attention, AttentionMask, AttentionOp, AttentionPath, AttentionPlan};
pub use ops::cast::{Cast, CastOp};
pub use ops::gather::GatherRowsOp;
pub use ops::hadamard::HadamardOp;
pub use ops::matmul::{Matmul, MatmulOp, MatmulPath, QuantizedMatmul, QuantizedMatmulOp};
pub use ops::quantize::{Packing, Quantize, QuantizeOp, ScaleSource};
pub use ops::scatter::{Cache, Positions, ScatterRows, ScatterRowsOp};
pub use runtime::{Io, Op, Prepared};
pub use tensor::{Hadamard, Layout, Operand, Output, Quantized, Spec, Tensor, Value};
pub use {cubecl, lowbit_formats as formats};
