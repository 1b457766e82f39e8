//! A running job's presence at its root address, where newcomers wait.
//!
//! Any process on the root's host may serve the root there: a rank of the job, or a newcomer if the job has lost that
//! host. The job's rank 0 asks the root who is waiting, so the job need not be found. Nothing listens and nothing is
//! asked until the program first shows an interest in newcomers.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread::Thread;
use std::time::Duration;

use weftline_hal_core::{Error, ErrorKind, Rank, Result};
use weftline_hal_support::clock::Moment;
use weftline_hal_support::sockets;

use super::message::{Message, Summons, Verdict};
use super::venue::{RECHECK, Venue};
use super::{JoinOptions, UniqueId};
use crate::sync::lock;

/// How often rank 0 asks, a rank on the root's host sees that there is a root, and any other rank looks whether the
/// address has come to lead to its host.
const PERIODS: [Duration; 3] =
    [Duration::from_millis(200), Duration::from_millis(500), Duration::from_secs(10)];
/// How long the root has to answer.
const PATIENCE: Duration = Duration::from_secs(2);

/// One rank's part. It lasts for as long as the job, through every shrink and growth.
pub(crate) struct Lobby {
    shared: Arc<Shared>,
    thread: OnceLock<Option<Thread>>,
    pid: u32,
}

struct Shared {
    options: JoinOptions,
    is_first_rank: AtomicBool,
    is_closed: AtomicBool,
    /// Made on first use.
    venue: Mutex<Option<Venue>>,
    /// The root's last answer: each rank that is waiting, and the size of the job that it expects.
    waiting: Mutex<Vec<(Rank, usize)>>,
}

impl Lobby {
    /// The lobby at the root address of `options`, which stays shut until it is opened.
    pub fn new(options: JoinOptions) -> Self {
        let (is_first_rank, is_closed, venue, waiting) = Default::default();
        let shared = Arc::new(Shared { options, is_first_rank, is_closed, venue, waiting });
        Self { shared, thread: OnceLock::new(), pid: std::process::id() }
    }

    /// Says whether this process holds rank 0 of the job as it now is.
    pub fn set_role(&self, is_first_rank: bool) {
        self.shared.is_first_rank.store(is_first_rank, Ordering::Relaxed);
        lock(&self.shared.waiting).clear();
        self.thread.get().into_iter().flatten().for_each(Thread::unpark);
    }

    /// Starts this rank's part unless it has started.
    pub fn open(&self) {
        self.thread.get_or_init(|| {
            let (shared, thread) =
                (Arc::downgrade(&self.shared), std::thread::Builder::new().name("weftline-lobby".into()));
            let thread = thread.spawn(move || attend(&shared));
            thread
                .inspect_err(|cause| tracing::warn!("no thread can look for newcomers: {cause}"))
                .ok()
                .map(|handle| handle.thread().clone())
        });
    }

    /// The ranks that were waiting a moment ago.
    pub fn waiting(&self) -> Vec<(Rank, usize)> {
        lock(&self.shared.waiting).clone()
    }

    /// The ranks that are waiting now. There are none if the root cannot be reached.
    pub fn ask(&self) -> Vec<(Rank, usize)> {
        self.shared.recruit(Vec::new()).unwrap_or_default()
    }

    /// Sends newcomers to the rendezvous of `id`. Each is given by the rank that it came with, and its new one.
    pub fn summon(&self, id: UniqueId, size: usize, ranks: &[(Rank, Rank)]) -> Result<()> {
        let waiting = self
            .shared
            .recruit(ranks.iter().map(|&(own, rank)| (own, Summons { id, rank, size })).collect())?;
        lock(&self.shared.waiting).clear();
        match ranks.iter().find(|(own, _)| waiting.iter().all(|(rank, _)| rank != own)) {
            Some((own, _)) => {
                Err(Error::new(ErrorKind::PeerLost, format!("the newcomer for {own} has gone")))
            }
            None => Ok(()),
        }
    }
}

fn attend(shared: &Weak<Shared>) {
    while let Some(shared) = shared.upgrade().filter(|shared| !shared.is_closed.load(Ordering::Relaxed)) {
        let period = if shared.is_first_rank.load(Ordering::Relaxed) {
            let _ = shared.recruit(Vec::new()).inspect_err(|error| tracing::trace!("{error}"));
            PERIODS[0]
        } else {
            PERIODS[if shared.with_venue(|venue| Ok(venue.is_here())).unwrap_or(false) { 1 } else { 2 }]
        };
        drop(shared);
        std::thread::park_timeout(period);
    }
}

impl Shared {
    /// Sees that a root is served if this process is one to do so, and then runs `action`.
    fn with_venue<T>(&self, action: impl FnOnce(&mut Venue) -> Result<T>) -> Result<T> {
        let mut slot = lock(&self.venue);
        let venue = slot.take().map_or_else(|| Venue::new(&self.options), Ok)?;
        let (venue, is_first_rank) = (slot.insert(venue), self.is_first_rank.load(Ordering::Relaxed));
        let _ = venue.look_up();
        let is_host = !self.is_closed.load(Ordering::Relaxed) && (is_first_rank || venue.is_here());
        venue.root.take_if(|root| !is_host || root.is_finished()).inspect(|root| root.end(Verdict::Again));
        if is_host && venue.root.is_none() {
            // Another process of this host has the port if this one cannot get it.
            let _ = venue.start_root(true)?;
        }
        action(venue)
    }

    fn recruit(&self, summoned: Vec<(Rank, Summons)>) -> Result<Vec<(Rank, usize)>> {
        self.with_venue(|venue| {
            let deadline = Moment::after(PATIENCE);
            let mut goes_on = || !deadline.has_come() && !self.is_closed.load(Ordering::Relaxed);
            let outcome = venue.connect(false, &mut goes_on).and_then(|mut connection| {
                connection.send(Message::Recruit(summoned).encode());
                while goes_on() {
                    match (connection.pump().pop(), connection.ended.take()) {
                        (Some(Message::Waiting(waiting)), _) => return Ok(waiting),
                        (_, Some(cause)) => return Err(cause),
                        _ => sockets::wait(vec![connection.interest()], Some(Moment::after(RECHECK))),
                    };
                }
                Err(std::io::ErrorKind::TimedOut.into())
            });
            *lock(&self.waiting) = outcome.as_ref().cloned().unwrap_or_default();
            outcome.map_err(|cause| {
                Error::new(
                    ErrorKind::Network,
                    format!("asking the root at {} for newcomers: {cause}", venue.text),
                )
            })
        })
    }
}

impl Drop for Lobby {
    fn drop(&mut self) {
        // A forked child has none of the threads.
        if self.pid != std::process::id() {
            return std::mem::forget(self.shared.clone());
        }
        self.shared.is_closed.store(true, Ordering::Relaxed);
        self.thread.get().into_iter().flatten().for_each(Thread::unpark);
        if let Some(root) = lock(&self.shared.venue).as_mut().and_then(|venue| venue.root.take()) {
            root.end(Verdict::Again);
            root.finish();
        }
    }
}
