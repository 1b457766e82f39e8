//! One rank's handle on a job.

mod group;
mod inference;
mod issue;
mod memory;
mod shortcuts;
mod stream_waits;
mod tuning;

use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, TryLockError, Weak};
use std::time::Duration;

use weftline_hal_core::exec::{Batch, OwnedStream, Session, Work};
use weftline_hal_core::topology::Topology;
use weftline_hal_core::{
    Address, Algorithm, Capability, Collective, Count, DataType, Device, Error, Operator, Rank, Result,
    Stream,
};

pub use self::group::Group;
use crate::bootstrap::{Descent, FOR_EVER, Lobby, Rendezvous};
use crate::call::{Caller, LaunchBuilder};
use crate::config::{Config, Membership};
use crate::diagnosis;
use crate::explain::{self, Explanation, Question};
use crate::geometry::Geometry;
use crate::health::Health;
use crate::job_status::{self, JobStatus};
use crate::memory::{MemoryManager, Windows};
use crate::planner::CallShape;
use crate::proxy::Forecast;
use crate::recorder::Report;
use crate::setup::{self, Obstacles, Ready, Resources};
use crate::survivors::Survivors;
use crate::sync::lock;
use crate::task_thread::TaskThread;
use crate::topology_facts::tuning::JobShape;

/// One rank of a set that makes collective calls together.
///
/// All ranks must make the same collectives in the same order. If they do not, if one is lost, or if a
/// wait reaches the timeout, the communicator fails on every rank with an error that names the cause,
/// and stays failed. The output of each call that fails, or that comes after the failure, has all bits set.
///
/// Dropping a communicator waits for its queued work, and needs no other rank.
pub struct Communicator {
    // These three drop first, so that the rank says goodbye before slower resources are released.
    pub(crate) health: Arc<Health>,
    pub(crate) survivors: Arc<Survivors>,
    pub(crate) memory: MemoryManager,
    rank: Rank,
    topology: Arc<Topology>,
    geometry: Geometry,
    arena: Address,
    last_workers: AtomicU32,
    /// Whether a launch returns only once its work has ended, as on the host backend.
    pub(crate) is_blocking: bool,
    /// Whether it can be known that all work has ended.
    pub(crate) reports_idle: Capability,
    is_on_host: bool,
    pub(crate) task_thread: TaskThread,
    session: ManuallyDrop<Arc<dyn Session>>,
    pub(crate) resources: Weak<Resources>,
    builder: Mutex<LaunchBuilder>,
    own_stream: OnceLock<Box<dyn OwnedStream>>,
    forecast: Option<Forecast>,
    pub(crate) parent_ranks: Option<Vec<Rank>>,
    /// Where newcomers wait, if the job met at a root address.
    pub(crate) lobby: Option<Arc<Lobby>>,
    /// Whether this rank has told the others to attend that address.
    pub(crate) has_opened_lobby: AtomicBool,
    obstacles: Obstacles,
    multicast: Capability,
    shape: JobShape,
    pub(crate) membership: Membership,
    pub(crate) config: Config,
}

impl Communicator {
    /// Joins a job, and returns once every rank is ready. An error on one rank is an error on all.
    ///
    /// At a root address, a job that is already running may [take the rank in](Self::grow) instead. The rank and the
    /// size can then differ from those of `membership`.
    pub fn connect(membership: Membership, config: Config) -> Result<Self> {
        let has_address = matches!(membership.rendezvous, Rendezvous::Root { .. });
        let lobby = has_address.then(|| Arc::new(Lobby::new(setup::join_options(&membership))));
        Self::establish(membership, config, None, lobby)
    }

    pub(crate) fn establish(
        membership: Membership,
        config: Config,
        descent: Option<Descent<'_>>,
        lobby: Option<Arc<Lobby>>,
    ) -> Result<Self> {
        let Ready {
            health,
            memory,
            survivors,
            session,
            resources,
            topology,
            geometry,
            arena,
            planner,
            forecast,
            obstacles,
            multicast,
            shape,
        } = setup::connect(
            &membership,
            &config,
            descent,
            lobby.as_ref().map_or_else(Weak::new, Arc::downgrade),
        )?;
        let rank = health.bootstrap.rank();
        if let Some(lobby) = &lobby {
            lobby.set_role(rank == Rank(0));
            if !health.bootstrap.newcomers().is_empty() {
                lobby.open();
            }
        }
        let is_blocking = config.device.executor().limits(1).blocking;
        health.attach(session.clone(), is_blocking).inspect_err(|error| _ = health.fail(error.clone()))?;
        tracing::debug!(
            rank = rank.0,
            size = topology.size(),
            domains = topology.domains().len(),
            network = topology.conditions().provider,
            "connected"
        );
        Ok(Self {
            is_blocking,
            reports_idle: if is_blocking { Ok(()) } else { session.is_idle().map(drop) },
            is_on_host: config.device.memory().is_host_memory(),
            health,
            survivors,
            memory,
            rank,
            topology,
            geometry,
            arena,
            last_workers: 0.into(),
            task_thread: TaskThread::new("weftline-work", FOR_EVER),
            session: ManuallyDrop::new(session),
            resources,
            builder: Mutex::new(LaunchBuilder::new(planner)),
            own_stream: OnceLock::new(),
            forecast,
            parent_ranks: None,
            lobby,
            has_opened_lobby: false.into(),
            obstacles,
            multicast,
            shape,
            membership,
            config,
        })
    }

