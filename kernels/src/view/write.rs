//! Writing values and runs, and the scales of a quantized tensor.

use super::{AnyView, Run, Values};
use crate::isa::arithmetic::{Division, divide, larger_magnitude};
use crate::isa::convert::{Range, encode};
use crate::packing::{code_at, part, word_group, word_of, words_for};
use crate::{Scales, require};
use cubecl::prelude::*;
use lowbit_formats::codec::ONE;
use lowbit_formats::exact::Floats;
use lowbit_formats::reach::{checked_quotient, checked_scale_code};
use lowbit_formats::scale::{block_scale_of_code, is_divisor};
use lowbit_formats::{Overflow, Scheme};

/// How a kernel's writes reach memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Writes {
    /// The kernel writes only multiples of this many values.
    pub multiple: usize,
    /// The values that one store holds. `None` if values share words with others that the same
    /// write does not own, so that each needs atomic operations.
    pub stored_together: Option<usize>,
    /// The length of the runs that [`AnyViewMut::run`] gives: a multiple of `multiple`.
    pub run: usize,
    /// The scheme, if each write also chooses and stores its blocks' scales. Otherwise any scales
    /// stay as they are.
    pub new_scales: Option<Scheme>,
    /// Whether several writes share a block, each with [`AnyViewMut::write_part`].
    pub in_parts: bool,
    /// What becomes of a value that is out of reach of its format, or of a scale that stays.
    pub overflow: Overflow,
}

/// A [`ViewMut`](super::ViewMut) whose element type is chosen at run time.
#[derive(CubeType, CubeLaunch)]
pub struct AnyViewMut {
    /// What the tensor holds now, for a kernel that works in place.
    pub view: AnyView,
    /// How it is written.
    #[cube(comptime)]
    pub writes: Writes,
}

#[cube]
impl AnyViewMut {
    /// Run number `index`, counting through all the rows. It has the length that suits this view,
    /// and holds whole blocks if the view is quantized.
    pub fn run(&self, index: usize) -> Run {
        self.view.run_of(index, comptime![self.writes.run])
    }

    /// Writes one value. The view must have been made with `Writing::BY_VALUE`.
    pub fn set(&mut self, row: usize, col: usize, value: f32) {
        let mut values = Values::zeros(1usize);
        values.set(0usize, value);
        self.write(&Run::new(row, col, 1usize), &values);
    }

    /// Writes a run, rounding to nearest. In a quantized view it gives the bits that quantizing does.
    pub fn write(&mut self, run: &Run, values: &Values) {
        require(comptime![!self.writes.in_parts], comptime![IN_PARTS.to_owned()]);
        self.write_under(run, values, 0u32);
    }

    /// Writes a run that is a part of a block, so that a team can share a long one. `amax` has the
    /// bits of the whole block's largest magnitude: see [`Values::amax`]. The block's first run stores
    /// the scale. The view must have been made with `Writing::IN_PARTS`.
    pub fn write_part(&mut self, run: &Run, values: &Values, amax: u32) {
        let (len, writes) = comptime![(run.len, self.writes)];
        let inside_a_block = comptime![self.view.kind.values_sharing_a_scale(len) == len];
        require(
            comptime![writes.new_scales.is_none() || writes.in_parts && inside_a_block],
            comptime![IN_PARTS.to_owned()],
        );
        self.write_under(run, values, amax);
    }

    /// `amax` counts only if blocks are written in parts.
    fn write_under(&mut self, run: &Run, values: &Values, amax: u32) {
        let (len, writes) = (comptime![run.len], comptime![self.writes]);
        let given = comptime![values.len];
        require(len == given, comptime![format!("a run of {len} is written with {given} values")]);
        require(len % writes.multiple == 0, comptime![writes.rule(len)]);
        if len == given && len % writes.multiple == 0 {
            let kind = comptime![self.view.kind];
            let together = kind.values_sharing_a_scale(len);
            let (row, col) = (run.row(), run.col());
            // What lies past the end of a row must not reach a scale, or the row's padding.
            let room = select(col < self.view.cols, self.view.cols - col, 0usize);
            let padded = comptime![len.next_multiple_of(word_group(kind.format))];
            let mut inside = Values::zeros(padded);
            #[unroll]
            for i in 0..len {
                inside.set(i, f32::from_bits(select(room > i, values.get(i).to_bits(), 0u32)));
            }
            if kind.scales.is_some() {
                #[unroll]
                for block in 0..len / together {
                    let first = block * together;
                    self.divide_block(&mut inside, first, together, row, col + first, amax);
                }
            }
            let (range, target) =
                comptime![(writes.range(kind.scales.is_some()), self.view.codes.target)];
            self.store_codes(run, &encode(&inside.array, padded, kind.format, range, target));
        }
    }

