//! Loads, stores, atomics and asynchronous copies.

use super::arithmetic::Finish;
use super::{extend, width_of};
use crate::fault::{Fault, Result, require};
use crate::float::Float;
use crate::machine::{Block, Mask, Space, Use, lanes};
use crate::ptx::{Action, Address, Decoded, Decoder, Meeting};
use crate::tensor_map::TensorMap;

/// Hints for caches. One block runs at a time, and every access goes straight to memory.
const CACHING: &[&str] =
    &["nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "L2::64B", "L2::128B", "L2::256B"];
pub const ORDERING: &[&str] = &[
    "weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc", "cta", "gpu", "gl", "sys",
];

impl Address {
    /// Each lane's address.
    pub fn of(self, block: &Block, warp: usize) -> [u64; 32] {
        let mut addresses = block.warps[warp].registers.bits(self.base);
        addresses.iter_mut().for_each(|address| *address = address.wrapping_add(self.offset));
        addresses
    }

    /// [`Address::of`], for an access of `len` bytes that is to be counted.
    pub fn accessed(
        self,
        block: &mut Block,
        warp: usize,
        mask: Mask,
        space: Space,
        len: usize,
    ) -> [u64; 32] {
        let addresses = self.of(block, warp);
        if let Some(counts) = &mut block.counts {
            counts.access(space, &addresses, mask, len);
        }
        addresses
    }
}

/// Where an address that must be of shared memory lies in it.
pub fn in_shared(space: Space, address: u64) -> Result<usize> {
    let (space, offset) = space.resolve(address);
    require!(space == Space::Shared, OutOfBounds, "{address:#x} is not in shared memory");
    Ok(offset as usize)
}

fn by(lane: usize) -> impl Fn(Fault) -> Fault {
    move |fault| fault.at(format!("for lane {lane}"))
}

pub fn cvta(op: &mut Decoder) -> Decoded {
    op.needs(&["u64"])?;
    let window = op.find(Space::named)?.to_generic();
    let change = if op.has("to") { window.wrapping_neg() } else { window };
    op.unary(move |address: u64| address.wrapping_add(change))
}

pub fn load_or_store(op: &mut Decoder) -> Decoded {
    let (ty, loads) = (op.last()?, op.opcode == "ld");
    let (width, signed) = (width_of(ty)?, ty.starts_with('s'));
    let space = op.find(Space::named).unwrap_or(Space::Generic);
    op.ignore(CACHING);
    op.ignore(ORDERING);
    let count = op.find(|name| name.strip_prefix('v')?.parse().ok()).unwrap_or(1);
    let (registers, address) = (op.vector(usize::from(!loads))?, op.address(usize::from(loads))?);
    let size = width as usize / 8;
    let len = Some(size * count).filter(|&len| len <= 32 && registers.len() == count)?;

    // Each lane has room after its last value for that to be moved as eight bytes.
    type Data = [[u8; 40]; 32];
    if !loads {
        return Action::effect(Meeting::Nobody, move |block, warp, mask| {
            let (addresses, mut data): (_, Data) =
                (address.accessed(block, warp, mask, space, len), [[0; 40]; 32]);
            for (place, &register) in registers.iter().enumerate() {
                for (bytes, bits) in data.iter_mut().zip(block.warps[warp].registers.bits(register))
                {
                    bytes[place * size..][..8].copy_from_slice(&bits.to_le_bytes());
                }
            }
            lanes(mask).try_for_each(|lane| {
                block
                    .write(
                        block.thread(warp, Some(lane)),
                        space,
                        addresses[lane],
                        &data[lane][..len],
                        Use::Write,
                    )
                    .map_err(by(lane))
            })
        });
    }
    Action::effect(Meeting::Nobody, move |block, warp, mask| {
        let (addresses, mut data): (_, Data) =
            (address.accessed(block, warp, mask, space, len), [[0; 40]; 32]);
        for lane in lanes(mask) {
            block
                .read(
                    block.thread(warp, Some(lane)),
                    space,
                    addresses[lane],
                    &mut data[lane][..len],
                    Use::Read,
                )
                .map_err(by(lane))?;
        }
        for (place, &register) in registers.iter().enumerate() {
            let value = |lane: usize| {
                extend(
                    bytemuck::pod_read_unaligned(&data[lane][place * size..][..8]),
                    width,
                    signed,
                )
            };
            block.warps[warp].registers.set_bits(register, mask, std::array::from_fn(value));
        }
        Ok(())
    })
}

pub fn atomic(op: &mut Decoder) -> Decoded {
    let ty = op.last()?;
    let (width, signed, float) = (width_of(ty)?, ty.starts_with('s'), Float::named(ty));
    let space = op.find(Space::named).unwrap_or(Space::Generic);
    op.ignore(ORDERING);
    op.ignore(&["noftz"]);
    let combine: fn([u64; 3], bool) -> u64 = match op.last().filter(|_| !ty.ends_with("x2"))? {
        "add" => |[old, a, _], _| old.wrapping_add(a),
        _ if float.is_some() => return None,
        "and" => |[old, a, _], _| old & a,
        "or" => |[old, a, _], _| old | a,
        "xor" => |[old, a, _], _| old ^ a,
        "exch" => |[_, a, _], _| a,
        "cas" => |[old, expected, new], _| if old == expected { new } else { old },
        "min" => |[old, a, _], signed| {
            if signed { (old as i64).min(a as i64) as u64 } else { old.min(a) }
        },
        "max" => |[old, a, _], signed| {
            if signed { (old as i64).max(a as i64) as u64 } else { old.max(a) }
        },
        _ => return None,
    };
    // `red` is `atom` with no result.
    let first = usize::from(op.opcode == "atom");
    let result = if first == 1 { op.register(0)? } else { op.named("_")? };
    let (address, len) = (op.address(first)?, width as usize / 8);
    let sources = [op.register(first + 1)?, op.register(op.operand_count() - 1)?];
    Action::effect(Meeting::Nobody, move |block, warp, mask| {
        let addresses = address.accessed(block, warp, mask, space, len);
        let ([a, b], mut olds) = (sources.map(|it| block.warps[warp].registers.bits(it)), [0; 32]);
        for lane in lanes(mask) {
            let (thread, mut bytes) = (block.thread(warp, Some(lane)), [0; 8]);
            block.read(thread, space, addresses[lane], &mut bytes[..len], Use::Atomic)?;
            olds[lane] = u64::from_le_bytes(bytes);
            let new = match float {
                Some(format) => {
                    Finish::PLAIN.write(format, format.value(olds[lane]) + format.value(a[lane]))
                }
                None => combine(
                    [olds[lane], a[lane], b[lane]].map(|it| extend(it, width, signed)),
                    signed,
                ),
            };
            block.write(thread, space, addresses[lane], &new.to_le_bytes()[..len], Use::Atomic)?;
        }
        block.warps[warp].registers.set_bits(result, mask, olds);
        Ok(())
    })
}

/// The `cp.async` family.
pub fn copy(op: &mut Decoder) -> Decoded {
    op.needs(&["async"])?;
    match op.one_of(&["bulk", "commit_group", "wait_group", "wait_all"]) {
        None => thread_copy(op),
        Some("bulk") => tile_copy(op),
        Some("commit_group") => Action::effect(Meeting::Nobody, |block, warp, mask| {
            lanes(mask).for_each(|lane| block.warps[warp].copy_groups[lane] += 1);
            Ok(())
        }),
        Some(wait) => {
            let pending = if wait == "wait_all" { None } else { Some(op.immediate(0)? as u32) };
            Action::effect(Meeting::Nobody, move |block, warp, mask| {
                block.wait_for_copies(warp, mask, pending);
                Ok(())
            })
        }
    }
}

fn thread_copy(op: &mut Decoder) -> Decoded {
    op.ignore(CACHING);
    op.one_of(&["shared", "shared::cta"]).and(op.needs(&["global"]))?;
    let (to, from) = (op.address(0)?, op.address(1)?);
    let len = op.immediate(2).filter(|len| [4, 8, 16].contains(len))? as usize;
    // A fourth operand says how many bytes are read. The rest are zero.
    let present = op.register(op.operand_count() - 1)?;
    Action::effect(Meeting::Nobody, move |block, warp, mask| {
        let present = *block.warps[warp].registers.words(present);
        let reading =
            lanes(mask).filter(|&lane| present[lane] > 0).fold(0, |all, lane| all | 1 << lane);
        let to = to.accessed(block, warp, mask, Space::Shared, len);
        let from = from.accessed(block, warp, reading, Space::Global, len);
        lanes(mask).try_for_each(|lane| {
            let (present, from, mut bytes) = (present[lane] as usize, from[lane], [0; 16]);
            require!(present <= len, Misuse, "a copy of {len} bytes cannot read {present}");
            require!(
                from.is_multiple_of(len as u64),
                Misaligned,
                "{from:#x} is not a multiple of {len}"
            );
            if present > 0 {
                block.memory.read(from, &mut bytes[..present])?;
            }
            block.start_copy(warp, lane, in_shared(Space::Shared, to[lane])?, &bytes[..len])
        })
    })
}

/// A tile from global to shared memory, by the copy engine.
fn tile_copy(op: &mut Decoder) -> Decoded {
    op.needs(&["tensor", "global", "mbarrier::complete_tx::bytes"])?;
    op.one_of(&["shared::cluster", "shared::cta"]).filter(|_| op.operand_count() == 3)?;
    op.ignore(&["tile"]);
    let rank: usize = op.find(|name| name.strip_suffix('d')?.parse().ok())?;
    let (to, barrier) = (op.address(0)?, op.address(2)?);
    let (map, corner) = op.text(1)?.trim_matches(['[', ']']).split_once(',')?;
    let (map, corner) = (op.named(map)?, op.list(corner).filter(|it| it.len() == rank)?);
    Action::effect(Meeting::Nobody, move |block, warp, mask| {
        let (to, barrier) = (to.of(block, warp), barrier.of(block, warp));
        lanes(mask).try_for_each(|lane| {
            let (registers, thread) =
                (&block.warps[warp].registers, block.thread(warp, Some(lane)));
            let corner: Vec<_> =
                corner.iter().map(|&it| i64::from(registers.words(it)[lane] as i32)).collect();
            let (map, mut bytes) = (registers.bits(map)[lane], [0; 128]);
            let reachable = !matches!(Space::Generic.resolve(map).0, Space::Local | Space::Shared);
            require!(
                reachable,
                Misuse,
                "a tensor map must be a grid constant, or in global memory"
            );
            block.read(thread, Space::Generic, map, &mut bytes, Use::Read)?;
            let (to, barrier) =
                (in_shared(Space::Shared, to[lane])?, in_shared(Space::Shared, barrier[lane])?);
            block.start_tile_copy(thread, &TensorMap::from_bytes(&bytes)?, &corner, to, barrier)
        })
    })
}
