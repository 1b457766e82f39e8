//! What algorithms read and write, and the memory that it becomes on each kind of link.

use weftline_hal_core::plan::{Direction, Part, Place};
use weftline_hal_core::{Collective, LocalRank, Rank};

use super::{Builder, Partner, Protocol};

/// A source or a target of a transfer. The numbers are *inboxes*: room for a chunk in some rank's
/// scratch, which writer and reader number alike. Network pipes need none, and ignore theirs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Port {
    /// The transfer's part of the input.
    Input,
    /// The transfer's part of the output.
    Output,
    /// To or from the given rank, by way of the reader's inbox. The given rank may be this one.
    Pipe(Rank, u32),
    /// From the given rank to the rest of its domain, which reads the writer's inbox.
    Board(Rank, u32),
    /// From the given rank to the rest of its domain, by a multicast store.
    Multicast(Rank, u32),
    /// From the whole domain to the given rank, which reads the domain's reduction by a multicast load.
    Pool(Rank, u32),
}

/// A source of a transfer, and the number of ranks whose inputs it combines.
#[derive(Clone, Copy)]
pub(crate) struct Term {
    pub port: Port,
    pub ranks: u32,
}

impl Port {
    /// The port as a partial result of so many ranks.
    pub fn of(self, ranks: u32) -> Term {
        Term { port: self, ranks }
    }

    /// The same port, so many inboxes further on.
    pub(super) fn moved_by(self, inboxes: u32) -> Self {
        match self {
            Self::Input | Self::Output => self,
            Self::Pipe(rank, inbox) => Self::Pipe(rank, inbox + inboxes),
            Self::Board(rank, inbox) => Self::Board(rank, inbox + inboxes),
            Self::Multicast(rank, inbox) => Self::Multicast(rank, inbox + inboxes),
            Self::Pool(rank, inbox) => Self::Pool(rank, inbox + inboxes),
        }
    }
}

/// One rank's input, or data that is only copied.
impl From<Port> for Term {
    fn from(port: Port) -> Self {
        port.of(1)
    }
}

/// The inboxes of one hop.
#[derive(Clone, Copy)]
pub(crate) enum Row {
    /// A single inbox, for a hop that has only one writer.
    One(u32),
    /// One inbox for each other local rank, starting at the given number.
    Each(u32),
}

