//! Element types in plain CubeCL kernels, and in transfers.

use lowbit::cubecl::{self, ir::ElemType, prelude::*};
use lowbit::kernel::RUN;
use lowbit::kernel::packed::{self, Packed};
use lowbit::{DType, Device, E2M1, E3M2, E4M3, E4M3Fnuz, Element, Error, Result, Storable};
use lowbit::{Target, bf16};
use lowbit_conformance::Random;
use lowbit_tests::MachineCode;

/// Triples each word of row `CUBE_POS`, in software or on a target.
#[cube(launch, create_dummy_kernel)]
fn words_kernel<E: Element>(
    x: &Tensor<Packed<E>>,
    y: &mut [Packed<E>],
    #[comptime] target: Option<Target>,
) {
    let word = x[CUBE_POS * x.stride(0) + UNIT_POS as usize];
    let mut values = if comptime![target.is_some()] {
        packed::unpack_on::<E>(word, comptime![target.unwrap()])
    } else {
        packed::unpack::<E>(word)
    };
    #[unroll]
    for i in 0..values.len() {
        values[i] *= 3.0f32;
    }
    y[ABSOLUTE_POS] = if comptime![target.is_some()] {
        packed::pack_on::<E>(&values, comptime![target.unwrap()])
    } else {
        packed::pack::<E>(&values)
    };
}

#[cube(launch, create_dummy_kernel)]
fn runs_kernel<E: Element>(x: &[Packed<E>], y: &mut [Packed<E>]) {
    let mut values = packed::load_run::<E>(x, ABSOLUTE_POS);
    #[unroll]
    for i in 0..RUN {
        values[i] *= 3.0f32;
    }
    packed::store_run::<E>(y, ABSOLUTE_POS, &values);
}

fn by_words<E: Element>(x: &lowbit::Tensor, target: Option<Target>) -> Result<lowbit::Tensor> {
    let launcher = x.device().launcher()?;
    let (input, (y, output)) =
        (launcher.packed_tensor::<E>(x)?, launcher.packed_output::<E>(x.shape())?);
    let grid = launcher.grid(x.shape()[0], input.shape()[1])?;
    lowbit::launch!(grid, words_kernel::<E>, input, output, target)?;
    Ok(y)
}

fn by_runs<E: Element>(x: &lowbit::Tensor) -> Result<lowbit::Tensor> {
    let launcher = x.device().launcher()?;
    let (input, (y, output)) =
        (launcher.packed_slice::<E>(x)?, launcher.packed_output::<E>(x.shape())?);
    lowbit::launch!(launcher.grid(1, 32)?, runs_kernel::<E>, input, output)?;
    Ok(y)
}

/// The host's casts are the reference. Rows of the input are padded, and the last run is partial.
fn check<E: Element>(triple: impl Fn(&lowbit::Tensor) -> Result<lowbit::Tensor>) -> Result<()> {
    let (host, scale) = (Device::host(), E::FORMAT.max_value().min(1e6) / 4.0);
    let values: Vec<_> = Random::new(1).normals(3 * 32).iter().map(|it| it * scale).collect();
    let wide = host.tensor(&values, [3, 32])?.cast(E::DTYPE)?;
    let exact = wide.slice(1, 0..24)?.cast(DType::F32)?.to_vec::<f32>()?;
    let tripled: Vec<_> = exact.iter().map(|value| value * 3.0).collect();
    let expected = host.tensor(&tripled, [3, 24])?.cast(E::DTYPE)?.to_bytes()?;
    let x = wide.to_device(&Device::parse("wgpu")?)?.slice(1, 0..24)?;
    assert_eq!(triple(&x)?.to_bytes()?, expected, "{}", E::DTYPE);
    Ok(())
}

