//! The tables of the inference operations in `docs/performance.md`.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};

use super::cells::{Cell, Results, WEFTLINE, geometric_mean};
use super::page::{figure, table, timing};

const RANKS: [u32; 3] = [2, 4, 8];
const BF16_BYTES: u64 = 2;
/// The floor is a fair measure only of calls that are bound by memory.
const TOKENS_FOR_FLOOR: u64 = 4096;

/// An operation, and what a run must have of it to be published.
struct Work {
    title: &'static str,
    op: &'static str,
    widths: &'static [u64],
    tokens: &'static [u64],
    peers: &'static [&'static str],
    has_floor: bool,
}

const NORM: Work = Work {
    title: "All-reduce with RMSNorm",
    op: "all_reduce_rmsnorm",
    widths: &[4096, 8192],
    tokens: &[1, 16, 128, 1024],
    peers: &["NCCL", "NCCL, no graph mixing", "FlashInfer"],
    has_floor: false,
};

const fn experts(title: &'static str, op: &'static str) -> Work {
    let peers = &["NCCL", "NCCL, no graph mixing"];
    Work { title, op, widths: &[7168], tokens: &[128, TOKENS_FOR_FLOOR], peers, has_floor: true }
}

const WORKS: [Work; 4] = [
    NORM,
    experts("Dispatch and combine", "moe"),
    experts("Dispatch", "dispatch"),
    experts("Combine", "combine"),
];

/// A cell's width and number of tokens.
fn shape(cell: &Cell) -> (u64, u64) {
    let width = cell.case.width.unwrap_or(0);
    (width, cell.case.bytes.checked_div(width * BF16_BYTES).unwrap_or(0))
}

fn shape_name((width, tokens): (u64, u64)) -> String {
    format!("{tokens} × {width}")
}

impl Work {
    fn cells<'a>(&self, results: &'a Results, data_type: &str) -> Vec<&'a Cell> {
        let is_mine = |cell: &&Cell| cell.case.op == self.op && cell.case.data_type == data_type;
        results.cells.iter().filter(is_mine).collect()
    }

    fn check(&self, results: &Results) -> Result<()> {
        let cells = self.cells(results, "bf16");
        let shapes =
            self.widths.iter().flat_map(|&width| self.tokens.iter().map(move |&tokens| (width, tokens)));
        for (wanted, ranks) in shapes.flat_map(|shape| RANKS.map(|ranks| (shape, ranks))) {
            let cell = (cells.iter().find(|cell| (shape(cell), cell.case.ranks) == (wanted, ranks)))
                .with_context(|| {
                    format!("there is no time for {} of {} on {ranks} ranks", self.op, shape_name(wanted))
                })?;
            for &peer in self.peers {
                ensure!(cell.peers.contains_key(peer), "{peer} has no time for {}", cell.case);
            }
            ensure!(cell.floor_us.is_some() || !self.has_floor, "the floor has no time for {}", cell.case);
        }
        Ok(())
    }

    /// The times of every side, by ranks and shape.
    fn times(&self, results: &Results) -> Option<String> {
        let (plain, quantised) = (self.cells(results, "bf16"), self.cells(results, "fp8"));
        let shapes = BTreeSet::from_iter(plain.iter().chain(&quantised).map(|cell| shape(cell)));
        let mut rows = Vec::new();
        for ranks in RANKS {
            let mut add = |name: &str, cells: &[&Cell], entry: &dyn Fn(&Cell) -> Option<String>| {
                let at = |&wanted| {
                    entry(cells.iter().find(|cell| (shape(cell), cell.case.ranks) == (wanted, ranks))?)
                };
                let entries = Vec::from_iter(shapes.iter().map(at));
                if entries.iter().any(Option::is_some) {
                    let entries = entries.into_iter().map(Option::unwrap_or_default);
                    rows.push([name.into(), ranks.to_string()].into_iter().chain(entries).collect());
                }
            };
            add(WEFTLINE, &plain, &|cell| Some(timing(&cell.weftline)));
            add("Weftline, registered", &self.cells(results, "registered"), &|cell| {
                Some(timing(&cell.weftline))
            });
            add("Weftline, to fp8", &quantised, &|cell| Some(timing(&cell.weftline)));
            for peer in peers(&plain) {
                add(peer, &plain, &|cell| cell.peers.get(peer).map(timing));
            }
            add("Floor", &plain, &|cell| cell.floor_us.map(figure));
        }
        let head = [self.title.into(), "Ranks".into()].into_iter().chain(shapes.into_iter().map(shape_name));
        (!rows.is_empty()).then(|| table(head.collect(), rows))
    }
}

fn peers<'a>(cells: &[&'a Cell]) -> BTreeSet<&'a String> {
    cells.iter().flat_map(|cell| cell.peers.keys()).collect()
}

/// A ratio's means for each number of ranks and for all, and its worst cell. A mean is left out if a cell lacks the
/// ratio. `badness` is greater for a worse ratio.
fn means(
    cells: &[&Cell],
    ratio: impl Fn(&Cell) -> Option<f64>,
    badness: fn(f64) -> f64,
) -> Option<Vec<String>> {
    let mean = |ranks: &[u32]| {
        let ratios = cells.iter().filter(|cell| ranks.contains(&cell.case.ranks)).map(|cell| ratio(cell));
        let ratios = ratios.collect::<Option<Vec<_>>>().filter(|ratios| !ratios.is_empty());
        ratios.map(|ratios| format!("{:.2}", geometric_mean(ratios))).unwrap_or_default()
    };
    let rated = cells.iter().filter_map(|cell| Some((ratio(cell)?, cell)));
    let (worst, cell) = rated.max_by(|a, b| badness(a.0).total_cmp(&badness(b.0)))?;
    let worst = format!("{worst:.2}, at {} on {} ranks", shape_name(shape(cell)), cell.case.ranks);
    Some(RANKS.chunks(1).chain([&RANKS[..]]).map(mean).chain([worst]).collect())
}

