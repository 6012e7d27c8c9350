use crate::*;
use burn::nn::LinearConfig;
use burn::optim::{GradientsParams, SgdConfig};
use burn::tensor::DType;
use lowbit_burn::{Fp8Linear, QuantizedLinear, Recipe, fake_quantize, lowbit, matmul, quantize};
use lowbit_conformance::reference::may_be_short;

const M: usize = 37;
const K: usize = 150;
const N: usize = 133;

fn layer(recipe: Recipe, device: &Device) -> Fp8Linear {
    Fp8Linear::new(LinearConfig::new(K, N).init(device), recipe)
}

/// Checks the three products of a step, each against its own operands as the reference rounds them.
fn check_step(layer: &Fp8Linear, x: Tensor<2>) {
    let Recipe { activations, weights, gradients } = layer.recipe;
    let (w, bias) = (layer.weight.val(), layer.bias.as_ref().unwrap().val());
    let (y, dy) = (layer.forward(x.clone()), random([M, N], 2, &x.device()) * 1e-4);
    let by_output = rounded(&w.clone().transpose(), weights);
    assert_product(&values(&y), &rounded(&x, activations), &by_output, K, &values(&bias));

    let grads = (y * dy.clone()).sum().backward();
    let (dx, dw) = (x.grad(&grads), w.grad(&grads));
    assert_eq!([dx.is_some(), dw.is_some()], [x.is_require_grad(), w.is_require_grad()]);
    if let Some(dx) = dx {
        assert_product(&values(&dx), &rounded(&dy, gradients), &rounded(&w, weights), N, &[]);
    }
    if let Some(dw) = dw {
        let (x, columns) = (x.transpose(), dy.transpose());
        // This is the one product with more than 64 rows, which Hopper gives to `wgmma`.
        let hopper = lowbit::Device::offline(lowbit::Target::SM_90A);
        let operands = [activations, gradients].map(|scheme| (scheme.element(), Some(scheme)));
        let short = on_hopper()
            && !format!("{:?}", x.device()).contains("Flex")
            && may_be_short(&hopper, K, operands);
        assert_within(
            error_bound(M, short),
            &values(&dw),
            &rounded(&x, activations),
            &rounded(&columns, gradients),
            M,
            &[],
        );
        assert_product(&values(&bias.grad(&grads).unwrap()), &[1.0; M], &values(&columns), M, &[]);
    }
}

#[test]
fn gradients_match_the_reference_in_every_recipe() {
    let wide = Recipe::mx().with_gradients(lowbit::DType::E5M2).unwrap();
    for device in devices().map(Device::autodiff) {
        for recipe in [Recipe::tensor(), Recipe::row(), Recipe::block(), Recipe::mx(), wide] {
            check_step(&layer(recipe, &device), random([M, K], 1, &device).require_grad());
        }
    }
}

#[test]
fn frozen_weights_constant_inputs_and_checkpointing_get_only_what_they_need() {
    for device in devices().map(|device| device.autodiff().gradient_checkpointing()) {
        let x = random([M, K], 1, &device);
        check_step(&layer(Recipe::row(), &device), x.clone());
        check_step(&layer(Recipe::row(), &device).no_grad(), x.require_grad());
    }
}

#[test]
fn an_empty_batch_gives_gradients_of_zero() {
    for device in devices().map(Device::autodiff) {
        let fp8 = layer(Recipe::mx(), &device);
        let frozen =
            QuantizedLinear::from_linear(&fp8.clone().into_linear(), Scheme::MXFP4).unwrap();
        for dims in [[2, 0, K], [0, 0, K]] {
            let x = Tensor::<3>::zeros(dims, &device).require_grad();
            for y in [fp8.forward(x.clone()), frozen.forward(x.clone())] {
                assert_eq!(y.dims(), [dims[0], 0, N]);
                let grads = y.backward();
                assert_eq!(x.grad(&grads).unwrap().dims(), dims);
                assert_eq!(values(&fp8.bias.as_ref().unwrap().grad(&grads).unwrap()), [0.0; N]);
                assert!(fp8.weight.grad(&grads).is_none_or(|dw| values(&dw) == [0.0; K * N]));
            }
        }
    }
}

#[test]
fn a_bias_can_be_trained_alone() {
    for device in devices().map(Device::autodiff) {
        let mut layer = layer(Recipe::row(), &device);
        layer.weight = layer.weight.set_require_grad(false);
        let grads = layer.forward(random([M, K], 1, &device)).backward();
        assert_eq!(values(&layer.bias.unwrap().grad(&grads).unwrap()), [M as f32; N]);
    }
}

