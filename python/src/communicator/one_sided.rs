//! Puts, gets, signals and waits.

use pyo3::prelude::*;
use weftline::{Block, Rank};

use super::Communicator;
use crate::array::Access::{self, Read, Write};
use crate::buffer::Window;
use crate::call::{Action, Object, OneSided};
use crate::element::Dtype;
use crate::error::Outcome;

fn in_units(dtype: &Dtype, blocks: Vec<[usize; 3]>) -> Vec<Block> {
    let block = |block: [usize; 3]| block.map(|number| dtype.in_units(number));
    blocks.into_iter().map(block).map(|[source, target, len]| Block { source, target, len }).collect()
}

impl Communicator {
    fn one_sided(
        &self,
        (window, peer): (&Bound<'_, Window>, u32),
        data: Option<(Object, Access)>,
        action: impl FnOnce(&Dtype) -> OneSided,
        stream: Option<Object>,
        timeout: Option<f64>,
    ) -> Outcome {
        let (mut call, (data, access)) = (self.call()?, data.unzip());
        let (name, access) = if access == Some(Write) { ("out", Write) } else { ("x", Read) };
        call.add("window", window.as_any(), Read)?.add(name, data, access)?;
        let action = Action::OneSided(window.get().0.clone(), Rank(peer), action(call.common_dtype()?));
        call.submit(window.py(), action, stream, timeout)
    }
}

#[pymethods]
impl Communicator {
    /// Writes `x` into the window of `peer`, from element `offset` on. The peer makes no matching call.
    #[pyo3(signature = (x, window, peer, offset=0, *, stream=None, timeout=None))]
    fn put(
        &self,
        x: Object,
        window: &Bound<'_, Window>,
        peer: u32,
        offset: usize,
        stream: Option<Object>,
        timeout: Option<f64>,
    ) -> Outcome {
        self.one_sided(
            (window, peer),
            Some((x, Read)),
            |dtype| OneSided::Put(dtype.in_units(offset)),
            stream,
            timeout,
        )
    }

    /// Fills `out` from the window of `peer`, from element `offset` on. The peer makes no matching call.
    ///
    /// It sees this rank's earlier puts, and what the peer wrote before a signal that this rank has waited for.
    #[pyo3(signature = (out, window, peer, offset=0, *, stream=None, timeout=None))]
    fn get(
        &self,
        out: Object,
        window: &Bound<'_, Window>,
        peer: u32,
        offset: usize,
        stream: Option<Object>,
        timeout: Option<f64>,
    ) -> Outcome {
        self.one_sided(
            (window, peer),
            Some((out, Write)),
            |dtype| OneSided::Get(dtype.in_units(offset)),
            stream,
            timeout,
        )
    }

    /// Writes blocks of `x`, which may be the window itself, into the window of `peer`, in one launch.
    ///
    /// Each block is its offset in `x`, its offset in the window, and its length.
    #[pyo3(signature = (x, window, peer, blocks, *, stream=None, timeout=None))]
    fn put_blocks(
        &self,
        x: Object,
        window: &Bound<'_, Window>,
        peer: u32,
        blocks: Vec<[usize; 3]>,
        stream: Option<Object>,
        timeout: Option<f64>,
    ) -> Outcome {
        self.one_sided(
            (window, peer),
            Some((x, Read)),
            |dtype| OneSided::PutBlocks(in_units(dtype, blocks)),
            stream,
            timeout,
        )
    }

    /// Reads blocks of the window of `peer` into `out`, which may be the window itself, in one launch.
    ///
    /// Each block is its offset in the window, its offset in `out`, and its length.
    #[pyo3(signature = (out, window, peer, blocks, *, stream=None, timeout=None))]
    fn get_blocks(
        &self,
        out: Object,
        window: &Bound<'_, Window>,
        peer: u32,
        blocks: Vec<[usize; 3]>,
        stream: Option<Object>,
        timeout: Option<f64>,
    ) -> Outcome {
        self.one_sided(
            (window, peer),
            Some((out, Write)),
            |dtype| OneSided::GetBlocks(in_units(dtype, blocks)),
            stream,
            timeout,
        )
    }

    /// Signals `peer` through the window, after this rank's earlier puts to it and gets from it.
    #[pyo3(signature = (window, peer, *, stream=None, timeout=None))]
    fn signal(
        &self,
        window: &Bound<'_, Window>,
        peer: u32,
        stream: Option<Object>,
        timeout: Option<f64>,
    ) -> Outcome {
        self.one_sided((window, peer), None, |_| OneSided::Signal, stream, timeout)
    }

    /// Waits for the next signal from `peer` through the window. Signals are counted, so none is missed.
    #[pyo3(signature = (window, peer, *, stream=None, timeout=None))]
    fn wait(
        &self,
        window: &Bound<'_, Window>,
        peer: u32,
        stream: Option<Object>,
        timeout: Option<f64>,
    ) -> Outcome {
        self.one_sided((window, peer), None, |_| OneSided::Wait, stream, timeout)
    }
}
