//! Small kernels, each with one fault, beside the same kernel without it.

use crate::device::{Device, Error, Object};
use crate::journal::{Journal, Topic};
use crate::machine::Launch;
use crate::settings::Setup;
use crate::tensor_map::TensorMap;
use crate::{Chip, Settings};

const HOPPER: Chip = Chip::Nvidia(90);

/// A kernel around `body`. `%t` is the thread, `%own` its word of shared memory and `%out` its word
/// of the output, where `%r0` is stored at the end.
fn kernel(body: &str) -> String {
    format!(
        ".version 8.7\n.target sm_90a\n.extern .shared .align 1024 .b8 tile[];
        .visible .entry test(.param .u64 output) .maxntid 384, 1, 1 {{
            .reg .b32 %t, %own, %r<8>; .reg .b64 %out, %rd<2>; .reg .pred %p<2>;
            mov.u32 %t, %tid.x; mad.lo.u32 %own, %t, 4, tile; mov.u32 %r0, 0;
            ld.param.u64 %out, [output]; mad.wide.u32 %out, %t, 4, %out;
            {body}
            st.global.u32 [%out], %r0; ret;
        }}"
    )
}

struct Bench {
    device: Device,
    _folder: tempfile::TempDir,
}

impl Bench {
    fn new(chip: Chip, settings: Settings) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let setup =
            Setup { chip, settings, journal: Journal(folder.path().into()), clang: "".into() };
        Self { device: Device::new(setup), _folder: folder }
    }

    fn prepare(&mut self, body: &str, threads: u32) -> Result<(Launch, u64), Error> {
        let module = self.device.load(&kernel(body))?;
        let function = self.device.function(module, "test")?;
        let output = self.device.allocate(4 * threads as usize)?;
        let Object::Function(kernel, _) = self.device.object(function)? else { unreachable!() };
        let (kernel, parameters) = (kernel.clone(), output.to_le_bytes().into());
        Ok((
            Launch {
                kernel,
                grid: [1; 3],
                block: [threads, 1, 1],
                dynamic_shared: 4096,
                parameters,
            },
            output,
        ))
    }

    /// Each thread's result, or what was found.
    fn run(&mut self, body: &str, threads: u32) -> Result<Vec<u32>, String> {
        let mut results = vec![0; threads as usize];
        if let Ok((launch, output)) = self.prepare(body, threads) {
            self.device.launch(0, launch, 4096).unwrap();
            self.device.memory.read(output, bytemuck::cast_slice_mut(&mut results)).unwrap();
        }
        self.device
            .setup
            .journal
            .entries(Topic::Finding)
            .into_iter()
            .next()
            .map_or(Ok(results), Err)
    }
}

fn run(body: &str, threads: u32, seed: u64) -> Result<Vec<u32>, String> {
    Bench::new(HOPPER, Settings { seed, ..Settings::default() }).run(body, threads)
}

/// The kernel must be sound, and must give `finding` once `right` is replaced by `wrong`.
#[track_caller]
fn finds(finding: &str, threads: u32, body: &str, [right, wrong]: [&str; 2]) {
    assert!(body.contains(right));
    for seed in 0..4 {
        assert_eq!(run(body, threads, seed).err(), None);
        let found = run(&body.replace(right, wrong), threads, seed).err().unwrap_or_default();
        assert!(found.contains(finding), "with seed {seed}: {found:?}");
    }
}

#[test]
fn an_unknown_instruction_or_modifier_is_an_error() {
    finds("of `frob.u32", 1, "add.u32 %r0, %t, 1;", ["add", "frob"]);
    finds("of `add.cc.u32", 1, "add.u32 %r0, %t, 1;", ["add", "add.cc"]);
    finds("does not know", 1, "mov.u32 %r0, %laneid;", ["%laneid", "%smid"]);
}

