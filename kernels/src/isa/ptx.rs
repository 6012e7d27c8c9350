//! How CUDA spells each operation: inline PTX, as text for [`super::native`].

use super::barrier::Signal;
use super::mma::Mma;
use super::wgmma::{DESCRIPTOR_HIGH, Registers, STEP_BYTES, STEPS, Wgmma};
use lowbit_formats::{Format, PtxType};

fn ptx_type(format: Format) -> PtxType {
    PtxType::of(format).expect("a CUDA target offers only formats that PTX names")
}

/// The suffix of two packed values, such as `.e4m3x2`.
fn pair_type(format: Format) -> String {
    match ptx_type(format) {
        PtxType::F16 => PtxType::F16x2.as_ptx_str().to_owned(),
        PtxType::BF16 => PtxType::BF16x2.as_ptx_str().to_owned(),
        narrow => format!("{}x2", narrow.as_ptx_str()),
    }
}

/// The register that holds a pair. FP6 takes a byte for each value.
fn pair_register(format: Format) -> PtxType {
    match ptx_type(format).bit_width() {
        4 => PtxType::B8,
        16 => PtxType::B32,
        _ => PtxType::B16,
    }
}

/// The instruction that moves bits between a word and a narrower register.
fn resize(to: PtxType, from: PtxType) -> String {
    format!("cvt.u{}.u{}", to.bit_width(), from.bit_width())
}

/// An expression that runs `body`, with its result in `%0` and its inputs from `%1` on.
fn expression(result: PtxType, body: &str, inputs: &[PtxType]) -> String {
    let constraint = |ty| if ty == PtxType::F32 { 'f' } else { 'r' };
    let inputs = inputs.iter().enumerate().map(|(i, &ty)| format!("\"{}\"(@{i}@)", constraint(ty)));
    format!(
        "[&] {{ {} d; asm(\"{body}\" : \"={}\"(d) : {}); return d; }}()",
        if result == PtxType::F32 { "float" } else { "uint32_t" },
        constraint(result),
        inputs.collect::<Vec<_>>().join(", "),
    )
}

/// The name of the conversion from two f32 values.
pub(super) fn narrowing(format: Format, saturate: bool) -> String {
    let saturate = if saturate { ".satfinite" } else { "" };
    format!("cvt.rn{saturate}{}{}", pair_type(format), PtxType::F32.as_ptx_str())
}

/// Two f32 values as a pair of codes, the first in the low bits.
pub(super) fn encode_pair(format: Format, saturate: bool) -> String {
    let register = pair_register(format);
    let body = format!(
        "{{ .reg {} t; {} t, %2, %1; {} %0, t; }}",
        register.reg_type().as_ptx_str(),
        narrowing(format, saturate),
        resize(PtxType::B32, register),
    );
    expression(PtxType::B32, &body, &[PtxType::F32; 2])
}

/// The pair of codes in a word's low bits as two f16 values.
pub(super) fn widen_pair(format: Format) -> String {
    let register = pair_register(format);
    let body = format!(
        "{{ .reg {} t; {} t, %1; cvt.rn{}{} %0, t; }}",
        register.reg_type().as_ptx_str(),
        resize(register, PtxType::B32),
        PtxType::F16x2.as_ptx_str(),
        pair_type(format),
    );
    expression(PtxType::B32, &body, &[PtxType::B32])
}

/// The pair of FP8 codes in a word's top half as two f16 values. The instruction can read either half.
pub(super) fn widen_top_pair(format: Format) -> String {
    let body = format!(
        "{{ .reg .b16 h<2>; mov.b32 {{h0, h1}}, %1; cvt.rn{}{} %0, h1; }}",
        PtxType::F16x2.as_ptx_str(),
        pair_type(format),
    );
    expression(PtxType::B32, &body, &[PtxType::B32])
}

/// One of a word's two f16 values as an f32.
pub(super) fn decode_half(index: usize) -> String {
    let (half, single) = (PtxType::F16, PtxType::F32.as_ptx_str());
    let body = format!(
        "{{ .reg {} h<2>; mov.b32 {{h0, h1}}, %1; cvt{single}{} %0, h{index}; }}",
        half.reg_type().as_ptx_str(),
        half.as_ptx_str(),
    );
    expression(PtxType::F32, &body, &[PtxType::B32])
}

