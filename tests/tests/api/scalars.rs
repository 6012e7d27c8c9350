//! The scalar types, against the independent reference.

use lowbit::cubecl::CubeElement;
use lowbit::cubecl::ir::{ElemType, FloatKind, UIntKind};
use lowbit::*;
use lowbit_conformance::reference::Float;
use num_traits::{AsPrimitive, Bounded, FromPrimitive, One, Zero};

const MODES: [Overflow; 2] = [Overflow::Saturate, Overflow::NonFinite];

fn same(a: f64, b: f64) -> bool {
    a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan()
}

macro_rules! for_each_scalar {
    ($scalar:ident, $float:ident => $body:block) => {
        for_each_scalar!($scalar, $float => $body; E4M3 E5M2 E4M3Fnuz E5M2Fnuz E2M3 E3M2 E2M1 E8M0)
    };
    ($scalar:ident, $float:ident => $body:block; $($each:ident)*) => {{$({
        type $scalar = $each;
        let $float = Float::of($each::DTYPE);
        $body
    })*}};
}

#[test]
fn every_code_widens_exactly_and_is_classified() {
    for_each_scalar!(T, float => {
        for byte in 0..=u8::MAX {
            // Any byte can be viewed as a scalar, so bits above the format's width must not count.
            let value: T = bytemuck::cast(byte);
            let expected = float.value(u32::from(byte) % (1 << float.bits));
            assert!(same(value.to_f64(), expected) && same(value.to_f32().into(), expected), "{} {byte:#x}", T::DTYPE);
            assert!(same(value.to_bf16().to_f64(), expected));
            assert!(same(value.to_f16().to_f64(), expected) || T::DTYPE == DType::E8M0);
            assert_eq!((value.is_nan(), value.is_infinite()), (expected.is_nan(), expected.is_infinite()));
            assert_eq!(value.to_bits(), T::from_bits(byte).to_bits());
        }
    });
}

#[test]
fn an_f64_rounds_once_on_both_sides_of_every_midpoint() {
    for_each_scalar!(T, float => {
        let midpoints = (0..=float.max_code).map(|code| (float.magnitude(code) + float.magnitude(code + 1)) / 2.0);
        let near = midpoints.flat_map(|point| [point.next_down(), point, point.next_up()]);
        for value in near.chain([0.0, 1e-300, 1e300, f64::INFINITY, f64::NAN]).flat_map(|value| [value, -value]) {
            for overflow in MODES {
                let actual = T::from_f64_with(value, overflow).to_bits();
                assert_eq!(u32::from(actual), float.nearest(value, overflow), "{} {value:e} {overflow:?}", T::DTYPE);
            }
        }
    });
    assert_eq!(E4M3::from_f64(1.0625 + 2f64.powi(-40)).to_bits(), 0x39);
}

#[test]
fn every_f16_and_bf16_converts_singly_and_in_pairs() {
    for_each_scalar!(T, float => {
        for (bits, overflow) in (0..=u16::MAX).flat_map(|bits| MODES.map(|overflow| (bits, overflow))) {
            let (half, brain) = (f16::from_bits(bits), bf16::from_bits(bits));
            let expected = [half.to_f64(), brain.to_f64()].map(|value| float.nearest(value, overflow) as u8);
            assert_eq!([T::from_f16_with(half, overflow), T::from_bf16_with(brain, overflow)].map(T::to_bits), expected);
            assert_eq!(T::from_f32x2([half.to_f32(), brain.to_f32()], overflow).map(T::to_bits), expected);
            assert_eq!(T::from_f16x2([f16::ONE, half], overflow).map(T::to_bits), [T::ONE.to_bits(), expected[0]]);
        }
    });
}

#[test]
fn the_limits_are_the_published_ones() {
    macro_rules! limits {
        ($($type:ident),*) => {
            [$([$type::MAX, $type::MIN_POSITIVE, $type::MIN_POSITIVE_SUBNORMAL, $type::EPSILON, -$type::MIN].map(f32::from)),*]
        };
    }
    let two = |power| 2f32.powi(power);
    let expected = [
        [448.0, two(-6), two(-9), 0.125, 448.0],
        [57344.0, two(-14), two(-16), 0.25, 57344.0],
        [240.0, two(-7), two(-10), 0.125, 240.0],
        [57344.0, two(-15), two(-17), 0.25, 57344.0],
        [7.5, 1.0, 0.125, 0.125, 7.5],
        [28.0, 0.25, 0.0625, 0.25, 28.0],
        [6.0, 1.0, 0.5, 0.5, 6.0],
    ];
    assert_eq!(limits!(E4M3, E5M2, E4M3Fnuz, E5M2Fnuz, E2M3, E3M2, E2M1), expected);
    assert_eq!(
        [E8M0::MIN, E8M0::ONE, E8M0::MAX].map(f64::from),
        [2f64.powi(-127), 1.0, 2f64.powi(127)]
    );
    assert_eq!(
        [E5M2::INFINITY, E5M2::NEG_INFINITY].map(f32::from),
        [f32::INFINITY, f32::NEG_INFINITY]
    );
}

