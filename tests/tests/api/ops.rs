//! Operations: a user's own, and the built-in ones prepared once and run into existing memory.

use crate::devices;
use cubecl_runtime::memory_management::MemoryScope;
use lowbit::cubecl::{self, prelude::*};
use lowbit::kernel::{Launcher, View, ViewMut};
use lowbit::{Cast, CastOp, DType, Device, Error, Io, Layout, Matmul, MatmulOp, Op, Quantize};
use lowbit::{E4M3, Result, Scheme, Spec, Target, Tensor};

#[cube(launch_unchecked, create_dummy_kernel)]
fn times(x: &View<f32>, y: &mut ViewMut<f32>, factor: f32) {
    let run = y.run(ABSOLUTE_POS);
    y.write(&run, &x.read(&run).map(|value| value * factor));
}

/// Multiplies an f32 tensor by a number.
struct Times(f32);

impl Op for Times {
    type Plan = ();

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        match inputs {
            [x] if x.dtype() == DType::F32 => Ok(vec![Spec::new(DType::F32, x.shape())?]),
            _ => Err(Error::Shape("it takes one f32 tensor".into())),
        }
    }

    fn plan(&self, _: &[Spec], _: &[Spec], _: &Device) -> Result<()> {
        Ok(())
    }

    fn launch(&self, _: &mut (), gpu: &Launcher, io: Io<Self>) -> Result<()> {
        let (x, y) = (gpu.view::<f32>(io.inputs[0])?, &mut io.outputs[0]);
        // SAFETY: views keep to their tensors, and the kernel has no loop.
        unsafe {
            lowbit::launch_unchecked!(
                gpu.grid_of_runs(&*y)?,
                times::Times,
                x,
                gpu.view_mut::<f32>(y)?,
                self.0
            )
        }
    }

    fn host(&self, _: &mut (), io: Io<Self>) -> Result<()> {
        let (x, mut y) = (io.inputs[0].reader()?, io.outputs[0].writer()?);
        let mut values = vec![0.0; io.inputs[0].layout().cols()];
        for row in 0..io.inputs[0].layout().rows() {
            x.values(row, 0, &mut values)?;
            values.iter_mut().for_each(|value| *value *= self.0);
            y.values(row, 0, &values)?;
        }
        Ok(())
    }
}

#[track_caller]
fn refused<T>(result: Result<T>, cause: &str) {
    let message = result.err().expect("an error").to_string();
    assert!(message.contains(cause) && !message.contains('\n'), "{message}");
}

#[test]
fn a_users_operation_runs_on_a_gpu_on_the_host_and_offline() -> Result<()> {
    for device in devices() {
        let x = device.tensor(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0], [3, 2])?.transpose()?;
        let y = device.run(Times(2.0), &[(&x).into()])?.remove(0).into_tensor()?;
        assert_eq!(y.to_vec::<f32>()?, [2.0, 6.0, 10.0, 4.0, 8.0, 12.0]);

        let mut all = device.tensor(&[9.0f32; 12], [4, 3])?;
        device
            .prepare(Times(-1.0), &[x.spec()])?
            .run(&[(&x).into()], &mut [all.rows_mut(1..3)?])?;
        let rows = [[9.0; 3], [-1.0, -3.0, -5.0], [-2.0, -4.0, -6.0], [9.0; 3]];
        assert_eq!(all.to_vec::<f32>()?, rows.concat());
        refused(device.prepare(Times(1.0), &[]), "it takes one f32 tensor");
    }
    let offline = Device::offline(Target::SM_90A);
    offline.run(Times(2.0), &[(&offline.zeros(DType::F32, [4, 64])?).into()])?;
    let sources = offline.take_sources();
    assert!(
        sources.len() == 1
            && sources[0].name.contains("times")
            && sources[0].text.contains("__global__")
    );
    Ok(())
}

#[test]
fn an_operation_with_no_host_body_says_so() -> Result<()> {
    struct GpuOnly;
    impl Op for GpuOnly {
        type Plan = ();

        fn outputs(&self, _: &[Spec]) -> Result<Vec<Spec>> {
            Ok(Vec::new())
        }

        fn plan(&self, _: &[Spec], _: &[Spec], _: &Device) -> Result<()> {
            Ok(())
        }

        fn launch(&self, _: &mut (), _: &Launcher, _: Io<Self>) -> Result<()> {
            Ok(())
        }
    }
    refused(Device::host().run(GpuOnly, &[]), "GpuOnly, which has no host body");
    Ok(())
}

