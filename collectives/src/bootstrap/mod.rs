//! The bootstrap: how ranks find each other, agree during set-up, and hear of each other's failure.
//!
//! Ranks register with a [root], which checks them against each other and hands out the roster, the list of all
//! ranks' addresses. From then on each rank is a [member] of a [tree], which carries gathers and floods and heals around
//! ranks that are gone. One thread, that of the process's [node], drives all its members. Every connection is
//! authenticated. No collective's data passes through here.

mod agreement;
mod connection;
mod dialler;
mod handover;
mod id;
mod join;
mod listener;
mod lobby;
mod member;
mod message;
mod node;
#[cfg(any(test, fuzzing))]
pub mod parsers;
mod peer;
mod request;
mod root;
#[cfg(test)]
mod tests;
mod tree;
mod user_secret;
mod venue;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use weftline_hal_core::net::AddressFamily;
use weftline_hal_core::{Error, ErrorKind, Rank, Result, interrupt};
use weftline_hal_support::auth;
use weftline_hal_support::clock::Moment;
use weftline_hal_support::sockets::{Ports, Scope};

use self::dialler::Dialler;
pub use self::id::UniqueId;
use self::join::{Admission, Joiner};
pub(crate) use self::lobby::Lobby;
use self::member::{Command, Member, Shared};
pub use self::message::MAX_RANKS;
use self::message::{Contribution, Summons, Verdict, check_size};
use self::node::Node;
pub use self::node::STATUS_SOCKET_PREFIX;
pub(crate) use self::node::{Reply, Reporter};
pub(crate) use self::peer::{Fate, Name, Peer};
pub(crate) use self::request::{Directory, Outcome};
use self::venue::Venue;
use crate::sync::lock;

/// The remedy for a connection that cannot be made.
const FIREWALL: &str = "behind a firewall, set WEFTLINE_PORTS to ports that are open";

/// How long a host that has never answered is tried, before it counts as out of reach.
fn reach_time(timeout: Duration) -> Duration {
    (timeout / 2).min(Duration::from_secs(8))
}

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
    /// The root is reached at `address`, which is `host:port`. An empty token stands for the user's own secret.
    Root {
        address: String,
        token: String,
        /// Keeps apart jobs that have the same secret.
        job: String,
    },
}

#[derive(Clone)]
pub(crate) struct JoinOptions {
    pub rendezvous: Rendezvous,
    pub rank: Rank,
    pub size: usize,
    /// Bounds the rendezvous, and each gather and request.
    pub timeout: Duration,
    /// Whether a rank that has reached the bootstrap root waits there with no deadline.
    pub patient: bool,
    /// How long a host may be silent before its ranks are lost.
    pub silence: Duration,
    pub interface: Option<String>,
    pub family: Option<AddressFamily>,
    pub ports: Ports,
    pub reporter: Reporter,
}

/// What a rank brings from the communicator that a new one is made of.
pub(crate) struct Descent<'a> {
    pub original_rank: Rank,
    /// How long the rendezvous may take.
    pub patience: Duration,
    /// Ends the rendezvous with its error. Only the old communicator knows of a rank that has died on its way.
    pub watch: &'a dyn Fn() -> Result<()>,
    /// Why the rendezvous cannot succeed, if this rank knows already.
    pub failure: Option<Error>,
}

/// Reacts to other ranks. Every method runs on the process's one bootstrap thread, and must not wait.
pub(crate) trait Handler: Send + Sync {
    /// Answers [`Bootstrap::request`].
    fn request(&self, from: Rank, body: &[u8], descriptors: Vec<OwnedFd>, reply: Reply);

    /// Another rank called [`Bootstrap::announce`].
    fn notice(&self, from: Rank, body: &[u8]);

    /// Another rank called [`Bootstrap::fail`] before this rank did. This is called at most once.
    fn failed(&self, error: Error);

    /// A rank has dropped its [`Bootstrap`], died or been cut off. This is called once for each rank, after whatever that
    /// rank flooded before a clean exit, and once more before that if it [resigns](Bootstrap::resign). A departure is
    /// not itself a failure.
    fn gone(&self, rank: Rank, fate: Fate);

