//! The emitted source, through the vendors' real compilers: the expected instructions, no spills.

mod attention;

use lowbit::{DType, Device, Matmul, Operand, Quantize, Scheme, Target, Tensor};
use lowbit_tests::MachineCode;

const SIDE: usize = 8192;

/// The machine code of each kernel that `work` launches on what `prepare` made.
fn compile<T, U>(
    target: Target,
    prepare: impl FnOnce(&Device) -> lowbit::Result<T>,
    work: impl FnOnce(&T) -> lowbit::Result<U>,
) -> Vec<MachineCode> {
    let device = Device::offline(target);
    let prepared = prepare(&device).unwrap();
    device.take_sources();
    work(&prepared).unwrap();
    let compile = |source: &lowbit::KernelSource| {
        let code = MachineCode::compile(&source.text, target);
        assert_eq!(code.spilled, 0, "{} spills on {target}", source.name);
        code
    };
    device.take_sources().iter().map(compile).collect()
}

fn square(dtype: DType) -> impl Fn(&Device) -> lowbit::Result<Tensor> {
    move |device| device.zeros(dtype, [SIDE, SIDE])
}

#[track_caller]
fn expect(code: &MachineCode, instructions: &[&str], context: impl std::fmt::Debug) {
    for instruction in instructions {
        assert!(code.count(instruction) > 0, "no {instruction} in {context:?}");
    }
}

#[test]
fn casts_use_each_chips_conversions() {
    use DType::*;
    let cases = [
        (Target::SM_89, E4M3, "F2FP.SATFINITE.E4M3.F32", "F2FP.F16.E4M3"),
        (Target::SM_90A, E5M2, "F2FP.SATFINITE.E5M2.F32", "F2FP.F16.E5M2"),
        (Target::SM_80, F16, "F2FP", "HADD2.F32"),
        (Target::SM_120A, E2M1, "F2FP.SATFINITE.E2M1.F32", "F2FP.F16.E2M1"),
        (Target::SM_120A, E2M3, "F2FP.SATFINITE.E2M3.F32", "F2FP.F16.E2M3"),
        (Target::SM_120A, E3M2, "F2FP.SATFINITE.E3M2.F32", "F2FP.F16.E3M2"),
        (Target::GFX942, E4M3Fnuz, "v_cvt_pk_fp8_f32", "v_cvt_pk_f32_fp8"),
        (Target::GFX942, E5M2Fnuz, "v_cvt_pk_bf8_f32", "v_cvt_pk_f32_bf8"),
        (Target::GFX942, F16, "v_cvt_f16_f32", "v_cvt_f32_f16"),
        (Target::GFX1201, E4M3, "v_cvt_pk_fp8_f32", "v_cvt_pk_f32_fp8"),
        (Target::GFX1201, E5M2, "v_cvt_pk_bf8_f32", "v_cvt_pk_f32_bf8"),
        (Target::GFX950, E4M3, "v_cvt_pk_fp8_f32", "v_cvt_pk_f32_fp8"),
        (Target::GFX950, E2M1, "v_cvt_scalef32_pk_fp4_f32", "v_cvt_scalef32_pk_f32_fp4"),
        (Target::GFX950, E2M3, "v_cvt_scalef32_2xpk16_fp6_f32", "v_cvt_scalef32_pk32_f32_fp6"),
        (Target::GFX950, E3M2, "v_cvt_scalef32_2xpk16_bf6_f32", "v_cvt_scalef32_pk32_f32_bf6"),
    ];
    for (target, dtype, narrowing, widening) in cases {
        let codes = compile(target, square(F32), |values| values.cast(dtype)?.cast(F32));
        expect(&codes[0], &[narrowing], (target, dtype));
        expect(&codes[1], &[widening], (target, dtype));
    }
}

#[test]
fn the_other_kind_of_fp8_never_meets_a_chips_conversions() {
    let cases = [
        (Target::SM_89, DType::E4M3Fnuz, "E4M3"),
        (Target::GFX942, DType::E4M3, "fp8"),
        (Target::GFX1201, DType::E5M2Fnuz, "bf8"),
    ];
    for (target, dtype, name) in cases {
        let codes =
            compile(target, square(DType::F32), |values| values.cast(dtype)?.cast(DType::F32));
        assert!(codes.iter().all(|code| code.count(name) == 0), "{dtype} on {target}");
    }
}

/// An `fma` that adds 0 would turn -0 into 0.
#[test]
fn amds_narrowing_to_f16_is_never_fused_with_a_product() {
    for target in [Target::GFX942, Target::GFX1201] {
        for from in [DType::E2M1, DType::E2M3, DType::E3M2] {
            let code = &compile(target, square(from), |codes| codes.cast(DType::F16))[0];
            assert_eq!(code.count("v_fma_mix"), 0, "{from} on {target}");
        }
    }
}

