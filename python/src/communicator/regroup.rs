//! New communicators from an old one.

use pyo3::prelude::*;
use weftline::{Rank, UniqueId};

use super::Communicator;
use crate::call::duration;
use crate::error::Outcome;

fn numbers(ranks: &[Rank]) -> Vec<u32> {
    ranks.iter().map(|rank| rank.0).collect()
}

#[pymethods]
impl Communicator {
    /// Makes a communicator of the ranks that give the same `colour`, ordered by `key` and then by their rank here.
    ///
    /// Every rank calls this. One that gives None gets None.
    #[pyo3(signature = (colour, key=0))]
    fn split(&self, py: Python<'_>, colour: Option<u32>, key: i64) -> Outcome<Option<Self>> {
        Ok(self.member()?.wait(py, |communicator| communicator.split(colour, key))?.map(Self::new))
    }

    /// Makes a communicator of the ranks that live and are not `excluded`, if they are a majority.
    ///
    /// It works after any failure. Every such rank calls it. An entry that is None is skipped, so `[error.peer]` will do.
    #[pyo3(signature = (excluded=Vec::new()), text_signature = "($self, excluded=())")]
    fn shrink(&self, py: Python<'_>, excluded: Vec<Option<u32>>) -> Outcome<Self> {
        let excluded = excluded.into_iter().flatten().map(Rank);
        self.member()?.wait(py, |communicator| communicator.shrink(excluded)).map(Self::new)
    }

    /// Makes a communicator of these ranks and the newcomers that wait at the job's root address, or None without any.
    ///
    /// Every rank calls this. It waits for up to `wait` seconds, until newcomers would fill every place.
    #[pyo3(signature = (wait=0.0))]
    fn grow(&self, py: Python<'_>, wait: f64) -> Outcome<Option<Self>> {
        Ok(self.member()?.wait(py, |communicator| communicator.grow(duration("wait", wait)?))?.map(Self::new))
    }

    /// Makes a communicator of `size` ranks, in which this one is `rank`.
    ///
    /// Every rank calls this with the same `id` and `size`. Newcomers take the other places by connecting with that id.
    fn grow_by_id(&self, py: Python<'_>, id: &[u8], rank: u32, size: usize) -> Outcome<Self> {
        self.member()?
            .wait(py, |communicator| communicator.grow_by_id(UniqueId::from_bytes(id)?, rank, size))
            .map(Self::new)
    }

    /// On rank 0, how many newcomers wait at the job's root address. Other ranks get 0.
    fn newcomers(&self, py: Python<'_>) -> Outcome<usize> {
        self.ask(py, |communicator| Ok(communicator.newcomers()))
    }

    /// After a split or a shrink, the number that each rank had in the communicator before. Otherwise None.
    #[getter]
    fn parent_ranks(&self) -> Outcome<Option<Vec<u32>>> {
        Ok(self.member()?.communicator.parent_ranks().map(numbers))
    }

    /// For each rank, the number with which its process joined the job.
    #[getter]
    fn original_ranks(&self) -> Outcome<Vec<u32>> {
        Ok(numbers(&self.member()?.communicator.original_ranks()))
    }

    /// After a growth, the ranks that were taken in.
    #[getter]
    fn admitted(&self) -> Outcome<Vec<u32>> {
        Ok(numbers(&self.member()?.communicator.admitted()))
    }
}
