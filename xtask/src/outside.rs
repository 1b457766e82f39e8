//! Uses Weftline as others do, from folders outside this checkout: as a dependency, an installed command,
//! a plug-in's host, and beside cudarc and candle.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{new_backend, shell};

#[derive(clap::Args)]
pub struct Arguments {
    /// Run only the checks whose names contain this
    filter: Option<String>,
    /// Leave out the check of this name
    #[arg(long, value_name = "NAME")]
    skip: Option<String>,
}

type Check = fn(&Path) -> Result<()>;

/// Two lists that run side by side. The first mostly compiles, and the second mostly waits for the suite's deadlines.
const CHECKS: [&[(&str, Check)]; 2] = [
    &[
        ("features", features),
        ("examples", examples),
        ("cudarc", beside_cudarc),
        ("git", from_git),
        ("package", from_packages),
        ("candle", candle),
    ],
    &[("new_backend", generated_backend)],
];

pub fn main(arguments: &Arguments) -> Result<()> {
    let filter = arguments.filter.as_deref().unwrap_or_default();
    let is_wanted = |name: &str| name.contains(filter) && arguments.skip.as_deref() != Some(name);
    let run = |checks: &[(&str, Check)]| {
        for (name, check) in checks.iter().filter(|(name, _)| is_wanted(name)) {
            let start = std::time::Instant::now();
            check(scratch(name)?.path()).with_context(|| format!("the check {name} failed"))?;
            println!("outside::{name} ... ok ({:.1?})", start.elapsed());
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let second = scope.spawn(|| run(CHECKS[1]));
        run(CHECKS[0]).and(second.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

/// An empty folder outside the checkout. Cargo names what it builds after the source's path, so a folder with a new
/// name in each run would leave another copy of everything in [`target`].
pub fn scratch(check: &str) -> Result<tempfile::TempDir> {
    let checkout = BuildHasherDefault::<DefaultHasher>::new().hash_one(shell::root());
    let name = format!("weftline-{check}-{checkout:x}");
    // A run that was killed leaves its folder behind.
    let _ = std::fs::remove_dir_all(std::env::temp_dir().join(&name));
    Ok(tempfile::Builder::new().prefix(&name).rand_bytes(0).tempdir()?)
}

/// All crates outside share one build folder, so that their dependencies are built once.
pub fn target() -> PathBuf {
    shell::root().join("target/outside")
}

fn cargo_in(folder: &Path, arguments: &[&str]) -> Command {
    let mut cargo = shell::cargo(&["--quiet"]);
    cargo.args(arguments).current_dir(folder).env("CARGO_TARGET_DIR", target());
    cargo.env("CARGO_PROFILE_DEV_OPT_LEVEL", "0").env("CARGO_PROFILE_DEV_DEBUG", "0");
    cargo
}

fn weftline() -> Result<Command> {
    shell::program("weftline").map(Command::new)
}

/// Writes a program with these dependencies, which starts from the versions that we test with.
fn write_program(folder: &Path, dependencies: &str, source: &str) -> Result<()> {
    std::fs::create_dir_all(folder.join("src"))?;
    let package = "[package]\nname = \"newcomer\"\nedition = \"2024\"\n[workspace]\n[dependencies]\n";
    std::fs::write(folder.join("Cargo.toml"), format!("{package}{dependencies}"))?;
    std::fs::copy(shell::root().join("Cargo.lock"), folder.join("Cargo.lock"))?;
    Ok(std::fs::write(folder.join("src/main.rs"), source)?)
}

fn features(_: &Path) -> Result<()> {
    let bare = ["--package", "weftline", "--no-default-features"];
    for feature in ["", "cli", "cuda", "cudarc", "levelzero", "mpi", "ofi", "ucx"] {
        shell::run(
            shell::cargo(&["clippy", "--quiet", "--features", feature])
                .args(bare)
                .args(["--", "--deny", "warnings"]),
        )?;
    }
    let tree = |flags: &[&str]| {
        shell::output(shell::cargo(&["tree", "--edges", "normal,build", "--prefix", "none"]).args(flags))
    };
    for (flags, banned) in [
        (&bare[..], ["clap ", "indicatif "]),
        (&["--package", "weftline", "--all-features"], ["bindgen ", "clang-sys "]),
    ] {
        ensure!(
            !tree(flags)?.lines().any(|line| banned.iter().any(|name| line.starts_with(name))),
            "{flags:?} needs one of {banned:?}"
        );
    }
    Ok(())
}

fn examples(_: &Path) -> Result<()> {
    for name in ["all_reduce", "data_parallel", "inference", "lost_rank"] {
        let example = shell::program(name)?;
        shell::run(weftline()?.args(["run", "-n", "3", "--"]).arg(example))?;
    }
    shell::run(Command::new(shell::program("kv_cache")?).env("WEFTLINE_BACKEND", "host"))
}

fn beside_cudarc(folder: &Path) -> Result<()> {
    // The first is candle's choice.
    let choices =
        [r#""dynamic-linking", "cuda-version-from-build-system""#, r#""dynamic-loading", "cuda-12080""#];
    for features in choices {
        let dependencies = format!(
            "weftline = {{ path = {:?}, default-features = false, features = [\"cudarc\"] }}
             cudarc = {{ version = \"0.19\", default-features = false, features = [\"std\", \"driver\", {features}] }}",
            shell::root().join("weftline")
        );
        let source = "pub fn same_types(c: &weftline::Communicator, s: &cudarc::driver::CudaStream) -> bool {
            weftline::cuda::OnStream::new(c, s).is_ok()
        }
        fn main() {}";
        write_program(folder, &dependencies, source)?;
        shell::run(&mut cargo_in(folder, &["check"]))?;
    }
    Ok(())
}

/// The README's first block of code in `language`.
pub fn readme_example(language: &str) -> Result<String> {
    let readme = std::fs::read_to_string(shell::root().join("README.md"))?;
    let example = readme.split(&format!("```{language}\n")).nth(1).and_then(|rest| rest.split("```").next());
    example.map(String::from).with_context(|| format!("the README has no example in {language}"))
}

/// Builds the README's example on `dependency`, installs the command from `source`, and runs the one with the other.
fn newcomer(folder: &Path, dependency: &str, source: &[&str]) -> Result<()> {
    let program = folder.join("program");
    write_program(&program, &format!("weftline = {dependency}"), &readme_example("rust")?)?;
    shell::run(&mut cargo_in(&program, &["build"]))?;
    shell::run(cargo_in(folder, &["install", "--debug", "--root", "."]).args(source))?;

    let mut run = Command::new(folder.join("bin/weftline"));
    let printed = shell::output(run.args(["run", "-n", "3", "--"]).arg(target().join("debug/newcomer")))?;
    ensure!(printed.matches("[3.0, 3.0, 3.0, 3.0]").count() == 3, "the example printed {printed:?}");
    Ok(())
}

fn from_git(folder: &Path) -> Result<()> {
    // A repository of the files as they are now, whether or not they are committed.
    let repository = folder.join("weftline.git");
    shell::run(Command::new("git").args(["init", "--quiet", "--bare"]).arg(&repository))?;
    let identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"];
    for arguments in [&["add", "--all"][..], &["commit", "--quiet", "--no-verify", "--message", "Everything"]]
    {
        let mut git = Command::new("git");
        git.current_dir(shell::root()).env("GIT_DIR", &repository).env("GIT_WORK_TREE", ".");
        shell::run(git.args(identity).args(arguments))?;
    }
    // Cargo takes an earlier build from the same URL for fresh, whatever its commit. So the URL names the files.
    let tree =
        shell::output(Command::new("git").env("GIT_DIR", &repository).args(["rev-parse", "HEAD^{tree}"]))?;
    let named = folder.join(format!("{}.git", tree.trim()));
    std::fs::rename(repository, &named)?;
    let url = format!("file://{}", named.display());
    newcomer(folder, &format!("{{ git = {url:?} }}"), &["--locked", "--git", &url, "weftline"])
}

fn from_packages(folder: &Path) -> Result<()> {
    let mut package =
        shell::cargo(&["package", "--quiet", "--workspace", "--no-verify", "--allow-dirty", "--target-dir"]);
    shell::run(package.arg(folder))?;
    // Until the crates are in a registry, each stands in for its published self.
    let (mut patches, mut facade) = (String::from("[patch.crates-io]\n"), PathBuf::new());
    for file in folder.join("package").read_dir()? {
        let file = file?.path();
        let Some(stem) = file.file_name().and_then(|name| name.to_str()?.strip_suffix(".crate")) else {
            continue;
        };
        // With the archive's fixed dates, cargo would take the last run's build for fresh.
        shell::run(Command::new("tar").args(["--touch", "-xf"]).arg(&file).current_dir(folder))?;
        match stem.rsplit_once('-') {
            Some(("weftline", _)) => facade = folder.join(stem),
            Some((name, _)) => patches += &format!("{name} = {{ path = {:?} }}\n", folder.join(stem)),
            None => {}
        }
    }
    std::fs::create_dir(folder.join(".cargo"))?;
    std::fs::write(folder.join(".cargo/config.toml"), patches)?;
    std::fs::copy(shell::root().join("Cargo.lock"), facade.join("Cargo.lock"))?;
    // Unless the installation is locked, it takes newer versions than the program's, and builds everything again.
    shell::run(&mut cargo_in(&facade, &["update", "--workspace"]))?;
    newcomer(folder, &format!("{{ path = {facade:?} }}"), &["--locked", "--path", &facade.to_string_lossy()])
}

fn generated_backend(folder: &Path) -> Result<()> {
    let (folder, mut command) = (folder.join("acme"), weftline()?);
    let mut as_plugin = Command::new(shell::program("conformance")?);
    new_backend::write(&folder)?;
    std::fs::copy(shell::root().join("Cargo.lock"), folder.join("Cargo.lock"))?;
    let tree = |edges| shell::output(&mut cargo_in(&folder, &["tree", "--prefix", "none", "--edges", edges]));
    let vendors =
        ["cudarc", "hal-cuda", "hal-levelzero", "level-zero-sys", "kernels-cuda", "kernels-sycl"].as_slice();
    for (edges, needed, banned) in
        [("all", "collectives", vendors), ("normal,build", "kernels-common", &["hal-host"])]
    {
        let tree = tree(edges)?;
        let has = |name: &str| {
            tree.lines().any(|line| line.trim_start_matches("weftline-").split(' ').next() == Some(name))
        };
        ensure!(has(needed), "{needed} is not in {tree}");
        let found = Vec::from_iter(banned.iter().filter(|name| has(name)));
        ensure!(found.is_empty(), "the generated backend needs {found:?}");
    }
    // The library is built with its test, since alone its dependencies would be built again with fewer features.
    let mut build = cargo_in(&folder, &["build", "--lib", "--test", "conformance"]);
    let mut as_dependency = Command::new(shell::built(&mut build, "conformance")?);

    let plugin = target().join("debug/libweftline_acme.so");
    let bench = "bench all_reduce --backend acme -b 1K -e 1M -f 32 -n 2".split(' ');
    let table = shell::output(command.args(bench).env("WEFTLINE_PLUGINS", &plugin))?;
    ensure!(table.contains("backend acme"), "the benchmark printed {table}");

    as_plugin.args(["--quick", "--backend", "acme"]).env("WEFTLINE_PLUGINS", &plugin);
    let started = shell::start(&mut as_plugin)?;
    shell::run(as_dependency.arg("--quick")).and(shell::finish(started, &as_plugin))?;
    shell::run(&mut cargo_in(&folder, &["fmt", "--check"]))?;
    shell::run(&mut cargo_in(&folder, &["clippy", "--lib", "--", "--deny", "warnings"]))
}

/// What Python's transformers 5.27 generates from the candle example's model and prompt, greedily and in `f32`.
const CANDLE_OUTPUT: &str = "The capital of France is Paris. Paris is the largest city in France and the
[7042, 30, 7042, 314, 260, 3995, 2240, 281, 4649, 284, 260]
";

fn candle(_: &Path) -> Result<()> {
    let folder = shell::root().join("adapters/candle");
    shell::run(&mut cargo_in(&folder, &["fmt", "--check"]))?;
    // Clippy compiles the crate for its tests, since `cargo clippy` would go through all dependencies a second time.
    let clippy = [("RUSTC_WORKSPACE_WRAPPER", "clippy-driver"), ("CLIPPY_ARGS", "--deny=warnings")];
    shell::run(cargo_in(&folder, &["test", "--locked"]).envs(clippy))?;
    // Three ranks come first, so that they all want the model before it has been downloaded.
    for ranks in ["3", "1"] {
        let mut run = weftline()?;
        run.args(["run", "-n", ranks, "--"]).arg(target().join("debug/examples/generate"));
        run.args(["--tokens", "11", "--ids"]).env("HF_HOME", target().join("huggingface"));
        let printed = shell::output(&mut run)?;
        ensure!(printed == CANDLE_OUTPUT, "{ranks} ranks generated {printed:?}");
    }
    Ok(())
}
