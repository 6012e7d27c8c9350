//! Attention. Each mix of types and options compiles a kernel, so each case combines several.

use crate::Suite;
use crate::attention::{Call, Damage, Mask};
use crate::check::TryEach;
use crate::products::Held::{self, In, Plain};
use crate::views::View;
use lowbit::{DType, Scheme};

/// One new token, over a cache that is long enough to be split.
const DECODE: Call = Call {
    batch: 1,
    heads: 4,
    kv_heads: 1,
    queries: 1,
    capacity: 1500,
    head_size: 64,
    q: DType::BF16,
    k: Plain(DType::BF16),
    v: Plain(DType::BF16),
    output: None,
    views: [View::Dense; 3],
    mask: Mask::None,
    scale: None,
    lengths: None,
    query_lengths: None,
    page_size: None,
    large_scores: false,
    damage: &[],
};

/// More queries and keys than one tile has.
const PROMPT: Call = Call { heads: 2, queries: 100, capacity: 150, mask: Mask::Causal, ..DECODE };

/// `call`, with keys and values held alike.
fn cache(held: Held, call: Call) -> Call {
    Call { k: held, v: held, ..call }
}

fn with_element(scheme: Scheme, element: DType) -> Held {
    In(scheme.with_element(element).expect("FP8 schemes take any FP8 element"))
}

pub(crate) fn add(suite: &mut Suite) {
    for (kind, cases) in [("decode", decoding()), ("prompt", prompts())] {
        for (name, calls) in cases {
            suite.add(format!("attention/{kind} {name}"), async move |device| {
                calls.iter().try_each(async |call| call.check(device).await).await
            });
        }
    }
}

fn decoding() -> Vec<(&'static str, Vec<Call>)> {
    let plain = Call { heads: 8, kv_heads: 2, head_size: 128, ..DECODE };
    let ragged = Call {
        batch: 3,
        heads: 3,
        q: DType::F32,
        k: with_element(Scheme::FP8_TENSOR, DType::E4M3Fnuz),
        v: with_element(Scheme::FP8_ROW, DType::E4M3Fnuz),
        lengths: Some(&[1437, 0, 1]),
        ..DECODE
    };
    let paged = Call {
        batch: 2,
        heads: 8,
        capacity: 1504,
        head_size: 96,
        q: DType::F16,
        lengths: Some(&[77, 1499]),
        page_size: Some(16),
        ..DECODE
    };
    let speculative = Call {
        batch: 2,
        heads: 2,
        kv_heads: 2,
        queries: 4,
        head_size: 80,
        mask: Mask::Window(1100),
        lengths: Some(&[1500, 2]),
        query_lengths: Some(&[3, 4]),
        page_size: Some(5),
        ..DECODE
    };
    let large = Call {
        heads: 2,
        head_size: 32,
        k: Plain(DType::F16),
        v: Plain(DType::E5M2),
        q: DType::F16,
        output: Some(DType::F32),
        large_scores: true,
        ..DECODE
    };
    let strided = Call {
        heads: 2,
        kv_heads: 2,
        queries: 2,
        capacity: 300,
        head_size: 256,
        k: In(Scheme::FP8_GROUP),
        v: In(Scheme::MXFP6),
        views: [View::Window, View::TokenMajor, View::Pitched],
        mask: Mask::Causal,
        scale: Some(-0.11),
        ..DECODE
    };
    let damaged = Call {
        batch: 8,
        heads: 2,
        kv_heads: 2,
        capacity: 640,
        head_size: 32,
        lengths: Some(&[641, u32::MAX, 40, 600, 600, 40, 40, 640]),
        query_lengths: Some(&[1, 1, 2, 1, 1, 1, 0, 1]),
        page_size: Some(32),
        damage: &[
            Damage::Page { sequence: 3, token: 599 },
            Damage::Key { sequence: 4, token: 530 },
            Damage::Value { sequence: 5, token: 0 },
        ],
        ..DECODE
    };
    vec![
        ("fp8-row with grouped queries", vec![cache(In(Scheme::FP8_ROW), plain)]),
        ("FNUZ in a ragged batch", vec![ragged]),
        ("mxfp4 in shuffled pages", vec![cache(In(Scheme::MXFP4), paged)]),
        ("nvfp4 with speculative tokens in a window", vec![cache(In(Scheme::NVFP4), speculative)]),
        ("f16 and e5m2 with large scores", vec![large]),
        ("fp8-group and mxfp6 in strided views", vec![strided]),
        ("gives NaN for bad lengths, pages and tokens", vec![cache(In(Scheme::MXFP8), damaged)]),
    ]
}

fn prompts() -> Vec<(&'static str, Vec<Call>)> {
    let plain =
        Call { head_size: 128, k: In(Scheme::FP8_TENSOR), v: In(Scheme::FP8_ROW), ..PROMPT };
    let ragged = Call {
        batch: 3,
        heads: 3,
        q: DType::F16,
        k: with_element(Scheme::FP8_ROW, DType::E4M3Fnuz),
        v: with_element(Scheme::FP8_TENSOR, DType::E4M3Fnuz),
        // The last sequence has more queries than keys, so its first queries see nothing.
        lengths: Some(&[141, 0, 30]),
        query_lengths: Some(&[67, 5, 41]),
        ..PROMPT
    };
    let window = Call {
        capacity: 168,
        head_size: 96,
        k: In(Scheme::MXFP4),
        v: In(Scheme::NVFP4),
        mask: Mask::Window(37),
        lengths: Some(&[163]),
        page_size: Some(24),
        ..PROMPT
    };
    let unmasked = Call {
        heads: 1,
        queries: 70,
        head_size: 256,
        q: DType::F32,
        mask: Mask::None,
        scale: Some(0.1),
        ..PROMPT
    };
    let large = Call {
        kv_heads: 2,
        head_size: 80,
        views: [View::TokenMajor, View::Transposed, View::TokenMajor],
        large_scores: true,
        ..PROMPT
    };
    let damaged = Call {
        batch: 6,
        kv_heads: 2,
        queries: 70,
        capacity: 96,
        head_size: 32,
        k: In(Scheme::FP8_TENSOR),
        v: Plain(DType::F16),
        output: Some(DType::F16),
        lengths: Some(&[97, 90, 90, 90, 90, 96]),
        query_lengths: Some(&[70, 71, 70, 70, 70, 70]),
        page_size: Some(16),
        damage: &[
            Damage::Page { sequence: 2, token: 70 },
            Damage::Key { sequence: 3, token: 40 },
            Damage::Value { sequence: 4, token: 89 },
        ],
        ..PROMPT
    };
    let empty = [
        Call { batch: 0, ..plain },
        Call { heads: 0, ..plain },
        Call { queries: 0, ..plain },
        Call { capacity: 0, ..plain },
    ];
    vec![
        ("fp8-tensor and fp8-row", vec![plain]),
        ("FNUZ in a ragged batch", vec![ragged]),
        ("mxfp4 and nvfp4 in a window of shuffled pages", vec![window]),
        ("fp8-block with no mask", vec![cache(In(Scheme::FP8_BLOCK), unmasked)]),
        ("bf16 with large scores in strided views", vec![large]),
        ("gives NaN for bad lengths, pages and tokens", vec![damaged]),
        ("in empty shapes", empty.into()),
    ]
}
