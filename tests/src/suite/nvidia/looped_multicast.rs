//! NVLS on a GPU with no switch: the real set-up and plans, and the real kernel but for its `multimem`
//! instructions, which `tests/looped-multicast` replaces with loops over the members.

use std::sync::{Arc, OnceLock};

use weftline::hal::memory::{Allocation, Handle, Multicast, MulticastBinding, Team};
use weftline::{Address, Algorithm, Bytes, Communicator, DataType, Operator, Rank, Result};
use weftline_collectives::{Config, Membership};
use weftline_hal_cuda::CudaBackend;
use weftline_hal_host::TcpProvider;

use super::stand_in::StandIn;
use crate::harness::{Outcome, Skip, Suite, tests};
use crate::model::{Case, Form};
use crate::suite::cuda::need_cuda;
use crate::suite::inference::verify_norms_in_a_switch;
use crate::suite::{KIB, MIB};
use crate::world::{Observed, World, meet, stream};

tests! {
    Threads: [every_reduction_of_the_switch_is_right, long_calls_are_right, calls_across_domains_are_right, norms_are_right],
}

/// Multicast objects that are nothing at all.
struct Looped;

/// What `multimem.ld_reduce` has, by the PTX manual, and the operators that are made from its sum.
pub fn uses_multicast(data_type: DataType, operator: Operator) -> bool {
    let (size, is_float) = (data_type.size().0, data_type.is_float());
    match operator {
        Operator::Sum | Operator::PreMulSum => size >= 2,
        Operator::Average => size >= 4,
        Operator::Min | Operator::Max => (is_float && size == 2) || (!is_float && size >= 4),
        _ => false,
    }
}

impl Multicast for Looped {
    fn reduces(&self, data_type: DataType, operator: Operator) -> bool {
        uses_multicast(data_type, operator)
    }

    fn create(&self, _members: usize, _size: Bytes) -> Result<Box<dyn Team>> {
        Ok(Box::new(Self))
    }

    fn import(&self, _handle: Handle) -> Result<Box<dyn Team>> {
        Ok(Box::new(Self))
    }
}

impl Team for Looped {
    fn export(&self) -> Result<Handle> {
        Ok(Handle { size: Bytes(0), descriptor: None, data: Vec::new() })
    }

    fn join(&mut self) -> Result<()> {
        Ok(())
    }

    fn bind(&mut self, _memory: &dyn Allocation, _views: &[Address]) -> Result<Box<dyn MulticastBinding>> {
        Ok(Box::new(Self))
    }
}

// SAFETY: the looped kernel only takes offsets from this address, and never dereferences it.
unsafe impl MulticastBinding for Looped {
    /// Nothing is mapped here, so a plain access by the kernel would fault.
    fn address(&self) -> Address {
        Address(1 << 52)
    }
}

fn module(suite: &Suite) -> Result<&'static [u8], Skip> {
    static MODULE: OnceLock<std::io::Result<Vec<u8>>> = OnceLock::new();
    need_cuda(suite)?;
    if !suite.device(0).executor().limits(1).steps.contains(weftline::hal::plan::StepKinds::MULTICAST) {
        return Err(Skip("it needs sm_90 or later".into()));
    }
    if StandIn::open(suite).is_ok() {
        // The stand-in has the loops built in, and takes any image that is not PTX for them.
        return Ok(b"looped");
    }
    let path = std::env::current_exe().unwrap().with_file_name("looped-multicast.fatbin");
    (MODULE.get_or_init(|| std::fs::read(&path)).as_deref()).map_err(|cause| {
        Skip(format!("{}, which `cargo xtask test --backend=cuda` builds: {cause}", path.display()))
    })
}

fn connect(suite: &Suite, domains: &[u8], max_workers: Option<u32>) -> Result<World, Skip> {
    let (module, devices) = (module(suite)?, suite.backend.device_count()?);
    // Set-up makes streams too, which must not come between these and so put two on one hardware queue.
    (0..8).for_each(|number| _ = stream(&suite.device(number), number));
    let communicators = meet(domains.len(), |id, rank| {
        // SAFETY: the module is built from the same sources as the backend's.
        let device = unsafe { CudaBackend::open_with_multicast_module(rank % devices, module) }.unwrap();
        let device = Observed::new(device, domains[rank], Arc::default()).with_multicast(&Looped);
        let mut config = Config::new(Arc::new(device));
        config.providers = vec![Arc::new(TcpProvider)];
        (config.algorithms, config.max_workers) = (Some(Algorithm::Nvls).into(), max_workers);
        let mut membership = Membership::with_id(id, Rank(rank as u32), domains.len());
        membership.timeout = suite.options.timeout();
        Communicator::connect(membership, config).unwrap()
    });
    communicators[0].multicast().unwrap();
    Ok(World::new(communicators, Some(Algorithm::Nvls), false))
}

/// Each reduction on aligned buffers with a ragged tail, and on buffers that start anywhere.
pub fn every_reduction(suite: &Suite, world: &World, count: usize) -> Vec<Case> {
    let (mut draw, mut cases) = (world.draw(suite), Vec::new());
    for &data_type in DataType::ALL {
        for &operator in Operator::ALL.iter().filter(|&&operator| uses_multicast(data_type, operator)) {
            for (form, skew) in [(Form::AllReduce, [0, 0]), (Form::ReduceScatter, [1, 3])] {
                cases.push(draw.case(form, data_type, operator, count));
                cases.last_mut().unwrap().manners.iter_mut().for_each(|manner| manner.skew = skew);
            }
        }
    }
    cases
}

/// Random calls of the forms that NVLS serves.
fn any_calls(
    suite: &Suite,
    world: &World,
    number: usize,
    bytes: std::ops::RangeInclusive<usize>,
) -> Vec<Case> {
    let forms: Vec<_> = Form::ALL.into_iter().filter(|form| form.is_served_by(Algorithm::Nvls)).collect();
    let mut cases = world.draw(suite).several(&forms, number, bytes);
    cases.retain(|case| !case.form.collective().reduces() || uses_multicast(case.data_type, case.operator));
    cases
}

fn every_reduction_of_the_switch_is_right(suite: &Suite) -> Outcome {
    for size in [3, 8].into_iter().take(suite.cases(2)) {
        let world = connect(suite, &[0; 8][..size], None)?;
        world.verify(&every_reduction(suite, &world, suite.cases(20_011)));
    }
    Ok(())
}

fn long_calls_are_right(suite: &Suite) -> Outcome {
    // With few workers, each takes several rounds.
    let world = connect(suite, &[0; 4], Some(3))?;
    let mut cases = any_calls(suite, &world, suite.cases(60), KIB..=2 * MIB);
    for form in [Form::AllReduce, Form::ReduceScatter, Form::AllGather, Form::Broadcast] {
        cases.push(world.draw(suite).case(form, DataType::Bf16, Operator::Sum, suite.cases(MIB) + 3));
    }
    world.verify(&cases);
    Ok(())
}

fn norms_are_right(suite: &Suite) -> Outcome {
    verify_norms_in_a_switch(&connect(suite, &[0; 4], Some(3))?, suite);
    Ok(())
}

fn calls_across_domains_are_right(suite: &Suite) -> Outcome {
    let world = connect(suite, &[0, 0, 1, 1, 1, 2], Some(2))?;
    world.verify(&any_calls(suite, &world, suite.cases(80), 0..=256 * KIB));
    Ok(())
}