/// The answers are worked out by hand from the PTX manual.
#[test]
fn instructions_that_conformance_does_not_reach_give_the_manuals_answers() {
    for (body, answer) in [
        ("lop3.b32 %r0, 0xF0, 0xCC, 0xAA, 0xE8;", 0xE8),
        ("prmt.b32 %r0, 0x80221100, 0x77665544, 0x4B70;", 0x44FF_7700),
        ("shf.l.wrap.b32 %r0, 0x80000000, 1, 33;", 3),
        ("shf.r.clamp.b32 %r0, 5, 7, 40;", 7),
        ("bfe.s32 %r0, 0xA0, 4, 4;", 0xFFFF_FFFA),
        ("bfi.b32 %r0, 0xFF5, 0x1001, 4, 4;", 0x1051),
        ("bfind.shiftamt.u32 %r0, 16;", 27),
        ("brev.b32 %r0, 6;", 0x6000_0000),
        ("popc.b32 %r0, -1;", 32),
        ("dp4a.s32.u32 %r0, 0x01FF, 0x03FF, 10;", -242i32 as u32),
        ("shr.s32 %r0, -8, 99;", u32::MAX),
        ("mul.hi.s32 %r0, -2, 3;", u32::MAX),
        ("cvt.sat.u8.s32 %r0, -5;", 0),
        ("cvt.rmi.s32.f32 %r0, 0fBFC00000;", -2i32 as u32),
        ("cvt.rna.tf32.f32 %r0, 0f3F801000;", 0x3F80_2000),
        ("add.rp.f32 %r0, 0f3F800000, 0f30000000;", 0x3F80_0001),
        ("mul.ftz.f32 %r0, 0f80000001, 0f4B000000;", 0x8000_0000),
        ("max.f32 %r0, 0f80000000, 0f00000000;", 0),
        ("sub.f32 %r0, 0f7F800000, 0f7F800000;", 0x7FFF_FFFF),
        ("mul.f16x2 %r0, 0x40003C00, 0xC0004200;", 0xC400_4200),
        ("setp.lt.u32 %p0, %t, 3; vote.sync.ballot.b32 %r0, !%p0, -1;", 0xFFFF_FFF8),
        ("elect.sync _|%p0, -1; selp.b32 %r0, 1, 2, %p0;", 1),
        ("shfl.sync.up.b32 %r0, %t, 1, 0, -1;", 0),
        ("shfl.sync.idx.b32 %r0, %t, 13, 0x181F, -1;", 5),
        (
            "st.global.u32 [%out], 4; red.global.min.s32 [%out], -1; atom.global.cas.b32 %r0, [%out], 0, 9;",
            u32::MAX,
        ),
    ] {
        assert_eq!(run(body, 32, 0).map(|lanes| lanes[0]), Ok(answer), "{body}");
    }
}

#[test]
fn ldmatrix_gives_each_quad_a_row_or_a_column() {
    // Each 16-bit value is its own place in an 8×8 matrix.
    let fill = "mad.lo.u32 %r1, %t, 0x20002, 0x10000; mad.lo.u32 %r2, %t, 16, tile;
        stmatrix.sync.aligned.m8n8.x1.shared.b16 [%r2], {%r1};";
    let load = |form| {
        run(
            &format!("{fill} ldmatrix.sync.aligned.m8n8.x1{form}.shared.b16 {{%r0}}, [%r2];"),
            32,
            0,
        )
    };
    assert_eq!(
        [load(""), load(".trans")].map(|lanes| lanes.unwrap()[5]),
        [11 << 16 | 10, 25 << 16 | 17]
    );
}

#[test]
fn bounds_and_alignment_are_checked() {
    finds(
        "out of bounds: 4 bytes at offset 128 of an allocation of 128",
        32,
        "ld.global.u32 %r0, [%out+0];",
        ["+0", "+4"],
    );
    finds(
        "offset 4096 of 4096 bytes of shared",
        32,
        "st.shared.u32 [%own+3968], %t;",
        ["3968", "3972"],
    );
    finds("offset -4 of", 32, "st.shared.u32 [%own+0], %t;", ["+0", "+-4"]);
    finds("misaligned", 32, "ld.shared.v2.u16 {%r0, %r1}, [%own];", ["u16", "u32"]);
}

#[test]
fn fresh_memory_is_poisoned() {
    for load in ["ld.global.u32 %r0, [%out];", "ld.shared.u32 %r0, [%own];"] {
        assert_eq!(run(load, 2, 0), Ok(vec![u32::MAX; 2]));
    }
}

#[test]
fn shared_memory_needs_a_barrier_between_threads() {
    let exchange = |distance: u32, barrier: &str| {
        format!(
            "st.shared.u32 [%own], %t; {barrier} xor.b32 %r1, %own, {};
             ld.shared.u32 %r0, [%r1]; {barrier} st.shared.u32 [%own], 99;",
            4 * distance
        )
    };
    for (distance, barrier) in [(32, "bar.sync 0;"), (1, "bar.warp.sync -1;")] {
        let body = exchange(distance, barrier);
        assert_eq!(run(&body, 64, 0), Ok((0..64).map(|thread| thread ^ distance).collect()));
        finds("with no barrier since", 64, &body, [&format!("{barrier} xor"), "xor"]);
        finds("with no barrier since", 64, &body, [&format!("{barrier} st"), "st"]);
    }
}

