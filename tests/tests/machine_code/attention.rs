//! Attention: each chip's best instruction, and no spills.

use crate::{compile, expect};
use lowbit::{Attention, DType, Device, Spec, Target};
use lowbit_tests::MachineCode;

/// Attention's main kernel over a paged cache, whose type or scheme is named. `compile` refuses spills.
fn attention(target: Target, cache: &str, queries: usize, head_size: usize) -> MachineCode {
    let prepare = |device: &Device| {
        let shape = [256, 8, 16, head_size];
        let spec = match cache.parse::<DType>() {
            Ok(dtype) => Spec::new(dtype, shape),
            Err(_) => Spec::quantized(cache.parse()?, shape),
        };
        let dtype = if cache == "f16" { DType::F16 } else { DType::BF16 };
        Ok((
            device.zeros(dtype, [1, 32, queries, head_size])?,
            device.allocate(&spec?)?,
            [device.zeros(DType::U32, [1])?, device.zeros(DType::U32, [1, 256])?],
        ))
    };
    let mut codes = compile(target, prepare, |(q, cache, [lengths, table])| {
        Attention::new(q, cache, cache).causal().lengths(lengths).pages(table).run()
    });
    codes.remove(0)
}

#[test]
fn attention_uses_the_best_instruction_of_each_chip() {
    let cases = [
        (Target::SM_90A, "fp8-row", 1, 128, "HMMA.16816.F32.BF16"),
        (Target::SM_75, "mxfp4", 512, 32, "FFMA"),
        (Target::GFX942, "f16", 512, 80, "v_mfma_f32_16x16x16_f16"),
        (Target::GFX1201, "nvfp4", 1, 64, "v_wmma_f32_16x16x16_bf16"),
    ];
    for (target, cache, queries, head_size, instruction) in cases {
        expect(&attention(target, cache, queries, head_size), &[instruction], (target, cache));
    }
}

#[test]
#[ignore = "takes minutes: `scripts/sweep registers` runs it"]
fn attention_never_spills() {
    let mut spilling = Vec::new();
    for target in [Target::SM_90A, Target::SM_75, Target::GFX942, Target::GFX1201] {
        for (cache, head_size) in [
            ("fp8-row", 128),
            ("fp8-tensor", 256),
            ("mxfp4", 128),
            ("nvfp4", 256),
            ("bf16", 128),
            ("mxfp8", 96),
        ] {
            for queries in [1, 512] {
                match std::panic::catch_unwind(|| attention(target, cache, queries, head_size)) {
                    Ok(code) => println!(
                        "{target} {cache} {head_size} {queries}: {} registers",
                        code.registers
                    ),
                    Err(_) => spilling.push((target.name(), cache, head_size, queries)),
                }
            }
        }
    }
    assert_eq!(spilling, []);
}
