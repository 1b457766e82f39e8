//! Windows that each rank opens by itself. A rank *meets* a peer when it first needs that peer's side: it asks the
//! peer's bootstrap thread where the data and the counters are, and the peer notes whom it must shut out when it closes.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Once};
use std::time::Duration;

use weftline_hal_core::topology::Topology;
use weftline_hal_core::{Absent, Address, Bytes, Capability, Error, ErrorKind, Rank, Result};
use weftline_hal_support::clock::Moment;

use super::window::{Layout, Views};
use super::{Imports, MemoryManager, Registration, WindowState, Windows};
use crate::messages::{Query, WindowAnswer, WindowSide};
use crate::sync::lock;

/// The number of the first lazy window. Windows that the ranks make together count from 0, and a signature has 56 bits for either.
const FIRST_NUMBER: u64 = 1 << 55;
/// The most signals of one window. Each takes 24 bytes for every rank.
const MOST_SIGNALS: usize = 1 << 16;
/// How long a peer has for one answer, and so how long an abort may go unnoticed.
const ANSWER_WAIT: Duration = Duration::from_secs(1);
/// The time between warnings of a peer that has yet to open its window.
const WARN_EVERY: Duration = Duration::from_secs(30);

/// Bytes of this rank that peers can [put](Self::put) into. Unlike a [`Window`](super::Window), it is opened without
/// waiting for any other rank, may have another size on each, and may be memory that cannot be shared.
///
/// Ranks match their lazy windows by the order in which they open them. The first call that needs a peer's side waits, on
/// the host, until that peer has opened it. Dropping works as for a `Window`.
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
    /// The peers that have met this rank, and so may be writing to its side.
    guests: Mutex<HashSet<Rank>>,
    /// The network proxy polls for as long as it has a window, so it is told of this one only when a peer may write.
    announced: Once,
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
        let _opening = lock(&self.opening);
        let number = FIRST_NUMBER + self.windows.lazily_opened.load(Ordering::Relaxed);
        let open = || {
            if signals > MOST_SIGNALS {
                return Err(Error::invalid(format!(
                    "a window has at most {MOST_SIGNALS} signals, not {signals}"
                )));
            }
            // SAFETY: the caller's promise.
            let registration = (size.0 > 0).then(|| unsafe { self.register(address, size) }).transpose()?;
            let layout = Layout { ranks: self.topology.size(), signals };
            let counters = self.allocate_shared::<u64>(layout.end().0 / 8)?;
            let data = registration.as_ref().unwrap_or(&counters.registration);
            let shared_as =
                |part: &Registration| part.zero_copy().map(|()| part.shared.number).map_err(Error::from);
            let own = WindowSide {
                size,
                signals,
                data: shared_as(data),
                counters: shared_as(&counters.registration),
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
        self.windows.lazily_opened.fetch_add(1, Ordering::Release);
        window
    }
}

impl Windows {
    /// Answers a peer that wants to meet this rank in the lazy window with this number.
    pub fn meet(&self, peer: Rank, number: u64, counters: Result<u64>) -> Result<WindowAnswer> {
        if number.wrapping_sub(FIRST_NUMBER) >= self.lazily_opened.load(Ordering::Acquire) {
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
        // The guest's counters hold the gate of its puts, which this rank closes itself if the guest is stopped.
        if meetings.topology.are_linked(self.health.bootstrap.rank(), peer) {
            let counters = meetings.imports.mapping(peer, counters?)?;
            lock(&state.peers).entry(peer).or_insert(Views { data: None, counters });
        }
        state.announce(self);
        lock(&meetings.guests).insert(peer);
        Ok(WindowAnswer::Open(meetings.own.clone()))
    }

    /// Asks `peer` for its side of a window, until it has opened that.
    fn ask_for_side(&self, peer: Rank, number: u64, own: &WindowSide) -> Result<WindowSide> {
        let (health, bootstrap) = (&self.health, &self.health.bootstrap);
        let (query, start) = (Query::Meet(number, own.counters.clone()), Moment::now());
        let (mut heard, mut warned) = (start, start);
        let say = |state: &str| {
            format!("{} {state} its window {}", bootstrap.describe(peer), number - FIRST_NUMBER)
        };
        let fail = |kind, state| health.fail(Error::new(kind, say(state)).with_peer(peer));
        loop {
            health.check()?;
            match query.ask(bootstrap.directory(), peer, ANSWER_WAIT) {
                Ok(WindowAnswer::Open(side)) => return Ok(side),
                Ok(WindowAnswer::Closed) => return Err(Error::invalid(say("no longer has")).with_peer(peer)),
                Ok(WindowAnswer::NotYet) => heard = Moment::now(),
                Err(error) if error.kind() == ErrorKind::Timeout => {}
                Err(error) if error.kind() == ErrorKind::PeerLost => {
                    return Err(fail(ErrorKind::PeerLost, "is gone, and with it"));
                }
                Err(error) => return Err(error),
            }
            if start.elapsed() > health.call_timeout || heard.elapsed() > bootstrap.timeout() {
                return Err(fail(ErrorKind::Timeout, "has not, within the timeout, opened"));
            }
            if warned.elapsed() > WARN_EVERY {
                warned = Moment::now();
                tracing::warn!("on {}: {}", bootstrap.rank(), say("has yet to open"));
            }
            std::thread::sleep((start.elapsed() / 4).min(Duration::from_millis(50)));
        }
    }
}

impl WindowState {
    /// Makes the side of `peer` ready for a call, and returns its length and its number of signals.
    pub fn reach(&self, me: Rank, peer: Rank) -> Result<(usize, usize)> {
        let Some(meetings) = self.meetings.as_ref().filter(|_| peer != me) else {
            return Ok((self.len, self.layout.signals));
        };
        if let Some(&known) = lock(&meetings.met).get(&peer) {
            return Ok(known);
        }
        let side = self.communicator()?.ask_for_side(peer, self.number, &meetings.own)?;
        if meetings.topology.are_linked(me, peer) {
            let blame = |error: Error| error.during(format!("mapping the window of {peer}")).with_peer(peer);
            let view = |number: Result<u64>| meetings.imports.mapping(peer, number.map_err(blame)?);
            let views = Views { data: Some(view(side.data)?), counters: view(side.counters)? };
            lock(&self.peers).insert(peer, views);
        }
        Ok(*lock(&meetings.met).entry(peer).or_insert((side.size.0, side.signals)))
    }

    fn communicator(&self) -> Result<Arc<Windows>> {
        self.windows.upgrade().ok_or_else(|| Error::invalid("the window's communicator is gone"))
    }

    /// Whether `peer` knows where this rank's side is, and so could be writing to it.
    pub(super) fn is_known_to(&self, peer: Rank) -> bool {
        self.meetings.as_ref().is_none_or(|meetings| lock(&meetings.guests).contains(&peer))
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
        let (size, _) = self.state.reach(me, peer)?;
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