#[test]
fn atomics_and_parts_of_words_race_too() {
    let atomics = "st.shared.u32 [%own], 0; bar.sync 0; red.shared.add.u32 [tile], 1; bar.sync 1; ld.shared.u32 %r0, [tile];";
    finds("with no barrier since", 64, atomics, ["bar.sync 1;", ""]);
    // Lanes write the bytes of one word in order, and then all read the first.
    let bytes = "add.u32 %r1, %t, tile; st.shared.u8 [%r1], %t; bar.warp.sync -1; ld.shared.u8 %r0, [tile];";
    finds("was written by `st.shared.u8`", 4, bytes, ["bar.warp.sync -1;", ""]);
}

#[test]
fn one_lanes_arrival_covers_the_writes_of_others_only_after_a_warp_barrier() {
    let body = "setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [tile+512], 1; bar.sync 0;
        setp.ge.u32 %p1, %t, 32; @%p1 bra WAIT;
        st.shared.u32 [%own], %t; bar.warp.sync -1; @%p0 mbarrier.arrive.shared.b64 _, [tile+512]; bra END;
        WAIT: mbarrier.try_wait.parity.shared.b64 %p1, [tile+512], 0; @!%p1 bra WAIT;
        ld.shared.u32 %r0, [%own+-128]; END:";
    finds("with no barrier since", 64, body, ["bar.warp.sync -1;", ""]);
}

#[test]
fn a_copy_must_be_waited_for() {
    let body = "cp.async.ca.shared.global [%own], [%out], 4; cp.async.commit_group;
        cp.async.wait_group 0; ld.shared.u32 %r0, [%own];";
    finds("still in flight", 32, body, ["wait_group 0", "wait_group 1"]);
    finds("still in flight", 32, body, ["cp.async.commit_group;", ""]);
}

/// Fills a tile with bf16 ones, and multiplies it by itself.
const WGMMA: &str = "st.shared.u32 [%own], 0x3F803F80; fence.proxy.async; bar.sync 0;
    mov.u64 %rd0, 0x80040; wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%r1, %r2, %r3, %r4}, %rd0, %rd0, 0, 1, 1, 0, 0;
    wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
    cvt.rzi.u32.f32 %r0, %r1; bar.sync 1; st.shared.u32 [%own], 0;";

#[test]
fn a_wgmma_needs_its_fences_and_its_wait() {
    assert_eq!(run(WGMMA, 128, 0), Ok(vec![16; 128]));
    let wait = "wgmma.wait_group.sync.aligned 0;";
    finds("with no proxy fence", 128, WGMMA, ["fence.proxy.async;", ""]);
    finds("no wgmma.fence", 128, WGMMA, ["wgmma.fence.sync.aligned;", ""]);
    finds(
        "no wgmma.fence",
        128,
        WGMMA,
        ["wgmma.fence.sync.aligned;", "wgmma.fence.sync.aligned; mov.b32 %r2, 0;"],
    );
    // The wait for the first of two products must not free the tile that the second reads too.
    let product = &WGMMA[WGMMA.find("wgmma.mma_async").unwrap()..WGMMA.find(wait).unwrap()];
    let second = format!(
        "{product} wgmma.wait_group.sync.aligned 1; bar.sync 2; st.shared.u32 [%own], 1; {wait}"
    );
    finds("still in flight", 128, WGMMA, [wait, &second]);
    finds("before the wait for the wgmma", 128, WGMMA, [wait, ""]);
    finds("still in flight", 128, WGMMA, [wait, &format!("st.shared.u32 [%own], 1; {wait}")]);
    finds("read by `wgmma", 128, WGMMA, ["bar.sync 1;", ""]);
}

#[test]
fn a_shuffle_needs_the_lanes_that_it_reads() {
    // The rare path comes last in the text, as compilers put it.
    let body = "setp.lt.u32 %p0, %t, 16; @%p0 bra RARE;
        JOIN: activemask.b32 %r1; shfl.sync.bfly.b32 %r0, %t, 16, 31, %r1; bra END;
        RARE: add.u32 %r2, %t, 1; bra JOIN; END:";
    assert_eq!(run(body, 32, 0), Ok((0..32).map(|lane| lane ^ 16).collect()));
    finds("shuffles from lane 0, which is absent", 32, body, ["bra JOIN", "bra END"]);
}

