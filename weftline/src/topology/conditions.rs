//! The `job` object of a topology file: what a live job's plans depend on besides its sites and links.

use serde::{Deserialize, Serialize};
use weftline_hal_core::exec::Limits;
use weftline_hal_core::plan::StepKinds;
use weftline_hal_core::{Bytes, DataType, Error, Operator, Result};

use super::Conditions;

/// Bounds that no executor reaches, and within which the planner's arithmetic cannot overflow.
const MOST_WORKERS: usize = 1 << 16;
const MOST_BYTES: usize = 1 << 31;

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ConditionsEntry {
    #[serde(skip_serializing_if = "Option::is_none")]
    provider: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    scratch: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    executor: Option<ExecutorEntry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    nvlink_generation: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    multicast_reductions: Option<Vec<(DataType, Operator)>>,
}

/// [`Limits`], in a form that stays readable when that type changes.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct ExecutorEntry {
    steps: Vec<String>,
    blocking: bool,
    workers: usize,
    parallelism: usize,
    piece_size: usize,
    round_size: usize,
    ll_size: usize,
}

impl ConditionsEntry {
    /// The entry for `conditions`, unless nothing is known of them.
    pub fn of(conditions: &Conditions) -> Option<Self> {
        (*conditions != Conditions::default()).then(|| Self {
            provider: conditions.provider.clone(),
            scratch: conditions.scratch.map(|scratch| scratch.0),
            executor: conditions.limits.as_ref().map(ExecutorEntry::of),
            nvlink_generation: conditions.nvlink_generation,
            multicast_reductions: conditions.multicast_reductions.clone(),
        })
    }

    pub fn read(self) -> Result<Conditions> {
        let mut conditions = Conditions::default();
        conditions.provider = self.provider.map(|name| name.trim().to_ascii_lowercase());
        conditions.scratch =
            self.scratch.map(|size| within("scratch", size, 1, MOST_BYTES)).transpose()?.map(Bytes);
        conditions.limits = self.executor.map(ExecutorEntry::read).transpose()?;
        conditions.nvlink_generation = self.nvlink_generation;
        conditions.multicast_reductions = self.multicast_reductions;
        Ok(conditions)
    }
}

impl ExecutorEntry {
    fn of(limits: &Limits) -> Self {
        Self {
            steps: step_names(limits.steps),
            blocking: limits.blocking,
            workers: limits.workers as usize,
            parallelism: limits.parallelism as usize,
            piece_size: limits.piece_size.0,
            round_size: limits.round_size.0,
            ll_size: limits.ll_size.0,
        }
    }

    fn read(self) -> Result<Limits> {
        let mut limits = Limits::SERIAL;
        for name in &self.steps {
            limits.steps |= StepKinds::from_name(&name.to_ascii_uppercase()).ok_or_else(|| {
                Error::invalid(format!("{name:?} is no kind of step"))
                    .with_hint(format!("use any of {}", step_names(StepKinds::all()).join(", ")))
            })?;
        }
        limits.blocking = self.blocking;
        limits.workers = within("workers", self.workers, 1, MOST_WORKERS)? as u32;
        limits.parallelism = within("parallelism", self.parallelism, 1, MOST_WORKERS)? as u32;
        limits.piece_size = Bytes(within("piece_size", self.piece_size, 0, MOST_BYTES)?);
        limits.round_size = Bytes(within("round_size", self.round_size, 0, MOST_BYTES)?);
        limits.ll_size = Bytes(within("ll_size", self.ll_size, 0, MOST_BYTES)?);
        Ok(limits)
    }
}

fn step_names(steps: StepKinds) -> Vec<String> {
    steps.iter_names().map(|(name, _)| name.to_ascii_lowercase()).collect()
}

fn within(name: &str, value: usize, least: usize, most: usize) -> Result<usize> {
    (least..=most)
        .contains(&value)
        .then_some(value)
        .ok_or_else(|| Error::invalid(format!("{name} must be from {least} to {most}, not {value}")))
}
