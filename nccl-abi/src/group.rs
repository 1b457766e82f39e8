//! What a thread has issued between `ncclGroupStart` and `ncclGroupEnd`.

use std::cell::RefCell;
use std::ffi::c_uint;
use std::thread::JoinHandle;

use weftline::{Error, ErrorKind, Group, Result};

use crate::boundary::{Code, exports, required};
use crate::calls::Call;
use crate::one_sided::{self, Step};

#[derive(Default)]
struct Pending {
    depth: usize,
    calls: Vec<Call>,
    steps: Vec<Step>,
    /// The tasks of blocking communicators, which the end of the group waits for.
    tasks: Vec<JoinHandle<Result<()>>>,
    /// Whether a communicator that does not block has started a task.
    is_in_progress: bool,
    /// The error of the first call that was refused. If there is one, none of the group's calls is issued.
    refusal: Option<Error>,
    waits: Vec<Box<dyn FnOnce()>>,
}

thread_local! {
    static PENDING: RefCell<Pending> = RefCell::default();
}

/// `ncclSimInfo_t`.
#[repr(C)]
struct Simulation {
    size: usize,
    magic: c_uint,
    version: c_uint,
    microseconds: f32,
}

/// Whether this thread is in a group. It is not once its thread-local variables are gone, which is when exit
/// handlers destroy communicators.
pub fn is_open() -> bool {
    PENDING.try_with(|pending| pending.borrow().depth > 0).unwrap_or(false)
}

pub fn start() {
    PENDING.with_borrow_mut(|pending| pending.depth += 1);
}

/// Notes a task that runs on its own thread, and returns the code of the call that started it. `thread` is given if
/// the end of the group must wait for the task.
pub fn track_task(thread: Option<JoinHandle<Result<()>>>) -> Code {
    if !is_open() {
        return Code::InProgress;
    }
    PENDING.with_borrow_mut(|pending| {
        pending.is_in_progress |= thread.is_none();
        pending.tasks.extend(thread);
    });
    Code::Success
}

/// Runs `wait` now, or at the end of the group.
pub fn at_end(wait: impl FnOnce() + 'static) {
    if is_open() { PENDING.with_borrow_mut(|pending| pending.waits.push(Box::new(wait))) } else { wait() }
}

/// Keeps what a call has prepared for the end of the group, or else its refusal.
fn defer<T>(prepared: Result<T>, keep: impl FnOnce(&mut Pending, T)) -> Result<()> {
    PENDING.with_borrow_mut(|pending| {
        let kept = prepared.map(|prepared| keep(pending, prepared));
        kept.inspect_err(|error| _ = pending.refusal.get_or_insert_with(|| error.clone()))
    })
}

/// Issues a call, now or at the end of the group.
///
/// # Safety
/// The crate's contract.
pub unsafe fn submit(call: Result<Call>) -> Result<()> {
    // SAFETY: the caller's promise.
    if is_open() { defer(call, |pending, call| pending.calls.push(call)) } else { unsafe { issue(call?) } }
}

/// Like [`submit`], for a one-sided call.
///
/// # Safety
/// The crate's contract.
pub unsafe fn submit_one_sided(steps: Result<Vec<Step>>) -> Result<()> {
    match is_open() {
        true => defer(steps, |pending, steps| pending.steps.extend(steps)),
        // SAFETY: the caller's promise.
        false => unsafe { one_sided::issue(&steps?) },
    }
}

/// Records the event of a call's config before the launch, as NCCL does where CUDA cannot tell when a launch is complete.
///
/// # Safety
/// The crate's contract.
unsafe fn mark_launch(call: &Call) -> Result<()> {
    // SAFETY: the caller's promise.
    call.launch_event.map_or(Ok(()), |event| unsafe { event.record(call.stream) })
}

/// # Safety
/// The crate's contract.
unsafe fn issue(call: Call) -> Result<()> {
    let communicator = call.comm.communicator()?;
    // SAFETY: the caller's promise.
    unsafe {
        mark_launch(&call)?;
        call.operation.map_or_else(
            || communicator.work_status(),
            |operation| communicator.enqueue(operation, call.stream),
        )
    }
}

/// Closes a group. If that is the outermost, waits for its tasks and gives its calls to `conclude`.
fn close(conclude: impl FnOnce(Vec<Call>, Vec<Step>) -> Result<()>) -> Result<Code> {
    let outermost = PENDING.with_borrow_mut(|pending| {
        pending.depth = pending.depth.checked_sub(1).ok_or_else(|| Error::unsupported("no group is open"))?;
        Ok::<_, Error>((pending.depth == 0).then(|| std::mem::take(pending)))
    });
    let Some(Pending { calls, steps, tasks, is_in_progress, refusal, waits, .. }) = outermost? else {
        return Ok(Code::Success);
    };
    waits.into_iter().for_each(|wait| wait());
    let outcomes =
        tasks.into_iter().map(|task| task.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
    outcomes.fold(refusal.map_or(Ok(()), Err), Result::and)?;
    conclude(calls, steps)?;
    Ok(if is_in_progress { Code::InProgress } else { Code::Success })
}

fn as_group(calls: Vec<Call>, action: impl FnOnce(&mut Group<'_>) -> Result<()>) -> Result<()> {
    let communicators = calls.iter().map(|call| call.comm.communicator()).collect::<Result<Vec<_>>>()?;
    let mut group = Group::new();
    for (call, communicator) in calls.into_iter().zip(&communicators) {
        if let Some(operation) = call.operation {
            // SAFETY: whoever submitted the call vouched for its stream.
            unsafe { group.add_on(communicator, operation, call.stream) };
        }
    }
    action(&mut group)
}

pub fn end() -> Result<Code> {
    // SAFETY: whoever submitted a call vouched for it.
    close(|calls, steps| unsafe {
        let calls = match <[Call; 1]>::try_from(calls) {
            Ok([call]) if steps.is_empty() => return issue(call),
            other => other.map_or_else(|calls| calls, Vec::from),
        };
        calls.iter().try_for_each(|call| mark_launch(call))?;
        as_group(calls, |group| {
            if steps.is_empty() {
                return group.enqueue();
            }
            // As in NCCL, the one-sided calls go first. They are launches of their own, so all is checked before any starts.
            // A communicator's failure is no reason to stop, since the outputs of its calls must be filled.
            let is_refusal =
                |error: &Error| matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::Unsupported);
            let checks = [group.predict().map(drop), one_sided::check(&steps)];
            checks.into_iter().filter_map(Result::err).find(is_refusal).map_or(Ok(()), Err)?;
            one_sided::issue(&steps).and(group.enqueue())
        })
    })
}

exports! {
    fn ncclGroupStart() {
        start();
        Ok(())
    }

    fn ncclGroupEnd() {
        end()
    }

    fn ncclGroupSimulateEnd(simulation: Option<&mut Simulation>) {
        const MAGIC: c_uint = 0x7468_5283;
        close(|calls, _| {
            let simulation = required(simulation, "simInfo")?;
            if simulation.magic != MAGIC {
                return Err(Error::invalid("simInfo was not set to NCCL_SIM_INFO_INITIALIZER"));
            }
            as_group(calls, |group| group.predict().map(|time| simulation.microseconds = time.as_secs_f32() * 1e6))
        })
    }
}
