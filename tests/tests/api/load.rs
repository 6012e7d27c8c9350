//! Many threads, many calls, and too little memory.

use lowbit::*;
use lowbit_conformance::Random;
use lowbit_tests::in_own_process;
use rustix::process::{Resource, Rlimit, setrlimit};

/// A cast, a quantization, a product and a dequantization, whose shapes and scheme follow `step`.
fn work(x: &Tensor, step: usize) -> Result<[Tensor; 2]> {
    let scheme = [Scheme::MXFP4, Scheme::FP8_ROW, Scheme::NVFP4][step % 3];
    let weights = x.slice(0, 0..1 + step % 16)?.quantize(scheme)?;
    let product = x.slice(0, step % 15..step % 15 + 1)?.cast(DType::BF16)?.matmul(&weights)?;
    Ok([product, weights.dequantize(DType::F32)?])
}

fn input(device: &Device) -> Tensor {
    device.tensor(&Random::new(1).normals(16 * 96), [16, 96]).unwrap()
}

fn results(x: &Tensor, step: usize) -> [Vec<u8>; 2] {
    work(x, step).unwrap().map(|tensor| tensor.to_bytes().unwrap())
}

/// A figure of this process, in bytes.
fn status(field: &str) -> u64 {
    let text = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    1024 * line.trim().trim_end_matches(" kB").parse::<u64>().unwrap()
}

#[test]
fn eight_threads_that_share_a_device_get_the_results_of_one() {
    for device in crate::devices() {
        let x = &input(&device);
        let run = |thread: usize| (0..40).map(|i| results(x, 40 * thread + i)).collect::<Vec<_>>();
        let threads = [0, 1, 2, 3, 4, 5, 6, 7];
        let together = std::thread::scope(|scope| {
            threads.map(|thread| scope.spawn(move || run(thread))).map(|it| it.join().unwrap())
        });
        assert!(together == threads.map(run), "on {device}");
    }
}

#[test]
fn a_hundred_thousand_calls_leave_memory_flat() {
    in_own_process(&[], || {
        for device in crate::devices() {
            let x = input(&device);
            let resident_after = |calls: usize| {
                (0..calls / 4).for_each(|step| drop(work(&x, step).unwrap()));
                device.sync().unwrap();
                status("VmRSS:")
            };
            let (warm, end) = (resident_after(20_000), resident_after(100_000));
            // A leak of 100 bytes a call would show.
            assert!(end < warm + (8 << 20), "{device} grew from {warm} to {end} bytes");
        }
    });
}

/// Both devices take their memory from the process, so a limit on that exhausts them.
fn run_out_of_memory(name: &str) {
    let device = Device::parse(name).unwrap();
    let x = input(&device);
    let wide = x.slice(0, 0..1).unwrap().broadcast(&[1 << 18, 96]).unwrap();
    let checked = |tensor: Result<Tensor>| {
        tensor.and_then(|tensor| tensor.slice(0, 0..1)?.to_bytes().map(|_| tensor))
    };
    let (compute, upload) =
        (|| checked(wide.contiguous()), || checked(device.zeros(DType::U8, [120 << 20])));
    let (expected, _) = (results(&x, 0), (compute().unwrap(), upload().unwrap()));
    let room = Some(status("VmSize:") + (720 << 20));
    setrlimit(Resource::As, Rlimit { current: room, maximum: room }).unwrap();

    for _ in 0..2 {
        let (mut held, full) =
            (Vec::new(), Some(Error::OutOfMemory { device: device.to_string() }));
        assert_eq!((0..100).find_map(|_| compute().map(|tensor| held.push(tensor)).err()), full);
        assert_eq!(upload().err(), full);
        assert_eq!(
            held[0].slice(0, 7..8).unwrap().to_bytes(),
            x.slice(0, 0..1).unwrap().to_bytes()
        );
        assert_eq!(compute().err(), full);
        drop(held);
        assert!(results(&x, 0) == expected);
        upload().unwrap();
    }
}

#[test]
fn the_host_works_after_running_out_of_memory() {
    in_own_process(&[], || run_out_of_memory("host"));
}

#[test]
fn a_gpu_works_after_running_out_of_memory() {
    in_own_process(&[], || run_out_of_memory("wgpu"));
}

/// Each thread has a queue of its own, which nothing else here would submit.
#[test]
fn a_tensor_that_is_written_in_place_can_pass_between_threads() -> Result<()> {
    let device = Device::parse("wgpu")?;
    let filled = |value: f32| device.tensor(&[value; 32], [1, 32])?.cast(DType::BF16);
    let mut y = device.zeros(DType::F32, [1, 32])?;
    let mut widen = Cast::new(&filled(0.0)?, DType::F32).prepare()?;
    let mut write =
        |y: &mut Tensor, value| widen.run(&[(&filled(value)?).into()], &mut [y.output()?]);

    std::thread::scope(|scope| scope.spawn(|| write(&mut y, 1.0)).join().unwrap())?;
    assert_eq!(y.to_vec::<f32>()?, [1.0; 32]);

    let read = std::thread::scope(|scope| scope.spawn(|| y.cast(DType::F16)).join().unwrap())?;
    write(&mut y, 2.0)?;
    assert_eq!(y.to_vec::<f32>()?, [2.0; 32]);
    assert_eq!(read.to_vec::<f16>()?, [f16::ONE; 32]);
    Ok(())
}