/// The larger of `@0@` and the magnitude of `@1@`, or a positive NaN if either is NaN.
pub(super) fn larger_magnitude() -> String {
    let ty = PtxType::F32.as_ptx_str();
    let body = format!("{{ .reg {ty} t; abs{ty} t, %2; max.NaN{ty} %0, %1, t; }}");
    expression(PtxType::F32, &body, &[PtxType::F32; 2])
}

/// Two to the power `@0@`, by one instruction.
pub(super) fn exp2() -> String {
    let body = format!("ex2.approx.ftz{} %0, %1;", PtxType::F32.as_ptx_str());
    expression(PtxType::F32, &body, &[PtxType::F32])
}

/// The low halves (0) or the top halves (1) of two words, the first's in the low bits.
pub(super) fn halves(half: usize) -> String {
    let body =
        format!("prmt{} %0, %1, %2, {};", PtxType::B32.as_ptx_str(), ["0x5410", "0x7632"][half]);
    expression(PtxType::B32, &body, &[PtxType::B32; 2])
}

/// One byte of a word.
pub(super) fn byte(index: usize) -> String {
    let body = format!("prmt{} %0, %1, 0, 0x444{index};", PtxType::B32.as_ptx_str());
    expression(PtxType::B32, &body, &[PtxType::B32])
}

/// The products of two pairs of bf16. Before Hopper there is only the fused form, so -0 is added.
pub(super) fn multiply_bf16_pairs() -> String {
    let (pair, register) = (PtxType::BF16x2.as_ptx_str(), PtxType::BF16x2.reg_type().as_ptx_str());
    let body = format!(
        "{{ .reg {register} z; mov{register} z, 0x80008000; fma.rn{pair} %0, %1, %2, z; }}"
    );
    expression(PtxType::B32, &body, &[PtxType::B32; 2])
}

/// The name of a matrix instruction. Weights are its A operand.
pub(super) fn mma_name(mma: Mma) -> String {
    let [x, w, sum] = [ptx_type(mma.x), ptx_type(mma.w), PtxType::F32].map(PtxType::as_ptx_str);
    format!("mma.sync.aligned.m16n8k{}.row.col{sum}{w}{x}{sum}", mma.depth())
}

/// A matrix instruction on four A registers, two of B and four of C, giving D as a `Vector`.
pub(super) fn mma(mma: Mma) -> String {
    format!(
        "[&] {{ float_4 d; asm volatile(\"{} {{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%10, %11, %12, %13}};\" \
         : \"=f\"(d.i_0), \"=f\"(d.i_1), \"=f\"(d.i_2), \"=f\"(d.i_3) \
         : \"r\"(@0@), \"r\"(@1@), \"r\"(@2@), \"r\"(@3@), \"r\"(@4@), \"r\"(@5@), \
         \"f\"(@6@), \"f\"(@7@), \"f\"(@8@), \"f\"(@9@)); return d; }}()",
        mma_name(mma),
    )
}

/// Starts copying `@2@` bytes from global `@1@` to shared `@0@`, and zeroes the rest of 16.
pub(super) const COPY: &str = "asm volatile(\"cp.async.cg.shared.global [%0], [%1], 16, %2;\" \
    :: \"r\"((uint32_t)__cvta_generic_to_shared(@0@)), \"l\"(__cvta_generic_to_global(@1@)), \"r\"(@2@) : \"memory\");";

/// Closes a group of copies.
pub(super) const COMMIT: &str = "asm volatile(\"cp.async.commit_group;\" ::: \"memory\");";

/// Waits until at most `pending` groups of this unit's copies are in flight.
pub(super) fn wait(pending: usize) -> String {
    format!("asm volatile(\"cp.async.wait_group {pending};\" ::: \"memory\");")
}

/// The address in shared memory of the pointer `@0@`.
pub(super) const SHARED_ADDRESS: &str = "(uint32_t)__cvta_generic_to_shared(@0@)";

/// Starts copying the tile of map `@0@` at column `@3@` and row `@4@` to `@1@`, for barrier `@2@`.
pub(super) const COPY_TILE: &str = "asm volatile(\"cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes \
    [%0], [%1, {%3, %4}], [%2];\" :: \"r\"(@1@), \"l\"(&@0@), \"r\"(@2@), \"r\"(@3@), \"r\"(@4@) : \"memory\");";

