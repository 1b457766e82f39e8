//! What a thread does while none of its workers can go on: spin, then yield, then sleep.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use weftline_hal_core::exec::Batch;
use weftline_hal_core::interrupt;

use super::worker::Worker;
use super::{HostSession, doorbell};

/// A few microseconds: enough for a peer that is running to answer.
const SPINS: u32 = 200;
const YIELD_FOR: Duration = Duration::from_micros(500);
/// A yield that takes this long has let another thread run.
const SWITCH: Duration = Duration::from_micros(3);
/// How long a sleep lasts when its end will be announced, and so how often the status is read.
const NAP: Duration = Duration::from_millis(10);
/// How long a sleep lasts when there is more than one thing to wake up for.
const SHORT_NAP: Duration = Duration::from_micros(100);

pub(super) struct Idle<'a> {
    first: &'a HostSession,
    /// Whether there is one worker, and nothing else to attend to.
    is_alone: bool,
    spins: u32,
    since: Option<Instant>,
    long: bool,
    /// The session whose doorbell is armed.
    armed: Option<&'a HostSession>,
}

impl<'a> Idle<'a> {
    #[inline]
    pub fn new(first: &'a HostSession, workers: usize) -> Self {
        let is_alone = workers == 1 && first.binding.network.is_none();
        Self { first, is_alone, spins: 0, since: None, long: false, armed: None }
    }

    /// How long a worker may spin at the wait itself, which is the quickest way to notice its end.
    #[inline]
    pub fn spins_in_place(&self) -> u32 {
        if self.is_alone && self.may_spin() { SPINS } else { 0 }
    }

    /// A spinning thread would keep the peer that it waits for off a crowded CPU.
    #[inline]
    fn may_spin(&self) -> bool {
        self.spins < SPINS && !self.first.crowded.load(Ordering::Relaxed)
    }

    /// Whether waits have lasted long enough to ask why.
    #[inline]
    pub fn is_long(&self) -> bool {
        self.long
    }

    #[inline]
    pub fn reset(&mut self) {
        self.disarm();
        (self.spins, self.since, self.long) = (0, None, false);
    }

    #[inline]
    fn disarm(&mut self) {
        if let Some(session) = self.armed.take() {
            doorbell::set_armed(&session.binding, false);
        }
    }

    pub fn pause(&mut self, batches: &[Batch<'a>], workers: &[Worker]) {
        let sessions = || batches.iter().filter_map(HostSession::of);
        let networks = || sessions().filter_map(|session| session.binding.network.as_ref());
        if networks().fold(false, |busy, network| network.pump.poll() | busy) {
            return self.reset();
        }
        if self.may_spin() {
            // A round of several workers, or of the network, takes far longer than one look.
            self.spins += if self.is_alone { SPINS } else { 16 };
            return std::hint::spin_loop();
        }
        if !self.long {
            let now = Instant::now();
            std::thread::yield_now();
            self.first.crowded.store(now.elapsed() > SWITCH, Ordering::Relaxed);
            self.long = now - *self.since.get_or_insert(now) > YIELD_FOR;
            return;
        }

        // An interruption aborts the communicator, which the workers see in its status.
        let _ = interrupt::check();
        let Some(session) = workers.first().and_then(|worker| HostSession::of(&batches[worker.batch])) else {
            return;
        };
        let alone = workers.iter().all(|worker| worker.batch == workers[0].batch);
        match (&session.binding.network, self.armed) {
            (Some(network), _) if workers[0].awaits_network() => {
                let only_network = alone && workers.iter().all(Worker::awaits_network);
                network.pump.wait(if only_network { NAP } else { SHORT_NAP });
            }
            (_, Some(armed)) => {
                // A local rank may be waiting for a message that only this thread's polling moves on.
                let only_doorbell = alone && networks().next().is_none();
                doorbell::sleep(&armed.binding, if only_doorbell { NAP } else { 5 * SHORT_NAP });
                self.disarm();
            }
            (_, None) => {
                doorbell::set_armed(&session.binding, true);
                self.armed = Some(session);
            }
        }
    }
}

impl Drop for Idle<'_> {
    #[inline]
    fn drop(&mut self) {
        self.disarm();
    }
}
