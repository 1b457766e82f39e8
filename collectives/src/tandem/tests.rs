//! The ranks are threads that talk over TCP on loopback.

use std::sync::{Arc, Barrier};

use weftline_hal_core::{Address, Backend, DataType, ErrorKind, Operator, Rank};
use weftline_hal_host::{HostBackend, TcpProvider};

use super::*;
use crate::bootstrap::UniqueId;
use crate::call::{Buffers, Reduction};
use crate::completion::interruptible;
use crate::config::{Config, Features, Membership};

/// The fewest `u32` that are divided.
const LEAST: usize = LONG.0 / size_of::<u32>();

/// Has a rank with each number of `cores` do `work`. No rank drops its communicator before all have ended.
fn each(cores: &[usize], work: impl Fn(usize, &Tandem) + Sync) {
    let (id, work) = (UniqueId::loopback().unwrap(), &work);
    let take_part = move |rank: usize| {
        let mut membership = Membership::with_id(id, Rank(rank as u32), cores.len());
        (membership.timeout, membership.interface) = (Duration::from_secs(120), Some("lo".into()));
        let mut config = Config::new(HostBackend::default().open(0).unwrap());
        config.providers = vec![Arc::new(TcpProvider)];
        config.disabled = Features::SHM | Features::P2P;
        let tandem = Tandem::new(Communicator::connect(membership, config).unwrap(), cores[rank]);
        work(rank, &tandem);
        tandem
    };
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..cores.len()).map(|rank| scope.spawn(move || take_part(rank))));
        drop(Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap())));
    });
}

/// Like [`each`], for two ranks that have made their second communicator.
fn each_of_a_pair(work: impl Fn(usize, &Tandem) + Sync) {
    let ready = Barrier::new(2);
    each(&[2, 2], |rank, tandem| {
        tandem.run(sum(&mut vec![1; LEAST])).unwrap();
        ready.wait();
        work(rank, tandem);
    });
}

fn sum(data: &mut [u32]) -> Operation<'_> {
    Operation::all_reduce(Buffers::in_place(data), Operator::Sum)
}

fn calls_of_second(tandem: &Tandem) -> u64 {
    let second = tandem.second.get().and_then(Option::as_ref);
    second.map_or(0, |second| second.report().calls.iter().map(|call| call.times).sum())
}

/// The error of a `call` on `count` elements that must fail, and leave none that looks like a result.
#[track_caller]
fn failure(count: usize, call: impl FnOnce(&mut [u32]) -> Result<()>) -> Error {
    let mut data = vec![1; count];
    let error = call(&mut data).unwrap_err();
    assert!(data.iter().all(|&element| element == u32::MAX), "{error}");
    error
}

#[test]
fn long_sums_are_right_and_divided_if_all_ranks_have_two_cores() {
    for (cores, divides) in [([2, 2, 8], true), ([2, 1, 8], false)] {
        each(&cores, |rank, tandem| {
            for count in [LEAST - 1, LEAST, LEAST, 2 * LEAST + 127] {
                let mut input = Vec::from_iter((0..count as u32).map(|index| index + rank as u32));
                let (mut output, before) = (vec![0; count], calls_of_second(tandem));
                tandem
                    .run(Operation::all_reduce(Buffers::new(&input[..], &mut output[..]), Operator::Sum))
                    .unwrap();
                tandem.run(sum(&mut input)).unwrap();
                assert!(
                    input == output && output.into_iter().eq((0..count as u32).map(|index| 3 * index + 3))
                );
                assert_eq!(calls_of_second(tandem) - before, if divides && count >= LEAST { 2 } else { 0 });
            }
        });
    }
}

#[test]
fn the_first_long_sum_has_the_bits_of_later_ones() {
    for cores in [[2, 2, 2], [2, 1, 2]] {
        each(&cores, |rank, tandem| {
            let [first, later] = [(); 2].map(|()| {
                let mut data = Vec::from_iter((0..3 * LEAST).map(|index| ((index + rank) as f32).sin()));
                tandem.run(Operation::all_reduce(Buffers::in_place(&mut data[..]), Operator::Sum)).unwrap();
                data
            });
            assert!(first == later);
        });
    }
}

#[test]
fn another_thread_is_refused_until_both_halves_have_ended() {
    let has_tried = Barrier::new(2);
    each_of_a_pair(|rank, tandem| {
        let mut data = vec![1; LEAST];
        if rank == 1 {
            let [front, back] = sum(&mut data).halves(LONG).unwrap();
            tandem.first.run(front).unwrap();
            has_tried.wait();
            has_tried.wait();
            return tandem.second_for(&back).unwrap().unwrap().run(back).unwrap();
        }
        std::thread::scope(|scope| {
            scope.spawn(|| tandem.run(sum(&mut data)).unwrap());
            has_tried.wait();
            // This rank's front half ends with the peer's, or just after it.
            std::thread::sleep(Duration::from_millis(100));
            let brief = Some(Duration::from_secs(1));
            let refusals = [LEAST, 1].map(|count| tandem.run(sum(&mut vec![9; count]).timeout(brief)).err());
            has_tried.wait();
            assert_eq!(refusals.map(|error| error.map(|error| error.kind())), [Some(ErrorKind::Busy); 2]);
        });
        assert!(data.iter().all(|&element| element == 2));
    });
}

