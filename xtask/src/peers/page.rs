//! The tables in `docs/performance.md`.

use std::collections::BTreeSet;

use anyhow::{Context, Result};

use super::cells::{Case, Cell, Device, Results, Timing, WEFTLINE, geometric_mean, size_name};
use super::comparisons::{self, Comparison};

/// The peer that gets a column of its own: NCCL with graph mixing, which is its default.
const USUAL_NCCL: &str = "NCCL";

/// `page` with `tables` between the marks that bear `name`.
pub fn replace(page: &str, name: &str, tables: &str) -> Result<String> {
    let (start, end) =
        (format!("<!-- {name}: written by `cargo xtask peers` -->"), format!("<!-- end of {name} -->"));
    let (before, rest) = page.split_once(&start).with_context(|| format!("the page lacks {start}"))?;
    let (_, after) = rest.split_once(&end).with_context(|| format!("the page lacks {end}"))?;
    Ok(format!("{before}{start}\n{tables}\n{end}{after}"))
}

pub fn tables(results: &Results) -> Result<String> {
    let (name, comparisons) = (results.device.name(), comparisons::of(results.device));
    results.check_peers()?;
    let compared = comparisons.iter().map(|comparison| Ok((comparison, comparison.cells(results)?)));
    let summary = summary(results.device, &compared.collect::<Result<Vec<_>>>()?);
    let mut parts = vec![format!("Measured on: {}.", results.machine), summary];
    parts.push(format!("![Time against size](performance/{name}.svg)"));
    for comparison in comparisons.iter().filter(|comparison| comparison.is_detailed) {
        parts.push(times(comparison, &comparison.cells(results)?));
    }
    parts.extend(set_up(results));
    Ok(parts.join("\n\n"))
}

/// Every cell of a run that may have covered only some cases, and the means that it has cells for.
pub fn overview(results: &Results) -> String {
    let row = |cell: &Cell| {
        let peers = cell.peers.iter().map(|(name, peer)| format!("{name}: {}", timing(peer)));
        let ratio = cell.ratio.map(|ratio| format!("{ratio:.2}")).unwrap_or_default();
        let Case { suite, op, data_type, ranks, bytes, .. } = &cell.case;
        let case = format!("{suite} {op} {data_type} {ranks} ranks {}", size_name(*bytes));
        vec![case, timing(&cell.weftline), ratio, Vec::from_iter(peers).join("; ")]
    };
    let rows = results.cells.iter().filter(|cell| cell.case.op != "set_up").map(row);
    let cells = table(["Case", WEFTLINE, "Speed-up", "Peers"].map(String::from).to_vec(), rows.collect());
    let compared = (comparisons::of(results.device).iter())
        .filter_map(|comparison| Some((comparison, comparison.cells(results).ok()?)));
    format!("{cells}\n\n{}", summary(results.device, &Vec::from_iter(compared)))
}

pub fn table(head: Vec<String>, rows: Vec<Vec<String>>) -> String {
    let rule = vec!["---".into(); head.len()];
    let lines = [head, rule].into_iter().chain(rows).map(|cells| format!("| {} |", cells.join(" | ")));
    lines.collect::<Vec<_>>().join("\n")
}

/// A row for each comparison that has a peer.
fn summary(device: Device, compared: &[(&Comparison, Vec<&Cell>)]) -> String {
    let on_gpu = device == Device::Gpu;
    let mut head = ["Speed-up over the fastest peer", "Mean", "Least"].map(String::from).to_vec();
    head.extend(on_gpu.then(|| "Mean over NCCL with graph mixing".into()));
    let row = |(comparison, cells): &(&Comparison, Vec<&Cell>)| {
        let ratios = || cells.iter().filter_map(|cell| cell.ratio);
        let (least, mean) = (ratios().reduce(f64::min)?, geometric_mean(ratios()));
        let mut row = vec![comparison.title.into(), format!("{mean:.2}"), format!("{least:.2}")];
        let usual =
            cells.iter().filter_map(|cell| Some(cell.peers.get(USUAL_NCCL)?.time_us / cell.weftline.time_us));
        row.extend(on_gpu.then(|| format!("{:.2}", geometric_mean(usual))));
        Some(row)
    };
    table(head, compared.iter().filter_map(row).collect())
}

/// The f32 times of every library, by ranks and size.
fn times(comparison: &Comparison, cells: &[&Cell]) -> String {
    let cells: Vec<_> = cells.iter().filter(|cell| cell.case.data_type == "f32").collect();
    let sizes: BTreeSet<_> = cells.iter().map(|cell| cell.case.bytes).collect();
    let head = [comparison.title.into(), "Ranks".into()]
        .into_iter()
        .chain(sizes.iter().map(|&size| size_name(size)));
    let mut rows = Vec::new();
    for cells in cells.chunk_by(|a, b| a.case.ranks == b.case.ranks) {
        let mut add = |name: &str, entry: &dyn Fn(&Cell) -> Option<String>| {
            let entries: Vec<_> =
                sizes.iter().map(|&size| entry(cells.iter().find(|cell| cell.case.bytes == size)?)).collect();
            if entries.iter().any(Option::is_some) {
                let entries = entries.into_iter().map(Option::unwrap_or_default);
                rows.push(
                    [name.into(), cells[0].case.ranks.to_string()].into_iter().chain(entries).collect(),
                );
            }
        };
        add(WEFTLINE, &|cell| Some(timing(&cell.weftline)));
        for peer in cells.iter().flat_map(|cell| cell.peers.keys()).collect::<BTreeSet<_>>() {
            add(peer, &|cell| cell.peers.get(peer).map(timing));
        }
        add("Floor", &|cell| cell.floor_us.filter(|_| cell.case.suite == "windows").map(figure));
    }
    table(head.collect(), rows)
}

fn set_up(results: &Results) -> Option<String> {
    let row = |(title, suite): (&str, &str)| {
        let cell = results
            .cells
            .iter()
            .find(|cell| (&*cell.case.suite, &*cell.case.op, cell.case.ranks) == (suite, "set_up", 8))?;
        let times =
            [cell.weftline.time_us, cell.weftline.time_us * cell.ratio?].map(|time| figure(time / 1e3));
        Some([title.into()].into_iter().chain(times).collect())
    };
    let rows = [("Kernels in the driver's cache", "threads"), ("Empty cache", "cold")].map(row);
    let head = ["Set-up of 8 ranks, in ms", WEFTLINE, USUAL_NCCL].map(String::from).to_vec();
    Some(table(head, rows.into_iter().collect::<Option<_>>()?))
}

pub fn timing(Timing { time_us, blocks, .. }: &Timing) -> String {
    blocks.iter().fold(figure(*time_us), |time, blocks| format!("{time} ({blocks})"))
}

pub fn figure(number: f64) -> String {
    format!("{number:.*}", usize::from(number < 10.0) + usize::from(number < 100.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_marked_part_of_the_page_changes() {
        let page = |tables: &str| {
            format!("a\n<!-- cpu: written by `cargo xtask peers` -->\n{tables}\n<!-- end of cpu -->\nb")
        };
        assert_eq!(replace(&page("old"), "cpu", "new").unwrap(), page("new"));
        assert!(replace(&page("old"), "gpu", "new").unwrap_err().to_string().contains("lacks <!-- gpu"));
    }
}
