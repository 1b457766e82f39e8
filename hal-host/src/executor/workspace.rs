//! The memory through which tokens and rows travel, as `exec::operands` lays it down.

use weftline_hal_core::exec::Call;
use weftline_hal_core::exec::operands::{BadData, ExpertsRecord, INDEX_BITS};

/// The outcome of a step that checks what it reads.
pub(super) type Checked = Result<(), (BadData, u64, u64)>;

pub(super) const NO_ROUTE: u32 = u32::MAX;

/// The expert of a route, and the number of its sender's earlier tokens for that expert.
pub(super) fn split_route(route: u32) -> (u32, u32) {
    (route >> INDEX_BITS, route % (1 << INDEX_BITS))
}

/// Element `index` of the array at `address`.
pub(super) fn at<T>(address: u64, index: impl Into<u64>) -> *mut T {
    (address + index.into() * size_of::<T>() as u64) as *mut T
}

/// Writes a part in a table of `parts` parts.
///
/// # Safety
/// The table must be writable.
pub(super) unsafe fn set_part(table: u64, parts: u32, part: u32, [offset, count]: [u64; 2]) {
    // SAFETY: the caller's promise.
    unsafe { (*at(table, part), *at(table, parts + part)) = (offset, count) };
}

/// The rows that one of this rank's experts has from one rank.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub(super) struct Segment {
    pub start: u32,
    pub count: u32,
    /// Where the rows start when they have come back to that rank.
    pub position: u32,
}

/// A call's view of the workspaces.
pub(super) struct Workspace<'a> {
    pub x: &'a ExpertsRecord,
    /// The size of a token that is not quantised.
    pub row_size: u64,
    /// This rank's first expert, and how many it has.
    pub first: u32,
    pub experts: u32,
}

impl<'a> Workspace<'a> {
    pub fn of(call: &'a Call) -> Self {
        let x = call.operands::<ExpertsRecord>().0;
        let (own, element) = (x.experts_of(x.rank), call.signature.data_type.size().0 as u64);
        Self { x, row_size: u64::from(x.width) * element, first: own.start, experts: own.len() as u32 }
    }

    /// An address in this rank's own workspace.
    pub fn own(&self, offset: u64) -> u64 {
        self.x.workspace + offset
    }

    /// The address of the workspace of `rank`, if that is in this domain.
    ///
    /// # Safety
    /// The record's workspace must be mapped.
    pub unsafe fn linked(&self, rank: u32) -> Option<u64> {
        // SAFETY: the caller's promise, and the workspace starts with these addresses.
        Some(unsafe { *at(self.x.workspace, rank) }).filter(|&address| address != 0)
    }

    /// Where a workspace has the last stamp of `rank`. The rank after the last stands for the last receive.
    fn stamp(&self, workspace: u64, rank: u32) -> *mut u64 {
        at(workspace, self.x.ranks + rank)
    }

    /// Gives every linked rank the stamp of this send.
    ///
    /// # Safety
    /// The call must be fit for `Executor::launch`.
    pub unsafe fn stamp_send(&self, is_rows: bool) -> Checked {
        let x = self.x;
        // SAFETY: the caller's promise. No peer reads a stamp before its next receiving step.
        unsafe {
            let received = *self.stamp(x.workspace, x.ranks);
            if *self.stamp(x.workspace, x.rank) != received {
                return Err((BadData::OutOfTurn, x.rank.into(), 0));
            }
            for peer in (0..x.ranks).filter_map(|rank| self.linked(rank)) {
                *self.stamp(peer, x.rank) = (received | 1) + 1 + u64::from(is_rows);
            }
        }
        Ok(())
    }

    /// Checks that every linked rank has made the send that this step receives.
    ///
    /// # Safety
    /// The call must be fit for `Executor::launch`, and all local ranks must have started it.
    pub unsafe fn check_stamps(&self, is_rows: bool) -> Checked {
        let x = self.x;
        // SAFETY: the caller's promise.
        unsafe {
            let (own, of) = (*self.stamp(x.workspace, x.rank), |rank| *self.stamp(x.workspace, rank));
            let is_new =
                self.stamp(x.workspace, x.ranks).replace(own) != own && own % 2 == u64::from(is_rows);
            match (0..x.ranks).find(|&rank| !is_new || (self.linked(rank).is_some() && of(rank) != own)) {
                Some(rank) => {
                    Err((BadData::OutOfTurn, if is_new && of(rank) < own { rank } else { x.rank }.into(), 0))
                }
                None => Ok(()),
            }
        }
    }

    pub fn segment(&self, rank: u32, local_expert: u32) -> *mut Segment {
        at(self.own(self.x.segments_at), rank * self.experts + local_expert)
    }

    /// Where the rows of `expert` start when they have come back.
    pub fn start(&self, expert: u32) -> *mut u32 {
        at(self.own(self.x.starts_at), expert)
    }

    /// The number of tokens in the last dispatch.
    pub fn dispatched(&self) -> *mut u32 {
        self.start(self.x.experts + 1)
    }

    /// The word of a record that says where its token is lent.
    pub fn lent(&self, record: u64) -> *mut u64 {
        (record + u64::from(self.x.record_routes - 8)) as *mut u64
    }

    pub fn routes(&self, token: u32) -> *mut u32 {
        at(self.own(self.x.routes_at), token * self.x.top_k)
    }

    /// Sets what the all-to-all sends to `rank`, and what it receives from there.
    ///
    /// # Safety
    /// As for [`Self::linked`].
    pub unsafe fn set_parts(&self, rank: u32, sent: [u64; 2], received: [u64; 2]) {
        let (table, ranks) = (self.own(self.x.parts_at), self.x.ranks);
        // SAFETY: the caller's promise, and the table has two parts for each rank.
        unsafe {
            set_part(table, 2 * ranks, rank, sent);
            set_part(table, 2 * ranks, ranks + rank, received);
        }
    }
}

/// # Safety
/// Both must hold `size` bytes, and lie apart.
pub(super) unsafe fn copy(source: u64, target: u64, size: u64) {
    if size != 0 {
        // SAFETY: the caller's promise.
        unsafe { (target as *mut u8).copy_from_nonoverlapping(source as *const u8, size as usize) };
    }
}
