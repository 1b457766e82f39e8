//! The bootstrap root: a thread that checks arriving ranks against each other, and hands out the roster.
//!
//! The root keeps the connections of the first few ranks only, and gives the roster only to them; the rest get it
//! through the tree. So neither the root's descriptors nor its traffic per rank grow with the job.
//!
//! Once a running job has asked it for newcomers, the root is a *lobby*. Ranks then wait there each for itself, and
//! none can end another's wait. A root serves one outcome either way, and the next at its address is a new one.

mod callbacks;
mod roster;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd};
use weftline_hal_core::{Error, ErrorKind, Rank, Result};
use weftline_hal_support::auth;
use weftline_hal_support::clock::Moment;
use weftline_hal_support::sockets::{self, Socket};

use self::callbacks::Callbacks;
use super::connection::Connection;
use super::handover::Handover;
use super::listener::Listener;
use super::message::{Arrival, Message, Summons, Verdict};
use super::peer::{Name, Peer, describe_all};

/// The most ranks whose connections are held.
const HELD: usize = 64;
/// How long the root goes on telling ranks the outcome after the rendezvous has ended.
const LINGER: Duration = Duration::from_secs(2);
/// The remedy when a rank has been turned away.
const SAME_SECRET: &str = "give every rank the same id, WEFTLINE_TOKEN or secret file";

/// The thread that serves a bootstrap root.
pub(super) struct RootThread {
    thread: JoinHandle<()>,
    control: Arc<Control>,
}

struct Control {
    has_arrivals: AtomicBool,
    /// The verdict with which the root is to end now.
    ending: OnceLock<Verdict>,
    /// Readable once `ending` is set.
    waker: OwnedFd,
}

impl RootThread {
    pub fn has_arrivals(&self) -> bool {
        self.control.has_arrivals.load(Ordering::Relaxed)
    }

    /// Ends the rendezvous with `verdict`, unless it has ended.
    pub fn end(&self, verdict: Verdict) {
        self.control.ending.get_or_init(|| verdict);
        let _ = rustix::io::write(&self.control.waker, &1u64.to_ne_bytes());
    }

    /// Waits until every rank has been told how the rendezvous ended. Otherwise a process that exits at once would
    /// leave the others without the cause.
    pub fn finish(self) {
        let _ = self.thread.join();
    }

    pub fn is_finished(&self) -> bool {
        self.thread.is_finished()
    }
}

/// Serves a bootstrap root on a thread of its own.
pub(super) fn open(
    listeners: Vec<Socket>,
    secret: [u8; 32],
    handover: Option<Handover>,
    is_lobby: bool,
) -> Result<RootThread> {
    let failed = |cause| Error::system("starting the bootstrap root's thread", cause);
    let waker = eventfd(0, EventfdFlags::CLOEXEC).map_err(|cause| failed(cause.into()))?;
    let control = Arc::new(Control { has_arrivals: false.into(), ending: OnceLock::new(), waker });
    let network = Peer::this(Rank(0)).network;
    let root = BootstrapRoot {
        handover,
        listener: Listener::new(listeners, secret),
        control: control.clone(),
        is_lobby,
        has_warned_of_secret: false,
        salt: auth::random()?,
        network,
        clients: Vec::new(),
        arrived: BTreeMap::new(),
        refused: Vec::new(),
        callbacks: Callbacks::new(network),
        outward: None,
        deadline: None,
        warn_at: None,
        outcome: None,
    };
    let thread = std::thread::Builder::new().name("weftline-root".into()).spawn(move || root.serve());
    Ok(RootThread { thread: thread.map_err(failed)?, control })
}

struct Client {
    connection: Connection,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Arriving,
    Held(Rank),
    /// The client has its answer, and the connection closes once that is written.
    Answered,
}

struct BootstrapRoot {
    /// Declared before `listener` so that it closes first. The next root to get the port can then offer its own secret.
    handover: Option<Handover>,
    listener: Listener,
    control: Arc<Control>,
    is_lobby: bool,
    has_warned_of_secret: bool,
    salt: [u8; 32],
    /// This host.
    network: Name,
    clients: Vec<Client>,
    arrived: BTreeMap<Rank, Arrival>,
    refused: Vec<Arrival>,
    callbacks: Callbacks,
    /// An address at which another host has reached this one.
    outward: Option<IpAddr>,
    deadline: Option<Moment>,
    /// When to warn of the ranks that are missing.
    warn_at: Option<Moment>,
    /// What ranks that arrive after the end are told.
    outcome: Option<Verdict>,
}

