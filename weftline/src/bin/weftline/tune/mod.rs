//! `weftline tune`: times the ways to run each collective, and writes the times as a file for `WEFTLINE_MODEL`.

mod output;
mod stopwatch;
mod sweep;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use weftline::tuning::COLLECTIVES;
use weftline::{Builder, Bytes, Collective, Error, Model, Rank, Result};

use self::output::Output;
use crate::job::Job;

#[derive(clap::Args)]
pub struct Arguments {
    /// The operations to time [default: all]
    #[arg(value_name = "OP", value_parser = |name: &str| crate::one_of(&COLLECTIVES, name))]
    ops: Vec<Collective>,
    #[command(flatten)]
    job: Job,
    /// The file that rank 0 writes. It also gets all that the file in WEFTLINE_MODEL has, which may be this one
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
    /// The largest size [default: 32M on the CPU, and otherwise 256M]
    #[arg(short = 'e', long, value_name = "SIZE")]
    maxbytes: Option<Bytes>,
    /// The buffers: 0 ordinary, 1 registered, 2 symmetric windows
    #[arg(short = 'R', long, alias = "local_register", value_name = "N", default_value_t = 0,
        value_parser = clap::value_parser!(u8).range(0..=2))]
    local_register: u8,
}

pub fn main(arguments: &Arguments) -> Result<ExitCode> {
    let ranks = arguments.job.settle()?;
    let least = sweep::least_size(ranks.count);
    if ranks.count < 2 || arguments.maxbytes.is_some_and(|size| size < least) {
        return Err(Error::invalid(format!("tuning needs at least 2 ranks, and sizes of at least {least}")));
    }
    // A forced algorithm would only get in the way of the calls that compare the ranks' times.
    let mut builder = Builder::new().algorithm(None);
    if is_yet_to_be_written(&arguments.output) {
        builder = builder.model(Model::default());
    }
    ranks.run(builder, |communicator, _| {
        let output = (communicator.rank() == Rank(0)).then(|| Output::new(&arguments.output)).transpose()?;
        let timings = sweep::all(arguments, communicator)?;
        if let Some(output) = output {
            output.write(&communicator.tuned_model(timings))?;
            crate::print(&format!(
                "To use these times, set WEFTLINE_MODEL={} on every rank.",
                output.path.display()
            ))?;
        }
        Ok(true)
    })
}

/// Whether `WEFTLINE_MODEL` already names the output, which does not exist yet.
fn is_yet_to_be_written(output: &Path) -> bool {
    let model = std::env::var_os("WEFTLINE_MODEL").unwrap_or_default();
    !output.exists()
        && std::path::absolute(model).is_ok_and(|model| Some(model) == std::path::absolute(output).ok())
}
