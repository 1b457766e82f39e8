//! The frames on their way into one connection.
//!
//! A closed socket answers whatever reaches it with a reset, and forgets what it had not yet sent. A send
//! therefore completes only when its bytes no longer depend on the peer reading: when they are on the
//! wire, or when so little is unread that they fit any receive window.

use std::collections::VecDeque;
use std::io::IoSlice;

use rustix::io::{Errno, Result};
use weftline_hal_core::net::Completion;
use weftline_hal_core::{Bytes, Rank};
use weftline_hal_support::sockets::Socket;

use super::header::Header;
use super::message::Message;

/// A quarter of Linux's initial receive window.
const SURELY_FITS: u32 = 16 << 10;
/// The most frames in one system call.
const BATCH: usize = 16;

struct Frame {
    header: Header,
    request: Option<Message>,
}

impl Frame {
    /// The header, and the ranges of the message if there is one.
    fn slices(&self) -> impl Iterator<Item = &[u8]> {
        let ranges = self.request.iter().flat_map(|send| send.ranges(0..send.size.0));
        // SAFETY: a send's memory stays unchanged until it completes, which is after its frame has gone.
        let payload = ranges.filter(|range| !range.is_empty()).map(|range| unsafe { range.as_ref() });
        std::iter::once(bytemuck::bytes_of(&self.header)).chain(payload)
    }

    fn size(&self) -> usize {
        Header::SIZE + self.request.map_or(0, |send| send.size.0)
    }
}

#[derive(Default)]
pub(super) struct Outbound {
    frames: VecDeque<Frame>,
    /// How much of the first frame has been written.
    partial: usize,
    /// Sends that are written but not complete: where each ends in the stream, its token and its size.
    unsettled: VecDeque<(u64, u64, Bytes)>,
    written: u64,
    /// Where the last completed send ends.
    settled: u64,
    /// How much of the stream the peer is known to have read, wrapping.
    pub peer_read: u32,
    /// Whether the connection's last frame has been written, so that the others wait for the next connection.
    pub is_held: bool,
}

impl Outbound {
    pub fn push(&mut self, header: Header, request: Option<Message>) {
        self.frames.push_back(Frame { header, request });
    }

    /// Puts a grant after the earlier ones, and before all other frames that have not begun to leave. Behind a long
    /// message it would keep the peer from sending until that has crossed, and the link would carry one way at a time.
    pub fn push_grant(&mut self, header: Header) {
        let begun = usize::from(self.partial > 0);
        let grants = self.frames.iter().skip(begun).take_while(|frame| frame.header.kind == Header::GRANT);
        self.frames.insert(begun + grants.count(), Frame { header, request: None });
    }

    /// Whether there are frames for the present connection.
    pub fn has_frames(&self) -> bool {
        !self.frames.is_empty() && !self.is_held
    }

    pub fn is_settling(&self) -> bool {
        !self.unsettled.is_empty()
    }

    pub fn has_sends(&self) -> bool {
        self.is_settling() || self.frames.iter().any(|frame| frame.request.is_some())
    }

    /// Writes until the frames or the socket's room run out.
    pub fn write(&mut self, socket: &Socket) -> Result<()> {
        while self.has_frames() {
            let mut slices = [IoSlice::new(&[]); 3 * BATCH];
            let (mut used, mut offered) = (0, 0);
            let last = self.frames.iter().take(BATCH).position(|frame| frame.header.kind == Header::PARK);
            for slice in self.frames.iter().take(last.map_or(BATCH, |last| last + 1)).flat_map(Frame::slices)
            {
                slices[used] = IoSlice::new(slice);
                (used, offered) = (used + 1, offered + slice.len());
            }
            let mut slices = &mut slices[..used];
            IoSlice::advance_slices(&mut slices, self.partial);
            let count = match socket.send(slices) {
                Err(Errno::AGAIN | Errno::INTR) => break,
                count => count?,
            };
            let is_full = self.partial + count < offered;
            self.advance(count);
            if is_full {
                break;
            }
        }
        Ok(())
    }

    fn advance(&mut self, count: usize) {
        self.written += count as u64;
        self.partial += count;
        while let Some(frame) = self.frames.pop_front_if(|frame| frame.size() <= self.partial) {
            self.partial -= frame.size();
            self.is_held = frame.header.kind == Header::PARK;
            let end = self.written - self.partial as u64;
            self.unsettled.extend(frame.request.map(|send| (end, send.token, send.size)));
        }
    }

    /// Completes the sends that closing the socket could no longer undo.
    pub fn settle(&mut self, socket: &Socket, peer: Rank, finished: &mut Vec<Completion>) {
        if !self.is_settling() {
            return;
        }
        let fits = (self.written as u32).wrapping_sub(self.peer_read) <= SURELY_FITS;
        let safe = if fits { self.written } else { self.written.saturating_sub(socket.unsent()) };
        while let Some((end, token, size)) = self.unsettled.pop_front_if(|(end, ..)| *end <= safe) {
            self.settled = end;
            finished.push(Completion { token, peer, size });
        }
    }

    /// Whether the other host has every completed send.
    pub fn is_delivered(&self, socket: &Socket) -> bool {
        self.settled <= self.written.saturating_sub(socket.unacknowledged())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn grants_keep_their_order_and_pass_all_but_the_frame_that_is_leaving() {
        let (header, mut outbound) =
            (|kind, value| Header { kind, tag: 0, value, read: 0 }, Outbound::default());
        outbound.push(header(Header::DATA, 1), None);
        outbound.push(header(Header::DATA, 2), None);
        outbound.advance(1);
        outbound.push_grant(header(Header::GRANT, 3));
        outbound.push_grant(header(Header::GRANT, 4));
        assert_eq!(Vec::from_iter(outbound.frames.iter().map(|frame| frame.header.value)), [1, 3, 4, 2]);
    }
}
