//! How `alltoallv` divides a buffer among the ranks.

/// One rank's division. Ranks `a` and `b` of `n` exchange a share that grows with `1 + (a + b) % n`, so every rank
/// sends and receives a whole buffer, in shares of `n` different lengths.
pub struct Shares {
    /// The elements that go to each rank, and come from it.
    pub counts: Vec<usize>,
    /// Where each rank's share starts in this rank's buffers.
    starts: Vec<usize>,
    /// Where this rank's share starts in each rank's buffers.
    origins: Vec<usize>,
}

impl Shares {
    pub fn new(whole: usize, rank: u32, ranks: u32) -> Self {
        let n = u128::from(ranks);
        // The total of the `k` shortest shares. Past `n` it goes round again.
        let total = |k: u32| {
            let (rounds, k) = (u128::from(k) / n, u128::from(k) % n);
            rounds * whole as u128 + whole as u128 * k * (k + 1) / (n * (n + 1))
        };
        let span = |first: u32, shares: u32| (total(first + shares) - total(first)) as usize;
        Self {
            counts: (0..ranks).map(|peer| span(rank + peer, 1)).collect(),
            starts: (0..ranks).map(|peer| span(rank, peer)).collect(),
            origins: (0..ranks).map(|peer| span(peer, rank)).collect(),
        }
    }

    /// The rank that element `index` of the output comes from, and its index in that rank's input.
    #[inline]
    pub fn source(&self, index: usize) -> (u32, usize) {
        let peer = self.starts.partition_point(|&start| start <= index) - 1;
        (peer as u32, self.origins[peer] + index - self.starts[peer])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rank_has_every_length_once() {
        let counts = |whole| [0, 1, 2].map(|rank| Shares::new(whole, rank, 3).counts);
        assert_eq!(counts(60), [[10, 20, 30], [20, 30, 10], [30, 10, 20]]);
        assert_eq!(counts(3), [[0, 1, 2], [1, 2, 0], [2, 0, 1]]);
    }
}
