//! Builds the stand-in CUDA driver, which runs the kernels' source on the CPU, and runs the suite on it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;

use anyhow::{Context, Result};
use weftline_kernels_cuda::THREADS;

use crate::shell;

/// The other builds: each one's folder inside the main one's, and the list of the symbols that it lacks.
const VARIANTS: [(&str, Option<&str>); 3] =
    [(".", None), ("older", Some("older.map")), ("oldest", Some("oldest.map"))];
/// What the suite runs again on the machine with 8 GPUs and a switch.
const ON_SEVERAL_GPUS: [&str; 6] = [
    "user_kernels::stores",
    "multicast_rules::",
    "collectives::nvls_is_right",
    "nvlink_domain::",
    "pointers::",
    "exit_is_clean",
];

/// Runs the tests whose names contain `filter`.
pub fn test_cuda(suite: &Path, filter: Option<&str>) -> Result<()> {
    let folder = build_cuda()?;
    let run = |machine: &str, filter: Option<&str>| {
        println!("The GPUs below are a stand-in on the CPU for {machine}, not hardware.");
        let mut command = Command::new(suite);
        command.args(["--backend", "cuda", "--quick", "--timeout", "30"]).args(filter);
        shell::run(command.env("LD_LIBRARY_PATH", &folder).env("STAND_IN_MACHINE", machine))
    };
    run("h100", filter)?;
    let mut again =
        ON_SEVERAL_GPUS.into_iter().filter(|tests| filter.is_none_or(|filter| tests.contains(filter)));
    again.try_for_each(|tests| run("h100_nvswitch", Some(tests)))?;
    if "libnccl".contains(filter.unwrap_or_default()) {
        let libraries = std::env::join_paths([&folder, suite.parent().unwrap_or(Path::new("."))])?;
        for program in ["nccl_from_cudarc", "nccl_failures"] {
            let mut command = Command::new(suite.with_file_name(program));
            shell::run(
                command
                    .env("LD_LIBRARY_PATH", &libraries)
                    .envs([("WEFTLINE_IFACE", "lo"), ("WEFTLINE_TOKEN", "ours")]),
            )?;
        }
        crate::nccl::test_on_stand_in(&shell::program("weftline")?, &folder)?;
    }
    if "inference".contains(filter.unwrap_or_default()) {
        run_inference(&folder)?;
    }
    if "kv_cache".contains(filter.unwrap_or_default()) {
        let mut example = Command::new(shell::program("kv_cache")?);
        shell::run(example.env("LD_LIBRARY_PATH", &folder).env("WEFTLINE_BACKEND", "cuda"))?;
    }
    if "links".contains(filter.unwrap_or_default()) {
        let mut links = Command::new(shell::program("weftline")?);
        links.args("links --backend cuda --ranks 3 -b 4099 -n 1".split(' '));
        shell::run(links.env("LD_LIBRARY_PATH", &folder).env("STAND_IN_MACHINE", "h100_nvswitch"))?;
    }
    if filter.is_none() {
        let example = shell::build(&["build", "--workspace", "--example", "memory"], "memory")?;
        shell::run(
            Command::new(example).env("LD_LIBRARY_PATH", &folder).env("STAND_IN_MACHINE", "h100_nvswitch"),
        )?;
    }
    Ok(())
}

/// Runs the example of inference, and its benchmarks in graphs, which the CPU backend lacks.
fn run_inference(folder: &Path) -> Result<()> {
    let (weftline, example) = (shell::program("weftline")?, shell::program("inference")?);
    let command = |arguments: &str| {
        let mut command = Command::new(&weftline);
        command.args(arguments.split(' ')).env("LD_LIBRARY_PATH", folder);
        command.envs([
            ("STAND_IN_MACHINE", "h100_nvswitch"),
            ("WEFTLINE_BACKEND", "cuda"),
            ("WEFTLINE_TIMEOUT", "30"),
        ]);
        command
    };
    shell::run(command("run -n 3 --").arg(example))?;
    ["all_reduce_rmsnorm", "moe"].into_iter().try_for_each(|op| {
        shell::run(&mut command(&format!(
            "bench {op} --ranks 3 -d bf16 --width 256 --tokens 8 -n 2 -w 0 -G 1"
        )))
    })
}

/// The folder that holds the libraries, for `LD_LIBRARY_PATH`.
pub fn build_cuda() -> Result<PathBuf> {
    let (sources, folder) =
        (shell::root().join("tests/stand-in-cuda"), shell::root().join(".tools/stand-in-cuda"));
    std::fs::create_dir_all(&folder)?;
    let inputs = [
        "tests/stand-in-cuda",
        "tests/looped-multicast",
        "tests/kernels",
        "weftline/include/weftline",
        "kernels-cuda/cuda",
        "kernels-cuda/src",
        "kernels-common/include/weftline",
    ];
    let mut shared = SystemTime::UNIX_EPOCH;
    let mut units = Vec::new();
    for entry in inputs.iter().flat_map(|input| std::fs::read_dir(shell::root().join(input))).flatten() {
        match entry?.path() {
            path if path.extension().is_some_and(|extension| extension == "cpp") => units.push(path),
            path => shared = shared.max(modified(&path)),
        }
    }
    let object = |unit: &Path| folder.join(unit.with_extension("o").file_name().unwrap_or_default());
    let compile = |unit: &PathBuf| {
        if modified(&object(unit)) > shared.max(modified(unit)) {
            return Ok(());
        }
        let mut command = Command::new("g++");
        // The stand-in's own folder comes first, for its version of the platform header.
        command.current_dir(&sources).args([
            "-I.",
            "-I../../kernels-cuda/cuda",
            "-I../../kernels-common/include",
            "-std=c++20",
            "-O1",
            "-fPIC",
        ]);
        command
            .args(["-fvisibility=hidden", "-fno-strict-aliasing", "-ffp-contract=off"])
            .arg(format!("-DTHREADS={THREADS}"));
        command.args(["-Wall", "-Wno-unknown-pragmas", "-Wno-parentheses", "-c"]).arg(unit);
        shell::run(command.arg("-o").arg(object(unit))).context("the stand-in driver needs g++ 12 or later")
    };
    // The kernels take as long as all the rest.
    let (kernels, rest): (Vec<_>, Vec<_>) = units.iter().partition(|unit| unit.ends_with("kernels.cpp"));
    std::thread::scope(|scope| {
        let kernels = scope.spawn(|| kernels.into_iter().try_for_each(compile));
        rest.into_iter().try_for_each(compile).and(kernels.join().expect("compiling does not panic"))
    })?;

    for (name, missing) in VARIANTS {
        let (variant, mut link) = (folder.join(name), Command::new("g++"));
        std::fs::create_dir_all(&variant)?;
        link.current_dir(&sources).args(["-shared", "-pthread", "-Wl,-soname,libcuda.so.1"]);
        link.args(missing.map(|list| format!("-Wl,--version-script={list}")));
        shell::run(
            link.args(units.iter().map(|unit| object(unit))).arg("-o").arg(variant.join("libcuda.so.1")),
        )?;
        let nvml = variant.join("libnvidia-ml.so.1");
        if name != "oldest" && !nvml.exists() {
            std::os::unix::fs::symlink("libcuda.so.1", nvml)?;
        }
    }
    Ok(folder)
}

pub fn modified(path: &Path) -> SystemTime {
    path.metadata().and_then(|metadata| metadata.modified()).unwrap_or(SystemTime::UNIX_EPOCH)
}