impl Builder<'_> {
    /// The pipe to `peer` in `row`.
    pub fn to(&self, peer: Rank, row: Row) -> Port {
        Port::Pipe(peer, self.inbox(self.me, peer, row))
    }

    /// The pipe from `peer` in `row`.
    pub fn from(&self, peer: Rank, row: Row) -> Port {
        Port::Pipe(peer, self.inbox(peer, self.me, row))
    }

    /// The sources that fold every rank's input in rank order, when the others have sent theirs.
    pub fn inputs(&self, row: Row) -> Vec<Port> {
        let port = |rank| if rank == self.me { Port::Input } else { self.from(rank, row) };
        self.topology.ranks().map(port).collect()
    }

    /// The targets that give the same data to every other rank, which reads it with [`Self::heard`].
    pub fn to_all(&self, row: Row) -> Vec<Port> {
        let (Row::One(first) | Row::Each(first)) = row;
        let board = self.uses_board().then_some(Port::Board(self.me, first));
        let piped = self.others().filter(|&peer| board.is_none() || !self.is_linked(peer));
        piped.map(|peer| self.to(peer, row)).chain(board).collect()
    }

    /// The source for what `peer` gave [to all](Self::to_all).
    pub fn heard(&self, peer: Rank, row: Row) -> Port {
        let (Row::One(first) | Row::Each(first)) = row;
        if self.uses_board() && self.is_linked(peer) {
            Port::Board(peer, first)
        } else {
            self.from(peer, row)
        }
    }

    pub fn is_linked(&self, peer: Rank) -> bool {
        self.topology.are_linked(self.me, peer)
    }

    /// Whether data for all goes on a [`Port::Board`]. Where ranks share caches, a read by many is cheaper than a
    /// write to each.
    fn uses_board(&self) -> bool {
        self.protocol != Protocol::Ll
            && self.facts.shares_memory
            && self.topology.domain_of(self.me).ranks().len() > 2
    }

    fn inbox(&self, writer: Rank, reader: Rank, row: Row) -> u32 {
        let (writer, reader) =
            if self.duplex { (writer.max(reader), writer.min(reader)) } else { (writer, reader) };
        let (writer, reader) = (self.topology.local_rank(writer), self.topology.local_rank(reader));
        match row {
            Row::One(inbox) => inbox,
            Row::Each(first) => first + u32::from(writer.0) - u32::from(writer > reader),
        }
    }

    pub(super) fn source(&mut self, stage: u32, part: Part, port: Port) -> Place {
        let (writer, holder, inbox) = match port {
            Port::Input | Port::Output => return self.buffer(port, part),
            Port::Pipe(peer, _) if !self.is_linked(peer) => {
                return self.network_pipe(Direction::Receive, peer, stage - 1, part);
            }
            Port::Pipe(peer, inbox) if self.protocol == Protocol::Ll && peer != self.me => {
                return Place::Ll { peer: self.topology.local_rank(peer), slot: self.slot(inbox, 0) };
            }
            Port::Pipe(peer, inbox) | Port::Multicast(peer, inbox) => (Some(peer), Some(self.me), inbox),
            Port::Board(peer, inbox) => (Some(peer), Some(peer), inbox),
            Port::Pool(_, inbox) => (None, None, inbox),
        };
        if matches!(port, Port::Pool(..)) {
            let writers = self.partners(writer, inbox, part);
            self.pooled[0].extend(writers.map(|writer| writer.local_rank));
        }
        let writers = self.partners(writer, inbox, part);
        self.stage(stage).writers.extend(writers);
        match port {
            Port::Pipe(peer, _) if self.duplex => self.ring(peer, self.me, inbox, stage - 1),
            _ => self.scratch(holder, inbox, stage - 1),
        }
    }

    pub(super) fn target(&mut self, stage: u32, part: Part, port: Port) -> Place {
        let (reader, holder, inbox) = match port {
            Port::Input | Port::Output => return self.buffer(port, part),
            Port::Pipe(peer, _) if !self.is_linked(peer) => {
                return self.network_pipe(Direction::Send, peer, stage, part);
            }
            Port::Pipe(peer, inbox) if self.protocol == Protocol::Ll && peer != self.me => {
                return Place::Ll { peer: self.topology.local_rank(peer), slot: self.slot(inbox, 0) };
            }
            Port::Pipe(peer, inbox) => (Some(peer), Some(peer), inbox),
            Port::Board(_, inbox) => (None, Some(self.me), inbox),
            Port::Multicast(_, inbox) => (None, None, inbox),
            Port::Pool(peer, inbox) => (Some(peer), Some(self.me), inbox),
        };
        if matches!(port, Port::Pool(..)) {
            let readers = self.partners(reader, inbox, part);
            self.pooled[1].extend(readers.map(|reader| reader.local_rank));
        }
        let readers = self.partners(reader, inbox, part);
        self.stage(stage).readers.extend(readers);
        match port {
            Port::Pipe(peer, _) if self.duplex => self.ring(self.me, peer, inbox, stage),
            _ => self.scratch(holder, inbox, stage),
        }
    }

    /// The slot in the ring that two ranks share in a duplex plan. The lower rank holds the ring, and the higher
    /// writes half a turn ahead.
    fn ring(&self, writer: Rank, reader: Rank, inbox: u32, sent: u32) -> Place {
        let ahead = if writer > reader { self.protocol.depth() } else { 0 };
        self.scratch(Some(writer.min(reader)), inbox, sent + ahead)
    }

    /// `peer`, or the whole domain if there is none, without this rank.
    fn partners(&self, peer: Option<Rank>, inbox: u32, part: Part) -> impl Iterator<Item = Partner> + use<> {
        let me = self.topology.local_rank(self.me).0;
        let local_ranks = match peer.map(|peer| self.topology.local_rank(peer).0) {
            Some(local_rank) => local_rank..local_rank + 1,
            None => 0..self.topology.domain_of(self.me).ranks().len() as u16,
        };
        local_ranks.filter(move |&local_rank| local_rank != me).map(move |local_rank| Partner {
            local_rank: LocalRank(local_rank),
            inbox,
            part,
        })
    }

    /// The inbox of `holder`, or of the whole domain if there is none.
    fn scratch(&self, holder: Option<Rank>, inbox: u32, sent: u32) -> Place {
        let slot = self.slot(inbox, sent);
        holder.map_or(Place::Multicast(slot), |rank| Place::Scratch {
            owner: self.topology.local_rank(rank),
            slot,
        })
    }

    fn buffer(&self, port: Port, part: Part) -> Place {
        use Collective::{AllGather, Gather, ReduceScatter, Scatter};
        let size = self.topology.size() as u32;
        match (port, self.request.collective) {
            (Port::Output, _) if self.request.calls > 1 => {
                Place::Output { peer: None, part: Some(self.numbering().output(part)) }
            }
            (Port::Input, AllGather | Gather) if self.request.calls == 1 => {
                Place::Input { peer: None, part: None }
            }
            (Port::Input, _) => Place::Input { peer: None, part: Some(part) },
            (_, ReduceScatter | Scatter) => Place::Output { peer: None, part: None },
            // The output's parts are listed after the input's.
            _ if self.request.is_ragged() => {
                Place::Output { peer: None, part: Some(Part(size + part.0 % size)) }
            }
            _ => Place::Output { peer: None, part: Some(part) },
        }
    }
}
