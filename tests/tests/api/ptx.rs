//! PTX's type names.

use lowbit::PtxType::{self, *};

fn names(keep: impl Fn(PtxType) -> bool) -> String {
    PtxType::ALL
        .iter()
        .filter(|&&ty| keep(ty))
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(" ")
}

#[test]
fn each_type_has_its_name_and_class() {
    let floats = "f16 f16x2 bf16 bf16x2 f32 f64 tf32 e4m3 e5m2 e2m3 e3m2 e2m1";
    assert_eq!(names(PtxType::is_integer), "u8 u16 u32 u64 s8 s16 s32 s64");
    assert_eq!(names(PtxType::is_float), floats);
    assert_eq!(names(PtxType::is_signed), format!("s8 s16 s32 s64 {floats}"));
    assert_eq!(names(|ty| !ty.is_integer() && !ty.is_float()), "b8 b16 b32 b64 b128 pred");
    assert!(PtxType::ALL.iter().all(|ty| ty.as_ptx_str() == format!(".{ty}")));
}

#[test]
fn widths_count_bits_and_sizes_are_at_least_a_byte() {
    let sizes =
        [E2M1, E3M2, F16x2, BF16x2, TF32, B128, Pred].map(|ty| (ty.bit_width(), ty.size_bytes()));
    assert_eq!(sizes, [(4, 1), (6, 1), (32, 4), (32, 4), (32, 4), (128, 16), (1, 1)]);
}

#[test]
fn alternate_floats_are_declared_as_bits() {
    assert_eq!(
        [BF16, BF16x2, TF32, E4M3, E2M1, F16, F32, S8, Pred].map(PtxType::reg_type),
        [B16, B32, B32, B8, B8, F16, F32, S8, Pred]
    );
}
