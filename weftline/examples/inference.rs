//! One layer of a model that is split over the ranks. Its dense part is tensor-parallel, and ends in the fused
//! all-reduce and RMSNorm. Its mixture of experts is expert-parallel. The output must match one process's.
//!
//! The arithmetic is plain Rust, where a runtime has its own kernels. The calls run on the best backend present.
//!
//! `weftline run -n 4 -- inference`

use std::ops::Range;

use weftline::{Buffer, Builder, Communicator, Element, ExpertRows, ExpertShape, Result, RmsNorm};

const TOKENS: usize = 25;
const WIDTH: usize = 64;
/// The hidden units of the dense part, and those of each expert.
const UNITS: usize = 48;
const EXPERTS: usize = 8;
const TOP_K: usize = 2;
const EPSILON: f32 = 1e-5;

/// The number of each of the model's matrices. Those of the experts follow the last.
const EMBEDDINGS: usize = 0;
const NORM: usize = 1;
const ROUTER: usize = 2;
const DENSE: usize = 3;

/// A row of one of the model's matrices, which every rank makes up alike.
fn parameters(matrix: usize, row: usize) -> Vec<f32> {
    let value = |column: usize| (((matrix * 1009 + row) * WIDTH + column) as f64).powi(2).sin() as f32 / 2.0;
    (0..WIDTH).map(value).collect()
}

fn dot(left: &[f32], right: &[f32]) -> f32 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}

fn add_scaled(sum: &mut [f32], factor: f32, row: &[f32]) {
    sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += factor * value);
}

/// What some of a two-layer network's hidden units add to its output.
fn network(matrix: usize, units: Range<usize>, token: &[f32]) -> Vec<f32> {
    let mut output = vec![0.0; WIDTH];
    for unit in units {
        let activation = dot(&parameters(matrix, unit), token).tanh();
        add_scaled(&mut output, activation, &parameters(matrix, UNITS + unit));
    }
    output
}

fn expert(number: usize, token: &[f32]) -> Vec<f32> {
    network(DENSE + 1 + number, 0..UNITS, token)
}

/// The token's best experts, with weights that add up to 1.
fn route(token: &[f32]) -> [(i32, f32); TOP_K] {
    let score = |expert| (expert as i32, dot(&parameters(ROUTER, expert), token).exp());
    let mut scores: Vec<_> = (0..EXPERTS).map(score).collect();
    scores.sort_by(|left, right| right.1.total_cmp(&left.1));
    let total: f32 = scores[..TOP_K].iter().map(|(_, score)| score).sum();
    std::array::from_fn(|place| (scores[place].0, scores[place].1 / total))
}

/// The layer's output for one token, with no collectives.
fn in_one_process(token: usize) -> Vec<f32> {
    let mut residual = parameters(EMBEDDINGS, token);
    let dense = network(DENSE, 0..UNITS, &residual);
    add_scaled(&mut residual, 1.0, &dense);
    let factor = 1.0 / (dot(&residual, &residual) / WIDTH as f32 + EPSILON).sqrt();
    let normalised: Vec<f32> =
        residual.iter().zip(parameters(NORM, 0)).map(|(r, w)| r * factor * w).collect();
    for (choice, weight) in route(&normalised) {
        add_scaled(&mut residual, weight, &expert(choice as usize, &normalised));
    }
    residual
}

/// This rank's part of `0..count`.
fn share(communicator: &Communicator, count: usize) -> Range<usize> {
    let (rank, ranks) = (communicator.rank().index(), communicator.size());
    rank * count / ranks..(rank + 1) * count / ranks
}

fn upload<T: Element>(communicator: &Communicator, values: &[T]) -> Result<Buffer<T>> {
    let mut buffer = communicator.allocate(values.len())?;
    buffer.write(0, values).map(|()| buffer)
}

fn download<T: Element + Default>(buffer: &Buffer<T>) -> Result<Vec<T>> {
    let mut values = vec![T::default(); buffer.len()];
    buffer.read(0, &mut values).map(|()| values)
}

/// Each rank has some of the hidden units, and all get the new residual and its normalised form for all tokens.
fn dense_part(communicator: &Communicator) -> Result<[Vec<f32>; 2]> {
    let tokens: Vec<f32> = (0..TOKENS).flat_map(|token| parameters(EMBEDDINGS, token)).collect();
    let own_part = |token| network(DENSE, share(communicator, UNITS), token);
    let mut data = upload(communicator, &Vec::from_iter(tokens.chunks(WIDTH).flat_map(own_part)))?;
    let (mut residual, weight) =
        (upload(communicator, &tokens)?, upload(communicator, &parameters(NORM, 0))?);

    let norm = RmsNorm::new(&weight, EPSILON).residual(&mut residual);
    communicator.all_reduce_rmsnorm_in_place(&mut data, norm)?;
    Ok([download(&residual)?, download(&data)?])
}

/// Each rank has some of the experts, and some tokens, for each of which it gets the experts' weighted sum.
fn experts_part(communicator: &Communicator, tokens: &[f32]) -> Result<Vec<f32>> {
    // A runtime makes the handle and the buffers once, and uses them for every layer.
    let shape = ExpertShape::new(EXPERTS, TOP_K, WIDTH, TOKENS.div_ceil(communicator.size()));
    let experts = communicator.experts::<f32>(shape)?;
    let mut rows = communicator.allocate::<f32>(experts.max_rows() * WIDTH)?;
    let mut counts = communicator.allocate::<i32>(experts.local_experts().len())?;
    let mut output = communicator.allocate::<f32>(tokens.len())?;

    let (choices, weights): (Vec<i32>, Vec<f32>) = tokens.chunks(WIDTH).flat_map(route).unzip();
    let (tokens, choices) = (upload(communicator, tokens)?, upload(communicator, &choices)?);
    experts.dispatch(communicator, &tokens, &choices, ExpertRows::new(&mut rows, &mut counts))?;

    // The rows are packed, one expert after another. Each is replaced by its expert's answer.
    let (received, counts) = (download(&rows)?, download(&counts)?);
    let owners = experts.local_experts().zip(counts).flat_map(|(number, count)| vec![number; count as usize]);
    let answers = owners.zip(received.chunks(WIDTH)).flat_map(|(number, row)| expert(number, row));
    rows.write(0, &Vec::from_iter(answers))?;

    experts.combine(communicator, &rows, &upload(communicator, &weights)?, &mut output)?;
    download(&output)
}

fn main() -> Result<()> {
    let communicator = Builder::new().connect_from_env()?;
    let tokens = share(&communicator, TOKENS);
    let own = tokens.start * WIDTH..tokens.end * WIDTH;

    let [mut residual, normalised] = dense_part(&communicator)?;
    let output = &mut residual[own.clone()];
    add_scaled(output, 1.0, &experts_part(&communicator, &normalised[own])?);

    let expected: Vec<f32> = tokens.clone().flat_map(in_one_process).collect();
    let errors: Vec<f32> =
        output.iter().zip(expected).map(|(found, expected)| (found - expected).abs()).collect();
    println!(
        "{}: tokens {tokens:?} differ from one process's by at most {:.1e}",
        communicator.rank(),
        errors.iter().copied().fold(0.0, f32::max)
    );
    assert!(errors.iter().all(|&error| error < 1e-3));
    Ok(())
}
