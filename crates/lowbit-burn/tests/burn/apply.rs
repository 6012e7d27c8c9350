//! A user's own operations on Burn's tensors.

use crate::*;
use burn::tensor::{DType, Int};
use lowbit_burn::{Error, QuantizedTensor, apply, apply_with_gradient, quantize};
use user::{Gather, Picky, Sum};

mod user {
    use lowbit::cubecl::{self, prelude::*};
    use lowbit::kernel::{IntView, IntViewMut, Launcher, View, ViewMut};
    use lowbit::{DType, Device, E2M1, E4M3, Error, Io, Op, Result, Scheme, Spec};
    use std::sync::atomic::{AtomicUsize, Ordering};

    #[cube(launch, create_dummy_kernel)]
    fn gather(
        table: &View<E2M1>,
        rows: &IntView,
        bias: &View<f32>,
        y: &mut ViewMut<E4M3>,
        seen: &mut IntViewMut,
    ) {
        let run = y.run(ABSOLUTE_POS);
        let row = rows.at(0usize, run.row());
        y.write(&run, &table.read(&run.in_row(row as usize)).zip(&bias.read(&run), |a, b| a + b));
        seen.set(0usize, ABSOLUTE_POS, rows.at(0usize, ABSOLUTE_POS));
    }

    /// `table[rows] + bias` in MXFP8, and the row numbers as it saw them. A missing row is zeros.
    #[derive(Clone, PartialEq)]
    pub struct Gather;

    impl Op for Gather {
        type Plan = ();

        fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
            let [_, rows, bias] = inputs else {
                return Err(Error::Shape("a gather takes three inputs".into()));
            };
            Ok(vec![
                Spec::quantized(Scheme::MXFP8, bias.shape())?,
                Spec::new(DType::U32, rows.shape())?,
            ])
        }

        fn plan(&self, _: &[Spec], _: &[Spec], _: &Device) -> Result<()> {
            Ok(())
        }

        fn launch(&self, _: &mut (), gpu: &Launcher, io: Io<Self>) -> Result<()> {
            let [y, seen] = io.outputs else { unreachable!() };
            lowbit::launch!(
                gpu.grid_of_runs(&*y)?,
                gather,
                gpu.view(io.inputs[0])?,
                gpu.int_view(io.inputs[1])?,
                gpu.view(io.inputs[2])?,
                gpu.view_mut(y)?,
                gpu.int_view_mut(seen)?
            )
        }

