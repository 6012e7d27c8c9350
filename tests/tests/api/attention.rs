//! Attention's errors, and what the conformance cases cannot reach.

use crate::devices;
use crate::errors::refused;
use lowbit::*;
use lowbit_conformance::Random;

#[test]
fn attention_names_what_does_not_fit() -> Result<()> {
    for device in devices() {
        let zeros = |shape: &[usize]| device.zeros(DType::F32, shape).unwrap();
        let words = |shape: &[usize]| device.zeros(DType::U32, shape).unwrap();
        let shapes = |q: &[usize], k: &[usize], v: &[usize]| {
            Attention::new(&zeros(q), &zeros(k), &zeros(v)).run()
        };
        let (q, kv) = ([2, 4, 3, 32], [2, 2, 9, 32]);
        refused(shapes(&[4, 3, 32], &kv, &kv), "q must be [B, H, Tq, D]");
        refused(shapes(&q, &[2, 9, 32], &[2, 9, 32]), "k and v must");
        refused(shapes(&q, &kv, &[2, 2, 8, 32]), "k and v must");
        refused(shapes(&[2, 4, 3, 64], &kv, &kv), "head sizes are 64 and 32");
        refused(shapes(&[3, 4, 3, 32], &kv, &kv), "batches are 3 and 2");
        refused(shapes(&[2, 3, 3, 32], &kv, &kv), "3 query heads are not a multiple of 2");
        refused(shapes(&q, &[2, 0, 9, 32], &[2, 0, 9, 32]), "not a multiple of 0");
        for size in [0, 24, 272] {
            let shape = [1, 1, 1, size];
            refused(shapes(&shape, &shape, &shape), "multiple of 16 from 16 to 256");
        }

        let (q, kv) = (zeros(&q), zeros(&kv));
        let attention = || Attention::new(&q, &kv, &kv);
        refused(attention().window(0).run(), "window must");
        refused(attention().scale(f32::NAN).run(), "scale must be finite, not NaN");
        refused(attention().scale(f32::INFINITY).path(), "scale must be finite, not inf");
        refused(attention().lengths(&words(&[3])).run(), "lengths must have shape [2], not [3]");
        refused(attention().query_lengths(&words(&[2, 1])).run(), "query lengths must have");
        refused(attention().pages(&words(&[3, 4])).run(), "page table must be [2, P], not [3, 4]");
        let no_rows = zeros(&[5, 2, 0, 32]);
        refused(Attention::new(&q, &no_rows, &no_rows).pages(&words(&[2, 4])).run(), "one token");

        refused(attention().lengths(&zeros(&[2])).run(), "must be u32, not f32");
        refused(attention().pages(&zeros(&[2, 4])).run(), "must be u32, not f32");
        refused(attention().output(DType::E4M3).run(), "f32, f16 or bf16, not e4m3");
        let narrow = device.zeros(DType::E4M3, q.shape())?;
        refused(Attention::new(&narrow, &kv, &kv).run(), "q must be f32, f16 or bf16");
        let unsigned = device.zeros(DType::E8M0, kv.shape())?;
        refused(Attention::new(&q, &kv, &unsigned).run(), "v must be a signed float type");
    }
    let [here, there] = devices().map(|device| device.zeros(DType::F32, [1, 1, 1, 16]).unwrap());
    refused(Attention::new(&here, &here, &there).run(), "different devices");
    Ok(())
}

#[test]
fn attention_on_the_host_gives_the_same_bits_with_any_number_of_threads() -> Result<()> {
    let (device, mut random) = (Device::host(), Random::new(1));
    let mut normals =
        |shape: [usize; 4]| device.tensor(&random.normals(shape.iter().product()), shape);
    let k = normals([1, 1, 2100, 64])?.quantize(Scheme::FP8_ROW)?;
    let v = normals([1, 1, 2100, 64])?.quantize(Scheme::MXFP4)?;
    for queries in [1, 70] {
        let q = normals([1, 4, queries, 64])?;
        let attention = Attention::new(&q, &k, &v).window(1900);
        assert!(attention.path()?.splits > 2);
        let [one, two, three] = [1, 2, 3].map(|threads| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            pool.install(|| attention.run()?.to_bytes())
        });
        assert!(one? == *two.as_ref().unwrap() && two? == three?);
    }
    Ok(())
}

#[test]
fn one_prepared_attention_serves_every_length() -> Result<()> {
    let device = Device::host();
    let q = device.zeros(DType::F32, [1, 1, 1, 16])?;
    let cache = device.tensor(&[[1.0f32; 16], [3.0; 16], [8.0; 16]].concat(), [1, 1, 3, 16])?;
    let length = |tokens: u32| device.tensor(&[tokens], [1]);
    let mut step = Attention::new(&q, &cache, &cache).lengths(&length(0)?).prepare()?;
    let mut result = device.zeros(DType::F32, q.shape())?;
    for (tokens, mean) in [(1, 1.0), (2, 2.0), (3, 4.0), (0, 0.0)] {
        let lengths = length(tokens)?;
        let inputs = [&q, &cache, &cache, &lengths];
        step.run(&inputs.map(Operand::from), &mut [result.output()?])?;
        assert_eq!(result.to_vec::<f32>()?, [mean; 16]);
    }
    refused(device.prepare(AttentionOp::default(), &[q.spec()]).map(drop), "takes 3 inputs, not 1");
    Ok(())
}

#[test]
fn whole_rows_are_read_as_they_are_dequantized() -> Result<()> {
    for cols in [1, 7, 48, 128, 600] {
        let x = Device::host().tensor(&Random::new(2).normals(2 * 150 * cols), [150, 2, cols])?;
        let x = x.permute(&[1, 0, 2])?;
        let read = |operand: Operand, first: usize, len: usize| {
            let mut values = vec![0.0; len];
            operand.reader()?.rows(first, &mut values).map(|()| values)
        };
        assert_eq!(read((&x).into(), 3, 297 * cols)?, x.to_vec::<f32>()?[3 * cols..]);
        refused(read((&x).into(), 4, 297 * cols), "are outside");
        for (name, scheme) in Scheme::PRESETS {
            let x = x.quantize(scheme)?;
            let expected = x.dequantize(DType::F32)?.to_vec::<f32>()?;
            assert!(read((&x).into(), 3, 297 * cols)? == expected[3 * cols..], "{name}, {cols}");
        }
    }
    Ok(())
}
