//! Symmetric windows: memory of one size on every rank, into which any rank can write.

use std::collections::HashMap;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use weftline_hal_core::exec::Keep;
use weftline_hal_core::exec::gate::Gate;
use weftline_hal_core::memory::Mapping;
use weftline_hal_core::{Address, Bytes, Capability, DataType, Element, Error, ErrorKind, Rank, Result};

use super::buffer::{Buffer, Extent, size_of_elements};
use super::handle::{KernelState, area_of};
use super::lazy_window::Meetings;
use super::{MemoryManager, Region, Registered, Registration, Windows};
use crate::proxy::Target;
use crate::sync::lock;

/// The same number of elements on every rank, for [one-sided calls](crate::Operation::put), for
/// collectives without staging, and for [your own kernels](Self::handle).
///
/// Making a window is collective. Dropping it is local, and works in any order. Peers' puts are lost once the
/// window or its communicator has been dropped, or the communicator has shown this rank a failure.
pub struct Window<T> {
    pub(crate) state: Arc<WindowState>,
    pub(super) kernels: Arc<KernelState>,
    extent: Extent<T>,
    multicast: Capability,
    _registration: Registration,
}

/// What one-sided calls need of a window, and hold on to while they are in flight.
pub(crate) struct WindowState {
    pub windows: Weak<Windows>,
    /// The window's number, which is the same on every rank.
    pub number: u64,
    /// The address at which the caller has this rank's elements.
    pub address: Address,
    pub len: usize,
    pub target: Arc<Target>,
    pub(super) registered: Arc<Registered>,
    /// Whether [closing](Windows::close) has ended.
    pub(super) is_closed: AtomicBool,
    /// A lazy window has no handle for kernels.
    pub(super) kernels: Option<Arc<KernelState>>,
    pub layout: Layout,
    pub(super) counters: Counters,
    /// The other local ranks. A lazy window has only those that have met this rank, or that it has met.
    pub(super) peers: Mutex<HashMap<Rank, Views>>,
    /// Set for a lazy window.
    pub(super) meetings: Option<Meetings>,
}

/// The words that [`Layout`] describes, and then the area for kernels. Lazy windows share a buffer for theirs.
pub(super) struct Counters {
    pub buffer: Arc<Buffer<u64>>,
    pub offset: Bytes,
}

impl Counters {
    fn address(&self) -> Address {
        self.buffer.address() + self.offset
    }
}

/// This rank's mappings of a peer's side.
pub(super) struct Views {
    /// In a lazy window, it is missing until the ranks have met, and if it cannot be shared.
    pub data: Option<Arc<dyn Mapping>>,
    pub counters: Arc<dyn Mapping>,
    pub counters_offset: Bytes,
}

impl Views {
    fn counters(&self) -> Address {
        self.counters.address() + self.counters_offset
    }
}

/// The start of a window's counters: the gate of this rank's puts to each rank, and then for each signal a table for each
/// [`Counter`], with a word per rank. No offset depends on the number of signals, so ranks may differ in that.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub ranks: usize,
    pub signals: usize,
}

impl Layout {
    fn gate(self, owner: Rank) -> Bytes {
        Bytes(size_of::<Gate>() * owner.index())
    }

    pub fn counter(self, table: Counter, signal: usize, peer: Rank) -> Bytes {
        Bytes(
            size_of::<Gate>() * self.ranks + 8 * ((3 * signal + table as usize) * self.ranks + peer.index()),
        )
    }

    /// The next cache line after the last table.
    pub(super) fn end(self) -> Bytes {
        Bytes(self.counter(Counter::Arrived, self.signals, Rank(0)).0.next_multiple_of(128))
    }
}

/// The signals that have arrived from a rank, were sent to it, and were awaited from it.
#[derive(Clone, Copy)]
pub(crate) enum Counter {
    Arrived,
    Sent,
    Awaited,
}

impl WindowState {
    /// The address of this rank's counter for `peer` in a `table` of `signal`.
    pub fn counter(&self, table: Counter, signal: usize, peer: Rank) -> Address {
        self.counters.address() + self.layout.counter(table, signal, peer)
    }

    /// The gate of this rank's puts to `owner`.
    pub fn gate(&self, owner: Rank) -> Address {
        self.counters.address() + self.layout.gate(owner)
    }

    /// The count of the checks that this rank's gets make of their gates. It lies in the rank's unused gate to itself.
    pub fn gate_checks(&self, me: Rank) -> Address {
        self.gate(me) + Bytes(std::mem::offset_of!(Gate, inside))
    }

    /// Where `me` sees the gate of the puts that `writer` makes to it, if they are linked.
    pub(super) fn gate_of(&self, writer: Rank, me: Rank) -> Option<Address> {
        lock(&self.peers).get(&writer).map(|views| views.counters() + self.layout.gate(me))
    }

