//! The conformance cases on the host and on every device, and a part of them through each chip's
//! model. `scripts/sweep` runs them all through the models.

use lowbit::{DType, Device, DeviceKind, Matmul, Scheme, Target, TestSettings};
use lowbit_tests::{conform, in_own_process, tool};

fn conform_model(target: Target, parts: &[&str]) {
    in_own_process(&[], || {
        drop(conform(&Device::parse("wgpu").unwrap().modelling(target).unwrap(), parts))
    });
}

#[test]
fn the_host_conforms_and_each_digest_is_pinned() {
    let verdicts = conform(&Device::host(), &[""]);
    let cases = lowbit_conformance::cases();
    let unpinned = cases.iter().zip(verdicts).filter(|(case, _)| case.expected_digest().is_none());
    let lines: String =
        unpinned.filter_map(|(_, it)| Some(format!("{} {}\n", it.digest?, it.name))).collect();
    assert!(lines.is_empty(), "add these to lowbit-conformance's digests.txt:\n{lines}");
}

fn conform_natively(parts: &[&str]) {
    in_own_process(&[], || {
        Device::parse("wgpu").unwrap();
        let devices = Device::all().into_iter().map(Result::unwrap);
        devices
            .filter(|device| device.info().kind != DeviceKind::Host)
            .for_each(|device| drop(conform(&device, parts)));
    });
}

#[test]
fn every_device_converts_natively() {
    conform_natively(&["fault/", "cast/", "quantize/", "rows/", "hadamard/", "limit/"]);
}

/// WGSL has no kernel of its own for tall products, so a few of those cases are enough.
#[test]
fn every_device_multiplies_natively() {
    conform_natively(&["matmul/", "tall/a long K", "tall/more tiles", "tall/ten rows"]);
}

/// Runs `body` on lavapipe 26, which flushes subnormals and has subgroups of 8.
fn on_newer_lavapipe(body: impl FnOnce(Device)) {
    let driver = format!("lavapipe/share/vulkan/icd.d/lvp_icd.{}.json", std::env::consts::ARCH);
    in_own_process(
        &[("VK_ICD_FILENAMES", tool(&driver)), ("LD_LIBRARY_PATH", tool("lavapipe/lib"))],
        || body(Device::parse("wgpu").unwrap()),
    );
}

#[test]
fn every_device_attends_natively() {
    conform_natively(&["attention/"]);
}

#[test]
fn a_driver_that_flushes_subnormals_gives_the_same_bytes() {
    on_newer_lavapipe(|device| {
        // A product is plain float arithmetic, so it shows whether this driver really flushes.
        let tiny = device.tensor(&[f32::MIN_POSITIVE], [1, 1]).unwrap();
        let half = device.tensor(&[0.5f32], [1, 1]).unwrap();
        assert_eq!(
            tiny.matmul(&half).unwrap().to_vec::<f32>().unwrap(),
            [0.0],
            "{}",
            device.info().model
        );
        // Casts between narrow floats and of views meet no subnormal of f32 that these do not.
        let casts = ["every code of", "midpoints", "every bf16", "every e8m0", "cast/stochastic"];
        conform(&device, &casts);
        conform(&device, &["fault/", "quantize/", "matmul/every code", "matmul/one row"]);
        conform(&device, &["decode f16 and e5m2", "prompt gives NaN"]);
        conform(&device, &["hadamard/blocks of 32"]);
    });
}

/// Whether the kernels that `device` takes for a quantization, and for a streamed product whose
/// units share K, shuffle.
fn shuffles(device: &Device) -> lowbit::Result<[bool; 2]> {
    let offline = Device::offline(device.info().target.unwrap());
    let shuffled =
        || offline.take_sources().iter().any(|source| source.text.contains("subgroupShuffleXor"));
    let x = offline.zeros(DType::BF16, [1, 4096])?;
    x.quantize(Scheme::FP8_ROW)?;
    let quantizes = shuffled();
    assert_eq!(Matmul::new(&x, &x).path()?.kernel, "streamed");
    x.matmul(&x)?;
    Ok([quantizes, shuffled()])
}

#[test]
fn reductions_conform_with_webgpus_subgroups() {
    on_newer_lavapipe(|plain| {
        let forced =
            plain.with_test_settings(TestSettings { force_planes: true, ..Default::default() });
        let as_gpu = |device: &Device| device.modelling(Target::WGSL).unwrap();
        assert_eq!([&plain, &forced].map(|device| device.info().plane_width), [1, 8]);
        assert_eq!(shuffles(&as_gpu(&plain)), Ok([false; 2]));
        assert_eq!(shuffles(&as_gpu(&forced)), Ok([true; 2]));
        conform(&as_gpu(&forced), &["quantize/fp8-row a", "quantize/nvfp4 a", "matmul/one row"]);
        conform(&as_gpu(&forced), &["decode mxfp4", "prompt FNUZ"]);
        conform(&forced, &["quantize/fp8-block a"]);
    });
}

/// These are the kernels of real WebGPU adapters, which no simulated chip runs. The products take each
/// scheme on each side, rather than every pair.
#[test]
fn the_kernels_of_a_webgpu_gpu_conform_within_the_default_limits() {
    let operands =
        ["matmul/every code", "matmul/bf16 by", "matmul/fp8-", "matmul/mxfp", "matmul/nvfp4"];
    let shapes = ["matmul/one row", "ragged and empty", "groups of", "alpha", "views 0", "limit/"];
    let others =
        ["fault/", "quantize/fp8-block a", "quantize/fp8-row a", "quantize/nvfp4 a", "into nvfp4"];
    let attention = ["decode nvfp4", "prompt mxfp4"];
    conform_model(Target::WGSL, &[&operands[..], &shapes, &others, &attention].concat());
}

#[test]
fn the_models_of_nvidias_chips_conform() {
    in_own_process(&[], || {
        let model = |target| Device::parse("wgpu").unwrap().modelling(target).unwrap();
        conform(&model(Target::SM_80), &["e4m3 by e4m3 is exact"]);
        conform(
            &model(Target::SM_89),
            &["fault/short", "midpoints of e4m3", "matmul/bf16 by mxfp4"],
        );
        conform(&model(Target::SM_90A), &["tall/fp8-row by fp8-row"]);
        conform(
            &model(Target::SM_120A),
            &["every code of e2m", "midpoints of e2m", "mxfp4 across"],
        );
    });
}

#[test]
fn the_models_of_amds_chips_conform() {
    in_own_process(&[], || {
        let model = |target| Device::parse("wgpu").unwrap().modelling(target).unwrap();
        conform(&model(Target::GFX942), &["fault/FNUZ", "e4m3 by e4m3 is exact"]);
        conform(&model(Target::GFX1201), &["midpoints of e5m2", "matmul/bf16 by nvfp4"]);
    });
}

/// CubeCL's HIP runtime refuses this chip, so only its model can run it.
#[test]
fn the_fp4_and_fp6_conversions_of_gfx950_conform() {
    conform_model(
        Target::GFX950,
        &["of e2m", "of e3m2", "f16 to e2m", "f16 to e3m2", "mxfp4 across", "matmul/bf16 by mxfp"],
    );
}
