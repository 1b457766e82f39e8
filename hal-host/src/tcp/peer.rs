//! Everything that concerns one other rank.

use std::collections::{BTreeMap, VecDeque};
use std::io;

use rustix::io::Errno;
use weftline_hal_core::Rank;
use weftline_hal_core::net::Completion;
use weftline_hal_support::sockets::Socket;

use super::flow::{Receiving, Sending};
use super::header::Header;
use super::inbound::{Inbound, completion};
use super::message::Message;
use super::outbound::Outbound;
use super::parking::Parking;

/// What all peers share.
#[derive(Default)]
pub(super) struct Context {
    pub finished: Vec<Completion>,
    pub tags: BTreeMap<u16, Tag>,
}

/// How a tag's receives find their senders.
#[derive(Default)]
pub(super) struct Tag {
    /// Whether its receives name their senders; unknown until the first.
    pub is_directed: Option<bool>,
    /// Receives from any rank that wait for a message.
    pub receives: VecDeque<Message>,
    /// The senders of messages that wait for such a receive.
    pub senders: VecDeque<Rank>,
}

#[derive(Default)]
pub(super) struct Peer {
    pub rank: Rank,
    pub socket: Option<Socket>,
    /// Why there will be no more traffic.
    pub closed: Option<io::Error>,
    pub parking: Parking,
    pub inbound: Inbound,
    pub outbound: Outbound,
    pub receiving: BTreeMap<u16, Receiving>,
    sending: BTreeMap<u16, Sending>,
    /// Tags whose reports leave with the next frame.
    unreported: Vec<u16>,
    /// Whether the reports leave even if there is no frame to carry them.
    is_report_urgent: bool,
    /// Whether the socket has refused a write for good. Reading goes on to the end of the stream.
    pub is_deaf: bool,
}

impl Peer {
    pub fn new(rank: Rank) -> Self {
        Self { rank, ..Self::default() }
    }

    pub fn send(&mut self, request: Message) {
        let tag = request.tag;
        self.sending.entry(tag).or_default().waiting.push_back(request);
        self.release(tag);
    }

    pub fn grant(&mut self, tag: u16, granted: u32) {
        self.sending.entry(tag).or_default().grant(granted);
        self.release(tag);
    }

    fn release(&mut self, tag: u16) {
        let (flow, read) = (self.sending.entry(tag).or_default(), self.inbound.read);
        while let Some(send) = flow.release() {
            self.outbound
                .push(Header { kind: Header::DATA, tag, value: send.size.0 as u32, read }, Some(send));
        }
        if let Some(value) = flow.ask() {
            self.outbound.push(Header { kind: Header::ASK, tag, value, read }, None);
        }
    }

    pub fn receive(&mut self, request: Message, finished: &mut Vec<Completion>) {
        let tag = request.tag;
        let flow = self.receiving.entry(tag).or_default();
        let is_large = flow.post(request);
        match flow.unstash() {
            Some(matched) => finished.push(completion(self.rank, matched)),
            None => self.is_report_urgent |= !self.inbound.divert(tag, flow) && is_large,
        }
        if !std::mem::replace(&mut flow.is_listed, true) {
            self.unreported.push(tag);
        }
        self.review(tag);
    }

    /// Offers a message that has just become known to the receives from any rank.
    pub fn offer(&mut self, tag: u16, context: &mut Context) {
        let tag = context.tags.entry(tag).or_default();
        match tag.receives.pop_front() {
            Some(receive) => self.receive(receive, &mut context.finished),
            None if tag.is_directed != Some(true) => tag.senders.push_back(self.rank),
            None => {}
        }
    }

    /// Looks whether a flow's report has become urgent.
    pub fn review(&mut self, tag: u16) {
        self.is_report_urgent |= self.receiving.get(&tag).is_some_and(Receiving::is_report_urgent);
    }

    /// Whether a message that this peer offered can still be had.
    pub fn can_deliver(&self, tag: u16) -> bool {
        self.closed.is_none() || self.receiving.get(&tag).is_some_and(Receiving::has_stashed)
    }

    pub fn wants_to_write(&self) -> bool {
        let is_open = self.socket.is_some() && !self.is_deaf && !self.outbound.is_held;
        is_open && (self.is_report_urgent || self.outbound.has_frames())
    }

    /// Writes what the socket will take, and completes what can be completed.
    pub fn flush(&mut self, finished: &mut Vec<Completion>) -> io::Result<()> {
        let wants_to_write = self.wants_to_write();
        let Some(socket) = &self.socket else { return Ok(()) };
        if wants_to_write {
            self.is_report_urgent = false;
            for tag in self.unreported.drain(..) {
                if let Some(value) = self.receiving.get_mut(&tag).and_then(Receiving::report) {
                    self.outbound.push_grant(Header {
                        kind: Header::GRANT,
                        tag,
                        value,
                        read: self.inbound.read,
                    });
                }
            }
            match self.outbound.write(socket) {
                Err(Errno::PIPE | Errno::CONNRESET) if !self.parking.has_heard => self.is_deaf = true,
                outcome => outcome?,
            }
        }
        self.outbound.settle(socket, self.rank, finished);
        Ok(())
    }

    /// Whether a request cannot finish without this peer.
    pub fn is_needed(&self) -> bool {
        self.outbound.has_sends()
            || self.inbound.is_filling_a_receive()
            || self.sending.values().any(|flow| !flow.waiting.is_empty())
            || self.receiving.values().any(|flow| !flow.posted.is_empty())
    }
}
