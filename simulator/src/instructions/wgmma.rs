//! Hopper's warpgroup instructions.
//!
//! A product is computed as it starts. That cannot be told from the chip's doing it later, since any
//! use of its registers or write to its shared memory before the wait is reported as a race.

use super::mma::{a_layout, sum_layout};
use super::tensor_core::{Adder, Fragment, Operand, Reader};
use crate::fault::{Result, require};
use crate::float::Float;
use crate::machine::{Block, Product, Register, Use};
use crate::ptx::{Action, Decoded, Decoder, Meeting, Step};
use crate::tensor_map::swizzled;
use std::ops::Range;

/// The warps of a warpgroup.
const WARPS: usize = 4;
const ROWS: usize = 64;
/// The bytes along K that one instruction takes.
const ROW_BYTES: usize = 32;

/// The value of a register that must be the same in the whole warpgroup.
fn uniform(block: &Block, first: usize, register: Register) -> Result<u64> {
    let value = block.warps[first].registers.bits(register)[0];
    let same = block.warps[first..first + WARPS]
        .iter()
        .all(|warp| warp.registers.bits(register) == [value; 32]);
    require!(same, Misuse, "the threads of a warpgroup give different operands");
    Ok(value)
}

/// Where the 16-byte chunks of a K-major operand lie, two for each row, by the manual's format for a
/// matrix descriptor.
fn chunks(descriptor: u64, rows: usize) -> Result<Vec<Range<usize>>> {
    let field = |shift: u32| (descriptor >> shift & 0x3FFF) as usize * 16;
    let (start, leading, stride) = (field(0), field(16), field(32));
    let span = [16, 128, 64, 32][(descriptor >> 62) as usize];
    require!(descriptor >> 49 & 7 == 0, Misuse, "a descriptor's base offset is not simulated");
    // Rows come in eights, `stride` apart. With no swizzle, their second chunks are `leading` on.
    let chunk = |number: usize| {
        let (row, along) = (number / 2, number % 2 * if span == 16 { leading } else { 16 });
        let address = swizzled(start + row / 8 * stride + row % 8 * span + along, span);
        address..address + 16
    };
    Ok((0..2 * rows).map(chunk).collect())
}

fn from_shared(block: &Block, chunks: &[Range<usize>], reader: &Reader) -> Operand {
    let each = reader.per_word();
    let mut operand = Operand::new(chunks.len() / 2, ROW_BYTES / 4 * each, reader.format);
    for (number, chunk) in chunks.iter().enumerate() {
        for (word, bytes) in block.shared[chunk.clone()].as_chunks::<4>().0.iter().enumerate() {
            let first = (number % 2 * 4 + word) * each;
            (0..each).for_each(|it| {
                operand.set(number / 2, first + it, reader.value(u32::from_le_bytes(*bytes), it))
            });
        }
    }
    operand
}

enum Source {
    Registers(Fragment),
    Descriptor(Register),
}

struct Multiply {
    a: (Source, Reader),
    b: (Register, Reader),
    sums: Fragment,
    /// Whether the product is added to the sums, or replaces them.
    accumulate: Register,
}

impl Multiply {
    fn run(&self, block: &mut Block, first: usize) -> Result {
        self.sums.check_present(block, first)?;
        let columns = 2 * self.sums.registers.len();
        let b_chunks = chunks(uniform(block, first, self.b.0)?, columns)?;
        let (a_chunks, a_registers) = match &self.a.0 {
            Source::Descriptor(register) => {
                (chunks(uniform(block, first, *register)?, ROWS)?, &[][..])
            }
            Source::Registers(fragment) => (Vec::new(), &fragment.registers[..]),
        };
        // Each warp reads its own quarter of A, and all of B.
        for warp in first..first + WARPS {
            let own = a_chunks.chunks(2 * ROWS / WARPS).nth(warp - first).unwrap_or_default();
            let shared = [own, &b_chunks].concat();
            for chunk in &shared {
                block.touch_shared(
                    block.thread(warp, None),
                    chunk.start,
                    16,
                    16,
                    Use::StartProduct,
                )?;
            }
            let (warp, registers) =
                (&mut block.warps[warp], [&self.sums.registers, a_registers].concat());
            let fenced = warp
                .used_since_fence
                .as_ref()
                .is_some_and(|used| !registers.iter().any(|it| used.contains(it)));
            require!(
                fenced,
                Race,
                "no wgmma.fence has run since this wgmma's registers were last used"
            );
            warp.products.push(Product { group: warp.product_groups, registers, shared });
        }

        let a = match &self.a.0 {
            Source::Descriptor(_) => from_shared(block, &a_chunks, &self.a.1),
            Source::Registers(fragment) => fragment.operand(block, first, ROWS, &self.a.1),
        };
        let b = from_shared(block, &b_chunks, &self.b.1);
        let mut sums = match uniform(block, first, self.accumulate)? {
            0 => vec![0.0; ROWS * columns],
            _ => self.sums.sums(block, first, columns),
        };
        let adder = if self.b.1.format.width() == 8 { Adder::SHORT } else { Adder::NVIDIA };
        adder.multiply(block, &a, &b, &mut sums);
        self.sums.store(block, first, columns, &sums);
        Ok(())
    }
}

