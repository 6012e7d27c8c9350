//! Kernels that use the vocabulary in unusual ways. Each is right, or refused with its rule.

use crate::examples::swiglu::swiglu;
use lowbit::cubecl::{self, prelude::*};
use lowbit::kernel::team::{self, Fold};
use lowbit::kernel::{Fusion, Input, RUN, Range, Words, decode, encode};
use lowbit::{Block, DType, Device, E4M3, E4M3Fnuz, Error, Format, Result, Scheme, SchemeError};
use lowbit::{Global, Scale, ScaleRule, Target, Tensor};

fn wgpu() -> Device {
    Device::parse("wgpu").unwrap()
}

#[track_caller]
fn assert_breaks<T: std::fmt::Debug>(result: Result<T>, rule: &str) {
    assert!(matches!(&result, Err(Error::Rule(text)) if text.contains(rule)), "{result:?}");
}

/// The units of a team, and how far apart they are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Team {
    size: usize,
    stride: usize,
}

/// Writes each unit's sum and maximum, over its team, of `7 * unit % 23 - 30`.
#[cube(launch, create_dummy_kernel)]
fn fold_kernel(
    output: &mut Words,
    #[comptime] team: Team,
    #[comptime] units: usize,
    #[comptime] target: Target,
) {
    #[unroll]
    for i in 0..2usize {
        let mut values = Array::<u32>::new(1usize);
        values[0] = ((UNIT_POS * 7 % 23) as f32 - 30.0f32).to_bits();
        let fold = comptime![[Fold::Sum, Fold::MaxF32][i]];
        team::reduce_strided(&mut values, 1usize, fold, team.size, team.stride, units, target);
        output.set(2 * UNIT_POS as usize + i, values[0]);
    }
}

fn fold(device: &Device, team: Team, units: usize, told: usize) -> Result<Tensor> {
    let launcher = device.launcher()?;
    let (folds, output) = launcher.output(DType::F32, [units, 2], 1)?;
    lowbit::launch!(
        launcher.grid(1, units)?,
        fold_kernel,
        output,
        team,
        told,
        launcher.target(&[])
    )?;
    Ok(folds)
}

/// Teams that are odd, even, prime, wider than a plane, and spread within and across planes.
fn check_teams(device: &Device) -> Result<()> {
    for (size, stride, units) in
        [(5, 1, 40), (6, 1, 96), (17, 1, 34), (48, 1, 96), (4, 4, 32), (4, 16, 128)]
    {
        let value = |unit: usize| (unit * 7 % 23) as f32 - 30.0;
        let expected = (0..units).flat_map(|unit| {
            let span = size * stride;
            let mates =
                (0..units).filter(|it| it / span == unit / span && it % stride == unit % stride);
            [mates.clone().map(value).sum(), mates.map(value).fold(f32::MIN, f32::max)]
        });
        let folds = fold(device, Team { size, stride }, units, units)?.to_vec::<f32>()?;
        assert_eq!(folds, expected.collect::<Vec<f32>>(), "{size} units, {stride} apart");
    }
    Ok(())
}

#[test]
fn a_team_of_any_size_reduces_if_it_divides_the_cube() -> Result<()> {
    check_teams(&wgpu())?;
    let offline = Device::offline(Target::SM_89);
    assert_breaks(fold(&offline, Team { size: 5, stride: 1 }, 64, 64), "must divide its cube");
    assert_breaks(fold(&offline, Team { size: 0, stride: 1 }, 64, 64), "must divide its cube");
    assert_breaks(fold(&offline, Team { size: 4, stride: 1 }, 64, 32), "the cube has 64");
    Ok(())
}

#[test]
fn teams_reduce_with_shuffles_and_a_broken_rule_is_reported_on_cuda() {
    let tools = lowbit_tests::tool("");
    let simulation =
        lowbit_simulator::Simulation::new("sm_75".parse().unwrap(), Default::default(), &tools)
            .unwrap();
    lowbit_tests::in_process(
        |command| simulation.apply(command),
        || {
            let device = Device::parse("cuda").unwrap();
            let refused = fold(&device, Team { size: 5, stride: 1 }, 64, 64).unwrap();
            assert_breaks(device.sync(), "must divide its cube");
            assert_breaks(refused.to_vec::<f32>(), "must divide its cube");
            check_teams(&device).unwrap();
        },
    );
    assert_eq!(simulation.findings(), [""; 0]);
}