    /// Divides `len` values, from number `first` on, by the scale of the block that they are in.
    fn divide_block(
        &mut self,
        values: &mut Values,
        #[comptime] first: usize,
        #[comptime] len: usize,
        row: usize,
        col: usize,
        known_amax: u32,
    ) {
        let (writes, target) = comptime![(self.writes, self.view.codes.target)];
        let kind = comptime![self.view.kind];
        let mut stores = self.view.contains(row, col);
        let scale = if writes.new_scales.is_some() {
            let mut amax = 0u32;
            if writes.in_parts {
                amax = known_amax;
                let width = comptime![kind.scales.and_then(|scales| scales.width).unwrap_or(0)];
                let within = if width == 0 { col } else { col % width };
                stores = stores && within == 0;
            } else {
                #[unroll]
                for i in first..first + len {
                    amax = larger_magnitude(amax, values.get(i), target);
                }
            }
            store_scale(&mut self.view.scales, amax, stores, row, col, writes, target.floats())
        } else {
            self.view.scale(row, col).to_bits()
        };
        // A new scale has been checked for the whole block, so its quotients need no check.
        let overflow = comptime![writes.new_scales.map_or(writes.overflow, |_| Overflow::Saturate)];
        let divisor = select(is_divisor(scale), scale, ONE);
        #[unroll]
        for i in first..first + len {
            let value = values.get(i);
            let quotient = divide(value, divisor, writes.division(), target).to_bits();
            let checked = checked_quotient(value.to_bits(), quotient, scale, kind.format, overflow);
            values.set(i, f32::from_bits(checked));
        }
    }

    fn store_codes(&mut self, run: &Run, codes: &Array<u32>) {
        let (format, writes) = comptime![(self.view.kind.format, self.writes)];
        let together = writes.stored_together.unwrap_or(1);
        #[unroll]
        for i in 0..comptime![run.len] / together {
            let col = run.col() + i * together;
            if self.view.contains(run.row(), col) {
                if writes.stored_together.is_some() {
                    let count = comptime![words_for(together, format)];
                    let first = word_of(self.view.codes.index(run.row(), col), format);
                    self.view.codes.words.write(
                        first,
                        &part::<u32>(codes, i * count, count),
                        count,
                    );
                } else {
                    let code = code_at(codes, i, format.bits()) & format.mask();
                    self.view.codes.set_code(run.row(), col, code);
                }
            }
        }
    }
}

/// Gives the bits of the scale of a block with this amax, and stores it if `stores`.
#[cube]
fn store_scale(
    scales: &mut ComptimeOption<Scales>,
    amax: u32,
    stores: bool,
    row: usize,
    col: usize,
    #[comptime] writes: Writes,
    #[comptime] floats: Floats,
) -> u32 {
    #[comptime]
    match scales {
        ComptimeOption::Some(scales) => {
            let scheme = comptime![writes.new_scales.expect("the caller checked")];
            let global = scales.global_bits();
            let code = checked_scale_code(amax, global, scheme, writes.overflow, floats);
            if stores {
                scales.set_code(row, col, code);
            }
            block_scale_of_code(code, global, scheme, floats)
        }
        ComptimeOption::None => ONE.runtime(),
    }
}

const IN_PARTS: &str = "`write_part` takes a view that is made with `Writing::IN_PARTS` and a run \
    that lies inside one block, and `write` takes any other view";

impl Writes {
    fn rule(self, len: usize) -> String {
        let multiple = self.multiple;
        match self.new_scales {
            Some(scheme) => format!(
                "a view of {scheme} is written in whole blocks of {multiple} values, not {len}"
            ),
            None => format!(
                "this view is written in multiples of {multiple} values, not {len}: make it with \
                 `Writing::BY_VALUE` or `Writing::multiples_of`"
            ),
        }
    }

    fn range(self, quantized: bool) -> Range {
        match self.new_scales {
            // A block's own scale keeps its quotients finite, and a block with NaN gets zeros.
            Some(_) => Range::NoNan,
            // What is out of reach is NaN already.
            None if quantized => Range::Any(Overflow::Saturate),
            None => Range::Any(self.overflow),
        }
    }

    fn division(self) -> Division {
        match self.new_scales {
            Some(scheme) if scheme.rule().is_some() => Division::ByPower,
            Some(scheme) if scheme.global().is_none() => Division::Bounded,
            _ => Division::Any,
        }
    }
}
