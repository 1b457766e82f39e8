//! Long all-reduces that two threads share, between ranks that are threads and talk over TCP on loopback.

use std::sync::Barrier;
use std::time::Duration;

use weftline::{
    Address, Buffers, Builder, DataType, Error, ErrorKind, Operation, Operator, Reduction, Result, Tandem,
};

/// The fewest `u32` that are divided.
const LONG: usize = 1 << 19;

fn tandems(cores: &[usize]) -> Vec<Tandem> {
    let builder =
        Builder::new().backend("host").net("tcp").disable("shm,p2p".parse().unwrap()).interface("lo");
    let communicators = builder.timeout(Duration::from_secs(120)).connect_all(cores.len()).unwrap();
    communicators
        .into_iter()
        .zip(cores)
        .map(|(communicator, &cores)| Tandem::new(communicator, cores))
        .collect()
}

fn each(tandems: &[Tandem], work: impl Fn(usize, &Tandem) + Sync) {
    std::thread::scope(|scope| {
        for (rank, tandem) in tandems.iter().enumerate() {
            let work = &work;
            scope.spawn(move || work(rank, tandem));
        }
    });
}

fn sum(tandem: &Tandem, data: &mut [u32]) -> Result<()> {
    tandem.run(Operation::all_reduce(Buffers::in_place(data), Operator::Sum))
}

/// The last call that the communicator itself has made.
fn last_call(tandem: &Tandem) -> String {
    let communicator = tandem.communicator();
    communicator.job_status().unwrap().ranks[communicator.rank().index()].last_call.clone().unwrap()
}

/// The error of a sum that must fail, and leave no element that looks like a result.
#[track_caller]
fn failed_sum(count: usize, sum: impl FnOnce(&mut [u32]) -> Result<()>) -> Error {
    let mut data = vec![1; count];
    let error = sum(&mut data).unwrap_err();
    assert!(data.iter().all(|&element| element == u32::MAX), "{error}");
    error
}

#[test]
fn long_sums_are_divided_and_right() {
    each(&tandems(&[2, 2, 8]), |rank, tandem| {
        for (count, on_first) in [(LONG - 1, LONG - 1), (LONG, LONG / 2), (2 * LONG + 127, LONG)] {
            let mut input = Vec::from_iter((0..count as u32).map(|index| index + rank as u32));
            let mut output = vec![0; count];
            tandem
                .run(Operation::all_reduce(Buffers::new(&input[..], &mut output[..]), Operator::Sum))
                .unwrap();
            sum(tandem, &mut input).unwrap();
            assert!(
                input == output && output.iter().copied().eq((0..count as u32).map(|index| 3 * index + 3))
            );
            assert!(last_call(tandem).contains(&format!("count {on_first},")), "{}", last_call(tandem));
        }
    });
}

#[test]
fn no_rank_divides_if_one_has_a_single_core() {
    each(&tandems(&[2, 1]), |_, tandem| {
        let mut data = vec![1; LONG];
        for expected in [2, 4] {
            sum(tandem, &mut data).unwrap();
            assert!(data.iter().all(|&element| element == expected));
            assert!(last_call(tandem).contains(&format!("count {LONG},")), "{}", last_call(tandem));
        }
    });
}

#[test]
fn counts_that_differ_are_a_mismatch_even_if_one_half_matches() {
    for counts in [[LONG, LONG + 1], [LONG / 2, LONG], [LONG, 2 * LONG]] {
        each(&tandems(&[2, 2]), |rank, tandem| {
            for count in [counts[rank], LONG, 1] {
                assert_eq!(failed_sum(count, |data| sum(tandem, data)).kind(), ErrorKind::Mismatch);
            }
        });
    }
}

#[test]
fn bad_arguments_are_refused_and_harm_nothing() {
    each(&tandems(&[2, 2]), |_, tandem| {
        let mut data = vec![1_u32; 2 * LONG];
        let start = Address::of(data.as_mut_ptr());
        let middle = Address(start.0 + 2 * LONG as u64);
        for (input, output, reduction) in [
            ((start, LONG), (middle, LONG), Operator::Sum.into()),
            ((start, LONG), (start, LONG + 1), Operator::Sum.into()),
            ((Address(0), LONG), (start, LONG), Operator::Sum.into()),
            ((start, LONG), (start, LONG), Reduction::premultiplied_sum(2_f64)),
        ] {
            // SAFETY: the ranges lie in `data`, apart from the null one, for which the call is refused.
            let buffers = unsafe { Buffers::raw(DataType::U32, input, output) };
            let error = tandem.run(Operation::all_reduce(buffers, reduction)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
        }
        sum(tandem, &mut data).unwrap();
        assert!(data.iter().all(|&element| element == 2));
    });
}

/// Has rank 0 make a long sum with `call`, in which rank 1 takes part only on the first communicator, and then does `act`.
fn with_a_missing_half(
    call: impl Fn(&Tandem, &mut [u32]) -> Result<()> + Sync,
    act: fn(&Tandem),
    kind: ErrorKind,
) {
    let (tandems, ready) = (tandems(&[2, 2]), Barrier::new(2));
    each(&tandems, |rank, tandem| {
        sum(tandem, &mut vec![1; LONG]).unwrap();
        ready.wait();
        if rank == 0 {
            let error = failed_sum(LONG, |data| call(tandem, data));
            assert_eq!(
                (error.kind(), tandem.communicator().status().unwrap_err().kind()),
                (kind, kind),
                "{error}"
            );
        } else {
            // Rank 0 may give up at any point.
            let _ = tandem.communicator().barrier().and_then(|()| sum(tandem, &mut vec![1; LONG / 2]));
            act(tandem);
        }
    });
}

#[test]
fn an_abort_ends_the_second_half() {
    with_a_missing_half(sum, |tandem| tandem.communicator().abort(), ErrorKind::Aborted);
}

#[test]
fn an_interruption_ends_the_second_half() {
    let call = |tandem: &Tandem, data: &mut [u32]| {
        weftline::interruptible(&[tandem.communicator()], || true, || sum(tandem, data))
    };
    with_a_missing_half(call, |_| (), ErrorKind::Aborted);
}

#[test]
fn the_calls_timeout_ends_the_second_half() {
    let call = |tandem: &Tandem, data: &mut [u32]| {
        tandem.run(
            Operation::all_reduce(Buffers::in_place(data), Operator::Sum).timeout(Duration::from_millis(300)),
        )
    };
    with_a_missing_half(call, |_| (), ErrorKind::Timeout);
}
