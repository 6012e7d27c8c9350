//! Wrapping arithmetic that `#[cube]` code can call. Devices always wrap; the host must be told to.

macro_rules! wrapping {
    ($name:ident, $operator:tt) => {
        #[inline(always)]
        pub(crate) fn $name(a: u32, b: u32) -> u32 {
            a.$name(b)
        }

        pub(crate) mod $name {
            use crate::cubecl::{self, prelude::*};

            #[cube]
            pub fn on_device(a: u32, b: u32) -> u32 {
                a $operator b
            }

            pub(crate) use on_device::expand;
        }
    };
}

wrapping!(wrapping_mul, *);
wrapping!(wrapping_sub, -);
