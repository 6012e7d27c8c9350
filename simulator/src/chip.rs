//! The chips that can be simulated, from their vendors' data sheets.

use serde::{Deserialize, Serialize};
use std::{fmt, str::FromStr};

/// A chip to simulate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Chip {
    /// An NVIDIA chip, by its compute capability: 90 is 9.0.
    Nvidia(u32),
    /// An AMD chip, by the hexadecimal digits of its name: 0x942 is gfx942.
    Amd(u32),
}

/// A name that is no chip's.
#[derive(Debug, thiserror::Error)]
#[error("expected a chip such as sm_75, sm_80, sm_89, sm_90a, sm_120a, gfx942 or gfx1201")]
pub struct UnknownChip;

impl Chip {
    /// The threads that run an instruction together.
    pub(crate) fn warp_size(self) -> usize {
        if matches!(self, Self::Amd(..0x1000)) { 64 } else { 32 }
    }

    /// The most shared memory that a thread block can ask for.
    pub(crate) fn shared_bytes(self) -> usize {
        let kibibytes = match self {
            Self::Nvidia(..70) => 48,
            Self::Nvidia(70..75) => 96,
            Self::Nvidia(75..80) | Self::Amd(_) => 64,
            Self::Nvidia(80 | 87) => 163,
            Self::Nvidia(90..120) => 227,
            Self::Nvidia(_) => 99,
        };
        kibibytes << 10
    }

    /// The multiprocessors of a well-known card with this chip.
    pub(crate) fn multiprocessors(self) -> usize {
        match self {
            Self::Nvidia(..80) => 40,      // T4
            Self::Nvidia(80..89) => 108,   // A100
            Self::Nvidia(89) => 128,       // RTX 4090
            Self::Nvidia(90..100) => 132,  // H100 SXM
            Self::Nvidia(100..120) => 148, // B200
            Self::Nvidia(120..) => 170,    // RTX 5090
            Self::Amd(..0x1000) => 304,    // MI300X
            Self::Amd(0x1000..) => 32,     // RX 9070 XT, in pairs of compute units
        }
    }

    /// The most thread blocks along each axis of a grid.
    pub(crate) fn max_grid(self) -> [u32; 3] {
        let short = if matches!(self, Self::Amd(_)) { 65_536 } else { 65_535 };
        [i32::MAX as u32, short, short]
    }

    /// The most threads along each axis of a block. In all, it may have 1024.
    pub(crate) fn max_block(self) -> [u32; 3] {
        [1024, 1024, if matches!(self, Self::Amd(_)) { 1024 } else { 64 }]
    }

    /// What the driver calls it. Reports print this, so it carries the warning about times.
    pub(crate) fn model(self) -> String {
        format!("simulated {self}, whose times mean nothing")
    }
}

impl FromStr for Chip {
    type Err = UnknownChip;

    fn from_str(name: &str) -> Result<Self, UnknownChip> {
        let name = name.to_ascii_lowercase();
        let nvidia = || name.strip_prefix("sm_")?.trim_end_matches('a').parse().ok();
        let amd = || u32::from_str_radix(name.strip_prefix("gfx")?, 16).ok();
        let nvidia = nvidia().filter(|capability| (10..1000).contains(capability));
        let amd = amd().filter(|digits| (0x600..0x2000).contains(digits));
        nvidia.map(Self::Nvidia).or(amd.map(Self::Amd)).ok_or(UnknownChip)
    }
}

impl fmt::Display for Chip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nvidia(capability @ ..90) => write!(f, "sm_{capability}"),
            Self::Nvidia(capability) => write!(f, "sm_{capability}a"),
            Self::Amd(digits) => write!(f, "gfx{digits:x}"),
        }
    }
}
