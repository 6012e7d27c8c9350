//! Reading rows of a table by their numbers.

use crate::view::{AnyView, AnyViewMut, IntView};
use cubecl::prelude::*;
use lowbit_formats::codec::NAN;

/// Writes a run of the output in each unit. A row that the table lacks is NaN.
#[cube(launch_unchecked, create_dummy_kernel)]
pub fn gather_rows(table: &AnyView, indices: &IntView, output: &mut AnyViewMut) {
    let run = output.run(ABSOLUTE_POS);
    let row = indices.at(run.row() / indices.cols, run.row() % indices.cols) as usize;
    // Outside the table a read gives zeros.
    let missing = select(row < table.rows, 0u32, NAN);
    let values = table.read(&run.in_row(row));
    output.write(&run, &values.map(|value| f32::from_bits(value.to_bits() | missing)));
}
