//! Releases that wait for the device: `cuMemFree`, `cuIpcCloseMemHandle` and `cuMemHostUnregister`.
//!
//! While one waits, the driver may hold back other threads' launches. If a running kernel of ours needs one
//! of those, neither ever ends. So such a release starts only while the process has none of our launches in
//! flight, and otherwise a thread of its own keeps it until then. A replay of a caller's own graph shows
//! only once the driver has taken it.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use once_cell::sync::{Lazy, OnceCell};
use weftline_hal_core::{Error, Result};

use crate::executor::Event;

/// How long launches give way to a release that has begun. By then it has got past its wait, or is waiting
/// for work that is not ours.
const RIGHT_OF_WAY: Duration = Duration::from_millis(20);
/// The shortest and the longest pause between two tries.
const PAUSES: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(100)];

static WAITING: Mutex<Vec<Box<dyn Slow>>> = Mutex::new(Vec::new());
static ARRIVAL: Condvar = Condvar::new();
/// The end of each session's last launch.
static LAUNCHES: Mutex<Vec<Weak<Event>>> = Mutex::new(Vec::new());
static LAUNCHING: AtomicUsize = AtomicUsize::new(0);
/// Until when, by [`now`], a release has the right of way; 0 if none is under way.
static RELEASING: AtomicU64 = AtomicU64::new(0);

/// Something whose destructor waits for the device.
pub trait Slow: Send {
    /// Whether another process is still using it.
    fn is_borrowed(&self) -> bool {
        false
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn now() -> u64 {
    static START: Lazy<Instant> = Lazy::new(Instant::now);
    START.elapsed().as_nanos() as u64
}

pub fn start() -> Result<()> {
    static STARTED: OnceCell<()> = OnceCell::new();
    let spawn = || std::thread::Builder::new().name("weftline-release".into()).spawn(serve).map(drop);
    STARTED.get_or_try_init(spawn).copied().map_err(|cause| Error::system("starting a thread", cause))
}

/// Holds releases back whenever `event` is pending.
pub fn watch(event: &Arc<Event>) {
    let mut launches = lock(&LAUNCHES);
    launches.retain(|event| event.strong_count() > 0);
    launches.push(Arc::downgrade(event));
}

/// Drops `value` on this thread if that can be done now, and otherwise [`later`].
pub fn release(value: Box<dyn Slow>) {
    attempt(value).into_iter().for_each(later);
}

/// Has the thread drop `value`.
pub fn later(value: Box<dyn Slow>) {
    lock(&WAITING).push(value);
    ARRIVAL.notify_one();
}

fn is_quiet() -> bool {
    if LAUNCHING.load(Ordering::SeqCst) != 0 {
        return false;
    }
    let events: Vec<_> = lock(&LAUNCHES).iter().filter_map(Weak::upgrade).collect();
    !events.iter().any(|event| event.is_pending())
}

/// Drops `value`, or gives it back.
fn attempt(value: Box<dyn Slow>) -> Option<Box<dyn Slow>> {
    // The first look is without the claim, which would delay the launches of a busy process for nothing.
    if value.is_borrowed() || !is_quiet() {
        return Some(value);
    }
    // Sequentially consistent with `Launching`: either that sees this claim, or this sees its count.
    let until = now() + RIGHT_OF_WAY.as_nanos() as u64;
    if RELEASING.compare_exchange(0, until, Ordering::SeqCst, Ordering::SeqCst).is_err() {
        return Some(value);
    }
    let kept = Some(value).filter(|_| !is_quiet());
    RELEASING.store(0, Ordering::SeqCst);
    kept
}

fn serve() {
    let mut pause = PAUSES[0];
    loop {
        let waiting = ARRIVAL.wait_while(lock(&WAITING), |waiting| waiting.is_empty());
        let values = std::mem::take(&mut *waiting.unwrap_or_else(PoisonError::into_inner));
        let kept: Vec<_> = values.into_iter().filter_map(attempt).collect();
        if kept.is_empty() {
            pause = PAUSES[0];
            continue;
        }
        let mut waiting = lock(&WAITING);
        waiting.extend(kept);
        drop(ARRIVAL.wait_timeout(waiting, pause));
        pause = PAUSES[1].min(2 * pause);
    }
}

/// Lives from before a launch until its event has been recorded.
pub struct Launching(());

impl Launching {
    #[inline]
    pub fn begin() -> Self {
        LAUNCHING.fetch_add(1, Ordering::SeqCst);
        while let until @ 1.. = RELEASING.load(Ordering::SeqCst)
            && now() < until
        {
            std::thread::yield_now();
        }
        Self(())
    }
}

impl Drop for Launching {
    #[inline]
    fn drop(&mut self) {
        LAUNCHING.fetch_sub(1, Ordering::SeqCst);
    }
}
