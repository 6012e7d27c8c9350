//! What a chip has, as data.

use super::mma::{Family, Mma};
use lowbit_formats::{Format, UnknownName, exact::Floats, lookup};
use std::{fmt, str::FromStr};

/// The language that a kernel is lowered to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Language {
    /// WebGPU's.
    Wgsl,
    /// CUDA C++ with inline PTX.
    Cuda,
    /// HIP C++ with AMD's builtins.
    Hip,
}

/// Which FP8 formats a chip's instructions mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Fp8 {
    Ocp,
    Fnuz,
}

impl Fp8 {
    /// What an instruction named for the field widths of `format` computes with.
    pub(super) fn reading(self, format: Format) -> Format {
        match self {
            Self::Ocp => format.to_ocp(),
            Self::Fnuz => format.to_fnuz(),
        }
    }
}

/// A chip's capabilities. Kernels take it as a comptime argument, and ask it what there is rather
/// than who made it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    name: &'static str,
    /// Whose instructions the capabilities below refer to.
    pub(super) vendor: Language,
    /// Whether those instructions are played by their software bodies, in WGSL.
    modelled: bool,
    /// Whether to use the vendor's conversions and trust its arithmetic.
    converts: bool,
    pub(super) fp8: Option<Fp8>,
    /// Whether there are FP6 and FP4 conversions.
    sub_byte: bool,
    matrix: Option<Family>,
    /// Whether the FP8 matrix instruction keeps only about 13 bits of its sums.
    short_accumulator: bool,
    /// Whether global memory can be copied to shared without passing through registers.
    pub(super) async_copy: bool,
    /// Whether there are `wgmma` and the copy engine.
    warpgroups: bool,
    /// How many adjacent units can exchange registers: a power of two, and 1 if none can.
    plane_width: usize,
    shared_bytes: usize,
    on_cpu: bool,
    has_u64: bool,
}

impl Target {
    /// Any WebGPU device, within the default limits.
    pub const WGSL: Self = Self {
        name: "wgsl",
        vendor: Language::Wgsl,
        modelled: false,
        converts: false,
        fp8: None,
        sub_byte: false,
        matrix: None,
        short_accumulator: false,
        async_copy: false,
        warpgroups: false,
        plane_width: 1,
        shared_bytes: 16 << 10,
        on_cpu: false,
        has_u64: false,
    };
    /// A WebGPU adapter that runs on the CPU, such as lavapipe, where loads cost far more than sums.
    pub const WGSL_CPU: Self = Self { name: "wgsl-cpu", on_cpu: true, ..Self::WGSL };
    /// NVIDIA before Ampere.
    pub const SM_75: Self = Self {
        name: "sm_75",
        vendor: Language::Cuda,
        plane_width: 32,
        shared_bytes: 48 << 10,
        ..Self::WGSL
    };
    /// NVIDIA Ampere.
    pub const SM_80: Self = Self {
        name: "sm_80",
        converts: true,
        matrix: Some(Family::MmaSync),
        async_copy: true,
        shared_bytes: 99 << 10,
        ..Self::SM_75
    };
    /// NVIDIA Ada.
    pub const SM_89: Self =
        Self { name: "sm_89", short_accumulator: true, fp8: Some(Fp8::Ocp), ..Self::SM_80 };
    /// NVIDIA Hopper.
    pub const SM_90A: Self = Self {
        name: "sm_90a",
        warpgroups: true,
        // Here `mma.sync` turns FP8 into 16-bit work.
        short_accumulator: false,
        shared_bytes: 227 << 10,
        ..Self::SM_89
    };
    /// NVIDIA's consumer Blackwell (RTX 50).
    pub const SM_120A: Self = Self { name: "sm_120a", sub_byte: true, ..Self::SM_89 };
    /// AMD chips with no FP8 instructions, such as RDNA 3. Their waves have 32 lanes or 64, and
    /// code for planes of 32 is right on both.
    pub const GFX1100: Self = Self {
        name: "gfx1100",
        vendor: Language::Hip,
        plane_width: 32,
        shared_bytes: 64 << 10,
        ..Self::WGSL
    };
    /// AMD CDNA 3 (MI300).
    pub const GFX942: Self = Self {
        name: "gfx942",
        converts: true,
        fp8: Some(Fp8::Fnuz),
        matrix: Some(Family::Mfma),
        plane_width: 64,
        ..Self::GFX1100
    };
    /// AMD CDNA 4 (MI350).
    pub const GFX950: Self = Self {
        name: "gfx950",
        fp8: Some(Fp8::Ocp),
        sub_byte: true,
        shared_bytes: 160 << 10,
        ..Self::GFX942
    };
    /// AMD RDNA 4.
    pub const GFX1201: Self = Self {
        name: "gfx1201",
        fp8: Some(Fp8::Ocp),
        matrix: Some(Family::Wmma),
        plane_width: 32,
        ..Self::GFX942
    };

    /// Every target.
    pub const ALL: [Self; 11] = [
        Self::WGSL,
        Self::WGSL_CPU,
        Self::SM_75,
        Self::SM_80,
        Self::SM_89,
        Self::SM_90A,
        Self::SM_120A,
        Self::GFX1100,
        Self::GFX942,
        Self::GFX950,
        Self::GFX1201,
    ];

