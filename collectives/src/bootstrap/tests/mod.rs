//! Ranks as threads that join on loopback.

mod floods;
mod gathers;
mod processes;
mod rendezvous;

use std::io::Write;
use std::sync::{Condvar, Mutex};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::*;

const PATIENT: Duration = Duration::from_secs(30);

fn options(rendezvous: &Rendezvous, rank: u32, size: usize) -> JoinOptions {
    // Here one process holds the sockets of hundreds of ranks.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    JoinOptions {
        rendezvous: rendezvous.clone(),
        rank: Rank(rank),
        size,
        timeout: PATIENT,
        patient: false,
        silence: PATIENT,
        interface: None,
        family: None,
        ports: None,
        reporter: |_| Vec::new(),
    }
}

fn join(options: JoinOptions) -> Result<Bootstrap> {
    Bootstrap::join(options, None)
}

fn loopback() -> Rendezvous {
    Rendezvous::Id(UniqueId::loopback().unwrap())
}

/// Runs `work` on every item at once.
pub(super) fn each<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> T + Sync,
) -> Vec<T> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn world(size: usize) -> Vec<Bootstrap> {
    let rendezvous = loopback();
    each(0..size as u32, |rank| join(options(&rendezvous, rank, size)).unwrap())
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T>, kind: ErrorKind, words: &str) {
    let error = outcome.err().expect("an error");
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

#[derive(Clone, Debug, PartialEq)]
enum Heard {
    Notice(u32, Vec<u8>),
    Failed(ErrorKind),
    Gone(u32, bool),
}

/// A handler that records what it hears, echoes requests, and writes each request to its descriptors.
#[derive(Default)]
struct Recorder {
    heard: Mutex<Vec<Heard>>,
    changed: Condvar,
}

impl Recorder {
    fn on(bootstrap: &Bootstrap) -> Arc<Self> {
        let recorder = Arc::new(Self::default());
        bootstrap.set_handler(Arc::downgrade(&recorder) as Weak<dyn Handler>);
        recorder
    }

    fn record(&self, heard: Heard) {
        self.heard.lock().unwrap().push(heard);
        self.changed.notify_all();
    }

    fn wait_for(&self, count: usize) -> Vec<Heard> {
        let heard = self.heard.lock().unwrap();
        self.changed.wait_timeout_while(heard, PATIENT, |heard| heard.len() < count).unwrap().0.clone()
    }
}

impl Handler for Recorder {
    fn request(&self, from: Rank, body: &[u8], descriptors: Vec<OwnedFd>, reply: Reply) {
        if body.is_empty() {
            return reply.send(Err(Error::invalid(format!("{from} asked nothing"))));
        }
        descriptors.into_iter().for_each(|fd| std::fs::File::from(fd).write_all(body).unwrap());
        reply.send(Ok(body.to_vec()));
    }

    fn notice(&self, from: Rank, body: &[u8]) {
        self.record(Heard::Notice(from.0, body.to_vec()));
    }

    fn failed(&self, error: Error) {
        self.record(Heard::Failed(error.kind()));
    }

    fn gone(&self, rank: Rank, fate: Fate) {
        self.record(Heard::Gone(rank.0, fate.is_clean()));
    }

    fn tick(&self, _: Moment) {}
}
