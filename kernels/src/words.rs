//! A buffer of words, accessed one, two or four at a time.

use cubecl::{intrinsic, prelude::*, server::Handle};

/// Global or shared memory, as `u32` words. The access width is comptime, not a type parameter, so
/// that Rust compiles each kernel once.
#[derive(CubeType)]
pub struct Words {
    /// In the IR, the elements are vectors of `width`.
    data: Box<[u32]>,
    #[cube(comptime)]
    width: usize,
}

/// [`Words`], as a launch argument.
pub struct WordsArg {
    /// The memory. `None` serves when a kernel is only lowered to source.
    pub handle: Option<Handle>,
    /// The words in each access: 1, 2 or 4.
    pub width: usize,
}

type Wide<const N: usize> = Vector<u32, Const<N>>;

impl LaunchArg for Words {
    type RuntimeArg = WordsArg;
    type CompilationArg = usize;

    fn register(arg: WordsArg, launcher: &mut KernelLauncher) -> usize {
        if let Some(handle) = arg.handle {
            let len = handle.size_in_used() as usize / (4 * arg.width);
            // SAFETY: the length is taken from the handle, in units of the element registered.
            launcher.register_buffer(
                unsafe { BufferArg::from_raw_parts(handle, len) },
                4 * arg.width,
            );
        }
        arg.width
    }

    fn expand(&width: &usize, builder: &mut KernelBuilder) -> WordsExpand {
        let arg = BufferCompilationArg { inplace: None };
        let data = match width {
            4 => <[Wide<4>]>::expand(&arg, builder).expand,
            2 => <[Wide<2>]>::expand(&arg, builder).expand,
            _ => <[u32]>::expand(&arg, builder).expand,
        };
        WordsExpand {
            data: data.into(),
            width,
        }
    }
}

#[cube]
impl Words {
    /// `len` words of shared memory, aligned to 16 bytes.
    pub fn shared(#[comptime] len: usize, #[comptime] width: usize) -> Words {
        intrinsic!(|scope| {
            let data = match width {
                4 => Shared::<[Wide<4>]>::__expand_new_aligned_slice(scope, len / 4, 16).expand,
                2 => Shared::<[Wide<2>]>::__expand_new_aligned_slice(scope, len / 2, 16).expand,
                _ => Shared::<[u32]>::__expand_new_aligned_slice(scope, len, 16).expand,
            };
            WordsExpand {
                data: data.into(),
                width,
            }
        })
    }

    /// The memory under its real element type.
    fn vectors<N: Size>(&self) -> Box<[Vector<u32, N>]> {
        intrinsic!(|_| self.data.expand.into())
    }

    fn read_vectors<N: Size>(&self, first: usize, into: &mut Array<u32>, #[comptime] count: usize) {
        let width = comptime![self.width];
        let vectors = self.vectors::<N>();
        #[unroll]
        for i in 0..count / width {
            let vector = vectors[first / width + i];
            #[unroll]
            for lane in 0..width {
                into[i * width + lane] = vector.extract(lane);
            }
        }
    }

    fn write_vectors<N: Size>(
        &mut self,
        first: usize,
        words: &Array<u32>,
        #[comptime] count: usize,
    ) {
        let width = comptime![self.width];
        let mut vectors = self.vectors::<N>();
        #[unroll]
        for i in 0..count / width {
            let mut vector = Vector::<u32, N>::empty();
            #[unroll]
            for lane in 0..width {
                vector.insert(lane, words[i * width + lane]);
            }
            vectors[first / width + i] = vector;
        }
    }

    /// `count` words from `first` on. Both are multiples of the width.
    pub fn read(&self, first: usize, #[comptime] count: usize) -> Array<u32> {
        let mut words = Array::<u32>::new(count);
        // Reading needs no more of the type than the IR already knows.
        self.read_vectors::<Const<4>>(first, &mut words, count);
        words
    }

    /// [`Words::read`], or zeros without touching memory.
    pub fn read_if(&self, present: bool, first: usize, #[comptime] count: usize) -> Array<u32> {
        let mut words = Array::<u32>::new(count);
        if present {
            self.read_vectors::<Const<4>>(first, &mut words, count);
        }
        words
    }

    /// Writes `count` words from `first` on. Both are multiples of the width.
    pub fn write(&mut self, first: usize, words: &Array<u32>, #[comptime] count: usize) {
        if comptime![self.width == 4] {
            self.write_vectors::<Const<4>>(first, words, count);
        } else if comptime![self.width == 2] {
            self.write_vectors::<Const<2>>(first, words, count);
        } else {
            self.write_vectors::<Const<1>>(first, words, count);
        }
    }

    /// One word. The width must be 1.
    pub fn get(&self, index: usize) -> u32 {
        self.data[index]
    }

    /// Writes one word. The width must be 1.
    pub fn set(&mut self, index: usize, word: u32) {
        self.data[index] = word;
    }

    /// The address of a word whose index is a multiple of the width.
    pub(crate) fn address(&self, index: usize) -> &u32 {
        &self.data[index / comptime![self.width]]
    }
}
