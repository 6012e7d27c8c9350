use crate::*;
use burn::tensor::DType;
use lowbit_burn::{QuantizedTensor, matmul, quantize};
use lowbit_conformance::expect_quantized;

fn assert_quantizes<const D: usize>(tensor: Tensor<D>, scheme: Scheme) {
    let quantized = quantize(tensor.clone(), scheme).unwrap();
    assert_eq!((quantized.dims(), quantized.device()), (tensor.dims(), tensor.device()));
    expect_quantized(&quantized.to_lowbit().unwrap(), &values(&tensor)).unwrap();
    assert_eq!(values(&quantized.dequantize(DType::F32).unwrap()), rounded(&tensor, scheme));
}

#[test]
fn every_scheme_gives_the_references_bits() {
    for device in devices() {
        for scheme in schemes() {
            assert_quantizes(random([2, 5, 150], 1, &device), scheme);
        }
    }
}

#[test]
fn views_and_results_of_burns_own_ops_are_read_in_place() {
    for device in devices() {
        let base = random([4, 40, 64], 2, &device);
        assert_quantizes(base.clone().swap_dims(1, 2), Scheme::MXFP4);
        assert_quantizes(base.clone().permute([1, 0, 2]), Scheme::MXFP4);
        assert_quantizes(base.clone().slice(s![1..3, 8..24, ..]), Scheme::MXFP4);
        assert_quantizes(base.clone().slice(s![.., ..;3, 3..50]), Scheme::MXFP4);
        assert_quantizes(base.clone().flip([0, 2]), Scheme::MXFP4);
        assert_quantizes(base.clone() * 3.0 + 1.0, Scheme::MXFP4);
        assert_quantizes(random([33], 3, &device), Scheme::MXFP4);
        assert_quantizes(random([1, 1, 64], 3, &device).expand([2, 3, 2, 2, 64]), Scheme::MXFP4);
    }
}

#[test]
fn burn_can_work_in_place_on_a_result_and_leaves_the_operands_alone() {
    for device in devices() {
        let x = random([3, 64], 4, &device);
        let (before, quantized) = (values(&x), quantize(x.clone(), Scheme::MXFP8).unwrap());
        let doubled = quantized.dequantize(DType::F32).unwrap().mul_scalar(2.0).reshape([192]);
        let expected: Vec<_> = rounded(&x, Scheme::MXFP8).iter().map(|it| 2.0 * it).collect();
        assert_eq!((values(&doubled), values(&x)), (expected, before));
    }
}

#[test]
fn products_are_within_the_bound_in_every_scheme() {
    for device in devices() {
        let (x, w) = (random([2, 3, 150], 5, &device), random([21, 150], 6, &device));
        for scheme in schemes() {
            let (quantized, expected) = (quantize(w.clone(), scheme).unwrap(), rounded(&w, scheme));
            let y = matmul(x.clone(), &quantized).unwrap();
            assert_eq!(y.dims(), [2, 3, 21]);
            assert_product(&values(&y), &values(&x), &expected, 150, &[]);
        }
        let (a, b) = (Scheme::FP8_ROW, Scheme::NVFP4);
        let y =
            quantize(x.clone(), a).unwrap().matmul(&quantize(w.clone(), b).unwrap(), DType::F32);
        assert_product(&values(&y.unwrap()), &rounded(&x, a), &rounded(&w, b), 150, &[]);
    }
}

#[test]
fn leading_axes_broadcast_and_one_row_is_a_matrix() {
    for device in devices() {
        let (x, w) = (random([1, 4, 64], 7, &device), random([3, 5, 64], 8, &device));
        let y = matmul(x.clone(), &quantize(w.clone(), Scheme::MXFP8).unwrap()).unwrap();
        assert_eq!(y.dims(), [3, 4, 5]);
        for (y, w) in values(&y).chunks(20).zip(rounded(&w, Scheme::MXFP8).chunks(5 * 64)) {
            assert_product(y, &values(&x), w, 64, &[]);
        }
        let (row, w) = (random([64], 9, &device), w.reshape([15, 64]));
        let y = matmul(row.clone(), &quantize(w.clone(), Scheme::MXFP8).unwrap()).unwrap();
        assert_product(&values(&y), &values(&row), &rounded(&w, Scheme::MXFP8), 64, &[]);
    }
}

#[test]
fn odd_sizes_of_sixteen_bit_floats_go_in_and_come_out() {
    for device in devices() {
        // Small integers are exact in every type here.
        let integers = |shape: [usize; 2], seed, dtype| {
            let data = TensorData::new(Random::new(seed).integers(shape[0] * shape[1], 2), shape);
            Tensor::<2>::from_data(data, (&device, dtype))
        };
        for dtype in [DType::F16, DType::BF16] {
            let (x, w) = (integers([3, 33], 1, dtype), integers([5, 33], 2, dtype));
            let quantized = quantize(w.clone(), Scheme::MXFP8).unwrap();
            assert_eq!(values(&quantized.dequantize(dtype).unwrap()), values(&w));
            let y = matmul(x.clone(), &quantized).unwrap();
            assert_eq!(y.dtype(), dtype);
            assert_product(&values(&y), &values(&x), &values(&w), 33, &[]);
        }
    }
}

#[test]
fn an_empty_batch_has_an_empty_product_and_zeros_are_zeros() {
    for device in devices() {
        let zeros = QuantizedTensor::zeros([4, 64], Scheme::NVFP4, &device).unwrap();
        assert_eq!(values(&zeros.dequantize(DType::F32).unwrap()), [0.0; 256]);
        let y = matmul(Tensor::<2>::zeros([0, 64], &device), &zeros).unwrap();
        assert_eq!((y.dims(), values(&y)), ([0, 4], vec![]));
    }
}

#[test]
fn threads_share_weights_that_another_made() {
    for device in devices() {
        let w = quantize(random([24, 128], 10, &device), Scheme::MXFP4).unwrap();
        let product = |seed| values(&matmul(random([2, 128], seed, &device), &w).unwrap());
        let together = std::thread::scope(|scope| {
            [0, 1, 2, 3].map(|seed| scope.spawn(move || product(seed))).map(|it| it.join().unwrap())
        });
        assert_eq!(together, [0, 1, 2, 3].map(product));
    }
}
