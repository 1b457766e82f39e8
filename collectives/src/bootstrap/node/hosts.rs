//! Which other hosts are silent, and since when.
//!
//! The kernel probes every link, and ends one whose other host has not answered for a few seconds. From then on the
//! host is probed here, by connecting to it. Its kernel accepts or refuses a connection whatever state its ranks are
//! in, so a rank that is stopped or busy never makes its host silent.

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::time::Duration;

use rustix::event::PollFd;
use weftline_hal_support::clock::Moment;

use crate::bootstrap::dialler::{Call, Dialler, KEEP_ALIVE, Miss};
use crate::bootstrap::peer::{Name, Peer};

/// The most probes at once.
const WINDOW: usize = 64;
/// The pause between the probes of a silent host.
const PAUSE: Duration = Duration::from_millis(200);
/// How long a host is remembered after the last rank has asked about it.
const MEMORY: Duration = Duration::from_secs(5);

struct Host {
    /// The first and the latest moment at which the host is known to have been silent.
    silence: Option<(Moment, Moment)>,
    /// When its last probe ended, or `None` while one is queued.
    probed: Option<Moment>,
    asked: Moment,
    /// Whether the host was ever needed or reached. Any other may just be behind a firewall.
    is_known: bool,
}

#[derive(Default)]
pub(in crate::bootstrap) struct Hosts {
    hosts: HashMap<Name, Host>,
    probes: VecDeque<Call>,
}

impl Hosts {
    pub fn all_answer(&self) -> bool {
        self.hosts.values().all(|host| host.silence.is_none())
    }

    /// For how long the host of `peer` is known to have been silent, if it still is.
    pub fn silent_for(&self, peer: &Peer) -> Option<Duration> {
        self.hosts.get(&peer.network)?.silence.map(|(first, latest)| latest - first)
    }

    /// Has the host of `peer` probed, unless it answered a probe within `recently`.
    pub fn probe(&mut self, peer: &Peer, dialler: &Dialler, recently: Duration) {
        let is_new = !self.hosts.contains_key(&peer.network);
        let host = self.entry(peer.network);
        let pause = if host.silence.is_some() { PAUSE } else { recently };
        if host.probed.take_if(|probed| is_new || probed.elapsed() > pause).is_some() {
            self.probes.push_back(dialler.call(peer));
        }
    }

    fn entry(&mut self, name: Name) -> &mut Host {
        let now = Moment::now();
        let host = self.hosts.entry(name).or_insert(Host {
            silence: None,
            probed: Some(now),
            asked: now,
            is_known: false,
        });
        host.asked = now;
        host
    }

    /// Whether a failed connection shows that packets do not get through. A reset is an answer, and a shortage of
    /// descriptors is this process's own trouble.
    pub(super) fn shows_silence(cause: &io::Error) -> bool {
        use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
        let is_answer =
            matches!(cause.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof);
        !is_answer && !weftline_hal_support::sockets::is_exhaustion(cause)
    }

    /// Notes the silence of a host that is needed, or was reached before.
    pub(super) fn note_silence(&mut self, name: Name, sign: ErrorKind) {
        self.entry(name).is_known = true;
        self.extend_silence(name, sign);
    }

    fn extend_silence(&mut self, name: Name, sign: ErrorKind) {
        // A connection that has timed out has met silence for at least this long.
        let (now, waited) =
            (Moment::now(), if sign == ErrorKind::TimedOut { KEEP_ALIVE / 2 } else { Duration::ZERO });
        self.entry(name).silence.get_or_insert((now - waited, now)).1 = now;
    }

    pub(super) fn note_answer(&mut self, name: Name) {
        if let Some(host) = self.hosts.get_mut(&name) {
            host.silence = None;
        }
    }

    pub(super) fn deadline(&self) -> Option<Moment> {
        self.probes.iter().take(WINDOW).filter_map(|call| call.dial.deadline()).min()
    }

    /// The descriptors to poll before the next [`Self::advance`].
    pub(super) fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.probes.iter().take(WINDOW).flat_map(|call| call.dial.interests())
    }

    pub(super) fn advance(&mut self) {
        for index in (0..self.probes.len().min(WINDOW)).rev() {
            let call = &mut self.probes[index];
            let (outcome, name) = (call.advance(), call.host);
            let is_connected = call.dial.is_connected();
            let is_outage = || self.hosts.values().any(|host| host.is_known && host.silence.is_some());
            match outcome {
                Ok(None) if !is_connected => continue,
                Err(Miss { cause, is_refusal: false, is_known }) if Self::shows_silence(&cause) => {
                    match is_known {
                        true => self.note_silence(name, cause.kind()),
                        false if is_outage() => self.extend_silence(name, cause.kind()),
                        false => self.note_answer(name),
                    }
                }
                // The process is stopped, so more probes would pile up in its backlog. The kernel goes on with this one.
                Ok(None)
                    if self.probes.len() < WINDOW
                        && self.hosts.get(&name).is_some_and(|host| host.asked.elapsed() < MEMORY) =>
                {
                    self.note_answer(name);
                    continue;
                }
                _ => self.note_answer(name),
            }
            self.probes.remove(index);
            self.entry(name).probed = Some(Moment::now());
        }
        self.hosts.retain(|_, host| host.probed.is_none() || host.asked.elapsed() < MEMORY);
    }
}
