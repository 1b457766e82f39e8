//! Times the candidates of one call. Every rank gets the same figures, so all take the same steps.

use std::time::Instant;

use weftline::tuning::Candidate;
use weftline::{Bytes, Communicator, ErrorKind, Operation, Result, Stream};

use crate::bench::Case;
use crate::storage::Storage;

/// The candidates take this many turns each, so that a passing disturbance does not decide.
const ROUNDS: usize = 5;
/// A turn has enough calls to last this long, within the limit below.
const TURN_US: f64 = 2000.0;
const MOST_CALLS: f64 = 200.0;

pub struct Stopwatch<'a> {
    communicator: &'a Communicator,
    stream: Stream,
    buffers: [Storage<'a>; 2],
    totals: Storage<'a>,
}

impl<'a> Stopwatch<'a> {
    /// # Safety
    /// `stream` must be a stream of the rank's device, and outlive the value.
    pub unsafe fn new(
        communicator: &'a Communicator,
        stream: Stream,
        size: Bytes,
        registration: u8,
    ) -> Result<Self> {
        let buffer = || {
            let storage = Storage::new(communicator, size, registration)?;
            // Whatever the memory held might be subnormal floats, which a CPU adds slowly.
            // SAFETY: the words fit, and no call has begun.
            unsafe { storage.fill(Bytes(0), size.0 / 8, 8, |_| 0) }.map(|()| storage)
        };
        let totals =
            Storage::new(communicator, Bytes(8 * communicator.size() * Candidate::all().count()), 0)?;
        Ok(Self { communicator, stream, buffers: [buffer()?, buffer()?], totals })
    }

    /// The median microseconds per call of each of `candidates` that can serve `case`, fastest first.
    ///
    /// # Safety
    /// `case` must fit the size that the stopwatch was made for.
    pub unsafe fn rank(&self, case: &Case, candidates: &[Candidate]) -> Result<Vec<(Candidate, f64)>> {
        let mut entrants = Vec::new();
        for &candidate in candidates {
            self.communicator.pin(Some(candidate))?;
            match self.communicator.algorithm(case.collective, case.data_type, case.operator, case.count) {
                Ok(_) => entrants.push((candidate, 1)),
                Err(error) if error.kind() == ErrorKind::Unsupported => {}
                Err(error) => return Err(error),
            }
        }
        // SAFETY: the caller's promise.
        let round = |entrants: &[(Candidate, u32)]| unsafe { self.round(case, entrants) };
        for (time_us, (_, calls)) in round(&entrants)?.into_iter().zip(&mut entrants) {
            *calls = (TURN_US / time_us).clamp(1.0, MOST_CALLS) as u32;
        }
        let rounds = (0..ROUNDS).map(|_| round(&entrants)).collect::<Result<Vec<_>>>()?;
        let median = |(index, &(candidate, _)): (usize, &(Candidate, u32))| {
            let mut times = Vec::from_iter(rounds.iter().map(|round| round[index]));
            times.sort_by(f64::total_cmp);
            (candidate, (times[ROUNDS / 2] * 1e3).ceil() / 1e3)
        };
        let mut ranking = Vec::from_iter(entrants.iter().enumerate().map(median));
        ranking.sort_by(|a, b| a.1.total_cmp(&b.1));
        Ok(ranking)
    }

    /// Gives each candidate a turn of its number of calls, and returns the microseconds per call of its slowest rank.
    ///
    /// # Safety
    /// As for [`Self::rank`].
    unsafe fn round(&self, case: &Case, entrants: &[(Candidate, u32)]) -> Result<Vec<f64>> {
        let Self { communicator, stream, buffers: [input, output], .. } = self;
        // SAFETY: the case fits the buffers, which only calls touch, and the stream is this rank's.
        unsafe {
            let turn = |&(candidate, count): &(Candidate, u32)| {
                communicator.pin(Some(candidate))?;
                let call = || case.enqueue(communicator, &[[input.address, output.address]], *stream);
                let mut calls = || (0..count).try_for_each(|_| call());
                // Without a graph, the time to launch a short call would hide the time to run it.
                let recorder = communicator.device().executor().recorder().ok();
                let graph = recorder.map(|recorder| recorder.record(*stream, &mut calls)).transpose()?;
                // The untimed start makes the plan, or uploads the graph.
                graph.as_ref().map_or_else(call, |graph| graph.replay(*stream))?;
                communicator.enqueue(Operation::barrier(), *stream)?;
                communicator.synchronize(*stream)?;
                let start = Instant::now();
                graph.as_ref().map_or_else(calls, |graph| graph.replay(*stream))?;
                communicator.synchronize(*stream)?;
                Ok(start.elapsed().as_secs_f64() * 1e6 / f64::from(count))
            };
            let own = entrants.iter().map(turn).collect::<Result<Vec<_>>>()?;
            communicator.pin(None)?;
            let all = self.totals.gather(&own, *stream)?;
            Ok(all.iter().map(|times| times.iter().copied().fold(0.0, f64::max)).collect())
        }
    }
}
