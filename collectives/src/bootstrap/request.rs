//! Requests to other ranks, each over a connection of its own. One may arrive twice, if its connection breaks.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use weftline_hal_core::{Error, ErrorKind, Rank, Result};
use weftline_hal_support::clock::Moment;
use weftline_hal_support::descriptors::MAX_DESCRIPTORS;
use weftline_hal_support::sockets::{self, is_exhaustion};

use super::connection::Connection;
use super::dialler::{Call, Dialler, Miss};
use super::member::Shared;
use super::message::{Message, check_size};
use super::peer::{self, Fate, Peer};
use super::{Bootstrap, FIREWALL, reach_time};

/// How often waiting requests check whether their peers are gone, or their caller has given up.
const RECHECK: Duration = Duration::from_millis(20);
/// How long a request waits for a descriptor, which the requests beside it may be about to free.
const SHORTAGE: Duration = Duration::from_millis(500);
/// The most requests of one caller that are under way at once.
const WINDOW: usize = 128;

/// What it takes to reach the other ranks. Holding a directory does not keep this rank in the job.
#[derive(Clone)]
pub(crate) struct Directory {
    pub(super) rank: Rank,
    pub(super) peers: Arc<[Peer]>,
    pub(super) dialler: Dialler,
    pub(super) shared: Arc<Shared>,
}

/// How a request has ended.
pub(crate) enum Outcome {
    Answered(Result<Vec<u8>>),
    Gone(Fate),
    /// With the reason why no connection could be made, if that is why.
    Unanswered(Option<io::Error>),
}

impl Bootstrap {
    /// Has `to`'s [handler](super::Handler::request) answer `body`. Descriptors go only to the same host and user.
    /// The bootstrap thread must not call this.
    ///
    /// A failure of the communicator ends the requests that are waiting, but later ones are still made.
    pub fn request(&self, to: Rank, body: &[u8], descriptors: &[BorrowedFd<'_>]) -> Result<Vec<u8>> {
        self.check_caller()?;
        let (directory, failure) = (&self.directory, &self.directory.shared.failure);
        let peer =
            directory.peers.get(to.index()).ok_or_else(|| Error::invalid(format!("there is no {to}")))?;
        let limit = if directory.dialler.is_local(peer) { MAX_DESCRIPTORS } else { 0 };
        if descriptors.len() > limit {
            return Err(Error::invalid(format!(
                "at most {limit} descriptors can go to {}",
                peer.describe(to)
            )));
        }
        let was_healthy = failure.get().is_none();
        let new_failure = || failure.get().filter(|_| was_healthy);
        let outcome =
            directory.run(&[to], (body, descriptors), self.timeout, &|| new_failure().is_some()).remove(0);
        match (outcome, new_failure()) {
            (Outcome::Answered(answer), _) => answer,
            (_, Some(failure)) => Err(failure.clone()),
            (outcome, None) => directory.explain(to, outcome, self.timeout),
        }
    }
}

impl Directory {
    /// Like [`Bootstrap::request`], with a deadline of its own and whether or not the communicator fails.
    pub fn inquire(&self, to: Rank, body: &[u8], patience: Duration) -> Result<Vec<u8>> {
        self.explain(to, self.inquire_all(&[to], body, patience, &|| false).remove(0), patience)
    }

    /// Asks many ranks side by side. Each has `patience` to answer, unless the caller `gives_up` first.
    pub fn inquire_all(
        &self,
        ranks: &[Rank],
        body: &[u8],
        patience: Duration,
        gives_up: &dyn Fn() -> bool,
    ) -> Vec<Outcome> {
        self.run(ranks, (body, &[]), patience, gives_up)
    }

    pub fn rank(&self) -> Rank {
        self.rank
    }

    pub fn size(&self) -> usize {
        self.shared.fates.len()
    }

    /// A number that all ranks of the communicator have in common, once they have met.
    pub fn identity(&self) -> u64 {
        self.peers.first().map_or(self.size() as u64, |first| first.token)
    }

    /// Every rank in order, or none until they have met.
    pub fn peers(&self) -> &[Peer] {
        &self.peers
    }

