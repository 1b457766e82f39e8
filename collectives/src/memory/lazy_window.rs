//! Windows that each rank opens by itself. A rank *meets* a peer when it first needs that peer's side: it asks the
//! peer's bootstrap thread where the data and the counters are, and the peer notes whom it must shut out when it closes.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, Once, Weak};

use weftline_hal_core::topology::Topology;
use weftline_hal_core::{Absent, Address, Bytes, Capability, Error, Rank, Result};

use super::lazy_order::ANSWER_WAIT;
use super::window::{Counters, Layout, Views};
use super::{Buffer, Imports, MemoryManager, Registration, WindowState, Windows};
use crate::messages::{Query, WindowAnswer, WindowSide};
use crate::sync::lock;

/// The number of the first lazy window. Windows that the ranks make together count from 0, and a signature has 56 bits for either.
const FIRST_NUMBER: u64 = 1 << 55;
/// The most signals of one window. Each takes 24 bytes for every rank.
const MOST_SIGNALS: usize = 1 << 16;
/// The least size of a [`Slab`].
const SLAB_SIZE: Bytes = Bytes::kib(512);

/// Bytes of this rank that peers can [put](Self::put) into. Unlike a [`Window`](super::Window), it is opened without
/// waiting for any other rank, may have another size on each, and may be memory that cannot be shared.
///
/// Ranks match their lazy windows by the order in which they open them, so all must open the same ones between the same
/// collectives. A call to a peer waits, on the host, until that peer has opened as many as this rank, and is a mismatch if
/// the peer has broken that rule. Dropping works as for a `Window`.
pub struct LazyWindow {
    pub(crate) state: Arc<WindowState>,
    registration: Option<Registration>,
}

/// What the state of a lazy window has besides that of any window.
pub(super) struct Meetings {
    own: WindowSide,
    imports: Arc<Imports>,
    topology: Arc<Topology>,
    /// The length and the number of signals of each peer that this rank has met.
    met: Mutex<HashMap<Rank, (usize, usize)>>,
    /// The same of the peers that have met this rank, and so may be writing to its side.
    guests: Mutex<HashMap<Rank, (usize, usize)>>,
    /// The network proxy polls for as long as it has a window, so it is told of this one only when a peer may write.
    announced: Once,
}

/// The buffer from which new lazy windows take their counters, since a device's page is far larger than those. No part is
/// used twice, as a closed gate stays closed. The buffer goes with its last window.
#[derive(Default)]
pub(super) struct Slab {
    buffer: Weak<Buffer<u64>>,
    used: usize,
}

impl Slab {
    fn take(&mut self, memory: &MemoryManager, Bytes(size): Bytes) -> Result<Counters> {
        let (buffer, offset) =
            match self.buffer.upgrade().filter(|buffer| self.used + size <= 8 * buffer.len()) {
                Some(buffer) => (buffer, self.used),
                None => (Arc::new(memory.allocate_shared(size.max(SLAB_SIZE.0) / 8)?), 0),
            };
        *self = Self { buffer: Arc::downgrade(&buffer), used: offset + size };
        Ok(Counters { buffer, offset: Bytes(offset) })
    }
}

