//! `weftline._native`, the native half of the Python package. `docs/python.md` describes the package.

mod error;
mod interpreter;
mod torch;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    torch::register(module)?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))
}
