//! One rank's part in its communicator's tree. The [node's](super::node) thread drives it.

mod flood;
mod gather;
mod neighbours;
mod silence;

use std::sync::mpsc::Sender;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use weftline_hal_core::{Error, ErrorKind, Rank, Result};
use weftline_hal_support::clock::Moment;
use weftline_hal_support::descriptors::Received;

use self::flood::Log;
use self::gather::{Gather, Values};
pub(super) use self::neighbours::LinkEnd;
use self::neighbours::{Edge, Neighbour};
use super::message::{Contribution, Event, Frame, Message, Route, Verdict};
use super::node::{Hosts, LinkId, Links, Reply};
use super::peer::{Fate, Peer};
use super::tree::Tree;
use super::{Directory, Handler, JoinOptions};

/// How long a rank that is leaving waits for its neighbours to pass its goodbye on.
const GOODBYE: Duration = Duration::from_secs(1);

pub(super) enum Command {
    /// Ends the rendezvous.
    Conclude(Verdict),
    SetHandler(Weak<dyn Handler>),
    /// Starts a gather, with its deadline if it has one.
    Gather(Contribution, Option<Moment>, Sender<Result<Values>>),
    Announce(Vec<u8>),
    Fail(Error),
    /// Takes this rank out of all gathers. Its own end with this error.
    Resign(Fate, Error),
    /// Has this rank's host probed.
    Doubt(Rank),
    /// Says goodbye, and drops the sender once that is done.
    Leave(Fate, Sender<()>),
}

/// What other threads may see of a rank.
pub(super) struct Shared {
    pub failure: OnceLock<Error>,
    pub fates: Vec<OnceLock<Fate>>,
}

impl Shared {
    pub fn new(size: usize) -> Self {
        Self { failure: OnceLock::new(), fates: vec![OnceLock::new(); size] }
    }
}

pub(super) struct Member {
    rank: Rank,
    token: u64,
    timeout: Duration,
    silence: Duration,
    /// Its roster is empty until the rendezvous is complete.
    directory: Directory,
    /// Where the verdicts of the rendezvous go.
    verdicts: Sender<Verdict>,
    handler: Option<Weak<dyn Handler>>,
    edges: Vec<Edge>,
    /// The frames to send at the end of this step, each with its link and its receiver's token.
    outbox: Vec<(LinkId, u64, Frame)>,
    tree: Tree,
    neighbours: Vec<Neighbour>,
    /// The ranks whose hosts are to be probed.
    doubted: Vec<Rank>,
    log: Log,
    gather: Gather,
    /// How this rank goes, when it stops waiting for answers to its goodbye, and who waits for that.
    leaving: Option<(Fate, Moment, Sender<()>)>,
}

impl Member {
    pub fn new(options: &JoinOptions, token: u64, directory: Directory, verdicts: Sender<Verdict>) -> Self {
        Self {
            rank: options.rank,
            token,
            timeout: options.timeout,
            silence: options.silence,
            directory,
            verdicts,
            handler: None,
            edges: Vec::new(),
            outbox: Vec::new(),
            tree: Tree::new(options.size),
            neighbours: Vec::new(),
            doubted: Vec::new(),
            log: Log::default(),
            gather: Gather::default(),
            leaving: None,
        }
    }

    pub fn token(&self) -> u64 {
        self.token
    }

    pub fn directory(&self) -> Directory {
        self.directory.clone()
    }

    fn peers(&self) -> &[Peer] {
        &self.directory.peers
    }

    fn handler(&self) -> Option<Arc<dyn Handler>> {
        self.handler.as_ref()?.upgrade()
    }

