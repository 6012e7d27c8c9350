//! Loading a patch under a Hadamard rotation, with no rotated copy in memory.
//!
//! A unit holds runs of 16 values, and a rotation's block may be up to eight runs. The stages between
//! runs come first. Where a block lies in one plane, they pair registers or shuffle. Elsewhere a unit
//! reads the whole block, mostly from cache, and works out only its own run. Both take the same sums.

use super::patch::{Patch, PatchExpand, PatchShape};
use crate::Input;
use crate::hadamard::Rotation;
use crate::isa::team::shuffle_xor;
use crate::packing::{RUN, copy};
use crate::view::Values;
use cubecl::prelude::*;
use lowbit_formats::codec::SIGN;

/// Where the other run of a butterfly is. It follows from [`Patch::run`].
#[derive(Clone, Copy, PartialEq)]
enum Partner {
    /// In the same unit, so many runs along.
    Registers(usize),
    /// In the unit whose number differs in this bit.
    Unit(usize),
}

impl Partner {
    /// For runs that are `gap` apart in their row.
    fn of(shape: PatchShape, gap: usize) -> Self {
        if gap < shape.abreast() {
            Self::Unit(gap)
        } else if gap < shape.abreast() * shape.repeat() {
            Self::Registers(gap / shape.abreast())
        } else {
            Self::Unit(gap / shape.repeat())
        }
    }

    fn distance(self) -> usize {
        let (Self::Registers(distance) | Self::Unit(distance)) = self;
        distance
    }
}

/// Whether each block of `size` values lies in one plane. `adjoin` says whether adjacent teams hold
/// adjacent patches of a row.
fn blocks_lie_in_planes(shape: PatchShape, size: usize, adjoin: bool) -> bool {
    let in_plane = |stage: u32| match Partner::of(shape, 1 << stage) {
        Partner::Registers(_) => true,
        Partner::Unit(bit) => bit < shape.target.plane_width(),
    };
    (size <= shape.cols() || adjoin) && (0..(size / RUN).ilog2()).all(in_plane)
}

#[cube]
fn flipped(value: f32, sign: u32) -> f32 {
    f32::from_bits(value.to_bits() ^ sign)
}

#[cube]
impl Patch {
    /// [`Patch::load`], rotated. Every unit of the cube must call it.
    pub(super) fn load_rotated(
        &self,
        input: &Input,
        rotation: &Rotation,
        #[comptime] adjoin: bool,
    ) -> Array<f32> {
        let shape = comptime![self.shape];
        let mut values = if comptime![blocks_lie_in_planes(shape, rotation.size, adjoin)] {
            self.sums_by_exchange(input, rotation)
        } else {
            self.sums_by_reading(input, rotation)
        };
        values.butterflies(RUN);
        #[unroll]
        for run in 0..shape.repeat() {
            let (_, _, col) = self.run(run);
            rotation.finish(&mut values, run, col);
        }
        values.array
    }

    /// This unit's runs after the stages between runs.
    fn sums_by_exchange(&self, input: &Input, rotation: &Rotation) -> Values {
        let (shape, runs) = comptime![(self.shape, rotation.size / RUN)];
        let mut values = Values { array: self.load(input), len: shape.values() };
        #[unroll]
        for run in 0..shape.repeat() {
            let (_, _, col) = self.run(run);
            rotation.begin(&mut values, run, col);
        }
        #[unroll]
        for stage in 0..comptime![runs.ilog2() as usize] {
            let partner = comptime![Partner::of(shape, runs >> (stage + 1))];
            if comptime![matches!(partner, Partner::Registers(_))] {
                values.butterfly(comptime![partner.distance() * RUN]);
            } else {
                // The first unit takes a + b, and the second a - b.
                let bit = comptime![partner.distance() as u32];
                let sign = select((UNIT_POS & bit) == 0, 0u32, SIGN);
                #[unroll]
                for i in 0..shape.values() {
                    let mine = values.get(i);
                    let other = shuffle_xor(mine.to_bits(), bit.runtime(), shape.target);
                    values.set(i, f32::from_bits(other) + flipped(mine, sign));
                }
            }
        }
        values
    }

    /// [`Patch::sums_by_exchange`], with no other unit's help.
    fn sums_by_reading(&self, input: &Input, rotation: &Rotation) -> Values {
        let (shape, size) = comptime![(self.shape, rotation.size)];
        let mut values = Values::zeros(shape.values());
        #[unroll]
        for run in 0..shape.repeat() {
            let (present, row, col) = self.run(run);
            let codes = input.load_packed_if(present, row, col - col % size, size);
            let mut block = Values { array: input.decode(&codes, size), len: size };
            #[unroll]
            for each in 0..size / RUN {
                rotation.begin(&mut block, each, comptime![each * RUN].runtime());
            }
            // Each stage keeps only the half that this run lies in.
            #[unroll]
            for stage in 0..comptime![(size / RUN).ilog2() as usize] {
                let gap = comptime![size >> (stage + 1)];
                let sign = select((col & gap) == 0, 0u32, SIGN);
                #[unroll]
                for i in 0..gap {
                    let sum = block.get(i) + flipped(block.get(i + gap), sign);
                    block.set(i, sum);
                }
            }
            copy::<f32>(&block.array, 0usize, &mut values.array, run * RUN, RUN);
        }
        values
    }
}
