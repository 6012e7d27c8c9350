//! What a driver keeps for its one device. Every call finishes before it returns.

use crate::Chip;
use crate::fault::Fault;
use crate::journal::Topic;
use crate::machine::Launch;
use crate::memory::Memory;
use crate::ptx::{Kernel, Module};
use crate::settings::Setup;
use std::collections::HashMap;
use std::io::Write;
use std::sync::Arc;
use std::time::Instant;

/// Why a call failed. CUDA and HIP give these the same numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    InvalidValue = 1,
    OutOfMemory = 2,
    NoDevice = 100,
    InvalidDevice = 101,
    NoBinaryForGpu = 209,
    InvalidPtx = 218,
    UnsupportedPtxVersion = 222,
    InvalidHandle = 400,
    NotFound = 500,
    IllegalAddress = 700,
    LaunchTimeout = 702,
    MisalignedAddress = 716,
    LaunchFailed = 719,
    NotSupported = 801,
    NotWhileCapturing = 900,
}

pub type Result<T = ()> = std::result::Result<T, Error>;

/// Work that a stream runs, or keeps in a graph.
pub type Command = Arc<dyn Fn(&mut Device) -> Result + Send + Sync>;

#[derive(Clone, Copy)]
pub enum Event {
    New,
    Happened(Instant),
    /// It was recorded into a graph, so the host cannot wait for it.
    Captured,
}

/// What a handle stands for.
pub enum Object {
    Module(Module),
    /// A kernel, and the dynamic shared memory that it has been allowed.
    Function(Arc<Kernel>, usize),
    /// While it is being captured, a stream keeps its commands.
    Stream(Option<Vec<Command>>),
    Event(Event),
    Graph(Vec<Command>),
    HostMemory(#[expect(dead_code, reason = "it is used through its address")] Vec<u8>),
}

pub struct Device {
    pub setup: Setup,
    pub memory: Memory,
    /// A kernel's fault spoils the context: every later call gives it.
    pub spoiled: Option<Error>,
    objects: HashMap<usize, Object>,
    handles: usize,
    allocations: usize,
    launches: u64,
}

/// Says why a call is refused, which a driver's error code does not.
pub fn refuse(error: Error, why: impl std::fmt::Display) -> Error {
    say(why);
    error
}

fn say(message: impl std::fmt::Display) {
    // The unit tests read the journal instead, and a program that has closed stderr does not want to know.
    if !cfg!(test) {
        let _ = writeln!(std::io::stderr(), "simulator: {message}");
    }
}

impl Device {
    pub fn new(setup: Setup) -> Self {
        // Handles 0 to 2 are the default streams.
        let objects = (0..3).map(|handle| (handle, Object::Stream(None))).collect();
        Self {
            setup,
            memory: Memory::default(),
            spoiled: None,
            objects,
            handles: 3,
            allocations: 0,
            launches: 0,
        }
    }

    pub fn chip(&self) -> Chip {
        self.setup.chip
    }

    pub fn capacity(&self) -> usize {
        (self.setup.settings.memory.unwrap_or(8192) as usize) << 20
    }

    pub fn insert(&mut self, object: Object) -> usize {
        self.handles += 1;
        self.objects.insert(self.handles, object);
        self.handles
    }

    pub fn object(&mut self, handle: usize) -> Result<&mut Object> {
        self.objects.get_mut(&handle).ok_or(Error::InvalidHandle)
    }

    pub fn remove(&mut self, handle: usize) -> Result {
        self.objects.remove(&handle).map(drop).ok_or(Error::InvalidHandle)
    }

    /// Records a fault of a kernel's, where the simulation will find it.
    pub fn report(&self, finding: &str) {
        say(finding);
        self.record(Topic::Finding, finding);
    }

    fn record(&self, topic: Topic, entry: &str) {
        if let Err(error) = self.setup.journal.add(topic, entry) {
            say(format!("cannot record {entry:?}: {error}"));
        }
    }

    pub fn allocate(&mut self, size: usize) -> Result<u64> {
        if self.objects.values().any(|object| matches!(object, Object::Stream(Some(_)))) {
            return Err(refuse(
                Error::NotWhileCapturing,
                "memory is allocated while a graph is captured",
            ));
        } else if size == 0 {
            return Err(Error::InvalidValue);
        }
        self.allocations += 1;
        let fails = self.setup.settings.fail_allocation.contains(&self.allocations);
        let fits = !fails && size <= self.capacity() - self.memory.used;
        fits.then(|| self.memory.allocate(size)).flatten().ok_or(Error::OutOfMemory)
    }

    /// Memory of the host's, on a page boundary. Its address is its handle.
    pub fn allocate_host(&mut self, size: usize) -> Result<usize> {
        const PAGE: usize = 4096;
        let mut bytes: Vec<u8> =
            bytemuck::try_zeroed_vec(size.saturating_add(PAGE)).or(Err(Error::OutOfMemory))?;
        let address = bytes.as_mut_ptr().expose_provenance().next_multiple_of(PAGE);
        self.objects.insert(address, Object::HostMemory(bytes));
        Ok(address)
    }

