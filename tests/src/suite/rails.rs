//! Ranks with several NICs. Each NIC is the stand-in of the [RDMA tests](super::rdma).

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use weftline::explain::{Question, explain};
use weftline::hal::net::{Endpoint, EndpointOptions, Nic, Provider};
use weftline::hal::{Backend, Capability};
use weftline::{
    Buffers, Bytes, Collective, Communicator, DataType, Error, ErrorKind, Operation, Operator, Rank, Result,
    topology,
};
use weftline_collectives::{Config, Membership};

use super::{KIB, MIB, assert_error, rdma};
use crate::harness::{Outcome, Suite, tests};
use crate::model::Form;
use crate::world::{Observed, World, meet};

tests! {
    Threads: [
        two_nics_for_each_rank_carry_fair_shares_from_device_memory,
        three_ranks_share_two_nics_fairly,
        four_ranks_share_two_nics_fairly,
        the_saved_topology_gives_the_jobs_plans,
        every_call_is_right_on_three_nics,
        ranks_that_disagree_on_a_count_are_told,
        a_nic_that_does_not_open_leaves_each_rank_with_one,
        the_trial_covers_the_last_nic,
    ],
}

/// A provider with `nics` NICs for each `group` of consecutive ranks. A NIC is called `GROUP.NUMBER`.
#[derive(Clone)]
pub(super) struct Cards {
    backend: Arc<dyn Backend>,
    group: usize,
    nics: usize,
    /// How many devices a host's ranks take in turn.
    devices: usize,
    absent: Option<&'static str>,
    corrupting: Option<&'static str>,
    /// The bytes that each NIC has delivered into device memory.
    delivered: Arc<Mutex<BTreeMap<String, Arc<AtomicUsize>>>>,
}

impl Cards {
    pub const NAME: &str = "cards";

    pub fn new(suite: &Suite, group: usize, nics: usize) -> Self {
        let (backend, devices) = (suite.backend.clone(), suite.backend.device_count().unwrap());
        Self { backend, group, nics, devices, absent: None, corrupting: None, delivered: Arc::default() }
    }

    /// For hosts on which each group has the first devices.
    #[cfg(feature = "built-in")]
    pub fn with_a_host_for_each_group(self) -> Self {
        Self { devices: self.group, ..self }
    }

    /// What each NIC of this process has delivered since the last time.
    fn take_delivered(&self) -> Vec<usize> {
        self.delivered.lock().unwrap().values().map(|bytes| bytes.swap(0, Ordering::Relaxed)).collect()
    }

    /// Two groups, each a link domain.
    fn connect(&self, suite: &Suite) -> World {
        let size = 2 * self.group;
        let communicators = meet(size, |id, rank| {
            let device = Observed::new(suite.device(rank), (rank / self.group) as u8, Arc::default());
            let mut config = Config::new(Arc::new(device));
            config.providers = vec![Arc::new(self.clone())];
            config.max_workers = Some(4);
            let mut membership = Membership::with_id(id, Rank(rank as u32), size);
            membership.timeout = suite.options.timeout();
            Communicator::connect(membership, config).unwrap()
        });
        World::new(communicators, None, false)
    }

    /// Asserts that all that a long all-reduce sends to this process over the network arrives in device memory, and
    /// that each NIC brings a fair share of it.
    pub fn assert_fair_shares(&self, suite: &Suite, world: &World) {
        const SIZE: usize = 12 * MIB;
        let answer = world.players[0].explain(&Question::new(Collective::AllReduce, Bytes(SIZE))).unwrap();
        let topology = world.players[0].topology();
        let crosses = |(from, to)| {
            !topology.are_linked(from, to) && world.players.iter().any(|player| player.rank() == to)
        };
        let flows = answer.flows.iter().filter(|flow| flow.from.zip(flow.to).is_some_and(crosses));
        let planned: usize = flows.map(|flow| flow.bytes.0).sum();

        self.take_delivered();
        world.verify(&[world.draw(suite).case(Form::AllReduce, DataType::F32, Operator::Sum, SIZE / 4)]);
        let delivered = self.take_delivered();
        assert_eq!(delivered.len(), world.players.len() / self.group * self.nics);
        assert!(planned >= SIZE && delivered.iter().sum::<usize>() >= planned, "{delivered:?} of {answer:?}");
        let share = planned / delivered.len();
        assert!(
            delivered.iter().all(|bytes| bytes.abs_diff(share) <= share / 5),
            "{delivered:?} of {answer:?}"
        );
    }
}

impl Provider for Cards {
    fn name(&self) -> &str {
        Self::NAME
    }

    fn device_memory(&self, _: &str, _: &str) -> Capability {
        Ok(())
    }

    fn nics(&self, options: &EndpointOptions) -> Result<Vec<Nic>> {
        let group = options.rank.index() / self.group;
        Ok((0..self.nics).map(|number| Nic::new(format!("{group}.{number}"), None)).collect())
    }

