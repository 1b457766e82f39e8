//! An all-reduce with RMSNorm, in `f64`:
//!
//! ```text
//! residual = sum of inputs + residual
//! output   = residual / sqrt(mean(residual^2) + epsilon) * (weight + bias) / scale
//! ```

use std::hash::{DefaultHasher, Hash, Hasher};

use fastrand::Rng;
use weftline::DataType;

use super::number::Float;
use super::sheet::{ROUNDING, encode};
use super::{Draw, Found, Placement, Sheet};

/// The element types of RMSNorm and of tokens.
pub const FLOATS: [DataType; 3] = [DataType::F32, DataType::F16, DataType::Bf16];
/// The greatest `f8e4m3`.
const FP8_TOP: f64 = 448.0;
/// Keeps the scale of zeroes above zero.
const LEAST_PEAK: f64 = 1e-10;

/// The greatest relative error of an output or a scale that is computed in `f32`. The mean square has 18 roundings: the
/// square, 15 levels of a tree of sums, the division and the epsilon. The root halves their effect, and then come 6 more:
/// the root, its inverse, the bias, two products, and the inverse of the scale. One more is the product with that, and
/// the last covers the errors' products with each other.
const ERROR: f64 = 17.0 * ROUNDING;

/// Whether the output is `f8e4m3`, and with what scale.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scaling {
    Unscaled,
    Fixed(f32),
    InMemory(f32),
    PerRow,
}

/// What a call is made from.
#[derive(Clone, Debug)]
pub struct NormSpec {
    pub data_type: DataType,
    pub width: usize,
    pub rows: usize,
    pub epsilon: f32,
    pub bias: Option<f32>,
    pub has_residual: bool,
    pub scaling: Scaling,
    /// Whether the last rank's input has a NaN in its first row.
    pub has_nan: bool,
    /// For each rank. A quantised output is never in place.
    pub in_place: Vec<bool>,
    pub placements: Vec<Placement>,
    /// Whether the inputs are any at all, so that only a sum in rank order gives the expected bits.
    pub in_order: bool,
    pub seed: u64,
}

impl Draw {
    /// A call of this size, with all else left to chance.
    pub fn norm(&mut self, rows: usize, width: usize) -> NormSpec {
        let rng = &mut self.rng;
        // With the least of these scales, some outputs saturate.
        let scale = [0.003, 0.05, 1.0][rng.usize(..3)];
        let scalings = [Scaling::Fixed(scale), Scaling::InMemory(scale), Scaling::PerRow];
        NormSpec {
            data_type: FLOATS[rng.usize(..3)],
            width,
            rows,
            epsilon: [1e-6, 1e-5, 0.25][rng.usize(..3)],
            bias: [None, None, Some(1.0), Some(-0.3)][rng.usize(..4)],
            has_residual: rng.u8(..3) != 0,
            scaling: scalings.get(rng.usize(..6)).copied().unwrap_or(Scaling::Unscaled),
            has_nan: false,
            in_place: (0..self.size).map(|_| rng.bool()).collect(),
            placements: Placement::draw(rng, self.size),
            // Rows that are too wide for some algorithms make the planner pick others, so only a sum of two has a sure order.
            in_order: self.size <= 2 && rng.bool(),
            seed: rng.u64(..),
        }
    }
}

impl NormSpec {
    /// The field that gets the normalised rows on `rank`.
    pub fn output(&self, rank: usize) -> &'static str {
        if self.in_place[rank] && self.scaling == Scaling::Unscaled { "input" } else { "output" }
    }

    /// All fields that the call writes on `rank`.
    pub fn results(&self, rank: usize) -> Vec<&'static str> {
        let others =
            [self.has_residual.then_some("residual"), (self.scaling == Scaling::PerRow).then_some("scales")];
        others.into_iter().flatten().chain([self.output(rank)]).collect()
    }

    /// Each rank's input, and the residual. Rows differ widely in magnitude, so that one row's factor suits no other,
    /// the epsilon matters in some, and the squares of others overflow `f16`. Some rows are all zeroes.
    fn draw_rows(&self, rng: &mut Rng, float: Float) -> (Vec<Vec<f64>>, Vec<f64>) {
        let size = self.placements.len();
        // Multiples of 1 / `whole` that add up to at most 1 have the same sum in any order, however often it is rounded.
        let whole = 2_i64 << float.mantissa;
        let share = whole / size as i64;
        let (mut inputs, mut residual) = (vec![Vec::new(); size], Vec::new());
        for _ in 0..self.rows {
            let magnitude = if rng.u8(..12) == 0 { 0.0 } else { 2_f64.powi(rng.i32(-9..=10)) };
            for input in &mut inputs {
                input.extend((0..self.width).map(|_| match self.in_order {
                    true => float.round((rng.f64() - 0.5) * magnitude),
                    false => rng.i64(-share..=share) as f64 / whole as f64 * magnitude,
                }));
            }
            residual.extend((0..self.width).map(|_| float.round((rng.f64() - 0.5) * magnitude)));
        }
        if self.has_nan {
            inputs[size - 1][self.width / 2] = f64::NAN;
        }
        (inputs, residual)
    }
}

