//! Hopper's copy engine (TMA). It has no software body: the simulator runs it.

use super::{native, ptx};
use crate::Words;
use cubecl::frontend::{
    TensorMap, TensorMapArg, TensorMapPrefetch, TensorMapSwizzle, Tiled, TiledArgs,
};
use cubecl::ir::{ElemType, UIntKind};
use cubecl::{intrinsic, prelude::*, server::Handle};

/// What one copy moves: `rows` rows of `bytes`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TileShape {
    /// Its height: at most 256.
    pub rows: usize,
    /// Its width: a multiple of 16, and at most 128.
    pub bytes: usize,
}

impl TileShape {
    /// The bytes in all.
    pub const fn size(self) -> usize {
        self.rows * self.bytes
    }

    /// Whether 16-byte chunks are permuted on the way, over a span that is the row's width.
    pub const fn is_swizzled(self) -> bool {
        matches!(self.bytes, 32 | 64 | 128)
    }
}

/// A matrix of bytes in global memory. All but `rows` are multiples of 16.
#[derive(Clone, Copy, Debug)]
pub struct ByteMatrix {
    /// Where it starts in its buffer.
    pub offset: usize,
    /// Its height.
    pub rows: usize,
    /// Its width.
    pub bytes: usize,
    /// The distance between its rows.
    pub pitch: usize,
}

/// The engine's description of a matrix that tiles are copied from.
pub struct TileMap;

impl CubeType for TileMap {
    type ExpandType = NativeExpand<TensorMap<u8, Tiled>>;
}

impl LaunchArg for TileMap {
    /// `None` serves when a kernel is only lowered to source.
    type RuntimeArg = Option<TensorMapArg<Tiled>>;
    type CompilationArg = ();

    fn register(arg: Self::RuntimeArg, launcher: &mut KernelLauncher) {
        arg.into_iter().for_each(|map| launcher.register_tensor_map(map, 1));
    }

    fn expand((): &(), builder: &mut KernelBuilder) -> Self::ExpandType {
        builder.tensor_map().into()
    }
}

impl TileMap {
    /// Describes a matrix in `memory`, as a launch argument.
    ///
    /// # Safety
    /// The matrix must lie inside the memory, and the launch must bind that memory too.
    pub unsafe fn of(memory: Handle, matrix: ByteMatrix, tile: TileShape) -> TensorMapArg<Tiled> {
        // CubeCL counts what a map is bound to as written, and spoils it if the launch fails. So the
        // map is bound to none of the bytes, at the address of the first.
        let rest = memory.offset_start(matrix.offset as u64);
        let start = rest.clone().offset_end(rest.size_in_used());
        let (strides, shape) = ([matrix.pitch, 1].into(), [matrix.rows, matrix.bytes].into());
        // SAFETY: the caller vouches for the extent.
        let tensor = unsafe { TensorArg::from_raw_parts(start, strides, shape) };
        let swizzle = match tile.bytes {
            32 => TensorMapSwizzle::B32,
            64 => TensorMapSwizzle::B64,
            128 => TensorMapSwizzle::B128,
            _ => TensorMapSwizzle::None,
        };
        let tiled = TiledArgs { tile_size: [tile.rows, tile.bytes].into() };
        TensorMapArg::new(tiled, tensor, ElemType::UInt(UIntKind::U8))
            .with_swizzle(swizzle)
            .with_prefetch(TensorMapPrefetch::B256)
    }
}

/// Starts copying the tile at a row and a byte column to the shared address `to`. What lies outside
/// the matrix is zero. `barrier` is told of the bytes as they land.
///
/// `memory` is what the map describes. Naming it tells CubeCL that the kernel reads it, so that an
/// earlier failure to write it reaches this kernel's results.
#[cube]
pub fn start_tile_copy(
    map: &TileMap,
    memory: &Words,
    row: usize,
    col: usize,
    to: u32,
    barrier: u32,
) {
    copy_tile(map, to, barrier, col as u32, row as u32, memory.address(0usize));
}

#[cube]
fn copy_tile(map: &TileMap, to: u32, barrier: u32, col: u32, row: u32, memory: &u32) {
    intrinsic!(|scope| {
        let numbers = [to, barrier, col, row].map(|number| number.read_value(scope));
        let operands = [&[map.value(scope)], &numbers[..], &[memory.value(scope)]].concat();
        native::statement(scope, ptx::COPY_TILE.to_owned(), operands);
    })
}

#[cube]
fn address_of(word: &u32) -> u32 {
    intrinsic!(|scope| native::expression(
        scope,
        ptx::SHARED_ADDRESS.to_owned(),
        vec![word.value(scope)]
    ))
}

/// The address of a byte of shared memory.
#[cube]
pub fn address(shared: &Words, offset: usize) -> u32 {
    address_of(shared.address(0usize)) + offset as u32
}
