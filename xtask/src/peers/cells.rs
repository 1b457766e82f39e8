//! Timings as they are taken, and the comparisons that follow from them.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

pub const WEFTLINE: &str = "Weftline";
const FLOOR: &str = "floor";
/// The suite that no peer can run: NCCL does not go through host memory between ranks of one GPU.
pub const HOST_MEMORY: &str = "host_memory";

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Device {
    Cpu,
    Gpu,
    /// The GPU again, whose inference operations are measured and published apart.
    Inference,
}

impl Device {
    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Gpu => "gpu",
            Self::Inference => "inference",
        }
    }
}

/// What is timed.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Case {
    pub suite: String,
    pub op: String,
    #[serde(rename = "type")]
    pub data_type: String,
    pub ranks: u32,
    /// The elements in a token, for the inference operations.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub width: Option<u64>,
    pub bytes: u64,
}

#[derive(Deserialize)]
pub struct Sample {
    #[serde(flatten)]
    pub case: Case,
    /// A library, and after a slash its settings if it is tried with several.
    pub entrant: String,
    pub time_us: f64,
    pub blocks: u32,
    pub wrong: u64,
}

/// One run's timings.
#[derive(Deserialize)]
pub struct Record {
    pub device: Device,
    pub machine: String,
    #[serde(skip)]
    pub samples: Vec<Sample>,
}

/// The geometric mean of an entrant's samples. A median would jump between two clusters of them.
#[derive(Clone, Serialize)]
pub struct Timing {
    pub time_us: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blocks: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub settings: Option<String>,
}

#[derive(Serialize)]
pub struct Cell {
    #[serde(flatten)]
    pub case: Case,
    pub weftline: Timing,
    /// Each at its fastest settings.
    pub peers: BTreeMap<String, Timing>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub floor_us: Option<f64>,
    /// The fastest peer's time over Weftline's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ratio: Option<f64>,
}

pub struct Results {
    pub device: Device,
    pub machine: String,
    pub cells: Vec<Cell>,
}

impl Record {
    /// Reads lines of JSON: the record's own fields, and then the samples. Several runs on one machine may follow each
    /// other.
    pub fn parse(text: &str) -> Result<Self> {
        let mut lines = text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty());
        let (first, number) = lines.next().context("it is empty")?;
        let mut record: Self =
            serde_json::from_str(first).with_context(|| format!("line {number} names no machine"))?;
        for (line, number) in lines.filter(|&(line, _)| line != first) {
            record
                .samples
                .push(serde_json::from_str(line).with_context(|| format!("line {number} is not a timing"))?);
        }
        Ok(record)
    }

    pub fn results(self) -> Result<Results> {
        let mut cases = BTreeMap::<Case, BTreeMap<String, Vec<(f64, u32)>>>::new();
        for Sample { case, entrant, time_us, blocks, wrong } in self.samples {
            ensure!(
                wrong == 0 && time_us > 0.0,
                "{entrant} took {time_us} µs, with {wrong} wrong elements, in {case}"
            );
            cases.entry(case).or_default().entry(entrant).or_default().push((time_us, blocks));
        }
        let cells =
            cases.into_iter().map(|(case, entrants)| Cell::new(case, entrants)).collect::<Result<_>>()?;
        Ok(Results { device: self.device, machine: self.machine, cells })
    }
}

impl std::fmt::Display for Case {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { suite, op, data_type, ranks, width, bytes } = self;
        let rows = width.map(|width| format!(" in rows of {width}")).unwrap_or_default();
        write!(f, "{op} of {bytes} bytes of {data_type}{rows} on {ranks} ranks ({suite})")
    }
}

