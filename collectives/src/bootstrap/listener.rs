//! Accepts and authenticates connections, within bounds that keep outsiders from using up descriptors or time.

use std::io::ErrorKind;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd};
use rustix::io::Errno;
use weftline_hal_support::auth::{Handshake, Role};
use weftline_hal_support::clock::Moment;
use weftline_hal_support::sockets::Socket;

use super::connection::{Connection, PURPOSE};

/// The most connections that may be unauthenticated at once. Beyond this the oldest is closed; if that was a
/// rank's, the rank dials again.
const MAX_UNAUTHENTICATED: usize = 128;
/// How long a connection may stay unauthenticated.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long listeners are ignored when no descriptor is left to accept with.
const PAUSE: Duration = Duration::from_millis(50);

struct Stranger {
    socket: Socket,
    handshake: Handshake,
    opened: Moment,
}

pub(super) struct Listener {
    pub sockets: Vec<Socket>,
    secret: [u8; 32],
    strangers: Vec<Stranger>,
    /// A descriptor that is closed when none is left, so that a rank can still be accepted and told of the shortage.
    spare: Option<OwnedFd>,
    paused_until: Option<Moment>,
    /// The last host that was turned away for having another secret.
    pub refused: Option<IpAddr>,
}

impl Listener {
    pub fn new(sockets: Vec<Socket>, secret: [u8; 32]) -> Self {
        Self { sockets, secret, strangers: Vec::new(), spare: spare(), paused_until: None, refused: None }
    }

    /// Stops listening, and closes the connections that are not yet authenticated.
    pub fn close(&mut self) {
        self.sockets.clear();
        self.strangers.clear();
    }

    /// The descriptors to poll before the next [`Self::admit`].
    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let flags = if self.paused_until.is_some() { PollFlags::empty() } else { PollFlags::IN };
        let sockets = self.sockets.iter().map(move |listener| PollFd::new(listener, flags));
        sockets.chain(self.strangers.iter().map(|Stranger { socket, handshake, .. }| {
            PollFd::new(socket, if handshake.wants_to_write() { PollFlags::OUT } else { PollFlags::IN })
        }))
    }

    /// Takes the readiness of [`Self::interests`], and returns the connections that have now been authenticated.
    pub fn admit(&mut self, ready: &[bool]) -> Vec<Connection> {
        let ((incoming, readable), mut proven) = (ready.split_at(self.sockets.len()), Vec::new());
        for (mut stranger, &is_ready) in std::mem::take(&mut self.strangers).into_iter().zip(readable) {
            match if is_ready { stranger.handshake.advance(&mut stranger.socket) } else { Ok(None) } {
                Ok(Some(_)) => proven.push(Connection::new(stranger.socket)),
                Ok(None) if stranger.opened.elapsed() < PATIENCE => self.strangers.push(stranger),
                Ok(None) => {}
                Err(cause) if cause.kind() == ErrorKind::PermissionDenied => {
                    tracing::debug!("turned a connection away: {cause}");
                    self.refused =
                        stranger.socket.peer_address().map(|address| address.ip()).or(self.refused);
                }
                Err(cause) => tracing::trace!("turned a connection away: {cause}"),
            }
        }
        self.paused_until.take_if(|until| until.has_come());
        if self.spare.is_none() {
            self.spare = spare();
        }
        for index in (0..incoming.len()).filter(|&index| incoming[index]) {
            self.accept(index);
        }
        proven
    }

    fn accept(&mut self, listener: usize) {
        let mut accepted = 0;
        // Only a few are accepted at a time, so that handshakes finish before newer connections push them out.
        while accepted < MAX_UNAUTHENTICATED / 8 {
            match self.sockets[listener].accept() {
                Ok(socket) => {
                    accepted += 1;
                    if self.strangers.len() == MAX_UNAUTHENTICATED {
                        self.strangers.remove(0);
                    }
                    let handshake = Handshake::new(Role::Acceptor, &self.secret, PURPOSE, 0);
                    self.strangers.extend(handshake.map(|handshake| Stranger {
                        socket,
                        handshake,
                        opened: Moment::now(),
                    }));
                }
                Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => return,
                // Linux reports a lack of descriptors even when nobody is waiting.
                Err(_) if accepted > 0 => return,
                Err(Errno::MFILE | Errno::NFILE) if self.spare.take().is_some() => {}
                Err(_) => {
                    self.strangers.retain(|stranger| stranger.opened.elapsed() < 10 * PAUSE);
                    self.paused_until = Some(Moment::after(PAUSE));
                    return;
                }
            }
        }
    }
}

fn spare() -> Option<OwnedFd> {
    eventfd(0, EventfdFlags::CLOEXEC).ok()
}
