//! Operations on their way through a provider: waiting for it to take them, in flight, and done.

use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::mem::zeroed;
use std::ptr::NonNull;
use std::sync::Arc;

use weftline_hal_core::{Error, Result};

use crate::port::{DEPTH, Port};
use crate::sys;

/// What a provider may write to while it has an operation (`FI_CONTEXT2`). Its address names the operation.
pub type Scratch = [usize; 8];

/// Memory that a provider touches through raw pointers.
pub struct Lent<T>(Box<[UnsafeCell<T>]>);

// SAFETY: only raw pointers to the contents are handed out, and their users keep accesses apart.
unsafe impl<T: Send> Sync for Lent<T> {}

impl<T: Copy + Default> Lent<T> {
    pub fn new(length: usize) -> Arc<Self> {
        Arc::new(Self(std::iter::repeat_with(UnsafeCell::default).take(length).collect()))
    }

    /// A pointer to the elements from `index` on.
    pub fn at(&self, index: usize) -> NonNull<T> {
        NonNull::from(&self.0[index..]).cast()
    }
}

#[derive(Clone, Copy)]
pub enum Verb {
    Send { to: u64, tag: u64 },
    Receive { tag: u64 },
    Read { from: u64, address: u64, key: u64 },
    // The target finds `notice` in its queue's `written`.
    Write { to: u64, address: u64, key: u64, notice: u32 },
}

/// An operation, whose `purpose` comes back when it is done.
#[derive(Clone, Copy)]
pub struct Operation<P> {
    pub verb: Verb,
    pub data: NonNull<u8>,
    pub size: usize,
    pub purpose: P,
}

pub struct Queue<P> {
    pub port: Port,
    scratch: Arc<Lent<Scratch>>,
    /// By the index of their scratch.
    in_flight: Vec<Option<P>>,
    free: Vec<usize>,
    /// What the provider had no room for, or no connection yet.
    backlog: VecDeque<Operation<P>>,
    /// The purposes of finished operations, each with the length that was received or why it failed.
    pub done: VecDeque<(P, Result<usize>)>,
    /// The notices of peers' writes whose data is in place.
    pub written: VecDeque<u32>,
}

impl<P: Copy> Queue<P> {
    pub fn new(mut port: Port) -> Self {
        let scratch = Lent::new(DEPTH);
        port.hold(scratch.clone());
        let (in_flight, free) = (vec![None; DEPTH], (0..DEPTH).rev().collect());
        Self {
            port,
            scratch,
            in_flight,
            free,
            backlog: VecDeque::new(),
            done: VecDeque::new(),
            written: VecDeque::new(),
        }
    }

    /// Starts an operation, now or later. Operations may overtake each other.
    ///
    /// # Safety
    /// The operation's memory must be left to the provider until the operation is done, or the queue is dropped.
    pub unsafe fn submit(&mut self, operation: Operation<P>) {
        if !self.try_start(operation) {
            self.backlog.push_back(operation);
        }
    }

    /// Whether the operation has left the backlog.
    fn try_start(&mut self, operation: Operation<P>) -> bool {
        let Some(&index) = self.free.last() else { return false };
        match self.post(operation, self.scratch.at(index).as_ptr().cast()) {
            Ok(false) => return false,
            Ok(true) => {
                self.free.pop();
                self.in_flight[index] = Some(operation.purpose);
            }
            Err(error) => self.done.push_back((operation.purpose, Err(error))),
        }
        true
    }

    fn post(&self, Operation { verb, data, size, .. }: Operation<P>, context: *mut c_void) -> Result<bool> {
        let _pass = sys::pass()?;
        let (endpoint, mut descriptor) = (self.port.endpoint, self.port.region(data, size)?.descriptor);
        // SAFETY: the endpoint is open, the submitter has lent the memory, and the context is unused.
        let (function, status) = unsafe {
            let (sys::fid_ep { tagged, rma, .. }, data) =
                (endpoint.cast::<sys::fid_ep>().read(), data.as_ptr());
            let local = libc::iovec { iov_base: data.cast(), iov_len: size };
            // Only at this level does a completion mean that closing cannot lose the message.
            let flags = sys::FI_COMPLETION | sys::FI_TRANSMIT_COMPLETE;
            match verb {
                Verb::Send { to, tag } => {
                    let message = sys::fi_msg_tagged {
                        msg_iov: &local,
                        desc: &mut descriptor,
                        iov_count: 1,
                        addr: to,
                        tag,
                        ignore: 0,
                        context,
                        data: 0,
                    };
                    ("fi_tsendmsg", ((*tagged).sendmsg)(endpoint, &message, flags))
                }
                Verb::Receive { tag } => {
                    let from = sys::FI_ADDR_UNSPEC;
                    ("fi_trecv", ((*tagged).recv)(endpoint, data, size, descriptor, from, tag, 0, context))
                }
                Verb::Read { from, address, key } => {
                    ("fi_read", ((*rma).read)(endpoint, data, size, descriptor, from, address, key, context))
                }
                Verb::Write { to, address, key, notice } => {
                    let remote = sys::fi_rma_iov { addr: address, len: size, key };
                    let message = sys::fi_msg_rma {
                        msg_iov: &local,
                        desc: &mut descriptor,
                        iov_count: 1,
                        addr: to,
                        rma_iov: &remote,
                        rma_iov_count: 1,
                        context,
                        data: notice.into(),
                    };
                    ("fi_writemsg", ((*rma).writemsg)(endpoint, &message, flags | sys::FI_REMOTE_CQ_DATA))
                }
            }
        };
        match status as c_int {
            status if status == -sys::FI_EAGAIN => Ok(false),
            status => self.port.api.check(function, status).map(|()| true),
        }
    }

