//! Activation functions, from their definitions, in f64.

use lowbit::Activation;
use std::f64::consts::PI;

/// The standard normal distribution function, by its series of positive terms.
fn normal(x: f64) -> f64 {
    if x.abs() > 9.0 {
        return f64::from(x > 0.0);
    }
    let (mut term, mut sum) = (x, x);
    for n in 1..200 {
        term *= x * x / f64::from(2 * n + 1);
        sum += term;
    }
    0.5 + sum * (-x * x / 2.0).exp() / (2.0 * PI).sqrt()
}

/// `activation` of `x`, or its limit if `x` is infinite.
pub fn activated(x: f64, activation: Activation) -> f64 {
    match activation {
        _ if x == f64::NEG_INFINITY => 0.0,
        Activation::Relu if x <= 0.0 => 0.0,
        Activation::Relu => x,
        Activation::Gelu => x * normal(x),
        Activation::GeluTanh => {
            x / 2.0 * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh())
        }
        Activation::Silu => x / (1.0 + (-x).exp()),
    }
}
