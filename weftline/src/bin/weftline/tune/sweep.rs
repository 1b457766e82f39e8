//! Goes through the operations and sizes, and shows each result as it comes.

use weftline::tuning::{COLLECTIVES, Candidate, Timings};
use weftline::{Bytes, Communicator, DataType, Operator, Rank, Result};

use super::Arguments;
use super::stopwatch::Stopwatch;
use crate::bench::Case;

/// The smallest size that is timed. It has an element for each rank.
pub fn least_size(ranks: u32) -> Bytes {
    Bytes((4 * ranks as usize).next_power_of_two())
}

pub fn all(arguments: &Arguments, communicator: &Communicator) -> Result<Timings> {
    let (rank, ranks, device) = (communicator.rank().0, communicator.size() as u32, communicator.device());
    let largest =
        arguments.maxbytes.unwrap_or(Bytes::mib(if device.memory().is_host_memory() { 32 } else { 256 }));
    let doubled = std::iter::successors(Some(least_size(ranks)), |size| size.0.checked_mul(2).map(Bytes));
    let sizes = Vec::from_iter(doubled.take_while(|&size| size <= largest));
    let is_wanted = |collective: &_| arguments.ops.is_empty() || arguments.ops.contains(collective);
    let collectives = Vec::from_iter(COLLECTIVES.into_iter().filter(is_wanted));

    let stream = device.executor().create_stream()?;
    // SAFETY: the stream is this device's, and is dropped later.
    let stopwatch =
        unsafe { Stopwatch::new(communicator, stream.stream(), largest, arguments.local_register) }?;
    let (mut timings, mut done, steps) = (Timings::default(), 0, collectives.len() * sizes.len());
    for collective in collectives {
        let (mut candidates, mut before) = (Vec::from_iter(Candidate::all()), Vec::new());
        for &size in &sizes {
            let (data_type, operator) = (DataType::F32, Operator::Sum);
            let count = Case::count_for(collective, data_type, size, ranks);
            let case = Case { collective, data_type, operator, root: 0, count, rank, ranks, shares: None };
            // SAFETY: no size is above the largest.
            let ranking = unsafe { stopwatch.rank(&case, &candidates) }?;
            for &(candidate, time_us) in &ranking {
                timings.insert(collective, case.size(), candidate, time_us);
            }
            done += 1;
            if communicator.rank() == Rank(0) {
                let times = ranking.iter().map(|(candidate, time_us)| format!("{candidate} {time_us:.2}"));
                let (size, times) = (size.to_string(), Vec::from_iter(times).join(", "));
                eprintln!("[{done:3}/{steps}] {collective:<14} {size:>7}, in us: {times}");
            }
            candidates.retain(|&candidate| !is_beaten(candidate, &before, &ranking));
            before = ranking;
        }
    }
    Ok(timings)
}

/// Whether `candidate` is not worth timing at larger sizes, given the rankings at a size and at twice that size.
///
/// A time that has nearly doubled is bound by bandwidth. If it is also far behind, it cannot catch up, and in a
/// large job it would soon take minutes a call.
fn is_beaten(candidate: Candidate, before: &[(Candidate, f64)], now: &[(Candidate, f64)]) -> bool {
    const CHEAP_US: f64 = 2000.0;
    let time = |ranking: &[(Candidate, f64)]| Some(ranking.iter().find(|entry| entry.0 == candidate)?.1);
    let (Some(earlier), Some(time)) = (time(before), time(now)) else { return false };
    time > CHEAP_US && time > 1.8 * earlier && time > 3.0 * now[0].1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_candidate_that_cannot_catch_up_is_dropped() {
        let [best, other] = [0, 1].map(|index| Candidate::all().nth(index).unwrap());
        let beaten =
            |best_us, earlier, time| is_beaten(other, &[(other, earlier)], &[(best, best_us), (other, time)]);
        assert!(beaten(1e3, 5e3, 1e4));
        assert!(!beaten(1e3, 9e3, 1e4), "it is bound by latency");
        assert!(!beaten(5e3, 5e3, 1e4), "it is close");
        assert!(!beaten(1.0, 5.0, 10.0), "it costs nothing to time");
    }
}