    fn open(&self, options: &EndpointOptions) -> Result<Box<dyn Endpoint>> {
        let name = options.nic.as_deref().unwrap();
        if self.absent == Some(name) {
            return Err(Error::new(ErrorKind::Network, "the cable is out"));
        }
        let device = self.backend.open(options.rank.index() % self.devices)?;
        let delivered = self.delivered.lock().unwrap().entry(name.into()).or_default().clone();
        rdma::Nic { device, corrupts: self.corrupting == Some(name), delivered, sources: Arc::default() }
            .open(options)
    }
}

/// Asserts that `communicator` plans calls of every kind and size just as its saved topology does.
pub(super) fn assert_saved_plans(communicator: &Communicator) {
    use Collective::*;
    let saved = topology::parse(&topology::to_json(communicator.topology())).unwrap();
    assert_eq!(&saved, communicator.topology());
    for collective in [AllReduce, AllGather, ReduceScatter, AllToAll, Broadcast, SendRecv] {
        for size in [KIB, 256 * KIB, 1024 * MIB] {
            let question = Question::new(collective, Bytes(size));
            let (live, planned) = (communicator.explain(&question), explain(&saved, &question));
            assert_eq!(format!("{:?}", live.unwrap()), format!("{:?}", planned.unwrap()), "{question:?}");
        }
    }
}

/// Each rank's first NIC, and how many it has.
fn nics(world: &World) -> Vec<(u32, u32)> {
    let topology = world.players[0].topology();
    topology.ranks().map(|rank| (topology.site(rank).nic, topology.site(rank).nic_count)).collect()
}

fn fair_shares(suite: &Suite, group: usize, count: usize, expected: &[(u32, u32)]) -> Outcome {
    let cards = Cards::new(suite, group, count);
    let world = cards.connect(suite);
    assert_eq!(nics(&world), expected);
    assert_saved_plans(&world.players[0]);
    suite.device(0).memory().rdma()?;
    cards.assert_fair_shares(suite, &world);
    Ok(())
}

fn two_nics_for_each_rank_carry_fair_shares_from_device_memory(suite: &Suite) -> Outcome {
    fair_shares(suite, 2, 4, &[(0, 2), (2, 2), (4, 2), (6, 2)])
}

fn three_ranks_share_two_nics_fairly(suite: &Suite) -> Outcome {
    fair_shares(suite, 3, 2, &[[(0, 2); 3], [(2, 2); 3]].concat())
}

fn four_ranks_share_two_nics_fairly(suite: &Suite) -> Outcome {
    fair_shares(suite, 4, 2, &[0, 1, 0, 1, 2, 3, 2, 3].map(|nic| (nic, 1)))
}

fn the_saved_topology_gives_the_jobs_plans(suite: &Suite) -> Outcome {
    let small = suite.setup(3).with_workers(2);
    let small = crate::world::Setup { scratch: Some(Bytes::mib(8)), ..small };
    for setup in [suite.setup(2), suite.setup(2).net_only(), small, suite.setup(4).in_domains(&[0, 0, 1, 1])]
    {
        assert_saved_plans(&setup.connect().players[0]);
    }
    Ok(())
}

fn every_call_is_right_on_three_nics(suite: &Suite) -> Outcome {
    let world = Cards::new(suite, 2, 3).connect(suite);
    assert_eq!(nics(&world), [(0, 3), (0, 3), (3, 3), (3, 3)]);
    let mut draw = world.draw(suite);
    for sizes in [0..=16, KIB..=64 * KIB, 256 * KIB..=MIB] {
        world.verify(&draw.several(&Form::ALL, Form::ALL.len(), sizes));
    }
    Ok(())
}

fn ranks_that_disagree_on_a_count_are_told(suite: &Suite) -> Outcome {
    for odd in [16, MIB / 2] {
        let world = Cards::new(suite, 1, 4).connect(suite);
        let buffers = world.per_rank(|player| player.allocate::<f32>([MIB, odd][player.number()]).unwrap());
        world.each(|player| {
            let mut buffer = buffers.of(player);
            let outcome = player.call(Operation::all_reduce(Buffers::in_place(&mut *buffer), Operator::Sum));
            assert_error(outcome, ErrorKind::Mismatch, &[&odd.to_string()]);
        });
    }
    Ok(())
}

fn a_nic_that_does_not_open_leaves_each_rank_with_one(suite: &Suite) -> Outcome {
    let world = Cards { absent: Some("1.2"), ..Cards::new(suite, 1, 3) }.connect(suite);
    assert_eq!(nics(&world), [(0, 1), (1, 1)]);
    world.verify(&[world.draw(suite).case(Form::AllReduce, DataType::F32, Operator::Sum, 256 * KIB)]);
    Ok(())
}

fn the_trial_covers_the_last_nic(suite: &Suite) -> Outcome {
    suite.device(0).memory().rdma()?;
    let cards = Cards { corrupting: Some("1.2"), ..Cards::new(suite, 1, 3) };
    let world = cards.connect(suite);
    assert_eq!(nics(&world), [(0, 3), (3, 3)]);
    cards.take_delivered();
    world.verify(&[world.draw(suite).case(Form::AllReduce, DataType::F32, Operator::Sum, MIB)]);
    assert_eq!(cards.take_delivered(), [0; 6], "no NIC should write device memory");
    Ok(())
}