        fn host(&self, _: &mut (), io: Io<Self>) -> Result<()> {
            let (&[table, rows, bias], [y, seen]) = (io.inputs, io.outputs) else { unreachable!() };
            let (mut numbers, cols) = (vec![0; rows.shape()[0]], bias.layout().cols());
            rows.reader()?.integers(0, 0, &mut numbers)?;
            seen.writer()?.integers(0, 0, &numbers)?;

            let (mut sums, mut row) = (bias.codes().to_vec::<f32>()?, vec![0.0; cols]);
            for (sums, number) in sums.chunks_mut(cols).zip(numbers) {
                if (number as usize) < table.shape()[0] {
                    table.reader()?.values(number as usize, 0, &mut row)?;
                    sums.iter_mut().zip(&row).for_each(|(sum, value)| *sum += value);
                }
            }
            let result = Device::host().tensor(&sums, bias.shape())?.quantize(Scheme::MXFP8)?;
            let copy = |from: &lowbit::Tensor, mut to: lowbit::Output| {
                let values = from.cast(DType::F32)?.to_vec::<f32>()?;
                let mut rows = values.chunks(from.layout().cols()).enumerate();
                rows.try_for_each(|(row, values)| to.writer()?.values(row, 0, values))
            };
            copy(result.codes(), y.codes_mut())?;
            copy(result.scales(), y.scales_mut()?)
        }
    }

    /// Leaves a result of this type as zeros. Only its plan refuses odd rows, and it has no host body.
    #[derive(Clone, PartialEq)]
    pub struct Picky(pub DType);

    pub static PLANS: AtomicUsize = AtomicUsize::new(0);

    impl Op for Picky {
        type Plan = ();

        fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
            Ok(vec![Spec::new(self.0, inputs[0].shape())?])
        }

        fn plan(&self, inputs: &[Spec], _: &[Spec], _: &Device) -> Result<()> {
            PLANS.fetch_add(usize::from(self.0 == DType::U32), Ordering::Relaxed);
            let even = inputs[0].layout().cols().is_multiple_of(2);
            even.then_some(()).ok_or(Error::Shape("rows must be even".into()))
        }

        fn launch(&self, _: &mut (), _: &Launcher, _: Io<Self>) -> Result<()> {
            Ok(())
        }
    }

    /// The sum of all the values of all its inputs, with no axes. It has only a host body.
    #[derive(Clone, PartialEq)]
    pub struct Sum;

    impl Op for Sum {
        type Plan = ();

        fn outputs(&self, _: &[Spec]) -> Result<Vec<Spec>> {
            Ok(vec![Spec::new(DType::F32, [])?])
        }

        fn plan(&self, _: &[Spec], _: &[Spec], _: &Device) -> Result<()> {
            Ok(())
        }

        fn launch(&self, _: &mut (), gpu: &Launcher, _: Io<Self>) -> Result<()> {
            Err(Error::Unsupported { device: gpu.device().to_string(), action: "sum".into() })
        }

        fn host(&self, _: &mut (), io: Io<Self>) -> Result<()> {
            let mut sum = 0.0;
            for input in io.inputs {
                sum += input.codes().to_vec::<f32>()?.iter().sum::<f32>();
            }
            io.outputs[0].writer()?.values(0, 0, &[sum])
        }
    }
}

type Gathered = (QuantizedTensor<2>, Tensor<1, Int>);

fn integers(tensor: &Tensor<1, Int>) -> Vec<u32> {
    tensor.to_data().try_to_vec().unwrap()
}

#[test]
fn a_users_kernel_reads_and_writes_quantized_tensors() {
    for device in devices() {
        // Two scales in a row do not fill a word, and the bias is a transposed view.
        let (plain, bias) = (random([5, 64], 1, &device), random([64, 4], 2, &device).transpose());
        let table = quantize(plain.clone(), Scheme::MXFP4).unwrap();
        let held = rounded(&plain, Scheme::MXFP4);
        // Under fusion the first call waits for its launch, and the second does not.
        for numbers in [[3, 0, 4, 3], [1, -1, 5, 2]] {
            let rows = Tensor::<1, Int>::from_ints(numbers, &device);
            let (y, seen): Gathered = apply(Gather, (&table, rows, &bias)).unwrap();
            assert_eq!(integers(&seen), numbers.map(i32::cast_unsigned));

            let mut sums = values(&bias);
            for (place, sum) in sums.iter_mut().enumerate() {
                let row = usize::try_from(numbers[place / 64]).unwrap_or(5);
                *sum += held.get(row * 64 + place % 64).unwrap_or(&0.0);
            }
            let found = y.to_lowbit().unwrap().dequantize(lowbit::DType::F32).unwrap();
            let expected = Blocks::quantize(&sums, &[4, 64], Scheme::MXFP8).dequantize();
            assert_eq!(found.to_vec::<f32>().unwrap(), expected, "{device:?}");
        }
    }
}

#[test]
fn no_integer_wraps_into_a_valid_index() {
    let (max, far) = (u32::MAX, 1i64 << 32);
    for device in devices() {
        let table = QuantizedTensor::zeros([5, 64], Scheme::MXFP4, &device).unwrap();
        let bias = random([64, 4], 2, &device).transpose();
        let cases = [
            (DType::I64, [3, far + 1, 1 - far, -1], [3, max, max, max]),
            (DType::U64, [3, far + 1, far, 0], [3, max, max, 0]),
            (DType::I8, [3, -128, 127, -1], [3, max - 127, 127, max]),
        ];
        // Each conversion is another of Burn's kernels, so a GPU checks one.
        let count = if device == Device::flex() { cases.len() } else { 1 };
        for (dtype, numbers, expected) in cases.into_iter().take(count) {
            let rows = Tensor::<1, Int>::from_data(numbers, (&device, dtype));
            let (_, seen): Gathered = apply(Gather, (&table, rows, &bias)).unwrap();
            assert_eq!(integers(&seen), expected, "{dtype:?} on {device:?}");
        }
    }
}

