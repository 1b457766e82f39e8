//! Matching and credit for the messages of one tag, from one rank to another.
//!
//! Messages are numbered. The receiver reports for how many it has started a receive, and those may be
//! sent whatever their size. Beyond them, the sender may run ahead by [`WINDOW`] bytes, which the receiver
//! stashes. Reports ride along with other frames, and travel alone only if the sender would else stall.

use std::collections::VecDeque;

use super::header::is_after;
use super::message::Message;

/// What a message costs beyond its bytes, which bounds the number of small ones too.
const OVERHEAD: usize = 32;
/// The most unmatched data.
pub(super) const WINDOW: usize = (256 << 10) + OVERHEAD;

#[derive(Default)]
pub(super) struct Sending {
    /// Sends that wait for credit.
    pub waiting: VecDeque<Message>,
    /// The number of the first send that waits.
    next: u32,
    granted: u32,
    /// The costs of the messages from `granted` up to `next`, and their sum.
    ahead: VecDeque<usize>,
    spent: usize,
    has_asked: bool,
}

impl Sending {
    /// The next send, if there is credit for it.
    pub fn release(&mut self) -> Option<Message> {
        let cost = self.waiting.front()?.size.0 + OVERHEAD;
        if !is_after(self.granted, self.next) {
            if self.spent + cost > WINDOW {
                return None;
            }
            self.ahead.push_back(cost);
            self.spent += cost;
        }
        self.next = self.next.wrapping_add(1);
        self.has_asked = false;
        self.waiting.pop_front()
    }

    /// The number of a send that could not be released, once.
    pub fn ask(&mut self) -> Option<u32> {
        (!self.waiting.is_empty() && !std::mem::replace(&mut self.has_asked, true)).then_some(self.next)
    }

    pub fn grant(&mut self, granted: u32) {
        let newly = (granted.wrapping_sub(self.granted) as usize).min(self.ahead.len());
        self.spent -= self.ahead.drain(..newly).sum::<usize>();
        self.granted = granted;
    }
}

#[derive(Default)]
pub(super) struct Receiving {
    /// Receives whose messages have not begun to arrive.
    pub posted: VecDeque<Message>,
    /// The sizes of the whole messages in `stash`, behind which the start of another may lie.
    stashed: VecDeque<usize>,
    stash: VecDeque<u8>,
    /// The numbers of receives started, of those reported, and of messages begun.
    started: u32,
    reported: u32,
    begun: u32,
    /// Whether the sender has asked for credit for the message numbered `begun`.
    is_asked: bool,
    /// The cost of the messages finished since the last report.
    freed: usize,
    last_size: usize,
    /// Whether the flow is on its peer's list of reports to make.
    pub is_listed: bool,
}

impl Receiving {
    /// Adds a receive, and says whether its size makes an early report worth a packet.
    pub fn post(&mut self, request: Message) -> bool {
        self.started = self.started.wrapping_add(1);
        self.posted.push_back(request);
        // A roomy buffer alone does not mean that a large message will come.
        request.size.0.min(self.last_size) > WINDOW / 2
    }

    /// Notes that a message starts to arrive, and says whether this is the first sign of it.
    pub fn begin(&mut self, size: usize) -> bool {
        self.begun = self.begun.wrapping_add(1);
        self.last_size = size;
        !std::mem::take(&mut self.is_asked)
    }

    pub fn note_asked(&mut self) {
        self.is_asked = true;
    }

    pub fn note_finished(&mut self, size: usize) {
        self.freed += size + OVERHEAD;
    }

    /// Whether the sender has stalled, or soon will, for lack of a report.
    pub fn is_report_urgent(&self) -> bool {
        let is_awaited = self.is_asked && is_after(self.started, self.begun);
        self.started != self.reported && (is_awaited || self.freed > WINDOW / 2)
    }

    /// The number to grant, if it has changed.
    pub fn report(&mut self) -> Option<u32> {
        (self.is_listed, self.freed) = (false, 0);
        (std::mem::replace(&mut self.reported, self.started) != self.started).then_some(self.started)
    }

    pub fn has_room_for(&self, size: usize) -> bool {
        self.stash.len() + size + (self.stashed.len() + 1) * OVERHEAD <= WINDOW
    }

    pub fn has_stashed(&self) -> bool {
        !self.stashed.is_empty()
    }

    pub fn stash(&mut self, bytes: &[u8]) {
        self.stash.extend(bytes);
    }

    /// Notes that the last `size` bytes stashed are a whole message.
    pub fn seal(&mut self, size: usize) {
        self.stashed.push_back(size);
    }

    /// Gives the first stashed message to the first receive, and returns that with the message's size.
    pub fn unstash(&mut self) -> Option<(Message, usize)> {
        let size = *self.stashed.front()?;
        let receive = self.hand_over(size)?;
        self.stashed.pop_front();
        self.note_finished(size);
        Some((receive, size))
    }

    /// Moves the first `size` bytes of the stash to the first receive, and returns that.
    pub fn hand_over(&mut self, size: usize) -> Option<Message> {
        let (receive, (front, back)) = (self.posted.pop_front()?, self.stash.as_slices());
        let front = &front[..size.min(front.len())];
        // SAFETY: the receive was waiting, so it has not completed.
        unsafe {
            receive.write(0, front);
            receive.write(front.len(), &back[..size - front.len()]);
        }
        self.stash.drain(..size);
        Some(receive)
    }
}

#[cfg(test)]
mod tests {
    use std::ptr::NonNull;

    use weftline_hal_core::Bytes;
    use weftline_hal_core::net::Request;

    use super::*;

    #[test]
    fn credit_holds_across_the_wrap_of_message_numbers() {
        let start = u32::MAX - 2;
        let mut flow = Sending { next: start, granted: start, ..Sending::default() };
        let request = Request { tag: 0, data: NonNull::dangling(), size: Bytes::kib(200), token: 0 };
        flow.waiting.extend([Message::new(request, None); 8]);
        for number in (1..7).map(|step| start.wrapping_add(step)) {
            assert!(flow.release().is_some() && flow.release().is_none());
            assert_eq!((flow.ask(), flow.ask()), (Some(number), None));
            flow.grant(number);
        }
    }
}
