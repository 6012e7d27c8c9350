//! FP8, FP6 and FP4 formats as data, their scalar types, and the one codec behind them.
//!
//! The functions of [`codec`], [`exact`], [`scale`] and [`random`] are `#[cube]` code that keeps to
//! plain operations, so the same source runs on the host and compiles into GPU kernels.
//!
//! ```
//! use lowbit_formats::{E4M3, Overflow};
//!
//! assert_eq!(E4M3::from_f32(500.0), E4M3::MAX);
//! assert!(E4M3::from_f32_with(500.0, Overflow::NonFinite).is_nan());
//! assert_eq!("0.3".parse::<E4M3>().unwrap().to_f32(), 0.3125);
//! ```

use cubecl_core as cubecl;

#[allow(missing_docs, reason = "`#[cube]` adds a module for each function")]
pub mod codec;
mod dtype;
mod element;
#[allow(missing_docs, reason = "`#[cube]` adds a module for each function")]
pub mod exact;
mod format;
mod interop;
mod narrow;
#[cfg(feature = "num-traits")]
mod num;
mod pair;
mod ptx;
#[allow(missing_docs, reason = "`#[cube]` adds a module for each function")]
pub mod random;
#[allow(missing_docs, reason = "`#[cube]` adds a module for each function")]
pub mod reach;
mod scalar;
#[allow(missing_docs, reason = "`#[cube]` adds a module for each function")]
pub mod scale;
mod scheme;
mod scheme_text;
mod wrapping;

#[doc(hidden)]
pub use dtype::lookup;
pub use dtype::{DType, UnknownName};
pub use element::{Element, Storable};
pub use format::{Format, FormatFields, Overflow, Specials};
pub use half::{bf16, f16};
pub use narrow::narrow_to_odd;
pub use pair::{E2M1x2, ParsePairError};
pub use ptx::PtxType;
pub use scalar::{E2M1, E2M3, E3M2, E4M3, E4M3Fnuz, E5M2, E5M2Fnuz, E8M0};
pub use scheme::{Block, Global, Scale, ScaleRule, Scheme, SchemeError};
