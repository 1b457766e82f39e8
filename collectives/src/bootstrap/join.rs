//! How a rank reaches the bootstrap root, registers there, and waits for its verdict.

use std::io::{self, ErrorKind as IoKind};
use std::net::SocketAddr;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use weftline_hal_core::net::AddressFamily;
use weftline_hal_core::{Error, ErrorKind, Rank, Result};
use weftline_hal_support::auth;
use weftline_hal_support::clock::Moment;
use weftline_hal_support::sockets::{self, Scope, is_exhaustion};

use super::connection::Connection;
use super::message::{Arrival, Message, Summons, Verdict};
use super::peer::Peer;
use super::venue::{RECHECK, Venue};
use super::{FIREWALL, FOR_EVER, GRACE, JoinOptions, Rendezvous, reach_time};

/// How long the bootstrap root may be out of reach before a warning says so.
const WARN_AFTER: Duration = Duration::from_secs(3);
/// How long rank 0 has to start the root, before another rank on the root's host does.
const HEAD_START: Duration = Duration::from_secs(1);
/// How long rank 0 tries whatever has the root's port, which may be the root of its last rendezvous.
const OCCUPIED_FOR: Duration = Duration::from_secs(3);

/// How a rendezvous has succeeded.
pub(super) enum Admission {
    Met { secret: [u8; 32], peers: Vec<Peer> },
    Summoned(Summons),
}

/// Why an attempt failed, and so whether another is worth making.
enum AttemptError {
    Transient(io::Error),
    Fatal(Error),
}

impl From<Error> for AttemptError {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

pub(super) struct Joiner<'a> {
    pub options: &'a JoinOptions,
    pub venue: &'a mut Venue,
    pub me: Peer,
    /// Where this rank listens.
    pub scope: Scope,
    /// The addresses to which this rank's listeners are bound, or why it cannot take part.
    pub bound: Result<Vec<SocketAddr>>,
    /// The verdicts that come by way of the node.
    pub verdicts: Receiver<Verdict>,
    /// Ends the wait with its error.
    pub watch: &'a dyn Fn() -> Result<()>,
    pub began: Moment,
    pub deadline: Moment,
    pub has_warned: bool,
}

