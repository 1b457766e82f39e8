//! Weftline's errors as the exceptions of `weftline/_errors.py`.

use pyo3::prelude::*;
use weftline::{Error, ErrorKind};

/// What a function that Python calls returns. `?` converts both sorts of error.
pub type Outcome<T = ()> = Result<T, Failure>;

pub enum Failure {
    Weftline(Error),
    Python(PyErr),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Weftline(error)
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Weftline(error) => {
                Python::attach(|py| exception(py, &error).map_or_else(|other| other, Self::from_value))
            }
            Failure::Python(error) => error,
        }
    }
}

fn exception<'py>(py: Python<'py>, error: &Error) -> PyResult<Bound<'py, PyAny>> {
    let class = match error.kind() {
        ErrorKind::InvalidArgument => "InvalidArgumentError",
        ErrorKind::Unsupported => "UnsupportedError",
        ErrorKind::Exhausted => "ExhaustedError",
        ErrorKind::System => "SystemCallError",
        ErrorKind::Network => "NetworkError",
        ErrorKind::Timeout => "TimedOutError",
        ErrorKind::PeerLost => "PeerLostError",
        ErrorKind::Mismatch => "MismatchError",
        ErrorKind::Aborted => "AbortedError",
        ErrorKind::Busy => "BusyError",
        _ => "Error",
    };
    let [rank, peer] = [error.rank(), error.peer()].map(|rank| rank.map(|rank| rank.0));
    py.import("weftline._errors")?.getattr(class)?.call1((error.to_string(), rank, peer, error.code()))
}
