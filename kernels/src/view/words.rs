//! A buffer of words, accessed a vector at a time.

use crate::{isa::Target, packing::copy, require, requirement::require_items};
use cubecl::ir::ExpandValue;
use cubecl::{intrinsic, prelude::*, server::Handle};

/// What one load or store of a [`Words`] moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Width {
    words: usize,
    /// Whether words go two at a time, as 64-bit integers.
    paired: bool,
    /// Whether each access is an atomic operation, as units need in order to share a word.
    atomic: bool,
}

impl Width {
    /// One word at a time, by atomic operations.
    pub const ATOMIC: Self = Self { words: 1, paired: false, atomic: true };

    /// The widest access on `target` that pieces of `words` words divide into.
    pub fn widest(words: usize, target: Target) -> Self {
        let paired = words.is_multiple_of(2) && target.pairs_words();
        Self {
            words: 1 << (words | if paired { 8 } else { 4 }).trailing_zeros(),
            paired,
            atomic: false,
        }
    }

    /// The words that one access moves.
    pub const fn words(self) -> usize {
        self.words
    }

    fn lanes(self) -> usize {
        self.words / if self.paired { 2 } else { 1 }
    }
}

/// Global or shared memory, as `u32` words. The access width is comptime, not a type parameter, so
/// that Rust compiles each kernel once.
#[derive(CubeType)]
pub struct Words {
    /// In the IR, each element is one access.
    data: Box<[u32]>,
    /// What each access moves.
    #[cube(comptime)]
    pub width: Width,
}

/// [`Words`], as a launch argument.
pub struct WordsArg {
    /// The memory. `None` serves when a kernel is only lowered to source.
    pub handle: Option<Handle>,
    /// What each access moves.
    pub width: Width,
}

impl Width {
    /// Declares a buffer or some shared memory whose elements are accesses of this width.
    fn declare(self, memory: impl Declare) -> WordsExpand {
        let data = match (self.paired, self.lanes()) {
            _ if self.atomic => memory.of::<Atomic<u32>>(),
            (false, 4) => memory.of::<Vector<u32, Const<4>>>(),
            (false, 2) => memory.of::<Vector<u32, Const<2>>>(),
            (false, _) => memory.of::<u32>(),
            (true, 4) => memory.of::<Vector<u64, Const<4>>>(),
            (true, 2) => memory.of::<Vector<u64, Const<2>>>(),
            (true, _) => memory.of::<u64>(),
        };
        WordsExpand { data: data.into(), width: self }
    }
}

trait Declare {
    fn of<T: CubePrimitive>(self) -> ExpandValue;
}

impl Declare for &mut KernelBuilder {
    fn of<T: CubePrimitive>(self) -> ExpandValue {
        <[T]>::expand(&BufferCompilationArg { inplace: None }, self).expand
    }
}

/// So many elements of shared memory, and their alignment.
impl Declare for (&Scope, usize, usize) {
    fn of<T: CubePrimitive>(self) -> ExpandValue {
        Shared::<[T]>::__expand_new_aligned_slice(self.0, self.1, self.2).expand
    }
}

impl LaunchArg for Words {
    type RuntimeArg = WordsArg;
    type CompilationArg = Width;

    fn register(arg: WordsArg, launcher: &mut KernelLauncher) -> Width {
        if let Some(handle) = arg.handle {
            let size = 4 * arg.width.words;
            let len = handle.size_in_used() as usize / size;
            // SAFETY: the length is taken from the handle, in units of the element registered.
            launcher.register_buffer(unsafe { BufferArg::from_raw_parts(handle, len) }, size);
        }
        arg.width
    }

    fn expand(width: &Width, builder: &mut KernelBuilder) -> WordsExpand {
        width.declare(builder)
    }
}

#[cube]
impl Words {
    /// `len` words of shared memory, aligned to 16 bytes, and accessed `width` at a time. The width
    /// is 1, 2 or 4, and divides `len`.
    pub fn shared(#[comptime] len: usize, #[comptime] width: usize) -> Words {
        Words::aligned_shared(len, width, 16usize)
    }

