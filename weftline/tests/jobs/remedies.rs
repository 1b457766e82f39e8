//! What the commands make of names, files and settings as people really give them.

use crate::assert_refused;
use crate::command::{json, weftline};

#[test]
fn bench_and_plan_take_the_same_names() {
    for flag in ["--op", "--operator"] {
        let options = format!("--algo auto {flag} max");
        assert_eq!(json(&format!("bench all_to_all -b 8 -e 8 -n 1 {options}"), &[])["op"], "alltoall");
        assert_eq!(
            json(&format!("plan all_to_all --topology a100-8 --bytes 1M {options}"), &[])["op"],
            "alltoall"
        );
    }
}

#[test]
fn bad_files_and_settings_get_a_remedy() {
    let folder = tempfile::tempdir().unwrap();
    let plan = |name: &str, text: &str| {
        let path = folder.path().join(name);
        std::fs::write(&path, text).unwrap();
        weftline(["plan", "barrier", "--bytes", "0", "--topology", path.to_str().unwrap()], &[])
    };
    assert_refused(
        &plan("fenced", "```json\n{\"version\": 1}\n```\n"),
        &["Markdown fence", "remove the lines"],
    );
    for matrix in [
        "GPU0GPU1\nGPU0XNV12\nGPU1NV12X\n",
        "GPU0 GPU1 GPU2\nGPU0 X NV12NV12\nGPU1 NV12 X NV12\nGPU2 NV12 NV12 X\n",
    ] {
        assert_refused(&plan("glued", matrix), &["glued cells together"]);
    }
    let command = |arguments: &str, variables| weftline(arguments.split(' '), variables);
    assert_refused(&command("plan barrier --bytes 0 --topology /dev/zero", &[]), &["longer than the limit"]);
    assert_refused(&command("plan barrier --bytes 0 --topology 8193xa100-8", &[]), &["1 to 8192 machines"]);
    let bench = "bench all_reduce -b 8 -e 8 --threads";
    assert_refused(&command(bench, &[("WEFTLINE_MODEL", "/dev/zero")]), &["longer than the limit of 16 MiB"]);
    assert_refused(&command(bench, &[("WEFTLINE_PORTS", "9-5")]), &["WEFTLINE_PORTS", "40000-40099"]);
    let end = command(bench, &[("WEFTLINE_PLUGINS", "/absent.so")]);
    assert!(
        end.stderr.starts_with("error: WEFTLINE_PLUGINS: loading the plug-in /absent.so"),
        "{}",
        end.stderr
    );

    let end = command(bench, &[("WEFTLINE_SCRATCH", "4K")]);
    let least = end.stderr.trim().rsplit_once("at least ").unwrap().1;
    assert_eq!(weftline(bench.split(' '), &[("WEFTLINE_SCRATCH", least)]).status, 0, "{least}");
}
