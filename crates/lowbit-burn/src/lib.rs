//! FP8, FP6 and FP4 inference and training for Burn. lowbit's kernels run on the tensors and the
//! device that a Burn program already has: CUDA, ROCm, wgpu or Flex, with fusion on or off, and
//! under autodiff.
//!
//! ```
//! use burn::{nn::LinearConfig, prelude::*};
//! use lowbit_burn::{QuantizedLinear, Scheme};
//!
//! let device = Device::flex();
//! let linear = LinearConfig::new(256, 64).init(&device);
//! let small = QuantizedLinear::from_linear(&linear, Scheme::MXFP4)?;
//! assert_eq!(small.forward(Tensor::<2>::ones([3, 256], &device)).dims(), [3, 64]);
//! # Ok::<(), lowbit_burn::Error>(())
//! ```

#[cfg(not(any(feature = "cube", feature = "flex")))]
compile_error!("lowbit-burn needs a backend: turn on `cuda`, `rocm`, `wgpu` or `flex`");

mod apply;
mod attention;
mod bridge;
mod error;
mod linear;
mod ops;
mod qfloat;
mod record;
mod tensor;
mod train;

pub use apply::{BurnOp, Inputs, Outputs, apply, apply_with_gradient};
pub use attention::{Attention, Cache, attention};
pub use error::{Error, Result};
pub use linear::QuantizedLinear;
pub use lowbit::{DType, Scheme};
pub use ops::{fake_quantize, matmul};
pub use tensor::{QuantizedTensor, quantize};
pub use train::{Fp8Linear, Recipe};
pub use {lowbit, lowbit_checkpoint as checkpoint};
