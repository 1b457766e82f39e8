//! Accepts connections, so that strangers can use up neither descriptors nor time.

use std::io::ErrorKind;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd};
use rustix::io::Errno;

use super::link::{Credentials, Link};
use super::socket::Socket;

/// The most connections that may be unproven at once. Beyond it the oldest is closed; a member that is
/// closed before it is proven dials again.
const MAX_STRANGERS: usize = 128;
/// How long a connection may stay unproven.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long listeners are ignored when no descriptor is left to accept with.
const PAUSE: Duration = Duration::from_millis(50);

pub(super) struct Door {
    listeners: Vec<Socket>,
    credentials: Credentials,
    strangers: Vec<Link>,
    /// Given up when descriptors run out, so that a member can still be told so.
    spare: Option<OwnedFd>,
    paused_until: Option<Instant>,
    /// The last host that was turned away for having another secret.
    pub refused: Option<IpAddr>,
}

impl Door {
    pub fn new(listeners: Vec<Socket>, credentials: Credentials) -> Self {
        Self {
            listeners,
            credentials,
            strangers: Vec::new(),
            spare: spare(),
            paused_until: None,
            refused: None,
        }
    }

    /// Stops listening, and turns away whoever is not yet proven.
    pub fn close(&mut self) {
        self.listeners.clear();
        self.strangers.clear();
    }

    /// What to wait for.
    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let flags = if self.paused_until.is_some() { PollFlags::empty() } else { PollFlags::IN };
        let listeners = self.listeners.iter().map(move |listener| PollFd::new(listener, flags));
        listeners.chain(self.strangers.iter().map(Link::interest))
    }

    /// When [`Self::admit`] is due even if nothing is ready.
    pub fn deadline(&self) -> Option<Instant> {
        self.strangers.first().map(|link| link.opened + PATIENCE).into_iter().chain(self.paused_until).min()
    }

    /// Takes the readiness of [`Self::interests`], and returns the links that have now been proven.
    pub fn admit(&mut self, ready: &[bool]) -> Vec<Link> {
        let (knocked, spoke) = ready.split_at(self.listeners.len());
        for (link, _) in self.strangers.iter_mut().zip(spoke).filter(|(_, spoke)| **spoke) {
            link.authenticate();
        }
        let proven = self.strangers.extract_if(.., |link| link.peer.is_some()).collect();
        self.strangers.retain(|link| {
            if let Some(cause) = &link.ended {
                tracing::debug!("turned a connection away: {cause}");
                if cause.kind() == ErrorKind::PermissionDenied {
                    self.refused = link.socket.peer_ip().or(self.refused);
                }
            }
            link.ended.is_none() && link.opened.elapsed() < PATIENCE
        });
        self.paused_until.take_if(|until| *until <= Instant::now());
        if self.spare.is_none() {
            self.spare = spare();
        }
        for index in (0..knocked.len()).filter(|&index| knocked[index]) {
            self.accept(index);
        }
        proven
    }

    fn accept(&mut self, listener: usize) {
        let mut accepted = 0;
        // A few at a time, so that handshakes finish before newcomers push them out.
        while accepted < MAX_STRANGERS / 8 {
            match self.listeners[listener].accept() {
                Ok(socket) => {
                    accepted += 1;
                    if self.strangers.len() == MAX_STRANGERS {
                        self.strangers.remove(0);
                    }
                    self.strangers.extend(Link::accepted(socket, self.credentials));
                }
                Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => return,
                // Linux reports a lack of descriptors even when nobody is waiting.
                Err(_) if accepted > 0 => return,
                Err(Errno::MFILE | Errno::NFILE) if self.spare.take().is_some() => {}
                Err(_) => {
                    self.strangers.retain(|link| link.opened.elapsed() < 10 * PAUSE);
                    self.paused_until = Some(Instant::now() + PAUSE);
                    return;
                }
            }
        }
    }
}

fn spare() -> Option<OwnedFd> {
    eventfd(0, EventfdFlags::CLOEXEC).ok()
}
