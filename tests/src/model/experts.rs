//! One round of an expert layer, in `f64`: tokens go to their experts, and the experts' rows come back as weighted sums.
//!
//! The experts' rows are drawn beforehand, so that a dispatch and its combine can be queued together.

use std::ops::Range;

use fastrand::Rng;
use weftline::DataType;

use super::norm::fp8_scale;
use super::number::Float;
use super::sheet::{ROUNDING, encode, push_bits};
use super::{Draw, Found, Placement, Sheet};

/// The elements of a quantised token that share a scale.
const GROUP: usize = 128;
/// Every row is a run of one list of values, from one of this many starts.
const STARTS: usize = 4093;

/// What a handle is made for.
#[derive(Clone, Copy, Debug)]
pub struct Layer {
    pub data_type: DataType,
    pub experts: usize,
    pub top_k: usize,
    pub width: usize,
    pub max_tokens: usize,
    pub fp8: bool,
    pub align: Option<usize>,
    pub rows_per_expert: Option<usize>,
    pub max_rows: Option<usize>,
}

impl Layer {
    /// A layer of `bf16` with packed rows.
    pub const fn new(experts: usize, top_k: usize, width: usize, max_tokens: usize) -> Self {
        let (align, rows_per_expert, max_rows) = (None, None, None);
        Self {
            data_type: DataType::Bf16,
            experts,
            top_k,
            width,
            max_tokens,
            fp8: false,
            align,
            rows_per_expert,
            max_rows,
        }
    }

    pub fn experts_of(&self, rank: usize, size: usize) -> Range<usize> {
        rank * self.experts / size..(rank + 1) * self.experts / size
    }
}

/// How tokens choose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Routing {
    /// Any experts, so that a token sometimes names one twice.
    Scattered,
    /// Half of all choices are -1.
    Sparse,
    /// Each token names two experts again and again.
    Repeated,
    /// Every token names the same expert, once.
    OneExpert,
    /// Each token names as many of one rank's experts as it can, which gives that rank the most rows.
    OneRank,
    /// Every choice is -1.
    Nowhere,
}

impl Routing {
    pub const ALL: [Self; 6] =
        [Self::Scattered, Self::Sparse, Self::Repeated, Self::OneExpert, Self::OneRank, Self::Nowhere];
}

/// What a round is made from.
#[derive(Clone, Debug)]
pub struct RoundSpec {
    pub layer: Layer,
    pub routing: Routing,
    /// How many tokens each rank has.
    pub tokens: Vec<usize>,
    /// For each rank, `I32` or `I64`.
    pub choice_types: Vec<DataType>,
    /// Whether combine gets the very buffer that dispatch has filled, as if each expert changed nothing.
    pub echoes: bool,
    /// Whether the weights are powers of two. Products are then exact, and only the order of the sum decides its bits.
    pub exact_weights: bool,
    /// The rows that each rank's buffers hold, if not just about as many as it needs.
    pub capacity: Option<usize>,
    /// A rank, an index in its choices, and what to put there in place of the model's choice.
    pub bad_choice: Option<(usize, usize, i64)>,
    pub placements: Vec<Placement>,
    pub seed: u64,
}

impl Draw {
    /// A round with this routing, and all else left to chance.
    pub fn round(&mut self, layer: Layer, routing: Routing) -> RoundSpec {
        let (rng, most) = (&mut self.rng, layer.max_tokens);
        let mut tokens = || [0, most, most, rng.usize(..=most), rng.usize(..=most)][rng.usize(..5)];
        RoundSpec {
            layer,
            routing,
            tokens: (0..self.size).map(|_| tokens()).collect(),
            choice_types: (0..self.size).map(|_| [DataType::I32, DataType::I64][rng.usize(..2)]).collect(),
            echoes: !layer.fp8 && rng.u8(..4) == 0,
            exact_weights: rng.bool(),
            capacity: None,
            bad_choice: None,
            placements: Placement::draw(rng, self.size),
            seed: rng.u64(..),
        }
    }

    /// Like [`Self::round`], with the most tokens on every rank.
    pub fn full_round(&mut self, layer: Layer, routing: Routing) -> RoundSpec {
        RoundSpec { tokens: vec![layer.max_tokens; self.size], ..self.round(layer, routing) }
    }
}

