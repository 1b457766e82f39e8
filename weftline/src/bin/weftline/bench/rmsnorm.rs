//! `weftline bench all_reduce_rmsnorm`: the fused call with a residual, checked bit for bit.

use weftline::{
    Buffers, Bytes, Collective, DataType, F8E4M3, Group, Operation, Operator, RawRegion, Result, RmsNorm,
    Scale,
};

use super::case::Case;
use super::data::{Values, fraction};
use super::report::{Label, Layer, Measurement, Report};
use super::rows::{Float, Output, Rows, peak, scale_for};
use super::timer::Timer;

const EPSILON: f32 = 1e-6;
/// Brings the sums, which are integers of up to 256, to the size of activations. Then the residual, which grows with
/// every timed call until rounding stops it, stays finite in `f16`.
const UNIT: f32 = 1.0 / 32.0;

/// The buffers of one call of an iteration.
struct Call<'a, T> {
    input: Rows<'a, T>,
    residual: Rows<'a, T>,
    output: Output<Rows<'a, T>, Rows<'a, F8E4M3>, Rows<'a, f32>>,
}

struct Bench<'a, T> {
    timer: &'a Timer<'a>,
    /// The weight, which is one row, on the host and on the device.
    weight: (Vec<T>, Rows<'a, T>),
    calls: Vec<Call<'a, T>>,
}

/// Measures rows of `width` for each number of tokens.
pub fn all<T: Float>(timer: &Timer<'_>, width: usize, tokens: &[usize], report: &mut Report) -> Result<()> {
    let Timer { arguments, communicator, .. } = *timer;
    let (most, fp8) = (tokens.iter().copied().max().unwrap_or(0), arguments.layer.fp8);
    let call = |_| {
        let output = match fp8 {
            true => Output::Quantised {
                codes: Rows::new(timer, most, width)?,
                scales: Rows::new(timer, most, 1)?,
            },
            false => Output::Plain(Rows::new(timer, most, width)?),
        };
        Ok(Call { input: Rows::new(timer, most, width)?, residual: Rows::new(timer, most, width)?, output })
    };
    let weight = Vec::from_iter((0..width).map(|index| T::narrow(1.0 + fraction(0, index) / 2.0)));
    let mut on_device = Rows::new(timer, 1, width)?;
    on_device.fill(1, |_, row| row.copy_from_slice(&weight))?;
    let calls = (0..arguments.agg_iters).map(call).collect::<Result<_>>()?;
    let mut bench = Bench { timer, weight: (weight, on_device), calls };

    for &tokens in tokens {
        let count = tokens * width;
        // Sums that are exact in `bf16` are exact in the other types too.
        let sum = Case {
            collective: Collective::AllReduce,
            data_type: DataType::Bf16,
            operator: Operator::Sum,
            root: 0,
            count,
            rank: communicator.rank().0,
            ranks: communicator.size() as u32,
            shares: None,
        };
        let label = Label {
            size: Bytes(count * size_of::<T>()),
            count,
            data_type: T::TYPE,
            operator: Some(Operator::Sum),
            root: None,
            algorithm: None,
            predicted: None,
            bus_factor: sum.bus_factor(),
            layer: Some(Layer { tokens, width, fp8, experts: None }),
        };
        let out_of_place = bench.measure(&sum, false)?;
        let in_place = (!fp8).then(|| bench.measure(&sum, true)).transpose()?;
        report.add(label, out_of_place, in_place)?;
    }
    Ok(())
}

/// The data of one call.
struct Data<'a> {
    sum: &'a Case,
    inputs: Values<'a>,
    seed: u64,
}

impl<'a> Data<'a> {
    fn new(sum: &'a Case, seed: u64) -> Self {
        Self { sum, inputs: Values::new(sum, seed), seed }
    }

    fn input<T: Float>(&self, index: usize) -> T {
        T::narrow(self.inputs.integer(self.sum.rank, index) as f32 * UNIT)
    }

    fn residual_before<T: Float>(&self, index: usize) -> T {
        T::narrow(fraction(self.seed, index))
    }

    fn residual_after<T: Float>(&self, index: usize) -> T {
        let sum: i64 = (0..self.sum.ranks).map(|rank| self.inputs.integer(rank, index)).sum();
        T::narrow(sum as f32 * UNIT + self.residual_before::<T>(index).widen())
    }
}

impl<T: Float> Bench<'_, T> {
    /// Times the call whose inputs are those of `sum`, and checks it, over all ranks.
    fn measure(&mut self, sum: &Case, in_place: bool) -> Result<Measurement> {
        let (timer, tokens) = (self.timer, sum.count / self.weight.0.len());
        // Each call of each checked iteration has data of its own.
        let data = |round: u32| {
            let first = sum.count as u64 + u64::from(round) * u64::from(timer.arguments.agg_iters);
            (first..).map(|number| Data::new(sum, number << 1 | u64::from(in_place)))
        };
        self.calls.iter_mut().zip(data(0)).try_for_each(|(call, data)| call.load(&data, tokens))?;
        // SAFETY: the timer waits for the calls, and the buffers are borrowed until it has.
        let timing = unsafe { timer.time(|| self.enqueue(tokens, in_place), !in_place) }?;

        // Every call changes the residual, so the checks start afresh. They come last, to show any harm that the
        // timed calls have done.
        let mut wrong = 0;
        for check in 0..timer.arguments.check {
            self.calls.iter_mut().zip(data(check)).try_for_each(|(call, data)| call.load(&data, tokens))?;
            // SAFETY: as above.
            unsafe { timer.once(|| self.enqueue(tokens, in_place)) }?;
            for (call, data) in self.calls.iter().zip(data(check)) {
                wrong += call.count_wrong(&data, &self.weight.0, in_place)?;
            }
        }
        timer.pool(timing, wrong)
    }

    /// Queues one iteration. Several calls make one group.
    ///
    /// # Safety
    /// The calls must end before the buffers are used in any other way.
    unsafe fn enqueue(&self, tokens: usize, in_place: bool) -> Result<()> {
        let (communicator, stream) = (self.timer.communicator, self.timer.stream());
        // SAFETY: the caller's promise, and the stream is this rank's.
        unsafe {
            let weight = self.weight.1.region(1);
            if let [call] = &self.calls[..] {
                return communicator.enqueue(call.regions(tokens).operation(&weight, in_place), stream);
            }
            let mut regions = Vec::from_iter(self.calls.iter().map(|call| call.regions(tokens)));
            let mut group = Group::new();
            for regions in &mut regions {
                group.add_on(communicator, regions.operation(&weight, in_place), stream);
            }
            group.enqueue()
        }
    }
}