impl Joiner<'_> {
    /// Registers with the bootstrap root. At a root address, this rank may first have to start that root.
    pub fn arrive(&mut self) -> Result<Admission> {
        let mut pause = Duration::from_micros(250);
        loop {
            (self.watch)()?;
            let (lookup, is_first) = (self.venue.look_up(), self.options.rank == Rank(0));
            let is_here = self.venue.is_here();
            let is_due =
                is_first || is_here && !self.venue.is_anywhere() && self.began.elapsed() > HEAD_START;
            let listening =
                if is_due && self.venue.root.is_none() { self.venue.start_root(false)? } else { Ok(()) };
            // Whatever has the port may be this job's root, which another rank has started.
            let occupied = listening.err().filter(|_| is_first && is_here);
            let limit = match (&occupied, &self.options.rendezvous) {
                (Some(_), _) => self.began + OCCUPIED_FOR,
                // A running job bears an outage for as long as its hosts may be silent.
                (None, Rendezvous::Id(_)) if self.me.is_veteran => {
                    self.deadline.min(self.began + self.options.silence.max(reach_time(self.options.timeout)))
                }
                (None, Rendezvous::Id(_)) => self.began + reach_time(self.options.timeout),
                (None, Rendezvous::Root { .. }) => self.deadline,
            };
            let cause = match (
                self.attempt(if occupied.is_some() { limit } else { self.deadline + GRACE }),
                occupied,
            ) {
                (Ok(admission), _) => return Ok(admission),
                (Err(AttemptError::Fatal(error)), Some(cause))
                    if error.peer().is_none() && error.kind() == ErrorKind::Mismatch =>
                {
                    return Err(self.explain_occupied(cause));
                }
                (Err(AttemptError::Fatal(error)), _) => return Err(error),
                (Err(AttemptError::Transient(error)), Some(cause))
                    if limit.has_come() || error.kind() == IoKind::InvalidData =>
                {
                    return Err(self.explain_occupied(cause));
                }
                (Err(AttemptError::Transient(cause)), _) => lookup.err().unwrap_or(cause),
            };
            // A root that drops connections is merely busy.
            let is_busy =
                matches!(cause.kind(), IoKind::UnexpectedEof | IoKind::ConnectionReset | IoKind::BrokenPipe);
            if self.deadline.has_come() || limit.has_come() && !is_busy {
                (self.watch)()?;
                let advice = if limit < self.deadline {
                    FIREWALL
                } else {
                    "check the address, that rank 0 has started, and that no firewall is in the way"
                };
                let message = format!("timed out reaching the root at {}: {cause}", self.venue.text);
                return Err(Error::new(ErrorKind::Timeout, message).with_hint(advice));
            }
            warn(self.options.rank, &self.venue.text, self.began, &mut self.has_warned, &cause);
            std::thread::sleep(pause.min(self.deadline.remaining()));
            pause = (pause * 3 / 2).min(Duration::from_millis(200));
        }
    }

    fn explain_occupied(&self, cause: io::Error) -> Error {
        Error::system(format_args!("listening at the root address {}", self.venue.text), cause)
            .with_hint("the root needs a port that no other program or job has")
    }

    /// One try, whose connection must be made by `limit`.
    fn attempt(&mut self, limit: Moment) -> Result<Admission, AttemptError> {
        let (&JoinOptions { rank, size, silence, .. }, text) = (self.options, self.venue.text.clone());
        let mut goes_on = || {
            warn(rank, &text, self.began, &mut self.has_warned, &"it does not answer");
            !limit.has_come() && (self.watch)().is_ok()
        };
        let mut connection =
            self.venue.connect(size == 1, &mut goes_on).map_err(|cause| self.judge(cause))?;
        if self.options.patient && rank.index() < size && self.bound.is_ok() {
            self.deadline = Moment::after(FOR_EVER);
        }
        let bound = self.bound.as_deref().unwrap_or_default();
        let routed = connection.socket.local_address().ok().map(|address| address.ip());
        // The way to a root of another family says nothing of which of this rank's addresses is best.
        let is_everywhere = bound.iter().any(|address| address.ip().is_unspecified())
            && routed.is_none_or(|ip| AddressFamily::admits(self.scope.family(), ip));
        let arrival = Arrival {
            rank,
            size,
            peer: Peer {
                addresses: self.scope.candidates(bound, routed.filter(|_| is_everywhere)),
                ..self.me.clone()
            },
            is_everywhere,
            failure: self.bound.as_ref().err().cloned(),
            thread: rustix::thread::gettid().as_raw_nonzero().get(),
            patience: self.deadline.remaining(),
            silence,
        };
        connection.send(Message::Arrival(arrival).encode());
        connection.flush();
        self.await_verdict(connection)
    }

    fn await_verdict(&mut self, connection: Connection) -> Result<Admission, AttemptError> {
        let (mut connection, mut secret) = (Some(connection), None);
        loop {
            let (mut verdict, mut is_held) = (None, true);
            if let Some(connection) = &mut connection {
                sockets::wait(vec![connection.interest()], Some(Moment::after(RECHECK)));
                for message in connection.pump() {
                    match message {
                        Message::Admitted { salt, held } => {
                            (secret, is_held) = (Some(auth::derive(&self.venue.secret, &salt)), held)
                        }
                        Message::Verdict(told) => verdict = Some(told),
                        _ => {}
                    }
                }
            }
            connection.take_if(|_| !is_held);
            // This rank's own root has no use if the address has led to another.
            if let Some(root) = self.venue.root.take_if(|root| secret.is_some() && !root.has_arrivals()) {
                root.end(Verdict::Again);
            }
            let patience = if connection.is_some() { Duration::ZERO } else { RECHECK };
            match (verdict.or_else(|| secret.and_then(|_| self.verdicts.recv_timeout(patience).ok())), secret)
            {
                (Some(Verdict::Met(peers)), Some(secret)) if peers.len() == self.options.size => {
                    return Ok(Admission::Met { secret, peers });
                }
                (Some(Verdict::Summoned(summons)), _) => return Ok(Admission::Summoned(summons)),
                (Some(Verdict::Refused(error)), _) => return Err(error.into()),
                (Some(_), _) => {
                    return Err(self.start_over(io::Error::new(IoKind::ConnectionReset, "it has ended")));
                }
                (None, _) => {}
            }
            match connection.as_mut().and_then(|connection| connection.ended.take()) {
                Some(cause) if secret.is_none() => return Err(AttemptError::Transient(cause)),
                Some(cause) => {
                    let how = if cause.kind() == IoKind::TimedOut { "was cut off" } else { "exited" };
                    let message = format!(
                        "the process that hosts the root at {} {how} before all ranks had met",
                        self.venue.text
                    );
                    return Err(Error::new(ErrorKind::PeerLost, message).into());
                }
                None => (self.watch)()?,
            }
            if (self.deadline + GRACE).has_come() {
                let message = format!(
                    "timed out at the root {}: no job has formed there, or taken this rank in",
                    self.venue.text
                );
                return Err(Error::new(ErrorKind::Timeout, message).into());
            }
        }
    }

    /// Prepares for the next root at the same address.
    fn start_over(&mut self, cause: io::Error) -> AttemptError {
        self.venue.root.take().inspect(|root| root.end(Verdict::Again));
        self.began = Moment::now();
        AttemptError::Transient(cause)
    }

    fn judge(&self, cause: io::Error) -> AttemptError {
        let error =
            |kind, hint: &str| Error::new(kind, format!("joining the root at {cause}")).with_hint(hint);
        let by_id = matches!(self.options.rendezvous, Rendezvous::Id(_));
        let is_for_user = matches!(self.options.rendezvous, Rendezvous::Id(id) if id.is_for_user());
        AttemptError::Fatal(match cause.kind() {
            _ if is_exhaustion(&cause) => {
                Error::system(format_args!("joining the root at {}", self.venue.text), cause)
            }
            IoKind::Unsupported => error(ErrorKind::Mismatch, "use the same Weftline release on every rank"),
            // An id's root listens before the id exists, so a refusal cannot mean that the root is merely late.
            kind if by_id
                && auth::is_refusal(&cause)
                && !(is_for_user && kind == IoKind::PermissionDenied) =>
            {
                error(
                    ErrorKind::Network,
                    "an id serves one communicator, the process that made it must still be running, and no firewall may refuse it",
                )
            }
            IoKind::PermissionDenied => match &self.venue.user {
                Some(user) => error(ErrorKind::Mismatch, &user.remedy()),
                None => error(
                    ErrorKind::Mismatch,
                    "give every rank the same WEFTLINE_TOKEN, and each job its own port",
                ),
            },
            _ => return AttemptError::Transient(cause),
        })
    }
}

fn warn(rank: Rank, root: &str, began: Moment, has_warned: &mut bool, cause: &dyn std::fmt::Display) {
    if began.elapsed() > WARN_AFTER && !std::mem::replace(has_warned, true) {
        tracing::warn!("{rank} cannot reach the root at {root} ({cause}), and keeps trying");
    }
}