    /// How `rank` has gone, if this rank knows that it has.
    pub fn fate(&self, rank: Rank) -> Option<Fate> {
        self.shared.fates.get(rank.index())?.get().copied()
    }

    /// A rank's name in messages, such as "rank 2 (host node7, pid 4711)".
    pub fn describe(&self, rank: Rank) -> String {
        peer::describe(&self.peers, rank)
    }

    /// Names the first few of `ranks`, and counts the rest.
    pub fn describe_all(&self, ranks: &[Rank]) -> String {
        peer::describe_all(&self.peers, ranks)
    }

    /// The answer of `rank`, or an error that says why there is none.
    pub fn explain(&self, rank: Rank, outcome: Outcome, patience: Duration) -> Result<Vec<u8>> {
        let who = self.describe(rank);
        let error = match outcome {
            Outcome::Answered(answer) => return answer,
            // Such a rank may live, and its device may still be at work.
            Outcome::Gone(Fate::Silent) => Error::new(ErrorKind::Timeout, format!("{who} is cut off")),
            Outcome::Gone(_) => Error::new(ErrorKind::PeerLost, format!("{who} is gone")),
            Outcome::Unanswered(None) => {
                Error::new(ErrorKind::Timeout, format!("{who} did not answer within {patience:?}"))
            }
            Outcome::Unanswered(Some(cause)) => {
                Error::new(ErrorKind::Timeout, format!("connecting to {who}: {cause}")).with_hint(FIREWALL)
            }
        };
        Err(error.on_rank(self.rank).with_peer(rank))
    }

    fn run(
        &self,
        ranks: &[Rank],
        letter: Letter<'_>,
        patience: Duration,
        gives_up: &dyn Fn() -> bool,
    ) -> Vec<Outcome> {
        let mut outcomes = Vec::from_iter(ranks.iter().map(|_| Outcome::Unanswered(None)));
        let (mut queued, mut pending) = (ranks.iter().enumerate(), Vec::<(usize, Request<'_>)>::new());
        loop {
            let request = |to| Request {
                directory: self,
                to,
                letter,
                began: Moment::now(),
                stage: Stage::Pausing(Moment::now()),
                obstacle: None,
            };
            pending.extend(
                queued.by_ref().take(WINDOW - pending.len()).map(|(index, &to)| (index, request(to))),
            );
            // These come before the reads, because a rank may answer and then leave, and its answer must count.
            let has_given_up = gives_up();
            pending.retain_mut(|(index, request)| {
                let (fate, is_late) = (self.fate(request.to), request.is_late(patience));
                let late =
                    |request: &mut Request<'_>| is_late.then(|| Outcome::Unanswered(request.obstacle.take()));
                let outcome =
                    request.advance(fate.is_none()).or(fate.map(Outcome::Gone)).or_else(|| late(request));
                outcome.map(|outcome| outcomes[*index] = outcome).is_none()
            });
            if has_given_up || pending.is_empty() && queued.len() == 0 {
                return outcomes;
            }
            let (mut watched, mut until) = (Vec::new(), Moment::after(RECHECK));
            for (_, request) in &pending {
                match &request.stage {
                    Stage::Pausing(end) => until = until.min(*end),
                    Stage::Dialling(call) => watched.extend(call.dial.interests()),
                    Stage::Waiting(connection) => watched.push(connection.interest()),
                }
            }
            if pending.len() == WINDOW || queued.len() == 0 {
                sockets::wait(watched, Some(until));
            }
        }
    }
}

/// A request's body and its descriptors.
type Letter<'a> = (&'a [u8], &'a [BorrowedFd<'a>]);

enum Stage {
    /// Until the next dial.
    Pausing(Moment),
    Dialling(Call),
    Waiting(Connection),
}

struct Request<'a> {
    directory: &'a Directory,
    to: Rank,
    letter: Letter<'a>,
    began: Moment,
    stage: Stage,
    /// Why the last dial failed.
    obstacle: Option<io::Error>,
}

