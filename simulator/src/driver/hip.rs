//! The calls of `libamdhip64` that have no twin in CUDA.

use super::common::{Rows, copy};
use super::{Out, always, export};
use crate::Chip;
use crate::device::{Error, Result};

/// `hipDeviceProp_tR0600`, with the fields that CubeCL reads. The rest are zero.
fn properties(chip: Chip) -> [u8; 1472] {
    let mut bytes = [0; 1472];
    let mut put =
        |offset: usize, field: &[u8]| bytes[offset..][..field.len()].copy_from_slice(field);
    put(0, chip.model().as_bytes()); // name
    put(296, &chip.shared_bytes().to_ne_bytes()); // sharedMemPerBlock
    put(308, &(chip.warp_size() as u32).to_ne_bytes()); // warpSize
    put(320, &1024u32.to_ne_bytes()); // maxThreadsPerBlock
    put(324, bytemuck::bytes_of(&chip.max_block())); // maxThreadsDim
    put(336, bytemuck::bytes_of(&chip.max_grid())); // maxGridSize
    put(368, &256usize.to_ne_bytes()); // textureAlignment
    put(388, &(chip.multiprocessors() as u32).to_ne_bytes()); // multiProcessorCount
    put(1160, chip.to_string().as_bytes()); // gcnArchName
    bytes
}

fn exists(chip: Chip, number: i32) -> Result {
    match chip {
        Chip::Amd(_) if number == 0 => Ok(()),
        Chip::Amd(_) => Err(Error::InvalidDevice),
        Chip::Nvidia(_) => Err(Error::NoDevice),
    }
}

export! {
    [hipDriverGetVersion](version: Out<i32>) {
        always(|_| version.set(60_342_134))
    }
    [hipGetDeviceCount](count: Out<i32>) {
        always(|device| exists(device.chip(), 0).and(count.set(1)))
    }
    [hipSetDevice](number: i32) {
        always(|device| exists(device.chip(), number))
    }
    [hipGetDevicePropertiesR0600](into: Out<u8>, number: i32) {
        always(|device| exists(device.chip(), number).and(into.fill(&properties(device.chip()))))
    }
    [hipSetDeviceFlags, hipMemPoolTrimTo, hipDeviceGetDefaultMemPool]() {
        // These tune how a real driver waits, and how much memory it holds back.
        0
    }
    [hipMemcpy2DAsync](
        to: usize,
        to_pitch: usize,
        from: usize,
        from_pitch: usize,
        width: usize,
        height: usize,
        kind: u32,
        stream: usize,
    ) {
        // The kinds are host to host, host to device, device to host and device to device.
        if kind > 3 {
            return Error::InvalidValue as i32;
        }
        let to = Rows { on_device: kind & 1 != 0, address: to, pitch: to_pitch };
        copy(
            to,
            Rows { on_device: kind & 2 != 0, address: from, pitch: from_pitch },
            width,
            height,
            stream,
        )
    }
}
