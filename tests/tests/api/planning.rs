//! Which kernels a product takes, and how they are launched.

use lowbit::*;
use std::collections::HashSet;

fn path(device: &Device, m: usize, x: DType, w: Scheme) -> Result<MatmulPath> {
    Matmul::new(
        &device.zeros(x, [m, 4096])?,
        &device.zeros(DType::BF16, [4096, 4096])?.quantize(w)?,
    )
    .path()
}

#[test]
fn hoppers_large_products_take_wgmma() -> Result<()> {
    let device = Device::offline(Target::SM_90A);
    let fp8 = path(&device, 4096, DType::E4M3, Scheme::FP8_ROW)?;
    assert_eq!(
        fp8.to_string(),
        "specialised 128x128: wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3"
    );
    assert_eq!(path(&device, 4096, DType::BF16, Scheme::NVFP4)?.tile, (256, 128));
    Ok(())
}

#[test]
fn what_the_fast_kernel_cannot_take_goes_to_one_that_can() -> Result<()> {
    let device = Device::offline(Target::SM_90A);
    for (m, x, w) in [
        (16, DType::BF16, Scheme::MXFP4),
        (4096, DType::F32, Scheme::FP8_ROW),
        (4096, DType::E4M3, Scheme::FP8_GROUP),
    ] {
        assert_eq!(path(&device, m, x, w)?.kernel, "tensor", "{m} rows of {x} by {w}");
    }
    let repeated = device.zeros(DType::E4M3, [1, 256])?.broadcast(&[512, 256])?;
    assert_eq!(Matmul::new(&repeated, &repeated).path()?.kernel, "tensor");
    Ok(())
}

/// Source without its variables' numbers, which CubeCL gives out in no fixed order.
fn unnumbered(source: &str) -> String {
    source.split('v').map(|rest| rest.trim_start_matches(|c: char| c.is_ascii_digit())).collect()
}

#[test]
fn the_kernels_of_a_few_powers_of_two_serve_every_m() -> Result<()> {
    for target in [Target::WGSL, Target::SM_90A] {
        let device = Device::offline(target);
        let weights = device.zeros(DType::BF16, [256, 256])?.quantize(Scheme::FP8_ROW)?;
        let kernels = |rows: &[usize]| -> Result<HashSet<_>> {
            for &m in rows {
                device.zeros(DType::BF16, [m, 256])?.matmul(&weights)?;
            }
            Ok(device.take_sources().iter().map(|source| unnumbered(&source.text)).collect())
        };
        let warm = kernels(&[1, 2, 4, 8, 16, 32, 64, 128, 256])?;
        let later = kernels(&[3, 5, 9, 13, 17, 31, 33, 50, 65, 100, 129, 1000, 4097])?;
        assert!(!later.is_empty() && later.is_subset(&warm), "a new kernel on {target}");
    }
    Ok(())
}

#[test]
fn no_kernel_takes_more_shared_memory_than_its_target_has() -> Result<()> {
    for target in [Target::WGSL, Target::SM_89, Target::SM_90A, Target::GFX942] {
        let device = Device::offline(target);
        let values = device.zeros(DType::F32, [512, 16_384])?;
        for scheme in [Scheme::FP8_ROW, Scheme::MXFP6] {
            let weights = Quantize::new(&values, scheme).run_with_amax()?.0;
            weights.dequantize(DType::F32)?;
            for m in [4, 512] {
                device.zeros(DType::BF16, [m, 16_384])?.matmul(&weights)?;
            }
        }
        for source in device.take_sources() {
            assert!(
                source.shared_bytes <= target.shared_bytes(),
                "{} takes {} on {target}",
                source.name,
                source.shared_bytes
            );
        }
    }
    Ok(())
}

#[test]
fn tuning_overrides_the_planner_and_keeps_the_answer() -> Result<()> {
    let device = Device::parse("wgpu")?.modelling(Target::SM_89)?;
    let values = lowbit_conformance::Random::new(1).integers(40 * 768, 5);
    let product = |tuning: Tuning| -> Result<_> {
        let x = device.with_tuning(tuning).tensor(&values, [40, 768])?.cast(DType::E4M3)?;
        Ok((Matmul::new(&x, &x).path()?, x.matmul(&x)?.to_vec::<f32>()?))
    };
    let (path, tuned) =
        product(Tuning { tile: Some((8, 32)), stages: Some(2), slices: Some(3), unproven: false })?;
    assert_eq!((path.tile, path.slices, tuned), ((8, 32), 3, product(Tuning::default())?.1));
    assert!(matches!(
        product(Tuning { tile: Some((12, 5)), ..Tuning::default() }),
        Err(Error::Unsupported { .. })
    ));
    Ok(())
}

#[test]
fn a_grouped_product_is_one_launch_that_reads_nothing_back() -> Result<()> {
    let device = Device::offline(Target::SM_90A);
    let (x, w) =
        (device.zeros(DType::E4M3, [4096, 512])?, device.zeros(DType::E4M3, [8, 1024, 512])?);
    Matmul::new(&x, &w).groups(&device.zeros(DType::U32, [8])?).run()?;
    assert_eq!(device.take_sources().len(), 1);
    assert!(matches!(
        Matmul::new(&x, &w).groups(&device.zeros(DType::U32, [7])?).run(),
        Err(Error::Shape(_))
    ));
    assert!(matches!(
        Matmul::new(&x, &w).groups(&device.zeros(DType::F32, [8])?).run(),
        Err(Error::Type { .. })
    ));
    Ok(())
}

#[test]
fn a_captured_graph_replays_on_new_inputs() -> Result<()> {
    lowbit_tests::replay_a_graph(&Device::parse("wgpu")?, 4)
}