/// The speed-ups over each peer, and the distances from the floor.
fn summaries(results: &Results) -> impl Iterator<Item = String> {
    let (mut speed_ups, mut floors) = (Vec::new(), Vec::new());
    for work in &WORKS {
        let mut cells = work.cells(results, "bf16");
        for peer in peers(&cells) {
            let speed_up = |cell: &Cell| Some(cell.peers.get(peer)?.time_us / cell.weftline.time_us);
            let figures = means(&cells, speed_up, |ratio| -ratio);
            speed_ups
                .extend(figures.map(|figures| [vec![work.title.into(), peer.clone()], figures].concat()));
        }
        cells.retain(|cell| shape(cell).1 == TOKENS_FOR_FLOOR);
        for (kind, suffix) in [("bf16", ""), ("registered", ", registered")] {
            let ours = work.cells(results, kind);
            let over_floor = |cell: &Cell| {
                let same =
                    ours.iter().find(|own| (shape(own), own.case.ranks) == (shape(cell), cell.case.ranks));
                Some(same?.weftline.time_us / cell.floor_us?)
            };
            let figures = means(&cells, over_floor, |ratio| ratio);
            floors.extend(figures.map(|figures| [vec![format!("{}{suffix}", work.title)], figures].concat()));
        }
    }
    let head = |first: Vec<String>| {
        let by_ranks = RANKS.map(|ranks| format!("{ranks} ranks"));
        first.into_iter().chain(by_ranks).chain(["All".into(), "Worst".into()]).collect()
    };
    let tables = [
        (head(vec!["Speed-up".into(), "Over".into()]), speed_ups),
        (head(vec![format!("Time over the floor's, at {TOKENS_FOR_FLOOR} tokens")]), floors),
    ];
    tables.into_iter().filter(|(_, rows)| !rows.is_empty()).map(|(head, rows)| table(head, rows))
}

/// The tables of a run that may have covered only some cases.
pub fn overview(results: &Results) -> String {
    let times = WORKS.iter().filter_map(|work| work.times(results));
    Vec::from_iter(summaries(results).chain(times)).join("\n\n")
}

/// The page's part, which needs a whole run.
pub fn tables(results: &Results) -> Result<String> {
    WORKS.iter().try_for_each(|work| work.check(results))?;
    Ok(format!("Measured on: {}.\n\n{}", results.machine, overview(results)))
}

#[cfg(test)]
mod tests {
    use super::super::cells::Record;
    use super::*;

    /// A whole run, less the lines that `keeps` refuses. Weftline takes 1 µs a rank, and twice that at 4096 tokens. Each
    /// peer takes 8 µs, and the floor 2.
    fn run(keeps: impl Fn(&str) -> bool) -> Results {
        let mut text = String::from(r#"{"device":"inference","machine":"m"}"#);
        for (work, ranks) in WORKS.iter().flat_map(|work| RANKS.map(|ranks| (work, ranks))) {
            for (width, &tokens) in
                work.widths.iter().flat_map(|width| work.tokens.iter().map(move |n| (width, n)))
            {
                let mut times = vec![(WEFTLINE, if tokens == 4096 { 2 * ranks } else { ranks })];
                times.extend(work.peers.iter().map(|&peer| (peer, 8)));
                times.extend([("floor", 2), ("NCCL EP", 8)].into_iter().filter(|_| work.has_floor));
                for (entrant, time) in times {
                    let line = format!(
                        r#"{{"suite":"inference","op":"{}","type":"bf16","width":{width},"bytes":{},"ranks":{ranks},"entrant":"{entrant}","time_us":{time},"blocks":3,"wrong":0}}"#,
                        work.op,
                        width * tokens * 2
                    );
                    if keeps(&line) {
                        text = format!("{text}\n{line}");
                    }
                }
            }
        }
        Record::parse(&text).unwrap().results().unwrap()
    }

    #[test]
    fn means_are_by_ranks_and_the_worst_cell_is_named() {
        let page = tables(&run(|line| !line.contains(r#""ranks":8,"entrant":"NCCL EP""#))).unwrap();
        for row in [
            "| All-reduce with RMSNorm | FlashInfer | 4.00 | 2.00 | 1.00 | 2.00 | 1.00, at ",
            "| Dispatch and combine | NCCL | 2.83 | 1.41 | 0.71 | 1.41 | 0.50, at 4096 × 7168 on 8 ranks |",
            "| Dispatch and combine | NCCL EP | 2.83 | 1.41 |  |  | 1.00, at 4096 × 7168 on 4 ranks |",
            "| Combine | 2.00 | 4.00 | 8.00 | 4.00 | 8.00, at 4096 × 7168 on 8 ranks |",
            "| Dispatch | Ranks | 128 × 7168 | 4096 × 7168 |",
            "| Weftline | 4 | 4.00 (3) | 8.00 (3) |",
        ] {
            assert!(page.contains(row), "{row} is not in\n{page}");
        }
    }

    #[test]
    fn part_of_a_run_is_shown_but_not_published() {
        for (missing, cause) in [
            ("FlashInfer", "FlashInfer has no time"),
            ("floor", "the floor has no time"),
            (r#""ranks":4"#, "no time for all_reduce_rmsnorm of 1 × 4096 on 4 ranks"),
        ] {
            let results = run(|line| !line.contains(missing));
            assert!(tables(&results).unwrap_err().to_string().contains(cause), "{cause}");
            assert!(overview(&results).contains("| Weftline | 2 | 2.00 (3) | 4.00 (3) |"));
        }
    }
}