    /// Called about every 50 ms.
    fn tick(&self, now: Moment);
}

/// One rank's connection to the other ranks of a communicator. Dropping it says goodbye to them.
pub(crate) struct Bootstrap {
    directory: Directory,
    token: u64,
    secret: [u8; 32],
    timeout: Duration,
    silence: Duration,
    scope: Scope,
    ports: Ports,
    /// What the goodbye will say.
    fate: Mutex<Fate>,
    node: Arc<Node>,
}

impl Bootstrap {
    /// Returns once every rank has arrived, or a running job has taken this rank in. The rank and the size are then
    /// those that it has in that job.
    pub fn join(options: JoinOptions, descent: Option<Descent<'_>>) -> Result<Self> {
        let JoinOptions { rank, size, timeout, .. } = options;
        if size == 0 || size > MAX_RANKS {
            return Err(Error::invalid(format!("a communicator has 1 to {MAX_RANKS} ranks, not {size}")));
        }
        let mut me = Peer::this(descent.as_ref().map_or(rank, |descent| descent.original_rank));
        me.is_veteran = descent.is_some();
        let descent = descent.unwrap_or(Descent {
            original_rank: rank,
            patience: timeout,
            watch: &|| Ok(()),
            failure: None,
        });
        let deadline = Moment::after(timeout);
        loop {
            let Summons { id, rank: new_rank, size } = match Self::meet(&options, me.clone(), &descent) {
                Ok(Ok(bootstrap)) => return Ok(bootstrap),
                Ok(Err(summons)) => summons,
                Err(error) => return Err(error.on_rank(rank)),
            };
            let options =
                JoinOptions { rendezvous: Rendezvous::Id(id), rank: new_rank, size, ..options.clone() };
            match Self::meet(&options, me.clone(), &descent) {
                Ok(Ok(bootstrap)) => return Ok(bootstrap),
                Err(error) if deadline.has_come() => return Err(error.on_rank(rank)),
                // The job may try again, so the rank goes back to its root address.
                Err(error) => tracing::warn!("{rank} was not taken into its job, and waits again: {error}"),
                Ok(Err(_)) => {}
            }
        }
    }

    fn meet(options: &JoinOptions, mut me: Peer, descent: &Descent<'_>) -> Result<Result<Self, Summons>> {
        let (mut venue, (sender, verdicts), is_veteran) =
            (Venue::new(options)?, mpsc::channel(), me.is_veteran);
        let enrolled = Self::enrol(options, &mut me, venue.loopback(), sender);
        let bound = descent
            .failure
            .clone()
            .map_or(enrolled.as_ref().map(|(_, bound)| bound.clone()).map_err(Error::clone), Err);
        let is_in_range = options.rank.index() < options.size;
        // Joining tells the other ranks of this one's trouble, but is not worth a long wait.
        let patience =
            if is_in_range && bound.is_ok() { descent.patience } else { descent.patience.min(GRACE) };
        let (began, trouble, watch) = (Moment::now(), bound.as_ref().err().cloned(), descent.watch);
        let deadline = began + patience;
        let scope = enrolled.as_ref().map_or(Scope::Everywhere, |(bootstrap, _)| bootstrap.scope.clone());
        let admission = Joiner {
            options,
            scope,
            venue: &mut venue,
            me,
            bound,
            verdicts,
            watch: &|| interrupt::check().and_then(|()| watch()),
            began,
            deadline,
            has_warned: false,
        }
        .arrive();

        let is_stranger =
            matches!(&admission, Err(error) if error.kind() == ErrorKind::Mismatch && error.peer().is_none());
        let root = match &options.rendezvous {
            // A rank that was turned away must not end the rendezvous, even from within the root's process.
            Rendezvous::Id(_) if is_stranger => None,
            Rendezvous::Id(id) => id.take_root_thread(),
            Rendezvous::Root { .. } => venue.root.take(),
        };
        if let Some(root) = root {
            // The other ranks at a root address may yet find another root there.
            let failure =
                admission.as_ref().err().filter(|_| matches!(options.rendezvous, Rendezvous::Id(_)));
            root.end(failure.cloned().map_or(Verdict::Again, Verdict::Refused));
            // The ranks of an old communicator hear of a failure there, so they need not be waited for.
            // Nor does an interrupted rank wait for latecomers to hear of it.
            let is_interrupted = failure.is_some() && interrupt::check().is_err();
            if admission.is_ok() || !(is_veteran || is_interrupted) {
                root.finish();
            }
        }
        match admission {
            Ok(Admission::Met { secret, peers }) => {
                let (mut bootstrap, _) = enrolled?;
                (bootstrap.secret, bootstrap.directory.peers) = (secret, peers.clone().into());
                bootstrap.submit(Command::Conclude(Verdict::Met(peers)));
                Ok(Ok(bootstrap))
            }
            Ok(Admission::Summoned(summons)) => Ok(Err(summons)),
            Err(error) if error.peer().is_some() => Err(error),
            Err(_) if !is_in_range => {
                Err(Error::invalid(format!("{} is out of range for {} ranks", options.rank, options.size)))
            }
            Err(error) => Err(trouble.unwrap_or(error)),
        }
    }

