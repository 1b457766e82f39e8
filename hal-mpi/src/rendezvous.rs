//! Passes bytes from the first process to all others, on the calling thread and with a deadline.

use std::ffi::c_int;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use weftline_hal_core::{Error, Result};
use weftline_hal_support::clock::Moment;
use weftline_hal_support::wait::Backoff;

use crate::runtime::{Runtime, abandon};
use crate::sys::{Handle, Status};

pub fn broadcast(runtime: &Runtime, bytes: &mut [u8], timeout: Duration) -> Result<()> {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let count =
        c_int::try_from(bytes.len()).map_err(|_| Error::invalid("a broadcast is limited to 2 GiB"))?;
    runtime.check_thread()?;
    let (start, mut request) = (Moment::now(), Handle::default());
    let finish = |what: &str, mut request: Handle| {
        let (mut backoff, mut is_done, mut status) = (Backoff::default(), 0, Status::default());
        loop {
            // SAFETY: the request is active.
            runtime.call(|mpi, _| unsafe { mpi.MPI_Test(&mut request, &mut is_done, &mut status) })?;
            match is_done {
                0 if start.elapsed() > timeout => return Err(abandon(what)),
                0 => backoff.sleep(timeout),
                _ => return Ok(()),
            }
        }
    };

    // MPI keeps the addresses that it is given below, so on an error their memory stays leaked.
    let communicator = match runtime.duplicate.get() {
        Some(&duplicate) => duplicate,
        None => {
            let place = Box::into_raw(Box::new(Handle::default()));
            // SAFETY: this thread may call MPI, and `place` is ours again once the request has completed.
            unsafe {
                runtime
                    .call(|mpi, constants| mpi.MPI_Comm_idup(constants.comm_world, place, &mut request))?;
                finish("MPI_Comm_idup", request)?;
                let duplicate = *Box::from_raw(place);
                runtime
                    .call(|mpi, constants| mpi.MPI_Comm_set_errhandler(duplicate, constants.errors_return))?;
                *runtime.duplicate.get_or_init(|| duplicate)
            }
        }
    };
    let copy = Box::into_raw(Box::<[u8]>::from(&*bytes));
    // SAFETY: this thread may call MPI, and `copy` is ours again once the request has completed.
    unsafe {
        runtime.call(|mpi, constants| {
            mpi.MPI_Ibcast(copy.cast(), count, constants.byte, 0, communicator, &mut request)
        })?;
        finish("MPI_Ibcast", request)?;
        bytes.copy_from_slice(&Box::from_raw(copy));
    }
    Ok(())
}
