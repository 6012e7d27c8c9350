//! Attention on Burn's tensors, against f64.

use crate::*;
use burn::tensor::{DType, Int};
use lowbit_burn::{attention, quantize};

const HEAD: usize = 32;

/// One query's result, from the rows of the cache that it sees.
fn attend(q: &[f32], k: &[f32], v: &[f32], rows: &[usize], scale: f64) -> Vec<f64> {
    let score = |&row: &usize| Product::of(q, &k[row * HEAD..][..HEAD]).sum * scale;
    let weights: Vec<_> = rows.iter().map(score).map(f64::exp).collect();
    let column = |col| {
        let terms = rows.iter().zip(&weights).map(|(row, it)| it * f64::from(v[row * HEAD + col]));
        terms.sum::<f64>() / weights.iter().sum::<f64>()
    };
    (0..HEAD).map(column).collect()
}

#[test]
fn attention_follows_a_page_table_and_a_negative_length_gives_nan() {
    // Three sequences, with two queries for each of two heads that share a KV head. A page has 4 tokens.
    let (table, lengths, query_lengths) = ([[2, 0], [1, -1], [0, 1]], [7, 3, -2], [2, 1, 2]);
    for device in devices() {
        let q = random([3, 2, 2, HEAD], 1, &device).swap_dims(1, 2);
        let (k, v) = (random([3, 1, 4, HEAD], 2, &device), random([3, 1, 4, HEAD], 3, &device));
        let (keys, small) = (rounded(&k, Scheme::MXFP8), quantize(k, Scheme::MXFP8).unwrap());
        let found = attention(&q, &small, &v)
            .window(5)
            .causal()
            .scale(0.25)
            .lengths(&Tensor::from_ints(lengths, &device))
            .query_lengths(&Tensor::from_ints(query_lengths, &device))
            .pages(&Tensor::<2, Int>::from_ints(table, &device))
            .run()
            .unwrap();
        assert_eq!(found.dims(), [3, 2, 2, HEAD]);

        let (q, v) = (values(&q), values(&v));
        for (row, found) in values(&found).chunks(HEAD).enumerate() {
            let (sequence, query) = (row / 4, row as i32 % 2);
            if lengths[sequence] < 0 {
                assert!(found.iter().all(|value| value.is_nan()), "row {row} on {device:?}");
            } else if query >= query_lengths[sequence] {
                assert_eq!(found, [0.0; HEAD], "row {row} on {device:?}");
            } else {
                let position = lengths[sequence] - query_lengths[sequence] + query;
                let place = |token: i32| table[sequence][token as usize / 4] * 4 + token % 4;
                let seen = (position - 4).max(0)..=position;
                let seen: Vec<_> = seen.map(|token| place(token) as usize).collect();
                let expected = attend(&q[row * HEAD..][..HEAD], &keys, &v, &seen, 0.25);
                let is_close = |(&a, b): (&f32, &f64)| (f64::from(a) - b).abs() < 5e-4;
                assert!(found.iter().zip(&expected).all(is_close), "{found:?} is not {expected:?}");
            }
        }
    }
}

#[test]
fn attention_is_causal_on_request_and_writes_the_type_asked_for() {
    let x = random([1, 1, 3, HEAD], 1, &Device::flex());
    let found = attention(&x, &x, &x).causal().output(DType::F16).run().unwrap();
    assert_eq!(found.dtype(), DType::F16);
    // The first query sees only itself.
    assert_eq!(values(&found)[..HEAD], values(&x.cast(DType::F16))[..HEAD]);
}

#[test]
fn attention_refuses_misfits_and_gradients_at_the_call() {
    for device in devices() {
        let (q, cache) = (random([1, 3, 1, HEAD], 1, &device), random([1, 2, 4, HEAD], 2, &device));
        assert_refused(attention(&q, &cache, &cache).run(), &["3 query heads", "2 KV heads"]);
        assert_refused(attention(&q, &q, &q).output(DType::I32).run(), &["not i32"]);
        let tracked = q.clone().autodiff().require_grad();
        assert_refused(attention(&q, &q, &tracked).run(), &["input 2", "needs a gradient"]);
    }
}
