//! One rank's handle on a job.

use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, TryLockError};
use std::time::Duration;

use weftline_hal_core::exec::{OwnedStream, Session};
use weftline_hal_core::topology::Topology;
use weftline_hal_core::{
    Algorithm, Capability, Collective, Count, DataType, Device, Error, ErrorKind, Operator, Rank, Result,
    Stream,
};

use crate::call::Workbench;
use crate::completion::Worker;
use crate::config::{Config, Features, Membership};
use crate::control::UniqueId;
use crate::diagnosis;
use crate::geometry::Geometry;
use crate::hub::{Hub, lock};
use crate::memory::{Registry, Windows};
use crate::planner::Shape;
use crate::recorder::Report;
use crate::setup::{self, Obstacles, Ready};

/// One rank of a set that makes collective calls together.
///
/// All ranks must make the same collectives in the same order. If they do not, if one is lost, or if a
/// wait reaches the timeout, the communicator fails on every rank with an error that names the cause,
/// and stays failed. The output of each call that fails, or that comes after the failure, has all bits set.
///
/// Dropping a communicator waits for its queued work, and needs no other rank.
pub struct Communicator {
    pub(crate) hub: Arc<Hub>,
    pub(crate) topology: Arc<Topology>,
    pub(crate) geometry: Geometry,
    pub(crate) disabled: Features,
    pub(crate) is_blocking: bool,
    pub(crate) is_on_host: bool,
    pub(crate) registry: Mutex<Registry>,
    /// How many windows have been made.
    pub(crate) windows: AtomicU64,
    pub(crate) worker: Worker,
    session: ManuallyDrop<Arc<dyn Session>>,
    bench: Mutex<Workbench>,
    own_stream: OnceLock<Box<dyn OwnedStream>>,
    network: Option<String>,
    parent_ranks: Option<Vec<Rank>>,
    obstacles: Obstacles,
    multicast: Capability,
    membership: Membership,
    config: Config,
}

impl Communicator {
    /// Joins a job, and returns once every rank is ready. An error on one rank is an error on all.
    pub fn connect(membership: Membership, config: Config) -> Result<Self> {
        let Ready { hub, session, topology, geometry, planner, network, disabled, obstacles, multicast } =
            setup::connect(&membership, &config)?;
        *lock(&hub.session) = Some(session.clone());
        tracing::debug!(
            rank = hub.rank.0,
            size = topology.size(),
            domains = topology.domains().len(),
            network,
            "connected"
        );
        Ok(Self {
            is_blocking: hub.device.executor().limits(1).blocking,
            is_on_host: hub.device.memory().is_host_memory(),
            hub,
            topology,
            geometry,
            disabled,
            registry: Mutex::default(),
            windows: AtomicU64::new(0),
            worker: Worker::default(),
            session: ManuallyDrop::new(session),
            bench: Mutex::new(Workbench::new(planner)),
            own_stream: OnceLock::new(),
            network,
            parent_ranks: None,
            obstacles,
            multicast,
            membership,
            config,
        })
    }

    /// Instead of [`Self::connect`], for a rank that cannot take part: it gives the other ranks `reason`
    /// as their error, if they arrive within seconds, and returns it.
    pub fn decline(membership: &Membership, reason: Error) -> Error {
        setup::decline(membership, reason)
    }

    /// This rank.
    pub fn rank(&self) -> Rank {
        self.hub.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.topology.size()
    }

    /// This rank's device.
    pub fn device(&self) -> &Arc<dyn Device> {
        &self.hub.device
    }

    /// The links between the ranks, as they have agreed on them.
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// The name of the network provider, or `None` if every pair of ranks has a link.
    pub fn network(&self) -> Option<&str> {
        self.network.as_deref()
    }

    /// Whether this rank reaches the memory of `peer`'s device. If not, their traffic goes through host
    /// memory or the network, and this says why.
    pub fn peer_access(&self, peer: impl Into<Rank>) -> Capability {
        self.obstacles.to(&self.topology, peer.into())
    }

    /// Whether the ranks use multicast, and if not why.
    pub fn multicast(&self) -> Capability {
        self.multicast.clone()
    }

    /// The algorithm that a collective gets when it is issued alone. `count` is the length of the
    /// buffer for all-reduce, broadcast and reduce, and otherwise that of one rank's part.
    pub fn algorithm(
        &self,
        collective: Collective,
        data_type: DataType,
        operator: Operator,
        count: usize,
    ) -> Result<Algorithm> {
        let (root, count, width) = (Rank(0), Count(count), self.geometry.channels);
        let operator = if collective.reduces() { operator } else { Operator::Sum };
        self.take_turn()?.algorithm(&Shape {
            collective,
            data_type,
            operator,
            root,
            count,
            uneven: false,
            width,
        })
    }

    /// The communicator's failure, if it has had one. It waits for no call. The first time that it shows a
    /// failure, it makes sure that no more puts land in this rank's windows.
    #[inline]
    pub fn status(&self) -> Result<()> {
        self.hub.check_for_caller()
    }