    /// Makes this rank a member of the process's node, completes `me`, and says to which addresses the node's listeners
    /// for it are bound. A job that keeps to `loopback` listens nowhere else.
    fn enrol(
        options: &JoinOptions,
        me: &mut Peer,
        loopback: Option<IpAddr>,
        verdicts: Sender<Verdict>,
    ) -> Result<(Self, Vec<SocketAddr>)> {
        let (scope, ports) = match (&options.interface, loopback) {
            (None, Some(ip)) => (Scope::Address(ip), None),
            (list, _) => (Scope::new(list.as_deref(), options.family)?, options.ports.clone()),
        };
        let (node, token) = (Node::of(me, options.reporter)?, u64::from_le_bytes(auth::random()?));
        let bound = node.listen(&scope, &ports)?;
        (me.node, me.key, me.token) = (node.name, node.key, token);
        let dialler = Dialler::new(me.network, &scope, node.routes.clone());
        let directory = Directory {
            rank: options.rank,
            peers: Arc::new([]),
            dialler,
            shared: Arc::new(Shared::new(options.size)),
        };
        node.mailbox.send(node::Command::Enrol(Box::new(Member::new(
            options,
            token,
            directory.clone(),
            verdicts,
        ))));
        let (&JoinOptions { timeout, silence, .. }, fate) = (options, Mutex::new(Fate::Withdrew));
        Ok((Self { directory, token, secret: [0; 32], timeout, silence, scope, ports, fate, node }, bound))
    }

    /// Sets the handler for other ranks' messages, and replays to it the events so far.
    pub fn set_handler(&self, handler: Weak<dyn Handler>) {
        self.submit(Command::SetHandler(handler));
    }

    pub fn directory(&self) -> &Directory {
        &self.directory
    }

    pub fn rank(&self) -> Rank {
        self.directory.rank
    }

    /// The longest wait for a rank that is not known to live.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// How long a host may be silent before its ranks are lost.
    pub fn silence(&self) -> Duration {
        self.silence
    }

    /// Every rank, in order.
    pub fn peers(&self) -> &[Peer] {
        &self.directory.peers
    }

    /// A rank's name in messages, such as "rank 2 (host node7, pid 4711)".
    pub fn describe(&self, rank: Rank) -> String {
        self.directory.describe(rank)
    }

    /// The address at which other ranks most likely reach this one.
    pub fn local_address(&self) -> IpAddr {
        self.peers()[self.rank().index()].addresses.first().map_or(Ipv4Addr::LOCALHOST.into(), SocketAddr::ip)
    }

    /// Whether other hosts may need any of this one's addresses.
    pub fn offers_all_addresses(&self) -> bool {
        self.scope.is_everywhere() && self.peers().iter().any(|peer| peer.host != 0)
    }

    /// The only family of addresses that this rank uses.
    pub fn family(&self) -> Option<AddressFamily> {
        self.scope.family()
    }

