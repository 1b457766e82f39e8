//! The wording of each way in which a communicator can fail. Calls are passed as [their names](call).

use std::time::Duration;

use weftline_hal_core::exec::handle::KernelCall;
use weftline_hal_core::exec::operands::BadData;
use weftline_hal_core::{Algorithm, Collective, Error, ErrorKind, Rank, Signature};

use crate::bootstrap::{Bootstrap, Fate};

/// The name of the call with this signature, which does not say whether it `is_send` or a receive.
pub(crate) fn call(signature: [u64; 3], is_send: Option<bool>) -> String {
    if let Some(call) = KernelCall::from_words(signature) {
        return call.to_string();
    }
    let Some(signature) = Signature::from_words(signature) else { return "an unknown call".into() };
    let direction = is_send.map_or("send or receive", |is_send| if is_send { "send" } else { "receive" });
    signature.to_string().replacen(Collective::SendRecv.name(), direction, 1)
}

pub(crate) fn overlap(ours: &str) -> Error {
    Error::new(ErrorKind::Busy, format!("{ours} overlapped another launch on the same communicator"))
        .with_hint("with graph mixing off, order each replay after the communicator's other work")
}

/// The refusal of a call, which is no failure.
#[cold]
pub(crate) fn suspended() -> Error {
    Error::invalid("the communicator is suspended").with_hint("have every rank resume it first")
}

pub(crate) fn replayed_while_suspended() -> Error {
    Error::invalid("a graph was replayed while the communicator was suspended")
        .with_hint("have every rank resume it before any replays")
}

pub(crate) fn peer_suspends(bootstrap: &Bootstrap, peer: Rank) -> Error {
    let message = format!(
        "{} is in a call that needs {}, which has called suspend",
        bootstrap.rank(),
        bootstrap.describe(peer)
    );
    Error::new(ErrorKind::Mismatch, message)
        .with_peer(peer)
        .with_hint("have all ranks suspend after the same calls")
}

/// For what a step has read from device memory, in a job of so many `ranks`.
pub(crate) fn bad_data(ours: &str, [what, first, second]: [u64; 3], ranks: usize) -> Error {
    let (signed, ranks) = (second.cast_signed(), ranks as u64);
    let message = match BadData::from_repr(what as usize) {
        Some(BadData::NoSuchExpert) => format!("token {first} chooses expert {signed}, which does not exist"),
        Some(BadData::TooManyRows) => {
            format!(
                "this rank's experts have at least {first} rows, but the buffer or max_rows allows {second}"
            )
        }
        Some(BadData::ExpertOverflows) => {
            format!("expert {first} has {second} rows, which is above rows_per_expert")
        }
        Some(BadData::OtherTokens) => format!("the output has {first} tokens, but the dispatch had {second}"),
        Some(BadData::NegativeCount) if first < ranks => {
            format!("the count for rank {first} is negative: {signed}")
        }
        Some(BadData::NegativeCount) => {
            format!("the count from rank {} is negative: {signed}", first - ranks)
        }
        Some(BadData::InputTooShort) => {
            format!("the counts add up to at least {first} elements, but the input has {second}")
        }
        Some(BadData::OutputTooShort) => {
            format!("the counts add up to at least {first} elements, but the output has {second}")
        }
        Some(BadData::OutOfTurn) => format!(
            "the halves that rank {first} has run on this handle do not alternate, as when graphs replay in another order \
             than they were captured in"
        ),
        _ => "a count in device memory is out of range".into(),
    };
    Error::invalid(message).during(ours)
}

pub(crate) fn withdrawn(bootstrap: &Bootstrap, peer: Option<Rank>, ours: &str) -> Error {
    let who = peer.map_or_else(|| "a rank of the multicast object".into(), |peer| bootstrap.describe(peer));
    let error = Error::new(ErrorKind::PeerLost, format!("{ours} needs {who}, which has given up the call"));
    peer.into_iter().fold(error, Error::with_peer).with_hint("look at that rank's output")
}