/// What an operation borrows of a [`Call`].
struct Regions<T> {
    input: RawRegion<T>,
    residual: RawRegion<T>,
    output: Output<RawRegion<T>, RawRegion<F8E4M3>, RawRegion<f32>>,
}

impl<T: Float> Regions<T> {
    fn operation<'a>(&'a mut self, weight: &'a RawRegion<T>, in_place: bool) -> Operation<'a> {
        let norm = RmsNorm::new(weight, EPSILON).residual(&mut self.residual);
        match &mut self.output {
            Output::Plain(_) if in_place => {
                Operation::all_reduce_rmsnorm(Buffers::in_place(&mut self.input), norm)
            }
            Output::Plain(output) => Operation::all_reduce_rmsnorm(Buffers::new(&self.input, output), norm),
            Output::Quantised { codes, scales } => Operation::all_reduce_rmsnorm_fp8(
                Buffers::input(&self.input),
                norm,
                codes,
                Scale::per_row(scales),
            ),
        }
    }
}

impl<T: Float> Call<'_, T> {
    /// # Safety
    /// As for [`Rows::region`].
    unsafe fn regions(&self, tokens: usize) -> Regions<T> {
        // SAFETY: the caller's promise.
        unsafe {
            let output = match &self.output {
                Output::Plain(output) => Output::Plain(output.region(tokens)),
                Output::Quantised { codes, scales } => {
                    Output::Quantised { codes: codes.region(tokens), scales: scales.region(tokens) }
                }
            };
            Regions { input: self.input.region(tokens), residual: self.residual.region(tokens), output }
        }
    }

    /// Writes the input and the residual, and wipes the output so that an element that is not written shows.
    fn load(&mut self, data: &Data<'_>, tokens: usize) -> Result<()> {
        self.input.fill(tokens, by_index(|index| data.input(index)))?;
        self.residual.fill(tokens, by_index(|index| data.residual_before(index)))?;
        match &mut self.output {
            Output::Plain(output) => output.clear(tokens),
            Output::Quantised { codes, scales } => codes.clear(tokens).and(scales.clear(tokens)),
        }
    }

    /// The wrong elements of the residual, the output and the scales.
    fn count_wrong(&self, data: &Data<'_>, weight: &[T], in_place: bool) -> Result<u64> {
        let residual: Vec<T> = (0..data.sum.count).map(|index| data.residual_after(index)).collect();
        let rows = Vec::from_iter(residual.chunks(weight.len()));
        let factors = Vec::from_iter(
            rows.iter().map(|row| 1.0 / (sum_of_squares(row) / row.len() as f32 + EPSILON).sqrt()),
        );
        let weighted = |token: usize, factor: f32| {
            rows[token].iter().zip(weight).map(move |(value, weight)| value.widen() * factor * weight.widen())
        };
        let normalised = |token: usize| weighted(token, factors[token]);
        let in_residual =
            self.residual.count_wrong(rows.len(), |token, row| row.copy_from_slice(rows[token]))?;
        let in_output = match &self.output {
            Output::Plain(output) => {
                (if in_place { &self.input } else { output }).count_wrong(rows.len(), |token, row| {
                    row.iter_mut()
                        .zip(normalised(token))
                        .for_each(|(element, value)| *element = T::narrow(value));
                })?
            }
            Output::Quantised { codes, scales } => {
                let scale = |token: usize| scale_for(peak(weighted(token, 1.0)) * factors[token]);
                let quantise = |token: usize, row: &mut [F8E4M3]| {
                    let inverse = 1.0 / scale(token);
                    row.iter_mut()
                        .zip(normalised(token))
                        .for_each(|(code, value)| *code = F8E4M3::from_f32(value * inverse));
                };
                codes.count_wrong(rows.len(), quantise)?
                    + scales.count_wrong(rows.len(), |token, row| row[0] = scale(token))?
            }
        };
        Ok(in_residual + in_output)
    }
}

/// Makes rows from each element's index in the whole buffer.
fn by_index<T>(element: impl Fn(usize) -> T) -> impl Fn(usize, &mut [T]) {
    move |number, row| {
        let indices = number * row.len()..;
        row.iter_mut().zip(indices).for_each(|(place, index)| *place = element(index));
    }
}

/// Adds in the order that every backend promises: as a balanced tree over the row, padded to a power of two.
fn sum_of_squares<T: Float>(row: &[T]) -> f32 {
    if let [value] = row {
        return value.widen() * value.widen();
    }
    let (left, right) = row.split_at(row.len().next_power_of_two() / 2);
    sum_of_squares(left) + sum_of_squares(right)
}