#[test]
fn gfx950s_fp6_conversions_never_write_over_a_source() {
    let registers = |operand: &str| {
        let (first, last) = operand.split_once("v[")?.1.trim_end_matches(']').split_once(':')?;
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    let codes = compile(Target::GFX950, square(DType::F32), |values| {
        values.quantize(Scheme::MXFP6)?;
        values.cast(DType::E2M3)?.cast(DType::F32)
    });
    for code in codes {
        let conversions: Vec<_> = code
            .instructions
            .iter()
            .filter(|it| it.contains("f6_") || it.contains("fp6"))
            .collect();
        assert!(!conversions.is_empty());
        for instruction in conversions {
            let operands: Vec<_> = instruction.split(',').filter_map(registers).collect();
            let (result, sources) = operands.split_first().unwrap();
            let apart = |it: &std::ops::RangeInclusive<usize>| {
                it.end() < result.start() || result.end() < it.start()
            };
            assert!(!sources.is_empty() && sources.iter().all(apart), "{instruction}");
        }
    }
}

#[test]
fn nvidias_shuffles_name_every_lane() {
    let device = Device::offline(Target::SM_89);
    device.zeros(DType::F32, [1000, 1001]).unwrap().quantize(Scheme::FP8_ROW).unwrap();
    let text = &device.take_sources()[0].text;
    assert!(text.contains("__shfl_xor_sync(0xFFFFFFFFu") && !text.contains("__activemask"));
}

/// The product's kernel, for activations that are a type's or a scheme's name.
fn product(target: Target, m: usize, x: &str, w: Scheme) -> MachineCode {
    let prepare = |device: &Device| {
        let plain = device.zeros(x.parse().unwrap_or(DType::BF16), [m, SIDE])?;
        let quantized = x
            .parse()
            .ok()
            .map(|scheme: Scheme| plain.quantize(scheme.with_element(w.element())?))
            .transpose()?;
        Ok((plain, quantized, square(DType::BF16)(device)?.quantize(w)?))
    };
    let mut codes = compile(target, prepare, |(plain, quantized, w)| {
        Matmul::new(quantized.as_ref().map_or(plain.into(), Operand::from), w)
            .output(DType::BF16)
            .run()
    });
    codes.remove(0)
}

fn row(element: DType) -> Scheme {
    Scheme::FP8_ROW.with_element(element).unwrap()
}

#[test]
fn nvidias_products_use_tensor_cores_and_an_asynchronous_pipeline() {
    let cases = [
        (Target::SM_89, SIDE, "fp8-row", row(DType::E4M3), "QMMA.16832.F32.E4M3.E4M3"),
        (Target::SM_89, SIDE, "e5m2", row(DType::E4M3), "QMMA.16832.F32.E4M3.E5M2"),
        (Target::SM_89, 64, "e4m3", row(DType::E5M2), "QMMA.16832.F32.E5M2.E4M3"),
        (Target::SM_89, SIDE, "fp8-group", Scheme::FP8_BLOCK, "QMMA.16832.F32.E4M3.E4M3"),
        (Target::SM_89, SIDE, "e4m3fnuz", row(DType::E4M3Fnuz), "HMMA.16816.F32"),
        (Target::SM_89, SIDE, "f32", Scheme::FP8_ROW, "HMMA.16816.F32.BF16"),
        (Target::SM_120A, SIDE, "fp8-row", row(DType::E5M2), "QMMA.16832.F32.E5M2.E5M2"),
        (Target::SM_80, SIDE, "fp8-row", Scheme::FP8_ROW, "HMMA.16816.F32"),
        (Target::SM_80, SIDE, "f16", Scheme::MXFP6, "HMMA.16816.F32.BF16"),
        (Target::SM_90A, 32, "fp8-row", Scheme::FP8_ROW, "HMMA.16816.F32"),
        (Target::SM_90A, SIDE, "fp8-group", Scheme::FP8_GROUP, "HMMA.16816.F32"),
        (Target::SM_90A, SIDE, "mxfp4", Scheme::MXFP4, "HMMA.16816.F32.BF16"),
        (Target::SM_90A, 1, "bf16", Scheme::FP8_ROW, "HMMA.16816.F32.BF16"),
        (Target::SM_90A, 16, "bf16", Scheme::NVFP4, "HMMA.16816.F32.BF16"),
        (Target::SM_90A, 32, "f32", Scheme::MXFP6, "HMMA.16816.F32.BF16"),
    ];
    for (target, m, x, w, instruction) in cases {
        expect(&product(target, m, x, w), &[instruction, "LDGSTS"], (target.name(), m, x, w));
    }
}

#[test]
fn hoppers_warp_specialised_products_use_warpgroups_and_the_copy_engine() {
    type Options = for<'a> fn(Matmul<'a>, &'a Tensor) -> Matmul<'a>;
    let (plain, fast, grouped): (Options, Options, Options) = (
        |matmul, _| matmul,
        |matmul, _| matmul.fast_accumulation(),
        |matmul, sizes| matmul.groups(sizes),
    );
    let cases = [
        (Some(Scheme::FP8_TENSOR), Scheme::FP8_TENSOR, plain, "QGMMA.64x128x32.F32.E4M3.E4M3"),
        (Some(row(DType::E5M2)), Scheme::FP8_ROW, plain, "QGMMA.64x128x32.F32.E5M2.E4M3"),
        (Some(Scheme::FP8_ROW), Scheme::FP8_ROW, fast, "QGMMA.64x256x32.F32.E4M3.E4M3"),
        (Some(Scheme::FP8_GROUP), Scheme::FP8_BLOCK, plain, "QGMMA.64x128x32.F32.E4M3.E4M3"),
        (Some(Scheme::FP8_GROUP), Scheme::FP8_BLOCK, grouped, "QGMMA.64x128x32.F32.E4M3.E4M3"),
        (None, Scheme::MXFP4, plain, "HGMMA.64x256x16.F32.BF16"),
        (None, Scheme::MXFP6, plain, "HGMMA.64x256x16.F32.BF16"),
        (None, Scheme::NVFP4, grouped, "HGMMA.64x256x16.F32.BF16"),
    ];
    for (x_scheme, scheme, options, instruction) in cases {
        let prepare = |device: &Device| {
            let x = square(DType::BF16)(device)?;
            let w = device.zeros(DType::BF16, [4, SIDE, SIDE])?.quantize(scheme)?;
            Ok((
                x_scheme.map(|scheme| x.quantize(scheme)).transpose()?,
                x,
                w,
                device.zeros(DType::U32, [4])?,
            ))
        };
        let codes = compile(Target::SM_90A, prepare, |(quantized, x, w, sizes)| {
            options(
                Matmul::new(quantized.as_ref().map_or(x.into(), Operand::from), w)
                    .output(DType::BF16),
                sizes,
            )
            .run()
        });
        expect(
            &codes[0],
            &[instruction, "UTMALDG.2D", "USETMAXREG.TRY_ALLOC", "USETMAXREG.DEALLOC", "BPT.TRAP"],
            scheme.to_string(),
        );
        // With fewer registers at launch, the consumers would wait for theirs for ever.
        assert_eq!((codes[0].registers, codes[0].count("WARPGROUP.DEPBAR")), (168, 1), "{scheme}");
    }
}

#[test]
fn amds_products_use_matrix_cores() {
    let cases = [
        (Target::GFX942, SIDE, "fp8-row", row(DType::E4M3Fnuz), "v_mfma_f32_16x16x32_fp8_fp8"),
        (Target::GFX942, SIDE, "e5m2fnuz", row(DType::E4M3Fnuz), "v_mfma_f32_16x16x32_fp8_bf8"),
        (Target::GFX942, SIDE, "e4m3", row(DType::E5M2), "v_mfma_f32_16x16x32_bf8_fp8"),
        (Target::GFX942, SIDE, "fp8-group", Scheme::FP8_BLOCK, "v_mfma_f32_16x16x32_fp8_fp8"),
        (Target::GFX942, 1, "bf16", Scheme::MXFP4, "v_mfma_f32_16x16x16_bf16"),
        (Target::GFX942, 64, "f16", row(DType::E4M3Fnuz), "v_mfma_f32_16x16x16_f16"),
        (Target::GFX950, SIDE, "fp8-row", row(DType::E5M2), "v_mfma_f32_16x16x32_bf8_bf8"),
        (Target::GFX1201, SIDE, "fp8-row", Scheme::FP8_ROW, "v_wmma_f32_16x16x16_fp8_fp8"),
        (Target::GFX1201, SIDE, "e4m3", row(DType::E5M2), "v_wmma_f32_16x16x16_bf8_fp8"),
        (Target::GFX1201, SIDE, "bf16", Scheme::NVFP4, "v_wmma_f32_16x16x16_bf16"),
        (Target::GFX1201, 16, "f16", Scheme::FP8_ROW, "v_wmma_f32_16x16x16_f16"),
    ];
    for (target, m, x, w, instruction) in cases {
        expect(&product(target, m, x, w), &[instruction], (target.name(), m, x, w));
    }
}

#[test]
fn chips_with_no_matrix_instruction_compile_the_software_kernels() {
    for (target, fma) in [(Target::SM_75, "FFMA"), (Target::GFX1100, "fma")] {
        for m in [1, SIDE] {
            expect(&product(target, m, "bf16", Scheme::MXFP4), &[fma], (target.name(), m));
        }
    }
}

#[test]
fn every_way_to_quantize_compiles() {
    for target in [Target::SM_80, Target::GFX942, Target::GFX1201] {
        let codes = compile(
            target,
            |device| device.zeros(DType::F32, [1000, 1001]),
            |values| {
                Quantize::new(values, Scheme::NVFP4).run_both_ways()?;
                Quantize::new(values, Scheme::FP8_TENSOR)
                    .stochastic(1)
                    .run_with_amax()?
                    .0
                    .dequantize(DType::F16)
            },
        );
        assert_eq!(codes.len(), 8, "{target}");
    }
}

/// An H100 SXM's 132 multiprocessors at 1.755 GHz. Each issues 128 operations a clock, and half as
/// many through its integer and logic pipe.
const CLOCKS_A_SECOND: f64 = 132.0 * 1.755e9;
/// 90% of what a copy reaches.
const BYTES_A_SECOND: f64 = 0.9 * 3.0e12;

/// The counts are of the whole listing, so rare paths are charged as if they always ran.
#[test]
fn one_pass_quantize_and_dequantize_fit_an_h100s_issue_rate_at_memory_speed() {
    let elsewhere = [
        "FMUL", "FFMA", "FADD", "HADD2", "IMAD", "MUFU", "LD", "ST", "U", "S2", "BRA", "BAR",
        "EXIT", "BS", "CALL", "RET",
    ];
    for (name, scheme) in Scheme::PRESETS {
        let codes = compile(Target::SM_90A, square(DType::BF16), |values| {
            values.quantize(scheme)?.dequantize(DType::BF16)
        });
        let size = Device::offline(Target::SM_90A)
            .zeros(DType::BF16, [SIDE, SIDE])
            .unwrap()
            .quantize(scheme)
            .unwrap()
            .size_bytes();
        let clocks = CLOCKS_A_SECOND / BYTES_A_SECOND * (2.0 + size as f64 / (SIDE * SIDE) as f64);
        let (dequantize, quantize) = codes.split_last().unwrap();
        let one_pass = (quantize.len() == 1).then(|| ("quantize", &quantize[0], 16));
        for (kernel, code, bits) in one_pass.into_iter().chain([(
            "dequantize",
            dequantize,
            scheme.element().bits() as usize,
        )]) {
            let (wide, loads) = (code.count("LDG.E.128"), code.count("LDG"));
            let scale_loads = if kernel == "quantize" { 0 } else { 5 };
            assert!(
                wide > 0 && loads - wide <= scale_loads,
                "{kernel} {name} has {wide} wide loads of {loads}"
            );
            let values = (wide * 128 / bits) as f64;
            let opcode = |text: &String| {
                text.split(' ').find(|word| !word.starts_with('@')).unwrap_or_default().to_owned()
            };
            let logic = code
                .instructions
                .iter()
                .map(opcode)
                .filter(|opcode| !elsewhere.iter().any(|start| opcode.starts_with(start)));
            let (issued, logic) =
                (code.instructions.len() as f64 / values, logic.count() as f64 / values);
            println!(
                "| {kernel} {name} | {issued:.1} of {:.1} | {logic:.1} of {:.1} |",
                128.0 * clocks,
                64.0 * clocks
            );
            assert!(
                issued <= 128.0 * clocks && logic <= 64.0 * clocks,
                "{kernel} {name}: {issued:.1} and {logic:.1} for each value"
            );
        }
    }
}

#[test]
fn rotating_and_scattering_spill_nothing() {
    let target = Target::SM_90A;
    let rotation = lowbit::Hadamard::new(128).signs(1);
    let fused = |x: &Tensor| Quantize::new(x, Scheme::MXFP8).hadamard(rotation).run();
    let codes = compile(target, square(DType::BF16), fused);
    // One kernel, which exchanges runs between units and writes no rotated copy.
    assert_eq!(codes.len(), 1);
    expect(&codes[0], &["SHFL.BFLY", "F2FP.SATFINITE.E4M3"], "the fused rotation");

    let codes = compile(
        target,
        |device| device.zeros(DType::BF16, [4, 8, 1, 128]),
        |rows| {
            let lengths = rows.device().zeros(DType::U32, [4])?;
            let mut cache =
                lowbit::Quantized::zeros(rows.device(), Scheme::FP8_ROW, [4, 8, 64, 128])?;
            lowbit::ScatterRows::new(rows, &lengths).run(cache.output()?)
        },
    );
    expect(codes.last().unwrap(), &["STG.E.128", "F2FP.SATFINITE.E4M3"], "the scatter");
}
