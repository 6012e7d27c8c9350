//! Copies from global to shared memory that overlap with compute.

use super::{Target, native, ptx};
use crate::Words;
use cubecl::{intrinsic, prelude::*};

impl Target {
    /// Whether [`start_copy()`] leaves the data in flight, so that deep pipelines pay.
    pub fn copies_asynchronously(self) -> bool {
        self.async_copy
    }
}

/// Starts copying four words, or zeros if not `present`. They may be read after [`wait_for_copies()`]
/// and a barrier. The model copies at once.
#[cube]
pub fn start_copy(
    shared: &mut Words,
    to: usize,
    global: &Words,
    from: usize,
    present: bool,
    #[comptime] target: Target,
) {
    if target.is_native() {
        copy_async(shared.address(to), global.address(from), select(present, 16u32, 0u32));
    } else {
        shared.write(to, &global.read_if(present, from, 4usize), 4usize);
    }
}

#[cube]
fn copy_async(to: &u32, from: &u32, bytes: u32) {
    intrinsic!(|scope| {
        let operands = vec![to.value(scope), from.value(scope), bytes.read_value(scope)];
        native::statement(scope, ptx::COPY.to_owned(), operands);
    })
}

/// Closes the group of copies that this unit has started.
#[cube]
pub fn commit_copies(#[comptime] target: Target) {
    if target.is_native() && target.async_copy {
        native::run(ptx::COMMIT.to_owned());
    }
}

/// Waits until at most `pending` of this unit's groups are in flight.
#[cube]
pub fn wait_for_copies(#[comptime] pending: usize, #[comptime] target: Target) {
    if target.is_native() && target.async_copy {
        native::run(comptime![ptx::wait(pending)]);
    }
}