    /// Passes on the outcome of a call that launches nothing. Its error may be how the program learns of a failure.
    pub(crate) fn showing<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|_| _ = self.status())
    }

    /// Waits for all that is queued on `stream`, and returns [`Self::status`].
    ///
    /// # Safety
    /// `stream` must be a live stream of this rank's device.
    pub unsafe fn synchronize(&self, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        if let Err(error) = unsafe { self.device().executor().synchronize(stream) } {
            // The device runs nothing more, so it will not do its part in anything.
            self.hub.fail(error);
            self.hub.leave();
        }
        self.status()
    }

    /// Fails the communicator on every rank, and ends its running and queued work. Any thread may call
    /// this, any number of times. It needs no other rank.
    pub fn abort(&self) {
        self.release_streams();
        self.hub.fail(diagnosis::aborted());
        Windows::close_all(&self.hub);
    }

    /// Like [`Self::abort`], on this rank alone. To the others it is as if it had dropped the
    /// communicator: they finish the calls in which it has done its part, and fail in those that need it.
    pub fn leave(&self) {
        leave(&self.hub);
    }

    /// [`Self::leave`] for a thread that does not hold the communicator. It also ends the wait in
    /// [`Self::close`], and does nothing afterwards.
    pub fn leaver(&self) -> impl Fn() + Send + Sync + use<> {
        let hub = Arc::downgrade(&self.hub);
        move || hub.upgrade().iter().for_each(|hub| leave(hub))
    }

    /// Lets the streams that failed calls [hold](Config::hold) go on, now and later.
    pub(crate) fn release_streams(&self) {
        self.hub.status().hold(Duration::ZERO);
    }

    /// Drops the communicator, which waits for its queued work, and says whether all of that succeeded.
    pub fn close(self) -> Result<()> {
        let hub = self.hub.clone();
        drop(self);
        hub.check()
    }

    /// The communicator's failure, if it has had one, and its last calls. Any thread may ask, at any time.
    pub fn report(&self) -> Report {
        self.hub.report(self.status().err())
    }

    /// For a communicator that came from [`Self::split`] or [`Self::shrink`], the number that each of its
    /// ranks has in the one that it came from.
    pub fn parent_ranks(&self) -> Option<&[Rank]> {
        self.parent_ranks.as_deref()
    }

    /// Connects as `rank` of those that are `members` here, with the same settings.
    pub(crate) fn descendant(&self, id: UniqueId, rank: Rank, members: Vec<Rank>) -> Result<Self> {
        let Membership { timeout, interface, .. } = self.membership.clone();
        let membership = Membership { timeout, interface, ..Membership::with_id(id, rank, members.len()) };
        let mut descendant = Self::connect(membership, self.config.clone())?;
        descendant.parent_ranks = Some(members);
        Ok(descendant)
    }

    #[inline]
    pub(crate) fn session(&self) -> &dyn Session {
        &**self.session
    }

    /// The right to issue calls. Threads take turns, unless a turn lasts as long as the work does.
    #[inline]
    pub(crate) fn take_turn(&self) -> Result<MutexGuard<'_, Workbench>> {
        match self.bench.try_lock() {
            Err(TryLockError::WouldBlock) if self.is_blocking => {
                let error = Error::new(ErrorKind::Busy, "another thread is in a call on this communicator");
                Err(error.on_rank(self.rank()).with_hint("issue calls that must overlap as a group"))
            }
            Err(TryLockError::WouldBlock) => Ok(lock(&self.bench)),
            Err(TryLockError::Poisoned(poisoned)) => Ok(poisoned.into_inner()),
            Ok(turn) => Ok(turn),
        }
    }

    /// Made on first use: a device has few hardware queues, and most callers bring their own streams.
    #[inline]
    pub(crate) fn own_stream(&self) -> Result<Stream> {
        if let Some(stream) = self.own_stream.get() {
            return Ok(stream.stream());
        }
        let stream = self.device().executor().create_stream()?;
        Ok(self.own_stream.get_or_init(|| stream).stream())
    }
}

fn leave(hub: &Hub) {
    hub.status().hold(Duration::ZERO);
    hub.leave();
    Windows::close_all(hub);
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // A forked child has none of the threads, and shares its sockets and memory with the parent.
        if self.hub.control.is_forked() {
            return;
        }
        self.release_streams();
        lock(&self.hub.session).take();
        // The wait for queued work belongs on this thread, not on one that is briefly using the session.
        while Arc::strong_count(&self.session) > 1 {
            std::thread::yield_now();
        }
        // SAFETY: the session is not used again.
        unsafe { ManuallyDrop::drop(&mut self.session) };
        Windows::close_all(&self.hub);
    }
}

impl std::fmt::Debug for Communicator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("Communicator");
        fields
            .field("rank", &self.rank().0)
            .field("size", &self.size())
            .field("device", &self.device().info().name);
        fields.finish_non_exhaustive()
    }
}
