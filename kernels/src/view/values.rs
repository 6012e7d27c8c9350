//! The f32 values that one unit holds in registers.

use crate::isa::{Target, arithmetic::larger_magnitude};
use crate::require;
use cubecl::{prelude::*, unexpanded};

/// An f32 while a kernel is being compiled. Closures in `#[cube]` code take and give these.
pub type Float = NativeExpand<f32>;

/// A comptime number of f32 values in one unit's registers.
#[derive(CubeType)]
pub struct Values {
    /// The values. Index it only by numbers that are known at compile time, or it leaves the registers.
    pub array: Array<f32>,
    /// How many there are.
    #[cube(comptime)]
    pub len: usize,
}

#[cube]
impl Values {
    /// `len` zeros.
    pub fn zeros(#[comptime] len: usize) -> Values {
        Values { array: Array::<f32>::new(len), len }
    }

    /// Value number `index`.
    pub fn get(&self, #[comptime] index: usize) -> f32 {
        require(comptime![index < self.len], comptime![past_the_end(index, self.len)]);
        self.array[comptime![index.min(self.len - 1)]]
    }

    /// Replaces value number `index`.
    pub fn set(&mut self, #[comptime] index: usize, value: f32) {
        require(comptime![index < self.len], comptime![past_the_end(index, self.len)]);
        self.array[comptime![index.min(self.len - 1)]] = value;
    }

    /// Replaces every value. A variable that a loop changes needs this, since `=` takes only scalars.
    pub fn assign(&mut self, other: &Values) {
        let len = comptime![self.len];
        require(comptime![len == other.len], comptime![unequal(len, other.len)]);
        #[unroll]
        for i in 0..len {
            self.set(i, other.get(i));
        }
    }

    /// The bits of the largest magnitude. As integers they compare as magnitudes do, NaN above all.
    pub fn amax(&self, #[comptime] target: Target) -> u32 {
        let mut amax = 0u32;
        #[unroll]
        for i in 0..comptime![self.len] {
            amax = larger_magnitude(amax, self.get(i), target);
        }
        amax
    }

    /// The sum of the values, in order.
    pub fn sum(&self) -> f32 {
        let mut sum = self.get(0usize);
        #[unroll]
        for i in 1..comptime![self.len] {
            sum += self.get(i);
        }
        sum
    }
}

fn past_the_end(index: usize, len: usize) -> String {
    format!("index {index} is past the end of {len} values")
}

fn unequal(first: usize, second: usize) -> String {
    format!("values are combined only with as many others, not {first} with {second}")
}

// `#[cube]` cannot declare a function that takes a closure, so these have their two halves written
// out: the one that Rust checks a kernel against, and the one that builds it.
#[allow(unused_variables)]
impl Values {
    /// `f` of each value.
    pub fn map(&self, f: impl Fn(f32) -> f32) -> Values {
        unexpanded!()
    }

    /// `f` of each value and the one at the same place in `other`, which has as many.
    pub fn zip(&self, other: &Values, f: impl Fn(f32, f32) -> f32) -> Values {
        unexpanded!()
    }
}

impl ValuesExpand {
    /// `len` values, each built by `value` from its index.
    pub fn build(scope: &Scope, len: usize, value: impl Fn(usize) -> Float) -> Self {
        let mut values = Values::__expand_zeros(scope, len);
        (0..len).for_each(|i| values.__expand_set_method(scope, i, value(i)));
        values
    }

    pub fn __expand_map_method(&self, scope: &Scope, f: impl Fn(&Scope, Float) -> Float) -> Self {
        Self::build(scope, self.len, |i| f(scope, self.__expand_get_method(scope, i)))
    }

    pub fn __expand_zip_method(
        &self,
        scope: &Scope,
        other: &Self,
        f: impl Fn(&Scope, Float, Float) -> Float,
    ) -> Self {
        require::expand(scope, self.len == other.len, unequal(self.len, other.len));
        Self::build(scope, self.len, |i| {
            f(scope, self.__expand_get_method(scope, i), other.__expand_get_method(scope, i))
        })
    }
}
