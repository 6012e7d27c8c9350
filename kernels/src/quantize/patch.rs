//! How a tensor is dealt out to units. A *team* of adjacent units holds a *patch* in registers:
//! one block, or a piece of a block that is too large for that.

use crate::Input;
use crate::hadamard::Rotation;
use crate::isa::Target;
use crate::isa::arithmetic::larger_magnitude;
use crate::isa::team::{Fold, reduce};
use crate::packing::{RUN, copy};
use cubecl::prelude::*;
use lowbit_formats::scale::{finite_key, magnitude_of_key};

/// The comptime shape of a patch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PatchShape {
    /// Its height.
    pub rows: usize,
    /// Its width, in runs.
    pub runs: usize,
    /// The units that hold it.
    pub team: usize,
    /// The units of a cube.
    pub units: usize,
    /// The chip.
    pub target: Target,
}

impl PatchShape {
    /// The most runs that a unit keeps in registers.
    const MAX_REPEAT: usize = 4;

    /// The units of a cube, unless one team needs more.
    const UNITS: usize = 128;

    /// The width that suits a patch whose block is far larger than any patch.
    pub const STREAMING_COLS: usize = 8192;

    /// The patch that is a tile of `rows` × `cols`.
    pub fn tile(rows: usize, cols: usize, target: Target) -> Self {
        let runs = cols / RUN;
        // Two runs for each unit halve the scale arithmetic, and still leave loads coalesced.
        let repeat = if target.on_cpu() { Self::MAX_REPEAT } else { 2 };
        let team = (rows * runs / repeat).clamp(1, target.max_units());
        Self { rows, runs, team, units: team.max(Self::UNITS), target }
    }

    /// The narrowest patch that covers a row of `cols`, or else the widest there is.
    pub fn row(cols: usize, target: Target) -> Self {
        let runs = cols.div_ceil(RUN).clamp(1, Self::MAX_REPEAT * target.max_units());
        let team = runs.div_ceil(Self::MAX_REPEAT).next_power_of_two();
        Self {
            rows: 1,
            runs: runs.next_multiple_of(team),
            team,
            units: team.max(Self::UNITS),
            target,
        }
    }

    /// Its width, in values.
    pub const fn cols(self) -> usize {
        self.runs * RUN
    }

    /// The runs that each unit holds.
    pub const fn repeat(self) -> usize {
        self.rows * self.runs / self.team
    }

    /// The values that each unit holds.
    pub const fn values(self) -> usize {
        self.repeat() * RUN
    }

    /// The units that take adjacent runs. Eight side by side fill a GPU's cache lines, and keep a CPU's
    /// reads in order.
    pub(super) fn abreast(self) -> usize {
        self.team.min(8)
    }

    /// The units that share a partial maximum. On a CPU, a store costs less than a barrier.
    pub fn partial_team(self) -> usize {
        if self.target.on_cpu() { 1 } else { self.units }
    }

    /// The patches that a cube holds.
    pub fn per_cube(self) -> usize {
        self.units / self.team
    }
}

/// The side of the square tiles that [`Order::Tiles`] walks.
pub const TILE: usize = 128;

/// How patches are dealt out to cubes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Order {
    /// One after another, row by row.
    Rows,
    /// Each cube takes a panel of a square tile, and a tile's panels follow one another.
    Tiles,
    /// The same for a transposed input. Adjacent teams take adjacent rows, which are adjacent in
    /// memory, and tiles come in the order of their twins in the untransposed tensor.
    TransposedTiles,
}

impl PatchShape {
    /// The same patches, in cubes that are wide enough to span a tile.
    pub fn in_panels(self) -> Self {
        let team = self.team.min(self.target.max_units() / self.tile_across());
        Self { team, units: (team * self.tile_across()).max(Self::UNITS), ..self }
    }

    /// The patches across a tile.
    pub const fn tile_across(self) -> usize {
        TILE / self.cols()
    }

    /// The patches down a cube's panel of a tile.
    pub fn panel_down(self) -> usize {
        self.per_cube() / self.tile_across()
    }

    /// The panels of a tile.
    pub fn panels(self) -> usize {
        TILE / (self.panel_down() * self.rows)
    }
}

/// The patches that cover a tensor, numbered in row-major order.
#[derive(CubeType, CubeLaunch)]
pub struct Patches {
    /// The patches in a row of them. With tiles, it covers whole tiles.
    pub(super) across: usize,
    /// The rows of each matrix. Patches do not span matrices.
    height: usize,
    count: usize,
    /// What [`Patches::load`] rotates the values by.
    rotation: ComptimeOption<Rotation>,
    #[cube(comptime)]
    pub shape: PatchShape,
    #[cube(comptime)]
    order: Order,
    /// Whether there is only one row of patches, which saves a division.
    #[cube(comptime)]
    flat: bool,
}

/// One unit's share of its team's patch.
#[derive(CubeType)]
pub struct Patch {
    pub number: usize,
    /// Its place among its cube's patches, in the order of their numbers.
    pub slot: usize,
    pub row: usize,
    pub col: usize,
    /// The rows that lie inside the tensor: none, for a surplus team.
    rows: usize,
    /// The patch's shape.
    #[cube(comptime)]
    pub shape: PatchShape,
}

