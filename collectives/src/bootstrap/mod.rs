//! The bootstrap: how ranks find each other, agree during set-up, and hear of each other's failure.
//!
//! Ranks register with a [root], which checks them against each other and hands out the roster, the list of all
//! ranks' addresses. From then on each rank's [bootstrap thread](service) keeps connections to its neighbours in a
//! [tree], which carries gathers and floods and heals around ranks that are gone. Every connection is
//! authenticated. No collective's data passes through here.

mod agreement;
mod connection;
mod handover;
mod id;
mod interface;
mod join;
mod listener;
mod message;
#[cfg(any(test, fuzzing))]
pub mod parsers;
mod peer;
mod request;
mod root;
mod service;
mod socket;
#[cfg(test)]
mod tests;
mod tree;
mod user_secret;

use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;
use weftline_hal_core::{Error, ErrorKind, Rank, Result};

use self::connection::Credentials;
pub use self::id::UniqueId;
pub(crate) use self::interface::interface_nics;
use self::join::{Admission, Joiner};
use self::message::{Contribution, MAX_RANKS, check_size};
pub(crate) use self::peer::Peer;
pub(crate) use self::request::Directory;
use self::service::{Command, Shared};

/// How long past its deadline a rank waits to be told who is missing.
pub(crate) const GRACE: Duration = Duration::from_secs(2);

/// A deadline that never comes, and that still fits every clock.
pub(crate) const FOR_EVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// How long a wait may last before a warning says who is missing.
pub(crate) fn warning_time(timeout: Duration) -> Duration {
    (timeout / 4).min(Duration::from_secs(30))
}

/// How ranks find the bootstrap root.
#[derive(Clone)]
pub(crate) enum Rendezvous {
    Id(UniqueId),
    /// Rank 0 listens at `address`, which is `host:port`. An empty token stands for the user's own secret.
    Root {
        address: String,
        token: String,
        /// Keeps apart jobs that have the same secret.
        job: String,
    },
}

pub(crate) struct JoinOptions {
    pub rendezvous: Rendezvous,
    pub rank: Rank,
    pub size: usize,
    /// Bounds the rendezvous, and each gather and request.
    pub timeout: Duration,
    /// Whether a rank that has reached the bootstrap root waits there with no deadline.
    pub patient: bool,
    pub interface: Option<String>,
}

/// Reacts to other ranks. Every method runs on the one bootstrap thread, and must not wait for a rank.
pub(crate) trait Handler: Send + Sync {
    /// Answers [`Bootstrap::request`].
    fn request(&self, from: Rank, body: &[u8], descriptors: Vec<OwnedFd>) -> Result<Vec<u8>>;

    /// Another rank called [`Bootstrap::announce`].
    fn notice(&self, from: Rank, body: &[u8]);

    /// Another rank called [`Bootstrap::fail`] before this rank did. This is called at most once.
    fn failed(&self, error: Error);

    /// A rank dropped its [`Bootstrap`] (`clean`) or died. This is called once for each rank, after whatever that
    /// rank flooded before a clean exit. A departure is not itself a failure.
    fn gone(&self, rank: Rank, clean: bool);

    /// Called about every 50 ms.
    fn tick(&self);
}

/// One rank's connection to the other ranks of a communicator. Dropping it says goodbye to them.
pub(crate) struct Bootstrap {
    rank: Rank,
    peers: Arc<[Peer]>,
    credentials: Credentials,
    timeout: Duration,
    shared: Arc<Shared>,
    commands: Sender<Command>,
    thread: Option<JoinHandle<()>>,
    /// The process in which `thread` runs. A forked child sees another id, and must not use the thread.
    pid: u32,
}

impl Bootstrap {
    /// Returns once every rank has arrived.
    pub fn join(options: JoinOptions) -> Result<Self> {
        let JoinOptions { rank, size, .. } = options;
        if size == 0 || size > MAX_RANKS {
            return Err(Error::invalid(format!("a communicator has 1 to {MAX_RANKS} ranks, not {size}")));
        }
        let mut joiner = Joiner::new(&options)?;
        if rank.index() >= size {
            // Joining tells the other ranks of the bad rank number, but is not worth a long wait.
            joiner.deadline = joiner.deadline.min(after(GRACE));
        }
        let admission = joiner.arrive();
        let was_heard = admission.as_ref().map_or_else(|error| error.peer().is_some(), |_| true);
        let bootstrap = admission.and_then(|admission| Self::start(&options, admission, joiner.deadline));
        let root_thread = match &options.rendezvous {
            Rendezvous::Id(id) if was_heard => id.take_root_thread(),
            _ => joiner.root_thread,
        };
        let is_over = bootstrap.as_ref().map_or_else(|error| error.peer().is_some(), |_| true);
        if let Some(root_thread) = root_thread.filter(|_| is_over) {
            root_thread.finish();
        }
        match bootstrap {
            Err(_) if rank.index() >= size && !was_heard => {
                Err(Error::invalid(format!("{rank} is out of range for {size} ranks")))
            }
            bootstrap => bootstrap.map_err(|error| error.on_rank(rank)),
        }
    }

    fn start(options: &JoinOptions, admission: Admission, deadline: Instant) -> Result<Self> {
        let credentials = Credentials { secret: admission.secret, name: options.rank.0 };
        let shared = Arc::new(Shared::new(options.size)?);
        let (commands, inbox) = mpsc::channel();
        let (met, roster) = mpsc::channel();
        let thread = service::spawn(options, admission, Arc::clone(&shared), inbox, met)?;
        let mut bootstrap = Self {
            rank: options.rank,
            peers: Arc::new([]),
            credentials,
            timeout: options.timeout,
            shared,
            commands,
            thread: Some(thread),
            pid: std::process::id(),
        };
        let patience = (deadline + GRACE).saturating_duration_since(Instant::now());
        bootstrap.peers = roster.recv_timeout(patience).map_err(|_| {
            Error::new(
                ErrorKind::Timeout,
                "timed out waiting for all ranks to meet, and the root fell silent",
            )
        })??;
        Ok(bootstrap)
    }