#[test]
fn only_the_one_owner_of_distinct_values_can_write_them() -> Result<()> {
    for device in devices() {
        let mut tensor = device.zeros(DType::F32, [4, 64])?;
        let view = tensor.slice(0, 0..1)?;
        refused(tensor.output(), "a clone or a view shares its memory");
        drop(view);
        // A part that is no longer used does not count, even before it is dropped.
        let _earlier = tensor.rows_mut(0..1)?;
        refused(tensor.rows_mut(3..5), "3..5 is not a range of axis 0");

        let x = device.zeros(DType::F32, [4, 64])?;
        let mut outputs = [tensor.output()?];
        let alias = outputs[0].codes().clone();
        let mut copy = device.prepare(CastOp::new(DType::F32), &[x.spec()])?;
        refused(copy.run(&[(&alias).into()], &mut outputs), "shares its memory");

        let mut repeated = device.zeros(DType::F32, [8])?.broadcast(&[2, 8])?;
        refused(repeated.output(), "overlap");
        let mut tiles = device.allocate(&Spec::quantized(Scheme::FP8_BLOCK, [256, 128])?)?;
        refused(tiles.output()?.slice(0, 0..1), "cuts through blocks");
        refused(tiles.output()?.slice(1, 0..128), "whole rows");
    }
    let mut lent = Tensor::from_host_memory(vec![0; 8], DType::F32, Layout::dense([2])?)?;
    refused(lent.output(), "lent for reading");
    Ok(())
}

#[test]
fn a_host_body_cannot_leave_its_rows() -> Result<()> {
    let mut tensor = Device::host().zeros(DType::U8, [3, 4])?;
    let mut middle = tensor.rows_mut(1..2)?;
    let mut writer = middle.writer()?;
    refused(writer.integers(0, 2, &[1; 3]), "outside [1, 4]");
    refused(writer.integers(1, 0, &[1]), "outside [1, 4]");
    refused(writer.integers(0, 0, &[256]), "wide enough");
    refused(writer.values(0, 0, &[1.0]), "a float type, not u8");
    writer.integers(0, 1, &[7, 255])?;
    assert_eq!(tensor.to_vec::<u8>()?, [0, 0, 0, 0, 0, 7, 255, 0, 0, 0, 0, 0]);
    Ok(())
}

#[test]
fn a_run_takes_only_what_was_prepared() -> Result<()> {
    let device = Device::offline(Target::SM_90A);
    let zeros = |dtype, shape: [usize; 2]| device.zeros(dtype, shape).unwrap();
    let (x, mut y) = (zeros(DType::F32, [8, 8]), zeros(DType::E4M3, [8, 8]));
    let mut cast = Cast::new(&x, DType::E4M3).prepare()?;
    let mut run = |x: &Tensor, y: &mut Tensor| cast.run(&[x.into()], &mut [y.output()?]);
    refused(run(&zeros(DType::F32, [9, 8]), &mut y), "input 0 was prepared as f32 [8, 8]");
    refused(run(&zeros(DType::F16, [8, 8]), &mut y), "but is f16 [8, 8]");
    refused(run(&x.transpose()?, &mut y), "but is f32 [8, 8] with strides [1, 8]");
    refused(run(&x, &mut zeros(DType::E4M3, [7, 8])), "output 0 was prepared as e4m3 [8, 8]");
    refused(run(&Device::host().zeros(DType::F32, [8, 8])?, &mut y), "different devices");
    let shifted = |dtype| device.zeros(dtype, [65])?.slice(0, 1..65)?.reshape([8, 8]);
    refused(run(&shifted(DType::F32)?, &mut y), "a multiple of 4 values, not at 1");
    refused(run(&x, &mut shifted(DType::E4M3)?), "a multiple of 4 values, not at 1");
    refused(cast.run(&[], &mut []), "prepared for 1 inputs and 1 outputs, not 0 and 0");
    refused(Cast::new(&x, DType::E4M3).prepare_into(x.spec()), "writes (e4m3 [8, 8])");

    let spec = |scheme| Spec::quantized(scheme, [8, 32]);
    let (x, mut y) = (zeros(DType::F32, [8, 32]), zeros(DType::F32, [8, 8]));
    let mut product = device.prepare(MatmulOp::default(), &[x.spec(), spec(Scheme::MXFP4)?])?;
    let other = device.allocate(&spec(Scheme::NVFP4)?)?;
    refused(product.run(&[(&x).into(), (&other).into()], &mut [y.output()?]), "but is nvfp4");
    assert!(device.take_sources().is_empty());
    Ok(())
}

#[test]
fn rows_cannot_change_a_scale_that_other_rows_share() -> Result<()> {
    let host = Device::host();
    let row = host.zeros(DType::F32, [1, 32])?;
    for scheme in [Scheme::NVFP4, Scheme::FP8_TENSOR] {
        let mut cache = host.allocate(&Spec::quantized(scheme, [4, 32])?)?.into_quantized()?;
        let quantize = Quantize::new(&row, scheme);
        refused(quantize.prepare_into(cache.rows_mut(0..1)?.spec()), "`Cache`");
        refused(
            quantize.prepare()?.run(&quantize.operands(), &mut [cache.rows_mut(0..1)?]),
            "part of a larger",
        );
        refused(cache.rows_mut(0..1)?.global_scale_mut(), "share its whole-tensor scale");
    }
    Ok(())
}

