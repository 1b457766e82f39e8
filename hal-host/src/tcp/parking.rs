//! Closing idle connections when the process runs short of descriptors.
//!
//! Either end may send a [`PARK`](Header::PARK) frame, and the other answers with its own. Neither writes more after
//! that, so each can close once it has both written and read one. The streams and the credits then go on where they
//! stopped, on a connection that is made when a request needs it.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use rustix::process::{Resource, getrlimit};

use super::header::Header;
use super::peer::Peer;

/// A connection is idle if it has had no request from one look to the next. This is the least time between looks.
pub(super) const LOOK_EVERY: Duration = Duration::from_millis(50);

static OPEN: AtomicUsize = AtomicUsize::new(0);

/// Counts a connection among those of the process.
pub(super) struct Counted(());

impl Counted {
    pub fn new() -> Self {
        OPEN.fetch_add(1, Ordering::Relaxed);
        Self(())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        OPEN.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Whether the process's connections take more than a quarter of the descriptors that it may have.
pub(super) fn is_due() -> bool {
    getrlimit(Resource::Nofile).current.is_some_and(|limit| OPEN.load(Ordering::Relaxed) as u64 > limit / 4)
}

/// How far a connection is in being parked.
#[derive(Default)]
pub(super) struct Parking {
    /// Whether this end's frame has been queued.
    pub has_asked: bool,
    /// Whether the peer's frame has been read, which is its last on this connection.
    pub has_heard: bool,
}

impl Peer {
    /// Queues this end's last frame on the connection, unless that has been done.
    pub fn park(&mut self) {
        if !std::mem::replace(&mut self.parking.has_asked, true) {
            self.outbound
                .push(Header { kind: Header::PARK, tag: 0, value: 0, read: self.inbound.read }, None);
        }
    }

    /// Whether the connection has carried its last frames.
    pub fn is_draining(&self) -> bool {
        self.parking.has_heard && self.outbound.is_held
    }

    /// Whether the other host has all that was sent, too. Until then the bytes depend on this host staying up.
    pub fn is_parked(&self) -> std::io::Result<bool> {
        let Some(socket) = self.socket.as_ref().filter(|_| self.is_draining()) else { return Ok(false) };
        let is_parked = !self.outbound.is_settling() && self.outbound.is_delivered(socket);
        if !is_parked {
            rustix::net::sockopt::socket_error(socket)??;
        }
        Ok(is_parked)
    }
}
