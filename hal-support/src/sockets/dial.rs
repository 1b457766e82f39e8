//! Trying all the ways to a peer together.

use std::collections::VecDeque;
use std::fmt;
use std::io::{self, ErrorKind, Write};
use std::net::SocketAddr;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};

use super::{Socket, is_exhaustion};
use crate::auth::{Handshake, Role};
use crate::clock::Moment;

/// How long a way has to connect before the next is tried as well. A refusal starts the next at once.
const HEAD_START: Duration = Duration::from_millis(150);
/// The same before the first way that gives up the named interface. It outlasts one lost packet.
const DEVICE_HEAD_START: Duration = Duration::from_millis(1200);
/// The same after a way has connected. Most likely its peer is just slow to answer.
const ANSWER_TIME: Duration = Duration::from_secs(3);
/// How long the last way has to connect. It outlasts one lost packet, and after that a new dial is quicker than the
/// kernel's ever rarer attempts.
const CONNECT_TIME: Duration = Duration::from_millis(1500);

/// One way to a peer's listener.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Way {
    /// Over TCP.
    Tcp {
        /// The listener.
        to: SocketAddr,
        /// The interface to leave by, unless the routes decide.
        device: Option<String>,
    },
    /// A name in this host's abstract namespace.
    Unix(String),
}

impl Way {
    fn is_tied(&self) -> bool {
        matches!(self, Self::Tcp { device: Some(_), .. })
    }
}

impl From<SocketAddr> for Way {
    fn from(to: SocketAddr) -> Self {
        Self::Tcp { to, device: None }
    }
}

impl fmt::Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { to, device: None } => to.fmt(f),
            Self::Tcp { to, device: Some(device) } => write!(f, "{to} by {device}"),
            Self::Unix(_) => f.write_str("its Unix socket"),
        }
    }
}

/// The arguments of the dialling end's [`Handshake`].
#[derive(Clone, Copy)]
pub struct Caller {
    /// What both ends know.
    pub secret: [u8; 32],
    /// What the connection is for.
    pub purpose: &'static str,
    /// What the other end is told.
    pub name: u32,
    /// Bytes that precede the handshake, for a listener that serves several secrets.
    pub preface: Option<[u8; 8]>,
    /// The limit to [keep the connection alive](Socket::keep_alive) with, from the start.
    pub keep_alive: Option<Duration>,
}

/// A connection whose other end has proven itself.
pub struct Proven {
    /// The connection.
    pub socket: Socket,
    /// The way that it took.
    pub way: Way,
    /// The other end's name.
    pub name: u32,
}

struct Attempt {
    way: Way,
    socket: Socket,
    handshake: Handshake,
    /// The preface, until it has left.
    preface: Option<[u8; 8]>,
    is_connected: bool,
}

/// The attempts to reach one peer. It never waits, and at most one attempt at a time gets as far as the proofs.
pub struct Dial {
    caller: Caller,
    untried: VecDeque<Way>,
    attempts: Vec<Attempt>,
    failures: Vec<(Way, io::Error)>,
    /// When the latest attempt began.
    began: Moment,
}

impl Dial {
    /// A dial that begins with the first [`Self::advance`].
    pub fn new(ways: Vec<Way>, caller: Caller) -> Self {
        Self {
            caller,
            untried: ways.into(),
            attempts: Vec::new(),
            failures: Vec::new(),
            began: Moment::now(),
        }
    }

    /// Whether a host has accepted a connection, as it does even for a stopped process. The dial then has no deadline.
    pub fn is_connected(&self) -> bool {
        self.attempts.iter().any(|attempt| attempt.is_connected)
    }

