//! The launcher's variables, and the limits that a container or a scheduler has set.

use std::collections::BTreeMap;
use std::path::Path;

use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};
use weftline::{Bytes, Launch};

/// Each launcher's variables for the rank and for the number of ranks. PALS has none for the latter.
const PLACES: [[&str; 2]; 9] = [
    ["WEFTLINE_RANK", "WEFTLINE_SIZE"],
    ["RANK", "WORLD_SIZE"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
    ["PMI_RANK", "PMI_SIZE"],
    ["MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"],
    ["JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"],
    ["FLUX_TASK_RANK", "FLUX_JOB_SIZE"],
    ["PALS_RANKID", ""],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
];
/// The starts of the names of variables that steer Weftline or its libraries.
const SETTINGS: [&str; 5] = ["WEFTLINE_", "FI_PROVIDER", "PSM3_", "ZE_FLAT_", "MASTER_"];

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Launcher {
    pub name: Option<String>,
    pub variables: BTreeMap<String, String>,
    pub conflicts: Vec<String>,
    pub settings: BTreeMap<String, String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Limit {
    pub name: String,
    pub value: String,
    /// What the value rules out, and the remedy.
    pub warning: Option<String>,
}

pub fn launcher() -> Launcher {
    let mut launcher = Launcher::default();
    for (name, value) in std::env::vars_os() {
        let (name, value) = (name.to_string_lossy().into_owned(), value.to_string_lossy().trim().to_owned());
        if value.is_empty() {
            continue;
        }
        if PLACES.as_flattened().contains(&name.as_str()) {
            launcher.variables.insert(name, value);
        } else if SETTINGS.iter().any(|start| name.starts_with(start)) && name != "WEFTLINE_LOCAL_RANK" {
            // Reports get pasted into public places.
            let value = if name.contains("TOKEN") { "(hidden)".into() } else { value };
            launcher.settings.insert(name, value);
        }
    }
    let launch = Launch::from_env().unwrap_or_else(|error| {
        launcher.conflicts.push(error.to_string());
        None
    });
    launcher.name = launch.as_ref().map(|launch| launch.launcher_name().into());
    let ours = launch.map_or([0, 1], |launch| [launch.rank.index(), launch.size]);
    for (name, ours) in PLACES.iter().flat_map(|names| names.iter().zip(ours)) {
        if let Some(value) = launcher.variables.get(*name).filter(|value| **value != ours.to_string()) {
            let source = launcher.name.as_deref().unwrap_or("a process with no launcher's whole set");
            launcher.conflicts.push(format!("{name}={value} is ignored: {source} has {ours}"));
        }
    }
    launcher
}

/// The least that the file `name` allows, in this process's control group and those above it.
fn group_limit(name: &str, older: (&str, &str)) -> Option<u64> {
    let groups = std::fs::read_to_string("/proc/self/cgroup").ok()?;
    let limits = groups.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let is_older = controllers.split(',').any(|controller| controller == older.0);
        let (root, name) = if is_older { older } else { controllers.is_empty().then_some(("", name))? };
        let read = |group: &Path| {
            let file = Path::new("/sys/fs/cgroup").join(root).join(group).join(name);
            std::fs::read_to_string(file).ok()?.trim().parse::<u64>().ok()
        };
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(read).min()
    });
    // The older interface writes "no limit" as a huge number.
    limits.min().filter(|&limit| limit < 1 << 60)
}

pub fn limits() -> Vec<Limit> {
    let (count, size) = (
        |value: u64| value.to_string(),
        |value: u64| Bytes(if value >> 30 > 0 { value >> 20 << 20 } else { value } as usize).to_string(),
    );
    let limit = |name: &str, value: Option<u64>, show: fn(u64) -> String, least: u64, warning: &str| Limit {
        name: name.into(),
        value: value.map_or("unlimited".into(), show),
        warning: value.filter(|&value| value < least).map(|_| warning.into()),
    };
    let cpus = std::thread::available_parallelism().ok().map(|cpus| cpus.get() as u64);
    let shm = rustix::fs::statvfs("/dev/shm").map_or(0, |disk| disk.f_blocks * disk.f_frsize);
    let (memory, tasks) = (
        group_limit("memory.max", ("memory", "memory.limit_in_bytes")),
        group_limit("pids.max", ("pids", "pids.max")),
    );
    vec![
        limit(
            "CPUs",
            cpus,
            count,
            2,
            "a rank's own threads take turns with it; give it 2, with `--bind-to none` or `-c 2`",
        ),
        limit(
            "memory",
            memory,
            size,
            1 << 30,
            "a rank takes up to 64 MiB for each communicator; lower WEFTLINE_SCRATCH",
        ),
        limit(
            "threads",
            tasks,
            count,
            256,
            "a rank has up to 4 for each communicator; raise the container's pids limit",
        ),
        limit(
            "open files",
            getrlimit(Resource::Nofile).current,
            count,
            1024,
            "large jobs need more; raise `ulimit -n`",
        ),
        limit(
            "locked memory",
            getrlimit(Resource::Memlock).current,
            size,
            1 << 30,
            "RDMA providers need more; set `ulimit -l unlimited`",
        ),
        limit(
            "/dev/shm",
            Some(shm),
            size,
            1 << 30,
            "Weftline needs none, but libfabric's shm, PSM3 and MPI do; raise `--shm-size`",
        ),
    ]
}
