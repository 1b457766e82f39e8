//! One call as the backend's Python code writes it, which `weftline/torch/_native.pyi` describes.

use pyo3::prelude::*;
use weftline::{Address, Buffers, DataType, Error, Operation, Operator, Rank, Result};

use crate::error::Outcome;

pub struct Call {
    name: String,
    data_type: DataType,
    operator: Operator,
    input: (Address, usize),
    output: (Address, usize),
    /// The root, or the other end of a send or a receive.
    peer: Rank,
    /// A count for each rank, if they differ. An all-to-all has those that it sends, and then those that it receives.
    counts: Option<Vec<usize>>,
}

impl Call {
    fn read(tuple: Borrowed<'_, '_, PyAny>) -> Outcome<Self> {
        type Side = (usize, usize);
        let (name, data_type, operator, input, output, peer, counts): (_, String, String, Side, Side, _, _) =
            tuple.extract()?;
        let [input, output] = [input, output].map(|(address, count)| (Address(address as _), count));
        let (data_type, operator) = (data_type.parse()?, operator.parse()?);
        Ok(Self { name, data_type, operator, input, output, peer: Rank(peer), counts })
    }

    /// # Safety
    /// As for [`Buffers::raw`].
    pub unsafe fn operation(&self) -> Result<Operation<'_>> {
        // SAFETY: the caller's promise.
        let buffers = unsafe { Buffers::raw(self.data_type, self.input, self.output) };
        let Self { operator, peer, .. } = *self;
        Ok(match (self.name.as_str(), self.counts.as_deref()) {
            ("all_reduce", None) => Operation::all_reduce(buffers, operator),
            ("reduce", None) => Operation::reduce(buffers, operator, peer),
            ("reduce_scatter", None) => Operation::reduce_scatter(buffers, operator),
            ("reduce_scatter", Some(counts)) => Operation::reduce_scatter_uneven(buffers, operator, counts),
            ("all_gather", None) => Operation::all_gather(buffers),
            ("all_gather", Some(counts)) => Operation::all_gather_uneven(buffers, counts),
            ("all_to_all", None) => Operation::all_to_all(buffers),
            ("all_to_all", Some(counts)) => {
                let (send, receive) = counts.split_at(counts.len() / 2);
                Operation::all_to_all_uneven(buffers, send, receive)
            }
            ("broadcast", None) => Operation::broadcast(buffers, peer),
            ("gather", None) => Operation::gather(buffers, peer),
            ("scatter", None) => Operation::scatter(buffers, peer),
            ("barrier", None) => Operation::barrier(),
            ("send", None) => Operation::send(buffers, peer),
            ("receive", None) => Operation::receive(buffers, peer),
            (name, _) => return Err(Error::invalid(format!("no call is named {name} and has such counts"))),
        })
    }
}

impl FromPyObject<'_, '_> for Call {
    type Error = PyErr;

    fn extract(tuple: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        Ok(Self::read(tuple)?)
    }
}
