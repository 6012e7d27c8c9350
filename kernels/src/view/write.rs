//! Writing values and runs, and the scales of a quantized tensor.

use super::{AnyView, Run, Values};
use crate::isa::arithmetic::{Division, divide, larger_magnitude};
use crate::isa::convert::{Range, encode};
use crate::packing::{code_at, part, word_group, word_of, words_for};
use crate::{Scales, require};
use cubecl::prelude::*;
use lowbit_formats::codec::{MAGNITUDE, NAN, ONE};
use lowbit_formats::exact::{Floats, multiply};
use lowbit_formats::scale::{block_scale_of_code, is_divisor, scale_code};
use lowbit_formats::{Format, Overflow, Scheme};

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
                    self.divide_block(&mut inside, first, together, row, col + first);
                }
            }
            let (range, target) = comptime![(writes.range(), self.view.codes.target)];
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
    ) {
        let (writes, target) = comptime![(self.writes, self.view.codes.target)];
        let exists = self.view.contains(row, col);
        let scale = if writes.new_scales.is_some() {
            let mut amax = 0u32;
            #[unroll]
            for i in first..first + len {
                amax = larger_magnitude(amax, values.get(i), target);
            }
            store_scale(&mut self.view.scales, amax, exists, row, col, writes, target.floats())
        } else {
            self.view.scale(row, col).to_bits()
        };
        // A scale that cannot divide gives zero codes, which read back as zero or NaN. But a scale
        // that stays may be zero under a value that is not, and then that value is out of reach.
        let flags =
            comptime![writes.new_scales.is_none() && writes.overflow == Overflow::NonFinite];
        let usable = is_divisor(scale);
        let divisor = select(usable, scale, ONE);
        #[unroll]
        for i in first..first + len {
            let quotient = divide(values.get(i), divisor, writes.division(), target);
            let lost = select(((values.get(i).to_bits() & MAGNITUDE) != 0) & flags, NAN, 0u32);
            values.set(i, f32::from_bits(select(usable, quotient.to_bits(), lost)));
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

/// Stores the scale of a block with this amax, if the block exists, and gives the bits of its value.
#[cube]
fn store_scale(
    scales: &mut ComptimeOption<Scales>,
    amax: u32,
    exists: bool,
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
            let mut code = scale_code(amax, global, scheme, floats);
            if comptime![scheme.global().is_some() && writes.overflow == Overflow::NonFinite] {
                // The whole-tensor scale was fixed before these values were known. A block that
                // would need more than the largest block scale becomes NaN.
                let largest = block_scale_of_code(Format::E4M3.max_code(), global, scheme, floats);
                let reach = multiply(largest, comptime![reach(scheme).to_bits()], floats);
                code = select(amax > reach, Format::E4M3.nan_code(), code);
            }
            if exists {
                scales.set_code(row, col, code);
            }
            block_scale_of_code(code, global, scheme, floats)
        }
        ComptimeOption::None => ONE.runtime(),
    }
}

/// The largest amax, in units of the largest block scale, whose scale still rounds to that one.
/// E4M3 rounds everything up to 464 to 448.
pub fn reach(scheme: Scheme) -> f32 {
    scheme.element_format().max_value() * (464.0 / 448.0)
}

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

    fn range(self) -> Range {
        // A block's own scale keeps its quotients finite, and a block with NaN gets zeros.
        if self.new_scales.is_some() { Range::NoNan } else { Range::Any(self.overflow) }
    }

    fn division(self) -> Division {
        match self.new_scales {
            Some(scheme) if scheme.rule().is_some() => Division::ByPower,
            Some(scheme) if scheme.global().is_none() => Division::Bounded,
            _ => Division::Any,
        }
    }
}
