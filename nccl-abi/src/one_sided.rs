//! Puts, signals and waits. Those of one communicator take effect in the order issued, in a group too.

use std::ffi::{c_int, c_uint, c_void};
use std::num::NonZeroU16;
use std::sync::Arc;

use weftline::{Address, Communicator, Error, Group, LazyWindow, Rank, RawRegion, Result, Stream};

use crate::boundary::{exports, required};
use crate::calls::rank;
use crate::comm::{Comm, CommId};
use crate::creation::list;
use crate::{group, types, windows};

/// The most signals that one launch waits for.
const WAITS_PER_LAUNCH: u32 = 256;

/// `ncclWaitSignalDesc_t`.
#[repr(C)]
struct Awaited {
    count: c_int,
    peer: c_int,
    index: c_int,
    context: c_int,
}

/// A signal to one peer, with or without a put before it, or a wait for that peer.
pub struct Step {
    comm: Arc<Comm>,
    stream: Stream,
    peer: Rank,
    signals: Arc<LazyWindow>,
    /// The signal's number in `signals`.
    signal: usize,
    action: Action,
}

enum Action {
    Signal(Option<Put>),
    Wait { count: u32 },
}

struct Put {
    data: RawRegion<u8>,
    window: Arc<LazyWindow>,
    offset: usize,
}

impl Step {
    fn new(
        (comm, stream): (CommId, usize),
        peer: c_int,
        [context, index]: [c_int; 2],
        action: Action,
    ) -> Result<Self> {
        let comm = Comm::get(comm)?;
        comm.communicator_now()?;
        let (peer, signal) = (rank(&comm, "peer", peer)?, comm.signal_config.number(context, index)?);
        let signals = comm.state().signals.clone().ok_or_else(|| {
            Error::unsupported("the communicator has no signals yet")
                .with_hint("register a window first, or set rmaEagerInit in the config")
        })?;
        Ok(Self { comm, stream: Stream(stream), peer, signals, signal, action })
    }

    fn is_wait(&self) -> bool {
        matches!(self.action, Action::Wait { .. })
    }
}

/// The puts of `steps`, as one launch.
fn puts<'a>(communicator: &'a Communicator, steps: &[&'a Step]) -> Group<'a> {
    let mut group = Group::new();
    for step in steps {
        if let Action::Signal(Some(Put { data, window, offset })) = &step.action {
            // SAFETY: whoever submitted the step vouched for its stream.
            unsafe { group.add_on(communicator, window.put(data, step.peer, *offset), step.stream) };
        }
    }
    group
}

/// Checks what can be checked of `steps` without running any.
pub fn check(steps: &[Step]) -> Result<()> {
    steps.iter().try_for_each(|step| puts(&*step.comm.communicator()?, &[step]).predict().map(drop))
}

/// How many of the first `steps` can have their puts run side by side: those before a wait, or a peer's second put. A put
/// to this rank itself ends the run too, since it may write what another reads.
fn side_by_side(steps: &[&Step], me: Rank) -> usize {
    let mut peers = std::collections::HashSet::new();
    let is_apart = |step: &&&Step| !step.is_wait() && step.peer != me && peers.insert(step.peer);
    steps.iter().take_while(is_apart).count().max(1)
}

/// # Safety
/// The crate's contract.
unsafe fn issue_in_order(communicator: &Communicator, mut steps: &[&Step]) -> Result<()> {
    while !steps.is_empty() {
        let run;
        (run, steps) = steps.split_at(side_by_side(steps, communicator.rank()));
        // SAFETY: the caller's promise.
        unsafe { puts(communicator, run).enqueue() }?;
        for &Step { stream, peer, signals, signal, action, .. } in run {
            // SAFETY: the caller's promise.
            let enqueue = |operation| unsafe { communicator.enqueue(operation, *stream) };
            let Action::Wait { count: mut left } = *action else {
                enqueue(signals.signal(*peer, *signal))?;
                continue;
            };
            while let Some(count) = NonZeroU16::new(left.min(WAITS_PER_LAUNCH) as u16) {
                enqueue(signals.wait(*peer, *signal, count))?;
                left -= u32::from(count.get());
            }
        }
    }
    Ok(())
}

/// # Safety
/// The crate's contract.
pub unsafe fn issue(steps: &[Step]) -> Result<()> {
    let mut steps = Vec::from_iter(steps);
    steps.sort_by_key(|step| step.comm.id);
    let shares = Vec::from_iter(steps.chunk_by(|a, b| a.comm.id == b.comm.id));
    std::thread::scope(|scope| {
        let (mut threads, mut outcome) = (Vec::new(), Ok(()));
        for (share, later) in shares.iter().zip((0..shares.len()).rev()) {
            let communicator = share[0].comm.communicator()?;
            // On the CPU a wait blocks its thread, and the signal may be one that a later share sends.
            let needs_thread = later > 0 && communicator.device().executor().limits(1).blocking;
            // SAFETY: the caller's promise.
            let run = move || unsafe { issue_in_order(&communicator, share) };
            if needs_thread {
                let thread =
                    std::thread::Builder::new().name("weftline-nccl".into()).spawn_scoped(scope, run);
                threads.push(thread.map_err(|cause| Error::system("starting a thread", cause))?);
            } else {
                outcome = outcome.and(run());
            }
        }
        let ends = threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        ends.fold(outcome, Result::and)
    })
}

fn check_flags(flags: c_uint) -> Result<()> {
    if flags == 0 { Ok(()) } else { Err(Error::invalid(format!("the flags must be 0, not {flags}"))) }
}

exports! {
    fn ncclPutSignal(
        data: *const c_void,
        count: usize,
        kind: c_int,
        peer: c_int,
        window: usize,
        offset: usize,
        index: c_int,
        context: c_int,
        flags: c_uint,
        comm: CommId,
        stream: usize,
    ) {
        let prepare = || {
            check_flags(flags)?;
            let (size, owner) = (count.saturating_mul(types::data_type(kind)?.size().0), Comm::get(comm)?);
            let window = windows::of(&owner, window)?;
            // SAFETY: the crate's contract.
            let data = unsafe {
                match owner.communicator_now()?.device().memory().is_host_memory() {
                    true => RawRegion::on_host(Address::of(data), size),
                    false => RawRegion::on_device(Address::of(data), size),
                }
            };
            let put = (size > 0).then_some(Put { data, window, offset });
            Ok(vec![Step::new((comm, stream), peer, [context, index], Action::Signal(put))?])
        };
        // SAFETY: the crate's contract.
        unsafe { group::submit_one_sided(prepare()) }
    }

    fn ncclSignal(peer: c_int, index: c_int, context: c_int, flags: c_uint, comm: CommId, stream: usize) {
        let step = check_flags(flags).and_then(|()| Step::new((comm, stream), peer, [context, index], Action::Signal(None)));
        // SAFETY: the crate's contract.
        unsafe { group::submit_one_sided(step.map(|step| vec![step])) }
    }

    fn ncclWaitSignal(length: c_int, awaited: *const Awaited, comm: CommId, stream: usize) {
        let at_least_one = |value, name| crate::creation::count(value, name, 1);
        let step = |&Awaited { count, peer, index, context }: &Awaited| {
            let count = at_least_one(count, "opCnt")? as u32;
            Step::new((comm, stream), peer, [context, index], Action::Wait { count })
        };
        // SAFETY: the crate's contract.
        unsafe {
            let awaited = at_least_one(length, "nDesc").and_then(|length| required(list(awaited, length), "signalDescs"));
            group::submit_one_sided(awaited.and_then(|awaited| awaited.iter().map(step).collect()))
        }
    }
}