impl Request<'_> {
    /// The first dial of a new host may take its time. It has many addresses to try, and spares later dials that.
    fn is_late(&self, patience: Duration) -> bool {
        let is_exploring =
            |call: &Call| !call.is_known && !call.dial.is_connected() && self.obstacle.is_none();
        self.began.elapsed() >= patience
            && !matches!(&self.stage, Stage::Dialling(call) if is_exploring(call))
    }

    /// Goes as far as it can without waiting. It starts no new connection unless it `may_dial`.
    fn advance(&mut self, may_dial: bool) -> Option<Outcome> {
        let peer = &self.directory.peers[self.to.index()];
        let pause = Stage::Pausing(Moment::after(
            (self.began.elapsed() / 8).clamp(Duration::from_millis(2), 10 * RECHECK),
        ));
        if matches!(self.stage, Stage::Pausing(end) if may_dial && end.has_come()) {
            self.stage = Stage::Dialling(self.directory.dialler.call(peer));
        }
        match &mut self.stage {
            Stage::Pausing(_) => {}
            Stage::Dialling(call) => match call.advance() {
                Ok(None) => {}
                Ok(Some(connection)) => match self.send(connection) {
                    Ok(connection) => {
                        (self.stage, self.obstacle) = (connection.map_or(pause, Stage::Waiting), None)
                    }
                    Err(error) => {
                        return Some(Outcome::Answered(Err(error
                            .on_rank(self.directory.rank)
                            .with_peer(self.to))));
                    }
                },
                Err(Miss { is_refusal: true, .. })
                    if call.is_known
                        || self.directory.dialler.is_local(peer)
                        || self.directory.shared.failure.get().is_some() =>
                {
                    return Some(Outcome::Gone(Fate::Exited));
                }
                Err(Miss { cause, .. }) if is_exhaustion(&cause) && self.began.elapsed() < SHORTAGE => {
                    (self.stage, self.obstacle) = (pause, Some(cause))
                }
                Err(Miss { cause, .. }) if is_exhaustion(&cause) => {
                    let error = Error::system(format_args!("calling {}", peer.describe(self.to)), cause);
                    return Some(Outcome::Answered(Err(error.on_rank(self.directory.rank))));
                }
                Err(Miss { cause, .. }) => {
                    let is_new_host = !call.is_known && !self.directory.dialler.is_local(peer);
                    if is_new_host && self.began.elapsed() > reach_time(Duration::MAX) {
                        return Some(Outcome::Unanswered(Some(cause)));
                    }
                    (self.stage, self.obstacle) = (pause, Some(cause));
                }
            },
            Stage::Waiting(connection) => match connection.pump().pop() {
                Some(Message::Reply(reply)) => {
                    return Some(Outcome::Answered(reply.map_err(|error| error.on_rank(self.to))));
                }
                Some(Message::Absent(fate)) => return Some(Outcome::Gone(fate)),
                _ if connection.ended.is_some() => self.stage = pause,
                _ => {}
            },
        }
        None
    }

    /// Writes the start of the request, and returns the connection unless that is worth another try.
    fn send(&self, mut connection: Connection) -> Result<Option<Connection>> {
        let (peer, (body, descriptors)) = (&self.directory.peers[self.to.index()], self.letter);
        check_size("a request", body.len())?;
        if !descriptors.is_empty() && !connection.socket.reaches_this_user() {
            return Err(Error::unsupported(format!("{} belongs to another user", peer.describe(self.to))));
        }
        connection.send(
            Message::Request { to: peer.token, from: self.directory.rank, body: body.to_vec() }.encode(),
        );
        match connection.write(descriptors) {
            Ok(()) => Ok(Some(connection)),
            // Descriptors in flight count against the sender's limit until their receivers take them.
            Err(
                Errno::AGAIN
                | Errno::INTR
                | Errno::TOOMANYREFS
                | Errno::PIPE
                | Errno::CONNRESET
                | Errno::TIMEDOUT,
            ) => Ok(None),
            Err(cause) => Err(Error::system(format_args!("calling {}", peer.describe(self.to)), cause)),
        }
    }
}