/// Each unit copies `len` codes of row `CUBE_POS`, which are `count` words.
#[cube(launch, create_dummy_kernel)]
fn load_kernel(x: &Input, output: &mut Words, #[comptime] len: usize, #[comptime] count: usize) {
    let words = x.load_packed(CUBE_POS, UNIT_POS as usize * len, len);
    #[unroll]
    for i in 0..count {
        output.set(ABSOLUTE_POS * count + i, words[i]);
    }
}

/// The rows of FP8 codes, loaded `len` at a time.
fn load(x: &Tensor, len: usize) -> Result<Tensor> {
    let (launcher, rows, units) =
        (x.device().launcher()?, x.shape()[0], x.shape()[1].div_ceil(len));
    let (copy, output) = launcher.output(DType::E4M3, [rows, units * len], 4)?;
    lowbit::launch!(
        launcher.grid(rows, units)?,
        load_kernel,
        launcher.input(x)?,
        output,
        len,
        len / 4
    )?;
    Ok(copy)
}

#[test]
fn a_load_of_any_whole_words_gives_its_codes_and_zeros_past_the_row() -> Result<()> {
    let codes: Vec<u8> = (1..=96).collect();
    let x = wgpu().tensor_from_bytes(&codes, DType::E4M3, [2, 48])?;
    for len in [4, 8, 20, 32] {
        let padding = vec![0; 48usize.next_multiple_of(len) - 48];
        let expected = [&codes[..48], &padding, &codes[48..], &padding].concat();
        assert_eq!(load(&x, len)?.to_bytes()?, expected, "{len} at a time");
    }
    assert_breaks(load(&x, 6)?.to_bytes(), "multiple of 4 values of e4m3, not 6");
    Ok(())
}

/// Reads `count` words from each multiple of `count` on.
#[cube(launch, create_dummy_kernel)]
fn read_kernel(x: &Words, output: &mut Words, #[comptime] count: usize) {
    let first = UNIT_POS as usize * count;
    let words = x.read(first, count);
    #[unroll]
    for i in 0..count {
        output.set(first + i, if i == 0 { x.get(first) } else { words[i] });
    }
}

/// Fills `units * count` words with their own indices.
#[cube(launch, create_dummy_kernel)]
fn write_kernel(output: &mut Words, #[comptime] count: usize) {
    let (first, mut words) = (UNIT_POS as usize * count, Array::<u32>::new(count));
    #[unroll]
    for i in 0..count {
        words[i] = (first + i) as u32;
    }
    if count == 1 {
        output.set(first, words[0]);
    } else {
        output.write(first, &words, count);
    }
}

#[test]
fn a_wide_buffer_is_read_in_any_count_and_written_only_in_whole_accesses() -> Result<()> {
    let device = wgpu();
    let launcher = device.launcher()?;
    let wide = || launcher.output(DType::F32, [48], RUN);
    for count in [3usize, 6] {
        let ((_kept, words), (copy, output)) = (wide()?, launcher.output(DType::F32, [48], 1)?);
        let again = lowbit::kernel::WordsArg { handle: words.handle.clone(), width: words.width };
        lowbit::launch!(launcher.grid(1, 3)?, write_kernel, words, RUN)?;
        lowbit::launch!(launcher.grid(1, 48 / count)?, read_kernel, again, output, count)?;
        assert_eq!(copy.view(DType::U32)?.to_vec::<u32>()?, Vec::from_iter(0..48));
    }
    for (count, rule) in [(1usize, "`Words::set` needs"), (2, "`Words::write` stores whole")] {
        let (spoiled, words) = wide()?;
        lowbit::launch!(launcher.grid(1, 1)?, write_kernel, words, count)?;
        assert_breaks(device.sync(), rule);
        assert_breaks(spoiled.to_bytes(), rule);
    }
    Ok(())
}

#[test]
fn a_broken_rule_gets_past_the_cache_of_wgsl() -> Result<()> {
    let device = wgpu();
    let launcher = device.launcher()?;
    let (spoiled, words) = launcher.output(DType::F32, [RUN], RUN)?;
    // SAFETY: one unit writes the first word of 16.
    unsafe {
        lowbit::launch_unchecked!(launcher.grid(1, 1)?, write_kernel::WriteKernel, words; 1usize)?;
    }
    assert_breaks(spoiled.to_bytes(), "`Words::set` needs");
    Ok(())
}

