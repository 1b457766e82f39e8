//! `weftline._native`, the native half of the Python package. `docs/python.md` describes the package.

// `cargo test --lib` would link a program, which has no interpreter to supply Python's symbols.
#![cfg(not(test))]

mod array;
mod backlog;
mod buffer;
mod call;
mod communicator;
mod connect;
mod courier;
mod dlpack;
mod element;
mod error;
mod interpreter;
mod logs;
mod member;
mod torch;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    courier::install(module)?;
    logs::install();
    module.add_class::<buffer::Buffer>()?;
    module.add_class::<buffer::Window>()?;
    module.add_class::<call::Group>()?;
    module.add_class::<communicator::Communicator>()?;
    module.add_class::<communicator::Experts>()?;
    module.add_class::<communicator::Registration>()?;
    module.add_function(wrap_pyfunction!(connect::connect, module)?)?;
    module.add_function(wrap_pyfunction!(connect::connect_all, module)?)?;
    module.add_function(wrap_pyfunction!(connect::unique_id, module)?)?;
    torch::register(module)?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))
}
