//! The figures from which times are predicted. `docs/algorithms.md` gives the source of each.

use std::fmt::Display;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use weftline_hal_core::links::LinkKind;
use weftline_hal_core::topology::{Conditions, Topology};
use weftline_hal_core::{Bytes, Error, Result};
use weftline_hal_support::files;

use super::tuning::{JobShape, Machine, Timings, Tuning};

/// Latencies and bandwidths by kind of link, and any times that `weftline tune` has measured. They decide which
/// algorithm runs, never what it computes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Model {
    same_device: LinkFigures,
    shared_memory: LinkFigures,
    pcie: LinkFigures,
    nvlink: LinkFigures,
    nvswitch: LinkFigures,
    /// The figures that replace `nvlink` and `nvswitch` from Blackwell on. Without them, those two hold there too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    nvlink5: Option<LinkFigures>,
    mdfi: LinkFigures,
    xelink: LinkFigures,
    xelink_mdfi: LinkFigures,
    pub(crate) network: NetworkFigures,
    /// The figures that replace `network` in a job on the plain TCP provider.
    tcp: NetworkFigures,
    /// The share of its bandwidth that traffic keeps when it crosses from one NUMA node to another.
    pub(crate) cross_numa: f64,
    #[serde(default)]
    tuned: Vec<Tuning>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct LinkFigures {
    /// The time from a store until the peer's poll sees it.
    pub latency_us: f64,
    /// What the fence before a signal adds to the latency.
    pub fence_us: f64,
    /// The bandwidth one way, per unit of the link's width. Ranks on the same device share it.
    pub bandwidth_gbs: f64,
    /// The bandwidth of one piece, counting its reads plus its writes.
    pub worker_gbs: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct NetworkFigures {
    /// The time from a post until the peer has settled the message.
    pub latency_us: f64,
    /// What each message costs the rank that sends it.
    pub message_us: f64,
    /// The bandwidth one way, per NIC.
    pub bandwidth_gbs: f64,
}

impl Default for Model {
    fn default() -> Self {
        let link = |latency_us, fence_us, bandwidth_gbs, worker_gbs| LinkFigures {
            latency_us,
            fence_us,
            bandwidth_gbs,
            worker_gbs,
        };
        Self {
            same_device: link(1.8, 3.5, 5000.0, 50.0),
            shared_memory: link(0.3, 0.1, 20.0, 100.0),
            pcie: link(1.0, 4.7, 24.0, 60.0),
            nvlink: link(0.5, 2.9, 20.0, 60.0),
            nvswitch: link(0.5, 2.9, 20.0, 60.0),
            nvlink5: Some(link(0.5, 2.9, 40.0, 60.0)),
            mdfi: link(0.5, 2.9, 150.0, 60.0),
            xelink: link(1.0, 4.7, 2.5, 60.0),
            xelink_mdfi: link(1.5, 4.7, 1.25, 60.0),
            network: NetworkFigures { latency_us: 9.6, message_us: 2.0, bandwidth_gbs: 48.0 },
            tcp: NetworkFigures { latency_us: 9.0, message_us: 8.0, bandwidth_gbs: 4.0 },
            cross_numa: 0.5,
            tuned: Vec::new(),
        }
    }
}

impl Model {
    /// The default figures, overridden by those in a JSON file such as
    /// `{"network": {"bandwidth_gbs": 12.5}}`. A model that is serialised as JSON is such a file.
    pub fn from_file(path: &Path) -> Result<Self> {
        let attempt = format!("reading the model {}", path.display());
        let bytes = files::read(path, Bytes::mib(16)).map_err(|cause| Error::system(&attempt, cause))?;
        Self::from_json(&encoding_rs::UTF_8.decode(&bytes).0).map_err(|error| error.during(attempt))
    }

    fn from_json(text: &str) -> Result<Self> {
        if text.trim_start().starts_with("```") {
            return Err(Error::invalid("its JSON is in a Markdown fence")
                .with_hint("remove the lines that start with ```"));
        }
        let invalid = |cause: serde_json::Error| Error::invalid(cause.to_string());
        let mut figures = serde_json::to_value(Self::default()).map_err(invalid)?;
        let changes: Value = serde_json::from_str(text).map_err(invalid)?;
        // A file that describes NVLink only once means the NVLink of its machine, whatever the generation.
        let names = |key| changes.get(key).is_some();
        let for_every_generation = (names("nvlink") || names("nvswitch")) && !names("nvlink5");
        overlay(&mut figures, changes, "the file")?;
        let mut model: Self = serde_json::from_value(figures).map_err(invalid)?;
        model.nvlink5.take_if(|_| for_every_generation);
        for (index, Tuning { job, times_us }) in model.tuned.iter().enumerate() {
            times_us.validate()?;
            if model.tuned[..index].iter().any(|earlier| earlier.job == *job) {
                return Err(Error::invalid(format!("it has two sets of times for {job}")));
            }
        }
        Ok(model)
    }

    pub(crate) fn with_timings(&self, job: &JobShape, timings: Timings) -> Self {
        let mut model = self.clone();
        match model.tuned.iter_mut().find(|tuning| tuning.job == *job) {
            Some(tuning) => tuning.times_us.update(timings),
            None => model.tuned.push(Tuning { job: job.clone(), times_us: timings }),
        }
        model
    }

    /// The times that were measured in a job like this one. If there are only times of other jobs, and `warns` is
    /// set, a warning says so.
    pub(crate) fn timings_of_job(&self, job: &JobShape, warns: bool) -> Timings {
        self.timings_where(|other| other == job, warns.then_some(job))
    }

    /// The first times that were measured on a machine like `topology`, whatever ran on it.
    pub(crate) fn timings_of_machine(&self, topology: &Topology) -> Timings {
        let machine = Machine::of(topology);
        self.timings_where(|job| job.machine == machine, Some(&machine))
    }

    fn timings_where(&self, fits: impl Fn(&JobShape) -> bool, warns_of: Option<&impl Display>) -> Timings {
        if let Some(tuning) = self.tuned.iter().find(|tuning| fits(&tuning.job)) {
            return tuning.times_us.clone();
        }
        if let Some(job) = warns_of.filter(|_| !self.tuned.is_empty()) {
            let others =
                Vec::from_iter(self.tuned.iter().map(|tuning| tuning.job.to_string())).join(") and (");
            tracing::warn!(
                "the model was tuned for ({others}), not for this job ({job}), so predicted times choose its \
                 algorithms; `weftline tune` in such a job measures them"
            );
        }
        Timings::default()
    }

    /// The model for a job with this network provider and this generation of NVLink.
    pub(crate) fn under(mut self, conditions: &Conditions) -> Self {
        if conditions.provider.as_deref() == Some("tcp") {
            self.network = self.tcp;
        }
        if let Some(figures) = self.nvlink5.filter(|_| conditions.nvlink_generation >= Some(5)) {
            (self.nvlink, self.nvswitch) = (figures, figures);
        }
        self
    }

    /// The figures of a link inside a domain.
    pub(crate) fn link(&self, kind: LinkKind) -> &LinkFigures {
        match kind {
            LinkKind::SameDevice => &self.same_device,
            LinkKind::SharedMemory => &self.shared_memory,
            LinkKind::NvLink => &self.nvlink,
            LinkKind::NvSwitch => &self.nvswitch,
            LinkKind::Mdfi => &self.mdfi,
            LinkKind::XeLink => &self.xelink,
            LinkKind::XeLinkMdfi => &self.xelink_mdfi,
            _ => &self.pcie,
        }
    }
}

/// Replaces the figures that `changes` names. `name` is the key of `figures`, for error messages.
fn overlay(figures: &mut Value, changes: Value, name: &str) -> Result<()> {
    match (figures, changes) {
        (Value::Object(figures), Value::Object(changes)) => {
            changes.into_iter().try_for_each(|(key, change)| {
                let known = figures.keys().cloned().collect::<Vec<_>>().join(", ");
                let figure = figures.get_mut(&key).ok_or_else(|| {
                    Error::invalid(format!("{name} has no {key:?}")).with_hint(format!("use one of {known}"))
                })?;
                overlay(figure, change, &key)
            })
        }
        (Value::Object(_), other) => Err(Error::invalid(format!("{name} must be an object, not {other}"))),
        // The one list holds the measured times, which are checked once they have their types.
        (list @ Value::Array(_), change) => {
            *list = change;
            Ok(())
        }
        (figure, change) => {
            // A time may be zero, but the model divides by the other figures.
            let least = if name.ends_with("_us") { 0.0 } else { 1e-6 };
            let most = if name == "cross_numa" { 1.0 } else { 1e9 };
            if !change.as_f64().is_some_and(|number| (least..=most).contains(&number)) {
                return Err(Error::invalid(format!(
                    "{name} must be a number from {least} to {most}, not {change}"
                )));
            }
            *figure = change;
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_overrides_only_what_it_names() {
        let mut expected = Model::default();
        expected.network.bandwidth_gbs = 12.0;
        assert_eq!(Model::from_json(r#"{"network": {"bandwidth_gbs": 12}}"#).unwrap(), expected);
    }

    #[test]
    fn plain_tcp_has_figures_of_its_own() {
        let model = Model::from_json(r#"{"tcp": {"bandwidth_gbs": 1}}"#).unwrap();
        let bandwidths = [Some("tcp"), Some("ofi:verbs"), None].map(|provider| {
            let mut conditions = Conditions::default();
            conditions.provider = provider.map(String::from);
            model.clone().under(&conditions).network.bandwidth_gbs
        });
        assert_eq!(bandwidths, [1.0, 48.0, 48.0]);
    }

    #[test]
    fn blackwell_has_figures_of_its_own_unless_a_file_describes_nvlink_once() {
        for (text, expected) in [
            ("{}", [20.0, 20.0, 40.0]),
            (r#"{"nvswitch": {"bandwidth_gbs": 30}}"#, [30.0, 30.0, 30.0]),
            (r#"{"nvswitch": {"bandwidth_gbs": 30}, "nvlink5": {"bandwidth_gbs": 45}}"#, [30.0, 30.0, 45.0]),
        ] {
            let model = Model::from_json(text).unwrap();
            assert_eq!(Model::from_json(&serde_json::to_string(&model).unwrap()).unwrap(), model);
            let bandwidths = [None, Some(4), Some(5)].map(|generation| {
                let mut conditions = Conditions::default();
                conditions.nvlink_generation = generation;
                model.clone().under(&conditions).link(LinkKind::NvSwitch).bandwidth_gbs
            });
            assert_eq!(bandwidths, expected, "{text}");
        }
    }

    /// A file with these sets of times, all for one job.
    fn tuned(sets: &[&str]) -> String {
        let machine = r#"{"ranks": 2, "hosts": 1, "domains": 1, "links": ["pcie"], "multicast": false}"#;
        let job = format!(r#"{{"backends": ["host"], "workers": 32, "machine": {machine}}}"#);
        let entries = sets.iter().map(|times| format!(r#"{{"job": {job}, "times_us": {times}}}"#));
        format!(r#"{{"tuned": [{}]}}"#, Vec::from_iter(entries).join(","))
    }

    #[test]
    fn a_bad_figure_is_named() {
        for (text, cause) in [
            (r#"{"nvlnk": {}}"#, "nvlink, nvlink5, nvswitch"),
            (r#"{"pcie": {"bandwidth_gbs": 0}}"#, "bandwidth_gbs must be a number"),
            (r#"{"pcie": {"latency_us": "2"}}"#, "latency_us must be a number"),
            (r#"{"pcie": 3}"#, "pcie must be an object"),
            (r#"{"cross_numa": 5}"#, "from 0.000001 to 1, not 5"),
            ("```json\n{}\n```", "remove the lines that start with ```"),
            ("{\n,", "line 2"),
            (r#"{"tuned": [{"times_us": {}}]}"#, "missing field `job`"),
            (&tuned(&[r#"{"reduce": {"8": {"star": 1}}}"#]), "unknown algorithm"),
            (&tuned(&[r#"{"reduce": {"8": {"ring": -1}}}"#]), "ring for reduce of 8 B must be above 0"),
            (&tuned(&[r#"{"barrier": {}}"#]), "barrier has no choice"),
            (&tuned(&["{}", "{}"]), "two sets of times for 2 ranks, 1 host"),
        ] {
            let error = Model::from_json(text).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
