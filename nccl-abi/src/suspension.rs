//! Giving a communicator's device memory back, taking it again, and counting it.

use std::ffi::c_int;

use weftline::{Error, MemoryLocation, Result};

use crate::boundary::{Code, Out, exports, required};
use crate::comm::{Comm, CommId};

/// `NCCL_SUSPEND_MEM`, the only thing that can be suspended.
const MEMORY: c_int = 1;

fn change_to(comm: CommId, is_suspended: bool) -> Result<Code> {
    // A rank that is busy or short of memory leaves the communicator as it was, and the program can try again.
    Comm::get(comm)?.attempt(move |task| {
        let communicator = task.communicator()?;
        if communicator.is_suspended() == is_suspended {
            let state = if is_suspended { "suspended already" } else { "not suspended" };
            return Err(Error::unsupported(format!("the communicator is {state}")));
        }
        if is_suspended { communicator.suspend() } else { communicator.resume() }
    })
}

exports! {
    fn ncclCommSuspend(comm: CommId, flags: c_int) {
        if flags & MEMORY == 0 { Comm::get(comm).map(|_| Code::Success) } else { change_to(comm, true) }
    }

    fn ncclCommResume(comm: CommId) {
        change_to(comm, false)
    }

    fn ncclCommMemStats(comm: CommId, statistic: c_int, out: Out<'_, u64>) {
        let (usage, out) = (Comm::get(comm)?.communicator()?.memory_usage(), required(out, "value")?);
        // As in NCCL, the sizes stay the same while the communicator is suspended.
        let (total, releasable) = (usage.while_running(MemoryLocation::Device).0, usage.releasable(MemoryLocation::Device).0);
        let values = [releasable, usage.is_suspended.into(), total - releasable, total];
        let value = values.get(statistic as usize).ok_or_else(|| Error::invalid(format!("{statistic} is not a statistic")))?;
        out.write(*value as u64);
        Ok(())
    }
}