/// Signals the barrier at `@0@`, with the number `@1@`.
pub(super) fn signal(signal: Signal) -> String {
    let body = match signal {
        Signal::Init => "mbarrier.init.shared::cta.b64 [%0], %1; fence.proxy.async.shared::cta;",
        Signal::ArriveExpecting => "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;",
        Signal::Arrive => "mbarrier.arrive.shared::cta.b64 _, [%0], %1;",
    };
    format!("asm volatile(\"{body}\" :: \"r\"(@0@), \"r\"(@1@) : \"memory\");")
}

/// 1 if the phase of parity `@1@` of the barrier at `@0@` completes within one attempt, and else 0.
pub(super) const TRY_WAIT: &str = "[&] { uint32_t d; asm volatile(\"{ .reg .pred p; \
    mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }\" \
    : \"=r\"(d) : \"r\"(@0@), \"r\"(@1@) : \"memory\"); return d; }()";

/// The multiprocessor's count of cycles.
pub(super) const CLOCK: &str =
    "[] { uint32_t d; asm volatile(\"mov.u32 %0, %%clock;\" : \"=r\"(d)); return d; }()";

/// Stops the kernel with an error.
pub(super) const TRAP: &str = "asm volatile(\"trap;\");";

/// A barrier for some units. Number 0 is the whole cube's.
pub(super) fn sync_units(units: usize) -> String {
    format!("asm volatile(\"bar.sync 1, {units};\" ::: \"memory\");")
}

/// `@0@` of the lane whose number differs by the bits `@1@`. The full mask makes the warp meet first.
/// CubeCL's own shuffle takes whichever lanes happen to be there, which after a branch may not be all.
pub(super) const SHUFFLE_XOR: &str = "__shfl_xor_sync(0xFFFFFFFFu, @0@, @1@)";

/// `setmaxnreg` is ignored unless the launch bounds name a number of cubes, which CubeCL's do not.
pub(super) const ONE_CUBE_AT_A_TIME: &str =
    "#undef __launch_bounds__\n#define __launch_bounds__(n) __attribute__((launch_bounds(n, 1)))";

/// Changes a warpgroup's registers.
pub(super) fn set_registers(change: Registers) -> String {
    let (way, count) = match change {
        Registers::Keep(count) => ("dec", count),
        Registers::Claim(count) => ("inc", count),
    };
    format!(
        "asm volatile(\"setmaxnreg.{way}.sync.aligned{} {count};\");",
        PtxType::U32.as_ptx_str()
    )
}

/// The name of a warpgroup product.
pub(super) fn wgmma_name(wgmma: Wgmma) -> String {
    let [a, b, sum] = [ptx_type(wgmma.a), ptx_type(wgmma.b), PtxType::F32].map(PtxType::as_ptx_str);
    format!("wgmma.mma_async.sync.aligned.m64n{}k{}{sum}{a}{b}", wgmma.n, wgmma.depth() / STEPS)
}

/// The products of a whole row into the array `@0@`. `@1@` describes B, and the operands after it
/// are A. It is one statement, from fence to wait, so the compiler cannot touch a register while
/// the tensor cores own it.
pub(super) fn wgmma(wgmma: Wgmma, accumulate: bool) -> String {
    let list = |items: Vec<String>| items.join(", ");
    let sums = list((0..wgmma.outputs()).map(|i| format!("%{i}")).collect());
    let mut inputs = Vec::new();
    let mut input = |text: String| {
        inputs.push(text);
        format!("%{}", wgmma.outputs() + inputs.len() - 1)
    };
    let mut body = String::from("wgmma.fence.sync.aligned;");
    for step in 0..STEPS {
        let descriptor = |low: usize| {
            format!(
                "\"l\"((uint64_t){DESCRIPTOR_HIGH:#x} << 32 | (@{low}@ + {}))",
                step * STEP_BYTES / 16
            )
        };
        let (a, transpose) = if wgmma.is_fp8() {
            (input(descriptor(2)), "")
        } else {
            (
                format!(
                    "{{{}}}",
                    list((0..4).map(|i| input(format!("\"r\"(@{}@)", 2 + 4 * step + i))).collect())
                ),
                ", 0",
            )
        };
        let (b, keep) = (input(descriptor(1)), u8::from(accumulate || step > 0));
        body += &format!(" {} {{{sums}}}, {a}, {b}, {keep}, 1, 1{transpose};", wgmma_name(wgmma));
    }
    let outputs = list((0..wgmma.outputs()).map(|i| format!("\"+f\"(@0@[{i}])")).collect());
    format!(
        "asm volatile(\"{body} wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;\" : {outputs} : {} : \"memory\");",
        list(inputs)
    )
}