#[test]
fn results_of_another_kind_rank_or_type_are_refused() {
    for device in devices() {
        let (x, f32s) = (random([2, 4], 1, &device), Picky(lowbit::DType::F32));
        let causes = ["Picky gives (Tensor<2>), not (Tensor<3>)"];
        assert_refused(apply::<Tensor<3>>(f32s.clone(), &x), &causes);
        assert_refused(apply::<Tensor<2, Int>>(f32s.clone(), &x), &["not (Tensor<2, Int>)"]);
        assert_refused(apply::<Gathered>(f32s.clone(), &x), &["not (QuantizedTensor<2>, Tensor"]);
        let fp8 = apply::<Tensor<2>>(Picky(lowbit::DType::E4M3), &x);
        assert_refused(fp8, &["plain e4m3", "a quantized tensor"]);
        assert_refused(apply::<Tensor<2>>(f32s, None::<Tensor<2>>), &["at least one input"]);
        assert_refused(apply::<Gathered>(Gather, &x), &["three inputs"]);
    }
}

#[test]
fn errors_of_a_plan_or_a_launch_come_at_each_call_and_the_device_goes_on() {
    let (device, op) = (gpu(), Picky(lowbit::DType::F32));
    let (even, odd) = (random([2, 4], 1, &device), random([2, 3], 1, &device));
    for _ in 0..2 {
        assert_eq!(values(&apply::<Tensor<2>>(op.clone(), &even).unwrap()), [0.0; 8]);
        assert_refused(apply::<Tensor<2>>(op.clone(), &odd), &["rows must be even"]);
        assert_refused(apply::<Tensor<1>>(Sum, &even), &["cannot sum"]);
    }
    device.sync().unwrap();
    assert_eq!(values(&odd).len(), 6);
    assert_refused(apply::<Tensor<2>>(op, random([2, 4], 1, &Device::flex())), &["no host body"]);
}

#[test]
fn each_call_is_planned_once_and_its_result_starts_as_zeros() {
    let device = gpu();
    for call in 1..=3 {
        // Its memory goes back to the pool, for the next result to be given.
        let x = random([256, 256], 1, &device);
        let y: Tensor<2, Int> = apply(Picky(lowbit::DType::U32), x).unwrap();
        assert!(y.to_data().as_bytes().iter().all(|&byte| byte == 0));
        assert_eq!(user::PLANS.load(std::sync::atomic::Ordering::Relaxed), call);
    }
}

#[test]
fn a_tracked_input_is_refused_or_given_its_gradient() {
    let device = Device::flex().autodiff();
    let (constant, x) = (random([3], 1, &device), random([2, 2], 2, &device).require_grad());
    let refused = apply::<Tensor<1>>(Sum, (&constant, &x));
    assert!(matches!(refused, Err(Error::Tracked { input: 1, .. })));
    let untracked: Tensor<1> = apply(Sum, (&constant, x.clone().without_autodiff())).unwrap();
    assert!(untracked.is_autodiff() && !untracked.is_tracked());

    let backward = |grad: Tensor<1>| Ok((grad.clone().expand([3]), grad.expand([2, 2])));
    let sum = apply_with_gradient(Sum, (&constant, &x), backward).unwrap();
    assert_eq!(values(&sum), values(&untracked));
    assert_eq!(values(&x.grad(&(sum * 3.0).backward()).unwrap()), [3.0; 4]);
}

#[test]
#[should_panic(expected = "the gradients are")]
fn a_gradient_of_the_wrong_shape_stops_the_backward_pass() {
    let x = random([3], 1, &Device::flex().autodiff()).require_grad();
    apply_with_gradient(Sum, &x, |grad: Tensor<1>| Ok(grad)).unwrap().backward();
}
