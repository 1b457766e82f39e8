//! Gathers a harness from `xtask/peers/gpu`, the libraries, and the script that runs them.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::cells::Record;
use crate::clusters::tools;
use crate::shell;

const NCCL: &str = "2.32.7";
/// Its wheel has the source of its fused all-reduce, and of vLLM's kernels.
const FLASHINFER: &str = "0.6.13";
/// The wheel of NCCL's expert library.
const NCCL_EXTENSIONS: &str = "0.3.0";
/// The release that NCCL's wheel is for.
const TOOLKIT: &str = "13.0";

/// Fills a folder with a script named `run`, and with all that it needs except NCCL.
type Gather = fn(&Path) -> Result<()>;

pub fn measure(gather: Gather) -> Result<Record> {
    ensure!(
        Path::new("/dev/nvidiactl").exists(),
        "this machine has no NVIDIA GPU; use --bundle for one that has"
    );
    let folder = shell::root().join(".tools/peers-gpu");
    fill(gather, &folder)?;
    Record::parse(&shell::output(&mut Command::new(folder.join("run")))?)
}

pub fn bundle(gather: Gather, folder: &Path) -> Result<()> {
    fill(gather, folder)?;
    println!("copy {} to the other machine, and start `run > FILE` in it", folder.display());
    println!("then bring FILE here, for `cargo xtask peers publish FILE`");
    Ok(())
}

fn fill(gather: Gather, folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder).with_context(|| format!("creating {}", folder.display()))?;
    std::fs::copy(nccl()?.join("lib/libnccl.so.2"), folder.join("nccl.so"))
        .context("copying NCCL from its wheel")?;
    gather(folder)
}

pub fn collectives(folder: &Path) -> Result<()> {
    for script in ["run", "symmetric.py"] {
        std::fs::copy(source(script), folder.join(script))?;
    }
    strip(&shell::release()?.with_file_name("libnccl.so"), &folder.join("weftline.so"))?;
    let nvcc = |name, output: &str| -> Result<Command> {
        let mut nvcc = nvcc(&[name], &folder.join(output))?;
        nvcc.args(["-gencode", "arch=compute_80,code=compute_80"]);
        Ok(nvcc)
    };
    for stages in [1, 2] {
        let mut nvcc = nvcc("vllm.cu", &format!("vllm{stages}.so"))?;
        nvcc.args(["-shared", "-Xcompiler=-fPIC", &format!("-DSTAGES={stages}")]);
        shell::run(nvcc.arg("-I").arg(flashinfer()?.join("include")))?;
    }
    shell::run(&mut nvcc("main.cu", "harness")?)
}

pub fn inference(folder: &Path) -> Result<()> {
    std::fs::copy(source("inference/run.py"), folder.join("run"))?;
    strip(&shell::release()?, &folder.join("weftline"))?;
    let experts = in_wheel("nccl-extensions", NCCL_EXTENSIONS, "nccl/ep")?;
    std::fs::copy(experts.join("lib/cu13/libnccl_ep.so.0"), folder.join("nccl_ep.so"))
        .context("copying NCCL's expert library from its wheel")?;
    // That library compiles its kernels when it runs, from its own headers and NCCL's.
    shell::run(
        Command::new("cp").arg("-r").args([nccl()?, experts].map(|wheel| wheel.join("include"))).arg(folder),
    )?;

    let mut nvcc =
        nvcc(&["inference/main.cu", "inference/flashinfer.cu"], &folder.join("inference-harness"))?;
    let flashinfer = flashinfer()?;
    // NCCL's header is the project's own here, as in the rest of the harness.
    for headers in [&shell::root().join("nccl-abi"), folder, &flashinfer, &flashinfer.join("spdlog")] {
        nvcc.arg("-I").arg(headers.join("include"));
    }
    shell::run(nvcc.arg("--expt-relaxed-constexpr"))
}

fn source(name: &str) -> PathBuf {
    shell::root().join("xtask/peers/gpu").join(name)
}

fn nccl() -> Result<PathBuf> {
    in_wheel("nvidia-nccl-cu13", NCCL, "nvidia/nccl")
}

fn flashinfer() -> Result<PathBuf> {
    in_wheel("flashinfer-python", FLASHINFER, "flashinfer/data")
}

/// Installs a wheel, and finds one of its folders.
fn in_wheel(name: &str, version: &str, folder: &str) -> Result<PathBuf> {
    let mut find = Command::new("find");
    find.arg(tools::wheel(name, version)?).args(["-path", &format!("*/{folder}"), "-print", "-quit"]);
    let found = shell::output(&mut find)?;
    ensure!(!found.trim().is_empty(), "the wheel {name} has no folder {folder}");
    Ok(found.trim().into())
}

fn strip(program: &Path, output: &Path) -> Result<()> {
    shell::run(Command::new("strip").arg("-o").arg(output).arg(program))
}

/// The command that compiles `sources` for Hopper.
fn nvcc(sources: &[&str], output: &Path) -> Result<Command> {
    let packages =
        ["cuda-nvcc-tools", "cuda-nvcc-impl", "cuda-cudart-dev", "cuda-cudart-static", "cuda-version"];
    let prefix = shell::conda_prefix("cuda-peers", &packages.map(|package| format!("{package}={TOOLKIT}")))?;
    let mut nvcc = Command::new(prefix.join("bin/nvcc"));
    nvcc.args(["-std=c++17", "-O2", "-ccbin", "g++", "-gencode", "arch=compute_90,code=sm_90"]);
    nvcc.args(["-ldl", "-L"]).arg(prefix.join("lib"));
    nvcc.args(sources.iter().copied().map(source)).arg("-o").arg(output);
    Ok(nvcc)
}