/// Decodes `decoded` FP4 values of one word, and encodes `encoded` of them.
#[cube(launch, create_dummy_kernel)]
fn convert_kernel(output: &mut Words, #[comptime] decoded: usize, #[comptime] encoded: usize) {
    let (format, target) = comptime![(Format::E2M1, Target::SM_120A)];
    let values = decode(&Array::<u32>::new(1usize), decoded, format, target);
    let words = encode(&values, encoded, format, comptime![Range::NoNan], target);
    output.set(0usize, words[0]);
}

#[test]
fn conversions_refuse_parts_of_words_and_short_arrays() -> Result<()> {
    let device = Device::offline(Target::SM_120A);
    let launcher = device.launcher()?;
    let convert = |decoded: usize, encoded: usize| -> Result<()> {
        let (_, output) = launcher.output(DType::F32, [1], 1)?;
        lowbit::launch!(launcher.grid(1, 1)?, convert_kernel, output, decoded, encoded)
    };
    assert_breaks(convert(3, 8), "`decode` takes whole words");
    assert_breaks(convert(8, 4), "`encode` takes whole words");
    assert_breaks(convert(16, 8), "`decode` reads 2 items of an array that has only 1");
    assert_breaks(convert(8, 16), "`encode` reads 16 items of an array that has only 8");
    convert(8, 8)
}

#[test]
fn a_fusions_element_must_be_as_wide_as_its_schemes() -> Result<()> {
    let x = Device::offline(Target::WGSL).zeros(DType::BF16, [2, 64])?;
    let error = swiglu::<E4M3>(&x, &x, Scheme::MXFP4).unwrap_err();
    assert!(matches!(error, Error::Scheme(SchemeError::Width { .. })));
    assert!(error.to_string().contains("e4m3 has 8 bits and mxfp4 has 4"), "{error}");
    assert_eq!(swiglu::<E4M3Fnuz>(&x, &x, Scheme::MXFP8)?.codes().dtype(), DType::E4M3Fnuz);
    Ok(())
}

/// That a format cannot be edited is a `compile_fail` example on `Format`.
#[test]
fn every_format_has_its_type_and_only_a_copy_of_its_fields_can_be_edited() {
    for dtype in DType::FLOATS {
        let format = dtype.format().unwrap();
        let mut fields = format.fields();
        fields.bias += 1;
        assert_eq!((DType::from(format), format.bias + 1), (dtype, fields.bias));
    }
}

#[test]
fn every_scheme_is_read_back_from_its_text() {
    let sides = || (0..8).map(|power| 1 << power);
    let tiles = sides().flat_map(|rows| sides().map(move |cols| Block::Tile { rows, cols }));
    let mut scales =
        vec![Scale::F32, Scale::E4M3(Global::Multiplies), Scale::E4M3(Global::Divides)];
    scales.extend(ScaleRule::ALL.iter().flat_map(|&it| [Scale::PowerOfTwo(it), Scale::E8M0(it)]));
    let mut count = 0;
    for block in tiles.chain([Block::Tensor, Block::Row]) {
        for &scale in &scales {
            for scheme in DType::FLOATS.into_iter().flat_map(|it| Scheme::new(it, block, scale)) {
                assert_eq!(scheme.to_string().parse(), Ok(scheme));
                count += 1;
            }
        }
    }
    // Seven elements: 34 blocks with five kinds of f32 scale, and two with six kinds of byte.
    assert_eq!(count, 7 * (34 * 5 + 2 * 6));
    for (text, cause) in [
        ("e4m3/1x33/f32", "1x33 is not supported"),
        ("e4m3/column/f32", "unknown block"),
        ("e4m3/row/e8m0", "unknown scale"),
        ("e4m3/row", "ELEMENT/BLOCK/SCALE"),
    ] {
        assert!(text.parse::<Scheme>().unwrap_err().to_string().contains(cause), "{text}");
    }
}

#[test]
fn a_fusion_that_no_kernel_wrote_is_refused() -> Result<()> {
    let x = wgpu().zeros(DType::F32, [4, 32])?;
    assert_breaks(Fusion::<E4M3>::new(&x, Scheme::MXFP8)?.finish(), "its `output`");
    Ok(())
}
