//! An endpoint that spreads a rank's messages over one endpoint for each of its NICs.
//!
//! A message travels whole, on the rail that has so far carried the fewest bytes of its *stream*: the messages from
//! one rank to another with one tag. Both ends keep that count, so they choose the same rail without a word about it.
//! This needs each receive from a named rank to be as long as its message. The choice depends only on earlier
//! messages, so the first message of another length still meets its receive, and the proxy reports the mismatch.

use std::ptr::NonNull;
use std::time::Duration;

use rustc_hash::FxHashMap;
use weftline_hal_core::exec::Keep;
use weftline_hal_core::net::{Completion, Endpoint, Loan, Request};
use weftline_hal_core::plan::Direction;
use weftline_hal_core::{Address, Bytes, Error, Rank, Result};
use weftline_hal_support::nics::MOST_RAILS;
use weftline_hal_support::wait::Backoff;

use crate::digest::digest;
use crate::geometry::ONE_SIDED_TAG;

/// The endpoint on one NIC.
pub(super) struct Rail {
    pub endpoint: Box<dyn Endpoint>,
    /// The NIC's name, if the rank has several.
    nic: Option<String>,
    /// The requests that have not completed.
    pending: usize,
}

impl Rail {
    pub fn new(endpoint: Box<dyn Endpoint>, nic: Option<String>) -> Self {
        Self { endpoint, nic, pending: 0 }
    }

    /// Runs `work` on the endpoint, and names the NIC in its error.
    pub fn call<T>(&mut self, work: impl FnOnce(&mut dyn Endpoint) -> Result<T>) -> Result<T> {
        work(&mut *self.endpoint).map_err(|error| blame(self.nic.as_deref(), error))
    }
}

