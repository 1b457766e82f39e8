//! Who and where each rank is, and what has become of it.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use weftline_hal_core::Rank;
use weftline_hal_support::{auth, sockets};

/// Tells one thing of a kind from all others on any host.
pub(crate) type Name = [u8; 16];

/// One rank and its process.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Peer {
    /// The host's number, counted from 0 in rank order. Two ranks have the same number if they share a kernel boot
    /// and a network namespace, so that abstract Unix sockets join them.
    pub host: u32,
    pub host_name: String,
    pub pid: u32,
    /// Identifies the kernel boot, which all containers of a machine share.
    pub machine: Name,
    /// The number with which the rank was started, before any split, shrink or growth.
    pub original_rank: Rank,
    /// Whether the rank comes from an earlier communicator.
    pub is_veteran: bool,
    /// Identifies the process's [node](super::node), and names its Unix socket.
    pub node: Name,
    /// What a caller must know to be let in by the node.
    pub(super) key: [u8; 16],
    /// Tells the rank from the node's others.
    pub(super) token: u64,
    /// Where the node may be reached over TCP, best first.
    pub(super) addresses: Vec<SocketAddr>,
    /// Identifies the kernel boot and the network namespace, from which the root works out `host`.
    pub(super) network: Name,
    /// Identifies the pid namespace. Ranks with the same one can watch each other's processes.
    pub(super) pid_space: Option<Name>,
}

impl Peer {
    /// The calling process, with no way to reach it yet. The bootstrap root fills in `host`.
    pub(super) fn this(original_rank: Rank) -> Self {
        let host_name = rustix::system::uname().nodename().to_string_lossy().into_owned();
        // Without /proc, the host's name is the best evidence left.
        let boot =
            std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| host_name.clone());
        let namespace = |kind| sockets::namespace(kind).map(|file| digest(&format!("{boot} {file:?}")));
        Self {
            host: 0,
            pid: std::process::id(),
            machine: digest(&boot),
            original_rank,
            is_veteran: false,
            node: Name::default(),
            key: [0; 16],
            token: 0,
            addresses: Vec::new(),
            network: namespace("net").unwrap_or_else(|| digest(&boot)),
            pid_space: namespace("pid"),
            host_name,
        }
    }

    pub(super) fn describe(&self, rank: Rank) -> String {
        format!("{rank} (host {}, pid {})", self.host_name, self.pid)
    }
}

/// How a rank has gone from a communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Fate {
    /// It has dropped the communicator.
    Left,
    /// It has dropped the communicator, and may go on with an earlier or a smaller one.
    Withdrew,
    /// It has dropped the communicator after a shrink, and goes on without the ranks that were left out.
    MovedOn,
    /// Its process has ended, by `exit` or in a way that nobody saw.
    Exited,
    /// Its process has ended without `exit`, as by a signal.
    Killed,
    /// Its host has been out of contact for too long. It may well be alive.
    Silent,
}

impl Fate {
    /// Whether the rank said goodbye.
    pub fn is_clean(self) -> bool {
        matches!(self, Self::Left | Self::Withdrew | Self::MovedOn)
    }

    /// Whether the rank is sure to be part of no job that comes from this communicator.
    pub fn is_final(self) -> bool {
        matches!(self, Self::Left | Self::Exited | Self::Killed)
    }
}

fn digest(text: &str) -> Name {
    let digest = auth::derive(b"host", text.as_bytes());
    std::array::from_fn(|i| digest[i])
}

/// Names a rank as fully as `peers` allows.
pub(super) fn describe(peers: &[Peer], rank: Rank) -> String {
    peers.get(rank.index()).map_or_else(|| rank.to_string(), |peer| peer.describe(rank))
}

/// Names the first few of `ranks`, and counts the rest.
pub(super) fn describe_all(peers: &[Peer], ranks: &[Rank]) -> String {
    const SHOWN: usize = 8;
    let names: Vec<_> = ranks.iter().take(SHOWN).map(|&rank| describe(peers, rank)).collect();
    match ranks.len() - names.len() {
        0 => names.join(", "),
        more => format!("{} and {more} more", names.join(", ")),
    }
}
