//! NVRTC and hipRTC, which have the same interface under different names.

use crate::tool;
use libloading::Library;
use lowbit::Target;
use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::{LazyLock, Mutex, PoisonError};

type Program = *mut c_void;
type Strings = *const *const c_char;

fn load(relative: &str) -> Library {
    // SAFETY: these are the vendors' own libraries, kept in statics and so never unloaded.
    unsafe { Library::new(tool(relative)) }.unwrap_or_else(|error| panic!("{relative}: {error}"))
}

/// A cubin, and what the assembler had to say.
pub(crate) fn nvrtc(source: &str, target: Target) -> (Vec<u8>, String) {
    // NVRTC opens its builtins by name, which works once they are loaded.
    static NVRTC: LazyLock<[Library; 2]> = LazyLock::new(|| {
        ["cuda/lib/libnvrtc-builtins.so.13.0", "cuda/lib/libnvrtc.so.13"].map(load)
    });
    let options = [
        format!("--gpu-architecture={target}"),
        "--ptxas-options=-v".into(),
        format!("--include-path={}", tool("cuda/include").display()),
    ];
    compile(&NVRTC[1], "nvrtc", "CUBIN", source, &options)
}

/// A code object.
pub(crate) fn hiprtc(source: &str, target: Target) -> Vec<u8> {
    static HIPRTC: LazyLock<Mutex<Library>> =
        LazyLock::new(|| Mutex::new(load("hip/lib/libhiprtc.so")));
    let options = [format!("--offload-arch={target}"), "--std=c++17".into(), "-O3".into()];
    compile(
        &HIPRTC.lock().unwrap_or_else(PoisonError::into_inner),
        "hiprtc",
        "Code",
        source,
        &options,
    )
    .0
}

fn compile(
    library: &Library,
    prefix: &str,
    product: &str,
    source: &str,
    options: &[String],
) -> (Vec<u8>, String) {
    let text = |text: &str| CString::new(text).expect("no NUL in source or options");
    let (source, options) =
        (text(source), options.iter().map(|option| text(option)).collect::<Vec<_>>());
    let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
    // SAFETY: each signature is the one in nvrtc.h and hiprtc.h. The strings outlive the calls, each
    // output buffer has the size that the library just reported, and the program is destroyed last.
    unsafe {
        macro_rules! call {
            ($name:expr, $($argument:expr => $type:ty),*) => {
                library.get::<unsafe extern "C" fn($($type),*) -> c_int>(format!("{prefix}{}", $name).as_bytes()).unwrap()($($argument),*)
            };
        }
        let mut program: Program = null_mut();
        let created = call!("CreateProgram", &mut program => *mut Program, source.as_ptr() => *const c_char,
            null() => *const c_char, 0 => c_int, null() => Strings, null() => Strings);
        assert_eq!(created, 0);
        let status = call!("CompileProgram", program => Program, options.len() as c_int => c_int, options.as_ptr() => Strings);
        let fetch = |what: &str| {
            let mut size = 0;
            call!(format!("Get{what}Size"), program => Program, &mut size => *mut usize);
            let mut bytes = vec![0u8; size + 1];
            call!(format!("Get{what}"), program => Program, bytes.as_mut_ptr() => *mut u8);
            bytes[..size].to_vec()
        };
        let log = String::from_utf8_lossy(&fetch("ProgramLog")).into_owned();
        assert_eq!(status, 0, "{log}");
        let code = fetch(product);
        call!("DestroyProgram", &mut program => *mut Program);
        (code, log)
    }
}
