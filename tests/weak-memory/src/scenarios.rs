//! What runs on the simulated machine. Each scenario draws its ranks, kernels and timing from the seed.
//!
//! The host's side of each protocol is written here after hal-core's `exec`. It reads what a flag guards with plain loads,
//! so that a missing fence is a data race on every seed that gets there.

use std::mem::offset_of;

use weftline_hal_core::exec::channel::Role;
use weftline_hal_core::exec::gate::Gate;
use weftline_hal_core::exec::queue::{Control, Envelope, Order};
use weftline_hal_core::exec::status::Cause;
use weftline_hal_core::exec::{Parts, PeerArguments};
use weftline_hal_core::plan::{Action, Direction};
use weftline_hal_core::{Address, Count, LocalRank};

use crate::job::{self, Area, CHUNK, Call, Job, Stream, status};
use crate::machine::{self, MICROSECOND, MILLISECOND, fail, random};
use crate::plans;
use crate::platform::Kernel::{self, Direct, Interpreter, Ll, OneShot};

pub type Scenario = (&'static str, fn(Job));

macro_rules! named {
    ($($scenario:ident,)*) => { &[$((stringify!($scenario), $scenario)),*] };
}

pub const ALL: &[Scenario] = named![
    ll_all_reduces,
    staged_all_reduces,
    more_peers_than_threads,
    sends,
    sends_through_the_pool,
    direct_all_reduces,
    messages_through_a_proxy,
    put_against_a_closing_gate,
    notify_and_await,
    peers_that_leave_when_done,
    failure_reports,
    withdrawal_from_a_late_peer,
    withdrawal_from_a_stalled_peer,
];

const LL_KERNELS: &[Kernel] = &[Interpreter, Ll, OneShot];
const DIRECT_KERNELS: &[Kernel] = &[Interpreter, Direct];

/// A count with one chunk for each channel, and a ragged end.
fn short_count(job: Job) -> usize {
    job.channels as usize * CHUNK - 3
}

fn ll_all_reduce(stream @ Stream { job, me }: Stream, number: usize) -> Call {
    let plan = plans::ll_all_reduce(LocalRank(me), job.ranks);
    stream.call(number, plan, Role::Collective, short_count(job), 0..job.ranks)
}

/// A call that has a direct plan, if this rank `offers` its buffers.
fn direct_all_reduce(
    stream @ Stream { job, me }: Stream,
    number: usize,
    offers: bool,
    is_stuck: bool,
) -> Call {
    let (me, ranks, part) = (LocalRank(me), job.ranks, job.channels as usize * CHUNK);
    let (staged, total) = (plans::staged_all_reduce(me, ranks, ranks.into()), part * usize::from(ranks));
    let mut call = stream.call(number, staged, Role::Collective, total, 0..ranks);
    let work = &mut call.work;
    work.call.parts = Parts::Even { stride: Count(part), total: Count(total) };
    if offers {
        work.direct = Some(job::route(plans::direct_all_reduce(me, ranks, is_stuck)));
        work.call.peers = PeerArguments::Buffers(vec![[work.call.input.0, work.call.output.0]; ranks.into()]);
    }
    call
}

fn release(address: u64, size: u32, value: u64) {
    machine::fence_release();
    machine::push(address, size, value);
}

/// Four calls use each half of a channel twice.
fn ll_all_reduces(job: Job) {
    job.each_rank(|stream| {
        stream.run_in_any_grouping(LL_KERNELS, &[0, 1, 2, 3].map(|number| ll_all_reduce(stream, number)))
    });
}

/// Each piece has three chunks, and so reuses a slot.
fn staged_all_reduces(job: Job) {
    job.each_rank(move |stream| {
        let plan = || plans::staged_all_reduce(LocalRank(stream.me), job.ranks, 1);
        let call = |number| stream.call(number, plan(), Role::Collective, 3 * short_count(job), 0..job.ranks);
        stream.run_in_any_grouping(&[Interpreter], &[0, 1, 2].map(call));
    });
}

fn more_peers_than_threads(job: Job) {
    let threads = job.platform.warp_size;
    let job = Job { threads, ranks: threads as u16 + 2, channels: 1, ..job };
    job.each_rank(move |stream| {
        let plan = plans::staged_all_reduce(LocalRank(stream.me), job.ranks, 1);
        stream.run(&[Interpreter], &[stream.call(0, plan, Role::Collective, 4, 0..job.ranks)]);
    });
}

fn sends(job: Job) {
    let is_ll = random(2) == 0;
    Job { ranks: 2, ..job }.each_rank(move |stream| {
        let (me, peer) = (LocalRank(stream.me), LocalRank(1 - stream.me));
        let call = |number| {
            let (direction, role, sources) = match stream.me {
                0 => (Direction::Send, Role::Sender(peer), 0..0),
                _ => (Direction::Receive, Role::Receiver(peer), 0..1),
            };
            stream.call(number, plans::pair(me, peer, direction, is_ll), role, short_count(job), sources)
        };
        stream.run_in_any_grouping(
            if is_ll { &[Interpreter, Ll] } else { &[Interpreter] },
            &[0, 1, 2, 3].map(call),
        );
    });
}

/// Ranks 1 and 2 send to rank 0 in turn, and all their data passes through the same shares of its pool.
fn sends_through_the_pool(job: Job) {
    const POOL: [u64; 2] = [1 << 20, 4096];
    Job { ranks: 3, ..job }.each_rank(move |stream| {
        let call = |number: usize| {
            let sender = 1 + number as u16 % 2;
            let (direction, peer, role, sources) = match stream.me {
                0 => (Direction::Receive, sender, Role::Receiver(LocalRank(sender)), sender..sender + 1),
                me if me == sender => (Direction::Send, 0, Role::Sender(LocalRank(0)), 0..0),
                _ => return None,
            };
            let plan = plans::pair(LocalRank(stream.me), LocalRank(peer), direction, false);
            let mut call = stream.call(number, plan, role, short_count(job), sources);
            let channels = &mut call.work.channels;
            channels.own.0 += usize::from(sender) << 16;
            channels.theirs = channels.own;
            call.work.call.peers = PeerArguments::Pool(POOL);
            Some(call)
        };
        stream.run_in_any_grouping(&[Interpreter], &Vec::from_iter((0..4).filter_map(call)));
    });
}

/// Rank 0 offers no buffers to the second call, so all ranks fall back to the staged plan there.
fn direct_all_reduces(job: Job) {
    job.each_rank(|stream| {
        let calls =
            [0, 1, 2].map(|number| direct_all_reduce(stream, number, (stream.me, number) != (0, 1), false));
        stream.run_in_any_grouping(if stream.me == 0 { &[Interpreter] } else { DIRECT_KERNELS }, &calls);
    });
}

/// The proxy answers each receive with the chunk that was sent before it.
fn messages_through_a_proxy(job: Job) {
    const CHUNKS: usize = 3;
    Job { ranks: 1, channels: 1, has_network: true, ..job }.each_rank(|stream| {
        stream.run(
            &[Interpreter],
            &[stream.call(0, plans::exchange_over_network(), Role::Alone, CHUNKS * CHUNK, 0..1)],
        );
    });
    let (queue, mut in_flight) = (Area::Queue.of(0), Vec::new());
    for number in 0..2 * CHUNKS as u64 {
        machine::await_value(queue + offset_of!(Control, posted) as u64, 4, |posted| posted > number);
        let envelope = queue + machine::load(queue + offset_of!(Control, ring) as u64 + 4 * number, 4);
        let (chunk, field) = (envelope + size_of::<Envelope>() as u64, |offset| envelope + offset as u64);
        if machine::load(field(offset_of!(Envelope, order.flags)), 4) as u32 & Order::RECEIVE == 0 {
            in_flight =
                job::read(chunk, machine::load(field(offset_of!(Envelope, order.size)), 8) as usize / 4);
        } else {
            job::write(chunk, &in_flight);
        }
        release(field(offset_of!(Envelope, done)), 4, 1);
    }
}

/// The owner closes the gate at about the time of the put, and then reuses the window.
fn put_against_a_closing_gate(job: Job) {
    let (gate, window, count) = (Area::Counters.of(0), Area::Window.of(1), short_count(job));
    Job { ranks: 1, ..job }.each_rank(move |stream| {
        let mut put = stream.call(0, plans::copy(), Role::Alone, count, 0..0);
        (put.work.call.output, put.work.call.gate) = (Address(window), Some(Address(gate)));
        stream.run(&[Interpreter], &[put]);
    });
    machine::sleep(random(MICROSECOND));
    machine::push(gate + offset_of!(Gate, closed) as u64, 8, 1);
    machine::fence_full();
    machine::await_value(gate + offset_of!(Gate, inside) as u64, 8, |inside| inside == 0);
    job::write(window, &vec![0; count]);
}

/// Each rank's two calls are one launch, so that no launch's boundary orders them.
fn notify_and_await(job: Job) {
    Job { ranks: 2, channels: 1, ..job }.each_rank(|stream| {
        let (window, is_writer) = (Address(Area::Window.of(1)), stream.me == 0);
        let action = if is_writer { Action::Notify } else { Action::Await(Some(LocalRank(0))) };
        let mut counter = stream.call(1, plans::of([action]), Role::Alone, 0, 0..0);
        counter.work.call.output = Address(Area::Counters.of(1));
        let mut copy = stream.call(0, plans::copy(), Role::Alone, CHUNK, 0..stream.me);
        let calls = if is_writer {
            copy.work.call.output = window;
            [copy, counter]
        } else {
            (copy.work.call.input, copy.input) = (window, Vec::new());
            [counter, copy]
        };
        stream.run(&[Interpreter], &calls);
    });
}

fn mark_gone(at: u16, gone: u16) {
    release(status(at, "GONE") + 4 * u64::from(gone), 4, 1);
}

/// A peer that has done its share fails nobody, even if the news of its end overtakes its data.
fn peers_that_leave_when_done(job: Job) {
    job.each_rank(move |stream| {
        stream.run(LL_KERNELS, &[ll_all_reduce(stream, 0)]);
        (0..job.ranks).for_each(|peer| mark_gone(peer, stream.me));
    });
}

/// Rank 1 never comes, has died, or makes another call. The stream of rank 0 is held until its host has read why.
fn failure_reports(job: Job) {
    let cause = [Cause::Timeout, Cause::PeerGone, Cause::Mismatch][random(3) as usize];
    Job { ranks: 2, timeout_ns: MILLISECOND, ..job }.each_rank(move |stream| match (stream.me, cause) {
        (1, Cause::Timeout) => {}
        (1, Cause::PeerGone) => mark_gone(0, 1),
        _ => {
            machine::push(status(stream.me, "HOLD"), 8, 1000 * MILLISECOND * u64::from(stream.me == 0));
            if stream.try_run(LL_KERNELS, &[ll_all_reduce(stream, stream.me.into())], 0) {
                // Packets carry no signature, so this would be a sum over two different calls.
                fail("a call succeeded without its peer");
            }
        }
    });
    let reported = machine::await_value(status(0, "CAUSE"), 4, |code| code != 0);
    let report = [reported, machine::load(status(0, "PEER"), 8), machine::load(status(0, "SEQUENCE"), 8)];
    if report != [cause as u64, 1, job.origin + 1] {
        fail(format!("the cause, peer and sequence number of a {cause:?} are {report:?}"));
    }
    release(status(0, "HOLD"), 8, 0);
}

/// The last rank starts at about the time at which the others give up and take their buffers back.
fn withdrawal_from_a_late_peer(job: Job) {
    Job { timeout_ns: 5 * MICROSECOND, ..job }.each_rank(move |stream| {
        if stream.me + 1 == job.ranks {
            machine::sleep(random(30 * MICROSECOND));
        }
        stream.try_run(DIRECT_KERNELS, &[direct_all_reduce(stream, 0, true, false)], 0);
    });
}

/// Rank 1 stalls between the handshake and its transfer, for longer than `SETTLING`, and meanwhile the hosts halt all
/// ranks. The others may poison their results only after its flag or, if the plan is stuck, its own withdrawal.
fn withdrawal_from_a_stalled_peer(job: Job) {
    let is_stuck = random(2) == 0;
    job.each_rank(move |stream| {
        let (call, stall) =
            (direct_all_reduce(stream, 0, true, is_stuck), 4 * MILLISECOND * u64::from(stream.me == 1));
        if stream.try_run(if is_stuck { &[Interpreter] } else { DIRECT_KERNELS }, &[call], stall)
            && stream.me != 1
        {
            fail("a halted call succeeded without its peer");
        }
    });
    machine::sleep(MILLISECOND);
    (0..job.ranks).for_each(|rank| release(status(rank, "HALT"), 4, 1));
}
