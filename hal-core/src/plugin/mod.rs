//! Backends and network providers in shared libraries.
//!
//! A `cdylib` becomes a plug-in with one [`export_plugin!`](crate::export_plugin). It may be built with
//! another compiler and another release of this crate, because only C types cross the boundary.
//!
//! # The ABI
//!
//! A plug-in exports a [`Manifest`] as `WEFTLINE_PLUGIN`. All else is reached through *objects*: a
//! pointer and its table.
//!
//! ```c
//! struct Object { void* self; const struct Table* table; };
//! struct Table  { size_t size; void (*drop)(void* self); /* entries */ };
//! struct Blob   { uint8_t* data; size_t length; void (*free)(uint8_t*, size_t); };
//! struct Blob entry(void* self, Result* out, Arguments...);
//! ```
//!
//! An entry returns a null blob and writes its result, or returns an [`Error`] as JSON. A panic becomes
//! such an error. Numbers and addresses cross as themselves, records such as
//! [`DeviceInfo`](crate::DeviceInfo) and plans as blobs of JSON, and a launch's work as the kernels'
//! [records](crate::exec::image::WorkRecord).
//! Whoever receives an object or a blob owns it.
//!
//! Later releases only append entries. One that lies past a table's size is an absent capability, or
//! falls back to its trait's default. [`VERSION`] changes only if that is not enough.

mod device;
mod launch;
mod log;
mod memory;
mod net;
mod object;
mod value;

use std::sync::Arc;

use self::log::Log;
use self::object::{Object, Remote, attempt, interface};
use self::value::Blob;
use crate::net::Provider;
use crate::{Backend, Error, Result};

/// The version of the ABI.
pub const VERSION: u32 = 4;
/// The name of a plug-in's [`Manifest`].
pub const SYMBOL: &str = "WEFTLINE_PLUGIN";

/// Makes a `cdylib` a plug-in with these backends and network providers. Either list may be left out.
///
/// ```
/// # use {std::sync::Arc, weftline_hal_core::*};
/// # struct Acme;
/// # impl Backend for Acme {
/// #     fn name(&self) -> &str { "acme" }
/// #     fn device_count(&self) -> Capability<usize> { Err(Absent::because("no card is plugged in")) }
/// #     fn open(&self, _: usize) -> Result<Arc<dyn Device>> { Err(Error::invalid("there is no such card")) }
/// # }
/// weftline_hal_core::export_plugin!(backends: [Acme]);
/// ```
#[macro_export]
macro_rules! export_plugin {
    ($(backends: [$($backend:expr),* $(,)?])? $(,)? $(providers: [$($provider:expr),* $(,)?])?) => {
        /// What Weftline looks for in a plug-in.
        #[unsafe(no_mangle)]
        pub static WEFTLINE_PLUGIN: $crate::plugin::Manifest = {
            struct Exported;
            impl $crate::plugin::Source for Exported {
                fn contents() -> $crate::plugin::Contents {
                    $crate::plugin::Contents::default()$($(.backend($backend))*)?$($(.provider($provider))*)?
                }
            }
            $crate::plugin::Manifest::of::<Exported>()
        };
    };
}

/// What a plug-in offers.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Contents {
    /// The backends.
    pub backends: Vec<Arc<dyn Backend>>,
    /// The network providers.
    pub providers: Vec<Arc<dyn Provider>>,
}

impl Contents {
    /// Adds a backend.
    pub fn backend(mut self, backend: impl Backend + 'static) -> Self {
        self.backends.push(Arc::new(backend));
        self
    }

    /// Adds a network provider.
    pub fn provider(mut self, provider: impl Provider + 'static) -> Self {
        self.providers.push(Arc::new(provider));
        self
    }
}

#[doc(hidden)]
pub trait Source {
    fn contents() -> Contents;
}

interface! {
    ContentsTable: Contents as this {
        ref fn backend_at(index: usize) -> Option<Arc<dyn Backend>> { Ok(this.backends.get(index).cloned()) }
        ref fn provider_at(index: usize) -> Option<Arc<dyn Provider>> { Ok(this.providers.get(index).cloned()) }
    }
}

/// The start of a plug-in. Every version of the ABI begins with the same two fields.
#[repr(C)]
pub struct Manifest {
    version: u32,
    size: u32,
    start: unsafe extern "C" fn(*mut Object, Log) -> Blob,
}

impl Manifest {
    #[doc(hidden)]
    pub const fn of<S: Source>() -> Self {
        unsafe extern "C" fn start<S: Source>(out: *mut Object, log: Log) -> Blob {
            let make = || {
                log.install();
                Ok(Object::boxed(Box::new(S::contents())))
            };
            // SAFETY: the caller has room for the result.
            unsafe { attempt(out, make) }
        }
        Self { version: VERSION, size: size_of::<Self>() as u32, start: start::<S> }
    }

    /// Checks the version, and takes what the plug-in offers.
    ///
    /// # Safety
    /// `manifest` must be the [`SYMBOL`] of a library that keeps to this ABI or says that it has another
    /// version, and that is never unloaded.
    pub unsafe fn open(manifest: *const Self) -> Result<Contents> {
        // SAFETY: the caller's promise. Nothing past the first two fields is read before they are checked.
        let contents = unsafe {
            let [version, size] = manifest.cast::<[u32; 2]>().read();
            if version != VERSION || (size as usize) < size_of::<Self>() {
                return Err(Error::unsupported(format!(
                    "it has ABI version {version}, and this release needs {VERSION}"
                ))
                .with_hint("rebuild it with this release of weftline-hal-core"));
            }
            Remote::<Contents>::new(object::receive(|out| ((*manifest).start)(out, Log::to_this_side()))?)?
        };
        let backends =
            (0..).map_while(|index| contents.backend_at(index).transpose()).collect::<Result<_>>()?;
        let providers =
            (0..).map_while(|index| contents.provider_at(index).transpose()).collect::<Result<_>>()?;
        Ok(Contents { backends, providers })
    }
}

#[cfg(test)]
mod tests;
