//! From the ranks that arrive to the list that all get.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, SocketAddr};

use weftline_hal_core::{Error, ErrorKind, Rank, Result};

use crate::bootstrap::message::{Arrival, MAX_RANKS};
use crate::bootstrap::peer::{Name, Peer};

/// Checks a rank's claims, and compares them with those of the ranks that have `arrived` for the same communicator.
pub(super) fn check(new: &Arrival, arrived: Option<&BTreeMap<Rank, Arrival>>) -> Result<()> {
    if let Some(failure) = &new.failure {
        return Err(failure.clone().on_rank(new.rank).with_peer(failure.peer().unwrap_or(new.rank)));
    }
    let who = new.peer.describe(new.rank);
    if new.size > MAX_RANKS || new.rank.index() >= new.size {
        return Err(
            Error::invalid(format!("{who} is out of range for {} ranks", new.size)).with_peer(new.rank)
        );
    }
    let Some(arrived) = arrived else { return Ok(()) };
    if let Some(other) = arrived.values().next().filter(|other| other.size != new.size) {
        let other_who = other.peer.describe(other.rank);
        let message = format!("{who} expects {} ranks, but {other_who} expects {}", new.size, other.size);
        return Err(Error::new(ErrorKind::Mismatch, message).with_peer(new.rank));
    }
    // A rank whose connection broke before it had the answer comes again with the same token.
    if let Some(Arrival { peer: first, .. }) =
        arrived.get(&new.rank).filter(|first| first.peer.token != new.peer.token)
    {
        let message = format!(
            "{} was claimed twice: by pid {} on host {}, and by pid {} on host {}",
            new.rank, first.pid, first.host_name, new.peer.pid, new.peer.host_name
        );
        return Err(Error::invalid(message).with_peer(new.rank).with_hint("give each its own rank"));
    }
    Ok(())
}

/// Numbers the hosts. The ranks on the root's own `network` have not crossed a network to arrive, so they learn here
/// which of their addresses is best: the `outward` one, at which another host has reached the root.
pub(super) fn of(arrived: &BTreeMap<Rank, Arrival>, network: Name, outward: Option<IpAddr>) -> Vec<Peer> {
    let (mut hosts, is_spread) =
        (HashMap::new(), arrived.values().any(|arrival| arrival.peer.network != network));
    let entry = |Arrival { peer, is_everywhere, .. }: &Arrival| {
        let (mut peer, next) = (peer.clone(), hosts.len() as u32);
        peer.host = *hosts.entry(peer.network).or_insert(next);
        if *is_everywhere
            && is_spread
            && let Some(port) = peer.addresses.first().map(SocketAddr::port)
        {
            if let Some(ip) = outward.filter(|_| peer.network == network) {
                peer.addresses.retain(|address| address.ip() != ip);
                peer.addresses.insert(0, (ip, port).into());
            }
            peer.addresses.sort_by_key(|address| address.ip().is_loopback());
        }
        peer
    };
    arrived.values().map(entry).collect()
}
