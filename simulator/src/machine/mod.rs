//! Runs a launch, one thread block after another.

mod access;
mod barriers;
mod copies;
mod counts;
mod races;
mod registers;
mod schedule;
mod warp;

pub use access::{CONSTANT_WINDOW, Space};
pub use counts::Counts;
pub use races::{Thread, Use};
pub use registers::{Lane, Mask, Register, Registers, lanes};
pub use warp::Product;

use crate::Chip;
use crate::fault::{Fault, Result};
use crate::memory::{Memory, POISON};
use crate::ptx::{Kernel, Preset};
use std::sync::Arc;

/// The address of a block's first byte of shared memory. The driver keeps what lies below it.
pub const SHARED_START: usize = 1024;
/// The 32-bit registers of a multiprocessor.
const REGISTER_FILE: usize = 1 << 16;

/// A kernel, with all that it is launched with.
#[derive(Clone)]
pub struct Launch {
    pub kernel: Arc<Kernel>,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared: usize,
    pub parameters: Vec<u8>,
}

/// A thread block, while it runs. A wave of 64 lanes is two warps, which meet where they must.
pub struct Block<'a> {
    pub launch: &'a Launch,
    pub chip: Chip,
    pub memory: &'a mut Memory,
    /// Indexed by address, so the first [`SHARED_START`] bytes are unused.
    pub shared: Vec<u8>,
    pub warps: Vec<warp::Warp>,
    pub races: races::Races,
    pub barriers: barriers::Barriers,
    tile_copies: Vec<copies::TileCopy>,
    /// What `setmaxnreg` has given back, for each thread of one warpgroup.
    pub spare_registers: usize,
    /// What `%clock` reads. It jumps when waits time out.
    pub clock: u64,
    /// Only kept when they were asked for.
    pub counts: Option<Counts>,
    random: schedule::Random,
    /// The first deadlock that a kernel's own time limit got it out of.
    stall: Option<Fault>,
}

/// How a launch went.
pub struct Outcome {
    /// A fault after which the chip would go on.
    pub stall: Option<Fault>,
    /// A fault that ends the launch.
    pub result: Result,
    pub counts: Option<Counts>,
}

/// The place of number `index` in a box of these sizes, with x varying fastest.
fn coordinate(index: u64, sizes: [u32; 3], axis: usize) -> u64 {
    index / sizes[..axis].iter().map(|&size| u64::from(size)).product::<u64>()
        % u64::from(sizes[axis])
}

impl Launch {
    pub fn threads(&self) -> usize {
        self.block.iter().product::<u32>() as usize
    }

    pub fn run(&self, chip: Chip, memory: &mut Memory, seed: u64, count: bool) -> Outcome {
        let (kernel, warps) = (&*self.kernel, self.threads().div_ceil(32));
        let shared = SHARED_START + kernel.static_shared + self.dynamic_shared;
        let mut block = Block {
            launch: self,
            chip,
            memory,
            shared: vec![POISON; shared],
            warps: (0..warps).map(|_| warp::Warp::new(kernel)).collect(),
            races: races::Races::new(shared, warps, chip),
            barriers: Default::default(),
            tile_copies: Vec::new(),
            spare_registers: 0,
            clock: 0,
            counts: count.then(Counts::default),
            random: schedule::Random(seed),
            stall: None,
        };
        let result =
            (0..self.grid.iter().map(|&size| u64::from(size)).product()).try_for_each(|index| {
                block.start(index);
                block.run().map_err(|fault| block.locate(fault, index))
            });
        Outcome {
            stall: block.stall.map(|it| it.at(format!("in {}", kernel.name))),
            result,
            counts: block.counts,
        }
    }
}

impl Block<'_> {
    /// Makes this the block with number `index`, at its first instruction.
    fn start(&mut self, index: u64) {
        let launch = self.launch;
        self.shared.fill(POISON);
        self.races.start_block();
        self.barriers = Default::default();
        self.spare_registers = 0;
        // Only the assembler knows a kernel's registers. This is the most that its bound allows.
        let registers = (REGISTER_FILE / launch.kernel.max_threads.max(256)) / 8 * 8;
        for (number, warp) in self.warps.iter_mut().enumerate() {
            warp.start((launch.threads() - 32 * number).min(32), registers);
            for &(register, preset) in &launch.kernel.presets {
                let values = match preset {
                    Preset::Block(axis) => [coordinate(index, launch.grid, axis); 32],
                    // The rest are the same in every block.
                    _ if index > 0 => continue,
                    Preset::Constant(value) => [value; 32],
                    Preset::BlockSize(axis) => [launch.block[axis].into(); 32],
                    Preset::GridSize(axis) => [launch.grid[axis].into(); 32],
                    Preset::Thread(axis) => std::array::from_fn(|lane| {
                        coordinate((32 * number + lane) as u64, launch.block, axis)
                    }),
                    Preset::Lane => std::array::from_fn(|lane| {
                        ((32 * number + lane) % self.chip.warp_size()) as u64
                    }),
                };
                warp.registers.set_bits(register, Mask::MAX, values);
            }
        }
    }

    fn locate(&self, fault: Fault, index: u64) -> Fault {
        fault.at(format!("in block {index} of {}", self.launch.kernel.name))
    }

    /// This thread, at the instruction that its warp is running.
    pub fn thread(&self, warp: usize, lane: Option<usize>) -> Thread {
        Thread { warp, lane, instruction: self.warps[warp].current }
    }
}
