//! Windows, and the addresses at which they are reached.
//!
//! NCCL's ranks register a window together, and so in the same order. Ours are [lazy](LazyWindow), and matched by that
//! order, so registering waits for no other rank. Only behind a switch with multicast do the ranks bind them together.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use weftline::{Address, Bytes, Error, LazyWindow, Result};

use crate::boundary::{Code, Out, exports, lock, required};
use crate::calls::rank;
use crate::comm::{Comm, CommId, new_handle};
use crate::teams::Team;

const SYMMETRIC: c_int = 1;

/// The communicator's window with this handle.
pub fn of(comm: &Comm, handle: usize) -> Result<Arc<LazyWindow>> {
    let state = comm.state();
    state.windows.get(&handle).cloned().ok_or_else(|| match handle {
        0 => Error::invalid("the window is null"),
        _ if state.registrations.contains_key(&handle) => {
            Error::invalid("the handle is not a window's").with_hint("use ncclCommDeregister")
        }
        _ => Error::invalid(format!("{handle:#x} is not registered with this communicator")),
    })
}

/// The window with this handle, and its communicator.
fn find(handle: usize) -> Result<(Arc<Comm>, Arc<LazyWindow>)> {
    let found = Comm::all().into_iter().find_map(|comm| of(&comm, handle).ok().map(|window| (comm, window)));
    found.ok_or_else(|| Error::invalid(format!("{handle:#x} is not a window, or was deregistered")))
}

/// Where C takes an address, which is null until there is one.
fn cleared<'a>(out: Out<'a, *mut c_void>) -> Result<&'a mut *mut c_void> {
    Ok(required(out, "the place for the pointer")?.write(std::ptr::null_mut()))
}

exports! {
    fn ncclCommWindowRegister(comm: CommId, buffer: *const c_void, size: usize, out: Out<'_, usize>, flags: c_int) {
        let (out, comm) = (required(out, "the place for the handle")?.write(0), Comm::get(comm)?);
        let communicator = comm.communicator_now()?;
        let opening = lock(&comm.opening);
        if comm.state().signals.is_none() {
            let signals = comm.signal_config.open(&communicator)?;
            comm.state().signals = Some(signals);
        }
        // SAFETY: the crate's contract: the memory stays allocated until it is deregistered.
        let window = Arc::new(unsafe { communicator.lazy_window(Address::of(buffer), Bytes(size), 0) }?);
        drop(opening);
        // The null handle stands for an empty window, which has still taken its place in the order.
        if let Some(registration) = window.registration() {
            crate::memory::note_staging(registration, buffer, size);
            *out = new_handle();
            comm.state().windows.insert(*out, window.clone());
        }
        if flags & SYMMETRIC == 0 || communicator.multicast().is_err() {
            return Ok(Code::Success);
        }
        comm.start(move |ticket| {
            if let Err(reason) = ticket.communicator()?.bind_multicast(window.registration())? {
                tracing::info!("NVLS will stage calls on a window: {reason}");
            }
            Ok(())
        })
    }

    fn ncclCommWindowDeregister(comm: CommId, handle: usize) {
        let comm = Comm::get(comm)?;
        if handle != 0 {
            // Closing the window may wait for peers, so it must happen after the state has been unlocked.
            let _last = of(&comm, handle)?;
            comm.state().windows.remove(&handle);
        }
        Ok(())
    }

    fn ncclWinGetUserPtr(comm: CommId, window: usize, out: Out<'_, *mut c_void>) {
        let out = cleared(out)?;
        *out = of(&*Comm::get(comm)?, window)?.address().pointer();
        Ok(())
    }

    fn ncclGetPeerDevicePointer(window: usize, offset: usize, peer: c_int, out: Out<'_, *mut c_void>) {
        let (out, (comm, window)) = (cleared(out)?, find(window)?);
        let (communicator, peer) = (comm.communicator()?, rank(&comm, "peer", peer)?);
        let team = Team::linked(&communicator);
        // A rank outside the team has no address, which is no error.
        if (0..team.size).contains(&team.translate(Team::world(&communicator), peer.0 as c_int)) {
            *out = window.peer_address(peer, offset)?.pointer();
        }
        Ok(())
    }

    fn ncclGetLsaDevicePointer(window: usize, offset: usize, member: c_int, out: Out<'_, *mut c_void>) {
        let (out, (comm, window)) = (cleared(out)?, find(window)?);
        let communicator = comm.communicator()?;
        let team = Team::linked(&communicator);
        if !(0..team.size).contains(&member) {
            return Err(Error::invalid(format!("lsaRank is {member}, but the team has {} ranks", team.size)));
        }
        *out = window.peer_address(Team::world(&communicator).translate(team, member) as u32, offset)?.pointer();
        Ok(())
    }

    fn ncclGetLsaMultimemDevicePointer(window: usize, offset: usize, out: Out<'_, *mut c_void>) {
        let (out, (comm, window)) = (cleared(out)?, find(window)?);
        // This checks the offset, and waits for a binding that is still in progress.
        window.peer_address(comm.communicator()?.rank(), offset)?;
        // As in NCCL, a window with no multicast has the null address.
        if let Ok(start) = window.multicast_address() {
            *out = (start + Bytes(offset)).pointer();
        }
        Ok(())
    }
}
