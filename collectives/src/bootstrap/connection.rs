//! An authenticated connection that carries [`Message`]s and never blocks.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::BorrowedFd;

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use weftline_hal_support::descriptors::{self, Received};
use weftline_hal_support::sockets::Socket;

use super::message::{Frame, Message};

/// Keeps the proofs of bootstrap connections apart from others with the same secret. Both ends must use this text.
pub(super) const PURPOSE: &str = "control";

pub(super) struct Connection {
    pub socket: Socket,
    pub enclosed: Received,
    /// Set once the connection has ended, to the reason.
    pub ended: Option<io::Error>,
    /// Whether a write has met a reset or a timeout. Reads then report a mere end of the stream.
    is_broken: bool,
    input: Vec<u8>,
    output: VecDeque<Frame>,
    /// How much of the first frame of `output` has left.
    written: usize,
}

impl Connection {
    /// Takes over a socket whose handshake has succeeded.
    pub fn new(socket: Socket) -> Self {
        let (enclosed, input, output) = Default::default();
        Self { socket, enclosed, ended: None, is_broken: false, input, output, written: 0 }
    }

    pub fn is_flushed(&self) -> bool {
        self.output.is_empty()
    }

    /// Whether the other process has closed the connection, as opposed to a network having broken it.
    pub fn was_closed(&self) -> bool {
        let is_local = || self.socket.local_address().is_err();
        self.ended
            .as_ref()
            .is_some_and(|cause| cause.kind() == ErrorKind::UnexpectedEof && !self.is_broken || is_local())
    }

    /// The descriptor to poll before the next [`Self::pump`].
    pub fn interest(&self) -> PollFd<'_> {
        PollFd::new(
            &self.socket,
            if self.is_flushed() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT },
        )
    }

    pub fn send(&mut self, frame: Frame) {
        self.output.push_back(frame);
    }

    /// Reads and writes as much as the socket allows, and returns the messages that have arrived.
    pub fn pump(&mut self) -> Vec<Message> {
        let mut messages = Vec::new();
        if self.ended.is_none() {
            self.ended = self.fill().err();
            if let Err(error) = self.decode(&mut messages) {
                self.ended = Some(error);
            }
            self.flush();
        }
        messages
    }

    pub fn flush(&mut self) {
        while !self.is_flushed() && self.ended.is_none() {
            match self.write(&[]) {
                Ok(()) | Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => return,
                // Only the output is dropped. The peer's last messages may still be unread, and the end of the
                // stream follows them. A broken pipe means that the peer had closed its end first.
                Err(error) => {
                    self.is_broken |= error != Errno::PIPE;
                    self.output.clear();
                    self.written = 0;
                }
            }
        }
    }

    /// Writes some of what is queued, with `descriptors` attached to the first byte.
    pub fn write(&mut self, descriptors: &[BorrowedFd<'_>]) -> Result<(), Errno> {
        let mut slices: Vec<_> =
            self.output.iter().take(256).map(|frame| IoSlice::new(frame.bytes())).collect();
        if let Some(first) = slices.first_mut() {
            first.advance(self.written);
        }
        let sent = descriptors::send(&self.socket, &slices, descriptors);
        self.written += sent.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))?;
        while let Some(frame) = self.output.pop_front_if(|frame| frame.bytes().len() <= self.written) {
            self.written -= frame.bytes().len();
        }
        Ok(())
    }

    fn fill(&mut self) -> io::Result<()> {
        let mut chunk = [0; 16 << 10];
        // The reads are bounded, so that one busy connection cannot starve the others.
        for _ in 0..64 {
            match descriptors::receive(&self.socket, &mut chunk, &mut self.enclosed) {
                Ok(0) => return Err(io::Error::new(ErrorKind::UnexpectedEof, "the connection closed")),
                Ok(count) => self.input.extend_from_slice(&chunk[..count]),
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn decode(&mut self, messages: &mut Vec<Message>) -> io::Result<()> {
        let mut used = 0;
        while let Some((message, length)) = Message::decode(&self.input[used..])? {
            messages.push(message);
            used += length;
        }
        self.input.drain(..used);
        if self.input.is_empty() {
            self.input.shrink_to(4096);
        }
        Ok(())
    }
}
