//! Registered buffers from which the NIC sends with no copy to the mirror.

use std::ops::Range;
use std::sync::Weak;
use std::sync::mpsc::{Receiver, Sender, channel};

use weftline_hal_core::net::Endpoint;
use weftline_hal_core::{Address, Bytes, Error, Result};

use super::Shared;
use crate::sync::lock;

/// The way to a proxy whose NIC reaches device memory.
pub(crate) struct Sources(pub(super) Weak<Shared>);

/// A buffer that the NIC knows, until this is dropped.
pub(crate) struct Source {
    address: Address,
    removals: Sender<Address>,
}

/// The proxy's list of sources.
pub(super) struct SourceList {
    ranges: Vec<Range<Address>>,
    /// A source may be dropped on the proxy's own thread, so it only asks to be removed.
    removals: (Sender<Address>, Receiver<Address>),
}

impl Sources {
    /// # Safety
    /// The memory must stay allocated until the result is dropped, and calls that send from it must keep the result.
    pub unsafe fn add(&self, address: Address, size: Bytes) -> Result<Source> {
        let shared = self.0.upgrade().ok_or_else(|| Error::invalid("the communicator has closed"))?;
        let mut traffic = lock(&shared.traffic);
        let (list, endpoint) = traffic.sources()?;
        list.tidy(endpoint);
        // Otherwise a send could use one's registration while it keeps only the other.
        if list.ranges.iter().any(|range| range.start < address + size && address < range.end) {
            return Err(Error::unsupported("the buffer overlaps another registered one"));
        }
        // SAFETY: the caller's promise. Once a call has failed with sends pending, the endpoint gets no more calls.
        unsafe { endpoint.add_source(address, size) }?;
        list.ranges.push(address..address + size);
        Ok(Source { address, removals: list.removals.0.clone() })
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        // A proxy that is gone has closed its endpoint.
        let _ = self.removals.send(self.address);
    }
}

impl SourceList {
    pub fn new() -> Self {
        Self { ranges: Vec::new(), removals: channel() }
    }

    /// Removes the sources that have been dropped.
    pub fn tidy(&mut self, endpoint: &mut dyn Endpoint) {
        while !self.ranges.is_empty()
            && let Ok(address) = self.removals.1.try_recv()
        {
            self.ranges.retain(|range| range.start != address);
            endpoint.remove_source(address);
        }
    }
}