impl Cell {
    fn new(case: Case, entrants: BTreeMap<String, Vec<(f64, u32)>>) -> Result<Self> {
        let mut peers = BTreeMap::<String, Timing>::new();
        for (entrant, samples) in entrants {
            let (library, settings) =
                entrant.split_once('/').map_or((&*entrant, None), |(a, b)| (a, Some(b.into())));
            let time_us = rounded(geometric_mean(samples.iter().map(|&(time, _)| time)));
            let timing =
                Timing { time_us, blocks: Some(samples[0].1).filter(|&blocks| blocks > 0), settings };
            if peers.get(library).is_none_or(|best| timing.time_us < best.time_us) {
                peers.insert(library.into(), timing);
            }
        }
        let weftline = peers.remove(WEFTLINE).with_context(|| format!("Weftline has no time for {case}"))?;
        let floor_us = peers.remove(FLOOR).map(|floor| floor.time_us);
        let best = peers.values().map(|peer| peer.time_us).reduce(f64::min);
        let ratio = best.map(|best| rounded(best / weftline.time_us));
        Ok(Self { case, weftline, peers, floor_us, ratio })
    }
}

impl Results {
    /// Fails if a peer's time is missing, as it is after a run of Weftline alone.
    pub fn check_peers(&self) -> Result<()> {
        let lone = self.cells.iter().find(|cell| cell.ratio.is_none() && cell.case.suite != HOST_MEMORY);
        lone.map_or(Ok(()), |cell| bail!("no peer has a time for {}", cell.case))
    }

    /// A line for each cell, so that changes are easy to follow.
    pub fn to_json(&self) -> Result<String> {
        let cells = self.cells.iter().map(serde_json::to_string).collect::<Result<Vec<_>, _>>()?;
        Ok(format!(
            "{{\"machine\":{},\"cells\":[\n{}\n]}}\n",
            serde_json::to_string(&self.machine)?,
            cells.join(",\n")
        ))
    }
}

fn rounded(number: f64) -> f64 {
    (number * 1e3).round() / 1e3
}

pub fn geometric_mean(numbers: impl IntoIterator<Item = f64>) -> f64 {
    let (count, sum) =
        numbers.into_iter().fold((0.0, 0.0), |(count, sum), number| (count + 1.0, sum + number.ln()));
    (sum / count).exp()
}

pub fn size_name(bytes: u64) -> String {
    let (shift, unit) =
        [(20, "MiB"), (10, "KiB")].into_iter().find(|(shift, _)| bytes >> shift > 0).unwrap_or((0, "B"));
    format!("{} {unit}", bytes as f64 / f64::from(1 << shift))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn results(samples: &[(&str, f64, u64)]) -> Result<Results> {
        let line = |(entrant, time, wrong): &(&str, f64, u64)| {
            format!(
                r#"{{"suite":"s","op":"o","type":"f32","ranks":2,"bytes":8,"entrant":"{entrant}","time_us":{time},"blocks":1,"wrong":{wrong}}}"#
            )
        };
        let lines: Vec<_> = samples.iter().map(line).collect();
        Record::parse(&format!("{{\"device\":\"gpu\",\"machine\":\"m\"}}\r\n\n{}", lines.join("\n")))?
            .results()
    }

    #[test]
    fn weftlines_mean_meets_the_best_settings_of_the_best_peer() {
        let samples = [(WEFTLINE, 1.0, 0), (WEFTLINE, 4.0, 0), (WEFTLINE, 2.0, 0), (FLOOR, 0.5, 0)];
        let peers = [("A/x", 8.0, 0), ("A/y", 2.5, 0), ("A/y", 10.0, 0), ("B", 7.0, 0)];
        let cell = results(&[samples, peers].concat()).unwrap().cells.remove(0);
        assert_eq!(
            (cell.ratio, cell.floor_us, cell.peers["A"].settings.as_deref()),
            (Some(2.5), Some(0.5), Some("y"))
        );
    }

    #[test]
    fn a_wrong_result_or_a_missing_side_is_not_published() {
        for (samples, cause) in [
            (&[(WEFTLINE, 1.0, 0), ("A", 1.0, 3)][..], "3 wrong elements"),
            (&[(WEFTLINE, 1.0, 0), (FLOOR, 1.0, 0)], "no peer"),
            (&[("A", 1.0, 0)], "Weftline has no time"),
        ] {
            let checked = results(samples).and_then(|results| results.check_peers());
            assert!(checked.unwrap_err().to_string().contains(cause), "{cause}");
        }
    }
}