    /// [`Words::shared`], aligned to more bytes.
    pub fn aligned_shared(
        #[comptime] len: usize,
        #[comptime] width: usize,
        #[comptime] alignment: usize,
    ) -> Words {
        let valid = comptime![matches!(width, 1 | 2 | 4) && len % width == 0];
        require(
            valid,
            comptime![format!(
                "shared `Words` need a width of 1, 2 or 4 that divides their length, but the \
                 width is {width} and the length {len}"
            )],
        );
        let width = comptime![if valid { width } else { 1 }];
        intrinsic!(|scope| Width { words: width, paired: false, atomic: false }.declare((
            scope,
            len / width,
            alignment
        )))
    }

    /// The memory under its real element type.
    fn vectors<T: Int, N: Size>(&self) -> Box<[Vector<T, N>]> {
        intrinsic!(|_| self.data.expand.into())
    }

    fn atomics(&self) -> Box<[Atomic<u32>]> {
        intrinsic!(|_| self.data.expand.into())
    }

    /// Replaces the bits of a word that are in `mask`, while other units may replace its others.
    pub(super) fn replace_bits(&mut self, index: usize, mask: u32, bits: u32) {
        let atomics = self.atomics();
        atomics[index].fetch_and(!mask);
        atomics[index].fetch_or(bits);
    }

    fn read_into(
        &self,
        first: usize,
        #[comptime] past: usize,
        into: &mut Array<u32>,
        #[comptime] count: usize,
    ) {
        if comptime![count % self.width.words == 0] {
            self.read_vectors(first, past, into, count);
        } else {
            self.read_within_vectors(first + past, into, count);
        }
    }

    /// Reads words that are not whole accesses, by selecting from the accesses that enclose them.
    fn read_within_vectors(&self, first: usize, into: &mut Array<u32>, #[comptime] count: usize) {
        let width = comptime![self.width.words];
        let alignment = comptime![1usize << count.trailing_zeros()];
        let accesses = comptime![(width - alignment + count).div_ceil(width)];
        let mut enclosing = Array::<u32>::new(accesses * width);
        #[unroll]
        for i in 0..accesses {
            // The last access is not always needed, and could then lie past the end of the buffer.
            let word = first + comptime![(i * width).min(count - 1)];
            let mut access = Array::<u32>::new(width);
            self.read_vectors(word, 0usize, &mut access, width);
            copy::<u32>(&access, 0usize, &mut enclosing, i * width, width);
        }
        // Registers cannot be indexed at run time, so each possible start is tried.
        let start = first % width;
        #[unroll]
        for i in 0..count {
            into[i] = enclosing[i];
            #[unroll]
            for place in 1..width / alignment {
                let candidate = place * alignment;
                into[i] = select(start == candidate, enclosing[candidate + i], into[i]);
            }
        }
    }

    /// Reads whole accesses, from the one that holds word `first + past` on.
    fn read_vectors(
        &self,
        first: usize,
        #[comptime] past: usize,
        into: &mut Array<u32>,
        #[comptime] count: usize,
    ) {
        let width = comptime![self.width];
        #[unroll]
        for i in 0..count / width.words {
            // Reading needs no more of a vector's size than the IR already knows.
            if width.atomic {
                let atomics = self.atomics();
                into[i] = atomics[first + (past + i)].load();
            } else if width.paired {
                let vectors = self.vectors::<u64, Const<4>>();
                let vector = vectors[first / width.words + (past / width.words + i)];
                #[unroll]
                for lane in 0..width.lanes() {
                    into[i * width.words + 2 * lane] = vector.extract(lane) as u32;
                    into[i * width.words + 2 * lane + 1] = (vector.extract(lane) >> 32u64) as u32;
                }
            } else {
                let vectors = self.vectors::<u32, Const<4>>();
                let vector = vectors[first / width.words + (past / width.words + i)];
                #[unroll]
                for lane in 0..width.lanes() {
                    into[i * width.words + lane] = vector.extract(lane);
                }
            }
        }
    }

