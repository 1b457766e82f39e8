//! Checks that ranks open their [lazy windows](super::LazyWindow) alike. Those are matched by order, so one that a rank opens
//! alone would shift all its later ones.
//!
//! Two rules catch that. A call to a peer waits until the peer has opened as many windows as this rank, and the two are then
//! *level*. And a window's *place*, the number of collectives that came before it, must be the same on both.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use weftline_hal_core::{Error, ErrorKind, Rank, Result};
use weftline_hal_support::clock::Moment;

use super::Windows;
use crate::messages::{Levelling, Query, WindowCount, WindowPlace, encode};
use crate::sync::lock;

/// How long a peer has for one answer, and so how long an abort may go unnoticed.
pub(super) const ANSWER_WAIT: Duration = Duration::from_secs(1);
/// The time between warnings of a peer that has yet to open its window.
const WARN_EVERY: Duration = Duration::from_secs(30);
/// A large odd number, which spreads a place over the digest of all places.
const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;
const RULE: &str = "for puts, signals and peers' addresses, all ranks must open the same windows between the same collectives";

#[derive(Default)]
pub(crate) struct LazyOrder {
    collectives: AtomicU64,
    /// The place of each window that this rank has opened, or failed to.
    places: Mutex<Vec<WindowPlace>>,
    /// The peers that have made calls to this rank, or to which it has.
    peers: Mutex<HashMap<Rank, Known>>,
}

/// What is known of a peer's windows.
#[derive(Clone, Copy, Default)]
struct Known {
    /// The number of windows at which the ranks were last found to be level.
    level: usize,
    /// How many it has said that it has opened.
    opened: usize,
}

impl LazyOrder {
    /// Only the thread that holds the communicator's turn may call this.
    #[inline]
    pub fn note_collectives(&self, count: usize) {
        self.collectives.store(self.collectives.load(Ordering::Relaxed) + count as u64, Ordering::Release);
    }

    fn collectives(&self) -> u64 {
        self.collectives.load(Ordering::Acquire)
    }

    pub(super) fn opened(&self) -> usize {
        lock(&self.places).len()
    }

    fn count(&self) -> Option<WindowCount> {
        let (collectives, places) = (self.collectives(), lock(&self.places));
        places.last().map(|&place| WindowCount { last: places.len() - 1, place, collectives })
    }

    /// Answers a peer that asks whether this rank has opened all that the peer has.
    pub fn compare(&self, peer: Rank, theirs: WindowCount) -> Levelling {
        let (collectives, places) = (self.collectives(), lock(&self.places));
        let opened = theirs.last.saturating_add(1);
        let is_level = match (places.get(theirs.last), places.get(opened)) {
            (None, _) if collectives > theirs.place.collectives => return Levelling::Differs(places.len()),
            (Some(&place), _) if place != theirs.place => return Levelling::Differs(theirs.last),
            (_, Some(next)) if next.collectives < theirs.collectives => return Levelling::Differs(opened),
            (place, _) => place.is_some(),
        };
        drop(places);
        self.learn(peer, Known { level: if is_level { opened } else { 0 }, opened });
        if is_level { Levelling::Level } else { Levelling::Behind(self.count()) }
    }

    fn learn(&self, peer: Rank, news: Known) {
        let mut peers = lock(&self.peers);
        let known = peers.entry(peer).or_default();
        *known = Known { level: known.level.max(news.level), opened: known.opened.max(news.opened) };
    }

    fn known(&self, peer: Rank) -> Known {
        lock(&self.peers).get(&peer).copied().unwrap_or_default()
    }
}

impl Windows {
    /// Counts a window, and tells the peers that may still wait for this rank's signals after it has left.
    pub(super) fn note_opened(&self) {
        let (collectives, mut places) = (self.order.collectives(), lock(&self.order.places));
        let history =
            places.last().map_or(0, |last| last.history).wrapping_mul(MIXER).wrapping_add(collectives);
        let count =
            WindowCount { last: places.len(), place: WindowPlace { collectives, history }, collectives };
        places.push(count.place);
        drop(places);
        let peers = Vec::from_iter(lock(&self.order.peers).keys().copied());
        if let (false, Ok(body)) = (peers.is_empty(), encode(&Query::Level(count))) {
            let has_failed = || self.health.check().is_err();
            self.health.bootstrap.directory().inquire_all(&peers, &body, ANSWER_WAIT, &has_failed);
        }
    }

    /// Waits until `peer` has opened as many windows as this rank.
    pub(super) fn level_with(&self, peer: Rank) -> Result<()> {
        let order = &self.order;
        let Some(count) = order.count().filter(|count| order.known(peer).level <= count.last) else {
            return Ok(());
        };
        self.keep_asking(peer, count.last, || {
            match Query::Level(count).ask(self.health.bootstrap.directory(), peer, ANSWER_WAIT) {
                Ok(Levelling::Level) => Ok(Some(())),
                Ok(Levelling::Behind(theirs)) => match theirs.map(|theirs| order.compare(peer, theirs)) {
                    Some(Levelling::Differs(index)) => Err(self.fail_as_unmatched(peer, index)),
                    _ => Ok(None),
                },
                Ok(Levelling::Differs(index)) => Err(self.fail_as_unmatched(peer, index)),
                // A peer that has left can still have sent the signal that this rank wants.
                Err(error) if error.kind() != ErrorKind::Timeout && order.known(peer).opened > count.last => {
                    Ok(Some(()))
                }
                Err(error) => Err(error),
            }
        })?;
        order.learn(peer, Known { level: count.last + 1, opened: count.last + 1 });
        Ok(())
    }

    fn fail_as_unmatched(&self, peer: Rank, index: usize) -> Error {
        let bootstrap = &self.health.bootstrap;
        let (me, other) = (bootstrap.rank(), bootstrap.describe(peer));
        let message = format!(
            "{me} and {other} differ on whether window {index}, or an earlier one, came before a collective"
        );
        self.health.fail(Error::new(ErrorKind::Mismatch, message).with_peer(peer).with_hint(RULE))
    }

    /// Repeats `ask`, which gives nothing until `peer` has opened its window with this index.
    pub(super) fn keep_asking<T>(
        &self,
        peer: Rank,
        index: usize,
        ask: impl Fn() -> Result<Option<T>>,
    ) -> Result<T> {
        let (health, bootstrap, start) = (&self.health, &self.health.bootstrap, Moment::now());
        let (mut heard, mut warned) = (start, start);
        let say = |state: &str| format!("{} {state} its window {index}", bootstrap.describe(peer));
        let fail = |kind, state| health.fail(Error::new(kind, say(state)).with_peer(peer).with_hint(RULE));
        loop {
            health.check()?;
            match ask() {
                Ok(Some(answer)) => return Ok(answer),
                Ok(None) => heard = Moment::now(),
                Err(error) if error.kind() == ErrorKind::Timeout => {}
                Err(error) if error.kind() == ErrorKind::PeerLost => {
                    return Err(fail(ErrorKind::PeerLost, "is gone, and has not shown"));
                }
                Err(error) => return Err(error),
            }
            if start.elapsed() > health.call_timeout || heard.elapsed() > bootstrap.timeout() {
                return Err(fail(ErrorKind::Timeout, "has not, within the timeout, opened"));
            }
            if warned.elapsed() > WARN_EVERY {
                warned = Moment::now();
                tracing::warn!("on {}: {}; {RULE}", bootstrap.rank(), say("has yet to open"));
            }
            std::thread::sleep((start.elapsed() / 4).min(Duration::from_millis(50)));
        }
    }
}
