//! PTX text, read into kernels that the machine can run.

mod decoder;
mod flow;
mod syntax;

pub use decoder::{Address, Decoded, Decoder};

use crate::Chip;
use crate::machine::{Block, Mask, Register, Registers};
use std::collections::HashMap;
use std::sync::Arc;

/// What an instruction does, for the lanes of a mask.
pub enum Action {
    Compute(Compute),
    Effect(Meeting, Effect),
    Branch(usize),
    Exit,
}

/// An action that touches only the warp's own registers.
pub type Compute = Box<dyn Fn(&mut Registers, Mask) + Send + Sync>;

/// An action on the thread block, by the warp with this number.
pub type Effect = Box<dyn Fn(&mut Block, usize, Mask) -> crate::fault::Result<Step> + Send + Sync>;

/// Whether an effect is over, or has to be tried again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Done,
    Blocked,
}

/// Who must have reached an instruction before it runs.
#[derive(Clone, Copy)]
pub enum Meeting {
    Nobody,
    /// The lanes that this register names, less those that have exited.
    Lanes(Register),
    /// Every lane that has not exited, of an aligned group of so many warps. The effect runs once,
    /// for the first of them.
    Warps(usize),
}

pub struct Instruction {
    pub action: Action,
    /// The predicate, and the value that it must have.
    pub guard: Option<(Register, bool)>,
    /// The registers that it must not share with a `wgmma` in flight.
    pub registers: Vec<Register>,
    /// When a warp has diverged, the lanes at the lowest rank run first.
    pub rank: usize,
    /// Its text and line, for messages.
    pub source: String,
}

/// A register that the machine sets before a block starts.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Preset {
    Constant(u64),
    Thread(usize),
    BlockSize(usize),
    Block(usize),
    GridSize(usize),
    Lane,
}

pub struct Kernel {
    pub name: String,
    pub instructions: Vec<Instruction>,
    /// Where each parameter lies among the bytes of them all.
    pub parameters: Vec<std::ops::Range<usize>>,
    pub presets: Vec<(Register, Preset)>,
    /// The 32-bit registers of each thread.
    pub registers: usize,
    /// The module's `.const` and `.global` variables, which can only be read.
    pub constants: Vec<u8>,
    /// The shared memory that comes before the launch's dynamic part.
    pub static_shared: usize,
    pub local_bytes: usize,
    /// The launch bound on a block's threads.
    pub max_threads: usize,
}

pub struct Module {
    /// The version of PTX, such as 9.0.
    pub version: f32,
    /// What it was compiled for, such as `sm_90a`.
    pub target: String,
    pub kernels: HashMap<String, Arc<Kernel>>,
}

impl Module {
    /// Reads a module. Anything that the simulator does not know is an error, which names it.
    pub fn parse(text: &str, chip: Chip) -> Result<Self, String> {
        let syntax::Cleaned { version, target, text } = syntax::clean(text)?;
        let (variables, entries) = syntax::items(&text)?;
        let decode = |entry: &syntax::Entry| {
            let mut kernel = decoder::kernel(entry, &variables, chip)?;
            flow::rank(&mut kernel.instructions);
            Ok((kernel.name.clone(), Arc::new(kernel)))
        };
        let kernels = entries.iter().map(decode).collect::<Result<_, String>>()?;
        Ok(Self { version, target, kernels })
    }
}
