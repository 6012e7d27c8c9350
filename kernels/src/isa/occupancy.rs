//! Telling the compiler how many registers a kernel may take.

use super::{Language, Target, native, ptx};
use cubecl::{intrinsic, prelude::*};

/// Lets each unit have as many registers as the chip allows. Left alone, NVIDIA's assembler spills a
/// few of them to fit one more cube on a multiprocessor.
#[cube]
pub fn allow_all_registers(#[comptime] target: Target) {
    intrinsic!(|scope| if target.language() == Language::Cuda {
        native::prologue(scope, ptx::ONE_CUBE_AT_A_TIME.to_owned());
    })
}
