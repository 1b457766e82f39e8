//! Making communicators.

use std::path::PathBuf;
use std::time::Duration;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use weftline::{Builder, Bytes, Error, Exclusions, Model, UniqueId};

use crate::call::{Object, duration};
use crate::communicator::Communicator;
use crate::error::{Failure, Outcome};
use crate::{interpreter, logs};

/// How long a failed call holds its stream. A framework's own reads know nothing of the communicator, and would otherwise
/// take that call's output for a result.
pub const HOLD: Duration = Duration::from_secs(20);

/// Joins a job, and returns once all its ranks have.
///
/// With no `rank` and `size`, it is the job of the launcher that started this process, such as `weftline run`, torchrun,
/// mpirun or srun. With no launcher the job has one rank. Otherwise the ranks meet by one `id` from `unique_id`, or at
/// the `root` address.
///
/// The options are listed in `weftline.Options`. One that is not given, or is None, comes from its `WEFTLINE_` variable.
#[pyfunction]
#[pyo3(signature = (*, id=None, rank=None, size=None, **options))]
pub fn connect(
    py: Python<'_>,
    id: Option<&[u8]>,
    rank: Option<u32>,
    size: Option<usize>,
    options: Option<&Bound<'_, PyDict>>,
) -> Outcome<Communicator> {
    let builder = builder(options)?;
    let join = || match (id, rank, size) {
        (None, None, None) => builder.connect_from_env(),
        (None, Some(rank), Some(size)) => builder.connect_at_root(rank, size),
        (Some(id), Some(rank), Some(size)) => builder.connect(UniqueId::from_bytes(id)?, rank, size),
        _ => Err(Error::invalid("`rank` and `size` go together, and `id` needs both")),
    };
    Ok(Communicator::new(interpreter::wait(py, &[], join)??))
}

/// Makes all `size` ranks of a job in this process, for a thread each or for one thread that uses a `Group`.
///
/// They take the backend's devices in turn, unless `device` names one. The options are those of `connect`.
#[pyfunction]
#[pyo3(signature = (size, **options))]
pub fn connect_all(
    py: Python<'_>,
    size: usize,
    options: Option<&Bound<'_, PyDict>>,
) -> Outcome<Vec<Communicator>> {
    let builder = builder(options)?;
    Ok(py.detach(|| builder.connect_all(size))?.into_iter().map(Communicator::new).collect())
}

/// Makes the 128 bytes by which the ranks of one job find each other. Pass them to every rank's `connect`.
///
/// They are a secret, and serve once. This process must live until the ranks have met. It listens for them on all its
/// host's addresses, or only on the network `interface`, such as "lo".
#[pyfunction]
#[pyo3(signature = (*, interface=None))]
pub fn unique_id(py: Python<'_>, interface: Option<&str>) -> Outcome<Vec<u8>> {
    Ok(py.detach(|| interface.map_or_else(UniqueId::new, UniqueId::on_interface))?.as_bytes().to_vec())
}

fn builder(options: Option<&Bound<'_, PyDict>>) -> Outcome<Builder> {
    logs::forget_level();
    let mut builder = Builder::new().default_hold(HOLD);
    for (name, value) in options.into_iter().flatten().filter(|(_, value)| !value.is_none()) {
        let name: String = name.extract()?;
        builder = set(builder, &name, &value).map_err(|failure| match failure {
            Failure::Weftline(error) => Failure::from(error.during(format!("the option `{name}`"))),
            Failure::Python(error) => {
                PyTypeError::new_err(format!("the option `{name}`: {}", error.value(value.py()))).into()
            }
        })?;
    }
    Ok(builder)
}

fn set(builder: Builder, name: &str, value: Object) -> Outcome<Builder> {
    let text = || value.extract::<String>();
    let time = || Outcome::Ok(duration(name, value.extract()?)?);
    Ok(match name {
        "backend" => builder.backend(text()?),
        "device" => builder.device(value.extract()?),
        "net" => builder.net(text()?),
        "algorithm" => builder.algorithms(text()?.parse()?),
        "interface" => builder.interface(text()?),
        "family" => builder.family(text()?.parse()?),
        "nics" => builder.nics(text()?),
        "exclude" => builder.exclude(text()?.parse::<Exclusions>()?),
        "ports" => value.extract().map(|(first, last)| builder.ports(first..=last))?,
        "root" => builder.root(text()?),
        "token" => builder.token(text()?),
        "timeout" => builder.timeout(time()?),
        "silence" => builder.silence(time()?),
        "majority" => builder.majority(value.extract()?),
        "patient" => builder.patient(value.extract()?),
        "hold" => builder.hold(time()?),
        "graph_mixing" => builder.graph_mixing(value.extract()?),
        "disable" => builder.disable(text()?.parse()?),
        "reproducible" => builder.reproducible(value.extract()?),
        "scratch" => builder.scratch(value.str()?.to_cow()?.parse::<Bytes>()?),
        "max_workers" => builder.max_workers(value.extract()?),
        "model" => builder.model(Model::from_file(&value.extract::<PathBuf>()?)?),
        "trace_folder" => builder.trace_folder(value.extract::<PathBuf>()?),
        // SAFETY: as with an import, the program vouches for the libraries that it names.
        "plugins" => unsafe { builder.plugins(value.extract::<Vec<PathBuf>>()?) },
        _ => {
            return Err(
                PyTypeError::new_err("there is none of that name; `weftline.Options` lists them").into()
            );
        }
    })
}