impl RoundSpec {
    fn draw_choices(&self, rng: &mut Rng) -> Vec<Vec<i64>> {
        let (Layer { experts, top_k, .. }, size) = (self.layer, self.tokens.len());
        let favourite = rng.usize(..experts);
        let mut ranks = (0..size).map(|rank| self.layer.experts_of(rank, size));
        let neighbours = ranks.find(|experts| experts.contains(&favourite)).unwrap();
        let mut choose = || {
            let pair = [rng.usize(..experts), rng.usize(..experts)];
            let choice = |k: usize| match self.routing {
                Routing::Scattered => Some(rng.usize(..experts)),
                Routing::Sparse => rng.bool().then(|| rng.usize(..experts)),
                Routing::Repeated => Some(pair[rng.usize(..2)]),
                Routing::OneExpert => (k == 0).then_some(favourite),
                Routing::OneRank => {
                    (k < neighbours.len()).then(|| neighbours.start + (pair[0] + k) % neighbours.len())
                }
                Routing::Nowhere => None,
            };
            let mut choices: Vec<i64> = (0..top_k).map(choice).map(|e| e.map_or(-1, |e| e as i64)).collect();
            rng.shuffle(&mut choices);
            choices
        };
        self.tokens.iter().map(|&tokens| (0..tokens).flat_map(|_| choose()).collect()).collect()
    }

    /// Runs of values with magnitudes of their own, so that scales differ. Some runs are zeroes, and cover a group.
    fn draw_values(&self, rng: &mut Rng) -> Vec<f64> {
        let (float, mut values) = (Float::of(self.layer.data_type).unwrap(), Vec::new());
        while values.len() < STARTS + self.layer.width {
            let magnitude = if rng.u8(..12) == 0 { 0.0 } else { 2_f64.powi(rng.i32(-6..=6)) };
            values.extend((0..2 * GROUP).map(|_| float.round((rng.f64() - 0.5) * magnitude)));
        }
        values
    }
}

/// A token: its rank, and its number there.
type Token = (usize, usize);

/// A round's memory on every rank, and what its results follow from.
pub struct Round {
    pub spec: RoundSpec,
    sheets: Vec<Sheet>,
    choices: Vec<Vec<i64>>,
    weights: Vec<Vec<f64>>,
    /// The tokens of each expert, in the order of its rows.
    arrivals: Vec<Vec<Token>>,
    values: Vec<f64>,
    /// `values` as elements.
    bytes: Vec<u8>,
}

impl AsRef<[Sheet]> for Round {
    fn as_ref(&self) -> &[Sheet] {
        &self.sheets
    }
}

impl Round {
    pub fn new(spec: RoundSpec) -> Self {
        let (layer, rng) = (spec.layer, &mut Rng::with_seed(spec.seed));
        let (choices, values) = (spec.draw_choices(rng), spec.draw_values(rng));
        let mut arrivals = vec![Vec::new(); layer.experts];
        for (rank, choices) in choices.iter().enumerate() {
            for (entry, &choice) in choices.iter().enumerate().filter(|(_, choice)| **choice >= 0) {
                let (tokens, token) = (&mut arrivals[choice as usize], (rank, entry / layer.top_k));
                if tokens.last() != Some(&token) {
                    tokens.push(token);
                }
            }
        }
        // The weight of a skipped choice must have no effect, whatever it is.
        let mut weight = |&choice: &i64| match spec.exact_weights {
            _ if choice < 0 => f64::NAN,
            true => 2_f64.powi(rng.i32(-12..=2)) * if rng.bool() { 1.0 } else { -1.0 },
            false => f64::from(rng.f32() * 2.0 - 0.5),
        };
        let weights = choices.iter().map(|choices| choices.iter().map(&mut weight).collect()).collect();
        let bytes = encode(layer.data_type, &values);
        let mut round = Self { spec, sheets: Vec::new(), choices, weights, arrivals, values, bytes };
        round.sheets = (0..round.choices.len()).map(|rank| round.sheet(rank, rng.usize(..3))).collect();
        round
    }