    /// The best target that a chip supports, from the fingerprint that CubeCL reports for it.
    pub fn of_fingerprint(fingerprint: &str) -> Self {
        if let Some(version) = fingerprint.strip_prefix("ptx_sm") {
            match version.parse().unwrap_or(0u32) {
                ..80 => Self::SM_75,
                80..89 => Self::SM_80,
                90 => Self::SM_90A,
                120..130 => Self::SM_120A,
                // A target that ends in `a` serves only its own family. Ada's serves every later chip.
                89.. => Self::SM_89,
            }
        } else if let Some((_, chip)) = fingerprint.split_once("gfx") {
            match chip.split(':').next() {
                Some("940" | "941" | "942") => Self::GFX942,
                Some("950") => Self::GFX950,
                Some("1200" | "1201") => Self::GFX1201,
                _ => Self::GFX1100,
            }
        } else {
            Self::WGSL
        }
    }

    /// The name, such as `sm_89`.
    pub const fn name(self) -> &'static str {
        self.name
    }

    /// The language that kernels are lowered to.
    pub const fn language(self) -> Language {
        if self.modelled { Language::Wgsl } else { self.vendor }
    }

    /// This target with each instruction played by a model of it, so that it runs on any device.
    /// The chip's planes are dropped, because that device may have none.
    pub const fn modelled(self) -> Self {
        Self { modelled: true, plane_width: 1, ..self }
    }

    /// Whether instructions are played by their models.
    pub const fn is_modelled(self) -> bool {
        self.modelled
    }

    /// This target with another amount of shared memory for each cube.
    pub const fn with_shared_bytes(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }

    /// This target, on a device whose planes have at least `width` units. 0 or 1 turns plane
    /// operations off.
    pub const fn with_planes(self, width: usize) -> Self {
        Self { plane_width: if width > 1 { 1 << width.ilog2() } else { 1 }, ..self }
    }

    /// This target, on a device that does or does not have 64-bit integers.
    pub const fn with_u64(self, has_u64: bool) -> Self {
        Self { has_u64, ..self }
    }

    /// Whether to move words in pairs. A CPU adapter pays for each lane of each component.
    pub const fn pairs_words(self) -> bool {
        self.on_cpu && self.has_u64
    }

    /// This target with its conversions and exact arithmetic done in software.
    pub const fn without_conversions(self) -> Self {
        Self { converts: false, ..self }
    }

    /// The shared memory of one cube.
    pub const fn shared_bytes(self) -> usize {
        self.shared_bytes
    }

    /// Whether there are warpgroup products, and a copy engine to feed them. They have no model.
    pub const fn has_warpgroups(self) -> bool {
        self.warpgroups && !self.modelled
    }

    /// Whether the device is really a CPU.
    pub const fn on_cpu(self) -> bool {
        self.on_cpu
    }

    /// The most units that a cube may have.
    pub const fn max_units(self) -> usize {
        if self.is_native() { 512 } else { 256 }
    }

    /// The most loop iterations, nested ones included, that one unit may run. Lavapipe 22 silently
    /// ends all loops after 65,535.
    pub const fn max_iterations(self) -> usize {
        if self.is_native() { usize::MAX } else { 60_000 }
    }

    /// Whether the vendor's own instructions are emitted.
    pub const fn is_native(self) -> bool {
        !matches!(self.language(), Language::Wgsl)
    }

    /// Whether the device's own f32 arithmetic is used for exact results.
    pub const fn floats(self) -> Floats {
        if self.is_native() && self.converts { Floats::Ieee } else { Floats::Loose }
    }

    /// How many adjacent units can exchange registers with plane operations: a power of two, and 1
    /// if none can. The device's real planes (warps, waves or subgroups) may be wider.
    pub const fn plane_width(self) -> usize {
        self.plane_width
    }

    /// The plane size that a compiler is told, whether or not plane operations are used.
    pub fn compiled_plane_size(self) -> usize {
        let wave = self.matrix.filter(|_| self.is_native()).map_or(32, Family::wave);
        wave.max(self.plane_width)
    }

    /// Whether instructions convert between `format` and f32.
    pub fn converts(self, format: Format) -> bool {
        self.converts
            && match format.bits() {
                4 | 6 => self.sub_byte,
                8 => {
                    format.is_signed() && self.fp8.is_some_and(|fp8| fp8.reading(format) == format)
                }
                16 => format == Format::F16 || self.vendor == Language::Cuda,
                _ => false,
            }
    }

    /// The instruction that converts f32 to `format`, if there is one.
    pub fn conversion(self, format: Format) -> Option<String> {
        self.converts(format).then(|| match self.vendor {
            Language::Cuda => super::ptx::narrowing(format, true),
            _ => super::amd::narrowing(format),
        })
    }

    /// The matrix instruction that takes activations and weights of these formats without decoding
    /// them. FNUZ instructions take OCP codes too, at half their value.
    pub fn mma(self, x: Format, w: Format) -> Option<Mma> {
        let family = self.matrix?;
        if x.bits() == 16 && x == w {
            return Some(Mma::new(family, x, w, false));
        }
        let fp8 = self.fp8?;
        let takes = |format: Format| {
            format.bits() == 8 && format.is_signed() && (fp8 == Fp8::Fnuz || !format.is_fnuz())
        };
        (takes(x) && takes(w))
            .then(|| Mma::new(family, fp8.reading(x), fp8.reading(w), self.short_accumulator))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name)
    }
}

impl FromStr for Target {
    type Err = UnknownName;

    fn from_str(name: &str) -> Result<Self, UnknownName> {
        lookup("target", name, Self::ALL.map(|target| (target.name, target)))
    }
}
