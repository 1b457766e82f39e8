//! Makes each pair's one connection, without ever waiting.
//!
//! Either rank may dial, and both may at once. The lower rank takes the first connection that it sees
//! proven, writes one byte to it and closes any other. The higher rank takes the one with that byte.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use weftline_hal_core::net::EndpointOptions;
use weftline_hal_core::{Error, Rank, Result};
use weftline_hal_support::auth::{Handshake, Role};
use weftline_hal_support::clock::Moment;
use weftline_hal_support::sockets::{self, Caller, Dial, Proven, Scope, Socket, Way};

use super::address::Address;
use super::listener::{Inbox, MAX_STRANGERS};

const PURPOSE: &str = "tcp";
const REDIAL: Duration = Duration::from_millis(10);
/// How long a peer's host may be out of reach before a warning says so.
const WARN_AFTER: Duration = Duration::from_secs(3);
/// How long it may be out of reach of an endpoint that has no connection yet, which most likely means a firewall.
const FIRST_PATIENCE: Duration = Duration::from_secs(8);
/// How long this process may be out of descriptors, while its other endpoints park their connections.
const SHORTAGE: Duration = Duration::from_secs(2);
/// The longest sleep while another endpoint may take in a connection for this one, and while one is expected.
const SHARED_NAPS: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(1)];

#[derive(Clone, Copy, PartialEq)]
enum Progress {
    Unused,
    Wanted,
    /// Connected, or known to be out of reach.
    Decided,
    /// The connection is being parked. The peer may finish that first, and dial the next at once.
    Parking,
}

/// A connection that has yet to be chosen.
struct Attempt {
    socket: Socket,
    /// None once the handshake has succeeded.
    handshake: Option<Handshake>,
    peer: Option<Rank>,
}

/// This end's efforts to reach a peer.
struct Quest {
    peer: Rank,
    dial: Option<Dial>,
    /// When to start the next dial.
    dial_at: Moment,
    /// When the peer's host was last within reach, or the quest began.
    reached: Moment,
    patience: Duration,
    has_warned: bool,
}

type Router = Box<dyn Fn(&[SocketAddr]) -> Vec<Way> + Send>;

pub(super) struct Connector {
    rank: Rank,
    secret: [u8; 32],
    inbox: Inbox,
    router: Router,
    pub address: Address,
    /// Every rank's, once known.
    pub addresses: Vec<Address>,
    /// How long a peer's host may be out of reach, and how long once a connection has been made.
    patience: [Duration; 2],
    progress: Vec<Progress>,
    attempts: VecDeque<Attempt>,
    quests: Vec<Quest>,
    /// Since when no connection could be accepted.
    starved: Option<Moment>,
    /// Whether an attempt that was held can go on.
    is_released: bool,
    /// The connections that have been made, and the reasons why others cannot be.
    pub outcomes: Vec<(Rank, io::Result<Socket>)>,
}

impl Connector {
    pub fn new(options: &EndpointOptions) -> Result<Self> {
        let ip = options.local_address.to_canonical();
        let scope =
            match options.nic.clone().filter(|name| options.interfaces.iter().any(|nic| nic.name == *name)) {
                Some(name) => Scope::new(Some(&name), options.family)?,
                None if options.offers_all_addresses => Scope::new(None, options.family)?,
                None => Scope::Address(ip),
            };
        let (router, inbox) = (Box::new(scope.router()), Inbox::open(scope.clone(), options.ports.clone())?);
        Ok(Self {
            rank: options.rank,
            secret: options.secret,
            address: Address { token: inbox.token, candidates: scope.candidates(inbox.bound(), Some(ip)) },
            inbox,
            router,
            addresses: Vec::new(),
            patience: [FIRST_PATIENCE.min(options.timeout / 2), options.outage],
            progress: vec![Progress::Unused; options.size],
            attempts: VecDeque::new(),
            quests: Vec::new(),
            starved: None,
            is_released: false,
            outcomes: Vec::new(),
        })
    }

