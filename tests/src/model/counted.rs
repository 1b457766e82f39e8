//! An all-to-all whose counts are in device memory.

use std::ops::Range;

use fastrand::Rng;
use weftline::DataType;

use super::{Draw, Found, Placement, Sheet};

/// What a call is made from.
#[derive(Clone, Debug)]
pub struct CountedSpec {
    pub data_type: DataType,
    /// The elements for each unit of a count, if the call says so.
    pub row: Option<usize>,
    /// The rows that rank `s` has for rank `r`, as `counts[s][r]`.
    pub counts: Vec<Vec<usize>>,
    /// The elements in every input and output, if not just about as many as the counts need.
    pub capacity: Option<usize>,
    /// A sender, a receiver, and the count to give the call in place of theirs.
    pub bad_count: Option<(usize, usize, i64)>,
    pub placements: Vec<Placement>,
    pub seed: u64,
}

impl Draw {
    /// Counts of up to `most`, of which none, some or all are zero.
    pub fn counts(&mut self, most: usize) -> Vec<Vec<usize>> {
        let zeroes = [0, 0, 1, 2, 3, 4][self.rng.usize(..6)];
        let mut count = |_| if self.rng.u8(..4) < zeroes { 0 } else { self.rng.usize(1..=most) };
        (0..self.size).map(|_| (0..self.size).map(&mut count).collect()).collect()
    }

    /// A call whose parts have up to `bytes` each, with all else left to chance.
    pub fn counted(&mut self, bytes: usize) -> CountedSpec {
        let data_type = [DataType::U8, DataType::Bf16, DataType::F32, DataType::I64][self.rng.usize(..4)];
        let row = [None, None, Some(1), Some(3), Some(64), Some(129)][self.rng.usize(..6)];
        CountedSpec {
            data_type,
            row,
            counts: self.counts(bytes.div_ceil(row.unwrap_or(1) * data_type.size().0)),
            capacity: None,
            bad_count: None,
            placements: Placement::draw(&mut self.rng, self.size),
            seed: self.rng.u64(..),
        }
    }
}

impl CountedSpec {
    /// The elements that `rank` sends, and those that it receives.
    pub fn totals(&self, rank: usize) -> [usize; 2] {
        let rows =
            [self.counts[rank].iter().sum::<usize>(), self.counts.iter().map(|counts| counts[rank]).sum()];
        rows.map(|rows| rows * self.row.unwrap_or(1))
    }

    /// The bytes of the sender's input that are for the receiver.
    fn part(&self, sender: usize, receiver: usize) -> Range<usize> {
        let row_size = self.row.unwrap_or(1) * self.data_type.size().0;
        let first: usize = self.counts[sender][..receiver].iter().sum();
        first * row_size..(first + self.counts[sender][receiver]) * row_size
    }
}

/// A call's memory on every rank.
pub struct CountedCase {
    pub spec: CountedSpec,
    sheets: Vec<Sheet>,
}

impl AsRef<[Sheet]> for CountedCase {
    fn as_ref(&self) -> &[Sheet] {
        &self.sheets
    }
}

impl CountedCase {
    /// The fields that the call writes.
    pub const RESULTS: [&str; 2] = ["output", "receive"];

    pub fn new(spec: CountedSpec) -> Self {
        let (mut rng, size) = (Rng::with_seed(spec.seed), spec.counts.len());
        let sheet = |rank: usize| {
            let spare = [0, 0, 1, 1000][rng.usize(..4)];
            let [sent, received] = spec.totals(rank).map(|total| spec.capacity.unwrap_or(total + spare));
            let mut input = vec![0; sent * spec.data_type.size().0];
            rng.fill(&mut input);
            let count = |peer: usize| match spec.bad_count {
                Some((sender, receiver, count)) if (sender, receiver) == (rank, peer) => count,
                _ => spec.counts[rank][peer] as i64,
            };
            let mut sheet = Sheet::new(format!("on rank {rank}, in {spec:?}"), spec.placements[rank]);
            sheet.add_input("input", spec.data_type, &input);
            sheet.add_output("output", spec.data_type, received);
            sheet.add_input(
                "send",
                DataType::I64,
                &Vec::from_iter((0..size).map(count).flat_map(i64::to_le_bytes)),
            );
            sheet.add_output("receive", DataType::I64, size);
            sheet
        };
        Self { sheets: (0..size).map(sheet).collect(), spec }
    }

    /// Asserts that the counts and the parts have arrived, and that no other byte has changed.
    pub fn check(&self, rank: usize, mut found: Found<'_>) {
        let mut end = 0;
        for (sender, sheet) in self.sheets.iter().enumerate() {
            let part = &sheet.bytes[sheet.field("input").bytes()][self.spec.part(sender, rank)];
            found.expect("receive", sender, &(self.spec.counts[sender][rank] as i64).to_le_bytes());
            found.expect("output", end, part);
            end += part.len() / self.spec.data_type.size().0;
        }
        found.finish();
    }

    /// Asserts that every bit of the results is set, and that no other byte has changed.
    pub fn check_poisoned(&self, mut found: Found<'_>) {
        found.expect_poisoned(&Self::RESULTS);
        found.finish();
    }
}
