//! Checking new rows against the scales that they will share, before anything is written.

use crate::backend::Device;
use crate::cpu::lanes;
use crate::cpu::quantizer::quotient_under;
use crate::cpu::reader::ScaleReader;
use crate::error::{Error, Result};
use crate::tensor::{Operand, Quantized, Scaling, Tensor};
use lowbit_formats::reach::checked_scale_code;
use lowbit_formats::{Block, Overflow, Scheme, exact::Floats};

/// Whether writing a block with this amax leaves no NaN, under the scale that it shares with other rows.
fn reaches(shared: u32, amax: u32, scheme: Scheme) -> bool {
    if scheme.global().is_some() {
        let code = checked_scale_code(amax, shared, scheme, Overflow::NonFinite, Floats::Ieee);
        code != scheme.scale_format().nan_code()
    } else {
        !f32::from_bits(quotient_under(amax, shared, scheme, Overflow::NonFinite)).is_nan()
    }
}

/// Refuses rows, bound for `start` on in each matrix of `cache`, that hold a value out of reach. It reads
/// them and the shared scales back to the host.
pub(super) fn check(rows: &Tensor, cache: &Quantized, start: usize) -> Result<()> {
    let (host, scheme, layout) = (Device::host(), cache.scheme(), rows.layout());
    let (scales, block) = match cache.global_scale() {
        Some(global) => (global, Block::Tensor),
        None => (cache.scales(), scheme.block()),
    };
    let shared = Scaling { scales: scales.to_device(&host)?, block, global: None, inverted: false };
    let (shared, rows) = (ScaleReader::new(&shared, cache.codes()), rows.to_device(&host)?);
    let (reader, width) = (Operand::from(&rows).reader()?, shared.width());
    let (mut values, mut scales) =
        (vec![0.0; layout.cols()], vec![0; layout.cols().div_ceil(width)]);
    for row in 0..if layout.is_empty() { 0 } else { layout.rows() } {
        let (matrix, index) = (row / layout.height(), row % layout.height());
        shared.read(matrix * cache.codes().layout().height() + start + index, 0, &mut scales);
        reader.values(row, 0, &mut values)?;
        for (block, &scale) in values.chunks(width).zip(&scales) {
            let amax = lanes::amax(bytemuck::cast_slice(block));
            if !reaches(scale, amax, scheme) {
                let (amax, scale) = (f32::from_bits(amax), f32::from_bits(scale));
                return Err(Error::OutOfReach(format!(
                    "new row {row} has a magnitude of {amax}, which {scheme} cannot reach with the cache's scale of {scale}: give the cache a larger amax, or ask it to saturate"
                )));
            }
        }
    }
    Ok(())
}