impl BootstrapRoot {
    fn serve(mut self) {
        while !self.is_done() {
            let mut watched = Vec::from_iter(self.clients.iter().map(|client| client.connection.interest()));
            watched.extend(self.listener.interests());
            let (clients, end) = (self.clients.len(), watched.len());
            watched.extend(self.handover.iter().map(Handover::interest));
            watched.extend(self.outcome.is_none().then(|| PollFd::new(&self.control.waker, PollFlags::IN)));
            watched.extend(self.callbacks.interests());
            let deadlines = [self.deadline, self.warn_at, self.callbacks.deadline()];
            let ready = sockets::wait(watched, deadlines.into_iter().flatten().min());

            self.handover.iter().filter(|_| ready[end]).for_each(Handover::serve);
            let admitted = self.listener.admit(&ready[clients..end]);
            self.warn_of_secret();
            self.clients
                .extend(admitted.into_iter().map(|connection| Client { connection, state: State::Arriving }));
            (0..clients).filter(|&index| ready[index]).for_each(|index| self.hear(index));
            if let Some(verdict) = self.control.ending.get().filter(|_| self.outcome.is_none()).cloned() {
                self.end(verdict, Vec::new());
            }
            if self.warn_at.take_if(|at| at.has_come()).is_some() && self.outcome.is_none() {
                tracing::warn!("still waiting for {}", self.missing().1);
            }
            match self.deadline.filter(|deadline| deadline.has_come()) {
                Some(_) if self.outcome.is_some() => return,
                Some(_) => self.time_out(),
                None => {}
            }
            self.clients.retain_mut(|Client { connection, state }| {
                connection.flush();
                connection.ended.is_none() && !(*state == State::Answered && connection.is_flushed())
            });
            if self.callbacks.advance() {
                self.deadline = Some(Moment::after(LINGER));
            }
        }
    }

    /// Warns of a client with another secret. That is no failure, since an outsider must not be able to end the
    /// rendezvous.
    fn warn_of_secret(&mut self) {
        // Ranks of this host are turned away once before they take the secret that is handed over.
        let is_expected = |host: &IpAddr| self.handover.is_some() && sockets::is_own(*host);
        if let Some(host) =
            self.listener.refused.take().filter(|host| !self.has_warned_of_secret && !is_expected(host))
        {
            self.has_warned_of_secret = true;
            tracing::warn!("turned away {host}, which has a different secret; {SAME_SECRET}");
        }
    }

    fn is_done(&self) -> bool {
        let expected = || self.arrived.values().chain(&self.refused).map(|each| each.size).max();
        let all_came = match self.outcome {
            None => false,
            Some(Verdict::Refused(_)) => Some(self.arrived.len() + self.refused.len()) >= expected(),
            Some(_) => true,
        };
        all_came && self.clients.is_empty() && self.callbacks.is_empty()
    }

    fn hear(&mut self, index: usize) {
        for message in self.clients[index].connection.pump() {
            if self.clients[index].state == State::Arriving {
                self.clients[index].state = State::Answered;
                match message {
                    Message::Arrival(arrival) => self.receive(index, arrival),
                    Message::Recruit(summoned) if self.outcome.is_none() => self.recruit(index, summoned),
                    _ => {}
                }
            }
        }
        let Client { connection, state } = &self.clients[index];
        if let (Some(cause), &State::Held(rank)) = (&connection.ended, state) {
            if self.is_lobby {
                self.arrived.remove(&rank);
                return;
            }
            let how = if cause.kind() == std::io::ErrorKind::TimedOut { "was cut off" } else { "exited" };
            let message =
                format!("{} {how} before all ranks had met", self.arrived[&rank].peer.describe(rank));
            self.fail(Error::new(ErrorKind::PeerLost, message).with_peer(rank));
        }
    }