impl MemoryManager {
    /// # Safety
    /// As for [`Communicator::lazy_window`](crate::Communicator::lazy_window).
    pub unsafe fn open_lazy_window(
        &self,
        address: Address,
        size: Bytes,
        signals: usize,
    ) -> Result<LazyWindow> {
        let mut slab = lock(&self.opening);
        let number = FIRST_NUMBER + self.windows.order.opened() as u64;
        let mut open = || {
            self.health.check()?;
            if signals > MOST_SIGNALS {
                return Err(Error::invalid(format!(
                    "a window has at most {MOST_SIGNALS} signals, not {signals}"
                )));
            }
            // SAFETY: the caller's promise.
            let registration = (size.0 > 0).then(|| unsafe { self.register(address, size) }).transpose()?;
            let layout = Layout { ranks: self.topology.size(), signals };
            let counters = slab.take(self, layout.end())?;
            let data = registration.as_ref().unwrap_or(&counters.buffer.registration);
            let shared_as =
                |part: &Registration| part.zero_copy().map(|()| part.shared.number).map_err(Error::from);
            let own = WindowSide {
                size,
                signals,
                counters_offset: counters.offset,
                data: shared_as(data),
                counters: shared_as(&counters.buffer.registration),
            };
            let (imports, topology) = (self.imports.clone(), self.topology.clone());
            let state = Arc::new(WindowState {
                windows: Arc::downgrade(&self.windows),
                number,
                address,
                len: size.0,
                target: self.new_target((address, size), data, &counters, layout)?,
                registered: data.shared.clone(),
                is_closed: AtomicBool::new(false),
                kernels: None,
                layout,
                counters,
                peers: Mutex::default(),
                meetings: Some(Meetings {
                    own,
                    imports,
                    topology,
                    met: Mutex::default(),
                    guests: Mutex::default(),
                    announced: Once::new(),
                }),
            });
            self.windows.add(&state);
            Ok(LazyWindow { state, registration })
        };
        let window = open();
        // A window that could not be opened counts too, so that later ones still match those of the peers.
        self.windows.note_opened();
        window
    }
}

impl Windows {
    /// Answers a peer that wants to meet this rank in the lazy window with this number.
    pub fn meet(&self, peer: Rank, number: u64, side: WindowSide) -> Result<WindowAnswer> {
        if number.wrapping_sub(FIRST_NUMBER) >= self.order.opened() as u64 {
            return Ok(WindowAnswer::NotYet);
        }
        let state = self.all().into_iter().find(|state| state.number == number);
        let Some((state, meetings)) =
            state.as_ref().and_then(|state| Some((state, state.meetings.as_ref()?)))
        else {
            return Ok(WindowAnswer::Closed);
        };
        // Closing sets the flag before it looks whom it must shut out, so it misses no peer that is let in here.
        let is_closed = lock(&state.target.is_closed);
        if *is_closed {
            return Ok(WindowAnswer::Closed);
        }
        // The guest can put even if its own data cannot be mapped.
        _ = state.view_side(meetings, self.health.bootstrap.rank(), peer, &side)?;
        state.announce(self);
        lock(&meetings.guests).insert(peer, (side.size.0, side.signals));
        Ok(WindowAnswer::Open(meetings.own.clone()))
    }
}

impl WindowState {
    /// Waits until a call to `peer` is sure to reach the window that the caller means.
    pub fn level_with(&self, me: Rank, peer: Rank) -> Result<()> {
        if self.meetings.is_some() && peer != me { self.communicator()?.level_with(peer) } else { Ok(()) }
    }

    /// Makes the side of `peer` ready for a call, and returns its length and its number of signals.
    pub fn reach(&self, me: Rank, peer: Rank) -> Result<(usize, usize)> {
        self.reach_unless(me, peer, |meetings| lock(&meetings.met).get(&peer).copied())
    }

    /// Like [`Self::reach`], but stops as soon as the answer is `known`.
    fn reach_unless(
        &self,
        me: Rank,
        peer: Rank,
        known: impl Fn(&Meetings) -> Option<(usize, usize)>,
    ) -> Result<(usize, usize)> {
        let Some(meetings) = self.meetings.as_ref().filter(|_| peer != me) else {
            return Ok((self.len, self.layout.signals));
        };
        if let Some(known) = known(meetings) {
            return Ok(known);
        }
        let (windows, index) = (self.communicator()?, (self.number - FIRST_NUMBER) as usize);
        let (bootstrap, query) = (&windows.health.bootstrap, Query::Meet(self.number, meetings.own.clone()));
        let ask = || match query.ask(bootstrap.directory(), peer, ANSWER_WAIT)? {
            WindowAnswer::NotYet => Ok(None),
            WindowAnswer::Closed => {
                let message = format!("{} no longer has its window {index}", bootstrap.describe(peer));
                Err(Error::invalid(message).with_peer(peer))
            }
            WindowAnswer::Open(side) => {
                let blame =
                    |error: Error| error.during(format!("mapping the window of {peer}")).with_peer(peer);
                self.view_side(meetings, me, peer, &side).flatten().map_err(blame)?;
                Ok(Some(*lock(&meetings.met).entry(peer).or_insert((side.size.0, side.signals))))
            }
        };
        windows.keep_asking(peer, index, || ask().or_else(|error| known(meetings).map(Some).ok_or(error)))
    }

