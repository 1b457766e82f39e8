//! The job steps that `srun` starts.

use weftline_hal_core::Result;

use super::{LOOPBACK, Launch, Launcher, Root, Variables};

/// The steps from this number on are Slurm's own, such as the shell of `salloc`.
const SPECIAL_STEPS: u32 = 0xffff_fff0;

/// A batch script is task 0 too, but is no step.
pub(super) fn step(variables: &Variables<'_>) -> Result<Option<Launch>> {
    let step =
        ["SLURM_STEP_ID", "SLURM_STEPID"].iter().find_map(|name| variables.text(name)?.parse::<u32>().ok());
    let is_first = variables.text("SLURM_PROCID").is_none_or(|task| task == "0");
    if step.map_or(is_first, |step| step >= SPECIAL_STEPS) {
        return Ok(None);
    }
    let launcher = match () {
        () if variables.has(&["PMIX_RANK"]) => Launcher::SrunWithPmix,
        () if variables.has(&["PMI_RANK"]) => Launcher::SrunWithPmi,
        () => Launcher::Srun,
    };
    let is_local = variables.number("SLURM_STEP_NUM_NODES")? == Some(1);
    let nodes = variables.text("SLURM_STEP_NODELIST");
    let host = if is_local { Some(LOOPBACK.into()) } else { nodes.as_deref().map(first_host) };
    let identity = variables.text("SLURM_JOB_ID").zip(step).map(|(job, step)| format!("srun {job}.{step}"));
    let root = host.zip(identity).map(|(host, identity)| Root::derived(&host, identity));
    let size = if variables.has(&["SLURM_STEP_NUM_TASKS"]) { "SLURM_STEP_NUM_TASKS" } else { "SLURM_NTASKS" };
    let launch = variables.launch(launcher, ["SLURM_PROCID", size, "SLURM_LOCALID"])?;
    Ok(launch.map(|launch| Launch { is_local, root, ..launch }))
}

/// The first name in a list such as `rack[2-3]-node[07,10-12],login`, which is where task 0 runs.
fn first_host(mut list: &str) -> String {
    let mut host = String::new();
    while let Some((plain, rest)) = list.split_once('[').filter(|(plain, _)| !plain.contains(',')) {
        let (ranges, rest) = rest.split_once(']').unwrap_or((rest, ""));
        host.extend([plain].into_iter().chain(ranges.split([',', '-']).next()));
        list = rest;
    }
    host.extend(list.split(',').next());
    host
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_first_host_keeps_its_zeros() {
        for (list, host) in [
            ("gpu-a", "gpu-a"),
            ("a,b[1-2]", "a"),
            ("node[007-012,020],login", "node007"),
            ("rack[2-3]-node[07,10-12]x,b[1]", "rack2-node07x"),
        ] {
            assert_eq!(super::first_host(list), host);
        }
    }
}
