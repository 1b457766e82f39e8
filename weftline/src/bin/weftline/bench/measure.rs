//! One rank's share of timing and checking the operations that have one input and one output.

use weftline::{Address, Algorithm, Bytes, Collective, DataType, Error, Operator, Result};

use super::Op;
use super::case::Case;
use super::data::Values;
use super::report::{Label, Measurement, Report};
use super::shares::Shares;
use super::timer::Timer;
use crate::storage::Storage;

/// The buffers of a group's calls start at multiples of this, as those from an allocator would.
const ALIGNMENT: usize = 256;

struct Bench<'a> {
    timer: &'a Timer<'a>,
    buffers: [Storage<'a>; 2],
}

/// Where one side of a call lies in the bench's buffers.
#[derive(Clone, Copy)]
struct Side<'a> {
    storage: &'a Storage<'a>,
    offset: Bytes,
}

pub fn all(timer: &Timer<'_>, collective: Collective, sizes: &[Bytes], report: &mut Report) -> Result<()> {
    let Timer { arguments, communicator, .. } = *timer;
    let (rank, ranks) = (communicator.rank().0, communicator.size() as u32);
    let (largest, calls) = (sizes[sizes.len() - 1], arguments.agg_iters as usize);
    let room = largest.0.checked_next_multiple_of(ALIGNMENT).and_then(|stride| stride.checked_mul(calls));
    let room =
        room.ok_or_else(|| Error::invalid(format!("{calls} buffers of {largest} do not fit in memory")))?;
    let storage = || Storage::new(communicator, Bytes(room), arguments.local_register);
    let bench = Bench { timer, buffers: [storage()?, storage()?] };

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
                let shares = (arguments.op == Op::AllToAllUneven)
                    .then(|| Shares::new(count * ranks as usize, rank, ranks));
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
                let label = Label {
                    size: case.size(),
                    count,
                    data_type,
                    operator: collective.reduces().then_some(operator),
                    root: collective.is_rooted().then_some(root),
                    algorithm: Some(algorithm),
                    predicted,
                    bus_factor: case.bus_factor(),
                    layer: None,
                };
                report.add(label, out_of_place, in_place)?;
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
        (0..self.timer.arguments.agg_iters as usize).map(|call| [side(call, 0), side(call, 1)]).collect()
    }

    /// Times a case and checks it, over all ranks.
    fn measure(&self, case: &Case, in_place: Option<[usize; 2]>) -> Result<Measurement> {
        let (&Timer { arguments, communicator, .. }, stream) = (self.timer, self.timer.stream());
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
            let iteration = || case.enqueue(communicator, &places, stream);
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
                iteration()?;
                communicator.synchronize(stream)?;
                wrong += count_wrong(check)?;
            }

            let timing = self.timer.time(iteration, in_place.is_none())?;
            // The timed calls had the input of the last check, so they must have left its output.
            if let (None, Some(last)) = (in_place, arguments.check.checked_sub(1)) {
                wrong = wrong.max(count_wrong(last)?);
            }
            self.timer.pool(timing, wrong)
        }
    }
}