#[test]
fn a_plain_kernel_unpacks_and_packs_words_and_runs() -> Result<()> {
    check::<E4M3Fnuz>(|x| by_words::<E4M3Fnuz>(x, None))?;
    check::<E2M1>(|x| by_words::<E2M1>(x, None))?;
    check::<bf16>(|x| by_words::<bf16>(x, None))?;
    check::<E3M2>(|x| by_runs::<E3M2>(&x.contiguous()?))
}

#[test]
fn a_plain_kernel_gets_the_chips_conversions_only_when_it_asks() -> Result<()> {
    for (target, instruction) in
        [(Target::SM_89, "F2FP.SATFINITE.E4M3"), (Target::GFX1201, "v_cvt_pk_fp8_f32")]
    {
        let device = Device::offline(target);
        for asked in [None, Some(target)] {
            by_words::<E4M3>(&device.zeros(DType::E4M3, [2, 128])?, asked)?;
            let code = MachineCode::compile(&device.take_sources()[0].text, target);
            assert_eq!(code.count(instruction) > 0, asked.is_some(), "{target}");
        }
    }
    Ok(())
}

#[test]
fn a_tensor_that_is_not_words_of_the_element_is_refused() -> Result<()> {
    let device = Device::offline(Target::WGSL);
    let x = device.zeros(DType::E4M3, [4, 32])?;
    assert!(matches!(by_runs::<E4M3Fnuz>(&x), Err(Error::Type { .. })));
    for view in [x.transpose()?, x.slice(1, 0..6)?, x.slice(0, 1..4)?] {
        assert!(matches!(by_runs::<E4M3>(&view), Err(Error::Shape(_))));
        assert!(matches!(by_words::<E4M3>(&view, None), Err(Error::Shape(_))));
    }
    let foreign = Device::host().zeros(DType::E4M3, [4])?;
    assert!(matches!(
        device.launcher()?.packed_slice::<E4M3>(&foreign),
        Err(Error::MixedDevices(..))
    ));
    let sixes = by_words::<E3M2>(&device.zeros(DType::E3M2, [1, 16])?, None);
    assert!(matches!(sixes, Err(Error::Rule(rule)) if rule.contains("straddle")));
    Ok(())
}

/// Bytes that say they are E4M3, and that tell CubeCL the same only if `HONEST`.
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
struct Own<const HONEST: bool>(u8);

impl<const HONEST: bool> Storable for Own<HONEST> {
    const DTYPE: DType = DType::E4M3;
}

/// Its conversions give constants, so that a transfer which bypasses them shows.
impl<const HONEST: bool> CubeElement for Own<HONEST> {
    fn type_name() -> &'static str {
        "own"
    }
    fn as_bytes(slice: &[Self]) -> &[u8] {
        &[7; 4][..slice.len()]
    }
    fn from_bytes(bytes: &[u8]) -> &[Self] {
        &[Self(9); 4][..bytes.len()]
    }
    fn cube_type() -> ElemType {
        if HONEST { DType::E4M3 } else { DType::E5M2 }.cube_type()
    }
    fn maximum_value() -> Self {
        Self(0x7E)
    }
    fn minimum_value() -> Self {
        Self(0xFE)
    }
}

#[test]
fn transfers_go_through_cube_element() -> Result<()> {
    for device in crate::devices() {
        let x = device.tensor(&[Own::<true>(1); 2], [2])?;
        assert_eq!((x.to_bytes()?, x.to_vec()?), (vec![7; 2], vec![Own::<true>(9); 2]));
        assert!(matches!(device.tensor(&[Own::<false>(1)], [1]), Err(Error::Type { .. })));
        assert!(matches!(x.to_vec::<Own<false>>(), Err(Error::Type { .. })));
        let theirs = device.tensor(&[cubecl_common::e4m3::from_f32(1.5)], [1])?;
        assert_eq!(theirs.to_vec::<E4M3>()?, [E4M3::from_f32(1.5)]);
        // No bytes at all lie at an odd address.
        assert_eq!(device.zeros(DType::F32, [0])?.to_vec::<f32>()?, [0f32; 0]);
    }
    Ok(())
}