/// Says in `error` which NIC it is about, if that is known.
pub(super) fn blame(nic: Option<&str>, error: Error) -> Error {
    nic.into_iter().fold(error, |error, nic| error.during(format_args!("using the NIC {nic}")))
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Stream {
    from: Rank,
    to: Rank,
    tag: u32,
    is_receive: bool,
}

pub(super) struct Striped {
    /// From 1 to [`MOST_RAILS`].
    pub rails: Vec<Rail>,
    rank: Rank,
    /// The bytes that each rail has carried of each stream.
    loads: FxHashMap<Stream, [u64; MOST_RAILS]>,
    /// The rail on which the last wait slept.
    last_waited: usize,
    backoff: Backoff,
}

impl Striped {
    pub fn new(rank: Rank, rails: Vec<Rail>) -> Self {
        Self { rails, rank, loads: FxHashMap::default(), last_waited: 0, backoff: Backoff::default() }
    }

    /// This endpoint, or the only rail's own.
    pub fn into_endpoint(mut self) -> Box<dyn Endpoint> {
        if self.rails.len() == 1 { self.rails.remove(0).endpoint } else { Box::new(self) }
    }

    /// The rail for the next message of `stream`.
    fn choose(&mut self, stream: Stream, size: Bytes) -> usize {
        // A receive from any rank can wait on only one rail.
        if stream.tag == ONE_SIDED_TAG {
            return 0;
        }
        // Streams start on different rails, so that a call with one message in each still uses them all.
        let count = self.rails.len();
        let first = (digest([stream.from.0, stream.to.0, stream.tag].map(u64::from)) % count as u64) as usize;
        let loads = self.loads.entry(stream).or_default();
        let rail = (first..count).chain(0..first).min_by_key(|&rail| loads[rail]).unwrap_or(0);
        loads[rail] += size.0 as u64;
        rail
    }

    fn start(&mut self, rail: usize, work: impl FnOnce(&mut dyn Endpoint) -> Result<()>) -> Result<()> {
        self.backoff.reset();
        self.rails[rail].call(work)?;
        self.rails[rail].pending += 1;
        Ok(())
    }
}

#[deny(clippy::missing_trait_methods)]
impl Endpoint for Striped {
    fn address(&self) -> Vec<u8> {
        let addresses = Vec::from_iter(self.rails.iter().map(|rail| rail.endpoint.address()));
        postcard::to_stdvec(&addresses).expect("bytes always serialise")
    }

    fn set_peers(&mut self, addresses: &[Vec<u8>]) -> Result<()> {
        let mut by_rail = vec![Vec::new(); self.rails.len()];
        for (address, peer) in addresses.iter().zip((0..).map(Rank)) {
            let parts = postcard::from_bytes::<Vec<Vec<u8>>>(address).unwrap_or_default();
            if parts.len() != by_rail.len() {
                let message = format!("{peer} has {} network addresses, not {}", parts.len(), by_rail.len());
                return Err(Error::invalid(message).with_peer(peer));
            }
            by_rail.iter_mut().zip(parts).for_each(|(rail, part)| rail.push(part));
        }
        let mut rails = self.rails.iter_mut().zip(by_rail);
        rails.try_for_each(|(rail, addresses)| rail.call(|endpoint| endpoint.set_peers(&addresses)))
    }

    unsafe fn register(&mut self, data: NonNull<u8>, size: Bytes, owner: Keep) -> Result<()> {
        // SAFETY: the caller's promise.
        let register = |endpoint: &mut dyn Endpoint| unsafe { endpoint.register(data, size, owner.clone()) };
        self.rails.iter_mut().try_for_each(|rail| rail.call(register))
    }

    unsafe fn add_source(&mut self, address: Address, size: Bytes) -> Result<()> {
        // SAFETY: the caller's promise.
        let add = |endpoint: &mut dyn Endpoint| unsafe { endpoint.add_source(address, size) };
        let outcome = self.rails.iter_mut().try_for_each(|rail| rail.call(add));
        outcome.inspect_err(|_| self.remove_source(address))
    }

    fn remove_source(&mut self, address: Address) {
        self.rails.iter_mut().for_each(|rail| rail.endpoint.remove_source(address));
    }

    unsafe fn send(&mut self, to: Rank, request: Request) -> Result<()> {
        let stream = Stream { from: self.rank, to, tag: request.tag, is_receive: false };
        let rail = self.choose(stream, request.size);
        // SAFETY: the caller's promise.
        self.start(rail, |endpoint| unsafe { endpoint.send(to, request) })
    }

    unsafe fn receive(&mut self, from: Option<Rank>, request: Request) -> Result<()> {
        let (to, tag) = (self.rank, request.tag);
        let rail =
            from.map_or(0, |from| self.choose(Stream { from, to, tag, is_receive: true }, request.size));
        // SAFETY: the caller's promise.
        self.start(rail, |endpoint| unsafe { endpoint.receive(from, request) })
    }

    fn takes_loans(&self) -> bool {
        self.rails.iter().all(|rail| rail.endpoint.takes_loans())
    }

    unsafe fn lend(&mut self, direction: Direction, peer: Rank, request: Request, loan: Loan) -> Result<()> {
        let is_receive = direction == Direction::Receive;
        let (from, to) = if is_receive { (peer, self.rank) } else { (self.rank, peer) };
        let rail = self
            .choose(Stream { from, to, tag: request.tag, is_receive }, Bytes(request.size.0 + loan.size.0));
        // SAFETY: the caller's promise.
        self.start(rail, |endpoint| unsafe { endpoint.lend(direction, peer, request, loan) })
    }

    fn poll(&mut self, finished: &mut Vec<Completion>) -> Result<()> {
        let (known, mut outcome) = (finished.len(), Ok(()));
        for rail in &mut self.rails {
            let before = finished.len();
            outcome = outcome.and(rail.call(|endpoint| endpoint.poll(finished)));
            rail.pending = rail.pending.saturating_sub(finished.len() - before);
        }
        if finished.len() == known {
            return outcome;
        }
        // What has finished may be all that the caller wanted. A rail's error is final, so a later poll reports it.
        self.backoff.reset();
        Ok(())
    }

    /// A thread can sleep on only one rail, so this sleeps briefly, on each rail that has requests in turn.
    fn wait(&mut self, limit: Duration) {
        let mut following = (self.last_waited + 1..self.rails.len()).chain(0..=self.last_waited);
        self.last_waited = following.find(|&rail| self.rails[rail].pending > 0).unwrap_or(0);
        self.rails[self.last_waited].endpoint.wait(self.backoff.pause().min(limit));
    }
}
