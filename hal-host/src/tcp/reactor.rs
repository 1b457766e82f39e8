//! Decides which connections to read and write, sleeps on them, and closes them.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};
use weftline_hal_core::net::EndpointOptions;
use weftline_hal_core::{Error, Rank, Result};
use weftline_hal_support::clock::Moment;
use weftline_hal_support::sockets::{self, Socket};

use super::closing;
use super::connector::Connector;
use super::inbound::BUFFER;
use super::parking::{self, Counted, Parking};
use super::peer::{Context, Peer};

/// How many connections are simply read in every turn. For so few that beats asking `epoll` first.
const DIRECT: usize = 2;
/// How often a spinning caller looks for new connections.
const CONNECTOR_PERIOD: Duration = Duration::from_micros(200);
/// How often to look at a socket's send queue, whose draining is not an event.
const QUEUE_PERIOD: Duration = Duration::from_micros(250);

struct Slot {
    peer: Peer,
    /// What `epoll` watches the socket for; nothing if the socket is read directly.
    interest: Option<EventFlags>,
    is_active: bool,
    /// Whether the last write left frames behind.
    is_blocked: bool,
    /// The last turn after which a send was written at once.
    sent_in: u64,
    /// Whether there has been a request since the last look for idle connections.
    is_in_use: bool,
    /// Present while there is a connection to another rank.
    counted: Option<Counted>,
}

pub(super) struct Reactor {
    pub connector: Connector,
    pub context: Context,
    pub failure: Option<Error>,
    rank: Rank,
    /// By rank, and then the sending end of this rank's connection to itself.
    slots: Vec<Option<Box<Slot>>>,
    direct: Vec<usize>,
    /// Present while it watches a socket.
    epoll: Option<OwnedFd>,
    in_epoll: usize,
    /// The slots with something to write or to settle.
    active: Vec<usize>,
    buffer: Box<[u8]>,
    connector_due: Instant,
    parking_due: Instant,
    turns: u64,
    pid: u32,
}

impl Reactor {
    pub fn new(options: &EndpointOptions) -> Result<Self> {
        Ok(Self {
            connector: Connector::new(options)?,
            context: Context::default(),
            failure: None,
            rank: options.rank,
            slots: std::iter::repeat_with(|| None).take(options.size + 1).collect(),
            direct: Vec::new(),
            epoll: None,
            in_epoll: 0,
            active: Vec::new(),
            buffer: vec![0; BUFFER].into(),
            connector_due: Instant::now(),
            parking_due: Instant::now(),
            turns: 1,
            pid: std::process::id(),
        })
    }

    /// The peer in a slot, for a request.
    pub fn peer(&mut self, index: usize) -> Result<(&mut Peer, &mut Context)> {
        let (own, last) = (self.rank.index(), self.slots.len() - 1);
        if self.slots[index].is_none() && (index == own || index == last) {
            let ends = Socket::pair().map_err(|cause| Error::system("connecting a rank to itself", cause))?;
            self.install(own, Ok(ends.0));
            self.install(last, Ok(ends.1));
        }
        let slot = slot(&mut self.slots, index, self.rank);
        slot.is_in_use = true;
        Ok((&mut slot.peer, &mut self.context))
    }

    /// The rank with the oldest message for a receive from any rank.
    pub fn next_sender(&mut self, tag: u16) -> Option<Rank> {
        let senders = &mut self.context.tags.get_mut(&tag)?.senders;
        std::iter::from_fn(|| senders.pop_front())
            .find(|sender| self.slots[sender.index()].as_ref().is_some_and(|slot| slot.peer.can_deliver(tag)))
    }

    /// Writes a peer's first send since the last turn at once. Those that follow share a later write.
    pub fn note_send(&mut self, index: usize) {
        let slot = slot(&mut self.slots, index, self.rank);
        if std::mem::replace(&mut slot.sent_in, self.turns) != self.turns && !slot.is_blocked {
            self.flush(index);
        }
        self.note_request(index);
    }

