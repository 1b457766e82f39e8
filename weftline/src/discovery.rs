//! The backends that this process knows.

use std::sync::Arc;

use weftline_hal_core::{Backend, Error, Result};
use weftline_hal_host::HostBackend;

use crate::environment::setting;
use crate::registry;

/// Every backend, usable here or not, best first. The call loads no vendor's library, only the plug-ins of
/// `WEFTLINE_PLUGINS`, and leaves out any plug-in that fails to load.
pub fn backends() -> Vec<Arc<dyn Backend>> {
    let _ = registry::load_from_environment();
    known()
}

fn known() -> Vec<Arc<dyn Backend>> {
    let built_in: Vec<Arc<dyn Backend>> = vec![
        #[cfg(feature = "cuda")]
        Arc::new(weftline_hal_cuda::CudaBackend::default()),
        #[cfg(feature = "levelzero")]
        Arc::new(weftline_hal_levelzero::LevelZeroBackend::default()),
        Arc::new(HostBackend::default()),
    ];
    registry::merge(registry::registered().backends.clone(), built_in, |backend| backend.name())
}

/// The backend called `name`, if it is usable here. `"auto"` is the best that is.
pub fn backend(name: &str) -> Result<Arc<dyn Backend>> {
    registry::load_from_environment()?;
    find(name)
}

/// The backend that `WEFTLINE_BACKEND` names, unless that is unset.
pub fn backend_from_env() -> Result<Option<Arc<dyn Backend>>> {
    registry::load_from_environment()?;
    setting(None, "BACKEND", find)
}

pub(crate) fn find(name: &str) -> Result<Arc<dyn Backend>> {
    let mut obstacle = Error::unsupported("there is no backend");
    for backend in select("backend", name, known(), |backend| backend.name())? {
        match backend.device_count() {
            Ok(_) => return Ok(backend),
            Err(reason) => {
                obstacle = Error::from(reason).during(format!("the {} backend is not usable", backend.name()))
            }
        }
        tracing::debug!("{obstacle}");
    }
    Err(obstacle)
}

/// The one candidate that is called `name`, or all of them for `"auto"`.
fn select<T: ?Sized>(
    what: &str,
    name: &str,
    mut all: Vec<Arc<T>>,
    name_of: fn(&T) -> &str,
) -> Result<Vec<Arc<T>>> {
    let wanted = name.trim().to_ascii_lowercase();
    if wanted == "auto" {
        return Ok(all);
    }
    match all.iter().position(|candidate| name_of(candidate) == wanted) {
        Some(index) => Ok(vec![all.swap_remove(index)]),
        None => {
            let names: Vec<&str> = all.iter().map(|candidate| name_of(candidate)).collect();
            Err(Error::invalid(format!("unknown {what} {name:?}"))
                .with_hint(format!("use one of auto, {}", names.join(", "))))
        }
    }
}
