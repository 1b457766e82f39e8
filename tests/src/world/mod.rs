//! The ranks of a test.
//!
//! Ranks that are threads may share an accelerator, where their kernels wait for each other. Whatever
//! waits for the whole device, such as allocating or freeing, must then happen while no rank is in a
//! call. So a test is a series of phases, each one a call of [`World::each`], which allocate or make
//! calls but never both, and what they allocate is dropped by the test's own thread.

mod calls;
mod observed;
mod placed;
mod setup;
mod stage;

use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex, MutexGuard};

use weftline::hal::Device;
use weftline::hal::exec::OwnedStream;
use weftline::hal::links::LinkKind;
use weftline::{Algorithm, Buffer, Communicator, Element, Operation, Result, Stream};

pub use self::observed::{Observed, Tally};
pub use self::placed::Placed;
pub use self::setup::{Setup, meet, side_by_side};
pub use self::stage::{Batch, Stage};
use crate::harness::Suite;
use crate::model::{Case, Draw};

/// The ranks of one communicator that are in this process: all of them, or one under a launcher.
pub struct World {
    pub players: Vec<Player>,
    /// Whether every reduction is documented to fold in rank order and round once.
    in_order: bool,
}

/// One rank, with the stream that it uses.
pub struct Player {
    pub communicator: Communicator,
    pub stream: Stream,
    /// The rank's place in [`World::players`].
    pub index: usize,
}

/// A value for each rank.
pub struct PerRank<T>(Vec<Mutex<T>>);

impl<T> PerRank<T> {
    pub fn of(&self, player: &Player) -> MutexGuard<'_, T> {
        self.0[player.index].lock().unwrap()
    }
}

impl World {
    pub fn new(communicators: Vec<Communicator>, algorithm: Option<Algorithm>, reproducible: bool) -> Self {
        let topology = communicators[0].topology();
        let (domain, ranks) = (&topology.domains()[0], topology.ranks());
        let mut links =
            ranks.clone().flat_map(|a| ranks.clone().filter(move |&b| a != b).map(move |b| (a, b)));
        let is_uniform = topology.domains().len() == 1
            && links.all(|(a, b)| topology.link(a, b) == topology.link(domain.ranks()[0], domain.ranks()[1]));
        // Between NUMA nodes these links are slower, so that rings compete.
        let crosses_nodes = |(a, b)| {
            matches!(topology.link(a, b).kind, LinkKind::Pcie | LinkKind::HostMemory)
                && topology.site(a).numa_node != topology.site(b).numa_node
        };
        let is_uniform = is_uniform && !ranks.clone().any(|rank| crosses_nodes((domain.ranks()[0], rank)));
        let in_order = reproducible
            || algorithm.map_or(is_uniform && !domain.has_multicast(), |forced| {
                matches!(forced, Algorithm::OneShot | Algorithm::TwoShot)
            });
        let player = |(index, communicator): (usize, Communicator)| Player {
            stream: stream(communicator.device(), index),
            communicator,
            index,
        };
        Self { players: communicators.into_iter().enumerate().map(player).collect(), in_order }
    }

    pub fn size(&self) -> usize {
        self.players[0].size()
    }

    /// Runs `work` for every rank, each on a thread of its own, and waits for all. A rank that panics
    /// aborts the communicator, so that the others need not wait for the timeout.
    pub fn each<'a, T: Send>(&'a self, work: impl Fn(&'a Player) -> T + Sync) -> Vec<T> {
        let guarded = |player: &'a Player| {
            catch_unwind(AssertUnwindSafe(|| work(player))).inspect_err(|_| {
                player.abort();
                let _ = player.finish();
            })
        };
        let outcomes: Vec<_> = std::thread::scope(|scope| {
            let start = |player: &'a Player| {
                let thread = std::thread::Builder::new().name(player.rank().to_string());
                thread.spawn_scoped(scope, move || guarded(player)).unwrap()
            };
            let threads: Vec<_> = self.players.iter().map(start).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        outcomes.into_iter().map(|outcome| outcome.unwrap_or_else(|panic| resume_unwind(panic))).collect()
    }

    /// A source of cases whose expected results hold for this world's algorithms.
    pub fn draw(&self, suite: &Suite) -> Draw {
        Draw { rng: suite.rng(self.size()), size: self.size(), in_order: self.in_order }
    }

    /// A buffer of `len` zeroes on every rank, for use in later phases.
    pub fn buffers<T: Element>(&self, len: usize) -> PerRank<Buffer<T>> {
        self.per_rank(|player| player.allocate(len).unwrap())
    }

    /// Like [`Self::each`], for values that each rank goes on to change.
    pub fn per_rank<T: Send>(&self, make: impl Fn(&Player) -> T + Sync) -> PerRank<T> {
        PerRank(self.each(|player| Mutex::new(make(player))))
    }

    /// Memory on every rank for all of `cases` at once.
    pub fn stages(&self, cases: &[Case]) -> Vec<Stage> {
        let size = cases.iter().map(Stage::footprint).sum();
        self.each(|player| Stage::new(player, size))
    }

    /// Makes the calls, many back to back with no synchronisation, and checks every byte of their memory.
    pub fn verify(&self, cases: &[Case]) {
        const BATCH: usize = 4 << 20;
        let (mut batches, mut rest, mut size) = (Vec::new(), cases, 0);
        while !rest.is_empty() {
            let (mut taken, mut total) = (0, 0);
            while taken < rest.len().min(32) && total < BATCH {
                (total, taken) = (total + Stage::footprint(&rest[taken]), taken + 1);
            }
            batches.extend(rest.split_off(..taken));
            size = size.max(total);
        }
        let stages = self.each(|player| Stage::new(player, size));
        self.each(|player| {
            batches.iter().for_each(|cases| stages[player.index].load(cases).verify(player));
        });
    }
}

impl Player {
    /// This rank's number.
    pub fn number(&self) -> usize {
        self.rank().index()
    }

    /// Waits for the rank's stream, and returns the communicator's status.
    pub fn finish(&self) -> Result<()> {
        // SAFETY: the stream lives as long as the process.
        unsafe { self.synchronize(self.stream) }
    }

    /// Runs an operation on the rank's stream, and waits for it.
    pub fn call(&self, operation: Operation<'_>) -> Result<()> {
        // SAFETY: the stream is live, and the buffers stay borrowed until the work has ended.
        let queued = unsafe { self.enqueue(operation, self.stream) };
        queued.and(self.finish())
    }
}

impl Deref for Player {
    type Target = Communicator;

    fn deref(&self) -> &Communicator {
        &self.communicator
    }
}

type StreamEntry = ([u8; 16], usize, Box<dyn OwnedStream>);
static STREAMS: Mutex<Vec<StreamEntry>> = Mutex::new(Vec::new());

/// Destroys the lasting streams once the process has run its tests, so that a leak checker finds nothing of ours.
pub fn release_streams() {
    STREAMS.lock().unwrap().clear();
}

/// The device's stream with this number, which lives as long as the process. A device has few hardware
/// queues, and two ranks whose streams came to share one would wait for each other for ever.
pub fn stream(device: &Arc<dyn Device>, number: usize) -> Stream {
    let (mut streams, uuid) = (STREAMS.lock().unwrap(), device.info().uuid);
    let index = streams.iter().position(|entry| (entry.0, entry.1) == (uuid, number)).unwrap_or_else(|| {
        streams.push((uuid, number, device.executor().create_stream().unwrap()));
        streams.len() - 1
    });
    streams[index].2.stream()
}
