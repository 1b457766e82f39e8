//! The checker on the planner's plans, and on plans that were broken on purpose.

mod mutations;
mod plans;
mod rows;

use std::sync::Arc;

use weftline_hal_core::exec::Limits;
use weftline_hal_core::links::{Link, LinkKind};
use weftline_hal_core::plan::StepKinds;
use weftline_hal_core::topology::{Domain, Site, Topology};
use weftline_hal_core::{Algorithm, Bytes, Collective, Count, DataType, Operator, Rank, Result};

use super::{Case, Environment, Flaw, check};
use crate::geometry::Geometry;
use crate::planner::{CallShape, Planner, Policy, Schedule, Selector};

const COLLECTIVES: [Collective; 9] = {
    use Collective::*;
    [AllReduce, AllGather, ReduceScatter, Broadcast, Reduce, AllToAll, Gather, Scatter, Barrier]
};

/// Rank `r` is in domain `domains[r]`, which is also its host.
fn topology(domains: &[u32], multicast: bool, mut link: impl FnMut(Rank, Rank) -> Link) -> Topology {
    let site = |(rank, &host): (usize, &u32)| {
        let mut site = Site::on_host(host);
        site.nic = rank as u32 % 3;
        site
    };
    let local_ranks =
        |domain| (0..domains.len() as u32).map(Rank).filter(|rank| domains[rank.index()] == domain).collect();
    let all = (0..=domains.iter().copied().max().unwrap()).map(local_ranks);
    let all =
        all.filter(|ranks: &Vec<_>| !ranks.is_empty()).map(|ranks| Domain::new(ranks, multicast, &mut link));
    Topology::new(domains.iter().enumerate().map(site).collect(), all.collect()).unwrap()
}

fn uniform(domains: &[u32], kind: LinkKind) -> Topology {
    topology(domains, true, |_, _| kind.into())
}

/// Each rank's domain, in worlds of up to nine ranks.
fn small_worlds() -> Vec<Vec<u32>> {
    let mut worlds: Vec<Vec<u32>> = (1..=9).map(|size| vec![0; size]).collect();
    worlds.extend([
        vec![0, 1],
        vec![0, 1, 2],
        vec![0, 1, 0, 1],
        vec![0, 0, 0, 1],
        vec![2, 0, 1, 0, 2, 0, 2, 1, 0],
    ]);
    worlds
}

fn forcings() -> impl Iterator<Item = Option<Algorithm>> {
    [None].into_iter().chain(Algorithm::ALL.iter().copied().map(Some))
}

fn cpu() -> Limits {
    let mut limits = Limits::SERIAL;
    let kinds = [StepKinds::PACKETS, StepKinds::DIRECT, StepKinds::MULTICAST, StepKinds::NETWORK];
    limits.steps = kinds.into_iter().fold(limits.steps, StepKinds::union);
    limits.ll_size = Bytes(64);
    limits
}

fn gpu(workers: u32) -> Limits {
    let mut limits = cpu();
    limits.steps = limits.steps.union(StepKinds::PEER_WRITES | StepKinds::POOL | StepKinds::SYMMETRIC);
    (limits.workers, limits.parallelism, limits.blocking) = (workers, workers, false);
    (limits.piece_size, limits.ll_size) = (Bytes::kib(4), Bytes::kib(64));
    limits
}

fn shape(collective: Collective, count: usize) -> CallShape {
    let count = Count(if collective == Collective::Barrier { 0 } else { count });
    CallShape { width: 64, ..CallShape::new(collective, DataType::F32, count) }
}

/// All ranks' planners.
struct World {
    selector: Arc<Selector>,
    planners: Vec<Planner>,
    reproducible: bool,
}

impl World {
    fn new(topology: Topology, limits: Limits, forced: Option<Algorithm>) -> Self {
        Self::with(topology, limits, Policy { forced: forced.into(), ..Policy::default() })
    }

    fn with(topology: Topology, limits: Limits, policy: Policy) -> Self {
        let (ranks, reproducible) = (topology.ranks(), policy.reproducible);
        let geometry = Geometry::new(&topology, &limits, None).unwrap();
        let multicast_reductions = vec![(DataType::F32, Operator::Sum), (DataType::F16, Operator::Average)];
        let policy = Policy { multicast_reductions, ..policy };
        let selector = Arc::new(Selector::new(Arc::new(topology), geometry, limits, policy));
        let planners = ranks.map(|rank| Planner::sharing(Arc::clone(&selector), rank)).collect();
        Self { selector, planners, reproducible }
    }

    fn schedules(&mut self, shape: &CallShape) -> Result<Vec<Schedule>> {
        let all = self.planners.iter_mut().map(|planner| planner.collective(shape).cloned());
        let all = all.collect::<Result<Vec<_>>>()?;
        let agreed = |schedule: &Schedule| (schedule.digest, schedule.pieces, schedule.direct.is_some());
        assert!(all.iter().all(|schedule| agreed(schedule) == agreed(&all[0])));
        Ok(all)
    }

    fn case(&mut self, shape: &CallShape, direct: bool) -> Case {
        Case::collective(shape, &self.schedules(shape).unwrap(), |_, _| shape.count.0, |_| false, direct)
    }

    fn environment(&self) -> Environment<'_> {
        let Geometry { collective: layout, queue_size, .. } = self.selector.geometry;
        let (topology, steps) = (&self.selector.facts.topology, self.selector.limits.steps);
        Environment { topology, layout, queue_size, steps, reproducible: self.reproducible }
    }

    fn check(&self, cases: &[Case]) -> Result<u32, Flaw> {
        check(self.environment(), cases)
    }
}