    /// Keeps this rank's mappings of the side of `peer`, if they are linked. The inner error is that of the data alone.
    ///
    /// The peer's counters hold the gate of its puts, which this rank closes itself if the peer is stopped.
    fn view_side(&self, meetings: &Meetings, me: Rank, peer: Rank, side: &WindowSide) -> Result<Result<()>> {
        if !meetings.topology.are_linked(me, peer) {
            return Ok(Ok(()));
        }
        let view = |number: &Result<u64>| meetings.imports.mapping(peer, number.clone()?);
        let (counters, data, mut peers) = (view(&side.counters)?, view(&side.data), lock(&self.peers));
        let views = peers.entry(peer).or_insert(Views {
            data: None,
            counters,
            counters_offset: side.counters_offset,
        });
        Ok(data.map(|data| views.data = Some(data)))
    }

    fn communicator(&self) -> Result<Arc<Windows>> {
        self.windows.upgrade().ok_or_else(|| Error::invalid("the window's communicator is gone"))
    }

    /// Whether `peer` knows where this rank's side is, and so could be writing to it.
    pub(super) fn is_known_to(&self, peer: Rank) -> bool {
        self.meetings.as_ref().is_none_or(|meetings| lock(&meetings.guests).contains_key(&peer))
    }

    /// Has the network proxy serve the window, and end its waits for a peer that is lost.
    pub fn announce(&self, windows: &Windows) {
        if let Some(meetings) = &self.meetings {
            meetings.announced.call_once(|| windows.targets.add(self.number, &self.target));
        }
    }
}

impl LazyWindow {
    /// The address of this rank's first byte.
    pub fn address(&self) -> Address {
        self.state.address
    }

    /// The size of this rank's side.
    pub fn size(&self) -> Bytes {
        Bytes(self.state.len)
    }

    /// The registration of this rank's side, unless that is empty. It can be [bound](crate::Communicator::bind_multicast).
    pub fn registration(&self) -> Option<&Registration> {
        self.registration.as_ref()
    }

    /// The address at which this rank's device reaches the byte at `offset` in the side of `peer`, which must be in its
    /// link domain. It stays valid as [that of a window](super::Window::peer_address) from `window_at` does.
    pub fn peer_address(&self, peer: impl Into<Rank>, offset: usize) -> Result<Address> {
        let windows = self.state.communicator()?;
        let (me, peer, ranks) = (windows.health.bootstrap.rank(), peer.into(), self.state.layout.ranks);
        if peer.index() >= ranks {
            return Err(Error::invalid(format!("{peer} is out of range for {ranks} ranks")));
        }
        self.state.level_with(me, peer)?;
        // A guest has shown its side already. It need not be asked, and may have dropped its window since.
        let (size, _) = self.state.reach_unless(me, peer, |meetings| {
            let guest = lock(&meetings.guests).get(&peer).copied();
            let met = lock(&meetings.met).get(&peer).copied();
            met.or(guest.filter(|_| self.state.view(me, peer).is_some()))
        })?;
        if offset >= size {
            return Err(Error::invalid(format!("offset {offset} is outside the {size} bytes of {peer}")));
        }
        let start =
            if peer == me { Some(self.address()) } else { self.state.view(me, peer).map(|view| view.0) };
        let start = start.ok_or_else(|| Error::unsupported(format!("{peer} is in another link domain")))?;
        Ok(start + Bytes(offset))
    }

    /// The address at which the switch reaches the first byte of every rank at once, if the registration is bound.
    pub fn multicast_address(&self) -> Capability<Address> {
        let binding = self.state.registered.symmetric.get();
        binding
            .map(|binding| binding.alias(Bytes(0)).address)
            .ok_or_else(|| Absent::because("the window is not bound"))
    }
}

impl Drop for LazyWindow {
    fn drop(&mut self) {
        if let Some(windows) = self.state.windows.upgrade() {
            windows.let_go(&self.state);
        }
    }
}
