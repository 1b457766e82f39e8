//! `weftline bench moe`: dispatch and combine, each and together, checked bit for bit.

use weftline::{Bytes, ExpertRows, ExpertShape, Experts, F8E4M3, Operation, Result};
use weftline_hal_core::exec::operands::SCALE_GROUP;

use super::data::{fraction, random};
use super::pattern::Pattern;
use super::report::{ExpertsLayer, Label, Layer, Measurement, Phase, Report};
use super::routing::{Routing, Source};
use super::rows::{Float, Output, Rows};
use super::timer::Timer;

struct Bench<'a, T> {
    timer: &'a Timer<'a>,
    pattern: Pattern<T>,
    tokens: Rows<'a, T>,
    choices: Rows<'a, i32>,
    /// What a dispatch writes.
    received: Output<Rows<'a, T>, Rows<'a, F8E4M3>, Rows<'a, f32>>,
    counts: Rows<'a, i32>,
    /// What the experts make of their rows, which a combine reads.
    answers: Rows<'a, T>,
    weights: Rows<'a, f32>,
    output: Rows<'a, T>,
}

/// The data of one dispatch and its combine, as one rank sees it.
struct Data<'a> {
    routing: &'a Routing,
    rank: usize,
    /// The number of rows of each of this rank's experts.
    counts: Vec<usize>,
    /// The source and the expert of each row that this rank receives.
    rows: Vec<(Source, usize)>,
}

impl<'a> Data<'a> {
    fn new<T: Float>(routing: &'a Routing, rank: usize, experts: &Experts<T>) -> Self {
        let arrivals = routing.arrivals(experts.local_experts());
        let counts = arrivals.iter().map(Vec::len).collect();
        let by_expert = arrivals.into_iter().zip(experts.local_experts());
        let rows =
            by_expert.flat_map(|(sources, expert)| sources.into_iter().map(move |source| (source, expert)));
        Self { routing, rank, counts, rows: rows.collect() }
    }

    /// The key of a token's row in the [`Pattern`].
    fn token(&self, (rank, token): Source) -> u64 {
        random(!self.routing.seed, rank << 32 | token)
    }

    /// The key of an expert's answer to a token. Answers differ, so a combine that takes the wrong one shows.
    fn answer(&self, (source, expert): (Source, usize)) -> u64 {
        random(self.token(source), expert)
    }

    fn weight(&self, token: usize, choice: usize) -> f32 {
        fraction(self.token((self.rank, token)).rotate_left(32), choice)
    }
}

