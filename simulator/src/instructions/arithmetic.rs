//! Float arithmetic and comparisons. Approximate instructions are given the accurate result.

use super::integer::Comparison;
use crate::Chip;
use crate::float::{Float, Rounding};
use crate::ptx::{Action, Decoded, Decoder};
use std::array::from_fn;

/// The modifiers that say how a float result is made.
#[derive(Clone, Copy, PartialEq)]
pub struct Finish {
    rounding: Rounding,
    /// Whether subnormal operands and results become zero.
    flush: bool,
    /// Whether results are clamped to 0..=1, or only negative ones to 0.
    unit: bool,
    relu: bool,
    saturate: bool,
}

impl Finish {
    pub const PLAIN: Self = Self {
        rounding: Rounding::NearestEven,
        flush: false,
        unit: false,
        relu: false,
        saturate: false,
    };

    pub fn take(op: &mut Decoder) -> Self {
        Self {
            rounding: op.find(rounding).unwrap_or(Rounding::NearestEven),
            flush: op.has("ftz"),
            unit: op.has("sat"),
            relu: op.has("relu"),
            saturate: op.has("satfinite"),
        }
    }

    #[inline]
    fn flushed(self, format: Float, value: f64) -> f64 {
        if self.flush && value.abs() < format.smallest_normal() {
            0f64.copysign(value)
        } else {
            value
        }
    }

    #[inline]
    pub fn read(self, format: Float, bits: u64) -> f64 {
        self.flushed(format, format.value(bits))
    }

    #[inline]
    pub fn write(self, format: Float, value: f64) -> u64 {
        let value = match value {
            _ if self.unit => {
                if value > 0.0 {
                    value.min(1.0)
                } else {
                    0.0
                }
            }
            ..0.0 if self.relu => 0.0,
            _ => self.flushed(format, value),
        };
        format.bits(value, self.rounding, self.saturate)
    }
}

pub fn rounding(name: &str) -> Option<Rounding> {
    Some(match name {
        "rn" => Rounding::NearestEven,
        "rna" => Rounding::NearestAway,
        "rz" => Rounding::TowardZero,
        "rm" => Rounding::Down,
        "rp" => Rounding::Up,
        _ => return None,
    })
}

/// The smaller of two values, with -0 below 0. A NaN is passed over.
pub fn minimum(a: f64, b: f64) -> f64 {
    if a == b { f64::from_bits(a.to_bits() | b.to_bits()) } else { a.min(b) }
}

pub fn maximum(a: f64, b: f64) -> f64 {
    -minimum(-a, -b)
}

/// `a * b + c` in each lane, in the form that `pulp` compiles for CPUs that have the instruction.
struct Fma([[f32; 32]; 3]);

impl pulp::WithSimd for Fma {
    type Output = [f32; 32];

    #[inline(always)]
    fn with_simd<S: pulp::Simd>(self, _: S) -> [f32; 32] {
        let [a, b, mut sums] = self.0;
        for lane in 0..32 {
            sums[lane] = a[lane].mul_add(b[lane], sums[lane]);
        }
        sums
    }
}

/// The four f32 instructions that kernels spend their time in, computed by the CPU's own.
fn common(op: &mut Decoder) -> Decoded {
    // NVIDIA's chips make one NaN of all. AMD's keep an operand's sign and payload, as CPUs do.
    let one_nan = matches!(op.chip, Chip::Nvidia(_));
    let result =
        move |it: f32| if one_nan && it.is_nan() { f32::from_bits(0x7FFF_FFFF) } else { it };
    match op.opcode {
        "add" => op.binary(move |a: f32, b: f32| result(a + b)),
        "sub" => op.binary(move |a: f32, b: f32| result(a - b)),
        "mul" => op.binary(move |a: f32, b: f32| result(a * b)),
        _ => {
            let ([d, a, b, c], cpu) = (op.all()?, pulp::Arch::new());
            Action::compute(move |registers, mask| {
                let sums = cpu.dispatch(Fma([a, b, c].map(|it| registers.get(it))));
                registers.set(d, mask, from_fn(|lane| result(sums[lane])));
            })
        }
    }
}

/// An instruction on `format`, or on two of them that are `paired` in a register.
pub fn decode(op: &mut Decoder, format: Float, paired: bool) -> Decoded {
    op.ignore(&["approx", "full"]);
    let (finish, width) = (Finish::take(op), format.width());
    let sign = (1u64 | u64::from(paired) << width) << (width - 1);
    let opcode = op.opcode;
    let (count, f): (_, fn([f64; 3]) -> f64) = match opcode {
        "add" | "sub" | "mul" | "fma" if format == Float::F32 && finish == Finish::PLAIN => {
            return common(op);
        }
        "neg" if !finish.flush => return op.on_bits(1, move |[a, ..]| a ^ sign),
        "abs" if !finish.flush => return op.on_bits(1, move |[a, ..]| a & !sign),
        "copysign" => return op.on_bits(2, move |[a, b, ..]| a & sign | b & !sign),
        "setp" if !paired => {
            let comparison = op.find(Comparison::named)?;
            let read = move |bits| finish.read(format, bits);
            return op.on_bits(2, move |[a, b, ..]| comparison.holds(read(a), read(b)).into());
        }
        "neg" => (1, |[a, ..]| -a),
        "abs" => (1, |[a, ..]| a.abs()),
        "add" => (2, |[a, b, _]| a + b),
        "sub" => (2, |[a, b, _]| a - b),
        "mul" => (2, |[a, b, _]| a * b),
        "div" => (2, |[a, b, _]| a / b),
        "fma" if format == Float::F64 => (3, |[a, b, c]| a.mul_add(b, c)),
        // The product of narrower values is exact in f64.
        "fma" => (3, |[a, b, c]| a * b + c),
        "min" if op.has("NaN") => {
            (2, |[a, b, _]| if a.is_nan() || b.is_nan() { f64::NAN } else { minimum(a, b) })
        }
        "max" if op.has("NaN") => {
            (2, |[a, b, _]| if a.is_nan() || b.is_nan() { f64::NAN } else { maximum(a, b) })
        }
        "min" => (2, |[a, b, _]| minimum(a, b)),
        "max" => (2, |[a, b, _]| maximum(a, b)),
        "rcp" => (1, |[a, ..]| 1.0 / a),
        "sqrt" => (1, |[a, ..]| a.sqrt()),
        "rsqrt" => (1, |[a, ..]| 1.0 / a.sqrt()),
        "ex2" => (1, |[a, ..]| a.exp2()),
        "lg2" => (1, |[a, ..]| a.log2()),
        "sin" => (1, |[a, ..]| a.sin()),
        "cos" => (1, |[a, ..]| a.cos()),
        "tanh" => (1, |[a, ..]| a.tanh()),
        _ => return None,
    };
    if format == Float::F64 && finish.rounding != Rounding::NearestEven {
        return None;
    }
    op.on_bits(count, move |sources| {
        let part = |shift: u32| {
            finish.write(format, f(from_fn(|i| finish.read(format, sources[i] >> shift)))) << shift
        };
        if paired { part(0) | part(width) } else { part(0) }
    })
}