#[test]
fn writing_a_part_leaves_the_rest_alone() -> Result<()> {
    devices().iter().try_for_each(lowbit_tests::write_into_parts)
}

#[test]
fn a_prepared_run_allocates_nothing_on_the_device() {
    // No other test may allocate meanwhile.
    lowbit_tests::in_own_process(&[], || {
        let device = Device::parse("wgpu").unwrap();
        let client = device.client().unwrap();
        // Each allocation of `work` goes to a pool that nothing else uses.
        let largest_allocation = |work: &mut (dyn FnMut() -> Result<()> + Send)| {
            client.memory_persistent_allocation((), |()| work()).unwrap();
            device.sync().unwrap();
            let streams = client.memory_report(MemoryScope::Device).streams;
            streams.iter().map(|stream| stream.pools.persistent.largest_alloc).sum::<u64>()
        };

        // The whole-tensor scale needs partial maxima. The product needs an aligned copy, and partial sums.
        let device = device.with_tuning(lowbit::Tuning { slices: Some(2), ..Default::default() });
        let x = device.tensor(&[1.0f32; 2 * 600], [2, 600]).unwrap();
        let mut quantize = Quantize::new(&x, Scheme::FP8_TENSOR).prepare().unwrap();
        let mut w = device.allocate(&quantize.outputs()[0]).unwrap();
        let mut product = Matmul::new(&x, &w).prepare().unwrap();
        let mut y = device.allocate(&product.outputs()[0]).unwrap();
        assert_eq!(product.path().slices, 2);
        let mut step = || {
            quantize.run(&[(&x).into()], &mut [w.output()?])?;
            product.run(&[(&x).into(), (&w).into()], &mut [y.output()?])
        };
        assert_eq!(largest_allocation(&mut step), 0);
        let sums = y.into_tensor().unwrap().to_vec::<f32>().unwrap();
        assert!(sums.iter().all(|sum| (sum - 600.0).abs() < 1e-3), "{sums:?}");
        assert!(largest_allocation(&mut || x.matmul(&w).map(drop)) > 0);
    });
}

#[cube(launch, create_dummy_kernel)]
fn copy(x: &View<f32>, y: &mut ViewMut<E4M3>) {
    let run = y.run(ABSOLUTE_POS);
    y.write(&run, &x.read(&run));
}

/// Copies one row of f32 into E4M3, plain or in a scheme.
struct Narrow(Option<Scheme>);

impl Op for Narrow {
    type Plan = ();

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        let shape = inputs[0].shape();
        Ok(vec![self.0.map_or(Spec::new(DType::E4M3, shape), |it| Spec::quantized(it, shape))?])
    }

    fn plan(&self, _: &[Spec], _: &[Spec], _: &Device) -> Result<()> {
        Ok(())
    }

    fn launch(&self, _: &mut (), gpu: &Launcher, io: Io<Self>) -> Result<()> {
        let (x, y) = (io.inputs[0], &mut io.outputs[0]);
        lowbit::launch!(gpu.grid_of_runs(&*y)?, copy, gpu.view(x)?, gpu.view_mut(y)?)
    }

    fn host(&self, _: &mut (), io: Io<Self>) -> Result<()> {
        let mut values = vec![0.0; io.inputs[0].layout().cols()];
        io.inputs[0].reader()?.values(0, 0, &mut values)?;
        io.outputs[0].writer()?.values(0, 0, &values)
    }
}

#[test]
fn a_host_body_overflows_as_a_kernel_does() -> Result<()> {
    for device in [Device::host(), Device::parse("wgpu")?] {
        let x = device.tensor(&[2.0f32, -2000.0], [1, 2])?;
        let y = device.run(Narrow(None), &[(&x).into()])?.remove(0).into_tensor()?;
        assert_eq!(y.cast(DType::F32)?.to_vec::<f32>()?, [2.0, -448.0], "{device}");
    }
    Ok(())
}

#[test]
fn a_new_result_is_refused_if_nothing_would_choose_its_shared_scale() -> Result<()> {
    let device = Device::parse("wgpu")?;
    let x = device.tensor(&[0.0005f32; 32], [1, 32])?;
    for scheme in [Scheme::FP8_TENSOR, Scheme::FP8_BLOCK, Scheme::NVFP4] {
        refused(device.run(Narrow(Some(scheme)), &[(&x).into()]), "spans rows");
    }
    device.run(Narrow(Some(Scheme::FP8_ROW)), &[(&x).into()]).map(drop)
}
