//! Brings a verdict to the ranks whose connections the root has not held.

use std::collections::VecDeque;

use rustix::event::PollFd;
use weftline_hal_support::clock::Moment;
use weftline_hal_support::sockets::Scope;

use crate::bootstrap::dialler::{Call, Dialler, Routes};
use crate::bootstrap::message::{Frame, Message, Verdict};
use crate::bootstrap::peer::{Name, Peer};

/// The most ranks that are called at once.
const WINDOW: usize = 64;

pub(super) struct Callbacks {
    network: Name,
    dialler: Option<Dialler>,
    calls: VecDeque<(Call, Frame)>,
}

impl Callbacks {
    /// For a root on the host `network`.
    pub fn new(network: Name) -> Self {
        Self { network, dialler: None, calls: VecDeque::new() }
    }

    pub fn push(&mut self, peer: &Peer, verdict: Verdict) {
        let dialler = self
            .dialler
            .get_or_insert_with(|| Dialler::new(self.network, &Scope::Everywhere, Routes::default()));
        self.calls.push_back((dialler.call(peer), Message::CallBack { to: peer.token, verdict }.encode()));
    }

    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    pub fn deadline(&self) -> Option<Moment> {
        self.calls.iter().take(WINDOW).filter_map(|(call, _)| call.dial.deadline()).min()
    }

    /// The descriptors to poll before the next [`Self::advance`].
    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.calls.iter().take(WINDOW).flat_map(|(call, _)| call.dial.interests())
    }

    /// Says whether any call has ended.
    pub fn advance(&mut self) -> bool {
        let before = self.calls.len();
        for index in (0..before.min(WINDOW)).rev() {
            let (call, frame) = &mut self.calls[index];
            match call.advance() {
                Ok(None) => continue,
                // A new connection has room for a verdict that is no roster.
                Ok(Some(mut connection)) => {
                    connection.send(frame.clone());
                    connection.flush();
                }
                Err(_) => {}
            }
            self.calls.remove(index);
        }
        self.calls.len() < before
    }
}