    /// Where `me` sees the data and the counters of `rank`, if they are linked.
    pub fn view(&self, me: Rank, rank: Rank) -> Option<(Address, Address)> {
        if rank == me {
            return Some((self.target.data, self.counters.address()));
        }
        lock(&self.peers)
            .get(&rank)
            .and_then(|views| Some((views.data.as_ref()?.address(), views.counters())))
    }
}

impl MemoryManager {
    /// Registers memory that the caller allocated, as the data of a window.
    ///
    /// # Safety
    /// The memory must stay allocated until the result is dropped, and no Rust reference may cover it.
    pub unsafe fn window_data_at<T: Element>(&self, address: Address, len: usize) -> Result<Buffer<T>> {
        if !address.0.is_multiple_of(size_of::<T>() as u64) {
            return Err(Error::invalid(format!("{address} is not aligned for {}", T::TYPE)));
        }
        // SAFETY: the caller's promise.
        let registration = unsafe { self.register(address, size_of_elements::<T>(len)?) }?;
        Ok(Buffer {
            registration,
            extent: Extent { device: self.device.clone(), address, len, element: PhantomData },
        })
    }

    /// Makes a window of every rank's `data`. An error in any rank's is returned by all. The calling thread must
    /// hold the communicator's turn, since this gathers.
    pub fn open_window<T: Element>(&self, data: Result<Buffer<T>>) -> Result<Window<T>> {
        let (bootstrap, me) = (&self.health.bootstrap, self.health.bootstrap.rank());
        let number = self.next_window.fetch_add(1, Ordering::Relaxed);
        let layout = Layout { ranks: self.topology.size(), signals: 1 };
        let area = layout.end();
        let parts = data.and_then(|data| {
            let counters =
                self.allocate_shared::<u64>((area.0 + area_of(&self.topology, me).end().0).div_ceil(8))?;
            data.zero_copy().and(counters.zero_copy())?;
            Ok((data, counters))
        });
        let offer = parts.as_ref().map_err(Clone::clone).map(|(data, counters)| {
            (T::TYPE, data.len(), [data.registration.shared.number, counters.registration.shared.number])
        });
        let offers: Vec<(DataType, usize, [u64; 2])> = bootstrap.agree("making a window", offer)?;
        let (first_type, first_len, _) = offers[0];
        if let Some(rank) =
            offers.iter().position(|&(data_type, len, _)| (data_type, len) != (first_type, first_len))
        {
            let ((data_type, len, _), rank) = (offers[rank], Rank(rank as u32));
            let name = bootstrap.describe(rank);
            let message = format!(
                "a window has {first_len} of {first_type} on rank 0, but {len} of {data_type} on {name}"
            );
            return Err(Error::new(ErrorKind::Mismatch, message).with_peer(rank));
        }

        let (Buffer { registration, extent }, counters) = parts?;
        let counters = Counters { buffer: Arc::new(counters), offset: Bytes(0) };
        let (address, size) = (extent.address, size_of_elements::<T>(extent.len)?);
        let views_of = |&peer: &Rank| {
            let [data, counters] = offers[peer.index()].2.map(|number| self.imports.mapping(peer, number));
            Ok((peer, Views { data: Some(data?), counters: counters?, counters_offset: Bytes(0) }))
        };
        // The vote below is a barrier, so no rank puts into the window, or drops it, before all hold their views.
        let open = || {
            let target = self.new_target((address, size), &registration, &counters, layout)?;
            self.windows.targets.add(number, &target);
            let others = self.topology.domain_of(me).ranks().iter().filter(|&&peer| peer != me);
            let peers: HashMap<_, _> = others.map(views_of).collect::<Result<_>>()?;
            let kernels = Arc::new(self.prepare_kernels(|rank| match peers.get(&rank) {
                Some(Views { data: Some(data), counters, .. }) => [data.address(), counters.address() + area],
                _ => [address, counters.address() + area],
            })?);
            let state = Arc::new(WindowState {
                windows: Arc::downgrade(&self.windows),
                number,
                address,
                len: extent.len,
                target,
                registered: registration.shared.clone(),
                is_closed: AtomicBool::new(false),
                kernels: Some(kernels.clone()),
                layout,
                counters,
                peers: Mutex::new(peers),
                meetings: None,
            });
            // SAFETY: the word lies in the counters, which no call has used yet.
            unsafe { self.device.memory().write(state.gate_checks(me), &Gate::CHECKS.to_ne_bytes()) }?;
            self.windows.add(&state);
            Ok((state, kernels))
        };
        let (state, kernels) = bootstrap.vote("opening a window", open())??;
        let multicast = self.bind(Some(&registration))?;
        Ok(Window { state, kernels, extent, multicast, _registration: registration })
    }

