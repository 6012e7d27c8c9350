//! A warp's registers. Each instruction works on all 32 lanes at once.

use std::array::from_fn;

/// A bit for each lane.
pub type Mask = u32;

/// The lanes of a mask, in order.
pub fn lanes(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// A register of up to 32 bits, or if it is wide, two adjacent ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Register {
    pub index: u32,
    pub wide: bool,
}

/// A type that instructions compute with.
pub trait Lane: Copy + 'static {
    fn from_raw(bits: u64) -> Self;
    fn to_raw(self) -> u64;
}

macro_rules! integer_lanes {
    ($($integer:ty),*) => {$(
        impl Lane for $integer {
            fn from_raw(bits: u64) -> Self {
                bits as Self
            }

            fn to_raw(self) -> u64 {
                self as u64
            }
        }
    )*};
}

integer_lanes!(u16, i16, u32, i32, u64, i64);

impl Lane for bool {
    fn from_raw(bits: u64) -> Self {
        bits != 0
    }

    fn to_raw(self) -> u64 {
        self.into()
    }
}

impl Lane for f32 {
    fn from_raw(bits: u64) -> Self {
        Self::from_bits(bits as u32)
    }

    fn to_raw(self) -> u64 {
        self.to_bits().into()
    }
}

pub struct Registers(Vec<[u32; 32]>);

impl Registers {
    /// Registers that hold poison.
    pub fn new(count: usize) -> Self {
        Self(vec![[0xFFDE_ADFF; 32]; count])
    }

    #[inline(always)]
    pub fn get<T: Lane>(&self, register: Register) -> [T; 32] {
        let low = &self.0[register.index as usize];
        if size_of::<T>() == 8 {
            let high = &self.0[register.index as usize + 1];
            from_fn(|lane| T::from_raw(u64::from(low[lane]) | u64::from(high[lane]) << 32))
        } else {
            from_fn(|lane| T::from_raw(low[lane].into()))
        }
    }

    #[inline(always)]
    pub fn set<T: Lane>(&mut self, register: Register, mask: Mask, values: [T; 32]) {
        self.put(register.index, mask, &from_fn(|lane| values[lane].to_raw() as u32));
        if size_of::<T>() == 8 {
            self.put(
                register.index + 1,
                mask,
                &from_fn(|lane| (values[lane].to_raw() >> 32) as u32),
            );
        }
    }

    fn put(&mut self, index: u32, mask: Mask, values: &[u32; 32]) {
        let row = &mut self.0[index as usize];
        if mask == Mask::MAX {
            *row = *values;
        } else {
            *row = from_fn(|lane| if mask & 1 << lane != 0 { values[lane] } else { row[lane] });
        }
    }

    /// All of a register's bits, whatever its width.
    pub fn bits(&self, register: Register) -> [u64; 32] {
        if register.wide { self.get(register) } else { self.get::<u32>(register).map(u64::from) }
    }

    pub fn set_bits(&mut self, register: Register, mask: Mask, values: [u64; 32]) {
        if register.wide {
            self.set(register, mask, values);
        } else {
            self.set(register, mask, from_fn(|lane| values[lane] as u32));
        }
    }

    /// The 32-bit register of each lane.
    pub fn words(&self, register: Register) -> &[u32; 32] {
        &self.0[register.index as usize]
    }

    /// The lanes in which a predicate has this value.
    pub fn lanes_where(&self, (predicate, value): (Register, bool)) -> Mask {
        let bit = |(lane, &word): (usize, &u32)| Mask::from(word != 0) << lane;
        let set = self.words(predicate).iter().enumerate().map(bit).fold(0, |all, bit| all | bit);
        if value { set } else { !set }
    }
}