    fn write_vectors<T: Int, N: Size>(
        &mut self,
        first: usize,
        #[comptime] past: usize,
        words: &Array<u32>,
        #[comptime] count: usize,
    ) {
        let width = comptime![self.width];
        let mut vectors = self.vectors::<T, N>();
        #[unroll]
        for i in 0..count / width.words {
            let mut vector = Vector::<T, N>::empty();
            #[unroll]
            for lane in 0..width.lanes() {
                if width.paired {
                    let (low, high) =
                        (words[i * width.words + 2 * lane], words[i * width.words + 2 * lane + 1]);
                    vector.insert(lane, T::cast_from(low as u64 | ((high as u64) << 32u64)));
                } else {
                    vector.insert(lane, T::cast_from(words[i * width.words + lane]));
                }
            }
            vectors[first / width.words + (past / width.words + i)] = vector;
        }
    }

    /// `count` words from `first` on. `first` is a multiple of the width, or of the largest power of
    /// two that divides `count`.
    pub fn read(&self, first: usize, #[comptime] count: usize) -> Array<u32> {
        self.read_past(first, 0usize, count)
    }

    /// [`Words::read`] from `first + past`, where `past` is a multiple of the width. Being known at
    /// compile time, that distance becomes part of the instruction.
    pub fn read_past(
        &self,
        first: usize,
        #[comptime] past: usize,
        #[comptime] count: usize,
    ) -> Array<u32> {
        let mut words = Array::<u32>::new(count);
        self.read_into(first, past, &mut words, count);
        words
    }

    /// [`Words::read`], or zeros without touching memory.
    pub fn read_if(&self, present: bool, first: usize, #[comptime] count: usize) -> Array<u32> {
        let mut words = Array::<u32>::new(count);
        if present {
            self.read_into(first, 0usize, &mut words, count);
        }
        words
    }

    /// Writes `count` words from `first` on. Both are multiples of the width.
    pub fn write(&mut self, first: usize, words: &Array<u32>, #[comptime] count: usize) {
        self.write_past(first, 0usize, words, count);
    }

    /// [`Words::write`] from `first + past`, where `past` is a multiple of the width.
    pub fn write_past(
        &mut self,
        first: usize,
        #[comptime] past: usize,
        words: &Array<u32>,
        #[comptime] count: usize,
    ) {
        let width = comptime![self.width.words];
        require(
            comptime![count % width == 0],
            comptime![format!(
                "`Words::write` stores whole accesses, which are {width} words in this buffer, \
                 but it was given {count}"
            )],
        );
        require_items(words.len(), count, "Words::write");
        let element = comptime![(self.width.paired, self.width.lanes())];
        match element {
            (false, 4) => self.write_vectors::<u32, Const<4>>(first, past, words, count),
            (false, 2) => self.write_vectors::<u32, Const<2>>(first, past, words, count),
            (false, _) => self.write_vectors::<u32, Const<1>>(first, past, words, count),
            (true, 4) => self.write_vectors::<u64, Const<4>>(first, past, words, count),
            (true, 2) => self.write_vectors::<u64, Const<2>>(first, past, words, count),
            (true, _) => self.write_vectors::<u64, Const<1>>(first, past, words, count),
        }
    }

    /// One word.
    pub fn get(&self, index: usize) -> u32 {
        if comptime![self.width.words == 1 && !self.width.atomic] {
            self.data[index]
        } else {
            let words = self.read(index, 1usize);
            words[0]
        }
    }

    /// Writes one word. The width must be 1.
    pub fn set(&mut self, index: usize, word: u32) {
        let width = comptime![self.width.words];
        require(
            comptime![width == 1],
            comptime![format!(
                "`Words::set` needs a buffer that is accessed one word at a time, but this one's \
                 accesses are {width} words"
            )],
        );
        if width == 1 {
            self.data[index] = word;
        }
    }

    /// The address of a word whose index is a multiple of the width.
    pub fn address(&self, index: usize) -> &u32 {
        &self.data[index / comptime![self.width.words]]
    }
}
