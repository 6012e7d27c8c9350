//! AMD's builtins. `driver/hip.h` spells each as an instruction whose name starts with `amd`.
//!
//! Lane layouts are those of AMD's instruction set manuals for CDNA 3 and RDNA 4.

use super::arithmetic::{maximum, minimum};
use super::tensor_core::{Adder, Fragment, InRegisters, Reader};
use crate::Chip;
use crate::fault::require;
use crate::float::{Float, Rounding};
use crate::machine::lanes;
use crate::ptx::{Action, Decoded, Decoder, Meeting};

/// The format that AMD names so on this chip.
fn format(name: &str, chip: Chip) -> Option<Float> {
    let ocp = match name {
        "fp8" => Float::E4M3,
        "bf8" => Float::E5M2,
        _ => return Float::named(name),
    };
    match chip {
        Chip::Amd(0x940..=0x942) => Some(ocp.fnuz()),
        Chip::Amd(0x950 | 0x1200..) => Some(ocp),
        _ => None,
    }
}

pub fn builtin(op: &mut Decoder) -> Decoded {
    let (chip, single) = (op.chip, Float::F32);
    let round = move |value| single.bits(value, Rounding::NearestEven, false);
    match op.find(Some)? {
        // With a NaN among them, the instruction gives the least of the others.
        "med3" => op.on_bits(3, move |bits| {
            let [a, b, c, _] = bits.map(|it| single.value(it));
            let any_nan = a.is_nan() || b.is_nan() || c.is_nan();
            let upper = if any_nan { c } else { maximum(minimum(a, b), c) };
            round(minimum(if any_nan { minimum(a, b) } else { maximum(a, b) }, upper))
        }),
        // Overflow does not saturate.
        "narrow" => {
            let to = op.find(|name| format(name, chip))?;
            op.on_bits(1, move |[a, ..]| to.bits(single.value(a), Rounding::NearestEven, false))
        }
        "widen" => {
            let from = op.find(|name| format(name, chip))?;
            op.on_bits(1, move |[code, ..]| round(from.value(code)))
        }
        "math" => {
            let function = op.find(math)?;
            op.on_bits(2, move |[a, b, ..]| {
                function(f64::from_bits(a), f64::from_bits(b)).to_bits()
            })
        }
        "shuffle" => shuffle(op),
        "ballot" => ballot(op),
        "mfma" if matches!(chip, Chip::Amd(0x908..0x1000)) => matrix(op),
        "wmma" if matches!(chip, Chip::Amd(0x1200..)) => matrix(op),
        _ => None,
    }
}

/// The functions of HIP's math library that PTX has no instruction for.
fn math(name: &str) -> Option<fn(f64, f64) -> f64> {
    Some(match name {
        "exp" => |a, _| a.exp(),
        "expm1" => |a, _| a.exp_m1(),
        "log" => |a, _| a.ln(),
        "log1p" => |a, _| a.ln_1p(),
        "sin" => |a, _| a.sin(),
        "cos" => |a, _| a.cos(),
        "tan" => |a, _| a.tan(),
        "tanh" => |a, _| a.tanh(),
        "pow" => f64::powf,
        "atan2" => f64::atan2,
        "hypot" => f64::hypot,
        "fmod" => |a, b| a % b,
        _ => return None,
    })
}

/// Each lane takes the value of the lane that it names, anywhere in its wave.
fn shuffle(op: &mut Decoder) -> Decoded {
    let ([result, value, source], size) = (op.all()?, op.chip.warp_size());
    Action::effect(Meeting::Warps(size / 32), move |block, first, _| {
        let wave = block.warps.iter_mut().skip(first).take(size / 32);
        let mut wave: Vec<_> = wave.map(|warp| (warp.live(), warp)).collect();
        let offered: Vec<_> =
            wave.iter().map(|(live, warp)| (*live, *warp.registers.words(value))).collect();
        for (live, warp) in &mut wave {
            let mut taken = [0; 32];
            for lane in lanes(*live) {
                let from = warp.registers.words(source)[lane] as usize % size;
                let present =
                    offered.get(from / 32).is_some_and(|(live, _)| live >> (from % 32) & 1 == 1);
                require!(present, Misuse, "lane {lane} shuffles from lane {from}, which is absent");
                taken[lane] = offered[from / 32].1[from % 32];
            }
            warp.registers.set(result, *live, taken);
        }
        Ok(())
    })
}

fn ballot(op: &mut Decoder) -> Decoded {
    let ([result, vote], warps) = (op.all()?, op.chip.warp_size() / 32);
    Action::effect(Meeting::Warps(warps), move |block, first, _| {
        let wave = block.warps.iter().skip(first).take(warps).enumerate();
        let ayes = wave
            .map(|(half, it)| {
                u64::from(it.live() & it.registers.lanes_where((vote, true))) << (32 * half)
            })
            .sum::<u64>();
        block
            .warps
            .iter_mut()
            .skip(first)
            .take(warps)
            .for_each(|it| it.registers.set(result, it.live(), [ayes; 32]));
        Ok(())
    })
}

/// A 16×16 product. Each sixteen lanes hold the next eight bytes along K of A's rows and B's columns.
/// Further registers go on from there.
fn matrix(op: &mut Decoder) -> Decoded {
    let (chip, warps) = (op.chip, op.chip.warp_size() / 32);
    let (a, b) = (op.find(|name| format(name, chip))?, op.find(|name| format(name, chip))?);
    let operand_layout: fn(usize, usize) -> _ =
        |lane, it| (lane % 16, it / 2 * 4 + lane / 16 * 2 + it % 2);
    // A lane holds adjacent rows of one column of the result.
    let sum_layout: fn(usize, usize) -> _ = match warps {
        2 => |lane, register| (lane / 16 * 4 + register, lane % 16),
        _ => |lane, register| (lane / 16 * 8 + register, lane % 16),
    };
    let (words, sums) = (if warps == 1 && a.width() == 16 { 4 } else { 2 }, 8 / warps);
    let mut fragment = |operand, len: usize, layout| {
        Some(Fragment {
            registers: op.vector(operand).filter(|it| it.len() == len)?,
            warps,
            layout,
        })
    };
    let instruction = InRegisters {
        d: fragment(0, sums, sum_layout)?,
        a: (fragment(1, words, operand_layout)?, Reader::new(a)),
        b: (fragment(2, words, operand_layout)?, Reader::new(b)),
        c: fragment(3, sums, sum_layout)?,
        adder: Adder::AMD,
    };
    Action::effect(Meeting::Warps(warps), move |block, first, _| instruction.run(block, first))
}