    fn receive(&mut self, index: usize, arrival: Arrival) {
        if self.outcome.is_some() && self.has_seen(&arrival) {
            // This rank already knows how the rendezvous ended, and wants the next one at this address. Left
            // unanswered, it tries again.
            return;
        }
        let mut refusal = roster::check(&arrival, (!self.is_lobby).then_some(&self.arrived)).err();
        if let Some(error) = refusal.take_if(|_| !self.is_lobby) {
            self.fail(error);
        }
        if let Some(verdict) = refusal.map(Verdict::Refused).or(self.outcome.clone()) {
            self.clients[index].connection.send(Message::Verdict(verdict).encode());
            self.refused.extend(self.outcome.is_some().then_some(arrival));
            return;
        }
        // In a lobby the earlier claim to a rank is most likely that of a process which has since been restarted.
        let (rank, size) = (arrival.rank, arrival.size);
        if let Some(earlier) = self.clients.iter_mut().find(|client| client.state == State::Held(rank)) {
            let error =
                Error::invalid(format!("{rank} was claimed again, by {}", arrival.peer.describe(rank)));
            earlier.connection.send(Message::Verdict(Verdict::Refused(error.with_peer(rank))).encode());
            earlier.state = State::Answered;
        }
        let held = self.clients.iter().filter(|client| matches!(client.state, State::Held(_))).count() < HELD;
        let client = &mut self.clients[index];
        client.connection.send(Message::Admitted { salt: self.salt, held }.encode());
        if held {
            client.state = State::Held(rank);
            let _ = client.connection.socket.keep_alive(arrival.silence);
        }
        let reached_at = client.connection.socket.local_address().ok().map(|address| address.ip());
        self.outward = self
            .outward
            .or(reached_at.filter(|ip| arrival.peer.network != self.network && !ip.is_loopback()));
        if !self.is_lobby {
            self.deadline = self.deadline.into_iter().chain([Moment::after(arrival.patience)]).min();
            if self.arrived.is_empty() {
                self.warn_at = Some(Moment::after(super::warning_time(arrival.patience)));
            }
        }
        self.control.has_arrivals.store(true, Ordering::Relaxed);
        self.arrived.insert(rank, arrival);
        if self.arrived.len() == size && self.arrived.values().all(|each| each.size == size) {
            self.end(Verdict::Met(roster::of(&self.arrived, self.network, self.outward)), Vec::new());
        }
    }

    /// Tells a running job who is waiting, and ends if it takes any of them in.
    fn recruit(&mut self, index: usize, summoned: Vec<(Rank, Summons)>) {
        (self.is_lobby, self.deadline, self.warn_at) = (true, None, None);
        let waiting = self.arrived.values().map(|arrival| (arrival.rank, arrival.size)).collect();
        self.clients[index].connection.send(Message::Waiting(waiting).encode());
        if !summoned.is_empty() {
            self.end(Verdict::Again, summoned);
        }
    }

    fn has_seen(&self, arrival: &Arrival) -> bool {
        let identity = |each: &Arrival| (each.rank, each.peer.network, each.peer.pid_space, each.thread);
        let mut earlier = self.arrived.get(&arrival.rank).into_iter().chain(&self.refused);
        earlier.any(|each| identity(each) == identity(arrival))
    }

    /// The first rank that has not arrived, and a description of all that have not.
    fn missing(&self) -> (Option<Rank>, String) {
        let size = self.arrived.values().next().map_or(0, |arrival| arrival.size);
        let missing: Vec<_> =
            (0..size as u32).map(Rank).filter(|rank| !self.arrived.contains_key(rank)).collect();
        (missing.first().copied(), format!("{} to join the {size} ranks", describe_all(&[], &missing)))
    }

    fn time_out(&mut self) {
        let (first, missing) = self.missing();
        let error = Error::new(ErrorKind::Timeout, format!("timed out waiting for {missing}")).with_hint(
            format!("check that every rank was started with this root address, and {SAME_SECRET}"),
        );
        self.fail(first.into_iter().fold(error, Error::with_peer));
    }

    fn fail(&mut self, error: Error) {
        if self.outcome.is_none() {
            self.end(Verdict::Refused(error), Vec::new());
        }
    }

    /// Gives every rank that has arrived its summons, or else `verdict`.
    fn end(&mut self, verdict: Verdict, summoned: Vec<(Rank, Summons)>) {
        let is_failure = matches!(verdict, Verdict::Refused(_));
        // The listeners close before any rank can return, so that its next rendezvous at this address cannot reach
        // this root. After a failure they stay, to tell the ranks that are yet to come.
        if !is_failure {
            self.handover = None;
            self.listener.close();
        }
        let (mut summoned, frame) =
            (BTreeMap::from_iter(summoned), Message::Verdict(verdict.clone()).encode());
        let mut unheld =
            BTreeMap::from_iter(self.arrived.iter().filter(|_| !matches!(verdict, Verdict::Met(_))));
        for client in &mut self.clients {
            if let State::Held(rank) = client.state {
                let summons = summoned
                    .remove(&rank)
                    .map(|summons| Message::Verdict(Verdict::Summoned(summons)).encode());
                client.connection.send(summons.unwrap_or(frame.clone()));
                unheld.remove(&rank);
            }
            if !is_failure || client.state != State::Arriving {
                client.state = State::Answered;
            }
        }
        for (rank, arrival) in unheld {
            self.callbacks
                .push(&arrival.peer, summoned.remove(rank).map_or(verdict.clone(), Verdict::Summoned));
        }
        (self.outcome, self.deadline) =
            (Some(if is_failure { verdict } else { Verdict::Again }), Some(Moment::after(LINGER)));
    }
}