/// Measures tokens of `width` for each number of tokens per rank.
pub fn all<T: Float>(timer: &Timer<'_>, width: usize, tokens: &[usize], report: &mut Report) -> Result<()> {
    let Timer { arguments, communicator, .. } = *timer;
    let ((experts, top_k), fp8) = (arguments.layer.experts(), arguments.layer.fp8);
    let ranks = communicator.size();
    // Each checked iteration has a routing of its own, and the buffers hold just the rows that those need.
    let routings = |tokens| {
        let seeds = 0..u64::from(arguments.check.max(1));
        Vec::from_iter(seeds.map(|seed| Routing { seed, ranks, tokens, experts, top_k }))
    };
    let most_rows = |routings: &[Routing]| routings.iter().map(Routing::most_rows).max().unwrap_or(0);
    let most = tokens.iter().copied().max().unwrap_or(0);
    let rows = most_rows(&routings(most));
    let received = match fp8 {
        true => Output::Quantised {
            codes: Rows::new(timer, rows, width)?,
            scales: Rows::new(timer, rows, width.div_ceil(SCALE_GROUP))?,
        },
        false => Output::Plain(Rows::new(timer, rows, width)?),
    };
    let mut bench = Bench {
        timer,
        pattern: Pattern::<T>::new(width, fp8),
        tokens: Rows::new(timer, most, width)?,
        choices: Rows::new(timer, most, top_k)?,
        received,
        counts: Rows::new(timer, experts.div_ceil(ranks), 1)?,
        answers: Rows::new(timer, rows, width)?,
        weights: Rows::new(timer, most, top_k)?,
        output: Rows::new(timer, most, width)?,
    };

    for &tokens in tokens {
        let routings = routings(tokens);
        let shape = ExpertShape::new(experts, top_k, width, tokens).max_rows(most_rows(&routings));
        let handle = communicator.experts::<T>(if fp8 { shape.fp8() } else { shape })?;
        let measurements = bench.measure(&handle, &routings)?;

        let [outward, back] = routings[routings.len() - 1].crossings();
        let quantised_size = width + 4 * width.div_ceil(SCALE_GROUP);
        let shrinkage = if fp8 { quantised_size as f64 / (width * size_of::<T>()) as f64 } else { 1.0 };
        let bus_factors = [outward * shrinkage, back, outward * shrinkage + back];
        for ((phase, bus_factor), measurement) in Phase::ALL.into_iter().zip(bus_factors).zip(measurements) {
            let experts = Some(ExpertsLayer { phase, experts, top_k });
            let label = Label {
                size: Bytes(tokens * width * size_of::<T>()),
                count: tokens * width,
                data_type: T::TYPE,
                operator: None,
                root: None,
                algorithm: None,
                predicted: None,
                bus_factor,
                layer: Some(Layer { tokens, width, fp8, experts }),
            };
            report.add(label, measurement, None)?;
        }
    }
    Ok(())
}

