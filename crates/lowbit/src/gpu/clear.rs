//! Zeroing memory on the device, since an upload of zeros is only as fast as the bus.

use super::{Gpu, handle};
use crate::error::Result;
use crate::memory::Buffer;
use cubecl::prelude::*;
use lowbit_formats::Format;
use lowbit_kernels::{Width, Words, WordsArg};

/// Below this many bytes, an upload costs no more than a launch.
const WORTH_A_LAUNCH: usize = 64 << 10;
/// The words that a unit writes. Every allocation is a multiple of it.
const PIECE: usize = 4;
const UNITS: usize = 256;

#[cube(launch)]
fn clear(words: &mut Words, pieces: usize) {
    let mut zeros = Array::<u32>::new(PIECE);
    #[unroll]
    for word in 0..PIECE {
        zeros[word] = 0u32;
    }
    if ABSOLUTE_POS < pieces {
        words.write(PIECE * ABSOLUTE_POS, &zeros, PIECE);
    }
}

impl Gpu {
    /// At least `len` zero bytes.
    pub(crate) fn cleared(&self, len: usize) -> Result<Buffer> {
        let size = self.allocation(len)?;
        // Kernels count a buffer's words in 32 bits.
        let by_kernel = size >= WORTH_A_LAUNCH && self.check_values(size / 4).is_ok();
        let Some(client) = self.client().filter(|_| by_kernel) else {
            return self.create(size, &[], 0);
        };
        let (buffer, pieces) = (self.output(size / 4, Format::F32)?, size / 4 / PIECE);
        let (cubes, units) = (self.grid(pieces.div_ceil(UNITS))?, CubeDim::new_1d(UNITS as u32));
        let words = WordsArg { handle: handle(&buffer), width: Width::widest(PIECE, self.target) };
        clear::launch(client, cubes, units, words, pieces);
        Ok(buffer)
    }
}