#[test]
fn a_long_sum_matches_no_other_call_whether_it_is_the_first_or_not() {
    let others: [fn(&Tandem) -> Error; 5] = [
        |tandem| tandem.first.barrier().unwrap_err(),
        |tandem| failure(LEAST / 2, |data| tandem.run(sum(data))),
        |tandem| failure(LEAST + 1, |data| tandem.run(sum(data))),
        |tandem| failure(2 * LEAST, |data| tandem.run(sum(data))),
        |tandem| failure(LEAST, |data| tandem.first.run(sum(data))),
    ];
    for other in others {
        let work = |rank, tandem: &Tandem| {
            let error = if rank == 0 { failure(LEAST, |data| tandem.run(sum(data))) } else { other(tandem) };
            assert!(
                error.kind() == ErrorKind::Mismatch && error.to_string().contains(&format!("count {LEAST},")),
                "{error}"
            );
            for count in [LEAST, 1] {
                assert_eq!(failure(count, |data| tandem.run(sum(data))).kind(), ErrorKind::Mismatch);
            }
        };
        each(&[2, 2], work);
        each_of_a_pair(work);
    }
}

#[test]
fn bad_arguments_on_one_rank_are_refused_and_harm_nothing() {
    let work = |rank, tandem: &Tandem| {
        let mut data = vec![1_u32; 2 * LEAST];
        let at = |byte: usize| Address::of(data.as_ptr()) + Bytes(byte);
        let mistakes = [
            ((at(0), LEAST), (at(LONG.0 / 2), LEAST), Operator::Sum.into()),
            ((at(0), LEAST), (at(0), LEAST + 1), Operator::Sum.into()),
            ((at(1), LEAST), (at(1), LEAST), Operator::Sum.into()),
            ((Address(0), LEAST), (at(0), LEAST), Operator::Sum.into()),
            ((at(0), LEAST), (at(0), LEAST), Reduction::premultiplied_sum(2_f64)),
        ];
        for (input, output, reduction) in mistakes.into_iter().filter(|_| rank == 1) {
            // SAFETY: each call is refused before it touches its buffers.
            let buffers = unsafe { Buffers::raw(DataType::U32, input, output) };
            let error = tandem.run(Operation::all_reduce(buffers, reduction)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
        }
        tandem.run(sum(&mut data)).unwrap();
        assert!(data.iter().all(|&element| element == 2));
    };
    each(&[2, 2], work);
    each_of_a_pair(work);
}

#[test]
fn a_suspended_communicator_refuses_both_halves() {
    each_of_a_pair(|rank, tandem| {
        let mut data = vec![1; LEAST];
        tandem.first.suspend().unwrap();
        if rank == 0 {
            assert!(tandem.run(sum(&mut data)).unwrap_err().to_string().contains("suspended"));
        }
        tandem.first.resume().unwrap();
        tandem.run(sum(&mut data)).unwrap();
        assert!(data.iter().all(|&element| element == 2));
    });
}

/// What ends rank 0's long sum, in which rank 1 stalls once it has done its part on the first communicator.
#[derive(Clone, Copy)]
enum Ending {
    PeerAborts,
    PeerLeaves,
    Leaves,
    Interrupted,
    TimesOut,
}

impl Ending {
    fn play(self, rank: usize, tandem: &Tandem, kind: ErrorKind) {
        if rank == 1 {
            let mut data = vec![1; LEAST];
            let whole = sum(&mut data);
            let [front, _] = whole.halves(LONG).unwrap();
            // Rank 0 may give up at any point.
            let _ = tandem.first.run(if tandem.second.get().is_some() { front } else { whole.part(0..0) });
            return match self {
                Self::PeerAborts => tandem.first.abort(),
                Self::PeerLeaves => tandem.first.leave(),
                _ => {}
            };
        }
        let is_interrupted = || {
            matches!(self, Self::Leaves).then(|| tandem.first.leave());
            matches!(self, Self::Interrupted)
        };
        let timeout = matches!(self, Self::TimesOut).then_some(Duration::from_millis(300));
        let error = failure(LEAST, |data| {
            interruptible(&[&tandem.first], is_interrupted, || tandem.run(sum(data).timeout(timeout)))
        });
        assert_eq!((error.kind(), tandem.first.status().unwrap_err().kind()), (kind, kind), "{error}");
    }
}

#[test]
fn a_stalled_second_thread_ends_with_the_first_communicator() {
    for (ending, kind) in [
        (Ending::PeerAborts, ErrorKind::Aborted),
        (Ending::Leaves, ErrorKind::Aborted),
        (Ending::Interrupted, ErrorKind::Aborted),
    ] {
        each(&[2, 2], |rank, tandem| ending.play(rank, tandem, kind));
        each_of_a_pair(|rank, tandem| ending.play(rank, tandem, kind));
    }
}

#[test]
fn a_rank_that_leaves_is_not_awaited_for_the_second_communicator() {
    each(&[2, 2], |rank, tandem| Ending::PeerLeaves.play(rank, tandem, ErrorKind::PeerLost));
}

#[test]
fn a_stalled_second_half_has_the_calls_timeout() {
    each_of_a_pair(|rank, tandem| Ending::TimesOut.play(rank, tandem, ErrorKind::Timeout));
}
