//! Choosing a device, and sharing one with CubeCL.

use lowbit::*;

#[test]
fn a_named_device_that_is_missing_is_an_error() {
    for name in ["cuda:99", "hip:99", "wgpu:99", "wgpu:-1", "cuda:99999999999", "host:1", "tpu", ""]
    {
        let error = Device::parse(name).unwrap_err();
        assert!(
            matches!(error, Error::NoDevice { .. }) && error.to_string().contains(name),
            "{error}"
        );
    }
}

#[test]
fn the_automatic_choice_is_never_a_software_adapter() {
    let best = Device::parse("auto").unwrap();
    assert_ne!(best.info().kind, DeviceKind::Software);
    assert_eq!(best.to_string(), Device::all().into_iter().flatten().next().unwrap().to_string());
}

#[test]
fn each_chip_gets_the_best_target_that_it_supports() {
    let chips = [
        ("ptx_sm70", "sm_75"),
        ("ptx_sm86", "sm_80"),
        ("ptx_sm89", "sm_89"),
        ("ptx_sm90", "sm_90a"),
        ("ptx_sm100", "sm_89"),
        ("ptx_sm103", "sm_89"),
        ("ptx_sm110", "sm_89"),
        ("ptx_sm121", "sm_120a"),
        ("hip-kernel_gfx942:sramecc+:xnack-", "gfx942"),
        ("hip-kernel_gfx1200", "gfx1201"),
        ("hip-kernel_gfx90a", "gfx1100"),
        ("spirv_4318_9008", "wgsl"),
    ];
    for (fingerprint, name) in chips {
        assert_eq!(Target::of_fingerprint(fingerprint).name(), name);
    }
}

#[test]
fn the_report_says_which_formats_are_native() {
    let native = |target| {
        Device::offline(target)
            .info()
            .conversions
            .iter()
            .map(|(dtype, _)| dtype.name())
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(native(Target::SM_89), "e4m3 e5m2 f16 bf16");
    assert_eq!(native(Target::GFX942), "e4m3fnuz e5m2fnuz f16");
    assert_eq!(native(Target::WGSL), "");
}

#[test]
fn a_wrapped_client_shares_its_buffers() -> Result<()> {
    let opened = Device::parse("wgpu")?;
    let client = opened.client().unwrap().clone();
    let wrapped = Device::from_client(client.clone());
    let handle = client.create_from_slice(bytemuck::cast_slice(&[1.0f32, 2.0, 0.0, 3.0, 4.0]));
    let tensor = wrapped.wrap(handle.clone(), DType::F32, Layout::strided([2, 2], [3, 1], 0)?)?;
    let codes = tensor.cast(DType::E4M3)?;
    assert_eq!(client.read_one(codes.handle().unwrap()).unwrap()[..4], [0x38, 0x40, 0x44, 0x48]);
    assert_eq!(
        tensor.matmul(&opened.tensor(&[1.0f32, 1.0], [1, 2])?)?.to_vec::<f32>()?,
        [3.0, 7.0]
    );
    assert!(matches!(wrapped.wrap(handle, DType::F32, Layout::dense([6])?), Err(Error::Shape(_))));
    Ok(())
}

#[test]
fn a_rehearsal_gives_shapes_and_errors_and_runs_nothing() -> Result<()> {
    let real = Device::parse("wgpu")?;
    let device = real.rehearsal()?;
    let tall = device.zeros(DType::F32, [1 << 16, 32])?;
    let product = device.zeros(DType::BF16, [3, 32])?.matmul(&tall.quantize(Scheme::NVFP4)?)?;
    assert_eq!(product.shape(), [3, 1 << 16]);
    assert!(matches!(tall.matmul(&tall), Err(Error::TooLarge { .. })));
    assert!(matches!(product.to_bytes(), Err(Error::Unsupported { .. })));
    assert!(matches!(real.zeros(DType::F32, [1, 32])?.matmul(&tall), Err(Error::MixedDevices(..))));
    Ok(())
}

#[test]
fn the_host_works_in_lent_memory_of_any_alignment() -> Result<()> {
    static BYTES: [u8; 9] = [0, 0, 0, 0x80, 0x3F, 0, 0, 0, 0x40];
    let tensor = Tensor::from_host_memory(&BYTES[1..], DType::F32, Layout::dense([1, 2])?)?;
    assert!(std::ptr::eq(tensor.host_memory().unwrap(), &BYTES[1..]));
    assert_eq!(tensor.matmul(&tensor)?.to_vec::<f32>()?, [5.0]);
    let short = Tensor::from_host_memory(&BYTES[2..], DType::F32, Layout::dense([2])?);
    assert!(matches!(short, Err(Error::Shape(_))));
    Ok(())
}

#[test]
fn the_asynchronous_calls_give_what_the_blocking_ones_do() -> Result<()> {
    cubecl::future::block_on(async {
        let device = Device::parse_async("wgpu").await?;
        let codes = device.tensor(&[1.0f32, 6.0, -0.5], [3])?.cast(DType::E2M1)?;
        device.sync_async().await?;
        assert_eq!(codes.to_bytes_async().await?, [0x72, 0x09]);
        assert_eq!(codes.to_vec_async::<E2M1>().await?, codes.to_vec::<E2M1>()?);
        assert!(matches!(codes.to_vec_async::<f32>().await, Err(Error::Type { .. })));
        assert_eq!(Device::auto_async().await?.to_string(), Device::auto()?.to_string());
        Ok(())
    })
}
