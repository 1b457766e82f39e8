//! Puts and signals that arrive over the network. The proxy writes them into the window itself, so the target's own
//! code takes no part.
//!
//! A message is a stamp and then data. The signature's digest is the window's number and its count the
//! put's offset; the sequence is the chunk's position in the put.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use weftline_hal_core::exec::Keep;
use weftline_hal_core::exec::queue::Stamp;
use weftline_hal_core::memory::Memory;
use weftline_hal_core::{Address, Bytes, Collective, Count, Error, Rank, Result, Signature};

use crate::night_watch::Nudge;
use crate::sync::lock;

/// Room for the longest one-sided message.
pub(super) const INBOX_SIZE: Bytes = Bytes::kib(256 + 4);

/// A window, as the proxy sees it.
pub(crate) struct Target {
    pub data: Address,
    pub size: Bytes,
    /// One word per rank: the number of signals that have come from it.
    pub arrivals: Address,
    /// Keeps the window's data and counters alive.
    pub _keep: Keep,
    pub tallies: Mutex<HashMap<Rank, Tally>>,
    /// Whether puts are dropped. The lock is held while a put is written, so that closing waits for that put.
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
    /// Notes a wait for `peer`, so that it can be ended if the peer is lost.
    pub fn expect(&self, peer: Rank, wait: &Signature) {
        let mut tallies = lock(&self.tallies);
        let tally = tallies.entry(peer).or_default();
        (tally.awaited, tally.wait) = (tally.awaited + 1, wait.to_words());
    }
}

/// A communicator's windows, by number.
#[derive(Default)]
pub(crate) struct Targets {
    windows: Mutex<HashMap<u64, Weak<Target>>>,
    /// Tells an idle proxy that puts may now come.
    pub(super) nudge: OnceLock<Nudge>,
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
                tallies.iter().filter(|(_, t)| t.awaited > t.arrived).map(|(&peer, t)| (peer, t.wait)),
            );
        }
        awaited
    }

    /// Writes a put into its window, or counts a signal.
    pub fn deliver(&self, memory: &dyn Memory, from: Rank, message: &[u8]) -> Result<()> {
        let malformed =
            || Error::invalid(format!("{from} sent a one-sided message that fits no window")).with_peer(from);
        let (stamp, data) = message.split_at_checked(size_of::<Stamp>()).ok_or_else(malformed)?;
        let [kinds, count, digest, position]: [u64; 4] = bytemuck::pod_read_unaligned(stamp);
        let call = Signature::from_words([kinds, count, digest]).ok_or_else(malformed)?;
        let target = lock(&self.windows).get(&call.digest).and_then(Weak::upgrade);
        // Dropping a window is local, so peers may still write to one that is gone.
        let Some(target) = target else { return Ok(()) };

        if call.collective == Collective::Signal {
            let mut tallies = lock(&target.tallies);
            let tally = tallies.entry(from).or_default();
            tally.arrived += 1;
            // SAFETY: the target holds a word for every rank.
            return unsafe {
                memory.write(target.arrivals + Bytes(8 * from.index()), &tally.arrived.to_ne_bytes())
            };
        }
        let elements = target.size.0 / call.data_type.size().0;
        let first = call.count.0.checked_add(position as usize).filter(|&first| first <= elements);
        let offset = Count(first.ok_or_else(malformed)?).bytes(call.data_type);
        if data.len() > target.size.0 - offset.0 {
            return Err(malformed());
        }
        let is_closed = lock(&target.is_closed);
        // SAFETY: the range lies in the window, which is open, and is never lent out as a Rust reference.
        if *is_closed { Ok(()) } else { unsafe { memory.write(target.data + offset, data) } }
    }
}
