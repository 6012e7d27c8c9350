//! Prepared operations write their own part of an existing tensor, and nothing around it.

use lowbit::*;
use lowbit_conformance::Random;
use std::ops::Range;

/// What a tensor holds before it is written. Every format has it exactly.
const BEFORE: f32 = 1.5;

/// A range of each axis.
type Part<'a> = &'a [Range<usize>];

fn floats<'a>(operand: impl Into<Operand<'a>>) -> Result<Vec<f32>> {
    let operand: Operand = operand.into();
    match operand.quantized() {
        Some(quantized) => quantized.to_device(&Device::host())?.dequantize(DType::F32)?.to_vec(),
        None => operand.codes().to_device(&Device::host())?.cast(DType::F32)?.to_vec(),
    }
}

/// Small integers, whose products are exact, made on the host so that no kernel is needed.
fn integers(dtype: DType, shape: &[usize], seed: u64) -> Result<Tensor> {
    let values = Random::new(seed).integers(shape.iter().product(), 3);
    Device::host().tensor(&values, shape)?.cast(dtype)
}

fn filled(device: &Device, dtype: DType, shape: &[usize]) -> Result<Value> {
    let values = Device::host().tensor(&[BEFORE], [])?.broadcast(shape)?;
    Ok(values.cast(dtype)?.to_device(device)?.into())
}

fn narrowed<'a>(whole: &'a mut Value, part: Part) -> Result<Output<'a>> {
    let shape = Operand::from(&*whole).shape().to_vec();
    let mut cuts = part.iter().enumerate().filter(|&(axis, range)| range.len() < shape[axis]);
    cuts.try_fold(whole.output()?, |output, (axis, range)| output.slice(axis, range.clone()))
}

/// Prepares `op` for the first of `parts` of `whole`, and runs it into each. They must then hold
/// `expected`, and the rest what it held.
fn check<O: Op>(
    op: O,
    inputs: &[Value],
    expected: &[f32],
    mut whole: Value,
    parts: &[Part],
) -> Result<()> {
    let (device, spec) = (Operand::from(&whole).device().clone(), whole.spec());
    let moved = |input: &Value| match input {
        Value::Tensor(tensor) => tensor.to_device(&device).map(Value::from),
        Value::Quantized(quantized) => quantized.to_device(&device).map(Value::from),
    };
    let inputs = inputs.iter().map(moved).collect::<Result<Vec<_>>>()?;
    let specs: Vec<_> = inputs.iter().map(Value::spec).collect();
    let inputs: Vec<_> = inputs.iter().map(Operand::from).collect();
    let mut wanted = floats(&whole)?;
    let mut prepared =
        device.prepare_into(op, &specs, &[narrowed(&mut whole, parts[0])?.spec()])?;
    for part in parts {
        prepared.run(&inputs, &mut [narrowed(&mut whole, part)?])?;
        let places = part.iter().zip(spec.shape()).fold(vec![0], |places, (range, size)| {
            places.iter().flat_map(|place| range.clone().map(move |i| place * size + i)).collect()
        });
        assert_eq!(places.len(), expected.len());
        places.iter().zip(expected).for_each(|(&place, &value)| wanted[place] = value);
    }
    assert_eq!(floats(&whole)?, wanted, "{parts:?} of {spec} on {device}");
    Ok(())
}

fn casts(device: &Device) -> Result<()> {
    let check = |input: Value, to, shape: &[usize], parts: &[Part]| {
        check(
            CastOp::new(to),
            std::slice::from_ref(&input),
            &floats(&input)?,
            filled(device, to, shape)?,
            parts,
        )
    };
    // One token of each head of a cache.
    let token = integers(DType::BF16, &[3, 1, 80], 1)?.into();
    check(token, DType::E4M3, &[3, 5, 80], &[&[0..3, 0..1, 0..80], &[0..3, 3..4, 0..80]])?;
    // Wide results, which a GPU stores by way of shared memory.
    let codes = integers(DType::F32, &[5, 64], 2)?.quantize(Scheme::MXFP4)?.into();
    check(codes, DType::F32, &[7, 128], &[&[1..6, 64..128]])?;
    // Rows that share words with each other and with their neighbours, in codes that straddle words.
    let ragged = integers(DType::F32, &[2, 5], 3)?.into();
    check(ragged, DType::E2M3, &[6, 7], &[&[0..2, 0..5], &[3..5, 1..6]])
}

fn quantizations(device: &Device) -> Result<()> {
    let check = |op: QuantizeOp, whole: Quantized, parts: &[Part]| {
        let shape: Vec<_> = parts[0].iter().map(Range::len).collect();
        let input =
            Device::host().tensor(&Random::new(4).normals(shape.iter().product()), shape)?;
        let expected = input.quantize(op.scheme)?;
        check(op, &[input.into()], &floats(&expected)?, whole.into(), parts)
    };
    let cache = |scheme, shape: &[usize]| {
        device.allocate(&Spec::quantized(scheme, shape)?)?.into_quantized()
    };
    // Neighbours go in reverse order, so that a row that ran over would spoil one already written.
    let tokens: &[Part] = &[&[0..2, 3..4, 0..80], &[0..2, 2..3, 0..80], &[0..2, 0..1, 0..80]];
    check(QuantizeOp::new(Scheme::MXFP4), cache(Scheme::MXFP4, &[2, 5, 80])?, tokens)?;
    check(QuantizeOp::new(Scheme::FP8_ROW), cache(Scheme::FP8_ROW, &[2, 5, 80])?, tokens)?;
    // These rows of three scales share words.
    let dense = integers(DType::F32, &[2, 5, 80], 5)?.quantize(Scheme::MXFP8)?.to_device(device)?;
    check(QuantizeOp::new(Scheme::MXFP8), dense, tokens)
}

fn products(device: &Device) -> Result<()> {
    let check = |[m, n, k]: [usize; 3], to, shape: &[usize], parts: &[Part]| {
        let (x, bias) = (integers(DType::BF16, &[m, k], 6)?, integers(DType::F32, &[n], 7)?);
        let w = integers(DType::F32, &[n, k], 8)?.quantize(Scheme::MXFP4)?;
        let product = Matmul::new(&x, &w).bias(&bias).output(to);
        let inputs: Vec<_> = product.operands().into_iter().map(Operand::to_value).collect();
        check(product.op(), &inputs, &floats(&product.run()?)?, filled(device, to, shape)?, parts)
    };
    check([2, 6, 64], DType::BF16, &[5, 10], &[&[0..2, 0..6], &[3..5, 4..10]])?;
    // K needs an aligned copy and is cut into slices, and rows start in the middle of a pair.
    check([2, 5, 1100], DType::F32, &[5, 7], &[&[3..5, 1..6], &[0..2, 2..7]])?;
    // Rows end in the middle of a word.
    check([2, 5, 64], DType::BF16, &[5, 5], &[&[3..5, 0..5], &[0..2, 0..5]])
}

/// Casts, quantizes and multiplies into parts of larger tensors.
pub fn write_into_parts(device: &Device) -> Result<()> {
    casts(device)?;
    quantizations(device)?;
    products(device)?;
    assert_eq!(device.fallbacks(), [""; 0]);
    Ok(())
}
