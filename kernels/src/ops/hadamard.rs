//! The block Hadamard rotation by itself.

use crate::hadamard::Rotation;
use crate::view::{AnyView, AnyViewMut};
use cubecl::prelude::*;

/// Rotates a block in each unit.
#[cube(launch_unchecked, create_dummy_kernel)]
pub fn rotate_blocks(input: &AnyView, rotation: &Rotation, output: &mut AnyViewMut) {
    let block = input.run_of(ABSOLUTE_POS, comptime![rotation.size]);
    output.write(&block, &rotation.apply(&input.read(&block)));
}
