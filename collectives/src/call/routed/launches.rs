//! The launches that an operation has yet to make.

use std::collections::VecDeque;
use std::sync::Arc;

use weftline_hal_core::Count;
use weftline_hal_core::exec::channel::Role;
use weftline_hal_core::exec::operands::OperandsRecord;
use weftline_hal_core::exec::{Parts, Span, Work};

use crate::call::lower::LaunchBuilder;
use crate::call::work_list::Track;
use crate::memory::{Stage, Workspace};

#[derive(Default)]
pub(crate) struct Launches {
    queue: VecDeque<Work>,
    /// The stage that a handle reaches when the first is launched.
    pub(super) progress: Option<(Arc<Workspace>, Stage)>,
    /// Whether the operation is a send half, whose caller must not wait for peers.
    pub(super) is_send_half: bool,
}

impl Launches {
    pub(super) fn push(&mut self, work: Work) {
        self.queue.push_back(work);
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Whether the next launch waits for peers, although the operation is a send half.
    pub fn must_step_aside(&self) -> bool {
        self.is_send_half && self.queue.front().is_some_and(|work| work.channels.role != Role::Alone)
    }

    pub fn clear(&mut self) {
        self.queue.clear();
        (self.progress, self.is_send_half) = (None, false);
    }
}

/// Who reads the table of parts that a launch has written for the next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TableReader {
    Device,
    /// The launch has ended, and the table is in host memory.
    Host,
    /// The same, but the communicator has failed, so the table may hold anything.
    Nobody,
}

impl LaunchBuilder {
    /// Replaces the work with that of the operation's next launch, if it has one.
    ///
    /// # Safety
    /// `reader` must be as it describes.
    pub unsafe fn next_launch(&mut self, reader: TableReader) {
        let Some(mut work) = self.launches.queue.pop_front() else { return };
        if let Some((workspace, stage)) = self.launches.progress.take() {
            workspace.set_stage(stage);
        }
        let head = work.call.operands.get_mut(..size_of::<OperandsRecord>() / 8);
        let head =
            head.map(|words| bytemuck::from_bytes_mut::<OperandsRecord>(bytemuck::cast_slice_mut(words)));
        self.work_list.clear();
        if let Some(head) = head.filter(|head| head.parts != 0 && reader != TableReader::Device) {
            let (table, parts) = (std::mem::take(&mut head.parts) as *const u64, head.part_count as usize);
            let word = |index| match reader {
                // SAFETY: the caller's promise. The table outlives the work, and has two words for each part.
                TableReader::Host => Count(unsafe { table.add(index).read() } as usize),
                _ => Count(0),
            };
            let mut spans = self.work_list.spare_spans();
            spans.extend((0..parts).map(|part| Span { offset: word(part), count: word(parts + part) }));
            work.call.parts = Parts::Listed(spans);
        }
        self.work_list.push(Track::Collectives, work);
    }
}