impl<T: Float> Bench<'_, T> {
    /// Times each of [`Phase::ALL`] on the last of the routings, and checks them, over all ranks.
    fn measure(&mut self, experts: &Experts<T>, routings: &[Routing]) -> Result<[Measurement; 3]> {
        let (timer, tokens) = (self.timer, routings[0].tokens);
        let data = |routing| Data::new(routing, timer.communicator.rank().index(), experts);
        let (last, earlier) = routings.split_last().expect("there is a routing even with no checks");
        let mut wrong_together = 0;
        for data in earlier.iter().map(data) {
            self.load(&data)?;
            // SAFETY: the timer waits for the calls, and the buffers are borrowed until it has.
            unsafe { timer.once(|| self.enqueue(Phase::Both, experts, tokens)) }?;
            wrong_together += self.count_wrong(Phase::Both, &data)?;
        }

        // A repeated call leaves the same output, so the timed calls themselves are checked.
        let data = data(last);
        self.load(&data)?;
        let mut measure = |phase, wrong_before| {
            self.wipe(&data)?;
            // SAFETY: as above.
            let timing = unsafe { timer.time(|| self.enqueue(phase, experts, tokens), true) }?;
            let wrong = if timer.arguments.check > 0 { self.count_wrong(phase, &data)? } else { 0 };
            timer.pool(timing, wrong_before + wrong)
        };
        let (dispatch, combine) = (measure(Phase::Dispatch, 0)?, measure(Phase::Combine, 0)?);
        let workers = dispatch.workers.max(combine.workers);
        Ok([dispatch, combine, Measurement { workers, ..measure(Phase::Both, wrong_together)? }])
    }

    /// # Safety
    /// The calls must end before the buffers are used in any other way.
    unsafe fn enqueue(&self, phase: Phase, experts: &Experts<T>, tokens: usize) -> Result<()> {
        let (communicator, stream, rows) = (self.timer.communicator, self.timer.stream(), experts.max_rows());
        // SAFETY: the caller's promise, and the stream is this rank's.
        unsafe {
            if phase != Phase::Combine {
                let (choices, tokens) = (self.choices.region(tokens), self.tokens.region(tokens));
                let dispatch = |rows: ExpertRows<'_>| {
                    communicator.enqueue(Operation::dispatch(experts, &tokens, &choices, rows), stream)
                };
                let counts = &mut self.counts.region(experts.local_experts().len());
                match &self.received {
                    Output::Plain(received) => dispatch(ExpertRows::new(&mut received.region(rows), counts)),
                    Output::Quantised { codes, scales } => {
                        dispatch(ExpertRows::fp8(&mut codes.region(rows), &mut scales.region(rows), counts))
                    }
                }?;
            }
            if phase != Phase::Dispatch {
                let (answers, weights) = (self.answers.region(rows), self.weights.region(tokens));
                let output = &mut self.output.region(tokens);
                communicator.enqueue(Operation::combine(experts, &answers, &weights, output), stream)?;
            }
        }
        Ok(())
    }

    /// Writes the inputs of both calls, and wipes their outputs.
    fn load(&mut self, data: &Data<'_>) -> Result<()> {
        let (&Data { routing, rank, .. }, pattern) = (data, &self.pattern);
        self.tokens
            .fill(routing.tokens, |token, row| row.copy_from_slice(pattern.row(data.token((rank, token)))))?;
        self.choices.fill(routing.tokens, |token, row| {
            row.iter_mut()
                .zip(routing.choices((rank, token)))
                .for_each(|(place, expert)| *place = expert as i32);
        })?;
        self.weights.fill(routing.tokens, |token, row| {
            row.iter_mut().zip(0..).for_each(|(weight, choice)| *weight = data.weight(token, choice));
        })?;
        self.answers.fill(data.rows.len(), |number, row| {
            row.copy_from_slice(pattern.row(data.answer(data.rows[number])))
        })?;
        self.wipe(data)
    }

    /// Overwrites the outputs, so that an element that a call does not write shows.
    fn wipe(&mut self, data: &Data<'_>) -> Result<()> {
        let rows = data.rows.len();
        match &mut self.received {
            Output::Plain(received) => received.clear(rows),
            Output::Quantised { codes, scales } => codes.clear(rows).and(scales.clear(rows)),
        }?;
        self.counts.fill(data.counts.len(), |_, count| count[0] = i32::MIN)?;
        self.output.clear(data.routing.tokens)
    }

    fn count_wrong(&self, phase: Phase, data: &Data<'_>) -> Result<u64> {
        match phase {
            Phase::Dispatch => self.wrong_in_dispatch(data),
            Phase::Combine => self.wrong_in_combine(data),
            Phase::Both => Ok(self.wrong_in_dispatch(data)? + self.wrong_in_combine(data)?),
        }
    }

    /// The wrong elements of the rows, their scales and the counts.
    fn wrong_in_dispatch(&self, data: &Data<'_>) -> Result<u64> {
        let (rows, pattern, key) =
            (data.rows.len(), &self.pattern, |number: usize| data.token(data.rows[number].0));
        let in_rows = match &self.received {
            Output::Plain(received) => {
                received.count_wrong(rows, |number, row| row.copy_from_slice(pattern.row(key(number))))?
            }
            Output::Quantised { codes, scales } => {
                codes.count_wrong(rows, |number, row| pattern.codes(key(number), row))?
                    + scales.count_wrong(rows, |number, row| pattern.scales(key(number), row))?
            }
        };
        let count = |expert: usize, count: &mut [i32]| count[0] = data.counts[expert] as i32;
        Ok(in_rows + self.counts.count_wrong(data.counts.len(), count)?)
    }

    fn wrong_in_combine(&self, data: &Data<'_>) -> Result<u64> {
        let mut sums = Vec::new();
        self.output.count_wrong(data.routing.tokens, |token, row| {
            let source = (data.rank, token);
            sums.clear();
            sums.resize(row.len(), 0.0);
            for (choice, expert) in data.routing.choices(source).into_iter().enumerate() {
                let (weight, answer) =
                    (data.weight(token, choice), self.pattern.wide(data.answer((source, expert))));
                sums.iter_mut().zip(answer).for_each(|(sum, value)| *sum += weight * value);
            }
            row.iter_mut().zip(&sums).for_each(|(element, &sum)| *element = T::narrow(sum));
        })
    }
}
