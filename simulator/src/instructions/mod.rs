//! What each instruction does, from NVIDIA's PTX manual. Each function takes a statement apart and
//! gives the closure that runs it, or `None` for a form that is not simulated.

mod amd;
mod arithmetic;
mod barriers;
mod bits;
mod convert;
mod integer;
mod lanes;
mod load_store;
mod mma;
mod tensor_core;
mod wgmma;

use crate::Chip;
use crate::fault::Fault;
use crate::float::Float;
use crate::ptx::{Action, Decoded, Decoder, Meeting};

pub fn decode(op: &mut Decoder) -> Decoded {
    match op.opcode {
        "bra" => {
            op.ignore(&["uni"]);
            op.label(0).map(Action::Branch)
        }
        "ret" | "exit" => {
            op.ignore(&["uni"]);
            Some(Action::Exit)
        }
        "trap" => Action::effect(Meeting::Nobody, |_, _, _| {
            Err(Fault::Trap("the kernel stopped itself".into()))
        }),
        "mov" => bits::mov(op),
        "selp" => bits::select(op),
        "and" | "or" | "xor" | "not" | "lop3" => bits::logic(op),
        "shf" | "prmt" | "bfe" | "bfi" | "bfind" | "brev" | "clz" | "popc" | "dp4a" => {
            bits::fields(op)
        }
        "cvt" => convert::cvt(op),
        "cvta" => load_store::cvta(op),
        "ld" | "st" => load_store::load_or_store(op),
        "atom" | "red" => load_store::atomic(op),
        "cp" => load_store::copy(op),
        "bar" | "barrier" => barriers::named(op),
        "mbarrier" => barriers::counting(op),
        "fence" | "membar" => barriers::fence(op),
        "shfl" | "vote" | "activemask" | "elect" => lanes::exchange(op),
        "mma" => mma::mma(op),
        "ldmatrix" | "stmatrix" => mma::move_matrices(op),
        "wgmma" => wgmma::wgmma(op),
        "setmaxnreg" => wgmma::set_registers(op),
        "amd" if matches!(op.chip, Chip::Amd(_)) => amd::builtin(op),
        _ => {
            let ty = op.last()?;
            match Float::named(ty.trim_end_matches("x2")) {
                Some(format) => arithmetic::decode(op, format, ty.ends_with("x2")),
                None => integer::decode(op, ty),
            }
        }
    }
}

/// The bits of a type such as `u16` or `f16x2`.
fn width_of(ty: &str) -> Option<u32> {
    let lanes = if ty.ends_with("x2") { 2 } else { 1 };
    let integer =
        || ty.strip_prefix(['b', 'u', 's'])?.parse().ok().filter(|it| [8, 16, 32, 64].contains(it));
    Float::named(ty.trim_end_matches("x2")).map(|format| lanes * format.width()).or_else(integer)
}

/// The low `width` bits of `bits`, extended to 64.
fn extend(bits: u64, width: u32, signed: bool) -> u64 {
    let top = bits << (64 - width);
    if signed { (top as i64 >> (64 - width)) as u64 } else { top >> (64 - width) }
}
