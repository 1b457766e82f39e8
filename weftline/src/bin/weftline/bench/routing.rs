//! Seeded random routing of tokens to experts, which any rank can work out for all ranks.

use std::ops::Range;

use super::data::{below, random};

/// Each token chooses `top_k` different experts, all of which are equally likely.
pub struct Routing {
    pub seed: u64,
    pub ranks: usize,
    pub tokens: usize,
    pub experts: usize,
    pub top_k: usize,
}

/// The rank that a row came from, and its token there.
pub type Source = (usize, usize);

impl Routing {
    /// The experts that a token chooses. They do not depend on the number of tokens.
    pub fn choices(&self, (rank, token): Source) -> Vec<usize> {
        let seed = random(self.seed, rank << 32 | token);
        let mut draws = (0..).map(|draw| below(self.experts as u64, random(seed, draw)) as usize);
        let mut chosen = Vec::with_capacity(self.top_k);
        while chosen.len() < self.top_k {
            chosen.extend(draws.find(|expert| !chosen.contains(expert)));
        }
        chosen
    }

    /// All tokens of all ranks, in the order in which an expert gets them.
    fn sources(&self) -> impl Iterator<Item = Source> {
        (0..self.ranks).flat_map(|rank| (0..self.tokens).map(move |token| (rank, token)))
    }

    fn rank_of(&self, expert: usize) -> usize {
        ((expert + 1) * self.ranks - 1) / self.experts
    }

    /// The sources of the rows of each of `experts`.
    pub fn arrivals(&self, experts: Range<usize>) -> Vec<Vec<Source>> {
        let mut arrivals = vec![Vec::new(); experts.len()];
        for source in self.sources() {
            for expert in self.choices(source).into_iter().filter(|expert| experts.contains(expert)) {
                arrivals[expert - experts.start].push(source);
            }
        }
        arrivals
    }

    /// The rows of the rank that receives the most.
    pub fn most_rows(&self) -> usize {
        let mut rows = vec![0; self.ranks];
        self.sources()
            .flat_map(|source| self.choices(source))
            .for_each(|expert| rows[self.rank_of(expert)] += 1);
        rows.into_iter().max().unwrap_or(0)
    }

    /// The mean number of rows that cross between ranks for one token: in a dispatch, which sends it to each rank
    /// once, and in a combine, which returns a row from each expert.
    pub fn crossings(&self) -> [f64; 2] {
        let (mut outward, mut back) = (0, 0);
        for source in self.sources() {
            let mut peers =
                Vec::from_iter(self.choices(source).into_iter().map(|expert| self.rank_of(expert)));
            peers.retain(|&peer| peer != source.0);
            back += peers.len();
            peers.sort_unstable();
            peers.dedup();
            outward += peers.len();
        }
        [outward, back].map(|rows| rows as f64 / (self.ranks * self.tokens) as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_that_chooses_every_expert_crosses_once_to_each_other_rank() {
        let routing = Routing { seed: 1, ranks: 3, tokens: 5, experts: 6, top_k: 6 };
        assert_eq!((routing.crossings(), routing.most_rows()), ([2.0, 4.0], 30));
    }

    #[test]
    fn experts_are_chosen_about_equally_often() {
        let routing = Routing { seed: 1, ranks: 2, tokens: 4000, experts: 16, top_k: 2 };
        assert!(routing.arrivals(0..16).iter().all(|rows| (850..1150).contains(&rows.len())));
    }
}
