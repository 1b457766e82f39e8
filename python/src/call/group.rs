//! The `with` block that collects a thread's calls.

use std::cell::RefCell;

use pyo3::prelude::*;
use weftline::Error;

use super::{Object, Request, issue};
use crate::error::Outcome;

#[derive(Default)]
struct Open {
    requests: Vec<Request>,
    /// For each open block, outermost first, the number of requests from before it.
    starts: Vec<usize>,
}

thread_local! {
    static OPEN: RefCell<Open> = RefCell::default();
}

/// Gives the request back if this thread has no group open.
pub(super) fn defer(request: Request) -> Option<Request> {
    OPEN.with_borrow_mut(|open| {
        if open.starts.is_empty() {
            return Some(request);
        }
        open.requests.push(request);
        None
    })
}

/// A `with` block whose calls, on any communicators, are issued as a unit when it ends.
///
/// They make progress together, so their order cannot deadlock: this is how a rank both sends and receives, and how one
/// thread drives several ranks. None may use what another writes. If one is refused, or the block raises, none starts.
/// An inner block's calls join the outer one's.
#[pyclass(module = "weftline", frozen)]
pub struct Group;

#[pymethods]
impl Group {
    #[new]
    fn new() -> Self {
        Self
    }

    fn __enter__(&self) {
        OPEN.with_borrow_mut(|open| open.starts.push(open.requests.len()));
    }

    #[pyo3(signature = (kind, _value, _traceback, /))]
    fn __exit__(&self, py: Python<'_>, kind: Option<Object>, _value: Object, _traceback: Object) -> Outcome {
        let requests = OPEN.with_borrow_mut(|open| {
            let start = open.starts.pop()?;
            Some(if kind.is_some() || open.starts.is_empty() {
                open.requests.split_off(start)
            } else {
                Vec::new()
            })
        });
        let mut requests =
            requests.ok_or_else(|| Error::invalid("a group must end on the thread that began it"))?;
        if kind.is_some() || requests.is_empty() {
            return Ok(());
        }
        for Request { call, .. } in &requests {
            call.arrays.iter().flatten().try_for_each(|array| array.check_in_place(py, &call.member))?;
        }
        issue::issue(py, &mut requests)
    }
}
