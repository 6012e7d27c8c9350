//! The vendors' C interfaces, as far as CubeCL calls them.
//!
//! Callers promise what the vendors' manuals ask: that each pointer is valid for what the call
//! does with it. [`Out`] and [`In`] carry that promise, and nothing but C can make one.

#![allow(non_snake_case)]

mod common;
mod cuda;
mod hip;
mod hiprtc;

use crate::device::{Device, Error, Result};
use crate::settings::Setup;
use std::ffi::{CStr, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{LazyLock, Mutex, PoisonError};

/// Zero, or the number of an [`Error`].
type Status = i32;

static DEVICE: LazyLock<Option<Mutex<Device>>> =
    LazyLock::new(|| Setup::from_environment().map(|setup| Mutex::new(Device::new(setup))));

/// Runs a call that works even after a kernel's fault.
fn always(body: impl FnOnce(&mut Device) -> Result) -> Status {
    let Some(device) = DEVICE.as_ref() else { return Error::NoDevice as Status };
    let mut device = device.lock().unwrap_or_else(PoisonError::into_inner);
    // A panic cannot unwind into C, and would abort the program that is being tested.
    let result = catch_unwind(AssertUnwindSafe(|| body(&mut device))).unwrap_or_else(|_| {
        device.report("the simulator itself has failed");
        Err(*device.spoiled.insert(Error::LaunchFailed))
    });
    result.map_or_else(|error| error as Status, |()| 0)
}

fn call(body: impl FnOnce(&mut Device) -> Result) -> Status {
    always(|device| device.spoiled.map_or_else(|| body(device), Err))
}

/// A pointer that the caller wants written.
#[repr(transparent)]
#[derive(Clone, Copy)]
struct Out<T>(*mut T);

/// A pointer that the caller wants read.
#[repr(transparent)]
#[derive(Clone, Copy)]
struct In<T>(*const T);

impl<T: Copy> Out<T> {
    fn set(self, value: T) -> Result {
        self.fill(&[value])
    }

    fn fill(self, values: &[T]) -> Result {
        if self.0.is_null() {
            return Err(Error::InvalidValue);
        }
        // SAFETY: the caller gave room for what this call is documented to write.
        unsafe { self.0.cast::<u8>().copy_from(values.as_ptr().cast(), size_of_val(values)) };
        Ok(())
    }
}

impl Out<u8> {
    /// Writes as much of `text` as fits in `room` bytes, with a NUL after it.
    fn set_text(self, text: &str, room: i32) -> Result {
        let len = usize::try_from(room - 1).or(Err(Error::InvalidValue))?.min(text.len());
        self.fill(&[&text.as_bytes()[..len], &[0]].concat())
    }
}

impl<T: Copy> In<T> {
    fn slice<'a>(self, len: usize) -> Result<&'a [T]> {
        match len {
            0 => Ok(&[]),
            _ if self.0.is_null() || !self.0.is_aligned() => Err(Error::InvalidValue),
            // SAFETY: the caller gave as many values as this call is documented to read, and they
            // are only used before it returns.
            _ => Ok(unsafe { std::slice::from_raw_parts(self.0, len) }),
        }
    }
}

impl In<c_char> {
    fn text<'a>(self) -> Result<&'a str> {
        self.slice(1)?;
        // SAFETY: the caller gave a C string, which is only used before the call returns.
        unsafe { CStr::from_ptr(self.0) }.to_str().or(Err(Error::InvalidValue))
    }
}

/// Exports a C function under each of several names.
macro_rules! export {
    ($([$($name:ident),+] $parameters:tt $body:block)*) => {$($(
        #[unsafe(no_mangle)]
        extern "C" fn $name $parameters -> $crate::driver::Status $body
    )+)*};
}

use export;