    /// Sets the handler for other ranks' messages, and replays to it the events so far.
    pub fn set_handler(&self, handler: Weak<dyn Handler>) {
        self.submit(Command::SetHandler(handler));
    }

    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// The longest wait for a rank that is not known to live.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Every rank, in order.
    pub fn peers(&self) -> &[Peer] {
        &self.peers
    }

    /// A rank's name in messages, such as "rank 2 (host node7, pid 4711)".
    pub fn describe(&self, rank: Rank) -> String {
        peer::describe(&self.peers, rank)
    }

    /// The address at which other ranks reach this one.
    pub fn local_address(&self) -> IpAddr {
        self.peers[self.rank.index()].address.ip()
    }

    /// A key that all ranks of this communicator have, and no other.
    pub fn secret(&self) -> [u8; 32] {
        self.credentials.secret
    }

    /// Gives every rank every rank's value. All must name the same `stage`. Once a gather has failed, all later
    /// ones do. Neither the bootstrap thread nor two threads at once may call this.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, stage: &str, value: T) -> Result<Vec<T>> {
        self.gather(stage, value, None)
    }

    /// Like [`Self::all_gather`], with no deadline. It calls `probe` a few times a second, and gives up at its
    /// first error, which must be a failure of the communicator.
    pub fn all_gather_patiently<T: Serialize + DeserializeOwned>(
        &self,
        stage: &str,
        value: T,
        probe: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Vec<T>> {
        self.gather(stage, value, Some(probe))
    }

    fn gather<T: Serialize + DeserializeOwned>(
        &self,
        stage: &str,
        value: T,
        mut probe: Option<&mut dyn FnMut() -> Result<()>>,
    ) -> Result<Vec<T>> {
        self.check_caller()?;
        let bytes = postcard::to_stdvec(&value)
            .map_err(|cause| Error::invalid(format!("encoding the value for {stage:?}: {cause}")))?;
        check_size("a gathered value", bytes.len() + stage.len())?;
        let (reply, answer) = mpsc::channel();
        let deadline = probe.is_none().then(|| after(self.timeout));
        self.submit(Command::Gather(Contribution { stage: stage.into(), bytes }, deadline, reply));
        // This loop needs no deadline: the bootstrap thread keeps one, and drops the sender if it ends.
        let values = loop {
            match answer.recv_timeout(Duration::from_millis(100)) {
                Ok(values) => break values?,
                Err(mpsc::RecvTimeoutError::Timeout) => probe.iter_mut().try_for_each(|probe| probe())?,
                Err(_) => return Err(Error::new(ErrorKind::Aborted, "the bootstrap thread has ended")),
            }
        };
        let decode = |(bytes, rank): (&Vec<u8>, u32)| {
            postcard::from_bytes(bytes).map_err(|cause| {
                let message =
                    format!("{} sent a bad value for {stage:?}: {cause}", self.describe(Rank(rank)));
                Error::new(ErrorKind::Mismatch, message).with_peer(Rank(rank))
            })
        };
        values.iter().zip(0..).map(decode).collect()
    }

    /// Sends `body` to every other rank's handler, without waiting.
    pub fn announce(&self, body: &[u8]) {
        self.submit(match check_size("a notice", body.len()) {
            Ok(()) => Command::Announce(body.to_vec()),
            Err(error) => Command::Fail(error),
        });
    }

    /// Tells every other rank that the communicator has failed, without waiting. Only the first failure
    /// counts.
    pub fn fail(&self, error: Error) {
        self.submit(Command::Fail(error));
    }

    fn submit(&self, command: Command) {
        if !self.is_forked() && self.commands.send(command).is_ok() {
            self.shared.wake();
        }
    }

    pub fn is_forked(&self) -> bool {
        self.pid != std::process::id()
    }

    fn is_service_thread(&self) -> bool {
        self.thread.as_ref().is_some_and(|thread| thread.thread().id() == std::thread::current().id())
    }

    /// Refuses callers that would wait for a thread which cannot answer them.
    pub fn check_caller(&self) -> Result<()> {
        if self.is_forked() {
            return Err(Error::invalid("a communicator cannot be used in a forked child"));
        }
        if self.is_service_thread() {
            return Err(Error::invalid("the bootstrap thread cannot wait for other ranks"));
        }
        Ok(())
    }
}

impl Drop for Bootstrap {
    fn drop(&mut self) {
        if self.is_forked() {
            // The thread exists only in the parent, and may have held the channel's lock at the fork.
            std::mem::forget((self.thread.take(), self.commands.clone()));
            return;
        }
        self.submit(Command::Leave);
        if !self.is_service_thread()
            && let Some(thread) = self.thread.take()
        {
            let _ = thread.join();
        }
    }
}

/// The time `duration` from now. A duration too long to represent becomes a century.
pub(crate) fn after(duration: Duration) -> Instant {
    Instant::now() + duration.min(Duration::from_secs(100 * 365 * 86_400))
}

/// Whether this process has run out of descriptors or memory.
fn is_exhaustion(cause: &std::io::Error) -> bool {
    matches!(Errno::from_io_error(cause), Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM))
}