#[test]
fn deadlocks_are_found() {
    finds("deadlock: warps [0, 1] wait at `bar.sync`", 64, "bar.sync 1, 64;", ["64", "96"]);
    let body = "setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [tile], 64; bar.sync 0;
        mbarrier.arrive.shared.b64 _, [tile];
        AGAIN: mbarrier.try_wait.parity.shared.b64 %p1, [tile], 0; @!%p1 bra AGAIN;";
    finds("wait at `mbarrier.try_wait", 64, body, [", 64", ", 65"]);
    // Each thread starts with 168 registers, so the 128 that one warpgroup gives up serve two others' 64.
    let body = "setp.lt.u32 %p0, %t, 128; @%p0 setmaxnreg.dec.sync.aligned.u32 40;
        @!%p0 setmaxnreg.inc.sync.aligned.u32 232;";
    finds("wait at `setmaxnreg.inc", 384, body, ["232", "240"]);
}

#[test]
fn the_seed_decides_the_order_of_warps() {
    let body = "st.shared.u32 [%own], 0; bar.sync 0; atom.shared.add.u32 %r0, [tile], 1;";
    let orders: Vec<_> = (0..4).map(|seed| run(body, 256, seed).unwrap()).collect();
    assert!(orders[1..].iter().all(|order| *order != orders[0]));
    assert_eq!(run(body, 256, 0).unwrap(), orders[0]);
}

#[test]
fn conflicts_and_sectors_are_counted() {
    let mut bench = Bench::new(HOPPER, Settings::default());
    // A stride of two words is a two-way conflict. The last store covers four sectors.
    let (launch, _) =
        bench.prepare("mad.lo.u32 %r1, %t, 8, tile; st.shared.u32 [%r1], %t;", 32).unwrap();
    assert_eq!(
        launch.run(HOPPER, &mut bench.device.memory, 0, true).counts.unwrap().to_string(),
        "instructions=9 matrix_multiply_adds=0 shared_passes=1 bank_conflicts=1 global_requests=1 global_sectors=4 tma_bytes=0"
    );
}

#[test]
fn launches_keep_to_the_limits() {
    let mut bench = Bench::new(HOPPER, Settings::default());
    let (sound, _) = bench.prepare("", 32).unwrap();
    for launch in [
        Launch { grid: [1, 65_536, 1], ..sound.clone() },
        Launch { grid: [0, 1, 1], ..sound.clone() },
        Launch { block: [385, 1, 1], ..sound.clone() },
        Launch { block: [1, 1, 65], ..sound.clone() },
        Launch { dynamic_shared: 4097, ..sound.clone() },
    ] {
        assert_eq!(bench.device.launch(0, launch, 4096), Err(Error::InvalidValue));
    }
    assert_eq!(bench.device.launch(0, sound, 4096), Ok(()));
}

#[test]
fn tensor_maps_keep_to_the_drivers_rules() {
    let map = |address, pitch, tile: [u32; 2], swizzle| {
        TensorMap::new(address, &[256, 9], &[1, pitch], &tile, swizzle).is_ok()
    };
    assert!(map(32, 272, [128, 256], 128) && map(16, 256, [48, 1], 16));
    let broken = [
        map(8, 256, [64, 8], 64),
        map(0, 264, [64, 8], 64),
        map(0, 128, [64, 8], 64),
        map(0, 256, [64, 257], 64),
        map(0, 256, [24, 8], 16),
        map(0, 256, [128, 8], 64),
    ];
    assert_eq!(broken, [false; 6]);
}

#[test]
fn a_driver_can_be_old_short_of_memory_or_for_another_chip() {
    let loads = |chip, max_ptx| {
        Bench::new(chip, Settings { max_ptx, ..Settings::default() }).device.load(&kernel("")).err()
    };
    assert_eq!(loads(HOPPER, Some(8.7)), None);
    assert_eq!(loads(HOPPER, Some(8.4)), Some(Error::UnsupportedPtxVersion));
    assert_eq!(loads(Chip::Nvidia(100), None), Some(Error::NoBinaryForGpu));

    let mut bench = Bench::new(
        HOPPER,
        Settings { memory: Some(1), fail_allocation: vec![2], ..Settings::default() },
    );
    assert_eq!(
        [1, 1, 1, 1 << 20].map(|size| bench.device.allocate(size).is_ok()),
        [true, false, true, false]
    );
}
