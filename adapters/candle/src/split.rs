//! How a layer's features are divided among the ranks.

use std::ops::Range;

use candle_core::{Result, bail};

/// The features of a layer that each rank has: one range for each, in rank order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Split(Vec<Range<usize>>);

impl Split {
    /// Parts that are as equal as they can be. The first ranks get one feature more than the last, if need be.
    pub fn even(features: usize, ranks: usize) -> Result<Self> {
        Self::of_units("features", features, 1, ranks)
    }

    /// [`Self::even`] in whole heads, of `head_size` features each.
    pub fn heads(heads: usize, head_size: usize, ranks: usize) -> Result<Self> {
        Self::of_units("heads", heads, head_size, ranks)
    }

    /// For the keys and values of grouped-query attention, whose queries are split by [`Self::heads`].
    ///
    /// Each rank gets the key-value heads that its query heads read. Several ranks may so get the same one, which
    /// allows more ranks than there are key-value heads. Such a split suits only a column-parallel layer.
    pub fn key_value_heads(
        heads: usize,
        key_value_heads: usize,
        head_size: usize,
        ranks: usize,
    ) -> Result<Self> {
        if key_value_heads == 0 || !heads.is_multiple_of(key_value_heads) {
            bail!("{heads} heads do not form equal groups for {key_value_heads} key-value heads");
        }
        let group = heads / key_value_heads;
        let read = |own: Range<usize>| own.start / group * head_size..own.end.div_ceil(group) * head_size;
        Ok(Self(Self::heads(heads, 1, ranks)?.0.into_iter().map(read).collect()))
    }

    /// Parts of these sizes, one after another.
    pub fn from_sizes(sizes: &[usize]) -> Result<Self> {
        if sizes.is_empty() || sizes.contains(&0) {
            bail!("every rank needs at least one feature, but the sizes are {sizes:?}");
        }
        let next = |end: &mut usize, size: &usize| Some(std::mem::replace(end, *end + size)..*end);
        Ok(Self(sizes.iter().scan(0, next).collect()))
    }

    fn of_units(name: &str, units: usize, unit_size: usize, ranks: usize) -> Result<Self> {
        if ranks == 0 || units < ranks {
            bail!("{units} {name} cannot be split among {ranks} ranks, since every rank needs one");
        }
        let size = |rank| (units / ranks + usize::from(rank < units % ranks)) * unit_size;
        Self::from_sizes(&Vec::from_iter((0..ranks).map(size)))
    }

    /// The number of features of the whole layer.
    pub fn features(&self) -> usize {
        self.0[self.0.len() - 1].end
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.0.len()
    }

    /// The features of one rank. This panics unless `rank` is below [`Self::ranks`].
    pub fn range(&self, rank: usize) -> Range<usize> {
        self.0[rank].clone()
    }

    /// Each rank's number of features, as the uneven collectives take them.
    pub fn sizes(&self) -> Vec<usize> {
        self.0.iter().map(Range::len).collect()
    }

    /// Fails if several ranks have the same feature, which `user` would count twice.
    pub(crate) fn check_disjoint(&self, user: &str) -> Result<()> {
        if self.0.windows(2).any(|pair| pair[0].end != pair[1].start) {
            bail!("{user} needs each feature on one rank, but the ranks have {:?}", self.0);
        }
        Ok(())
    }
}
