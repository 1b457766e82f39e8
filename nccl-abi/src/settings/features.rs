//! The variables that turn links and kinds of memory off.

use weftline::hal::Backend;
use weftline::{Features, Result};

use super::variables::{flag, variable};

/// Each variable, the value with which it turns something off, and what that is.
const SWITCHES: [(&str, bool, Features); 5] = [
    ("NCCL_P2P_DISABLE", true, Features::P2P),
    ("NCCL_SHM_DISABLE", true, Features::SHM),
    ("NCCL_NVLS_ENABLE", false, Features::NVLS),
    ("NCCL_MNNVL_ENABLE", false, Features::FABRIC),
    ("NCCL_CUMEM_ENABLE", false, Features::VMM.union(Features::FABRIC)),
];

/// What `WEFTLINE_DISABLE` turns off, and what NCCL's variables do.
fn turned_off() -> Result<[Features; 2]> {
    let ours = variable("WEFTLINE_DISABLE").unwrap_or_default().parse::<Features>();
    let theirs = SWITCHES.into_iter().filter(|&(name, value, _)| flag(name) == Some(value));
    Ok([
        ours.map_err(|error| error.during("WEFTLINE_DISABLE"))?,
        theirs.map(|(.., features)| features).collect(),
    ])
}

/// Whether no variable turns `feature` off.
pub fn allows(feature: Features) -> Result<bool> {
    Ok(turned_off()?.iter().all(|features| !features.contains(feature)))
}

/// What a communicator on `device` must not use.
pub fn disabled(backend: &dyn Backend, device: usize) -> Result<Features> {
    let [ours, mut theirs] = turned_off()?;
    // `NCCL_CUMEM_ENABLE=0` leaves NCCL its multicast, which needs virtual memory. Many programs set it, and must not
    // lose that here.
    if theirs.contains(Features::VMM) && !(ours | theirs).intersects(Features::NVLS | Features::P2P) {
        let device = backend.open(device)?;
        theirs.set(Features::VMM, device.memory().is_host_memory() || device.memory().multicast().is_err());
    }
    Ok(ours | theirs)
}
