//! What a window gives the caller's own kernels: peers' addresses, and the handle of `weftline/device.h`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytemuck::Zeroable;
use weftline_hal_core::exec::handle::{Area, HandleRecord, PeerRecord};
use weftline_hal_core::memory::Staging;
use weftline_hal_core::topology::Topology;
use weftline_hal_core::{Absent, Address, Bytes, Capability, Device, Element, Rank, Result};

use super::{MemoryManager, Window};
use crate::sync::lock;

const WORDS: usize = size_of::<HandleRecord>() / 8;

/// The `weftline::Window` of `weftline/device.h`, to pass to a kernel by value.
///
/// It is plain data, and keeps nothing alive: a kernel may use it only on this rank's device, and only until the
/// [`Window`] is dropped. A window's handle never changes, so a graph may hold it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct WindowHandle([u64; WORDS]);

impl WindowHandle {
    /// The same bytes as an array, which libraries such as cudarc take as a kernel's argument.
    pub fn words(&self) -> &[u64; WORDS] {
        &self.0
    }
}

/// The part of a window's state that kernels use.
pub(super) struct KernelState {
    /// The handle, except for the window's own addresses and length.
    record: HandleRecord,
    /// Kernels read the status for as long as the window lives, which may be longer than the communicator.
    _status: Arc<dyn Staging>,
    device: Arc<dyn Device>,
    /// Spares a window that no kernel has the write in [`Self::stop`].
    is_handed_out: AtomicBool,
}

impl KernelState {
    /// Makes this rank's kernels fail in every later wait, even one whose signal has come.
    pub fn stop(&self) {
        if self.is_handed_out.load(Ordering::Relaxed) {
            let word = Address(self.record.area) + Area::STOPPED;
            // A device that refuses this write has failed, and runs no more kernels.
            // SAFETY: the word lies in the window's counters, which the caller holds and no reference covers.
            let _ = unsafe { self.device.memory().write(word, &1_u32.to_ne_bytes()) };
        }
    }
}

/// The layout of the words for kernels in each window of `rank`.
pub(super) fn area_of(topology: &Topology, rank: Rank) -> Area {
    Area { size: topology.size(), local_size: topology.domain_of(rank).ranks().len() }
}

impl MemoryManager {
    /// Fills in the tables of a new window's area. `view` says where this rank sees a local rank's data and area.
    pub(super) fn prepare_kernels(&self, view: impl Fn(Rank) -> [Address; 2]) -> Result<KernelState> {
        let (topology, me) = (&self.topology, self.health.bootstrap.rank());
        let (layout, [_, area]) = (area_of(topology, me), view(me));
        let (mut tables, mut local_ranks) = (Vec::new(), vec![Area::UNLINKED; layout.size]);
        for (local_rank, &rank) in (0..).zip(topology.domain_of(me).ranks()) {
            let (mut peer, [data, area]) = (PeerRecord::zeroed(), view(rank));
            (peer.data, peer.area, peer.rank) = (data.0, area.0, rank.0.into());
            tables.extend(bytemuck::bytes_of(&peer));
            local_ranks[rank.index()] = local_rank;
        }
        tables.extend(bytemuck::cast_slice::<u32, u8>(&local_ranks));
        // SAFETY: the two tables lie side by side in the window's counters, which no kernel has yet.
        unsafe { self.device.memory().write(area + layout.peers(), &tables) }?;

        let (mut record, status) = (HandleRecord::zeroed(), self.health.status_memory.clone());
        (record.area, record.status) = (area.0, status.device().0);
        (record.peers, record.local_ranks) = ((area + layout.peers()).0, (area + layout.local_ranks()).0);
        // Kernels compare signed differences.
        record.timeout_ns = self.health.call_timeout.as_nanos().min(1 << 62) as u64;
        (record.rank, record.size) = (me.0, layout.size as u32);
        (record.local_rank, record.local_size) = (local_ranks[me.index()], layout.local_size as u32);
        Ok(KernelState { record, _status: status, device: self.device.clone(), is_handed_out: false.into() })
    }
}

impl<T: Element> Window<T> {
    /// The address at which this rank's device reaches the first element of `peer`, or why it cannot.
    ///
    /// For memory from [`window`](crate::Communicator::window), it is valid until this window is dropped, even if the
    /// peer has dropped its own. Memory from [`window_at`](crate::Communicator::window_at) is the peer's to reuse or
    /// free once it has dropped its window. Unlike a put, a store to this address can land after that, and any access to
    /// memory that has been freed is undefined.
    pub fn peer_address(&self, peer: impl Into<Rank>) -> Capability<Address> {
        let (peer, HandleRecord { rank, size, .. }) = (peer.into(), self.kernels.record);
        match self.state.view(Rank(rank), peer) {
            _ if peer.0 == rank => Ok(self.address()),
            Some((data, _)) => Ok(data),
            None if peer.0 >= size => {
                Err(Absent::because(format!("{peer} is out of range for {size} ranks")))
            }
            None => Err(Absent::because(format!(
                "{peer} is in another link domain, and `Communicator::peer_access` says why; puts still reach it"
            ))),
        }
    }

    /// The address at which the switch reaches the first element of every rank at once, or why there is none.
    pub fn multicast_address(&self) -> Capability<Address> {
        self.multicast()?;
        let binding = self.state.registered.symmetric.get();
        binding
            .map(|binding| binding.alias(Bytes(0)).address)
            .ok_or_else(|| Absent::because("the rank has no peer"))
    }

    /// What a kernel needs to reach the peers' elements, and to signal and wait. No other rank has to make a call.
    pub fn handle(&self) -> WindowHandle {
        let Self { state, kernels, .. } = self;
        // Closing takes the same lock before it reads the flag, so one of the two stops the kernels.
        if !kernels.is_handed_out.swap(true, Ordering::Relaxed) && *lock(&state.target.is_closed) {
            kernels.stop();
        }
        let mut record = kernels.record;
        (record.data, record.len, record.gates) =
            (self.address().0, self.len() as u64, state.gate(Rank(0)).0);
        record.multicast = self.multicast_address().map_or(0, |address| address.0);
        WindowHandle(bytemuck::cast(record))
    }
}
