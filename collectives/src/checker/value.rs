//! The symbols that stand for data.

use std::hash::{Hash, Hasher};
use std::rc::Rc;

use rustc_hash::FxHasher;
use weftline_hal_core::Rank;

use super::{Defect, Flaw, ranks_in_words};

/// How far RMSNorm has come with a chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Normalised {
    No,
    /// It is the new residual, and its rows' factors lie beside it.
    Measured,
    Yes,
}

/// A chunk that combines the same run of some ranks' inputs, each once.
#[derive(Clone, Debug)]
pub(super) struct Value {
    /// The ranks, as sorted half-open ranges that do not touch.
    ranks: Rc<[(u32, u32)]>,
    pub offset: usize,
    pub length: usize,
    /// Equal for chunks that were computed in the same way, and so have the same bits.
    pub recipe: u64,
    pub roundings: u32,
    /// Whether the value is a rank's input, or one fold of inputs in rank order.
    pub in_order: bool,
    /// Whether an average has been divided.
    pub finished: bool,
    /// Whether the value is the mean of its ranks' inputs rather than their sum.
    is_mean: bool,
    pub normalised: Normalised,
}

impl Value {
    pub fn input(rank: Rank, offset: usize, length: usize) -> Self {
        let ranks = Rc::from([(rank.0, rank.0 + 1)]);
        Self {
            ranks,
            offset,
            length,
            recipe: rank.0.into(),
            roundings: 0,
            in_order: true,
            finished: false,
            is_mean: false,
            normalised: Normalised::No,
        }
    }

    /// Folds from the left. A multicast load folds in an order of its own, so `multicast` must be a number that no
    /// other load has.
    pub fn fold(sources: &[Self], multicast: Option<u64>) -> Result<Self, Flaw> {
        let first = &sources[0];
        if sources.len() == 1 {
            return Ok(first.clone());
        }
        Defect::Wrong
            .when(sources.iter().any(|value| value.offset != first.offset), "it folds different elements")?;
        Defect::Wrong.when(sources.iter().any(|value| value.finished), "it adds to a finished reduction")?;
        let mut all: Vec<_> = sources.iter().flat_map(|value| value.ranks.iter().copied()).collect();
        let in_order =
            multicast.is_none() && all.is_sorted() && sources.iter().all(|value| value.roundings == 0);
        all.sort_unstable();
        let mut ranks = Vec::<(u32, u32)>::new();
        for (start, end) in all {
            match ranks.last_mut() {
                Some(last) if start < last.1 => {
                    return Err(Defect::Wrong.because(format!("it counts rank {start} twice")));
                }
                Some(last) if start == last.1 => last.1 = end,
                _ => ranks.push((start, end)),
            }
        }
        let mut recipe = FxHasher::default();
        multicast.hash(&mut recipe);
        sources.iter().for_each(|value| value.recipe.hash(&mut recipe));
        let roundings = 1 + sources.iter().map(|value| value.roundings).max().unwrap_or(0);
        Ok(Self { ranks: ranks.into(), recipe: recipe.finish(), roundings, in_order, ..first.clone() })
    }

    /// Checks that a transfer with these weights, or with none, counts every rank of `sources` alike, and
    /// marks its result.
    pub fn weigh(&mut self, sources: &[Self], weights: &[u32], finishes: bool) -> Result<(), Flaw> {
        if weights.is_empty() {
            let computes = finishes || sources.len() > 1;
            return Defect::Wrong
                .when(computes && sources.iter().any(|value| value.is_mean), "it takes a mean for a sum");
        }
        let weight_of = |value: &Self| {
            let ranks: u32 = value.ranks.iter().map(|(start, end)| end - start).sum();
            (ranks == 1 || value.is_mean).then_some(ranks)
        };
        self.is_mean = true;
        let is_right = sources.iter().map(weight_of).eq(weights.iter().copied().map(Some));
        Defect::Wrong.when(!is_right, "a weight is not the number of ranks whose mean its source is")
    }

    /// Whether the value combines exactly the ranks from `start` up to `end`.
    pub fn holds(&self, start: u32, end: u32) -> bool {
        *self.ranks == [(start, end)]
    }

    pub fn describe(&self) -> String {
        let ranks = ranks_in_words(self.ranks.iter().flat_map(|&(start, end)| (start..end).map(Rank)));
        format!("element {} of ranks {ranks}", self.offset)
    }
}
