//! Tries an endpoint: each rank passes known bytes to the next, through each kind of registered memory.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use weftline_hal_core::memory::{Mapping, Staging};
use weftline_hal_core::net::{DeviceMemory, Endpoint, Request};
use weftline_hal_core::{Address, Bytes, Error, ErrorKind, Rank, Result};
use weftline_hal_support::clock::Moment;

use super::Setup;
use super::striped::Rail;
use crate::geometry::TRIAL_TAG;
use crate::proxy::Proxy;

/// A provider that cannot carry the trial messages in this time is passed over.
const TRIAL_TIME: Duration = Duration::from_secs(20);
/// Providers move short and long messages in different ways, so one of each is tried.
const SHORT: Bytes = Bytes(128);
/// The length of the short and the long message together.
const TRIAL_TOTAL: usize = 104 << 10;
const _: () = assert!(2 * TRIAL_TOTAL <= Proxy::SPARE.0);

/// The verdict of all ranks on a rail, with which `staging` and `mirror` are registered. Both have `size`.
pub(super) fn run(
    setup: &Setup,
    rail: &mut Rail,
    staging: &dyn Staging,
    mirror: Option<&dyn Mapping>,
    size: Bytes,
    name: &str,
) -> Result<Result<()>> {
    let (spare, memory) = (Bytes(size.0 - Proxy::SPARE.0), setup.device.memory());
    let in_host = Address::of(staging.host().as_ptr()) + spare;
    // SAFETY: the spare room is the end of the staging, and of the mirror. `pass` calls these while no
    // request is using it.
    let outcome = rail.call(|endpoint| unsafe {
        let write = |data: &[u8]| {
            in_host.pointer::<u8>().copy_from_nonoverlapping(data.as_ptr(), data.len());
            Ok(())
        };
        let read = |data: &mut [u8]| {
            in_host.pointer::<u8>().copy_to_nonoverlapping(data.as_mut_ptr(), data.len());
            Ok(())
        };
        pass(setup, endpoint, in_host, SHORT, write, read).and_then(|()| {
            let Some(room) = mirror.map(|mirror| mirror.address() + spare) else {
                return Ok(());
            };
            let read = |data: &mut [u8]| memory.rdma()?.flush().and_then(|()| memory.read(room, data));
            pass(setup, endpoint, room, DeviceMemory::LEAST_MESSAGE, |data| memory.write(room, data), read)
        })
    });
    vote_while_polling(setup, &mut *rail.endpoint, name, outcome)
}

/// Votes on the trial. A provider with no thread of its own may still owe a neighbour the end of a trial message,
/// so a thread polls it meanwhile.
fn vote_while_polling(
    setup: &Setup,
    endpoint: &mut dyn Endpoint,
    name: &str,
    outcome: Result<()>,
) -> Result<Result<()>> {
    let has_voted = AtomicBool::new(outcome.is_err());
    std::thread::scope(|scope| {
        let poll = || {
            while !has_voted.load(Ordering::Relaxed) && endpoint.poll(&mut Vec::new()).is_ok() {
                std::thread::park_timeout(Duration::from_millis(2));
            }
        };
        let poller = std::thread::Builder::new().spawn_scoped(scope, poll);
        let poller = poller.map_err(|cause| Error::system("starting a thread", cause))?;
        let verdict = setup.bootstrap.vote(&format!("trying the {name} provider"), outcome);
        has_voted.store(true, Ordering::Relaxed);
        poller.thread().unpark();
        verdict
    })
}

/// Passes bytes that depend on the rank to the next rank, through the registered `room`, which `write`
/// and `read` copy to and from. The first message is `short`.
fn pass(
    setup: &Setup,
    endpoint: &mut dyn Endpoint,
    room: Address,
    short: Bytes,
    write: impl FnOnce(&[u8]) -> Result<()>,
    read: impl FnOnce(&mut [u8]) -> Result<()>,
) -> Result<()> {
    const SENT: u64 = 0;
    const RECEIVED: u64 = 1;
    let (me, size) = (setup.rank.0, setup.bootstrap.peers().len() as u32);
    let (next, previous) = (Rank((me + 1) % size), Rank((me + size - 1) % size));
    let pattern = |rank: Rank| (0..TRIAL_TOTAL).map(move |at| ((at + 7 * rank.index()) % 251 + 1) as u8);
    let mut contents: Vec<u8> = pattern(setup.rank).chain([0; TRIAL_TOTAL]).collect();
    write(&contents)?;
    let messages = [(0, short.0), (short.0, TRIAL_TOTAL - short.0)];
    let room = NonNull::new(room.pointer::<u8>()).ok_or_else(|| Error::invalid("the memory is at null"))?;
    // SAFETY: the room holds both directions' messages. Only the endpoint touches them until all
    // requests have completed, or it is dropped.
    unsafe {
        for (start, size) in messages {
            let request = |at, token| Request {
                tag: TRIAL_TAG,
                data: room.map_addr(|start| start.saturating_add(at)),
                size: Bytes(size),
                token,
            };
            endpoint.receive(Some(previous), request(TRIAL_TOTAL + start, RECEIVED))?;
            endpoint.send(next, request(start, SENT))?;
        }
    }
    let (start, mut finished) = (Moment::now(), Vec::new());
    loop {
        endpoint.poll(&mut finished)?;
        setup.health.check()?;
        if finished.len() == 2 * messages.len() {
            break;
        }
        // Not every provider reports a peer that has died.
        if let Some(peer) = [next, previous].into_iter().find(|&peer| setup.health.departure(peer).is_some())
        {
            return Err(Error::new(
                ErrorKind::PeerLost,
                format!("{} is gone", setup.bootstrap.describe(peer)),
            )
            .with_peer(peer));
        }
        if start.elapsed() > TRIAL_TIME.min(setup.bootstrap.timeout() / 2) {
            let received = finished.iter().filter(|done| done.token == RECEIVED).count();
            let peer = if received == messages.len() { next } else { previous };
            let message =
                format!("no trial message got through to or from {}", setup.bootstrap.describe(peer));
            return Err(Error::new(ErrorKind::Network, message).with_peer(peer));
        }
        endpoint.wait(Duration::from_millis(5));
    }
    read(&mut contents)?;
    if !contents[TRIAL_TOTAL..].iter().copied().eq(pattern(previous)) {
        let message = format!("the trial message from {previous} was corrupted");
        return Err(Error::new(ErrorKind::Network, message).with_peer(previous));
    }
    Ok(())
}
