//! The comparisons that are published, and what Weftline aims for in each.

use anyhow::{Result, ensure};

use super::cells::{Cell, Device, Results};

pub struct Target {
    pub title: &'static str,
    suite: &'static str,
    op: &'static str,
    /// For the geometric mean of the ratios.
    pub mean: Option<f64>,
    /// For the least of them.
    pub least: Option<f64>,
    /// Whether it has a table of its times, and a plot.
    pub is_detailed: bool,
}

const fn target(title: &'static str, suite: &'static str, op: &'static str, mean: f64) -> Target {
    Target { title, suite, op, mean: Some(mean), least: None, is_detailed: false }
}

const fn all_reduce(
    title: &'static str,
    suite: &'static str,
    mean: Option<f64>,
    least: Option<f64>,
) -> Target {
    Target { title, suite, op: "all_reduce", mean, least, is_detailed: true }
}

const ON_CPU: &[Target] = &[
    all_reduce("Ordinary buffers", "shared", Some(1.25), Some(0.9)),
    all_reduce("Windows", "windows", Some(2.0), None),
    all_reduce("TCP on loopback", "tcp", Some(1.1), None),
    all_reduce("8 ranks on 2 cores", "crowded", Some(1.0), None),
];

const ON_GPU: &[Target] = &[
    all_reduce("All-reduce, ordinary buffers", "threads", Some(2.0), Some(1.0)),
    all_reduce("All-reduce, windows", "windows", Some(2.0), Some(1.0)),
    all_reduce("All-reduce, processes under MPS", "mps", Some(1.5), Some(1.0)),
    all_reduce("All-reduce, at most 16 blocks", "capped", None, None),
    target("All-gather", "threads", "all_gather", 1.3),
    target("Reduce-scatter", "threads", "reduce_scatter", 1.3),
    target("All-to-all", "threads", "alltoall", 1.3),
    target("Broadcast", "threads", "broadcast", 1.3),
    target("Send and receive", "threads", "sendrecv", 1.3),
    target("1 KiB all-reduce without a graph", "eager", "all_reduce", 1.5),
    target("100 coalesced 64 KiB reduce-scatters", "threads", "coalesced", 2.0),
];

pub fn of(device: Device) -> &'static [Target] {
    if device == Device::Cpu { ON_CPU } else { ON_GPU }
}

impl Target {
    pub fn cells<'a>(&self, results: &'a Results) -> Result<Vec<&'a Cell>> {
        let is_mine = |cell: &&Cell| cell.case.suite == self.suite && cell.case.op == self.op;
        let cells: Vec<_> = results.cells.iter().filter(is_mine).collect();
        ensure!(!cells.is_empty(), "there are no times for {:?}", self.title);
        Ok(cells)
    }
}
