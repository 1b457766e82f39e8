//! Where C calls in: results become codes, panics become errors, and the last error is kept.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

use weftline::{Error, ErrorKind, Result};

use crate::comm::{Comm, CommId};
use crate::settings;

/// The release of NCCL whose interface this is, 2.32.7.
pub const VERSION: c_int = 23207;

/// `ncclResult_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Code {
    Success = 0,
    SystemError = 2,
    InternalError = 3,
    InvalidArgument = 4,
    InvalidUsage = 5,
    RemoteError = 6,
    InProgress = 7,
}

impl From<()> for Code {
    fn from((): ()) -> Self {
        Self::Success
    }
}

impl From<&Error> for Code {
    fn from(error: &Error) -> Self {
        use ErrorKind::*;
        match error.kind() {
            InvalidArgument => Self::InvalidArgument,
            Unsupported | Mismatch | Busy => Self::InvalidUsage,
            Network | Timeout | PeerLost | Aborted => Self::RemoteError,
            _ => Self::SystemError,
        }
    }
}

/// Defines functions under their names, and again with NCCL's prefix for profilers.
macro_rules! raw_exports {
    ($(fn $name:ident($($argument:ident: $kind:ty),* $(,)?) -> $result:ty $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(non_snake_case)]
        unsafe extern "C" fn $name($($argument: $kind),*) -> $result $body

        const _: () = {
            #[unsafe(export_name = concat!("p", stringify!($name)))]
            unsafe extern "C" fn unprofiled($($argument: $kind),*) -> $result $body
        };
    )*};
}

/// Exports functions that return a [`Code`]. Each body gives a `Result` of one, or of nothing.
macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $kind:ty),* $(,)?) $body:block)*) => {
        $crate::boundary::raw_exports! {$(
            fn $name($($argument: $kind),*) -> $crate::boundary::Code {
                $crate::boundary::guard(stringify!($name), || $body)
            }
        )*}
    };
}
pub(crate) use {exports, raw_exports};

/// Locks a mutex whose data stays consistent even if a holder panicked.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The text of the last error. NCCL keeps one for the whole process, and PyTorch reads it on another thread than
/// the one that failed.
static LAST_ERROR: Mutex<String> = Mutex::new(String::new());

pub fn remember(diagnosis: String) {
    let mut last = lock(&LAST_ERROR);
    // An error is logged only once in a row, because a watchdog polls a failed communicator again and again.
    if last.lines().next() != diagnosis.lines().next() {
        tracing::warn!("{diagnosis}");
    }
    *last = diagnosis;
}

pub fn guard<T: Into<Code>>(function: &str, body: impl FnOnce() -> Result<T>) -> Code {
    let run = || {
        settings::start_logging();
        body().map(Into::into).unwrap_or_else(|error| {
            remember(format!("{function}: {}", Comm::diagnose(&error)));
            Code::from(&error)
        })
    };
    catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|panic| {
        let text =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        *lock(&LAST_ERROR) = format!("{function}: a bug in Weftline: {}", text.unwrap_or("it panicked"));
        Code::InternalError
    })
}

/// A pointer through which C takes a result.
pub type Out<'a, T> = Option<&'a mut std::mem::MaybeUninit<T>>;

pub fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| Error::invalid(format!("{name} is null")))
}

exports! {
    fn ncclGetVersion(version: Out<'_, c_int>) {
        required(version, "version")?.write(VERSION);
        Ok(())
    }
}

raw_exports! {
    fn ncclGetErrorString(code: c_int) -> *const c_char {
        let text = match code {
            0 => c"success",
            1 => c"a CUDA call failed (ncclGetLastError has the cause)",
            2 => c"a system or driver call failed (ncclGetLastError has the cause)",
            3 => c"a bug in Weftline (ncclGetLastError has the cause)",
            4 => c"invalid argument (ncclGetLastError has the cause)",
            5 => c"invalid usage (ncclGetLastError has the cause)",
            6 => c"another rank failed or cannot be reached (ncclGetLastError has the cause)",
            7 => c"still in progress",
            8 => c"a wait has timed out",
            _ => c"not a result code",
        };
        text.as_ptr()
    }

    fn ncclGetLastError(comm: CommId) -> *const c_char {
        thread_local! {
            /// The text that this thread was last given. It stays valid until the thread asks again, whatever other
            /// threads do.
            static SHOWN: RefCell<CString> = RefCell::default();
        }
        let show = || {
            let failure = Comm::get(comm).ok().and_then(|comm| comm.status().err());
            let text = failure.map_or_else(|| lock(&LAST_ERROR).clone(), |error| Comm::diagnose(&error));
            SHOWN.with_borrow_mut(|shown| {
                *shown = CString::new(text.replace('\0', " ")).unwrap_or_default();
                shown.as_ptr()
            })
        };
        catch_unwind(show).unwrap_or(c"".as_ptr())
    }
}
