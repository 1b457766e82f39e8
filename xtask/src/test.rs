//! Runs the tests.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::clusters::{self, Library};
use crate::{bundle, device_header, kernels, levelzero, shell, stand_in};

#[derive(clap::Args)]
pub struct Arguments {
    /// "host" runs every test that needs no special hardware; "cuda" runs the same suite on a GPU, and
    /// "levelzero" on an Intel GPU or else on a stand-in; "ofi", "ucx" and "mpi" run it on those libraries, and across test hosts
    #[arg(long, value_enum, default_value_t = Backend::Host)]
    backend: Backend,
    /// Run nothing, and write the suite to this folder for a machine that has no cargo
    #[arg(long, value_name = "FOLDER")]
    bundle: Option<PathBuf>,
    /// With "cuda" or "levelzero": run a tenth of the cases on a stand-in driver, which runs the kernels on the CPU
    #[arg(long, conflicts_with_all = ["bundle", "slow"])]
    stand_in: bool,
    /// With "cuda", "levelzero" or "ofi": build that crate as a plug-in, which then replaces the built-in one
    #[arg(long, conflicts_with = "bundle")]
    plugin: bool,
    /// Also run the tests that take minutes or gigabytes
    #[arg(long)]
    slow: bool,
    /// Run only the tests whose names contain this
    filter: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Backend {
    Host,
    Cuda,
    Levelzero,
    Ofi,
    Ucx,
    Mpi,
}

pub fn main(arguments: &Arguments) -> Result<()> {
    ensure!(
        !arguments.stand_in || matches!(arguments.backend, Backend::Cuda | Backend::Levelzero),
        "only the cuda and levelzero backends have a stand-in"
    );
    if arguments.plugin {
        let name = arguments
            .backend
            .to_possible_value()
            .map(|value| value.get_name().to_owned())
            .unwrap_or_default();
        ensure!(
            !matches!(arguments.backend, Backend::Host | Backend::Ucx | Backend::Mpi),
            "{name} is not built as a plug-in"
        );
        let plugin = shell::program("weftline")?.with_file_name(format!("examples/libweftline_{name}.so"));
        // SAFETY: this program has no other thread yet.
        unsafe { std::env::set_var("WEFTLINE_PLUGINS", plugin) };
    }
    let name = match arguments.backend {
        Backend::Host => "host",
        Backend::Cuda => "cuda",
        Backend::Levelzero => "levelzero",
        Backend::Ofi => {
            let library = Library::Ofi { is_plugin: arguments.plugin };
            return clusters::main(library, arguments.filter.as_deref(), arguments.slow);
        }
        Backend::Ucx => return clusters::main(Library::Ucx, arguments.filter.as_deref(), arguments.slow),
        Backend::Mpi => return clusters::main(Library::Mpi, arguments.filter.as_deref(), arguments.slow),
    };
    if let Some(folder) = &arguments.bundle {
        return bundle::write(folder, name);
    }
    if arguments.backend == Backend::Host {
        shell::run(shell::cargo(&["test", "--workspace"]).args(&arguments.filter))?;
    }
    let [suite, weftline] = ["conformance", "weftline"].map(shell::program);
    let (suite, weftline) = (suite?, weftline?);
    if arguments.backend == Backend::Levelzero && cfg!(target_arch = "x86_64") {
        device_header::build_spirv(suite.parent().unwrap_or(Path::new(".")))?;
    }
    if arguments.backend == Backend::Levelzero && (arguments.stand_in || !levelzero::has_gpu(&suite)?) {
        let depth = if arguments.stand_in { Some("--quick") } else { arguments.slow.then_some("--slow") };
        return levelzero::test_on_stand_in(&suite, depth, arguments.filter.as_deref());
    }
    let run = |command: &mut Command| shell::run(command.args(["--backend", name]).args(&arguments.filter));
    if arguments.stand_in {
        return stand_in::test_cuda(&suite, arguments.filter.as_deref());
    }
    if arguments.backend == Backend::Cuda
        && Path::new("/dev/nvidiactl").exists()
        && let Err(error) = kernels::build_looped(suite.parent().unwrap_or(Path::new(".")))
    {
        println!(
            "The looped multicast tests will be skipped, because their kernel cannot be built: {error:#}"
        );
    }
    run(Command::new(&suite).args(arguments.slow.then_some("--slow")))?;
    run(Command::new(&suite).args(["--quick", "--trace"]))?;
    if arguments.backend == Backend::Host {
        run(Command::new(&weftline).args(["run", "-n", "3", "--"]).arg(&suite).arg("--quick"))?;
        if "libnccl".contains(arguments.filter.as_deref().unwrap_or_default()) {
            let folder = weftline.with_file_name("dist");
            crate::dist::lay_out(&weftline, &folder)?;
            crate::nccl::test_on_host(&folder).context("libnccl's tests in C failed")?;
        }
    }
    Ok(())
}
