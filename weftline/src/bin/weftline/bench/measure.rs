//! One rank's share of the timing and the checking.

use std::time::{Duration, Instant};

use weftline::{
    Address, Algorithm, Bytes, Collective, Communicator, DataType, Error, Operation, Operator, Result, Stream,
};

use super::Arguments;
use super::case::Case;
use super::data::Values;
use super::report::{Measurement, PERCENTILES, Report};
use super::shares::Shares;
use crate::storage::Storage;

/// The most iterations that are timed one by one, for the percentiles.
const MOST_SAMPLES: u32 = 10_000;
/// The buffers of a group's calls start at multiples of this, as those from an allocator would.
const ALIGNMENT: usize = 256;

struct Bench<'a> {
    arguments: &'a Arguments,
    communicator: &'a Communicator,
    stream: Stream,
    buffers: [Storage<'a>; 2],
    totals: Storage<'a>,
}

/// Where one side of a call lies in the bench's buffers.
#[derive(Clone, Copy)]
struct Side<'a> {
    storage: &'a Storage<'a>,
    offset: Bytes,
}

pub fn all(
    arguments: &Arguments,
    sizes: &[Bytes],
    communicator: &Communicator,
    report: &mut Report,
) -> Result<()> {
    let (collective, rank, ranks) =
        (arguments.op.collective, communicator.rank().0, communicator.size() as u32);
    if arguments.cudagraph > 0 {
        let recorder = communicator.device().executor().recorder();
        recorder.map_err(|reason| Error::invalid(format!("-G cannot be used: {reason}")))?;
    }
    let stream = communicator.device().executor().create_stream()?;
    let (largest, calls) = (sizes[sizes.len() - 1], arguments.agg_iters as usize);
    let room = largest.0.checked_next_multiple_of(ALIGNMENT).and_then(|stride| stride.checked_mul(calls));
    let room =
        room.ok_or_else(|| Error::invalid(format!("{calls} buffers of {largest} do not fit in memory")))?;
    let storage = || Storage::new(communicator, Bytes(room), arguments.local_register);
    let buffers = [storage()?, storage()?];
    let totals = Storage::new(communicator, Bytes(8 * (2 + PERCENTILES.len()) * communicator.size()), 0)?;
    let bench = Bench { arguments, communicator, stream: stream.stream(), buffers, totals };

    let operators =
        if collective.reduces() { arguments.operator.among(Operator::ALL) } else { vec![Operator::Sum] };
    let roots =
        if collective.is_rooted() { arguments.root.among(&Vec::from_iter(0..ranks)) } else { vec![0] };
    for data_type in arguments.datatype.among(DataType::ALL) {
        for (&operator, &root) in
            operators.iter().flat_map(|operator| roots.iter().map(move |root| (operator, root)))
        {
            for &size in sizes {
                let count = Case::count_for(collective, data_type, size, ranks);
                let shares = arguments.op.is_uneven.then(|| Shares::new(count * ranks as usize, rank, ranks));
                let case = &Case { collective, data_type, operator, root, count, rank, ranks, shares };
                let algorithm = match collective {
                    Collective::SendRecv => Algorithm::OneShot,
                    _ => communicator.algorithm(collective, data_type, operator, count)?,
                };
                let out_of_place = bench.measure(case, None)?;
                let in_place =
                    case.in_place_offsets().map(|offsets| bench.measure(case, Some(offsets))).transpose()?;
                // SAFETY: the buffers hold the largest case.
                let predicted = unsafe {
                    case.predict(communicator, bench.buffers.each_ref().map(|buffer| buffer.address))
                }?;
                report.add(case, (algorithm, predicted), out_of_place, in_place)?;
            }
        }
    }
    Ok(())
}