    /// What the network proxy needs of a new window, whose memory `data` keeps registered.
    pub(super) fn new_target(
        &self,
        (address, size): (Address, Bytes),
        data: &Registration,
        counters: &Counters,
        layout: Layout,
    ) -> Result<Arc<Target>> {
        // On a CPU, this process's own threads write puts too: the proxy, and a put to oneself. They do so through
        // a second mapping, as a peer does, so that no thread of the program races with them on one address.
        let memory = self.device.memory();
        let has_alias = memory.is_host_memory() && size.0 > 0;
        // SAFETY: no reference covers a window, so it may be written through any mapping.
        let shared = has_alias.then(|| unsafe { memory.share(address, size) }.ok()).flatten();
        let alias = shared.map(|shared| memory.attach(shared)).transpose()?;
        let start = alias.as_ref().map_or(address, |alias| alias.address());
        let arrived = |signal| counters.address() + layout.counter(Counter::Arrived, signal, Rank(0));
        let keep: Keep = Arc::new((data.shared.clone(), counters.buffer.registration.shared.clone(), alias));
        let (arrivals, (tallies, is_closed)) =
            ((0..layout.signals).map(arrived).collect(), Default::default());
        Ok(Arc::new(Target { data: start, size, arrivals, _keep: keep, tallies, is_closed }))
    }
}

impl<T: Element> Window<T> {
    /// The number of elements on each rank.
    pub fn len(&self) -> usize {
        self.extent.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The address of this rank's first element, on its device.
    pub fn address(&self) -> Address {
        self.extent.address
    }

    /// Whether the window is bound to a multicast object, so that NVLS stages nothing, and if not why.
    pub fn multicast(&self) -> Capability {
        self.multicast.clone()
    }

    /// Copies `data` from the host to this rank's elements from `offset` on.
    pub fn write(&mut self, offset: usize, data: &[T]) -> Result<()> {
        if !self.is_host_memory() {
            return self.extent.write(offset, data);
        }
        let (head, words, tail) = self.shared_bytes(offset, data.len())?;
        let (first, rest) = bytemuck::cast_slice::<T, u8>(data).split_at(head.len());
        let (middle, last) = rest.as_chunks();
        words
            .iter()
            .zip(middle)
            .for_each(|(word, &bytes)| word.store(u64::from_ne_bytes(bytes), Ordering::Relaxed));
        head.iter()
            .chain(tail)
            .zip(first.iter().chain(last))
            .for_each(|(byte, &value)| byte.store(value, Ordering::Relaxed));
        Ok(())
    }

    /// Copies this rank's elements from `offset` on to the host. A peer's put is sure to show only
    /// after a wait for a signal that the peer sent after it.
    pub fn read(&self, offset: usize, data: &mut [T]) -> Result<()> {
        if !self.is_host_memory() {
            return self.extent.read(offset, data);
        }
        let (head, words, tail) = self.shared_bytes(offset, data.len())?;
        let (first, rest) = bytemuck::cast_slice_mut::<T, u8>(data).split_at_mut(head.len());
        let (middle, last) = rest.as_chunks_mut();
        words
            .iter()
            .zip(middle)
            .for_each(|(word, bytes)| *bytes = word.load(Ordering::Relaxed).to_ne_bytes());
        head.iter()
            .chain(tail)
            .zip(first.iter_mut().chain(last))
            .for_each(|(byte, value)| *value = byte.load(Ordering::Relaxed));
        Ok(())
    }

    /// Elements in host memory, as atomic words and the bytes around those. A put may land in them at any time.
    fn shared_bytes(&self, offset: usize, count: usize) -> Result<(&[AtomicU8], &[AtomicU64], &[AtomicU8])> {
        let start = self.extent.locate(offset, count)?;
        // SAFETY: the range is inside the window, and any bits are valid. All that this address is used for while the
        // window is shared are loads, and stores need it exclusively, so accesses of different sizes do not conflict.
        Ok(unsafe {
            std::slice::from_raw_parts(start.pointer::<AtomicU8>(), count * size_of::<T>()).align_to()
        })
    }
}

impl<T> Drop for Window<T> {
    fn drop(&mut self) {
        if let Some(windows) = self.state.windows.upgrade() {
            windows.let_go(&self.state);
        }
    }
}

// SAFETY: the window holds its elements, and lends out no reference to them.
unsafe impl<T: Element> Region for Window<T> {
    type Element = T;

    fn locate(&self) -> (Address, usize) {
        (self.address(), self.len())
    }

    fn is_host_memory(&self) -> bool {
        self.extent.device.memory().is_host_memory()
    }
}
