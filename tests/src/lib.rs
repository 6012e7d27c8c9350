//! What the cross-vendor tests share: tools, processes, checks, and the vendors' compilers.

mod checks;
mod rows;
mod rtc;

pub use checks::{conform, replay_a_graph};
pub use rows::write_into_parts;

use lowbit::{Language, Target};
use std::path::{Path, PathBuf};
use std::process::Command;

/// A file under the folder that `scripts/tools.sh` fills.
///
/// # Panics
/// If it is not there: a test that lacks its tool fails.
pub fn tool(relative: &str) -> PathBuf {
    let default = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../.tools");
    let path = std::env::var_os("LOWBIT_TOOLS").map_or_else(default, PathBuf::from).join(relative);
    assert!(path.exists(), "{} is missing; scripts/test installs it", path.display());
    path
}

/// Runs `body` in a new process of the current test. A process compiles its shaders on one thread,
/// chooses its Vulkan driver once, and has one count of its memory.
pub fn in_own_process(environment: &[(&str, PathBuf)], body: impl FnOnce()) {
    in_process(|command| command.envs(environment.iter().cloned()), body);
}

/// [`in_own_process`], with any preparation. Gives true in the process that started the other.
pub fn in_process(prepare: impl FnOnce(&mut Command) -> &mut Command, body: impl FnOnce()) -> bool {
    const INSIDE: &str = "LOWBIT_TEST_PROCESS";
    if std::env::var_os(INSIDE).is_some() {
        body();
        return false;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap()]).env(INSIDE, "1");
    let output = prepare(&mut command).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success() && report.contains("1 passed"),
        "{report}{}",
        String::from_utf8_lossy(&output.stderr)
    );
    true
}

fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// What a vendor's compiler made of a kernel.
#[derive(Debug)]
pub struct MachineCode {
    /// The instructions, with their operands.
    pub instructions: Vec<String>,
    /// The vector registers of each unit.
    pub registers: usize,
    /// The bytes of each unit's stack, plus its spilled registers.
    pub spilled: usize,
}

/// The number that follows `key` in `text`.
fn number_after(text: &str, key: &str) -> usize {
    let (_, rest) = text.split_once(key).unwrap_or_else(|| panic!("no {key} in {text}"));
    let digits: String = rest.trim_start().chars().take_while(char::is_ascii_digit).collect();
    digits.parse().unwrap_or_else(|_| panic!("no number after {key} in {text}"))
}

impl MachineCode {
    /// Compiles CUDA or HIP source as CubeCL would, and disassembles it.
    ///
    /// # Panics
    /// If a tool is missing, or the source does not compile as it was meant to.
    pub fn compile(source: &str, target: Target) -> Self {
        let folder = tempfile::tempdir().expect("a temporary folder");
        let object = folder.path().join("kernel.o");
        if target.language() == Language::Cuda {
            let (cubin, log) = rtc::nvrtc(source, target);
            // NVIDIA's assembler says so when it serialises `wgmma` or ignores `setmaxnreg`.
            assert!(log.contains("ptxas info") && !log.contains("Performance Loss"), "{log}");
            std::fs::write(&object, cubin).expect("a temporary file");
            return Self::of_cubin(&object);
        }
        if target == Target::GFX950 {
            clang(source, target, &object);
        } else {
            std::fs::write(&object, rtc::hiprtc(source, target)).expect("a temporary file");
        }
        Self::of_code_object(&object)
    }

    fn of_cubin(object: &Path) -> Self {
        let dump = |what: &str| {
            output_of(
                Command::new(tool("cuda/bin/cuobjdump"))
                    .env("NVDISASM_PATH", tool("cuda/bin"))
                    .arg(what)
                    .arg(object),
            )
        };
        let instruction =
            |line: &str| Some(line.split_once("*/")?.1.split_once(';')?.0.trim().to_owned());
        let usage = dump("--dump-resource-usage");
        Self {
            instructions: dump("--dump-sass")
                .lines()
                .filter_map(instruction)
                .filter(|text| text != "NOP")
                .collect(),
            registers: number_after(&usage, "REG:"),
            spilled: number_after(&usage, "STACK:") + number_after(&usage, "LOCAL:"),
        }
    }

    fn of_code_object(object: &Path) -> Self {
        let listing =
            output_of(Command::new(tool("llvm/bin/llvm-objdump")).arg("--disassemble").arg(object));
        let instruction =
            |line: &str| Some(line.strip_prefix('\t')?.split_once("//")?.0.trim().to_owned());
        let notes =
            output_of(Command::new(tool("llvm/bin/llvm-readelf")).arg("--notes").arg(object));
        Self {
            instructions: listing
                .lines()
                .filter_map(instruction)
                .filter(|text| !matches!(&text[..], "s_nop 0" | "s_code_end"))
                .collect(),
            registers: number_after(&notes, ".vgpr_count:"),
            spilled: number_after(&notes, ".private_segment_fixed_size:")
                + number_after(&notes, ".vgpr_spill_count:"),
        }
    }

    /// How many instructions contain `text`.
    pub fn count(&self, text: &str) -> usize {
        self.instructions.iter().filter(|instruction| instruction.contains(text)).count()
    }
}

/// Compiles for a chip that this hipRTC is too old for, with the little of HIP that kernels use.
fn clang(source: &str, target: Target, object: &Path) {
    let file = object.with_extension("hip");
    std::fs::write(&file, [include_str!("bare_hip.h"), source].concat()).expect("a temporary file");
    let flags = [
        "-x",
        "hip",
        "-nogpuinc",
        "-nogpulib",
        "--cuda-device-only",
        "--no-gpu-bundle-output",
        "-std=c++17",
        "-O3",
        "-c",
    ];
    output_of(
        Command::new(tool("llvm/bin/clang"))
            .args(flags)
            .arg(format!("--offload-arch={target}"))
            .arg(file)
            .arg("-o")
            .arg(object),
    );
}

/// The manual's examples are compiled and run.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/library.md")]
#[doc = include_str!("../../docs/attention.md")]
#[doc = include_str!("../../docs/checkpoints.md")]
#[doc = include_str!("../../docs/loaders.md")]
#[doc = include_str!("../../docs/kernels.md")]
#[doc = include_str!("../../docs/burn.md")]
#[doc = include_str!("../../docs/browser.md")]
struct Manual;