    /// The ports on which this rank may listen.
    pub fn ports(&self) -> &Ports {
        &self.ports
    }

    /// A fresh id, whose root listens where this rank does.
    pub fn new_id(&self) -> Result<UniqueId> {
        UniqueId::open(&self.scope, &self.ports, Some(self.local_address()), false)
    }

    /// A key that all ranks of this communicator have, and no other.
    pub fn secret(&self) -> [u8; 32] {
        self.secret
    }

    /// What this rank's goodbye will say. At first that is [`Fate::Withdrew`].
    pub fn fate(&self) -> Fate {
        *lock(&self.fate)
    }

    pub fn set_fate(&self, fate: Fate) {
        *lock(&self.fate) = fate;
    }

    /// The ranks that have joined a running job in making this communicator.
    pub fn newcomers(&self) -> Vec<Rank> {
        let has_grown = self.peers().iter().any(|peer| peer.is_veteran);
        (0..)
            .map(Rank)
            .zip(self.peers())
            .filter(|(_, peer)| has_grown && !peer.is_veteran)
            .map(|(rank, _)| rank)
            .collect()
    }

    /// Has the host of `rank` probed, although this rank may have no link to it.
    pub fn doubt(&self, rank: Rank) {
        self.submit(Command::Doubt(rank));
    }

    /// Gives every rank every rank's value. All must name the same `stage`. Once a gather has failed, all later
    /// ones do. Neither the bootstrap thread nor two threads at once may call this.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, stage: &str, value: T) -> Result<Vec<T>> {
        self.all_gather_probing(stage, value, false, &mut || Ok(()))
    }

    /// Like [`Self::all_gather`], with no deadline if it `is_patient`. It calls `probe` a few times a second, and gives
    /// up at its first error, which must be a failure of the communicator.
    pub fn all_gather_probing<T: Serialize + DeserializeOwned>(
        &self,
        stage: &str,
        value: T,
        is_patient: bool,
        probe: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Vec<T>> {
        self.check_caller()?;
        let bytes = postcard::to_stdvec(&value)
            .map_err(|cause| Error::invalid(format!("encoding the value for {stage:?}: {cause}")))?;
        check_size("a gathered value", bytes.len() + stage.len())?;
        let (reply, answer) = mpsc::channel();
        let deadline = (!is_patient).then(|| Moment::after(self.timeout));
        self.submit(Command::Gather(Contribution { stage: stage.into(), bytes }, deadline, reply));
        // This loop needs no deadline: the bootstrap thread keeps one, and drops the sender if it ends.
        let values = loop {
            match answer.recv_timeout(Duration::from_millis(100)) {
                Ok(values) => break values?,
                Err(mpsc::RecvTimeoutError::Timeout) => {
                    interrupt::check().inspect_err(|error| self.fail(error.clone()))?;
                    probe()?
                }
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

    /// Tells every other rank, without waiting, that this one takes part in nothing more. Their gathers fail if they
    /// lack its value, and its own fail with `error`. It still passes messages on and answers requests.
    pub fn resign(&self, error: Error) {
        self.submit(Command::Resign(self.fate(), error));
    }

    fn submit(&self, command: Command) {
        if !self.is_forked() {
            self.node.mailbox.send(node::Command::For(self.token, command));
        }
    }

    pub fn is_forked(&self) -> bool {
        self.node.is_forked()
    }

    /// Refuses callers that would wait for a thread which cannot answer them.
    pub fn check_caller(&self) -> Result<()> {
        if self.is_forked() {
            return Err(Error::invalid("a communicator cannot be used in a forked child"));
        }
        if self.node.is_own_thread() {
            return Err(Error::invalid("the bootstrap thread cannot wait for other ranks"));
        }
        Ok(())
    }
}

impl Drop for Bootstrap {
    fn drop(&mut self) {
        if self.is_forked() {
            return;
        }
        let (done, gone) = mpsc::channel();
        self.submit(Command::Leave(self.fate(), done));
        if !self.node.is_own_thread() {
            let _ = gone.recv();
        }
    }
}