impl Bench<'_> {
    /// The input and the output of each call of an iteration. `in_place` has their offsets in the one buffer.
    fn sides(&self, case: &Case, in_place: Option<[usize; 2]>) -> Vec<[Side<'_>; 2]> {
        let (stride, width) = (case.size().0.next_multiple_of(ALIGNMENT), case.data_type.size().0);
        let storages = [&self.buffers[usize::from(in_place.is_some())], &self.buffers[1]];
        let offsets = in_place.unwrap_or_default();
        let side = |call, side: usize| Side {
            storage: storages[side],
            offset: Bytes(call * stride + offsets[side] * width),
        };
        (0..self.arguments.agg_iters as usize).map(|call| [side(call, 0), side(call, 1)]).collect()
    }

    /// Times a case and checks it, over all ranks.
    fn measure(&self, case: &Case, in_place: Option<[usize; 2]>) -> Result<Measurement> {
        let Self { arguments, communicator, stream, .. } = *self;
        let (width, [input_length, output_length]) = (case.data_type.size().0, case.lengths());
        let sides = self.sides(case, in_place);
        let places: Vec<[Address; 2]> =
            sides.iter().map(|sides| sides.map(|side| side.storage.address + side.offset)).collect();
        // Each call of each checked iteration has data of its own.
        let data = |check: u32| {
            let first = case.count as u64 + u64::from(check) * u64::from(arguments.agg_iters);
            sides
                .iter()
                .zip((first..).map(|number| Values::new(case, number << 1 | u64::from(in_place.is_some()))))
        };

        // SAFETY: the buffers hold the largest case, and are touched only between waits for the stream,
        // which is this rank's.
        unsafe {
            let iterate =
                |count: u32| (0..count).try_for_each(|_| case.enqueue(communicator, &places, stream));
            let count_wrong = |check| -> Result<u64> {
                let in_one = |(&[_, Side { storage, offset }], values): (&[Side<'_>; 2], Values<'_>)| {
                    storage.count_wrong(offset, output_length, width, |index| case.expected(&values, index))
                };
                data(check).map(in_one).sum()
            };
            let mut wrong = 0;
            for check in 0..arguments.check {
                for ([input, output], values) in data(check) {
                    // The output starts as the opposite of the right one, so an element that is not written shows.
                    output
                        .storage
                        .fill(output.offset, output_length, width, |index| !case.expected(&values, index))?;
                    input
                        .storage
                        .fill(input.offset, input_length, width, |index| values.input(case.rank, index))?;
                }
                iterate(1)?;
                communicator.synchronize(stream)?;
                wrong += count_wrong(check)?;
            }

            let recorder =
                communicator.device().executor().recorder().ok().filter(|_| arguments.cudagraph > 0);
            let graph = recorder.map(|recorder| recorder.record(stream, &mut || iterate(arguments.iters)));
            let graph = graph.transpose()?;
            // What is timed is a number of steps: iterations, or replays of the graph of all iterations.
            let (steps, iterations) =
                if graph.is_some() { (arguments.cudagraph, arguments.iters) } else { (arguments.iters, 1) };
            let seconds_per_call = |steps: u32| -> Result<f64> {
                let start = Instant::now();
                match &graph {
                    Some(graph) => (0..steps).try_for_each(|_| graph.replay(stream))?,
                    None => iterate(steps)?,
                }
                communicator.synchronize(stream)?;
                let calls = f64::from(steps) * f64::from(iterations) * f64::from(arguments.agg_iters);
                Ok(start.elapsed().as_secs_f64() / calls)
            };
            // A graph's first replay also uploads it.
            graph.iter().try_for_each(|graph| graph.replay(stream))?;
            iterate(arguments.warmup_iters)?;
            let line_up =
                || communicator.enqueue(Operation::barrier(), stream).and(communicator.synchronize(stream));
            line_up()?;
            let seconds = seconds_per_call(steps)?;

            let mut samples = Vec::new();
            if in_place.is_none() {
                // Waiting for each step slows a stream down, so the percentiles get a pass of their own.
                line_up()?;
                let sample = |_| {
                    // A thread that slept would wake late, which its peers would count as the call's time.
                    let end = Instant::now() + Duration::from_millis(arguments.pause.into());
                    while Instant::now() < end {
                        std::hint::spin_loop();
                    }
                    seconds_per_call(1)
                };
                samples = (0..steps.min(MOST_SAMPLES)).map(sample).collect::<Result<_>>()?;
                // The timed calls had the input of the last check, so they must have left its output.
                if let Some(last) = arguments.check.checked_sub(1) {
                    wrong = wrong.max(count_wrong(last)?);
                }
            }
            self.combine(seconds, percentiles(samples), wrong)
        }
    }

    /// The ranks' times as `-a` asks for them, and the sum of their wrong elements.
    fn combine(&self, seconds: f64, percentiles: Option<[f64; 3]>, wrong: u64) -> Result<Measurement> {
        let own =
            Vec::from_iter([wrong as f64, seconds].into_iter().chain(percentiles.into_iter().flatten()));
        // SAFETY: the totals hold these figures of every rank, and the stream is this rank's.
        let all = unsafe { self.totals.gather(&own, self.stream) }?;
        let time = |index: usize| over_ranks(self.arguments.average, &all[index]);
        Ok(Measurement {
            seconds: time(1),
            percentiles: percentiles.map(|_| std::array::from_fn(|index| time(2 + index))),
            // A sum that is itself wrong must not hide what this rank found.
            wrong: (self.arguments.check > 0).then(|| wrong.max(all[0].iter().sum::<f64>() as u64)),
        })
    }
}

/// The [`PERCENTILES`] of `samples` by nearest rank, if there are any.
fn percentiles(mut samples: Vec<f64>) -> Option<[f64; 3]> {
    samples.sort_by(f64::total_cmp);
    (!samples.is_empty())
        .then(|| PERCENTILES.map(|percent| samples[(samples.len() * percent).div_ceil(100) - 1]))
}

/// One time for all ranks. `average` is the value of `-a`.
fn over_ranks(average: u8, times: &[f64]) -> f64 {
    match average {
        0 => times[0],
        1 => times.iter().sum::<f64>() / times.len() as f64,
        2 => times.iter().copied().fold(f64::INFINITY, f64::min),
        _ => times.iter().copied().fold(0.0, f64::max),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_a_sample() {
        assert_eq!(percentiles((1..=200).rev().map(f64::from).collect()), Some([100.0, 180.0, 198.0]));
        assert_eq!(percentiles(vec![7.0, 3.0]), Some([3.0, 7.0, 7.0]));
        assert_eq!(percentiles(Vec::new()), None);
    }

    #[test]
    fn the_average_is_numbered_as_in_nccl_tests() {
        assert_eq!([0, 1, 2, 3].map(|average| over_ranks(average, &[2.0, 9.0, 1.0])), [2.0, 4.0, 1.0, 9.0]);
    }
}
