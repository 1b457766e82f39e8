//! The endpoint: checks requests, and hands them to their peers.

use std::ptr::NonNull;
use std::time::Duration;

use weftline_hal_core::exec::Keep;
use weftline_hal_core::net::{Completion, Endpoint, EndpointOptions, Loan, Request};
use weftline_hal_core::plan::Direction;
use weftline_hal_core::{Bytes, Error, Rank, Result};

use super::address::Address;
use super::message::Message;
use super::reactor::Reactor;

pub(super) struct TcpEndpoint {
    rank: Rank,
    size: usize,
    reactor: Reactor,
}

impl TcpEndpoint {
    pub fn open(options: &EndpointOptions) -> Result<Self> {
        let EndpointOptions { rank, size, local_address, .. } = *options;
        if rank.index() >= size {
            return Err(Error::invalid(format!("{rank} is out of range for {size} ranks")));
        }
        if local_address.is_unspecified() {
            return Err(Error::invalid(format!("other ranks cannot connect to {local_address}")));
        }
        Ok(Self { rank, size, reactor: Reactor::new(options)? })
    }

    fn check(&self, peer: Option<Rank>, request: Request, loan: Option<Loan>) -> Result<Message> {
        let size = Bytes(request.size.0.saturating_add(loan.map_or(0, |loan| loan.size.0)));
        Request { size, ..request }
            .check(peer, self.reactor.connector.addresses.len())
            .map_err(|error| error.on_rank(self.rank))?;
        self.reactor.failure.clone().map_or(Ok(Message::new(request, loan)), Err)
    }

    fn start_send(&mut self, to: Rank, request: Request, loan: Option<Loan>) -> Result<()> {
        let message = self.check(Some(to), request, loan)?;
        // The connection to this very rank has two ends, and the sending one comes after all ranks.
        let slot = if to == self.rank { self.size } else { to.index() };
        self.reactor.peer(slot)?.0.send(message);
        self.reactor.note_send(slot);
        Ok(())
    }

    fn start_receive(&mut self, from: Option<Rank>, request: Request, loan: Option<Loan>) -> Result<()> {
        let message = self.check(from, request, loan)?;
        let number = message.tag;
        let tag = self.reactor.context.tags.entry(number).or_default();
        if *tag.is_directed.get_or_insert(from.is_some()) != from.is_some() {
            return Err(Error::invalid(format!("tag {number} is received both from one rank and from any")));
        }
        if from.is_some() {
            tag.senders.clear();
        }
        match from.or_else(|| self.reactor.next_sender(number)) {
            Some(from) => {
                let (peer, context) = self.reactor.peer(from.index())?;
                peer.receive(message, &mut context.finished);
                self.reactor.note_request(from.index());
            }
            None => self.reactor.context.tags.entry(number).or_default().receives.push_back(message),
        }
        Ok(())
    }
}

impl Endpoint for TcpEndpoint {
    fn address(&self) -> Vec<u8> {
        self.reactor.connector.address.to_string().into_bytes()
    }

    fn set_peers(&mut self, addresses: &[Vec<u8>]) -> Result<()> {
        if addresses.len() != self.size {
            return Err(Error::invalid(format!("{} addresses for {} ranks", addresses.len(), self.size)));
        }
        let parse = |(bytes, rank): (&Vec<u8>, u32)| {
            Address::parse(bytes).ok_or_else(|| {
                Error::invalid(format!("rank {rank} has no TCP address")).with_peer(Rank(rank))
            })
        };
        self.reactor.connector.addresses = addresses.iter().zip(0..).map(parse).collect::<Result<_>>()?;
        Ok(())
    }

    unsafe fn register(&mut self, _data: NonNull<u8>, _size: Bytes, _owner: Keep) -> Result<()> {
        // Sockets take any memory.
        Ok(())
    }

    unsafe fn send(&mut self, to: Rank, request: Request) -> Result<()> {
        self.start_send(to, request, None)
    }

    unsafe fn receive(&mut self, from: Option<Rank>, request: Request) -> Result<()> {
        self.start_receive(from, request, None)
    }

    fn takes_loans(&self) -> bool {
        true
    }

    unsafe fn lend(&mut self, direction: Direction, peer: Rank, request: Request, loan: Loan) -> Result<()> {
        match direction {
            Direction::Send => self.start_send(peer, request, Some(loan)),
            Direction::Receive => self.start_receive(Some(peer), request, Some(loan)),
        }
    }

    fn poll(&mut self, finished: &mut Vec<Completion>) -> Result<()> {
        self.reactor.turn();
        let done = &mut self.reactor.context.finished;
        // What finished before a failure is reported first: it may be all that the caller wanted.
        let failure = self.reactor.failure.as_ref().filter(|_| done.is_empty());
        finished.append(done);
        failure.cloned().map_or(Ok(()), Err)
    }

    fn wait(&mut self, limit: Duration) {
        self.reactor.wait(limit);
    }
}