/// A call's memory on every rank, and its exact results.
pub struct NormCase {
    pub spec: NormSpec,
    sheets: Vec<Sheet>,
    residual: Vec<f64>,
    /// The output before it is scaled.
    normalised: Vec<f64>,
}

impl AsRef<[Sheet]> for NormCase {
    fn as_ref(&self) -> &[Sheet] {
        &self.sheets
    }
}

impl NormCase {
    pub fn new(spec: NormSpec) -> Self {
        let NormSpec { data_type, width, rows, scaling, .. } = spec;
        let (mut rng, float) = (Rng::with_seed(spec.seed), Float::of(data_type).unwrap());
        let weight: Vec<f64> = (0..width).map(|_| float.round(rng.f64() * 4.0 - 2.0)).collect();
        let (inputs, earlier) = spec.draw_rows(&mut rng, float);

        // The sum is an all-reduce's, which adds in `f32`. It and the residual are values of the element type.
        let add = |index: usize| {
            let sum = float.round(inputs.iter().fold(0.0, |sum, input| sum + input[index] as f32).into());
            if spec.has_residual { float.round(sum + earlier[index]) } else { sum }
        };
        let residual: Vec<f64> = (0..rows * width).map(add).collect();
        let (bias, mut normalised) = (f64::from(spec.bias.unwrap_or(0.0)), Vec::new());
        for row in residual.chunks(width) {
            let mean_square = row.iter().map(|value| value * value).sum::<f64>() / width as f64;
            let root = (mean_square + f64::from(spec.epsilon)).sqrt();
            normalised.extend(row.iter().zip(&weight).map(|(value, weight)| value / root * (weight + bias)));
        }

        let (weight, earlier) = (encode(data_type, &weight), encode(data_type, &earlier));
        let sheet = |(rank, input): (usize, &Vec<f64>)| {
            let mut sheet = Sheet::new(format!("on rank {rank}, in {spec:?}"), spec.placements[rank]);
            let output_type = if scaling == Scaling::Unscaled { data_type } else { DataType::F8E4M3 };
            sheet.add_input("input", data_type, &encode(data_type, input));
            sheet.add_output("output", output_type, rows * width);
            sheet.add_input("residual", data_type, &earlier);
            sheet.add_input("weight", data_type, &weight);
            match scaling {
                Scaling::InMemory(scale) => sheet.add_input("scales", DataType::F32, &scale.to_le_bytes()),
                _ => sheet.add_output("scales", DataType::F32, rows),
            }
            sheet
        };
        let sheets = inputs.iter().enumerate().map(sheet).collect();
        Self { spec, sheets, residual, normalised }
    }

    /// Asserts that the results are right and that no other byte has changed. Returns a hash of the results' bits.
    pub fn check(&self, rank: usize, mut found: Found<'_>) -> u64 {
        let NormSpec { width, rows, scaling, .. } = self.spec;
        let mut hasher = DefaultHasher::new();
        self.spec.results(rank).iter().for_each(|name| found.bytes(name).hash(&mut hasher));
        let near = |exact: f64| (exact, exact.abs() * ERROR);

        if self.spec.has_residual {
            found.expect_near("residual", 0, self.residual.iter().map(|&value| (value, 0.0)));
        }
        let scales = match scaling {
            Scaling::Unscaled => vec![1.0; rows],
            Scaling::Fixed(scale) | Scaling::InMemory(scale) => vec![scale.into(); rows],
            Scaling::PerRow => {
                let stored = found.values("scales");
                found.expect_near("scales", 0, self.normalised.chunks(width).map(|row| near(fp8_scale(row))));
                stored
            }
        };
        for (index, (row, scale)) in self.normalised.chunks(width).zip(scales).enumerate() {
            found.expect_near(
                self.spec.output(rank),
                index * width,
                row.iter().map(|value| near(value / scale)),
            );
        }
        found.finish();
        hasher.finish()
    }

    /// Asserts that every bit of the results is set, and that no other byte has changed.
    pub fn check_poisoned(&self, rank: usize, mut found: Found<'_>) {
        found.expect_poisoned(&self.spec.results(rank));
        found.finish();
    }
}

/// The scale with which `values` fill the range of `f8e4m3`, or NaN if one of them is.
pub(super) fn fp8_scale(values: &[f64]) -> f64 {
    values.iter().map(|value| value.abs()).chain([LEAST_PEAK]).max_by(f64::total_cmp).unwrap() / FP8_TOP
}