    /// The field that combine reads.
    pub fn combined(&self) -> &'static str {
        if self.spec.echoes { "rows" } else { "expert rows" }
    }

    /// The fields that dispatch writes.
    pub fn dispatched(&self) -> &'static [&'static str] {
        if self.spec.layer.fp8 { &["rows", "scales", "counts"] } else { &["rows", "counts"] }
    }

    /// The least rows that the buffers of `rank` must hold.
    pub fn needed_rows(&self, rank: usize) -> usize {
        self.rows(rank).last().map_or(0, |&(row, ..)| row + 1)
    }

    fn local_experts(&self, rank: usize) -> Range<usize> {
        self.spec.layer.experts_of(rank, self.choices.len())
    }

    /// The number, the expert and the token of each row that `rank` receives.
    fn rows(&self, rank: usize) -> Vec<(usize, usize, Token)> {
        let (layer, mut start, mut rows) = (self.spec.layer, 0, Vec::new());
        for expert in self.local_experts(rank) {
            let tokens = &self.arrivals[expert];
            rows.extend((start..).zip(tokens).map(|(row, &token)| (row, expert, token)));
            start += layer.rows_per_expert.unwrap_or(tokens.len().next_multiple_of(layer.align.unwrap_or(1)));
        }
        rows
    }

    /// Where in `values` a token is, or what `expert` makes of it.
    fn run(&self, (rank, number): Token, expert: Option<usize>) -> Range<usize> {
        let shift = expert.filter(|_| !self.spec.echoes).map_or(0, |expert| 1 + expert);
        let start = (rank * 1009 + number * 331 + shift * 577) % STARTS;
        start..start + self.spec.layer.width
    }

    fn elements(&self, run: Range<usize>) -> &[u8] {
        let size = self.spec.layer.data_type.size().0;
        &self.bytes[run.start * size..run.end * size]
    }

    fn sheet(&self, rank: usize, spare_rows: usize) -> Sheet {
        let spec @ &RoundSpec { layer: Layer { data_type, width, fp8, .. }, .. } = &self.spec;
        let (tokens, choice_type, row_size) =
            (spec.tokens[rank], spec.choice_types[rank], width * data_type.size().0);
        let capacity = spec.capacity.unwrap_or(self.needed_rows(rank) + spare_rows);

        let token_rows: Vec<&[u8]> =
            (0..tokens).map(|token| self.elements(self.run((rank, token), None))).collect();
        let mut choices = Vec::new();
        for (entry, &choice) in self.choices[rank].iter().enumerate() {
            let bad = spec.bad_choice.filter(|bad| (bad.0, bad.1) == (rank, entry));
            push_bits(&mut choices, choice_type, bad.map_or(choice, |bad| bad.2) as u64);
        }
        // Rows that belong to no token are NaN.
        let mut expert_rows = vec![0xff; capacity * row_size];
        for (row, expert, token) in self.rows(rank).into_iter().filter(|&(row, ..)| row < capacity) {
            expert_rows[row * row_size..][..row_size]
                .copy_from_slice(self.elements(self.run(token, Some(expert))));
        }

        let mut sheet = Sheet::new(format!("on rank {rank}, in {spec:?}"), spec.placements[rank]);
        sheet.add_input("tokens", data_type, &token_rows.concat());
        sheet.add_output("rows", if fp8 { DataType::F8E4M3 } else { data_type }, capacity * width);
        sheet.add_input("expert rows", data_type, &expert_rows);
        sheet.add_output("output", data_type, tokens * width);
        sheet.add_output("scales", DataType::F32, capacity * width.div_ceil(GROUP));
        sheet.add_input("choices", choice_type, &choices);
        sheet.add_input("weights", DataType::F32, &encode(DataType::F32, &self.weights[rank]));
        sheet.add_output("counts", DataType::I32, self.local_experts(rank).len());
        sheet
    }

    /// Asserts that both calls' results are right, and that no other byte has changed, between experts' rows either.
    pub fn check(&self, rank: usize, mut found: Found<'_>) {
        self.expect_dispatched(rank, &mut found);
        self.expect_combined(rank, &mut found);
        found.finish();
    }

    pub fn expect_dispatched(&self, rank: usize, found: &mut Found<'_>) {
        let Layer { width, fp8, .. } = self.spec.layer;
        let counts = self.local_experts(rank).map(|expert| self.arrivals[expert].len() as i32);
        found.expect("counts", 0, &counts.flat_map(i32::to_le_bytes).collect::<Vec<_>>());
        // A scale rounds the least peak and a division. A code rounds the scale's inverse and a product.
        let near = |exact: f64| (exact, exact.abs() * 2.01 * ROUNDING);
        let scales = if fp8 { found.values("scales") } else { Vec::new() };
        for (row, _, token) in self.rows(rank) {
            let run = self.run(token, None);
            if !fp8 {
                found.expect("rows", row * width, self.elements(run));
                continue;
            }
            for (index, values) in self.values[run].chunks(GROUP).enumerate() {
                let group = row * width.div_ceil(GROUP) + index;
                found.expect_near("scales", group, [near(fp8_scale(values))].into_iter());
                found.expect_near(
                    "rows",
                    row * width + index * GROUP,
                    values.iter().map(|value| near(value / scales[group])),
                );
            }
        }
    }

    pub fn expect_combined(&self, rank: usize, found: &mut Found<'_>) {
        let Layer { width, top_k, .. } = self.spec.layer;
        let tokens = self.choices[rank].chunks(top_k).zip(self.weights[rank].chunks(top_k));
        for (token, (choices, weights)) in tokens.enumerate() {
            let mut sums = vec![(0.0, 0.0); width];
            for (&expert, weight) in choices.iter().zip(weights).filter(|(expert, _)| **expert >= 0) {
                let row = &self.values[self.run((rank, token), Some(expert as usize))];
                for ((sum, error), value) in sums.iter_mut().zip(row) {
                    *sum += weight * value;
                    if self.spec.exact_weights {
                        *sum = f64::from(*sum as f32);
                    } else {
                        // The product is rounded, and so is the sum so far.
                        *error += ((weight * value).abs() + sum.abs()) * 1.01 * ROUNDING;
                    }
                }
            }
            found.expect_near("output", token * width, sums.into_iter());
        }
    }
}