#[test]
fn scalars_compare_by_value_and_total_cmp_orders_codes() {
    assert_eq!(E4M3::ZERO, -E4M3::ZERO);
    assert_ne!(E4M3::NAN, E4M3::NAN);
    assert_eq!(((-E4M3Fnuz::ZERO).to_bits(), (-E4M3Fnuz::NAN).to_bits()), (0x00, 0x80));
    for_each_scalar!(T, float => {
        let mut values: Vec<_> = (0..1u32 << float.bits).map(|code| T::from_bits(code as u8)).collect();
        values.sort_by(T::total_cmp);
        assert!(values.windows(2).all(|pair| pair[0].total_cmp(&pair[1]).is_lt()));
        let numbers = values.iter().skip_while(|value| value.is_nan()).take_while(|value| !value.is_nan());
        assert_eq!(numbers.clone().count(), values.iter().filter(|value| !value.is_nan()).count());
        assert!(numbers.is_sorted());
    });
}

#[test]
fn text_and_serde_give_every_value_back() {
    for_each_scalar!(T, float => {
        for value in (0..1u32 << float.bits).map(|code| T::from_bits(code as u8)) {
            for text in [format!("{value}"), format!("{value:e}")] {
                assert!(same(text.parse::<T>().unwrap().to_f64(), value.to_f64()), "{} {text}", T::DTYPE);
            }
            let stored: T = serde_json::from_str(&serde_json::to_string(&value).unwrap()).unwrap();
            assert_eq!(stored.to_bits(), value.to_bits());
        }
    });
    assert!("one".parse::<E4M3>().is_err());
    assert_eq!(format!("{:>6.2}", E4M3::from_f32(1.5)), "  1.50");
    assert_eq!("1e999".parse(), Ok(E5M2::MAX));
}

#[test]
fn text_rounds_once_even_past_the_precision_of_f64() {
    let parse = |text: &str| text.parse::<E4M3>().unwrap().to_f32();
    assert_eq!(parse("1.0625"), 1.0);
    assert_eq!(parse("1.06250000000000000000000001"), 1.125);
    assert_eq!(parse("-0118.74999999999999999999999e-2"), -1.125);
    assert_eq!("4.99999999999999999999999".parse::<E2M1>().unwrap().to_f32(), 4.0);
    assert_eq!("9.99999999999999999999999".parse::<E3M2>().unwrap().to_f32(), 10.0);
}

#[test]
fn fp4_pairs_pack_the_first_value_low() {
    let pair = E2M1x2::from_f32x2([1.0, 6.0]);
    assert_eq!(
        (pair.to_bits(), pair.to_f64x2(), pair.to_string()),
        (0x72, [1.0, 6.0], "[1, 6]".into())
    );
    for pair in (0..=u8::MAX).map(E2M1x2::from_bits) {
        assert_eq!(E2M1x2::pack(pair.unpack()).to_bits(), pair.to_bits());
        assert_eq!(pair.to_string().parse::<E2M1x2>().unwrap().to_bits(), pair.to_bits());
    }
    assert!("1, 6".parse::<E2M1x2>().is_err());
}

#[test]
fn cubecl_is_never_told_that_fnuz_is_ocp() {
    assert_eq!([E4M3Fnuz::cube_type(), E5M2Fnuz::cube_type()], [ElemType::UInt(UIntKind::U8); 2]);
    assert_eq!(E4M3::cube_type(), ElemType::Float(FloatKind::E4M3));
    assert_eq!((E4M3Fnuz::type_name(), E3M2::maximum_value().to_f32()), ("e4m3fnuz", 28.0));
    let bytes = [0x38, 0xC0];
    assert_eq!(E4M3::from_bytes(&bytes), [1.0, -2.0].map(E4M3::from_f32));
    assert_eq!(E4M3::as_bytes(E4M3::from_bytes(&bytes)).as_ptr(), bytes.as_ptr());
}

#[test]
fn float8s_and_cubecls_types_have_the_same_bits() {
    for byte in 0..=u8::MAX {
        let (narrow, wide) = (E4M3::from_bits(byte), E5M2::from_bits(byte));
        assert!(same(float8::F8E4M3::from(narrow).to_f64(), narrow.to_f64()));
        assert!(same(cubecl_common::e5m2::from(wide).to_f64(), wide.to_f64()));
        assert_eq!(E4M3::from(cubecl_common::e4m3::from(narrow)).to_bits(), byte);
        assert_eq!(E5M2::from(float8::F8E5M2::from(wide)).to_bits(), byte);
    }
}

#[test]
fn num_traits_round_once_and_saturate() {
    let number = E4M3::from_f32;
    assert_eq!(number(3.0) * number(3.5) + E4M3::one(), number(11.0));
    assert_eq!(E4M3::max_value() + E4M3::max_value(), E4M3::MAX);
    assert!((number(2.0) - number(2.0)).is_zero());
    assert_eq!(AsPrimitive::<i32>::as_(number(-2.75)), -2);
    assert_eq!(E8M0::from_u64((3 << 60) - 1).unwrap().to_f64(), 2f64.powi(61));
}