    /// Writes a module's text under its first kernel's name, if that was asked for.
    fn keep(&self, text: &str) {
        let name = text.split_once(".entry").and_then(|(_, rest)| rest.split('(').next());
        if let Some((folder, name)) = self.setup.settings.keep_ptx.as_ref().zip(name)
            && let Err(error) = std::fs::write(folder.join(format!("{}.ptx", name.trim())), text)
        {
            say(format!("cannot write in {}: {error}", folder.display()));
        }
    }

    pub fn load(&mut self, text: &str) -> Result<usize> {
        let mut text = text.to_owned();
        for (old, new) in &self.setup.settings.plant {
            if text.contains(old) {
                self.record(Topic::Planted, &format!("{old:?}"));
                text = text.replace(old, new);
            }
        }
        self.keep(&text);
        let module = Module::parse(&text, self.chip()).map_err(|why| {
            self.report(&why);
            Error::InvalidPtx
        })?;
        if let Chip::Nvidia(capability) = self.chip() {
            if self.setup.settings.max_ptx.is_some_and(|newest| module.version > newest) {
                return Err(Error::UnsupportedPtxVersion);
            }
            // PTX runs on later chips too, unless its target ends in `a`.
            let runs =
                |built| built == capability || built < capability && !module.target.ends_with('a');
            if !matches!(module.target.parse(), Ok(Chip::Nvidia(built)) if runs(built)) {
                return Err(Error::NoBinaryForGpu);
            }
        }
        Ok(self.insert(Object::Module(module)))
    }

    pub fn function(&mut self, module: usize, name: &str) -> Result<usize> {
        // NVIDIA's kernels get 48 KiB, unless they ask for more.
        let allowed = if matches!(self.chip(), Chip::Nvidia(_)) {
            48 << 10
        } else {
            self.chip().shared_bytes()
        };
        let Object::Module(module) = self.object(module)? else { return Err(Error::InvalidHandle) };
        let kernel = module.kernels.get(name).ok_or(Error::NotFound)?.clone();
        let dynamic = allowed.saturating_sub(kernel.static_shared);
        Ok(self.insert(Object::Function(kernel, dynamic)))
    }

    /// The commands that a stream has captured, if it is capturing.
    pub fn capture(&mut self, stream: usize) -> Result<&mut Option<Vec<Command>>> {
        let Object::Stream(capture) = self.object(stream)? else {
            return Err(Error::InvalidHandle);
        };
        Ok(capture)
    }

    pub fn submit(&mut self, stream: usize, command: Command) -> Result {
        match self.capture(stream)? {
            Some(captured) => captured.push(command),
            None => command(self)?,
        }
        Ok(())
    }

    /// Checks a launch against the chip's limits and the kernel's own, and submits it.
    pub fn launch(&mut self, stream: usize, launch: Launch, allowed_shared: usize) -> Result {
        let within = |sizes: [u32; 3], limits: [u32; 3]| {
            (0..3).all(|it| (1..=limits[it]).contains(&sizes[it]))
        };
        let Launch { grid, block, dynamic_shared, ref kernel, .. } = launch;
        let problem = if !within(grid, self.chip().max_grid()) {
            format!("a grid of {grid:?} blocks is past the chip's limits")
        } else if !within(block, self.chip().max_block())
            || launch.threads() > kernel.max_threads.min(1024)
        {
            format!("a block of {block:?} threads is past its limit of {}", kernel.max_threads)
        } else if dynamic_shared > allowed_shared {
            format!(
                "{dynamic_shared} bytes of shared memory are past its limit of {allowed_shared}"
            )
        } else {
            return self.submit(
                stream,
                Arc::new(move |device| {
                    device.run(&launch);
                    Ok(())
                }),
            );
        };
        Err(refuse(Error::InvalidValue, format!("cannot launch {}: {problem}", kernel.name)))
    }

    /// As on a real device, the call that starts a faulty kernel succeeds.
    fn run(&mut self, launch: &Launch) {
        if self.spoiled.is_some() {
            return;
        }
        self.launches += 1;
        self.record(Topic::Launch, &launch.kernel.name);
        let settings = &self.setup.settings;
        let seed = settings.seed.rotate_left(32) ^ self.launches;
        let outcome = launch.run(self.setup.chip, &mut self.memory, seed, settings.counts);
        if let Some(counts) = outcome.counts {
            let blocks: u64 = launch.grid.iter().map(|&size| u64::from(size)).product();
            say(format!(
                "{} blocks={blocks} threads={} {counts}",
                launch.kernel.name,
                launch.threads()
            ));
        }
        outcome
            .stall
            .iter()
            .chain(outcome.result.as_ref().err())
            .for_each(|it| self.report(&it.to_string()));
        self.spoiled = outcome.result.err().map(|fault| match fault {
            Fault::OutOfBounds(_) => Error::IllegalAddress,
            Fault::Misaligned(_) => Error::MisalignedAddress,
            Fault::Deadlock(_) => Error::LaunchTimeout,
            Fault::Misuse(_) | Fault::Race(_) | Fault::Trap(_) => Error::LaunchFailed,
        });
    }
}
