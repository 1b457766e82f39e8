//! The first stages: ranks compare their settings, and find what all their devices can do.

use serde::{Deserialize, Serialize};
use weftline_hal_core::exec::Limits;
use weftline_hal_core::{DeviceInfo, Error, ErrorKind, Rank, Result, plan};

use super::Setup;
use crate::config::{Config, Features};
use crate::digest::digest;
use crate::geometry::default_budget;
use crate::planner::Exclusions;

/// A group needs a worker each for collectives, sends, receives and copies, whatever the cap.
const LEAST_WORKERS: u32 = 4;
/// The most by which a cap on workers lengthens a round. Longer rounds only make a pipeline slower to fill.
const MOST_ROUND_GROWTH: u32 = 4;

pub(super) struct Agreed {
    pub devices: Vec<DeviceInfo>,
    pub disabled: Features,
    pub excluded: Exclusions,
    pub limits: Limits,
}

#[derive(Serialize, Deserialize)]
struct Introduction {
    device: DeviceInfo,
    disabled: Features,
    excluded: Exclusions,
    /// The values of [`SHARED_SETTINGS`].
    settings: [String; 5],
}

/// The settings that must be the same on every rank.
const SHARED_SETTINGS: [&str; 5] =
    ["algorithm", "reproducible mode", "scratch size", "model", "sequence origin"];

pub(super) fn agree(setup: &Setup, config: &Config) -> Result<Agreed> {
    let model =
        postcard::to_stdvec(&config.model).map_err(|cause| Error::invalid(format!("the model: {cause}")))?;
    let ours = Introduction {
        device: setup.device.info().clone(),
        disabled: config.disabled,
        excluded: config.excluded,
        settings: [
            config.algorithms.to_string(),
            config.reproducible.to_string(),
            config.scratch.unwrap_or_else(|| default_budget(setup.bootstrap.peers().len())).to_string(),
            format!("one with hash {:x}", digest(model.into_iter().map(u64::from))),
            config.sequence_origin.to_string(),
        ],
    };
    let all = setup.bootstrap.agree("comparing settings", Ok(ours))?;
    for (other, rank) in all.iter().zip((0..).map(Rank)) {
        let mut settings = SHARED_SETTINGS.iter().zip(all[0].settings.iter().zip(&other.settings));
        if let Some((name, (first, second))) = settings.find(|(_, (first, second))| first != second) {
            let message = format!(
                "the {name} is {first} on rank 0, but {second} on {}",
                setup.bootstrap.describe(rank)
            );
            return Err(Error::new(ErrorKind::Mismatch, message).with_peer(rank));
        }
    }

    let disabled = all.iter().fold(Features::NONE, |set, other| set | other.disabled);
    let excluded = all.iter().fold(Exclusions::default(), |set, other| set | other.excluded);
    let devices: Vec<DeviceInfo> = all.into_iter().map(|other| other.device).collect();
    Ok(Agreed { limits: agree_on_limits(setup, config, &devices)?, devices, disabled, excluded })
}

fn agree_on_limits(setup: &Setup, config: &Config, devices: &[DeviceInfo]) -> Result<Limits> {
    let peers = setup.bootstrap.peers();
    let identity = |rank: usize| (peers[rank].machine, &devices[rank].backend, devices[rank].uuid);
    let sharers = (0..devices.len()).filter(|&rank| identity(rank) == identity(setup.rank.index())).count();
    let mut ours = setup.device.executor().limits(sharers);
    let cap = config.max_workers.unwrap_or(u32::MAX);
    let parallelism = ours.parallelism.min(ours.workers);
    ours.parallelism = parallelism.min(cap);
    // Under a cap, fewer pieces share the same cache. Each can then take a longer round, which spreads a round's
    // cost over more data.
    ours.round_size.0 *= (parallelism / ours.parallelism.max(1)).clamp(1, MOST_ROUND_GROWTH) as usize;
    ours.workers = ours.workers.min(cap).max(LEAST_WORKERS);

    let outcome = if ours.plan_version == plan::VERSION {
        Ok(ours)
    } else {
        let (backend, theirs) = (&setup.device.info().backend, ours.plan_version);
        Err(Error::unsupported(format!(
            "the {backend} backend runs plans of version {theirs}, not {}",
            plan::VERSION
        )))
    };
    Ok(setup.bootstrap.agree("comparing devices", outcome)?.into_iter().fold(ours, |mut least, other| {
        least.steps = least.steps.intersection(other.steps);
        least.blocking &= other.blocking;
        least.workers = least.workers.min(other.workers);
        least.parallelism = least.parallelism.min(other.parallelism);
        least.piece_size = least.piece_size.min(other.piece_size);
        least.round_size = least.round_size.min(other.round_size);
        least.ll_size = least.ll_size.min(other.ll_size);
        least
    }))
}
