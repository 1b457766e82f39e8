//! The words for each way in which a communicator can fail.

use std::time::Duration;

use weftline_hal_core::exec::status::{Cause, Fault};
use weftline_hal_core::{Error, ErrorKind, Rank, Signature};

use crate::hub::Hub;
use crate::watch::Verdict;

pub(crate) fn call(words: [u64; 3]) -> String {
    Signature::from_words(words).map_or_else(|| "an unknown call".into(), |signature| signature.to_string())
}

pub(crate) fn of_fault(hub: &Hub, fault: &Fault) -> Error {
    match (fault.cause, hub.awaited(fault.peer, fault.ours)) {
        (Cause::Mismatch, Some(peer)) => mismatch(hub, peer, fault.ours, fault.theirs),
        (Cause::PeerGone, Some(peer)) => lost(hub, peer, fault.ours),
        (Cause::Overlap, _) => {
            let message = format!("{} overlapped another launch on the same communicator", call(fault.ours));
            Error::new(ErrorKind::Busy, message)
                .with_hint("with graph mixing off, order each replay after the communicator's other work")
        }
        (Cause::Withdrawn, peer) => {
            let who = peer
                .map_or_else(|| "a rank of the multicast object".into(), |peer| hub.control.describe(peer));
            let error = Error::new(
                ErrorKind::PeerLost,
                format!("{} needs {who}, which has given up the call", call(fault.ours)),
            );
            peer.into_iter().fold(error, Error::with_peer).with_hint("look at that rank's output")
        }
        (_, peer) => timeout(hub, peer, fault.ours),
    }
}

pub(crate) fn mismatch(hub: &Hub, peer: Rank, ours: [u64; 3], theirs: [u64; 3]) -> Error {
    let (ours, theirs, name) = (call(ours), call(theirs), hub.control.describe(peer));
    let error = if ours == theirs {
        let message = format!("{} and {name} both called {ours}, but the calls do not match", hub.rank);
        Error::new(ErrorKind::Mismatch, message)
            .with_hint("check that they give the same counts per rank, and group the same collectives")
    } else {
        Error::new(ErrorKind::Mismatch, format!("{} called {ours}, but {name} called {theirs}", hub.rank))
            .with_hint("ranks must make the same calls in the same order")
    };
    error.with_peer(peer)
}

pub(crate) fn lost(hub: &Hub, peer: Rank, ours: [u64; 3]) -> Error {
    let clean = hub.departure(peer).is_some_and(|departure| departure.clean);
    let fate = if clean { "has dropped the communicator" } else { "has exited or was killed" };
    let message = format!("{} needs {}, which {fate}", call(ours), hub.control.describe(peer));
    Error::new(ErrorKind::PeerLost, message).with_peer(peer).with_hint("look at that rank's output")
}

pub(crate) fn timeout(hub: &Hub, peer: Option<Rank>, ours: [u64; 3]) -> Error {
    let (peer, awaited) = match hub.watch.verdict() {
        Some(Verdict { culprit, words, .. }) => (Some(culprit), words),
        None => (peer, peer.map_or_else(|| "the network".into(), |peer| hub.control.describe(peer))),
    };
    overdue(ours, hub.timeout, peer, &awaited)
}

pub(crate) fn overdue(ours: [u64; 3], waited: Duration, peer: Option<Rank>, awaited: &str) -> Error {
    let error = Error::new(ErrorKind::Timeout, format!("{} waited {waited:?} for {awaited}", call(ours)))
        .with_hint("if that is no fault, raise WEFTLINE_TIMEOUT");
    peer.into_iter().fold(error, Error::with_peer)
}

pub(crate) fn aborted() -> Error {
    Error::new(ErrorKind::Aborted, "the communicator was aborted")
}