    /// The descriptors to poll before the next [`Self::advance`].
    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let leader = self.committed();
        let active = self
            .attempts
            .iter()
            .enumerate()
            .filter(move |(index, _)| leader.is_none_or(|leader| leader == *index));
        active.map(|(_, Attempt { socket, handshake, .. })| {
            PollFd::new(socket, if handshake.wants_to_write() { PollFlags::OUT } else { PollFlags::IN })
        })
    }

    /// When [`Self::advance`] is due even if no descriptor is ready.
    pub fn deadline(&self) -> Option<Moment> {
        let pause = match (self.untried.front(), self.attempts.last()) {
            (_, None) => Duration::ZERO,
            _ if self.committed().is_some() => return None,
            (None, _) if self.is_connected() => return None,
            (None, _) => CONNECT_TIME,
            _ if self.is_connected() => ANSWER_TIME,
            (Some(next), Some(last)) if last.way.is_tied() && !next.is_tied() => DEVICE_HEAD_START,
            _ => HEAD_START,
        };
        Some(self.began + pause)
    }

    /// Goes as far as the sockets allow.
    ///
    /// # Errors
    /// Once every way has failed. The message names each, and the kind is that of the most telling failure.
    pub fn advance(&mut self) -> io::Result<Option<Proven>> {
        loop {
            let mut index = 0;
            while index < self.attempts.len() {
                let may_go_on = self.committed().is_none_or(|leader| leader == index);
                match if may_go_on { self.attempts[index].advance() } else { Ok(None) } {
                    Ok(None) => index += 1,
                    Ok(Some(name)) => {
                        let Attempt { socket, way, .. } = self.attempts.remove(index);
                        return Ok(Some(Proven { socket, way, name }));
                    }
                    Err(cause) => self.failures.push((self.attempts.remove(index).way, cause)),
                }
            }
            if !self.deadline().is_some_and(Moment::has_come) {
                return Ok(None);
            }
            let Some(way) = self.untried.pop_front() else { return Err(self.failure()) };
            self.began = Moment::now();
            let Caller { secret, purpose, name, preface, keep_alive } = self.caller;
            let handshake = Handshake::new(Role::Dialer, &secret, purpose, name).map_err(io::Error::other)?;
            let watch =
                |socket: Socket| keep_alive.map_or(Ok(()), |limit| socket.keep_alive(limit)).map(|()| socket);
            match Socket::connect(&way).and_then(watch) {
                Ok(socket) => {
                    self.attempts.push(Attempt { way, socket, handshake, preface, is_connected: false })
                }
                Err(cause) if is_exhaustion(&cause) => return Err(cause),
                Err(cause) => self.failures.push((way, cause)),
            }
        }
    }

    /// Whether `way` has shown that the peer does not listen there.
    pub fn was_refused(&self, way: &Way) -> bool {
        self.failures.iter().any(|(tried, cause)| tried == way && crate::auth::is_refusal(cause))
    }

    /// Whether every way has been tried, and each has shown that the peer does not listen there.
    pub fn was_refused_everywhere(&self) -> bool {
        let is_refusal = |(_, cause): &(Way, io::Error)| crate::auth::is_refusal(cause);
        self.untried.is_empty() && self.attempts.is_empty() && self.failures.iter().all(is_refusal)
    }

    /// What has become of the ways so far.
    pub fn failure(&self) -> io::Error {
        use ErrorKind::{ConnectionRefused, InvalidData, PermissionDenied, TimedOut, Unsupported};
        // The kernel's own `PermissionDenied` comes from a firewall, and says nothing of the peer's secret.
        let kind_of = |cause: &io::Error| match cause.kind() {
            PermissionDenied | Unsupported if cause.raw_os_error().is_some() => ErrorKind::HostUnreachable,
            kind => kind,
        };
        let kinds = || self.failures.iter().map(|(_, cause)| kind_of(cause));
        let telling = [Unsupported, PermissionDenied, InvalidData, ConnectionRefused].into_iter();
        let kind = telling.into_iter().find(|&kind| kinds().any(|each| each == kind)).or(kinds().next());
        let failed = self.failures.iter().map(|(way, cause)| format!("{way}: {cause}"));
        let silent = self.attempts.iter().map(|attempt| format!("{}: no answer", attempt.way));
        io::Error::new(kind.unwrap_or(TimedOut), Vec::from_iter(failed.chain(silent)).join(", "))
    }

    fn committed(&self) -> Option<usize> {
        self.attempts.iter().position(|attempt| attempt.handshake.is_committed())
    }
}

impl Attempt {
    fn advance(&mut self) -> io::Result<Option<u32>> {
        let outcome = self.exchange();
        match outcome {
            Ok(None) | Err(_) if !self.is_connected => self.socket.rejection().map_or(outcome, Err),
            outcome => outcome,
        }
    }

    fn exchange(&mut self) -> io::Result<Option<u32>> {
        if let Some(preface) = self.preface {
            // A new socket takes so few bytes whole.
            match self.socket.write_all(&preface) {
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(None),
                outcome => outcome?,
            }
            self.preface = None;
        }
        let name = self.handshake.advance(&mut self.socket)?;
        self.is_connected |= !self.handshake.wants_to_write();
        Ok(name)
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;
    use crate::sockets::wait;

    const CALLER: Caller =
        Caller { secret: [1; 32], purpose: "test", name: 3, preface: None, keep_alive: None };

    /// Dials `ways`, of which each of `hosts` answers with its secret.
    fn dial(ways: &[SocketAddr], hosts: &[(&Socket, u8)]) -> io::Result<Proven> {
        let (mut dial, mut accepted) =
            (Dial::new(ways.iter().map(|&to| to.into()).collect(), CALLER), Vec::new());
        loop {
            if let Some(proven) = dial.advance()? {
                return Ok(proven);
            }
            for &(listener, secret) in hosts {
                let handshake =
                    || Handshake::new(Role::Acceptor, &[secret; 32], "test", secret.into()).unwrap();
                accepted.extend(listener.accept().map(|socket| (socket, handshake())));
            }
            accepted.iter_mut().for_each(|(socket, handshake)| _ = handshake.advance(socket));
            wait(dial.interests().collect(), Some(Moment::after(Duration::from_millis(5))));
        }
    }

    #[test]
    fn the_way_that_proves_itself_is_kept_and_a_failure_names_all() {
        let [silent, stranger, peer] =
            [(); 3].map(|()| Socket::listen(([127, 0, 0, 1], 0).into(), None).unwrap());
        let [a, b] = crate::auth::random().unwrap();
        let closed =
            TcpListener::bind((std::net::Ipv4Addr::new(127, a, b, 2), 0)).unwrap().local_addr().unwrap();
        let [first, second, third] = [&silent, &stranger, &peer].map(|each| each.local_address().unwrap());
        let hosts = [(&stranger, 2), (&peer, 1)];
        let Proven { way, name, .. } = dial(&[closed, second, first, third], &hosts).unwrap();
        assert_eq!((way, name), (third.into(), 1));

        let error = dial(&[closed, second], &hosts).err().unwrap();
        let words = [
            format!("{closed}: Connection refused"),
            format!("{second}: the other end has a different secret"),
        ];
        assert!(words.iter().all(|words| error.to_string().contains(words)), "{error}");
        assert_eq!(error.kind(), ErrorKind::PermissionDenied);
    }
}
