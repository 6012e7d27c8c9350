//! Where the rows of an output lie in its buffer.

use crate::{Axis, strided};
use cubecl::prelude::*;

/// The rows of an output that is part of a larger tensor. A new tensor needs none, which saves its
/// kernel the arithmetic.
#[derive(CubeType, CubeLaunch)]
pub struct Placement {
    offset: usize,
    row_axes: Sequence<Axis>,
}

/// The index of a row's first value. With no placement, rows are `pitch` apart from the start.
#[cube]
pub fn row_start(placement: &ComptimeOption<Placement>, row: usize, pitch: usize) -> usize {
    #[comptime]
    match placement {
        ComptimeOption::Some(placement) => placement.offset + strided(&placement.row_axes, row),
        ComptimeOption::None => row * pitch,
    }
}
