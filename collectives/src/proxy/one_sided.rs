//! Puts, signals and gets that arrive over the network. The proxy writes and reads the window itself, so the target's
//! own code takes no part.
//!
//! A message is a stamp and then data. The signature's digest is the window's number and its count the
//! put's offset or the signal's index; the sequence is the chunk's position in the put. Gets and lists travel as
//! [parcels](super::parcel) instead.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use weftline_hal_core::exec::Keep;
use weftline_hal_core::exec::queue::Stamp;
use weftline_hal_core::memory::Memory;
use weftline_hal_core::{Address, Bytes, Collective, Error, Rank, Result, Signature};

use super::parcel::{self, Manifests, PARCELLED, Run};
use super::responder::{Responder, Wanted};
use crate::night_watch::Nudge;
use crate::sync::lock;

/// Room for the longest one-sided message.
pub(super) const INBOX_SIZE: Bytes = Bytes::kib(256 + 4);

/// A window, as the proxy sees it.
pub(crate) struct Target {
    pub data: Address,
    pub size: Bytes,
    /// For each of the window's signals, one word per rank: how many have come from it.
    pub arrivals: Vec<Address>,
    /// Keeps the window's data and counters alive.
    pub _keep: Keep,
    pub tallies: Mutex<HashMap<(Rank, usize), Tally>>,
    /// Whether puts are dropped and gets refused. The lock is held during either, so that closing waits for it.
    pub is_closed: Mutex<bool>,
}

/// The signals from one rank on the network.
#[derive(Default)]
pub(crate) struct Tally {
    arrived: u64,
    awaited: u64,
    /// The last wait's signature.
    wait: [u64; 3],
}

impl Target {
    fn holds(&self, runs: &[Run]) -> bool {
        runs.iter().all(|&[offset, size]| offset.saturating_add(size) <= self.size.0 as u64)
    }

    /// Notes a wait for the signal `index` of `peer`, so that it can be ended if the peer is lost.
    pub fn expect(&self, peer: Rank, index: usize, wait: &Signature) {
        let mut tallies = lock(&self.tallies);
        let tally = tallies.entry((peer, index)).or_default();
        (tally.awaited, tally.wait) = (tally.awaited + 1, wait.to_words());
    }
}

/// A communicator's windows, by number.
#[derive(Default)]
pub(crate) struct Targets {
    windows: Mutex<HashMap<u64, Weak<Target>>>,
    /// Tells an idle proxy that puts may now come.
    pub(super) nudge: OnceLock<Nudge>,
    /// This rank's own calls that travel as parcels.
    pub manifests: Manifests,
}

impl Targets {
    pub fn add(&self, number: u64, target: &Arc<Target>) {
        let mut targets = lock(&self.windows);
        targets.retain(|_, target| target.strong_count() > 0);
        targets.insert(number, Arc::downgrade(target));
        self.nudge.get().inspect(|nudge| nudge.send());
    }

    /// Whether a window was ever added. The map tells, because its newest entry stays even when that window is gone.
    pub fn has_had_any(&self) -> bool {
        !lock(&self.windows).is_empty()
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.windows).values().all(|target| target.strong_count() == 0)
    }

    /// The ranks from which a signal is outstanding, each with the wait's signature.
    pub fn awaited(&self) -> Vec<(Rank, [u64; 3])> {
        let targets: Vec<Arc<Target>> = lock(&self.windows).values().filter_map(Weak::upgrade).collect();
        let mut awaited = Vec::new();
        for target in targets {
            let tallies = lock(&target.tallies);
            awaited.extend(
                tallies.iter().filter(|(_, t)| t.awaited > t.arrived).map(|(&(peer, _), t)| (peer, t.wait)),
            );
        }
        awaited
    }

    fn find(&self, number: u64) -> Option<Arc<Target>> {
        lock(&self.windows).get(&number).and_then(Weak::upgrade)
    }

    /// Reads the `runs` of a window that `peer` wants into a parcel's `data`, and says whether the window is open.
    pub(super) fn read(
        &self,
        memory: &dyn Memory,
        peer: Rank,
        window: u64,
        runs: &[Run],
        data: &mut [u8],
    ) -> Result<bool> {
        let Some(target) = self.find(window) else { return Ok(false) };
        if !target.holds(runs) {
            return Err(malformed(peer));
        }
        let is_closed = lock(&target.is_closed);
        for (offset, place) in parcel::places(runs).filter(|_| !*is_closed) {
            // SAFETY: the range lies in the window, which is open.
            unsafe { memory.read(target.data + offset, &mut data[place]) }?;
        }
        Ok(!*is_closed)
    }

    /// Writes a put into its window, counts a signal, or hands a get to the `responder`.
    pub(super) fn deliver(
        &self,
        memory: &dyn Memory,
        from: Rank,
        message: &[u8],
        responder: &mut Responder,
    ) -> Result<()> {
        let malformed = || malformed(from);
        let (stamp, data) = message.split_at_checked(size_of::<Stamp>()).ok_or_else(malformed)?;
        let [kinds, count, digest, position]: [u64; 4] = bytemuck::pod_read_unaligned(stamp);
        let call = Signature::from_words([kinds, count, digest]).ok_or_else(malformed)?;
        if call.collective == Collective::Get {
            let (_, runs) = parcel::open(&call, data).ok_or_else(malformed)?;
            responder.take(Wanted { by: from, call, runs });
            return Ok(());
        }
        // Dropping a window is local, so peers may still write to one that is gone.
        let Some(target) = self.find(call.digest) else { return Ok(()) };

        if call.collective == Collective::Signal {
            let mut tallies = lock(&target.tallies);
            let arrivals = *target.arrivals.get(call.count.0).ok_or_else(malformed)?;
            let tally = tallies.entry((from, call.count.0)).or_default();
            tally.arrived += 1;
            // SAFETY: the target holds a word for every rank.
            return unsafe { memory.write(arrivals + Bytes(8 * from.index()), &tally.arrived.to_ne_bytes()) };
        }
        let (parcel, whole);
        let (data, runs) = if call.algorithm == PARCELLED {
            parcel = parcel::open(&call, data).filter(|(data, runs)| data.len() == parcel::data_size(runs));
            parcel.as_ref().map(|(data, runs)| (*data, &runs[..])).ok_or_else(malformed)?
        } else {
            let first = (call.count.0 as u64).saturating_add(position);
            whole = [[first.saturating_mul(call.data_type.size().0 as u64), data.len() as u64]];
            (data, &whole[..])
        };
        if !target.holds(runs) {
            return Err(malformed());
        }
        let is_closed = lock(&target.is_closed);
        parcel::places(runs).filter(|_| !*is_closed).try_for_each(|(offset, place)| {
            // SAFETY: the range lies in the window, which is open, and is never lent out as a Rust reference.
            unsafe { memory.write(target.data + offset, &data[place]) }
        })
    }
}

fn malformed(from: Rank) -> Error {
    Error::invalid(format!("{from} sent a one-sided message that fits no window")).with_peer(from)
}