/// For a `get` whose peer, which is the signature's root, has closed the window.
pub(crate) fn closed_window(bootstrap: &Bootstrap, get: &Signature) -> Error {
    let message =
        format!("{get} needs {}, which has dropped or closed the window", bootstrap.describe(get.root));
    (Error::new(ErrorKind::PeerLost, message).with_peer(get.root))
        .with_hint("keep a window until its readers have signalled that they are done")
}

/// The error of a stalled call with this signature, if it is a get over a link. That waits only at a closed gate.
pub(crate) fn stalled_get(bootstrap: &Bootstrap, ours: [u64; 3]) -> Option<Error> {
    let is_linked_get =
        |call: &Signature| (call.collective, call.algorithm) == (Collective::Get, Algorithm::OneShot);
    Signature::from_words(ours).filter(is_linked_get).map(|get| closed_window(bootstrap, &get))
}

pub(crate) fn mismatch(bootstrap: &Bootstrap, peer: Rank, ours: &str, theirs: &str) -> Error {
    let (me, name) = (bootstrap.rank(), bootstrap.describe(peer));
    let error = if ours == theirs {
        let message = format!("{me} and {name} both called {ours}, but the calls do not match");
        let compared = match ours.split('(').next().and_then(|name| name.parse().ok()) {
            Some(Collective::AllReduceRmsNorm) => "epsilon, bias and scale, all or none have a residual",
            Some(Collective::Dispatch | Collective::Combine) => "handle",
            _ => "counts per rank",
        };
        Error::new(ErrorKind::Mismatch, message)
            .with_hint(format!("check that they give the same {compared}, and group the same collectives"))
    } else {
        Error::new(ErrorKind::Mismatch, format!("{me} called {ours}, but {name} called {theirs}"))
            .with_hint("ranks must make the same calls in the same order")
    };
    error.with_peer(peer)
}

pub(crate) fn lost(bootstrap: &Bootstrap, peer: Rank, fate: Fate, ours: &str) -> Error {
    if fate == Fate::Silent {
        return lost_while_idle(bootstrap, peer, fate).during(ours);
    }
    let peer_state =
        if fate.is_clean() { "has dropped the communicator" } else { "has exited or was killed" };
    let message = format!("{ours} needs {}, which {peer_state}", bootstrap.describe(peer));
    Error::new(ErrorKind::PeerLost, message).with_peer(peer).with_hint("look at that rank's output")
}

/// For a rank that was killed or is on a silent host, whether or not a call needs it.
pub(crate) fn lost_while_idle(bootstrap: &Bootstrap, peer: Rank, fate: Fate) -> Error {
    let who = bootstrap.describe(peer);
    let (message, hint) = match fate {
        Fate::Silent => (
            format!("{who} is lost: its host has been silent for {:?}", bootstrap.silence()),
            "if such an outage is no fault, raise WEFTLINE_SILENCE",
        ),
        _ => (format!("{who} has been killed or has crashed"), "look at that rank's output"),
    };
    Error::new(ErrorKind::PeerLost, message).with_peer(peer).with_hint(hint)
}

/// Why a rank on this one's GPU may be late although it has made its call. One communicator's calls can fill the GPU.
pub(crate) const CROWDED: &str = "it shares this GPU, where other communicators' calls may leave it no room unless \
                                  WEFTLINE_MAX_WORKERS is lowered";

/// `own_limit` is the call's own timeout, if it has one.
pub(crate) fn overdue(
    ours: &str,
    (own_limit, timeout): (Option<Duration>, Duration),
    peer: Option<Rank>,
    awaited: &str,
) -> Error {
    let setting = if own_limit.is_some() { "the operation's timeout" } else { "WEFTLINE_TIMEOUT" };
    let error = Error::new(
        ErrorKind::Timeout,
        format!("{ours} waited {:?} for {awaited}", own_limit.unwrap_or(timeout)),
    );
    peer.into_iter().fold(error.with_hint(format!("if that is no fault, raise {setting}")), Error::with_peer)
}

pub(crate) fn busy() -> Error {
    Error::new(ErrorKind::Busy, "another thread is in a call on this communicator")
        .with_hint("issue calls that must overlap as a group")
}

pub(crate) fn aborted() -> Error {
    Error::new(ErrorKind::Aborted, "the communicator was aborted")
}
