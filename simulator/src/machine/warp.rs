//! The state of one warp.

use super::copies::ThreadCopy;
use super::{Mask, Register, Registers};
use crate::memory::POISON;
use crate::ptx::Kernel;
use std::collections::HashSet;
use std::ops::Range;

/// Lanes that are at the same instruction.
#[derive(Clone, Copy)]
pub struct Path {
    pub next: usize,
    pub mask: Mask,
    /// Whether it has been found waiting since the warp was last scheduled.
    pub blocked: bool,
}

/// A `wgmma` that has not been waited for.
pub struct Product {
    /// How many groups had been committed before it.
    pub group: u32,
    /// Its accumulators, and any A operand that is in registers.
    pub registers: Vec<Register>,
    /// The shared memory that it reads.
    pub shared: Vec<Range<usize>>,
}

pub struct Warp {
    pub registers: Registers,
    /// Each lane's local memory, one after another.
    pub local: Vec<u8>,
    /// One path, unless the warp has diverged. It has none once it has finished.
    pub paths: Vec<Path>,
    /// The instruction that is running.
    pub current: usize,
    /// The `cp.async` copies in flight, and the groups of them that each lane has committed.
    pub copies: Vec<ThreadCopy>,
    pub copy_groups: [u32; 32],
    /// The `wgmma` instructions in flight, and the groups of them that have been committed.
    pub products: Vec<Product>,
    pub product_groups: u32,
    /// The registers that have been used since `wgmma.fence`. It is `None` if that has not run since
    /// the last product was waited for.
    pub used_since_fence: Option<HashSet<Register>>,
    /// The registers that each thread has now, as `setmaxnreg` counts them.
    pub register_limit: usize,
    /// Whether it is in an `mbarrier` wait, and whether that has just timed out.
    pub polling: bool,
    pub timed_out: bool,
}

impl Warp {
    pub fn new(kernel: &Kernel) -> Self {
        Self {
            registers: Registers::new(kernel.registers),
            local: vec![POISON; 32 * kernel.local_bytes],
            paths: Vec::new(),
            current: 0,
            copies: Vec::new(),
            copy_groups: [0; 32],
            products: Vec::new(),
            product_groups: 0,
            used_since_fence: None,
            register_limit: 0,
            polling: false,
            timed_out: false,
        }
    }

    pub fn start(&mut self, threads: usize, register_limit: usize) {
        self.paths = vec![Path { next: 0, mask: Mask::MAX >> (32 - threads), blocked: false }];
        (self.used_since_fence, self.register_limit) = (None, register_limit);
    }

    /// The lanes that have not exited.
    pub fn live(&self) -> Mask {
        self.paths.iter().fold(0, |live, path| live | path.mask)
    }

    /// Puts lanes at an instruction, together with any that are there already.
    pub fn join(&mut self, next: usize, mask: Mask) {
        match self.paths.iter_mut().find(|path| path.next == next) {
            _ if mask == 0 => {}
            Some(path) => *path = Path { next, mask: path.mask | mask, blocked: false },
            None => self.paths.push(Path { next, mask, blocked: false }),
        }
    }
}
