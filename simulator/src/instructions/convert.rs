//! `cvt`.

use super::arithmetic::{Finish, rounding};
use super::{extend, width_of};
use crate::float::Float;
use crate::ptx::{Decoded, Decoder};

#[derive(Clone, Copy)]
enum Type {
    Integer(Integer),
    Float(Float),
    /// Two floats in a register, the first in the low bits.
    Pair(Float),
}

#[derive(Clone, Copy)]
struct Integer {
    width: u32,
    signed: bool,
}

impl Integer {
    fn value(self, bits: u64) -> i128 {
        let bits = extend(bits, self.width, self.signed);
        if self.signed { (bits as i64).into() } else { bits.into() }
    }

    fn saturated(self, value: i128) -> u64 {
        let least = if self.signed { -1 << (self.width - 1) } else { 0 };
        value.clamp(least, least + (1 << self.width) - 1) as u64
    }
}

impl Type {
    fn named(name: &str) -> Option<Self> {
        match (name.strip_suffix("x2"), Float::named(name)) {
            (Some(each), _) => Float::named(each).map(Self::Pair),
            (_, Some(format)) => Some(Self::Float(format)),
            _ => Some(Self::Integer(Integer {
                width: width_of(name)?,
                signed: name.starts_with('s'),
            })),
        }
    }
}

pub fn cvt(op: &mut Decoder) -> Decoded {
    // NVIDIA's headers put some modifiers after the types.
    let (to, from) = (op.find(Type::named)?, op.find(Type::named)?);
    let whole = op.find(|name| rounding(name.strip_suffix('i')?));
    if let (Type::Integer(to), Type::Integer(from)) = (to, from) {
        return match op.has("sat") {
            true => op.on_bits(1, move |[a, ..]| to.saturated(from.value(a))),
            false => op.on_bits(1, move |[a, ..]| {
                extend(extend(a, from.width, from.signed), to.width, to.signed)
            }),
        };
    }
    let finish = Finish::take(op);
    match (to, from, whole) {
        (Type::Float(to), Type::Integer(from), None) => {
            op.on_bits(1, move |[a, ..]| finish.write(to, from.value(a) as f64))
        }
        (Type::Integer(to), Type::Float(from), Some(whole)) => op.on_bits(1, move |[a, ..]| {
            to.saturated(whole.to_integer(finish.read(from, a)) as i128)
        }),
        (Type::Float(to), Type::Float(from), _) => op.on_bits(1, move |[a, ..]| {
            let value = finish.read(from, a);
            finish.write(to, whole.map_or(value, |whole| whole.to_integer(value)))
        }),
        // The first source goes in the high bits.
        (Type::Pair(to), Type::Float(from), None) => op.on_bits(2, move |[high, low, ..]| {
            finish.write(to, finish.read(from, high)) << to.width()
                | finish.write(to, finish.read(from, low))
        }),
        (Type::Pair(to), Type::Pair(from), None) => {
            let convert = move |code: u64| finish.write(to, finish.read(from, code));
            let table: Vec<_> = (0..1 << from.width()).map(convert).collect();
            op.on_bits(1, move |[both, ..]| {
                let code = |shift: u32| table[extend(both >> shift, from.width(), false) as usize];
                code(from.width()) << to.width() | code(0)
            })
        }
        _ => None,
    }
}
