//! How HIP spells each operation: AMD's builtins, as text for [`super::native`].

use super::mma::{Family, Mma};
use lowbit_formats::Format;

/// AMD names a format by its field widths. The chip decides between OCP and FNUZ.
fn type_name(format: Format) -> &'static str {
    match format.to_ocp() {
        Format::E4M3 => "fp8",
        Format::E5M2 => "bf8",
        Format::E2M3 => "fp6",
        Format::E3M2 => "bf6",
        Format::E2M1 => "fp4",
        Format::BF16 => "bf16",
        _ => "f16",
    }
}

fn vector(element: &str, len: usize) -> String {
    format!("{element} __attribute__((ext_vector_type({len})))")
}

/// `@first@` and the operands after it, `count` in all.
fn operands(first: usize, count: usize) -> String {
    (first..first + count).map(|i| format!("@{i}@")).collect::<Vec<_>>().join(", ")
}

/// The first `len` elements of the C++ vector `d`, as a CubeCL `Vector`.
fn result(element: &str, len: usize) -> String {
    let lanes: Vec<_> = (0..len).map(|i| format!("d[{i}]")).collect();
    format!("return {element}_{len}{{{}}};", lanes.join(", "))
}

/// The name of the conversion from f32.
pub(super) fn narrowing(format: Format) -> String {
    let name = type_name(format);
    match format.bits() {
        4 => format!("cvt_scalef32_pk_{name}_f32"),
        6 => format!("cvt_scalef32_2xpk16_{name}_f32"),
        8 => format!("cvt_pk_{name}_f32"),
        _ => format!("cvt_{name}_f32"),
    }
}

/// Two to the power `@0@`, by one instruction.
pub(super) const EXP2: &str = "__builtin_amdgcn_exp2f(@0@)";

/// The middle one of `@0@`, `max` and `-max`. A NaN comes out finite.
pub(super) fn clamp(max: f32) -> String {
    format!("__builtin_amdgcn_fmed3f(@0@, {max:?}f, -{max:?}f)")
}

/// Two f32 values as a pair of codes, the first in the low bits. Overflow does not saturate.
pub(super) fn encode_pair(format: Format) -> String {
    match format.bits() {
        4 => format!("__builtin_amdgcn_{}(0, @0@, @1@, 1.0f, 0)", narrowing(format)),
        8 => format!("__builtin_amdgcn_{}(@0@, @1@, 0, false)", narrowing(format)),
        // Without the empty `asm`, LLVM fuses an earlier product with the narrowing, into an `fma`
        // that adds 0. That turns -0 into 0.
        _ => format!(
            "[&] {{ typedef {} H; float a = @0@, b = @1@; asm(\"\" : \"+v\"(a), \"+v\"(b)); \
             return __builtin_bit_cast(uint32_t, H{{(_Float16)a, (_Float16)b}}); }}()",
            vector("_Float16", 2),
        ),
    }
}

/// Pair number `index` of a word, as a `Vector` of two f32 values.
pub(super) fn decode_pair(format: Format, index: usize) -> String {
    let name = type_name(format);
    let pair = match format.bits() {
        4 => format!("__builtin_amdgcn_cvt_scalef32_pk_f32_{name}(@0@, 1.0f, {index})"),
        8 => format!("__builtin_amdgcn_cvt_pk_f32_{name}(@0@, {})", index == 1),
        _ => "__builtin_bit_cast(H, @0@)".to_owned(),
    };
    format!(
        "[&] {{ typedef {} H; auto d = {pair}; {} }}()",
        vector("_Float16", 2),
        result("float", 2)
    )
}

/// Keeps sources alive until the result `d` exists. The FP6 conversions take several passes, so their
/// result must not share registers with a source, and LLVM does not know that.
fn outliving(sources: &[&str]) -> String {
    let sources: Vec<_> = sources.iter().map(|name| format!("\"v\"({name})")).collect();
    format!("asm(\"\" : \"+v\"(d) : {});", sources.join(", "))
}

/// Sixteen f32 values as three words of FP6, in a `Vector` of four. The instruction interleaves
/// two sources of sixteen, so each gets every other value and is half used.
pub(super) fn encode_sixes(format: Format) -> String {
    let source = |first: usize| {
        (0..8).map(|i| format!("@{}@", first + 2 * i)).collect::<Vec<_>>().join(", ")
    };
    format!(
        "[&] {{ typedef {} V; V a{{{}}}, b{{{}}}; auto d = __builtin_amdgcn_{}(a, b, 1.0f); {} {} }}()",
        vector("float", 16),
        source(0),
        source(1),
        narrowing(format),
        outliving(&["a", "b"]),
        result("uint32_t", 4),
    )
}

/// Three words of FP6 as a `Vector` of sixteen f32 values.
pub(super) fn decode_sixes(format: Format) -> String {
    format!(
        "[&] {{ typedef {} V; V a{{{}}}; auto d = __builtin_amdgcn_cvt_scalef32_pk32_f32_{}(a, 1.0f); {} {} }}()",
        vector("uint32_t", 6),
        operands(0, 3),
        type_name(format),
        outliving(&["a"]),
        result("float", 16),
    )
}

/// The name of a matrix instruction. Weights are its A operand.
pub(super) fn mma_name(mma: Mma) -> String {
    let (a, b, depth) = (type_name(mma.w), type_name(mma.x), mma.depth());
    match (mma.family, mma.x) {
        (Family::Mfma, Format::F16) => format!("mfma_f32_16x16x{depth}f16"),
        (Family::Mfma, Format::BF16) => format!("mfma_f32_16x16x{depth}bf16_1k"),
        (Family::Mfma, _) => format!("mfma_f32_16x16x{depth}_{a}_{b}"),
        (_, Format::F16 | Format::BF16) => format!("wmma_f32_16x16x{depth}_{a}"),
        _ => format!("wmma_f32_16x16x{depth}_{a}_{b}"),
    }
}

/// A matrix instruction on the registers of A, B and C, giving D as a `Vector`.
pub(super) fn mma(mma: Mma) -> String {
    let (words, sums) = (mma.row_registers(), mma.sums());
    let operand = match (mma.family, mma.x) {
        (_, Format::F16) => vector("_Float16", 2 * words),
        (_, Format::BF16) => vector("short", 2 * words),
        (Family::Mfma, _) => "long long".to_owned(),
        _ => vector("int", words),
    };
    let (suffix, modifiers) =
        if mma.family == Family::Mfma { ("", ", 0, 0, 0") } else { ("_w32_gfx12", "") };
    format!(
        "[&] {{ typedef {} W; typedef {operand} T; typedef {} C; C d = __builtin_amdgcn_{}{suffix}(\
         __builtin_bit_cast(T, W{{{}}}), __builtin_bit_cast(T, W{{{}}}), C{{{}}}{modifiers}); {} }}()",
        vector("uint32_t", words),
        vector("float", sums),
        mma_name(mma),
        operands(0, words),
        operands(words, words),
        operands(2 * words, sums),
        result("float", sums),
    )
}
