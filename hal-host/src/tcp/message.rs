//! The memory of a send or a receive, which may lie in two ranges.

use std::ops::Range;
use std::ptr::NonNull;

use weftline_hal_core::Bytes;
use weftline_hal_core::net::{Loan, Request};

#[derive(Clone, Copy)]
pub(super) struct Message {
    pub tag: u16,
    pub token: u64,
    /// The length of both ranges together.
    pub size: Bytes,
    ranges: [NonNull<[u8]>; 2],
}

// SAFETY: a message only names memory, which its request has handed to the endpoint.
unsafe impl Send for Message {}

impl Message {
    pub fn new(request: Request, loan: Option<Loan>) -> Self {
        let (lent, lent_size) = loan.map_or((NonNull::dangling(), 0), |loan| (loan.data, loan.size.0));
        let ranges = [(request.data, request.size.0), (lent, lent_size)];
        Self {
            tag: request.tag as u16,
            token: request.token,
            size: Bytes(request.size.0 + lent_size),
            ranges: ranges.map(|(data, size)| NonNull::slice_from_raw_parts(data, size)),
        }
    }

    /// The memory of these bytes of the message, as far as it has room for them.
    pub fn ranges(&self, bytes: Range<usize>) -> [NonNull<[u8]>; 2] {
        let mut before = 0;
        self.ranges.map(|range| {
            let [start, end] = [bytes.start, bytes.end].map(|at| at.saturating_sub(before).min(range.len()));
            before += range.len();
            // SAFETY: the start is in the range, or at its end.
            NonNull::slice_from_raw_parts(unsafe { range.cast::<u8>().add(start) }, end - start)
        })
    }

    /// Copies `bytes` to this place in a receive, and drops those that do not fit.
    ///
    /// # Safety
    /// The receive must not have completed.
    pub unsafe fn write(&self, at: usize, mut bytes: &[u8]) {
        for mut range in self.ranges(at..at + bytes.len()) {
            let piece;
            (piece, bytes) = bytes.split_at(range.len());
            // SAFETY: the receive's memory is the endpoint's until it completes.
            unsafe { range.as_mut() }.copy_from_slice(piece);
        }
    }
}
