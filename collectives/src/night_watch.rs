//! One thread that does a recurring chore for all of a process's communicators, so that hundreds cost next to nothing.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::Thread;
use std::time::{Duration, Instant};

use weftline_hal_core::{Error, Result};

use crate::sync::lock;

/// Does the chore for one communicator, and says how long it can then be left alone. It is told whether it has been nudged.
type Look = Box<dyn FnMut(bool) -> Duration + Send>;

struct Ward {
    look: Mutex<Option<Look>>,
    is_nudged: AtomicBool,
}

struct Running {
    /// The process in which the thread runs.
    pid: u32,
    thread: Thread,
    /// The wards that the thread has yet to take over.
    arrivals: Vec<Arc<Ward>>,
}

/// The thread runs only while it has wards.
pub(crate) struct NightWatch {
    name: &'static str,
    running: Mutex<Option<Running>>,
}

/// A communicator's place on the watch. Once that is dropped, its look is not running and never runs again.
pub(crate) struct Watched(Nudge);

/// Has a ward looked at now.
#[derive(Clone)]
pub(crate) struct Nudge {
    ward: Arc<Ward>,
    thread: Thread,
}

impl Nudge {
    pub fn send(&self) {
        self.ward.is_nudged.store(true, Ordering::Relaxed);
        self.thread.unpark();
    }
}

impl NightWatch {
    pub const fn new(name: &'static str) -> Self {
        Self { name, running: Mutex::new(None) }
    }

    pub fn add(&'static self, look: impl FnMut(bool) -> Duration + Send + 'static) -> Result<Watched> {
        let ward = Arc::new(Ward { look: Mutex::new(Some(Box::new(look))), is_nudged: false.into() });
        let mut watch = lock(&self.running);
        let Running { thread, arrivals, .. } = match &mut *watch {
            Some(running) if running.pid == std::process::id() => running,
            watch => {
                let thread =
                    std::thread::Builder::new().name(self.name.into()).spawn(|| keep_watch(&self.running));
                let thread = thread.map_err(|cause| Error::system("starting a thread", cause))?;
                watch.insert(Running {
                    pid: std::process::id(),
                    thread: thread.thread().clone(),
                    arrivals: Vec::new(),
                })
            }
        };
        arrivals.push(ward.clone());
        thread.unpark();
        Ok(Watched(Nudge { ward, thread: thread.clone() }))
    }
}

impl Watched {
    pub fn nudge(&self) -> Nudge {
        self.0.clone()
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        let look = lock(&self.0.ward.look).take();
        drop(look);
        self.0.send();
    }
}

fn keep_watch(running: &Mutex<Option<Running>>) {
    // Each ward has the earliest and the latest time for its next look, so that one wake-up serves many.
    let mut wards = Vec::<(Arc<Ward>, [Instant; 2])>::new();
    loop {
        let now = Instant::now();
        wards.retain_mut(|(ward, due)| {
            let is_nudged =
                ward.is_nudged.load(Ordering::Relaxed) && ward.is_nudged.swap(false, Ordering::Relaxed);
            if !is_nudged && due[0] > now {
                return true;
            }
            lock(&ward.look)
                .as_mut()
                .map(|look| look(is_nudged))
                .inspect(|&nap| *due = [now + nap * 3 / 4, now + nap])
                .is_some()
        });
        let mut watch = lock(running);
        wards
            .extend(watch.iter_mut().flat_map(|watch| watch.arrivals.drain(..)).map(|ward| (ward, [now; 2])));
        let Some(due) = wards.iter().map(|(_, due)| due[1]).min() else { return *watch = None };
        drop(watch);
        std::thread::park_timeout(due.saturating_duration_since(Instant::now()));
    }
}
