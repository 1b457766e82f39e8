//! One operation on its way from Python's arguments to the library.

mod action;
mod group;
pub mod held;
mod issue;
mod staging;
mod streams;

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;

pub use self::action::{Action, AnyExperts, AnyWindow, Counts, ExpertStep, OneSided, Quantisation, Span};
pub use self::group::Group;
use crate::array::{Access, Array};
use crate::element::Dtype;
use crate::error::Outcome;
use crate::member::Member;

/// An argument of any type.
pub type Object<'a, 'py> = &'a Bound<'py, PyAny>;

/// Collects an operation's arrays, in the order that its [`Action`] expects.
pub struct Call {
    member: Arc<Member>,
    /// An array that this rank does not use is absent.
    arrays: Vec<Option<Array>>,
}

/// A call with all its arguments.
struct Request {
    call: Call,
    action: Action,
    /// The call's own timeout, which may be none at all.
    timeout: Option<Option<Duration>>,
    /// Absent on the host backend.
    streams: Option<streams::Streams>,
}

/// A number of seconds, of which infinity is the longest duration.
pub fn duration(name: &str, seconds: f64) -> weftline::Result<Duration> {
    if seconds.is_nan() || seconds < 0.0 {
        return Err(weftline::Error::invalid(format!(
            "`{name}` is {seconds}, but must be a number of seconds"
        )));
    }
    Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

impl Call {
    pub fn new(member: Arc<Member>) -> Self {
        Self { member, arrays: Vec::new() }
    }

    pub fn member(&self) -> &Member {
        &self.member
    }

    /// Appends an array, or a gap in its place.
    pub fn add<'a, 'py: 'a>(
        &mut self,
        name: &'static str,
        object: impl Into<Option<Object<'a, 'py>>>,
        access: Access,
    ) -> Outcome<&mut Self> {
        let array = object.into().map(|object| Array::borrow(&self.member, name, object, access));
        self.arrays.push(array.transpose()?);
        Ok(self)
    }

    /// Appends an input and an output of one dtype. With no `out`, the call works in place.
    pub fn add_pair(&mut self, x: Object, out: Option<Object>) -> Outcome<&'static Dtype> {
        self.add("x", x, if out.is_some() { Access::Read } else { Access::Write })?.add(
            "out",
            out,
            Access::Write,
        )?;
        self.common_dtype()
    }

    /// The dtype of all arrays so far, of which there must be one.
    pub fn common_dtype(&self) -> Outcome<&'static Dtype> {
        let mut arrays = self.arrays.iter().flatten();
        let first = arrays.next().ok_or_else(|| self.member.refuse("the call needs an array"))?;
        let (name, dtype) = (first.name, first.view.dtype);
        match arrays.find(|array| !std::ptr::eq(array.view.dtype, dtype)) {
            Some(other) => {
                let (other, found) = (other.name, other.view.dtype.name);
                Err(self.member.refuse(format!("`{name}` is {}, but `{other}` is {found}", dtype.name)))
            }
            None => Ok(dtype),
        }
    }

    /// The array that was added last, unless that was a gap.
    pub fn last(&self) -> Option<&Array> {
        self.arrays.last()?.as_ref()
    }

    /// Checks that the last array has one of these dtypes.
    pub fn of_dtype(&mut self, names: &[&str]) -> Outcome<&mut Self> {
        if let Some(Array { name, view, .. }) =
            self.last().filter(|array| !names.contains(&array.view.dtype.name))
        {
            let (found, wanted) = (view.dtype.name, names.join(" or "));
            return Err(self.member.refuse(format!("`{name}` is {found}, but must be {wanted}")));
        }
        Ok(self)
    }

    /// Checks that the last array is flat, or that its last dimension is `width`.
    pub fn of_width(&mut self, width: usize) -> Outcome<&mut Self> {
        match self.last().and_then(|array| Some((array.name, array.view.row?))) {
            Some((name, row)) if row != width => Err(self
                .member
                .refuse(format!("the last dimension of `{name}` is {row}, but must be {width}"))),
            _ => Ok(self),
        }
    }

    /// Issues the call, or leaves it to the group that this thread has open.
    pub fn submit(
        self,
        py: Python<'_>,
        action: Action,
        stream: Option<Object>,
        timeout: Option<f64>,
    ) -> Outcome {
        let timeout = timeout.map(|seconds| duration("timeout", seconds)).transpose();
        let timeout = timeout.map_err(|error| self.member.raising(error))?;
        let timeout = timeout.map(|limit| Some(limit).filter(|&limit| limit != Duration::MAX));
        let streams = streams::choose(py, &self, stream)?;
        group::defer(Request { call: self, action, timeout, streams })
            .map_or(Ok(()), |request| issue::issue(py, &mut [request]))
    }
}
