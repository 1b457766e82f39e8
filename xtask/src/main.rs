//! Development tasks, run as `cargo xtask`.

mod api;
mod bindings;
mod bundle;
mod clusters;
mod device_header;
mod dist;
mod fuzz;
mod kernels;
#[cfg(test)]
mod layers;
mod levelzero;
mod nccl;
mod new_backend;
mod outside;
mod peers;
mod python;
#[path = "../../tests/src/harness/settings.rs"]
mod settings;
mod shell;
mod spirv;
mod stand_in;
mod test;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run the tests
    Test(test::Arguments),
    /// Kill, stop, delay or mismatch a random rank at a random moment, in seeded rounds
    Chaos(clusters::chaos::Arguments),
    /// Use Weftline from outside: as a dependency, as an installed command, and with a plug-in
    Outside(outside::Arguments),
    /// Build the Python wheel, and test it in a new virtual environment
    Python(python::Arguments),
    /// Write a small backend that works, as a start for your own
    NewBackend(new_backend::Arguments),
    /// Compare the public API with its committed listing
    Api(api::Arguments),
    /// Time Weftline beside NCCL and the MPIs, and write the results into the documents
    Peers(peers::Arguments),
    /// Fuzz the parsers
    Fuzz(fuzz::Arguments),
    /// Build the command and libnccl, and lay them out with the headers
    Dist(dist::Arguments),
    /// Regenerate the committed headers, machine code, PTX and SPIR-V from the kernels' sources
    Kernels {
        /// Regenerate only these
        only: Option<Kernels>,
        /// Instead, inspect the machine code, compare the bindings with NVIDIA's headers, and compile weftline/device.h
        #[arg(long, conflicts_with = "only")]
        check: bool,
    },
    /// Regenerate the committed bindings to Level Zero
    Bindgen(bindings::Arguments),
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Kernels {
    Cuda,
    Sycl,
    /// The headers alone, which need no compiler
    Header,
}

fn main() -> ExitCode {
    let task = Task::parse();
    if matches!(task, Task::Test(_) | Task::Chaos(_) | Task::Outside(_) | Task::Python(_)) {
        settings::restart_without_users(&[]);
        // SAFETY: this program has no other thread yet.
        unsafe { std::env::set_var(settings::KEEP, "1") };
    }
    let Err(error) = run(task) else { return ExitCode::SUCCESS };
    // The details come first, so that the last line says what failed.
    let summary = error.to_string();
    let (headline, rest) = summary.split_once('\n').unwrap_or((&summary, ""));
    error.chain().skip(1).rev().for_each(|cause| eprintln!("{cause}"));
    rest.lines().for_each(|line| eprintln!("{line}"));
    let arguments = Vec::from_iter(std::env::args().skip(1)).join(" ");
    eprintln!("error: cargo xtask {arguments}: {}", headline.trim_end_matches(':'));
    ExitCode::FAILURE
}

fn run(task: Task) -> anyhow::Result<()> {
    match task {
        Task::Test(arguments) => test::main(&arguments),
        Task::Chaos(arguments) => clusters::chaos::main(&arguments),
        Task::Outside(arguments) => outside::main(&arguments),
        Task::Python(arguments) => python::main(&arguments),
        Task::NewBackend(arguments) => new_backend::main(&arguments),
        Task::Api(arguments) => api::main(&arguments),
        Task::Peers(arguments) => peers::main(&arguments),
        Task::Fuzz(arguments) => fuzz::main(&arguments),
        Task::Dist(arguments) => dist::main(&arguments),
        Task::Kernels { check: true, .. } => kernels::check().and_then(|()| device_header::check()),
        Task::Kernels { only, .. } => kernels::write_headers().and_then(|()| match only {
            Some(Kernels::Header) => Ok(()),
            Some(Kernels::Cuda) => kernels::main(),
            Some(Kernels::Sycl) => spirv::main(),
            None => kernels::main().and_then(|()| spirv::main()),
        }),
        Task::Bindgen(arguments) => bindings::main(&arguments),
    }
}