#[test]
fn fp8_gradients_are_close_to_burns_own() {
    let device = Device::flex().autodiff();
    let (linear, x) =
        (LinearConfig::new(K, N).init(&device), random([2, M, K], 3, &device).require_grad());
    let w = linear.weight.val();
    let gradients = |y: Tensor<3>| {
        let grads = y.tanh().square().mean().backward();
        [values(&x.grad(&grads).unwrap()), values(&w.grad(&grads).unwrap())]
    };
    let exact = gradients(linear.forward(x.clone()));
    let fp8 = gradients(Fp8Linear::new(linear, Recipe::block()).forward(x.clone()));
    for (fp8, exact) in fp8.iter().zip(&exact) {
        let error: f32 = fp8.iter().zip(exact).map(|(a, b)| (a - b).powi(2)).sum();
        assert!(error < 0.08f32.powi(2) * exact.iter().map(|b| b * b).sum::<f32>(), "{error}");
    }
}

#[test]
fn a_layer_learns_on_the_device_that_it_is_forked_to() {
    let [first, second] = devices().map(Device::autodiff);
    let original = layer(Recipe::tensor(), &first);
    for device in [first, second] {
        let (mut model, mut optimizer) = (original.clone().fork(&device), SgdConfig::new().init());
        let (x, target) = (random([M, K], 4, &device), random([M, N], 5, &device));
        let mut losses = Vec::<f32>::new();
        for _ in 0..12 {
            let loss = (model.forward(x.clone()) - target.clone()).square().mean();
            let grads = GradientsParams::from_grads(loss.backward(), &model);
            model = optimizer.step(8.0, model, grads);
            losses.push(loss.into_scalar());
        }
        assert!(losses[11] < 0.05 * losses[0], "{losses:?}");
        assert_eq!(model.devices(), [device]);
    }
}

#[test]
fn bf16_inputs_train_f32_master_weights() {
    let device = Device::flex().autodiff();
    let (layer, x) = (layer(Recipe::mx(), &device), random([M, K], 6, &device));
    let x = x.cast(DType::BF16).require_grad();
    let y = layer.forward(x.clone());
    let (dtype, grads) = (y.dtype(), y.sum().backward());
    let found = [x.grad(&grads), layer.weight.grad(&grads)].map(|grad| grad.unwrap().dtype());
    assert_eq!((dtype, found), (DType::BF16, [DType::BF16, DType::F32]));
}

#[test]
fn fake_quantization_rounds_forwards_and_passes_gradients_back() {
    for device in devices().map(Device::autodiff) {
        let (x, dy) =
            (random([2, 5, 150], 7, &device).require_grad(), random([2, 5, 150], 8, &device));
        for scheme in schemes() {
            let y = fake_quantize(x.clone(), scheme).unwrap();
            assert_eq!(values(&y), rounded(&x, scheme));
            assert_eq!(values(&x.grad(&(y * dy.clone()).sum().backward()).unwrap()), values(&dy));
        }
    }
}

#[test]
fn gradients_pass_through_frozen_quantized_weights() {
    for device in devices().map(Device::autodiff) {
        let linear = LinearConfig::new(K, N).init(&device);
        let layer = QuantizedLinear::from_linear(&linear, Scheme::MXFP4).unwrap();
        let (x, dy) = (random([M, K], 9, &device).require_grad(), random([M, N], 10, &device));
        let grads = (layer.forward(x.clone()) * dy.clone()).sum().backward();
        let w = layer.weight.dequantize(DType::F32).unwrap().transpose();
        assert_product(&values(&x.grad(&grads).unwrap()), &values(&dy), &values(&w), N, &[]);
        assert_eq!(GradientsParams::from_grads(grads, &layer).len(), 1);

        // One input against three matrices of weights gets the sum of their gradients.
        let (x, w) =
            (random([1, 1, 32], 11, &device).require_grad(), random([3, 5, 32], 12, &device));
        let w = quantize(w, Scheme::MXFP8).unwrap();
        let dx = x.grad(&matmul(x.clone(), &w).unwrap().sum().backward()).unwrap();
        let w = w.dequantize(DType::F32).unwrap().reshape([15, 32]).transpose();
        assert_product(&values(&dx), &[1.0; 15], &values(&w), 15, &[]);
    }
}