    /// Replaces [`Self::connect`] for a rank that cannot take part. Other ranks that arrive within seconds get
    /// `reason` as their error, and so does the caller.
    pub fn decline(membership: &Membership, reason: Error) -> Error {
        setup::decline(membership, reason)
    }

    /// This rank.
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.topology.size()
    }

    /// This rank's device.
    pub fn device(&self) -> &Arc<dyn Device> {
        &self.config.device
    }

    /// The links between the ranks, as they have agreed on them.
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// The name of the network provider, or `None` if every pair of ranks has a link.
    pub fn network(&self) -> Option<&str> {
        self.topology.conditions().provider.as_deref()
    }

    /// Whether this rank reaches the memory of `peer`'s device. If not, their traffic goes through host memory or
    /// the network, and the result says why.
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
        let shape = CallShape::new(collective, data_type, Count(count));
        let operator = if collective.reduces() { operator } else { Operator::Sum };
        self.take_turn()?.algorithm(&CallShape { operator, width: self.geometry.channels, ..shape })
    }

    /// The most workers in one launch of the last operation or group. On a GPU, a worker is a block.
    pub fn last_workers(&self) -> u32 {
        self.last_workers.load(Ordering::Relaxed)
    }

    /// How this communicator plans a call that is issued alone. The communicator's own algorithm, reproducible mode
    /// and model apply, and not those of the question.
    pub fn explain(&self, question: &Question) -> Result<Explanation> {
        let selector = self.take_turn()?.selector().clone();
        explain::answer(&selector, question)
    }

    /// The communicator's failure, if it has had one. A rank that was killed or is on a lost host is a failure, even
    /// if no call has needed it. This waits for no call. Before it first returns a failure, it makes sure that no more
    /// puts land in this rank's windows.
    #[inline]
    pub fn status(&self) -> Result<()> {
        self.health.count_the_killed();
        self.work_status()
    }

    /// Like [`Self::status`], but a rank that was killed is no failure until a call needs it. This suits programs
    /// whose ranks may end with `_exit` as soon as their own last call has.
    #[inline]
    pub fn work_status(&self) -> Result<()> {
        self.health.check().inspect_err(|_| self.memory.windows.close_all())
    }

    /// [`Self::work_status`] for a holder that must not keep the rank in the job. It also works after the rank has left.
    pub(crate) fn detached_status(&self) -> impl Fn() -> Result<()> + Send + Sync + use<> {
        let (windows, failure) = (Arc::downgrade(&self.memory.windows), self.health.failure_cell());
        move || match windows.upgrade() {
            Some(windows) => windows.check_for_caller(),
            None => failure.get().cloned().map_or(Ok(()), Err),
        }
    }

    /// The error for a call with bad arguments. A failed communicator reports its failure instead.
    fn refusal(&self, error: Error) -> Error {
        self.work_status().err().unwrap_or(error.on_rank(self.rank))
    }

    #[inline]
    fn caller<'a>(&'a self, may_be_in_graph: &'a dyn Fn(Address) -> bool) -> Caller<'a> {
        let Self { rank, topology, geometry, memory, .. } = self;
        let device_memory = (!self.is_on_host).then(|| self.device().memory());
        Caller {
            rank: *rank,
            size: self.size(),
            arena: self.arena,
            device_memory,
            may_be_in_graph,
            topology,
            geometry,
            memory,
        }
    }

    /// Passes on the outcome of a call that launches nothing. An error may be how the program learns of a failure,
    /// so the windows are closed first, as in [`Self::status`].
    pub(crate) fn showing<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|_| _ = self.work_status())
    }

    /// Waits for all that is queued on `stream`, and returns [`Self::work_status`].
    ///
    /// # Safety
    /// `stream` must be a live stream of this rank's device.
    pub unsafe fn synchronize(&self, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        if let Err(error) = unsafe { self.device().executor().synchronize(stream) } {
            // The device runs nothing more, so peers must not wait for this rank's part in any call.
            self.health.fail(error);
            self.health.leave();
        }
        self.work_status()
    }

    /// Fails the communicator on every rank, and ends its running and queued work. Any thread may call this, any
    /// number of times, and no other rank has to.
    pub fn abort(&self) {
        self.release_streams();
        self.health.fail(diagnosis::aborted());
        self.memory.windows.close_all();
    }

    /// Like [`Self::abort`], on this rank alone. Peers see a rank that has dropped the communicator: they finish
    /// the calls in which it has done its part, and fail in those that need it.
    pub fn leave(&self) {
        leave(&self.health, &self.memory.windows);
    }

    /// [`Self::leave`] for a thread that does not hold the communicator. The closure also ends the wait in
    /// [`Self::close`], and does nothing once the communicator is gone.
    pub fn leaver(&self) -> impl Fn() + Send + Sync + use<> {
        let (health, windows) = (Arc::downgrade(&self.health), Arc::downgrade(&self.memory.windows));
        move || {
            if let (Some(health), Some(windows)) = (health.upgrade(), windows.upgrade()) {
                leave(&health, &windows);
            }
        }
    }

    /// Lets the streams that failed calls [hold](Config::hold) go on, now and later.
    pub(crate) fn release_streams(&self) {
        self.health.status().hold(Duration::ZERO);
    }

    /// Drops the communicator, which waits for its queued work, and says whether all of that succeeded.
    pub fn close(self) -> Result<()> {
        let health = self.health.clone();
        drop(self);
        health.check()
    }

    /// The communicator's failure, if it has had one, and its last calls. Any thread may ask, at any time.
    pub fn report(&self) -> Report {
        self.health.report(self.work_status().err())
    }

    /// For a communicator that came from [`Self::split`] or [`Self::shrink`], the number that each of its
    /// ranks has in the one that it came from.
    pub fn parent_ranks(&self) -> Option<&[Rank]> {
        self.parent_ranks.as_deref()
    }

    /// Every rank's state and counters. Any thread may ask at any time, also while calls hang, and no other rank has
    /// to. Each rank has a second to answer.
    pub fn job_status(&self) -> Result<JobStatus> {
        self.health.bootstrap.check_caller()?;
        Ok(job_status::survey(self.health.bootstrap.directory(), &mut Default::default()))
    }

    /// `work` as a batch that is about to be launched, which the network proxy is told.
    #[inline]
    fn batch<'a>(&'a self, work: &'a [Work], workers: u32) -> Batch<'a> {
        if let Some(forecast) = &self.forecast {
            forecast.announce(work);
        }
        work.iter()
            .filter_map(|work| work.call.timeout)
            .for_each(|limit| self.health.stalls.expect_limit(limit));
        Batch::new(self.session(), work, workers)
    }

    #[inline]
    pub(crate) fn session(&self) -> &dyn Session {
        &**self.session
    }

    /// Takes the right to issue calls. A second thread waits for its turn, except on a blocking backend: there a
    /// turn lasts as long as the work, and waiting could deadlock, so the thread gets an error.
    #[inline]
    pub(crate) fn take_turn(&self) -> Result<MutexGuard<'_, LaunchBuilder>> {
        match self.builder.try_lock() {
            Err(TryLockError::WouldBlock) if self.is_blocking => Err(diagnosis::busy().on_rank(self.rank())),
            Err(TryLockError::WouldBlock) => Ok(lock(&self.builder)),
            Err(TryLockError::Poisoned(poisoned)) => Ok(poisoned.into_inner()),
            Ok(turn) => Ok(turn),
        }
    }

    /// [`Self::take_turn`] for a launch, which a suspended communicator refuses.
    #[inline]
    pub(crate) fn take_turn_to_launch(&self) -> Result<MutexGuard<'_, LaunchBuilder>> {
        let turn = self.take_turn()?;
        if self.health.is_suspended() { Err(self.refusal(diagnosis::suspended())) } else { Ok(turn) }
    }

    /// The communicator's own stream. It is made on first use, because a device has few hardware queues and most
    /// callers bring their own streams.
    #[inline]
    pub(crate) fn own_stream(&self) -> Result<Stream> {
        if let Some(stream) = self.own_stream.get() {
            return Ok(stream.stream());
        }
        let stream = self.device().executor().create_stream()?;
        Ok(self.own_stream.get_or_init(|| stream).stream())
    }
}

fn leave(health: &Health, windows: &Windows) {
    health.status().hold(Duration::ZERO);
    health.leave();
    windows.close_all();
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // A forked child has none of the threads, and shares its sockets and memory with the parent.
        if self.health.bootstrap.is_forked() {
            return;
        }
        self.release_streams();
        self.outlast_waits();
        self.health.detach();
        // The wait for queued work belongs on this thread, not on one that is briefly using the session.
        while Arc::strong_count(&self.session) > 1 {
            std::thread::yield_now();
        }
        // SAFETY: the session is not used again.
        unsafe { ManuallyDrop::drop(&mut self.session) };
        self.memory.windows.close_all();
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
