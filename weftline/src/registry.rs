//! Backends and network providers from other crates and from plug-ins.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use weftline_hal_core::net::Provider;
use weftline_hal_core::plugin::{Contents, Manifest, SYMBOL};
use weftline_hal_core::{Backend, Error, Result};

use crate::environment::setting;

/// What has been registered, newest first.
pub(crate) fn registered() -> MutexGuard<'static, Contents> {
    static REGISTERED: LazyLock<Mutex<Contents>> = LazyLock::new(Mutex::default);
    REGISTERED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Makes a backend known to this process under its name. It replaces an earlier one of that name, and
/// `"auto"` prefers it to the built-in ones.
pub fn register_backend(backend: impl Backend + 'static) {
    registered().backends.insert(0, Arc::new(backend));
}

/// Like [`register_backend`], for a network provider.
pub fn register_provider(provider: impl Provider + 'static) {
    registered().providers.insert(0, Arc::new(provider));
}

/// Registers what a [plug-in](crate::hal::plugin) offers, and returns the offer. The plug-in stays loaded, and
/// loading it again changes nothing.
///
/// # Safety
/// Loading runs the library's code, and Weftline trusts the addresses that it gives. Its initialisers must
/// be sound to run in this process, and if it has a plug-in's symbol it must keep to the ABI and to the
/// contracts of the traits.
///
/// ```compile_fail,E0133
/// let _ = weftline::load_plugin("libacme.so");
/// ```
pub unsafe fn load_plugin(path: impl AsRef<Path>) -> Result<Contents> {
    static LOADED: LazyLock<Mutex<HashMap<PathBuf, Contents>>> = LazyLock::new(Mutex::default);
    let (path, mut loaded) = (path.as_ref(), LOADED.lock().unwrap_or_else(PoisonError::into_inner));
    if let Some(contents) = loaded.get(path) {
        return Ok(contents.clone());
    }
    // SAFETY: the caller's promise.
    let contents = unsafe { open(path) }
        .map_err(|error| error.during(format!("loading the plug-in {}", path.display())))?;
    let registered = &mut *registered();
    registered.backends.splice(..0, contents.backends.iter().cloned());
    registered.providers.splice(..0, contents.providers.iter().cloned());
    loaded.insert(path.into(), contents.clone());
    Ok(contents)
}

/// # Safety
/// As for [`load_plugin`].
unsafe fn open(path: &Path) -> Result<Contents> {
    // A bare name is a file here if there is one, and otherwise one on the library path.
    let path = if path.is_file() { Path::new(".").join(path) } else { path.into() };
    // SAFETY: the caller's promise, and the library is never unloaded.
    unsafe {
        let library = Library::open(Some(path), RTLD_NOW | RTLD_LOCAL)
            .map_err(|cause| Error::invalid(cause.to_string()))?;
        let library = std::mem::ManuallyDrop::new(library);
        let manifest = library.get::<*const Manifest>(SYMBOL.as_bytes()).map_err(|_| {
            Error::invalid(format!("it has no symbol {SYMBOL}"))
                .with_hint("a plug-in is a cdylib that uses export_plugin!")
        })?;
        Manifest::open(*manifest)
    }
}

/// The files that `WEFTLINE_PLUGINS` names, with colons or commas between them.
pub fn plugin_paths() -> Result<Vec<PathBuf>> {
    let split = |list: &str| {
        Ok(list.split([':', ',']).map(str::trim).filter(|path| !path.is_empty()).map(Into::into).collect())
    };
    setting(None, "PLUGINS", split).map(Option::unwrap_or_default)
}

/// Loads the plug-ins of `WEFTLINE_PLUGINS`.
pub(crate) fn load_from_environment() -> Result<()> {
    // SAFETY: as with `LD_PRELOAD`, whoever sets the variable vouches for the libraries. Safe code cannot
    // change its process's environment.
    unsafe { load_plugins(&plugin_paths()?) }.map_err(|error| error.during("WEFTLINE_PLUGINS"))
}

/// Loads every plug-in that can be loaded. The first in the list ends up preferred.
///
/// # Safety
/// As for [`load_plugin`], for each path.
pub(crate) unsafe fn load_plugins(paths: &[PathBuf]) -> Result<()> {
    // SAFETY: the caller's promise.
    paths.iter().rev().map(|path| unsafe { load_plugin(path) }.map(drop)).fold(Ok(()), Result::and)
}

/// `own` and then `built_in`, each name once.
pub(crate) fn merge<T: ?Sized>(own: Vec<Arc<T>>, built_in: Vec<Arc<T>>, name: fn(&T) -> &str) -> Vec<Arc<T>> {
    let mut seen = std::collections::HashSet::new();
    let mut all = Vec::from_iter(own.into_iter().filter(|each| seen.insert(name(each).to_owned())));
    all.extend(built_in.into_iter().filter(|each| !seen.contains(name(each))));
    all
}