    /// Asks for a connection unless that has been done, and says whether it had not.
    pub fn want(&mut self, peer: Rank) -> bool {
        let is_new = self.progress[peer.index()] == Progress::Unused;
        if is_new {
            let (now, patience) = (Moment::now(), self.patience[0]);
            self.progress[peer.index()] = Progress::Wanted;
            self.quests.push(Quest {
                peer,
                dial: None,
                dial_at: now,
                reached: now,
                patience,
                has_warned: false,
            });
        }
        is_new
    }

    /// Keeps the pair's next connection waiting, while the present one is parked.
    pub fn note_parking(&mut self, peer: Rank) {
        self.progress[peer.index()] = Progress::Parking;
    }

    /// Lets a pair connect again if its connection was parked, and never again if it has failed.
    pub fn note_end(&mut self, peer: Rank, is_parked: bool) {
        self.progress[peer.index()] = if is_parked { Progress::Unused } else { Progress::Decided };
        self.is_released |= self.has_attempt(peer);
    }

    /// The descriptors that are ready when [`Self::step`] has something to do.
    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let dials = self.quests.iter().filter_map(|quest| quest.dial.as_ref()).flat_map(Dial::interests);
        let attempts = self.attempts.iter().filter(|attempt| !attempt.is_held(&self.progress));
        let attempts = attempts.map(|attempt| PollFd::new(&attempt.socket, PollFlags::IN));
        dials.chain(attempts).chain([PollFd::new(&self.inbox, PollFlags::IN)])
    }

    /// When [`Self::step`] is due even if no descriptor is ready.
    pub fn deadline(&self) -> Option<Moment> {
        let is_expecting = usize::from(!self.quests.is_empty());
        let due = |quest: &Quest| quest.dial.as_ref().map_or(Some(quest.dial_at), Dial::deadline);
        let look = self.inbox.is_shared().then(|| Moment::after(SHARED_NAPS[is_expecting]));
        self.quests.iter().filter_map(due).chain(look).chain(self.is_released.then(Moment::now)).min()
    }

    /// Does what can be done now.
    pub fn step(&mut self) -> Result<()> {
        self.is_released = false;
        let (arrivals, accepted) = self.inbox.take();
        self.starved = accepted.is_err().then(|| self.starved.unwrap_or_else(Moment::now));
        // The listener is shared, so only an endpoint that needs a connection has reason to fail.
        if !self.quests.is_empty() && self.starved.is_some_and(|since| since.elapsed() > SHORTAGE) {
            accepted.map_err(|cause| Error::system("accepting a TCP connection", cause))?;
        }
        for socket in arrivals {
            let handshake = Handshake::new(Role::Acceptor, &self.secret, PURPOSE, self.rank.0)?;
            self.attempts.push_back(Attempt { socket, handshake: Some(handshake), peer: None });
            if self.attempts.len() > 2 * self.progress.len() + MAX_STRANGERS {
                self.attempts.pop_front();
            }
        }
        self.advance_attempts();
        for mut quest in std::mem::take(&mut self.quests) {
            if self.progress[quest.peer.index()] == Progress::Wanted {
                match self.pursue(&mut quest) {
                    Ok(()) => self.quests.push(quest),
                    Err(cause) => self.decide(quest.peer, Err(cause)),
                }
            }
        }
        self.advance_attempts();
        Ok(())
    }

    /// Dials, unless an attempt may yet be the chosen one. An error is final.
    fn pursue(&mut self, quest: &mut Quest) -> io::Result<()> {
        let (peer, now) = (quest.peer, Moment::now());
        // A proven attempt may hold all that a rank sent before it closed.
        if self.has_attempt(peer) {
            (quest.dial_at, quest.reached) = (now + REDIAL, now);
        }
        if quest.dial.is_none() && now < quest.dial_at {
            return Ok(());
        }
        let Address { token, candidates } = &self.addresses[peer.index()];
        let caller = Caller {
            secret: self.secret,
            purpose: PURPOSE,
            name: self.rank.0,
            preface: Some(*token),
            keep_alive: None,
        };
        let dial = quest.dial.get_or_insert_with(|| Dial::new((self.router)(candidates), caller));
        let outcome = dial.advance();
        if dial.is_connected() {
            quest.reached = now;
        }
        let (is_refused, out_of_reach) = (dial.was_refused_everywhere(), now - quest.reached);
        match outcome {
            Ok(None) if out_of_reach > quest.patience => return Err(dial.failure()),
            Ok(None) => return Ok(()),
            Ok(Some(Proven { name, .. })) if name != peer.0 => {
                return Err(io::Error::new(ErrorKind::InvalidData, "another rank answered"));
            }
            Ok(Some(Proven { socket, .. })) => {
                self.attempts.push_back(Attempt { socket, handshake: None, peer: Some(peer) });
            }
            Err(cause) if sockets::is_exhaustion(&cause) && out_of_reach > SHORTAGE => return Err(cause),
            Err(cause) if out_of_reach > quest.patience => return Err(cause),
            Err(cause) if sockets::is_exhaustion(&cause) => {}
            Err(_) if self.has_attempt(peer) => {}
            // The listener outlives the endpoint, and then answers with something that is no handshake.
            Err(cause) if is_refused && cause.kind() == ErrorKind::InvalidData => {
                return Err(io::Error::new(ErrorKind::ConnectionRefused, "it has closed its endpoint"));
            }
            Err(cause) if is_refused => return Err(cause),
            Err(cause) => {
                if out_of_reach > WARN_AFTER && !std::mem::replace(&mut quest.has_warned, true) {
                    tracing::warn!(
                        "{} cannot connect to {peer} over TCP, and keeps trying: {cause}",
                        self.rank
                    );
                }
            }
        }
        (quest.dial, quest.dial_at) = (None, now + (out_of_reach / 8).clamp(REDIAL, 20 * REDIAL));
        Ok(())
    }

    fn has_attempt(&self, peer: Rank) -> bool {
        self.attempts.iter().any(|attempt| attempt.peer == Some(peer))
    }

    fn advance_attempts(&mut self) {
        for mut attempt in std::mem::take(&mut self.attempts) {
            match attempt.advance(self.rank, &self.progress) {
                Ok(peer) => {
                    self.patience[0] = self.patience[1];
                    self.decide(peer, Ok(attempt.socket));
                }
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => self.attempts.push_back(attempt),
                Err(_) => {}
            }
        }
    }

    fn decide(&mut self, peer: Rank, outcome: io::Result<Socket>) {
        if std::mem::replace(&mut self.progress[peer.index()], Progress::Decided) != Progress::Decided {
            self.outcomes.push((peer, outcome));
        }
    }
}

impl Attempt {
    fn is_held(&self, progress: &[Progress]) -> bool {
        self.peer.is_some_and(|peer| progress.get(peer.index()) == Some(&Progress::Parking))
    }

    /// Succeeds when this is the pair's connection.
    fn advance(&mut self, rank: Rank, progress: &[Progress]) -> io::Result<Rank> {
        if let Some(handshake) = &mut self.handshake {
            self.peer = Some(Rank(handshake.advance(&mut self.socket)?.ok_or(ErrorKind::WouldBlock)?));
            self.handshake = None;
        }
        if self.is_held(progress) {
            return Err(ErrorKind::WouldBlock.into());
        }
        let is_open = |peer: &Rank| {
            *peer != rank && progress.get(peer.index()).is_some_and(|&so_far| so_far != Progress::Decided)
        };
        let peer = self.peer.filter(is_open).ok_or(ErrorKind::ConnectionAborted)?;
        if rank < peer { self.socket.write_all(&[1]) } else { self.socket.read_exact(&mut [0]) }
            .map(|()| peer)
    }
}
