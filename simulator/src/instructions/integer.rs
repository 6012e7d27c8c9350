//! Integer arithmetic, shifts and comparisons.

use crate::ptx::{Decoded, Decoder};
use std::cmp::Ordering;

/// Which outcomes of a comparison make it true.
#[derive(Clone, Copy)]
pub struct Comparison {
    less: bool,
    equal: bool,
    greater: bool,
    unordered: bool,
}

impl Comparison {
    pub fn named(name: &str) -> Option<Self> {
        let ordered = name.strip_suffix('u').unwrap_or(name);
        let (less, equal, greater) = match ordered {
            "eq" => (false, true, false),
            "ne" => (true, false, true),
            "lt" | "lo" => (true, false, false),
            "le" | "ls" => (true, true, false),
            "gt" | "hi" => (false, false, true),
            "ge" | "hs" => (false, true, true),
            "num" => (true, true, true),
            "nan" => (false, false, false),
            _ => return None,
        };
        Some(Self { less, equal, greater, unordered: name != ordered || name == "nan" })
    }

    #[inline]
    pub fn holds<T: PartialOrd>(self, a: T, b: T) -> bool {
        let order = a.partial_cmp(&b);
        (self.less & (order == Some(Ordering::Less)))
            | (self.equal & (order == Some(Ordering::Equal)))
            | (self.greater & (order == Some(Ordering::Greater)))
            | (self.unordered & order.is_none())
    }
}

/// The instructions on `$T`, whose products are `$Wide`.
macro_rules! instructions {
    ($op:ident, $T:ty, $Wide:ty) => {{
        const BITS: u32 = <$T>::BITS;
        let high = |a: $T, b: $T| ((a as $Wide * b as $Wide) >> BITS) as $T;
        // A whole product of 64-bit values fits no register, so the cast loses nothing that is used.
        let whole = |a: $T, b: $T| (a as $Wide * b as $Wide) as u64;
        let part = if matches!($op.opcode, "mul" | "mad") { $op.one_of(&["lo", "hi", "wide"])? } else { "" };
        match ($op.opcode, part, BITS) {
            ("add", ..) => $op.binary(<$T>::wrapping_add),
            ("sub", ..) => $op.binary(<$T>::wrapping_sub),
            ("mul", "lo", _) => $op.binary(<$T>::wrapping_mul),
            ("mul", "hi", _) => $op.binary(high),
            ("mul", "wide", 16) => $op.binary(move |a, b| whole(a, b) as u32),
            ("mul", "wide", 32) => $op.binary(whole),
            ("mad", "lo", _) => $op.ternary(|a: $T, b, c| a.wrapping_mul(b).wrapping_add(c)),
            ("mad", "hi", _) => $op.ternary(move |a, b, c| high(a, b).wrapping_add(c)),
            ("mad", "wide", 16) => $op.ternary(move |a, b, c| (whole(a, b) as u32).wrapping_add(c)),
            ("mad", "wide", 32) => $op.ternary(move |a, b, c| whole(a, b).wrapping_add(c)),
            // The chip does not trap on a division by zero.
            ("div", ..) => $op.binary(|a: $T, b| a.checked_div(b).unwrap_or(!0)),
            ("rem", ..) => $op.binary(|a: $T, b| a.checked_rem(b).unwrap_or(!0)),
            ("min", ..) => $op.binary(<$T>::min),
            ("max", ..) => $op.binary(<$T>::max),
            ("neg", ..) => $op.unary(<$T>::wrapping_neg),
            ("abs", ..) => $op.unary(|a: $T| a.max(a.wrapping_neg())),
            // A shift by the width or more shifts everything out.
            ("shl", ..) => $op.binary(|a: $T, by: u32| a.unbounded_shl(by)),
            ("shr", ..) => $op.binary(|a: $T, by: u32| a.unbounded_shr(by)),
            ("setp", ..) => {
                let comparison = $op.find(Comparison::named)?;
                $op.binary(move |a: $T, b| comparison.holds(a, b))
            }
            _ => None,
        }
    }};
}

pub fn decode(op: &mut Decoder, ty: &str) -> Decoded {
    match ty {
        "u16" | "b16" => instructions!(op, u16, u32),
        "s16" => instructions!(op, i16, i32),
        "u32" | "b32" => instructions!(op, u32, u64),
        "s32" => instructions!(op, i32, i64),
        "u64" | "b64" => instructions!(op, u64, u128),
        "s64" => instructions!(op, i64, i128),
        _ => None,
    }
}
