//! Moves, logic and bit fields.

use super::{extend, width_of};
use crate::ptx::{Action, Decoded, Decoder, Meeting};

pub fn mov(op: &mut Decoder) -> Decoded {
    let ty = op.last()?;
    let (width, to) = (if ty == "pred" { 32 } else { width_of(ty)? }, op.vector(0)?);
    if let ("%clock" | "%clock64" | "%globaltimer" | "%globaltimer_lo", &[to]) =
        (op.text(1)?, &to[..])
    {
        return Action::effect(Meeting::Nobody, move |block, warp, mask| {
            block.clock += 1;
            block.warps[warp].registers.set_bits(to, mask, [block.clock; 32]);
            Ok(())
        });
    }
    let from = op.vector(1)?;
    let part = width / to.len().max(from.len()) as u32;
    match (to.len(), from.len()) {
        (1, 1) if ty == "pred" => op.unary(|a: bool| a),
        (1, 1) if width == 64 => op.unary(|a: u64| a),
        (1, 1) => op.unary(|a: u32| a),
        (1, _) => Action::compute(move |registers, mask| {
            let mut packed = [0; 32];
            for (place, &register) in (0..).zip(&from) {
                let parts = packed.iter_mut().zip(registers.bits(register));
                parts.for_each(|(all, bits)| *all |= extend(bits, part, false) << (place * part));
            }
            registers.set_bits(to[0], mask, packed);
        }),
        (_, 1) => Action::compute(move |registers, mask| {
            let packed = registers.bits(from[0]);
            for (place, &register) in (0..).zip(&to) {
                registers.set_bits(register, mask, packed.map(|all| all >> (place * part)));
            }
        }),
        _ => None,
    }
}

pub fn select(op: &mut Decoder) -> Decoded {
    match width_of(op.last()?)? {
        64 => op.ternary(|a: u64, b, first: bool| if first { a } else { b }),
        _ => op.ternary(|a: u32, b, first: bool| if first { a } else { b }),
    }
}

pub fn logic(op: &mut Decoder) -> Decoded {
    macro_rules! on {
        ($T:ty) => {
            match op.opcode {
                "and" => op.binary(|a: $T, b: $T| a & b),
                "or" => op.binary(|a: $T, b: $T| a | b),
                "xor" => op.binary(|a: $T, b: $T| a ^ b),
                _ => op.unary(|a: $T| !a),
            }
        };
    }
    match op.last()? {
        // The last operand is a truth table, with a bit for each combination of the other three.
        "b32" if op.opcode == "lop3" => op.on_bits(4, |[a, b, c, table]| {
            let literal = |value: u64, set: u64| if set == 0 { !value } else { value };
            let term = |row: u64| literal(a, row & 4) & literal(b, row & 2) & literal(c, row & 1);
            (0..8).filter(|row| table >> row & 1 == 1).fold(0, |all, row| all | term(row))
        }),
        "pred" => on!(bool),
        "b16" | "b32" => on!(u32),
        "b64" => on!(u64),
        _ => None,
    }
}

/// Each nibble of `selector` picks a byte of `b:a`. Its top bit spreads that byte's sign.
fn permute(a: u32, b: u32, selector: u32) -> u32 {
    let bytes = (u64::from(b) << 32 | u64::from(a)).to_le_bytes();
    u32::from_le_bytes([0, 4, 8, 12].map(|shift| {
        let byte = bytes[(selector >> shift & 7) as usize];
        if selector >> shift & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 }
    }))
}

fn ones(len: u64) -> u64 {
    !u64::MAX.unbounded_shl(len as u32)
}

pub fn fields(op: &mut Decoder) -> Decoded {
    let ty = op.last()?;
    let (width, signed) = (width_of(ty)?, ty.starts_with('s'));
    match op.opcode {
        "prmt" => op.ternary(permute),
        "shf" => {
            let (left, wraps) =
                (op.one_of(&["l", "r"])? == "l", op.one_of(&["wrap", "clamp"])? == "wrap");
            op.ternary(move |low: u32, high, by: u32| {
                let (both, by) = (
                    u64::from(high) << 32 | u64::from(low),
                    if wraps { by % 32 } else { by.min(32) },
                );
                (if left { both << by >> 32 } else { both >> by }) as u32
            })
        }
        "bfe" => op.on_bits(3, move |[a, start, len, _]| {
            let (a, start) = (extend(a, width, signed), (start & 0xFF) as u32);
            let field = if signed {
                (a as i64).unbounded_shr(start) as u64
            } else {
                a.unbounded_shr(start)
            };
            if len & 0xFF == 0 { 0 } else { extend(field, (len & 0xFF).min(64) as u32, signed) }
        }),
        "bfi" => op.on_bits(4, |[field, into, start, len]| {
            let place = ones(len & 0xFF).unbounded_shl(start as u32 & 0xFF);
            into & !place | field.unbounded_shl(start as u32 & 0xFF) & place
        }),
        "bfind" if !signed => {
            let from_top = op.has("shiftamt");
            op.on_bits(1, move |[a, ..]| match extend(a, width, false).checked_ilog2() {
                Some(top) => (if from_top { width - 1 - top } else { top }).into(),
                None => u32::MAX.into(),
            })
        }
        "brev" => op.on_bits(1, move |[a, ..]| a.reverse_bits() >> (64 - width)),
        "clz" => {
            op.on_bits(1, move |[a, ..]| (a << (64 - width)).leading_zeros().min(width).into())
        }
        "popc" => op.on_bits(1, move |[a, ..]| (a << (64 - width)).count_ones().into()),
        "dp4a" => {
            let a_signed = op.one_of(&["u32", "s32"])? == "s32";
            op.on_bits(3, move |[a, b, c, _]| {
                let term = |shift| {
                    extend(a >> shift, 8, a_signed).wrapping_mul(extend(b >> shift, 8, signed))
                };
                [0, 8, 16, 24].map(term).into_iter().fold(c, u64::wrapping_add)
            })
        }
        _ => None,
    }
}