    /// Follows up on a change to a peer's requests.
    pub fn note_request(&mut self, index: usize) {
        let slot = slot(&mut self.slots, index, self.rank);
        if let Some(cause) = &slot.peer.closed {
            if self.failure.is_none() && slot.peer.is_needed() {
                self.failure = Some(closing::explain(slot.peer.rank, cause).on_rank(self.rank));
            }
        } else if slot.peer.socket.is_none() {
            if slot.peer.is_needed() && self.connector.want(slot.peer.rank) {
                self.connector_due = Instant::now();
            }
        } else if slot.has_work() && !std::mem::replace(&mut slot.is_active, true) {
            self.active.push(index);
        }
    }

    pub fn turn(&mut self) {
        if self.failure.is_some() {
            return;
        }
        self.turns += 1;
        let now = Instant::now();
        if now >= self.connector_due {
            self.connector_due = now + CONNECTOR_PERIOD;
            self.failure = self.connector.step().err().map(|error| error.on_rank(self.rank));
            while let Some((rank, outcome)) = self.connector.outcomes.pop() {
                self.install(rank.index(), outcome);
            }
            if now >= self.parking_due {
                self.parking_due = now + parking::LOOK_EVERY;
                self.park_idle();
            }
        }
        // Writing comes first for what the caller has queued, and again for what reading releases.
        self.flush_active(true);
        for position in (0..self.direct.len()).rev() {
            self.read(self.direct[position]);
        }
        let mut events = [MaybeUninit::uninit(); 64];
        if let Some(epoll) = &self.epoll
            && let Ok((events, _)) = epoll::wait(epoll, &mut events, Some(&Timespec::default()))
        {
            events.iter().for_each(|event| self.read(event.data.u64() as usize));
        }
        self.flush_active(false);
    }

    pub fn wait(&mut self, mut limit: Duration) {
        self.flush_active(false);
        if self.failure.is_some() || !self.context.finished.is_empty() {
            return;
        }
        if let Some(deadline) = self.connector.deadline() {
            limit = limit.min(deadline.remaining());
        }
        if used(&self.slots, &self.active).any(Slot::awaits_its_queue) {
            limit = limit.min(QUEUE_PERIOD);
        }
        let mut watched = Vec::from_iter(self.connector.interests());
        let connecting = watched.len();
        watched.extend(self.epoll.iter().map(|epoll| PollFd::new(epoll, PollFlags::IN)));
        for slot in used(&self.slots, &self.direct) {
            let flags = if slot.is_blocked { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN };
            watched.extend(slot.peer.socket.iter().map(|socket| PollFd::new(socket, flags)));
        }
        let ready = sockets::wait(watched, Some(Moment::after(limit)));
        if ready[..connecting].contains(&true) || !ready.contains(&true) {
            self.connector_due = Instant::now();
        }
    }

    fn install(&mut self, index: usize, outcome: io::Result<Socket>) {
        let slot = slot(&mut self.slots, index, self.rank);
        let outcome = outcome.and_then(|socket| {
            if socket.peer_address().is_some_and(|address| address.ip().is_loopback()) {
                // Nothing can congest here, so a default that paces, such as BBR, would only add timers.
                let _ = rustix::net::sockopt::set_tcp_congestion(&socket, "reno");
            }
            if self.direct.len() < DIRECT {
                self.direct.push(index);
            } else {
                let epoll =
                    self.epoll.take().map_or_else(|| epoll::create(epoll::CreateFlags::CLOEXEC), Ok)?;
                epoll::add(
                    self.epoll.insert(epoll),
                    &socket,
                    EventData::new_u64(index as u64),
                    EventFlags::IN,
                )?;
                slot.interest = Some(EventFlags::IN);
                self.in_epoll += 1;
            }
            (slot.peer.socket, slot.is_in_use) = (Some(socket), true);
            slot.counted = (slot.peer.rank != self.rank).then(Counted::new);
            Ok(())
        });
        self.conclude(index, outcome);
    }

    fn park_idle(&mut self) {
        if !parking::is_due() {
            return;
        }
        for index in 0..self.slots.len() {
            if let Some(slot) = self.slots[index].as_mut().filter(|slot| slot.counted.is_some())
                && !std::mem::take(&mut slot.is_in_use)
                && !slot.peer.is_needed()
            {
                slot.peer.park();
                self.note_request(index);
            }
        }
    }

