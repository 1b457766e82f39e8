//! The functions that NCCL lacks. Their names start with `weftline`.

use std::ffi::c_char;

use weftline::{Launch, Result};

use crate::boundary::{Code, Out, guard};
use crate::comm::{Comm, CommId};
use crate::creation::{cleared, hand_out};
use crate::settings::{self, Config, RawConfig};

/// The calling thread's device if it has one. Otherwise the ranks of a host take its devices in turn.
fn launched_device() -> Result<usize> {
    let local_rank = Launch::from_env()?.map_or(0, |launch| launch.local_rank);
    // Connecting reports a missing backend, to the other ranks too.
    let Ok(backend) = settings::backend() else { return Ok(0) };
    backend.current_device().map_or_else(|| Ok(local_rank % backend.device_count()?.max(1)), Ok)
}

/// # Safety
/// The crate's contract.
#[unsafe(export_name = "weftlineCommInitFromEnv")]
unsafe extern "C" fn init_from_env(out: Out<'_, CommId>, config: *const RawConfig) -> Code {
    guard("weftlineCommInitFromEnv", || {
        // SAFETY: the caller's promise.
        let (out, config, device) = (cleared(out)?, unsafe { Config::read(config) }?, launched_device()?);
        let builder = config.builder(device);
        let comm = Comm::new(device, config.is_blocking.unwrap_or(true), config.signals);
        let outcome = comm.start(move |task| task.comm.set_communicator(builder.connect_from_env()?));
        hand_out(out, &comm, outcome)
    })
}

#[unsafe(export_name = "weftlineGetVersion")]
extern "C" fn version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