    /// Lets the provider make progress, adds to [`Self::done`], and retries the backlog.
    pub fn turn(&mut self) -> Result<()> {
        const BATCH: usize = 32;
        let (queue, _pass) = (self.port.completions, sys::pass()?);
        // SAFETY: the completion queue is open, and has the format of these entries.
        let (entries, count) = unsafe {
            let mut entries: [sys::fi_cq_data_entry; BATCH] = zeroed();
            let count = ((*(*queue.cast::<sys::fid_cq>()).ops).read)(queue, entries.as_mut_ptr(), BATCH);
            (entries, count as c_int)
        };
        match -count {
            sys::FI_EAGAIN => {}
            sys::FI_EAVAIL => self.read_error()?,
            code @ 1.. => return Err(self.port.api.error("fi_cq_read", code)),
            _ => {
                for entry in &entries[..count as usize] {
                    if entry.flags & sys::FI_REMOTE_WRITE == 0 {
                        self.retire(entry.op_context, Ok(entry.len))?;
                    } else if entry.flags & sys::FI_REMOTE_CQ_DATA != 0 {
                        self.written.push_back(entry.data as u32);
                    }
                }
            }
        }

        // One peer that is still connecting must hold up no other.
        let mut refusing = Vec::new();
        for _ in 0..self.backlog.len() {
            let Some(operation) = self.backlog.pop_front() else { break };
            let peer = match operation.verb {
                Verb::Send { to: peer, .. }
                | Verb::Write { to: peer, .. }
                | Verb::Read { from: peer, .. } => Some(peer),
                Verb::Receive { .. } => None,
            };
            if refusing.contains(&peer) {
                self.backlog.push_back(operation);
            } else if !self.try_start(operation) {
                refusing.push(peer);
                self.backlog.push_back(operation);
            }
        }
        Ok(())
    }

    fn read_error(&mut self) -> Result<()> {
        let (api, queue, mut room) = (self.port.api, self.port.completions, [0; 256]);
        // SAFETY: the completion queue is open. With a size of zero for the error's data, the provider
        // lends its own until the next read.
        let (entry, detail) = unsafe {
            let (ops, mut entry) = (&*(*queue.cast::<sys::fid_cq>()).ops, zeroed::<sys::fi_cq_err_entry>());
            match (ops.readerr)(queue, &mut entry, 0) as c_int {
                status if status == 0 || status == -sys::FI_EAGAIN => return Ok(()),
                status => api.check("fi_cq_readerr", status)?,
            }
            let detail = (entry.prov_errno != 0).then(|| {
                sys::text((ops.strerror)(
                    queue,
                    entry.prov_errno,
                    entry.err_data,
                    room.as_mut_ptr(),
                    room.len() - 1,
                ))
            });
            (entry, detail)
        };
        let attempt =
            detail.map_or("an operation failed".into(), |detail| format!("the provider says {detail:?}"));
        self.retire(entry.op_context, Err(api.error(&attempt, entry.err.abs())))
    }

    fn retire(&mut self, context: *mut c_void, outcome: Result<usize>) -> Result<()> {
        let index = context.addr().wrapping_sub(self.scratch.at(0).addr().get()) / size_of::<Scratch>();
        match (self.in_flight.get_mut(index).and_then(Option::take), outcome) {
            (Some(purpose), outcome) => {
                self.free.push(index);
                self.done.push_back((purpose, outcome));
            }
            // A layered provider reports its own messages so when a peer closes, which need not concern us.
            (None, Err(error)) => {
                tracing::debug!("libfabric reports an error outside any operation: {error}")
            }
            (None, Ok(_)) => {
                return Err(Error::invalid("libfabric completed an operation that was not started"));
            }
        }
        Ok(())
    }
}