fn multiply(op: &mut Decoder) -> Decoded {
    op.needs(&["f32"])?;
    let (columns, depth) = op.find(|shape| shape.strip_prefix("m64n")?.split_once('k'))?;
    let (a, b) = (op.find(Float::named)?, op.find(Float::named)?);
    let sums = Fragment { registers: op.vector(0)?, warps: WARPS, layout: sum_layout };
    let source = match op.vector(1)? {
        registers if registers.len() == 4 => {
            Source::Registers(Fragment { registers, warps: WARPS, layout: a_layout })
        }
        registers => Source::Descriptor(registers[0]),
    };
    let instruction = Multiply {
        a: (source, Reader::new(a)),
        b: (op.register(2)?, Reader::new(b)),
        sums,
        accumulate: op.register(3)?,
    };
    // Two operands that could negate A and B are followed by any that could transpose them.
    let plain =
        (4..op.operand_count()).all(|operand| op.immediate(operand) == Some((operand < 6).into()));
    let fits = columns.parse() == Ok(2 * instruction.sums.registers.len())
        && depth.parse() == Ok(8 * ROW_BYTES as u32 / a.width());
    // One product may follow another into the same registers with no wait between.
    op.touched.clear();
    Action::effect(Meeting::Warps(WARPS), move |block, first, _| instruction.run(block, first))
        .filter(|_| plain && fits)
}

pub fn wgmma(op: &mut Decoder) -> Decoded {
    op.needs(&["sync", "aligned"])?;
    match op.one_of(&["mma_async", "fence", "commit_group", "wait_group"])? {
        "mma_async" => multiply(op),
        "fence" => Action::effect(Meeting::Warps(1), |block, warp, _| {
            block.warps[warp].used_since_fence = Some(Default::default());
            Ok(())
        }),
        "commit_group" => Action::effect(Meeting::Warps(1), |block, warp, _| {
            block.warps[warp].product_groups += 1;
            Ok(())
        }),
        _ => {
            let pending = op.immediate(0)? as u32;
            Action::effect(Meeting::Warps(1), move |block, number, _| {
                let warp = &mut block.warps[number];
                let done =
                    warp.products.partition_point(|it| it.group + pending < warp.product_groups);
                let read = warp.products.drain(..done).flat_map(|product| product.shared);
                read.for_each(|chunk| block.races.mark_read(number, chunk, false));
                // Later products may read the same memory.
                let still_read = warp.products.iter().flat_map(|product| product.shared.clone());
                still_read.for_each(|chunk| block.races.mark_read(number, chunk, true));
                warp.used_since_fence.take_if(|_| done > 0 && warp.products.is_empty());
                Ok(())
            })
        }
    }
}

/// `setmaxnreg`. A warpgroup that asks for more registers waits until others have given them back.
pub fn set_registers(op: &mut Decoder) -> Decoded {
    op.needs(&["sync", "aligned", "u32"])?;
    let grows = op.one_of(&["inc", "dec"])? == "inc";
    let wanted = op.immediate(0).filter(|it| (24..=256).contains(it) && it % 8 == 0)? as usize;
    Action::waiting(Meeting::Warps(WARPS), move |block, first, _| {
        let held = block.warps[first].register_limit;
        require!(
            wanted == held || grows == (wanted > held),
            Misuse,
            "setmaxnreg goes the wrong way, from {held} to {wanted}"
        );
        let Some(spare) = (block.spare_registers + held).checked_sub(wanted) else {
            return Ok(Step::Blocked);
        };
        (block.spare_registers, block.warps[first].register_limit) = (spare, wanted);
        Ok(Step::Done)
    })
}
