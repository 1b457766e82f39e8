//! Keeps an edge to every neighbour in the tree, and notices when one dies.
//!
//! Both ends open an edge that is missing. The child's finds a new parent; the parent's finds a child that died
//! together with everyone who was watching it. Two edges between one pair do no harm.

use std::io;
use std::time::Duration;

use weftline_hal_core::{Error, ErrorKind, Rank};
use weftline_hal_support::clock::Moment;
use weftline_hal_support::sockets::is_exhaustion;

use super::Member;
use crate::bootstrap::dialler::Miss;
use crate::bootstrap::message::{Event, Frame, Message, Verdict};
use crate::bootstrap::node::{LinkId, Links};
use crate::bootstrap::peer::Fate;
use crate::bootstrap::{FIREWALL, reach_time};

/// How long a parent lets its first children dial, which spares most pairs a second link.
const HEAD_START: Duration = Duration::from_millis(100);
const REDIAL: Duration = Duration::from_millis(100);

/// The way to a rank over one link.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Edge {
    pub link: LinkId,
    pub token: u64,
    pub rank: Rank,
}

pub(super) struct Neighbour {
    rank: Rank,
    since: Moment,
    /// When to open an edge, unless there is one by then.
    dial_at: Option<Moment>,
    /// Whether anything has come from the neighbour.
    is_met: bool,
    /// How the neighbour has gone, should the next dial be refused.
    presumed: Fate,
    pub knows_we_left: bool,
}

/// Why a link has ended.
pub(in crate::bootstrap) enum LinkEnd {
    /// One of its ends had no more use for it.
    Closed,
    /// It could not be made.
    Missed(Miss),
    /// The network has broken it. If it `is_abrupt`, a reset has, which also comes of a process that is killed.
    Broken { cause: io::Error, is_abrupt: bool },
    /// The other process has ended.
    Died(Fate),
}

impl Member {
    /// Takes this rank's place in the tree, once the roster is known.
    pub(super) fn join_tree(&mut self) {
        self.update_neighbours();
        for child in self.neighbours.iter_mut().filter(|neighbour| neighbour.rank > self.rank) {
            child.dial_at = Some(Moment::after(HEAD_START));
        }
    }

    pub(super) fn update_neighbours(&mut self) {
        if self.peers().is_empty() {
            return;
        }
        self.neighbours.retain(|neighbour| !self.tree.is_gone(neighbour.rank));
        for rank in self.tree.neighbours(self.rank) {
            if self.neighbours.iter().all(|neighbour| neighbour.rank != rank) {
                let (since, is_met) = (Moment::now(), self.edge_to(rank).is_some());
                self.neighbours.push(Neighbour {
                    rank,
                    since,
                    dial_at: Some(since),
                    is_met,
                    presumed: Fate::Exited,
                    knows_we_left: false,
                });
            }
        }
    }

    pub(super) fn is_linking(&self) -> bool {
        self.neighbours.iter().any(|neighbour| neighbour.dial_at.is_some())
    }

    pub fn links(&self) -> impl Iterator<Item = LinkId> {
        self.edges.iter().map(|edge| edge.link)
    }

    pub(super) fn dial_neighbours(&mut self, links: &mut Links) {
        for index in 0..self.neighbours.len() {
            let Neighbour { rank, dial_at, .. } = &mut self.neighbours[index];
            if dial_at.take_if(|at| at.has_come()).is_some() {
                let (rank, peer) = (*rank, &self.directory.peers[rank.index()]);
                // Asking for the link also starts the watch on the neighbour's process.
                let edge = Edge { link: links.to(peer, &self.directory.dialler), token: peer.token, rank };
                if self.edge_to(rank).is_none() {
                    self.open(edge);
                }
            }
        }
    }

    pub fn note_end(&mut self, link: LinkId, end: &LinkEnd) {
        for Edge { rank, .. } in Vec::from_iter(self.edges.extract_if(.., |edge| edge.link == link)) {
            self.gather.resend_to(rank);
            let is_reached = self.edge_to(rank).is_some();
            match end {
                LinkEnd::Died(fate) => self.presume(rank, *fate),
                LinkEnd::Broken { is_abrupt: true, .. } => {
                    self.neighbour(rank).into_iter().for_each(|neighbour| neighbour.presumed = Fate::Killed)
                }
                LinkEnd::Missed(miss) if !is_reached => self.note_miss(rank, miss),
                _ => {}
            }
            let pause = if matches!(end, LinkEnd::Missed(_)) { REDIAL } else { Duration::ZERO };
            self.neighbour(rank)
                .into_iter()
                .for_each(|neighbour| neighbour.dial_at = Some(Moment::after(pause)));
        }
    }

