//! `--nccl`: finds the libnccl that came with this command, for `LD_PRELOAD`.
//!
//! The loader only warns of a preload that it cannot open, and the program then runs on NVIDIA's library. So the library
//! is opened here first, and must say that it is ours.

use std::ffi::{CStr, OsString, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use weftline::{Error, Result};

const REMEDY: &str =
    "use the `weftline` of the Python package, or that of `cargo xtask dist`, which come with the library";

/// The value for `LD_PRELOAD`: the library, and then what the user preloads already.
pub fn value() -> Result<OsString> {
    let command = std::env::current_exe().map_err(|cause| Error::system("finding this command", cause))?;
    let library = beside(&command).map_err(|error| error.during("--nccl"))?;
    // Ours comes first, so that it wins over another libnccl in the list.
    let mut value = library.into_os_string();
    if let Some(theirs) = std::env::var_os("LD_PRELOAD").filter(|theirs| !theirs.is_empty()) {
        value.extend([":".into(), theirs]);
    }
    Ok(value)
}

fn beside(command: &Path) -> Result<PathBuf> {
    let folder = command.parent().unwrap_or(command);
    // Where an installation has it, and where cargo has.
    let places = [folder.with_file_name("lib").join("libnccl.so.2"), folder.join("libnccl.so")];
    let Some(library) = places.iter().find(|place| place.exists()) else {
        return Err(Error::unsupported(format!("there is no {}", places[0].display())).with_hint(REMEDY));
    };
    if library.as_os_str().as_bytes().iter().any(|byte| b" :".contains(byte)) {
        let flaw = format!("LD_PRELOAD cannot name {library:?}, because it splits at spaces and colons");
        return Err(Error::unsupported(flaw).with_hint("install Weftline in a folder whose path has neither"));
    }
    check(library).map(|()| library.clone()).map_err(|error| error.with_hint(REMEDY))
}

fn check(path: &Path) -> Result<()> {
    const OURS: &str = env!("CARGO_PKG_VERSION");
    // SAFETY: the user has asked for this library to be loaded, and a libnccl's constructors need nothing of the caller.
    let library =
        unsafe { libloading::Library::new(path) }.map_err(|cause| Error::unsupported(cause.to_string()))?;
    // SAFETY: nccl.h declares the function so, and its text lives as long as the library.
    let version = unsafe {
        let function = library.get::<extern "C" fn() -> *const c_char>(b"weftlineGetVersion");
        function.ok().map(|function| CStr::from_ptr(function()).to_string_lossy())
    };
    match version.as_deref() {
        Some(OURS) => Ok(()),
        Some(other) => {
            Err(Error::unsupported(format!("{} is of Weftline {other}, not {OURS}", path.display())))
        }
        None => Err(Error::unsupported(format!("{} is not the libnccl of Weftline {OURS}", path.display()))),
    }
}
