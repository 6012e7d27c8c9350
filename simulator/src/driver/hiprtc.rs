//! A stand-in for hipRTC. Clang compiles the HIP source to PTX, with `hip.h` in place of HIP's
//! headers, so that one machine runs and checks the kernels of both vendors.

use super::{In, Out, export};
use crate::settings::Setup;
use std::collections::BTreeMap;
use std::ffi::c_char;
use std::io::{self, Seek, Write};
use std::process::Command;
use std::sync::{Mutex, PoisonError};

const INVALID_INPUT: i32 = 3;
const INVALID_PROGRAM: i32 = 4;
const COMPILATION_FAILED: i32 = 6;

#[derive(Default)]
struct Program {
    source: String,
    /// These end in NUL.
    code: Vec<u8>,
    log: Vec<u8>,
}

static PROGRAMS: Mutex<BTreeMap<usize, Program>> = Mutex::new(BTreeMap::new());

fn with_program(handle: usize, body: impl FnOnce(&mut Program) -> crate::device::Result) -> i32 {
    let mut programs = PROGRAMS.lock().unwrap_or_else(PoisonError::into_inner);
    programs.get_mut(&handle).map_or(INVALID_PROGRAM, |it| body(it).map_or(INVALID_INPUT, |()| 0))
}

/// The PTX of a HIP source, or the compiler's complaint.
fn compile(source: &str) -> io::Result<Vec<u8>> {
    let setup = Setup::from_environment().ok_or(io::Error::other("no simulation is set up"))?;
    // `v` is AMD's name for the registers that PTX calls `f`.
    let source = source.replace("\"+v\"", "\"+f\"").replace("#include <hip/", "// <hip/");
    let mut file = tempfile::tempfile()?;
    let (header, lanes) = (include_str!("hip.h"), setup.chip.warp_size());
    file.write_all(format!("#define WAVE {lanes}\n{header}\n#line 1\n{source}").as_bytes())?;
    file.rewind()?;
    let output = Command::new(&setup.clang)
        .args([
            "--no-default-config",
            "-x",
            "cuda",
            "--cuda-device-only",
            "-nogpuinc",
            "-nogpulib",
            "-w",
        ])
        .args([
            "--offload-arch=sm_80",
            "--cuda-feature=+ptx80",
            "-std=c++17",
            "-O1",
            "-S",
            "-o",
            "-",
            "-",
        ])
        .stdin(file)
        .output()?;
    match output.status.success() {
        true => Ok(output.stdout),
        false => Err(io::Error::other(String::from_utf8_lossy(&output.stderr))),
    }
}

export! {
    [hiprtcCreateProgram](handle: Out<usize>, source: In<c_char>) {
        let mut programs = PROGRAMS.lock().unwrap_or_else(PoisonError::into_inner);
        let number = programs.last_key_value().map_or(1, |(last, _)| last + 1);
        let created = source.text().and_then(|source| {
            programs.insert(number, Program { source: source.into(), ..Program::default() });
            handle.set(number)
        });
        created.map_or(INVALID_INPUT, |()| 0)
    }
    [hiprtcDestroyProgram](handle: In<usize>) {
        let mut programs = PROGRAMS.lock().unwrap_or_else(PoisonError::into_inner);
        handle
            .slice(1)
            .ok()
            .and_then(|handle| programs.remove(&handle[0]))
            .map_or(INVALID_PROGRAM, |_| 0)
    }
    [hiprtcCompileProgram](handle: usize) {
        let mut compiled = 0;
        let found = with_program(handle, |program| {
            match compile(&program.source) {
                Ok(code) => program.code = [code, vec![0]].concat(),
                Err(error) => {
                    (program.log, compiled) = (format!("{error}\0").into(), COMPILATION_FAILED)
                }
            }
            Ok(())
        });
        found.max(compiled)
    }
    [hiprtcGetCodeSize](handle: usize, size: Out<usize>) {
        with_program(handle, |program| size.set(program.code.len()))
    }
    [hiprtcGetCode](handle: usize, code: Out<u8>) {
        with_program(handle, |program| code.fill(&program.code))
    }
    [hiprtcGetProgramLogSize](handle: usize, size: Out<usize>) {
        with_program(handle, |program| size.set(program.log.len()))
    }
    [hiprtcGetProgramLog](handle: usize, log: Out<u8>) {
        with_program(handle, |program| log.fill(&program.log))
    }
}