    fn note_miss(&mut self, rank: Rank, Miss { cause, is_refusal, is_known }: &Miss) {
        let (who, is_first_stage) = (self.directory.describe(rank), self.gather.is_first());
        let is_remote =
            self.peers().get(rank.index()).is_some_and(|peer| !self.directory.dialler.is_local(peer));
        // A host that has never been reached is more likely behind a firewall than down.
        let unmet = self
            .neighbour(rank)
            .filter(|neighbour| is_first_stage && is_remote && !is_known && !neighbour.is_met);
        let is_hopeless = unmet
            .map(|neighbour| neighbour.since)
            .is_some_and(|since| *is_refusal || since.elapsed() > reach_time(self.timeout));
        let attempt = format!("connecting to {who}");
        tracing::debug!("on {}: {attempt}: {cause}", self.rank);
        let error = match cause
            .raw_os_error()
            .filter(|_| is_exhaustion(cause) && (is_first_stage || self.gather.is_running()))
        {
            Some(code) => Some(Error::system(&attempt, io::Error::from_raw_os_error(code))),
            None if is_hopeless && *is_refusal => Some(
                Error::new(ErrorKind::PeerLost, format!("{attempt}: {cause}"))
                    .with_hint(format!("if it has not exited: {FIREWALL}")),
            ),
            None => is_hopeless
                .then(|| Error::new(ErrorKind::Network, format!("{attempt}: {cause}")).with_hint(FIREWALL)),
        };
        if let Some(error) = error.filter(|_| self.leaving.is_none()) {
            self.publish(Event::GatherFailed(error.on_rank(self.rank).with_peer(rank)), None);
        }
        if *is_refusal {
            let fate = self.neighbour(rank).map_or(Fate::Exited, |neighbour| neighbour.presumed);
            self.presume(rank, fate);
        }
    }

    fn neighbour(&mut self, rank: Rank) -> Option<&mut Neighbour> {
        self.neighbours.iter_mut().find(|neighbour| neighbour.rank == rank)
    }

    /// The latest edge to `rank`.
    pub(super) fn edge_to(&self, rank: Rank) -> Option<Edge> {
        self.edges.iter().rfind(|edge| edge.rank == rank).copied()
    }

    pub(super) fn send(&mut self, edge: Edge, frame: Frame) {
        self.outbox.push((edge.link, edge.token, frame));
    }

    /// Answers the message that opens an edge.
    pub(super) fn accept_neighbour(&mut self, edge: Edge, has_roster: bool) {
        if edge.rank.index() >= self.tree.size() {
            return;
        }
        if let Some(fate) = self.directory.fate(edge.rank) {
            return self.send(edge, last_word(fate));
        }
        self.neighbour(edge.rank)
            .into_iter()
            .for_each(|neighbour| (neighbour.is_met, neighbour.presumed) = (true, Fate::Exited));
        if !self.edges.contains(&edge) {
            self.open(edge);
        }
        // Only a rank with the roster opens an edge, so this end has it if the other has not.
        if !has_roster {
            self.send(edge, Message::Verdict(Verdict::Met(self.peers().to_vec())).encode());
        }
    }

    /// Makes an edge part of the tree, and tells the other end everything that it may have missed.
    fn open(&mut self, edge: Edge) {
        self.edges.push(edge);
        self.send(
            edge,
            Message::Neighbour { rank: self.rank, has_roster: !self.peers().is_empty() }.encode(),
        );
        // The last gather's result goes before the events, since a rank that saw the result may since have failed
        // or left.
        let frames = self.gather.last_result().into_iter().chain(self.log.frames());
        self.outbox.extend(frames.map(|frame| (edge.link, edge.token, frame)));
        self.gather.resend_to(edge.rank);
    }

    /// Lets go of the edges to a rank that is gone.
    pub(super) fn part_from(&mut self, rank: Rank, fate: Fate) {
        let edges = self.edges.extract_if(.., |edge| edge.rank == rank);
        self.outbox.extend(edges.map(|edge| (edge.link, edge.token, last_word(fate))));
    }

    pub(super) fn hear_farewell(&mut self, from: Rank) {
        self.neighbour(from).into_iter().for_each(|neighbour| neighbour.knows_we_left = true);
    }
}

/// What a rank that is gone is told. One that was given up for lost, and lives, must give this one up in turn.
fn last_word(fate: Fate) -> Frame {
    if fate.is_clean() { Message::Farewell } else { Message::Absent(Fate::Silent) }.encode()
}
