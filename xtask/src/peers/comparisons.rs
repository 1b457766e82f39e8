//! The comparisons that are published.

use anyhow::{Result, ensure};

use super::cells::{Cell, Device, HOST_MEMORY, Results};

pub struct Comparison {
    pub title: &'static str,
    pub suite: &'static str,
    op: &'static str,
    /// Whether the page shows a table and a plot of the times.
    pub is_detailed: bool,
}

const fn mean_only(title: &'static str, suite: &'static str, op: &'static str) -> Comparison {
    Comparison { title, suite, op, is_detailed: false }
}

const fn all_reduce(title: &'static str, suite: &'static str) -> Comparison {
    Comparison { title, suite, op: "all_reduce", is_detailed: true }
}

const ON_CPU: &[Comparison] = &[
    all_reduce("Ordinary buffers", "shared"),
    all_reduce("Through libnccl", "libnccl"),
    all_reduce("Registered windows", "windows"),
    all_reduce("TCP on loopback", "tcp"),
    all_reduce("8 ranks on 2 cores", "crowded"),
];

const ON_GPU: &[Comparison] = &[
    all_reduce("All-reduce, ordinary buffers", "threads"),
    all_reduce("All-reduce, registered windows", "windows"),
    all_reduce("All-reduce, processes under MPS", "mps"),
    all_reduce("All-reduce, at most 16 blocks", "blocks16"),
    all_reduce("All-reduce, at most 4 blocks", "blocks4"),
    all_reduce("All-reduce, GPU buffers over TCP", "tcp"),
    all_reduce("All-reduce, through host memory", HOST_MEMORY),
    mean_only("All-gather", "threads", "all_gather"),
    mean_only("Reduce-scatter", "threads", "reduce_scatter"),
    mean_only("All-to-all", "threads", "alltoall"),
    mean_only("Broadcast", "threads", "broadcast"),
    mean_only("Send and receive", "threads", "sendrecv"),
    mean_only("One send of 256 MiB among 4 or 8 ranks", "threads", "send"),
    mean_only("Uneven all-to-all as grouped sends", "threads", "uneven"),
    mean_only("Uneven all-to-all, 4 processes of 16 blocks", "exchange", "uneven"),
    mean_only("One send of 256 MiB, 4 processes of 16 blocks", "exchange", "send"),
    mean_only("1 KiB all-reduce without a graph", "eager", "all_reduce"),
    mean_only("100 coalesced 64 KiB reduce-scatters", "threads", "coalesced"),
];

pub fn of(device: Device) -> &'static [Comparison] {
    if device == Device::Cpu { ON_CPU } else { ON_GPU }
}

impl Comparison {
    pub fn cells<'a>(&self, results: &'a Results) -> Result<Vec<&'a Cell>> {
        let is_mine = |cell: &&Cell| cell.case.suite == self.suite && cell.case.op == self.op;
        let cells: Vec<_> = results.cells.iter().filter(is_mine).collect();
        ensure!(!cells.is_empty(), "there are no times for {:?}", self.title);
        Ok(cells)
    }
}