    pub fn execute(&mut self, command: Command) {
        match command {
            Command::Conclude(verdict) => self.conclude_rendezvous(verdict),
            Command::SetHandler(handler) => {
                self.handler = Some(handler);
                self.replay();
            }
            Command::Gather(value, deadline, reply) => self.begin_gather(value, deadline, reply),
            Command::Announce(body) => self.announce(body),
            Command::Fail(error) => {
                self.publish(Event::Failed { from: self.rank, error: error.on_rank(self.rank) }, None);
            }
            Command::Resign(fate, error) => {
                self.gather.refuse_caller(error);
                self.publish(Event::Resigned { rank: self.rank, fate }, None);
            }
            Command::Doubt(rank) => self.doubted.push(rank),
            Command::Leave(fate, done) => {
                (self.handler, self.leaving) = (None, Some((fate, Moment::after(GOODBYE), done)));
                self.publish(Event::Gone { rank: self.rank, fate }, None);
            }
        }
    }

    /// Takes a message from the rank with the token `sender`.
    pub fn hear(&mut self, link: LinkId, sender: u64, message: Message) {
        if let Message::Neighbour { rank, has_roster } = message {
            return self.accept_neighbour(Edge { link, token: sender, rank }, has_roster);
        }
        let edge = self.edges.iter().find(|edge| (edge.link, edge.token) == (link, sender));
        let Some(&Edge { rank: from, .. }) = edge else { return };
        match message {
            Message::Verdict(verdict) => self.conclude_rendezvous(verdict),
            Message::Event(Event::Gone { rank, .. }) if rank == self.rank => {}
            Message::Event(event) => self.publish(event, Some(from)),
            Message::Farewell => self.hear_farewell(from),
            Message::Absent(Fate::Silent) => self.note_dismissal(from),
            Message::Absent(fate) => self.presume(from, fate),
            message => self.hear_of_gather(from, message),
        }
    }

    fn conclude_rendezvous(&mut self, verdict: Verdict) {
        if let Verdict::Met(peers) = &verdict {
            if !self.peers().is_empty() || peers.len() != self.tree.size() {
                return;
            }
            self.directory.peers = peers.clone().into();
            self.join_tree();
        }
        let _ = self.verdicts.send(verdict);
    }

    pub fn answer(&self, from: Rank, body: &[u8], enclosed: Received, reply: Reply) {
        let refusal = |kind, message| Error::new(kind, message).on_rank(self.rank);
        match (self.handler(), &self.leaving) {
            (_, Some((fate, ..))) => reply.finish(&Message::Absent(*fate)),
            _ if self.directory.fate(from) == Some(Fate::Silent) => {
                reply.finish(&Message::Absent(Fate::Silent))
            }
            _ if enclosed.truncated => {
                let error =
                    refusal(ErrorKind::Exhausted, format!("too many open files to take those of {from}"));
                reply.send(Err(error.with_hint("raise `ulimit -n`")));
            }
            (Some(handler), _) => handler.request(from, body, enclosed.descriptors, reply),
            // The rank is about to have a handler or to leave. The asker tries again.
            (None, _) => {}
        }
    }

    /// Acts on what has come and on the deadlines, and sends what follows.
    pub fn step(&mut self, links: &mut Links) {
        self.dial_neighbours(links);
        self.advance_gather();
        for (link, to, frame) in self.outbox.drain(..) {
            links.send(link, Route { to, from: self.token }, &frame);
        }
    }

    /// The periodic check, which says whether a step is due.
    pub fn tick(&mut self, hosts: &mut Hosts, all_answer: bool, now: Moment) -> bool {
        self.handler().inspect(|handler| handler.tick(now));
        if !all_answer || !self.doubted.is_empty() {
            self.watch_hosts(hosts);
        }
        self.leaving.is_some() || self.gather.is_running() || !self.outbox.is_empty() || self.is_linking()
    }

    /// Wakes the threads whose waits are over, and says how the rank has gone if it now has.
    pub fn wake_callers(&mut self) -> Option<Fate> {
        self.gather.wake_caller();
        let (fate, limit, _) = self.leaving.as_ref()?;
        (limit.has_come() || self.neighbours.iter().all(|neighbour| neighbour.knows_we_left)).then_some(*fate)
    }
}
