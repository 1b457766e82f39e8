//! Allocating memory that peers can map, and registering it.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::Mutex;

use weftline::hal::memory::Mapping;
use weftline::{Address, Bytes, Error, Features, Registration};

use crate::boundary::{Out, exports, lock, required};
use crate::comm::{Comm, CommId, new_handle};
use crate::settings;

static ALLOCATIONS: Mutex<BTreeMap<Address, Box<dyn Mapping>>> = Mutex::new(BTreeMap::new());

/// Logs why calls on a buffer will be staged, if they will.
pub fn note_staging(registration: &Registration, buffer: *const c_void, size: usize) {
    if let Err(reason) = registration.zero_copy() {
        tracing::info!("calls on the {size} bytes at {buffer:p} will be staged: {reason}");
    }
}

exports! {
    fn ncclMemAlloc(out: Out<'_, *mut c_void>, size: usize) {
        let out = required(out, "ptr")?.write(std::ptr::null_mut());
        if size > 0 {
            let device = settings::backend()?.open(settings::current_device())?;
            let mut mapping = match device.memory().vmm().ok().filter(|vmm| vmm.descriptors().is_ok()) {
                Some(vmm) if settings::allows(Features::VMM)? => {
                    // No communicator is known yet, so the memory is made fit for one that spans hosts.
                    let fabric = settings::allows(Features::FABRIC)?.then(|| device.memory().fabric().ok()).flatten();
                    vmm.map(&*fabric.map_or_else(|| vmm.create(Bytes(size)), |fabric| fabric.create(Bytes(size)))?)?
                }
                _ => device.memory().allocate(Bytes(size))?,
            };
            if let Ok(grants) = mapping.grants() {
                grants.grant_to_peers();
            }
            *out = mapping.address().pointer();
            lock(&ALLOCATIONS).insert(mapping.address(), mapping);
        }
        Ok(())
    }

    fn ncclMemFree(pointer: *const c_void) {
        let mapping = lock(&ALLOCATIONS).remove(&Address::of(pointer));
        if mapping.is_none() && !pointer.is_null() {
            return Err(Error::invalid(format!("{pointer:p} is not from ncclMemAlloc, or was freed")));
        }
        Ok(())
    }

    fn ncclCommRegister(comm: CommId, buffer: *const c_void, size: usize, out: Out<'_, usize>) {
        let (out, comm) = (required(out, "the place for the handle")?.write(0), Comm::get(comm)?);
        // There is nothing to register in an empty buffer, and the null handle stands for that.
        if size > 0 {
            // SAFETY: the crate's contract: the memory stays allocated until it is deregistered.
            let registration = unsafe { comm.communicator()?.register(Address::of(buffer), Bytes(size)) }?;
            note_staging(&registration, buffer, size);
            *out = new_handle();
            comm.state().registrations.insert(*out, registration);
        }
        Ok(())
    }

    fn ncclCommDeregister(comm: CommId, handle: usize) {
        let comm = Comm::get(comm)?;
        let mut state = comm.state();
        if state.windows.contains_key(&handle) {
            return Err(Error::invalid("the handle is a window's").with_hint("use ncclCommWindowDeregister"));
        }
        if state.registrations.remove(&handle).is_none() && handle != 0 {
            return Err(Error::invalid(format!("{handle:#x} is not registered with this communicator")));
        }
        Ok(())
    }
}
