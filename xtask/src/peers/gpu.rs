//! Gathers the harness, the libraries and the script that runs them, which is `xtask/peers/gpu/run`.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::cells::Record;
use crate::clusters::tools;
use crate::shell;

const NCCL: &str = "2.32.7";
/// Its wheel has the source of vLLM's kernels, and is far smaller than vLLM's own.
const FLASHINFER: &str = "0.6.13";
/// The release that NCCL's wheel is for.
const TOOLKIT: &str = "13.0";

pub fn measure() -> Result<Record> {
    ensure!(
        Path::new("/dev/nvidiactl").exists(),
        "this machine has no NVIDIA GPU; use --bundle for one that has"
    );
    let folder = shell::root().join(".tools/peers-gpu");
    gather(&folder)?;
    Record::parse(&shell::output(&mut Command::new(folder.join("run")))?)
}

pub fn bundle(folder: &Path) -> Result<()> {
    gather(folder)?;
    println!("copy {} to the other machine, and start `run > FILE` in it", folder.display());
    println!("then bring FILE here, for `cargo xtask peers publish FILE`");
    Ok(())
}

fn gather(folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder).with_context(|| format!("creating {}", folder.display()))?;
    let sources = shell::root().join("xtask/peers/gpu");
    let wheel = tools::wheel("nvidia-nccl-cu13", NCCL)?;
    let nccl = shell::output(Command::new("find").arg(wheel).args(["-name", "libnccl.so.2"]))?;
    std::fs::copy(nccl.trim(), folder.join("nccl.so")).context("copying NCCL from its wheel")?;
    for script in ["run", "symmetric.py"] {
        std::fs::copy(sources.join(script), folder.join(script))?;
    }

    let ours = shell::release()?;
    shell::run(
        Command::new("strip")
            .arg("-o")
            .arg(folder.join("weftline.so"))
            .arg(ours.with_file_name("libnccl.so")),
    )?;

    let packages =
        ["cuda-nvcc-tools", "cuda-nvcc-impl", "cuda-cudart-dev", "cuda-cudart-static", "cuda-version"];
    let prefix = shell::conda_prefix("cuda-peers", &packages.map(|package| format!("{package}={TOOLKIT}")))?;
    let nvcc = |source: &str, output: &str| {
        let mut nvcc = Command::new(prefix.join("bin/nvcc"));
        nvcc.args(["-std=c++17", "-O2", "-ccbin", "g++", "-gencode", "arch=compute_90,code=sm_90"]);
        nvcc.args(["-gencode", "arch=compute_80,code=compute_80", "-ldl", "-L"]).arg(prefix.join("lib"));
        nvcc.arg(sources.join(source)).arg("-o").arg(folder.join(output));
        nvcc
    };
    let wheel = tools::wheel("flashinfer-python", FLASHINFER)?;
    let headers =
        shell::output(Command::new("find").arg(wheel).args(["-path", "*/flashinfer/data/include"]))?;
    for stages in [1, 2] {
        let mut nvcc = nvcc("vllm.cu", &format!("vllm{stages}.so"));
        shell::run(nvcc.args([
            "-shared",
            "-Xcompiler=-fPIC",
            &format!("-DSTAGES={stages}"),
            "-I",
            headers.trim(),
        ]))?;
    }
    shell::run(&mut nvcc("main.cu", "harness"))
}