#[cube]
impl Patches {
    /// [`Patch::load`], under any rotation. Every unit of the cube must call it.
    pub fn load(&self, patch: &Patch, input: &Input) -> Array<f32> {
        #[comptime]
        match &self.rotation {
            ComptimeOption::Some(rotation) => {
                let adjoin = comptime![self.order == Order::Rows && self.shape.rows == 1];
                patch.load_rotated(input, rotation, adjoin)
            }
            ComptimeOption::None => patch.load(input),
        }
    }

    /// This unit's share, if its cube has this number.
    pub fn share(&self, cube: usize) -> Patch {
        let (shape, order) = comptime![(self.shape, self.order)];
        let team = UNIT_POS as usize / shape.team;
        let patch_rows = (self.height + (shape.rows - 1)) / shape.rows;
        let (number, slot, exists) = if comptime![order == Order::Rows] {
            (cube * shape.per_cube() + team, team, true.runtime())
        } else {
            let (across, down) = (shape.tile_across(), shape.panel_down());
            let (tiles_across, tiles_down) =
                (self.across / across, (self.height + (TILE - 1)) / TILE);
            let (matrix, tile) = (
                cube / shape.panels() / (tiles_across * tiles_down),
                cube / shape.panels() % (tiles_across * tiles_down),
            );
            let (tile_row, tile_col, row, col) = if comptime![order == Order::Tiles] {
                (tile / tiles_across, tile % tiles_across, team / across, team % across)
            } else {
                (tile % tiles_down, tile / tiles_down, team % down, team / down)
            };
            let patch_row = (tile_row * shape.panels() + cube % shape.panels()) * down + row;
            (
                (matrix * patch_rows + patch_row) * self.across + tile_col * across + col,
                row * across + col,
                patch_row < patch_rows,
            )
        };

        // A surplus team has no rows, and a place that is safe to look at.
        let nearest = usize::min(number, self.count - 1);
        let patch_row = if comptime![self.flat] { 0usize.runtime() } else { nearest / self.across };
        let (row, rows) = if shape.rows == 1 {
            (patch_row, 1usize.runtime())
        } else {
            let top = patch_row % patch_rows * shape.rows;
            (patch_row / patch_rows * self.height + top, self.height - top)
        };
        let col = (nearest - patch_row * self.across) * shape.cols();
        Patch {
            number,
            slot,
            row,
            col,
            rows: select(exists && number < self.count, rows, 0usize),
            shape,
        }
    }
}

#[cube]
impl Patch {
    /// Whether this unit's run number `i` lies in one of the tensor's rows, and its row and column.
    pub fn run(&self, #[comptime] i: usize) -> (bool, usize, usize) {
        let shape = comptime![self.shape];
        let lane = UNIT_POS as usize % shape.team;
        let abreast = comptime![shape.abreast()];
        let slot = lane / abreast * (abreast * shape.repeat()) + lane % abreast + i * abreast;
        let down = if shape.rows == 1 { 0usize.runtime() } else { slot / shape.runs };
        (down < self.rows, self.row + down, self.col + (slot - down * shape.runs) * RUN)
    }

    /// Whether this unit speaks for a patch that exists.
    pub fn leads(&self) -> bool {
        UNIT_POS as usize % comptime![self.shape.team] == 0 && self.rows > 0
    }

    /// This unit's values of `input`, run after run. Outside the tensor they are zero.
    pub fn load(&self, input: &Input) -> Array<f32> {
        let shape = comptime![self.shape];
        let count = comptime![crate::packing::words_for(RUN, input.format)];
        let mut words = Array::<u32>::new(shape.repeat() * count);
        #[unroll]
        for i in 0..shape.repeat() {
            let (present, row, col) = self.run(i);
            copy::<u32>(
                &input.load_packed_if(present, row, col, RUN),
                0usize,
                &mut words,
                i * count,
                count,
            );
        }
        input.decode(&words, shape.values())
    }

    /// The sum of `value` over the team. Every unit of the cube must call it.
    pub fn sum(&self, value: f32) -> f32 {
        let shape = comptime![self.shape];
        f32::from_bits(reduce(value.to_bits(), Fold::Sum, shape.team, shape.units, shape.target))
    }

    /// The bits of the largest magnitude in the patch, NaN above all. Every unit of the cube must
    /// call it.
    pub fn amax(&self, values: &Array<f32>) -> u32 {
        let shape = comptime![self.shape];
        reduce(largest(values, shape, false), Fold::Max, shape.team, shape.units, shape.target)
    }
}

/// The bits of the largest magnitude of a unit's values.
#[cube]
pub fn largest(
    values: &Array<f32>,
    #[comptime] shape: PatchShape,
    #[comptime] finite_only: bool,
) -> u32 {
    let len = shape.values();
    if finite_only {
        let mut key = finite_key(0u32);
        #[unroll]
        for i in 0..len {
            key = i32::max(key, finite_key(values[i].to_bits()));
        }
        magnitude_of_key(key)
    } else {
        let mut amax = 0u32;
        #[unroll]
        for i in 0..len {
            amax = larger_magnitude(amax, values[i], shape.target);
        }
        amax
    }
}
