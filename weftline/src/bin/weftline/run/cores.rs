//! Divides the cores that this process may use among the ranks.

use std::collections::BTreeMap;

use rustix::thread::{CpuSet, sched_getaffinity};
use weftline::{Error, Result};

/// The CPUs of each of `count` ranks.
pub fn divide(count: usize) -> Result<Vec<CpuSet>> {
    let allowed =
        sched_getaffinity(None).map_err(|cause| Error::system("reading which CPUs are allowed", cause))?;
    let mut cores = BTreeMap::<_, Vec<usize>>::new();
    for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)) {
        // Both files start with a number: that of the socket, and that of the core's first CPU.
        let first_number = |name| {
            let text =
                std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/{name}")).ok()?;
            text.split([',', '-', '\n']).next()?.parse::<usize>().ok()
        };
        cores
            .entry((first_number("physical_package_id"), first_number("thread_siblings_list").unwrap_or(cpu)))
            .or_default()
            .push(cpu);
    }
    let set = |cpus: Vec<usize>| {
        let mut set = CpuSet::new();
        cpus.into_iter().for_each(|cpu| set.set(cpu));
        set
    };
    Ok(shares(cores.into_values().collect(), count).into_iter().map(set).collect())
}

/// Gives each rank a run of whole cores. With too few cores it divides their CPUs, and with too few of those, ranks
/// share one.
fn shares(mut cores: Vec<Vec<usize>>, count: usize) -> Vec<Vec<usize>> {
    if cores.len() < count {
        cores = cores.into_iter().flatten().map(|cpu| vec![cpu]).collect();
    }
    let start = |rank: usize| rank * cores.len() / count;
    (0..count).map(|rank| cores[start(rank)..start(rank + 1).max(start(rank) + 1)].concat()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_get_whole_cores_while_there_are_enough() {
        let cores = || vec![vec![0, 3], vec![1, 4], vec![2, 5]];
        assert_eq!(shares(cores(), 2), [vec![0, 3], vec![1, 4, 2, 5]]);
        assert_eq!(shares(cores(), 6).concat(), [0, 3, 1, 4, 2, 5]);
        assert_eq!(shares(vec![vec![0], vec![1]], 4).concat(), [0, 0, 1, 1]);
    }
}
