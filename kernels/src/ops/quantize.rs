//! The quantizing kernels.
//!
//! A block that fits a team's registers takes one pass: [`quantize()`]. A larger one takes
//! [`partial_amax()`], [`finish_amax()`] and [`encode_with_scales()`].

use crate::isa::team::{Fold, reduce};
use crate::isa::{Target, arithmetic::Division};
use crate::quantize::*;
use crate::{Input, Placement, Scales, Words, row_start};
use cubecl::prelude::*;
use lowbit_formats::Scheme;
use lowbit_formats::codec::ONE;
use lowbit_formats::scale::{global_scale, scale_code};

/// Where partial maxima go: one for each [`PatchShape::partial_team`].
#[derive(CubeType, CubeLaunch)]
pub struct Partials {
    words: Words,
    cubes: usize,
    /// Whether NaN and infinity are passed over.
    #[cube(comptime)]
    finite_only: bool,
}

#[cube]
impl Partials {
    fn store(&mut self, patch: &Patch, values: &Array<f32>) {
        let shape = comptime![patch.shape];
        let mine = largest(values, shape, comptime![self.finite_only]);
        let team = shape.partial_team();
        let amax = reduce(mine, Fold::Max, team, shape.units, shape.target);
        let unit = CUBE_POS * shape.units + UNIT_POS as usize;
        if unit % team == 0 && CUBE_POS < self.cubes {
            self.words.set(unit / team, amax);
        }
    }

    fn store_if_wanted(
        partials: &mut ComptimeOption<Partials>,
        patch: &Patch,
        values: &Array<f32>,
    ) {
        #[comptime]
        match partials {
            ComptimeOption::Some(partials) => partials.store(patch, values),
            ComptimeOption::None => {}
        }
    }
}

/// Quantizes in one pass.
#[cube(launch_unchecked, create_dummy_kernel)]
pub fn quantize(input: &Input, output: &mut Quantizer, amax: &mut ComptimeOption<Partials>) {
    let patch = output.patch();
    let values = output.patches.load(&patch, input);
    output.store_padded(&patch, &values);
    Partials::store_if_wanted(amax, &patch, &values);
}

/// Quantizes a tensor and its transpose. Each cube takes one tile along its rows, and then down its
/// columns, which it reads again from cache.
#[cube(launch_unchecked, create_dummy_kernel)]
pub fn quantize_both(
    input: &Input,
    transposed: &Input,
    rows: &mut Quantizer,
    columns: &mut Quantizer,
) {
    quantize_tile(input, rows);
    quantize_tile(transposed, columns);
}

#[cube]
fn quantize_tile(input: &Input, output: &mut Quantizer) {
    let panels = comptime![output.patches.shape.panels()];
    for panel in 0..panels {
        let patch = output.patches.share(CUBE_POS * panels + panel);
        output.store_padded(&patch, &patch.load(input));
        // The next panel's scales pass through the same shared memory.
        sync_cube();
    }
}

/// Quantizes with scales that already exist. No patch may span two blocks.
#[cube(launch_unchecked, create_dummy_kernel)]
pub fn encode_with_scales(
    input: &Input,
    patches: &Patches,
    scales: &Scales,
    codes: &mut Codes,
    amax: &mut ComptimeOption<Partials>,
    #[comptime] division: Division,
) {
    let patch = patches.share(CUBE_POS);
    let values = patches.load(&patch, input);
    codes.store(&patch, &values, scales.bits(patch.row, patch.col), division);
    Partials::store_if_wanted(amax, &patch, &values);
}

/// Takes the amax of each cube's patches.
#[cube(launch_unchecked, create_dummy_kernel)]
pub fn partial_amax(input: &Input, patches: &Patches, partials: &mut Partials) {
    let patch = patches.share(CUBE_POS);
    partials.store(&patch, &patches.load(&patch, input));
}

/// What [`finish_amax()`] writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AmaxUse {
    /// The amax itself.
    Amax,
    /// The f32 scale of a block.
    Scale(Scheme),
    /// The whole-tensor scale of a two-level scheme.
    Global(Scheme),
}

/// An f32 tensor with one value in each row.
#[derive(CubeType, CubeLaunch)]
pub struct Column {
    words: Words,
    placement: ComptimeOption<Placement>,
}

#[cube]
impl Column {
    fn set(&mut self, row: usize, bits: u32) {
        let index = if comptime![self.placement.is_some()] {
            row_start(&self.placement, row, 1usize)
        } else {
            row
        };
        self.words.set(index, bits);
    }
}

/// The units of a cube of [`finish_amax()`].
pub const FINISH_UNITS: usize = 256;

/// Reduces each of `groups` sets of `count` partial maxima, one set for each cube. A tensor and its
/// transpose have the same whole-tensor scale, so there may be a second `copy` of the result.
#[cube(launch_unchecked, create_dummy_kernel)]
pub fn finish_amax(
    partials: &Words,
    output: &mut Column,
    copy: &mut ComptimeOption<Column>,
    groups: usize,
    count: usize,
    #[comptime] purpose: AmaxUse,
    #[comptime] target: Target,
) {
    let group = usize::min(CUBE_POS, groups - 1);
    let mut mine = 0u32;
    for i in range_stepped(UNIT_POS as usize, count, FINISH_UNITS) {
        mine = u32::max(mine, partials.get(group * count + i));
    }
    let amax = reduce(mine, Fold::Max, FINISH_UNITS, FINISH_UNITS, target);
    let result = match purpose {
        AmaxUse::Amax => amax,
        AmaxUse::Scale(scheme) => scale_code(amax, ONE, comptime![scheme], target.floats()),
        AmaxUse::Global(scheme) => global_scale(amax, comptime![scheme], target.floats()),
    };
    if UNIT_POS == 0 && CUBE_POS < groups {
        output.set(group, result);
        #[comptime]
        match copy {
            ComptimeOption::Some(copy) => copy.set(group, result),
            ComptimeOption::None => {}
        }
    }
}
