//! Passes each message of a peer to the state that it concerns. This runs on the bootstrap thread, except for what calls
//! the device's driver. That may block, and the thread serves every communicator of the process.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use weftline_hal_core::{Device, Error, ErrorKind, Rank, Result};
use weftline_hal_support::clock::Moment;
use weftline_hal_support::exit::Pass;

use crate::bootstrap::{Fate, Handler, Lobby, Reply};
use crate::health::Health;
use crate::memory::{Imports, Windows};
use crate::messages::{Notice, Query, decode, encode};
use crate::proxy::CallLog;
use crate::survivors::Survivors;
use crate::task_thread::TaskThread;

/// The rank answers its peers for as long as this lives, since the bootstrap holds it only weakly.
pub(crate) struct Dispatcher {
    pub health: Arc<Health>,
    pub windows: Arc<Windows>,
    pub survivors: Arc<Survivors>,
    pub imports: Arc<Imports>,
    pub calls: Arc<CallLog>,
    pub device: Arc<dyn Device>,
    pub lobby: Weak<Lobby>,
    pub driver_calls: TaskThread,
}

impl Dispatcher {
    /// If no thread can be started for `work`, the reply is dropped, and the peer asks again.
    fn answer_later(&self, reply: Reply, work: impl FnOnce() -> Result<Vec<u8>> + Send + 'static) {
        // A peer may ask while this process exits, and a driver that is shutting down crashes if it is called.
        let _ =
            self.driver_calls.push(|| reply.send(Pass::take_or(ErrorKind::Aborted).and_then(|_pass| work())));
    }
}

impl Handler for Dispatcher {
    fn request(&self, from: Rank, body: &[u8], descriptors: Vec<OwnedFd>, reply: Reply) {
        let answer = match decode(from, body) {
            Ok(Query::Memory(body)) => {
                let (imports, device) = (self.imports.clone(), self.device.clone());
                return self
                    .answer_later(reply, move || imports.accept(device.memory(), from, &body, descriptors));
            }
            Ok(Query::CloseGates(numbers)) => {
                let windows = self.windows.clone();
                return self.answer_later(reply, move || encode(&windows.close_gates(from, &numbers)?));
            }
            Ok(Query::Meet(number, side)) => {
                let windows = self.windows.clone();
                return self.answer_later(reply, move || encode(&windows.meet(from, number, side)?));
            }
            Ok(Query::Level(count)) => encode(&self.windows.order.compare(from, count)),
            Ok(Query::Waiting) => {
                let failure = self.health.check().err().filter(|error| error.peer().is_some());
                encode(&self.health.stalls.answer(self.health.recorder.last(), failure))
            }
            Ok(Query::Progress) => encode(&self.health.progress()),
            Ok(Query::Roll(digest, failure)) => encode(&self.survivors.standing(from, digest, failure)),
            Ok(Query::StandDown { is_binding }) => encode(&self.survivors.stand_down(from, is_binding)),
            Ok(Query::Invite(decision)) => encode(&self.survivors.accept(decision)),
            Err(error) => Err(error),
        };
        reply.send(answer);
    }

    fn notice(&self, from: Rank, body: &[u8]) {
        match postcard::from_bytes(body) {
            // After a failure this rank's device may be in a call that the owner has left.
            Ok(Notice::Release(number)) if self.health.check().is_ok() => {
                let imports = self.imports.clone();
                let _ = self
                    .driver_calls
                    .push(move || Pass::take().into_iter().for_each(|_pass| imports.release(from, number)));
            }
            Ok(Notice::Stalled(channel, theirs)) => {
                if let Some(ours) = self.calls.contradiction(channel, &theirs) {
                    self.health.fail(self.health.mismatch(from, ours.signature, theirs.signature));
                }
            }
            Ok(Notice::OpenLobby) => self.lobby.upgrade().into_iter().for_each(|lobby| lobby.open()),
            Ok(Notice::Suspending(meeting)) => self.health.suspenders.hear(from, meeting),
            Ok(Notice::Release(_)) | Err(_) => {}
        }
    }

    fn failed(&self, error: Error) {
        self.health.fail(error);
    }

    fn gone(&self, rank: Rank, fate: Fate) {
        self.health.note_departure(rank, fate);
        let me = self.health.bootstrap.rank();
        let is_linked =
            self.health.topology().is_some_and(|topology| rank != me && topology.are_linked(me, rank));
        if is_linked && !self.windows.targets.is_empty() {
            let (windows, health) = (self.windows.clone(), self.health.clone());
            let close = move || {
                Pass::take()
                    .map(|_pass| windows.close_gates_of_lost(rank).map_err(|error| health.fail(error)))
            };
            let _ = self.driver_calls.push(move || _ = close()).map_err(|error| self.health.fail(error));
        }
    }

    fn tick(&self, now: Moment) {
        self.health.tick(now);
    }
}