    fn read(&mut self, index: usize) {
        let outcome = slot(&mut self.slots, index, self.rank).peer.read(&mut self.buffer, &mut self.context);
        self.conclude(index, outcome);
    }

    fn flush_active(&mut self, retry_blocked: bool) {
        for position in (0..self.active.len()).rev() {
            let index = self.active[position];
            let Slot { is_blocked, peer, .. } = slot(&mut self.slots, index, self.rank);
            if retry_blocked || !*is_blocked && peer.wants_to_write() {
                self.flush(index);
            }
            let slot = slot(&mut self.slots, index, self.rank);
            if !slot.has_work() {
                slot.is_active = false;
                self.active.swap_remove(position);
            }
        }
    }

    fn flush(&mut self, index: usize) {
        let slot = slot(&mut self.slots, index, self.rank);
        let mut outcome = slot.peer.flush(&mut self.context.finished);
        slot.is_blocked = slot.peer.wants_to_write();
        let wanted = if slot.is_blocked { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        if let (Some(interest), Some(socket), Some(epoll)) =
            (&mut slot.interest, &slot.peer.socket, &self.epoll)
            && std::mem::replace(interest, wanted) != wanted
        {
            let changed = epoll::modify(epoll, socket, EventData::new_u64(index as u64), wanted);
            outcome = outcome.and(changed.map_err(Into::into));
        }
        self.conclude(index, outcome);
    }

    /// Closes a connection that is parked or whose use has failed, and follows up either way.
    fn conclude(&mut self, index: usize, outcome: io::Result<()>) {
        let slot = slot(&mut self.slots, index, self.rank);
        let outcome = outcome.and_then(|()| slot.peer.is_parked());
        if !matches!(outcome, Ok(false)) {
            let Slot { peer, interest, counted, .. } = slot;
            if let Some(socket) = peer.socket.take() {
                // The peer may have closed because it has all that was sent.
                peer.outbound.settle(&socket, peer.rank, &mut self.context.finished);
                if let (Some(_), Some(epoll)) = (interest.take(), &self.epoll) {
                    let _ = epoll::delete(epoll, &socket);
                    self.in_epoll -= 1;
                }
            }
            self.epoll.take_if(|_| self.in_epoll == 0);
            self.direct.retain(|&each| each != index);
            (*counted, peer.parking) = (None, Parking::default());
            self.connector.note_end(peer.rank, outcome.is_ok());
            match outcome {
                Ok(_) => (peer.outbound.is_held, self.connector_due) = (false, Instant::now()),
                Err(cause) => peer.closed = Some(cause),
            }
        } else if slot.peer.parking.has_asked {
            self.connector.note_parking(slot.peer.rank);
        }
        self.note_request(index);
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        // A forked child shares the sockets, and must leave them as they are.
        if self.pid != std::process::id() {
            return;
        }
        let peers = self.slots.iter_mut().flatten().map(|slot| &mut slot.peer);
        let peers = peers.filter(|peer| peer.rank != self.rank);
        closing::close(peers, &mut self.buffer);
    }
}

impl Slot {
    fn has_work(&self) -> bool {
        self.peer.wants_to_write() || self.awaits_its_queue()
    }

    fn awaits_its_queue(&self) -> bool {
        self.peer.socket.is_some() && (self.peer.outbound.is_settling() || self.peer.is_draining())
    }
}

/// The slot at `index`, made on first use.
fn slot(slots: &mut [Option<Box<Slot>>], index: usize, own: Rank) -> &mut Slot {
    let rank = if index + 1 == slots.len() { own } else { Rank(index as u32) };
    slots[index].get_or_insert_with(|| {
        Box::new(Slot {
            peer: Peer::new(rank),
            interest: None,
            is_active: false,
            is_blocked: false,
            sent_in: 0,
            is_in_use: false,
            counted: None,
        })
    })
}

fn used<'a>(slots: &'a [Option<Box<Slot>>], indices: &'a [usize]) -> impl Iterator<Item = &'a Slot> {
    indices.iter().filter_map(|&index| slots[index].as_deref())
}
