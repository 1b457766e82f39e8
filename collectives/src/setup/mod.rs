//! Set-up. Each stage ends with all ranks exchanging their outcome, so all take the same path or the
//! same fallback, or all return the failing rank's cause.

mod arena;
mod domains;
mod link_trial;
mod mirror;
mod multicast;
mod multicast_trial;
mod network;
mod network_trial;
mod on_device;
mod rails;
mod reopenable;
mod resources;
mod settings;
mod striped;

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use weftline_hal_core::exec::{Binding, Session};
use weftline_hal_core::topology::{Conditions, Topology};
use weftline_hal_core::{Address, Capability, Device, Error, Rank, Result};

pub(crate) use self::domains::Obstacles;
pub(crate) use self::resources::Resources;
use crate::bootstrap::{Bootstrap, Descent, Fate, JoinOptions, Lobby};
use crate::config::{Config, Membership};
use crate::dispatcher::Dispatcher;
use crate::geometry::Geometry;
use crate::health::Health;
use crate::job_status;
use crate::memory::{Imports, MemoryManager, Windows};
use crate::planner::{Planner, Policy};
use crate::proxy::{Forecast, Proxy, ProxyContext};
use crate::survivors::Survivors;
use crate::task_thread::TaskThread;
use crate::topology_facts::limits_on;
use crate::topology_facts::tuning::{JobShape, Machine};

/// How long a rank that cannot take part tries to tell the others so.
const DECLINE_FOR: Duration = Duration::from_secs(10);
/// How long the thread that serves peers' requests for memory waits for another.
const DRIVER_THREAD_LINGER: Duration = Duration::from_millis(100);

/// What every stage of set-up works with.
#[derive(Clone)]
struct Setup {
    rank: Rank,
    device: Arc<dyn Device>,
    bootstrap: Arc<Bootstrap>,
    health: Arc<Health>,
    imports: Arc<Imports>,
    /// The network interfaces that the user has named.
    interface: Option<String>,
}

/// A rank that is ready for calls.
pub(crate) struct Ready {
    pub health: Arc<Health>,
    pub memory: MemoryManager,
    pub survivors: Arc<Survivors>,
    pub session: Arc<dyn Session>,
    /// The session keeps them.
    pub resources: Weak<Resources>,
    pub topology: Arc<Topology>,
    pub geometry: Geometry,
    /// This rank's arena, which lives as long as the session.
    pub arena: Address,
    pub planner: Planner,
    pub forecast: Option<Forecast>,
    pub obstacles: Obstacles,
    /// Whether the ranks use multicast, and if not why.
    pub multicast: Capability,
    pub shape: JobShape,
}

pub(crate) fn join_options(membership: &Membership) -> JoinOptions {
    let Membership { rank, size, timeout, patient, silence, interface, family, ports, rendezvous, .. } =
        membership.clone();
    JoinOptions {
        rendezvous,
        rank,
        size,
        timeout,
        patient,
        silence,
        interface,
        family,
        ports,
        reporter: job_status::report,
    }
}

/// Tells the other ranks that this one cannot take part, so that they do not wait for it.
pub(crate) fn decline(membership: &Membership, reason: Error) -> Error {
    let reason = reason.on_rank(membership.rank);
    // A timeout of zero may be the very reason for declining, so it cannot bound this wait.
    let patience =
        if membership.timeout.is_zero() { DECLINE_FOR } else { membership.timeout.min(DECLINE_FOR) };
    if let Ok(bootstrap) =
        Bootstrap::join(JoinOptions { timeout: patience, patient: false, ..join_options(membership) }, None)
    {
        bootstrap.fail(reason.clone());
    }
    reason
}

pub(crate) fn connect(
    membership: &Membership,
    config: &Config,
    descent: Option<Descent<'_>>,
    lobby: Weak<Lobby>,
) -> Result<Ready> {
    if membership.timeout.is_zero() || membership.silence.is_zero() {
        return Err(decline(membership, Error::invalid("the timeout and the silence must be more than 0")));
    }
    config.validate().map_err(|error| decline(membership, error))?;
    let bootstrap = Arc::new(Bootstrap::join(join_options(membership), descent)?);
    let (health, device) = (Arc::new(Health::new(bootstrap.clone(), config)?), config.device.clone());
    let (rank, interface) = (bootstrap.rank(), membership.interface.clone());
    let setup = Setup { rank, device, bootstrap, health, imports: Arc::default(), interface };
    let dispatcher = Arc::new(Dispatcher {
        health: setup.health.clone(),
        windows: Arc::new(Windows::new(setup.health.clone(), setup.device.clone())),
        survivors: Arc::new(Survivors::new(setup.health.clone(), membership.needs_majority)),
        imports: setup.imports.clone(),
        calls: Arc::default(),
        device: setup.device.clone(),
        lobby,
        driver_calls: TaskThread::new("weftline-map", DRIVER_THREAD_LINGER),
    });
    setup.bootstrap.set_handler(Arc::<Dispatcher>::downgrade(&dispatcher));
    // Failing the communicator tells the other ranks of an error that only this rank has met.
    let ready = run_stages(&setup, &dispatcher, config).map_err(|error| setup.health.fail(error))?;
    setup.bootstrap.set_fate(Fate::Left);
    confirm_growth(&setup, &ready.survivors);
    Ok(ready)
}

/// Ends the set-up of a job that has grown. If a partition has cut the last stage short, some ranks have the larger
/// communicator and others go on with the old one, and newcomers must not help the first to a majority of their own. So
/// until a rank knows that all have got this far, its shrinks need a majority of the old ranks too.
fn confirm_growth(Setup { bootstrap, health, .. }: &Setup, survivors: &Survivors) {
    let newcomers = bootstrap.newcomers();
    if !newcomers.is_empty()
        && let Err(error) = bootstrap.all_gather("confirming the growth", ())
    {
        let all = (0..bootstrap.peers().len() as u32).map(Rank);
        survivors.set_electorate(all.filter(|rank| newcomers.binary_search(rank).is_err()).collect());
        health.fail(error);
    }
}

fn run_stages(setup: &Setup, dispatcher: &Arc<Dispatcher>, config: &Config) -> Result<Ready> {
    let agreed = settings::agree(setup, config)?;
    let mut reach = domains::Reach::discover(setup, &agreed)?;
    let (topology, geometry, arena) = loop {
        let topology = reach.topology(false)?;
        let geometry = Geometry::new(&topology, &limits_on(&topology, agreed.limits), config.scratch)?;
        let size = multicast::arena_size(setup, config, &agreed, &topology, geometry.arena_size());
        match arena::share(setup, &topology, size, agreed.disabled)? {
            Ok(arena) => break (topology, geometry, arena),
            Err(broken) => reach.sever(&topology, broken),
        }
    };
    let (has_multicast, multicast, multicast_reductions) =
        match multicast::bind(setup, config, &agreed, &topology, &arena)? {
            Ok(bound) => (Ok(()), bound.binding, bound.reduces),
            Err(reason) => (Err(reason), None, Vec::new()),
        };
    if let (Err(reason), Rank(0)) = (&has_multicast, setup.rank) {
        tracing::debug!("no multicast: {reason}");
    }
    setup.health.set_topology(Arc::new(topology.clone()));

    let mut conditions = Conditions::default();
    conditions.scratch = config.scratch;
    conditions.limits = Some(agreed.limits);
    conditions.nvlink_generation = agreed.devices.iter().filter_map(|device| device.nvlink_generation).min();
    conditions.multicast_reductions = has_multicast.is_ok().then(|| multicast_reductions.clone());
    let (proxy, mirror) = match topology.domains().len() {
        1 => (None, None),
        _ => {
            let opened = network::open(setup, config, agreed.disabled, &geometry)?;
            opened.rails.enter(&mut reach.sites);
            conditions.provider = Some(opened.name);
            let context = ProxyContext {
                device: setup.device.clone(),
                health: setup.health.clone(),
                calls: dispatcher.calls.clone(),
                targets: dispatcher.windows.targets.clone(),
            };
            (Some(Proxy::start(context, opened.net, &geometry)?), opened.mirror)
        }
    };
    let topology = Arc::new(reach.topology(has_multicast.is_ok())?.under(conditions));
    let (views, staging, multicast_address) = (
        arena.views.clone(),
        proxy.as_ref().map(Proxy::network),
        multicast.as_ref().map(|bound| bound.address()),
    );
    let own_arena = views[topology.local_rank(setup.rank).index()];
    let forecast = proxy.as_ref().and_then(Proxy::forecast);
    let sources = proxy.as_ref().and_then(Proxy::sources);
    let keep = Arc::new(Resources {
        proxy,
        mirror,
        multicast: Mutex::new(multicast),
        reductions: has_multicast.is_ok().then(|| multicast_reductions.clone()),
        arena,
        topology: topology.clone(),
        geometry,
        setup: setup.clone(),
        dispatcher: dispatcher.clone(),
    });
    let resources = Arc::downgrade(&keep);
    let mut binding = Binding::new(
        views,
        topology.local_rank(setup.rank),
        setup.health.status_memory.clone(),
        setup.health.call_timeout,
        keep,
    );
    (binding.network, binding.multicast, binding.origin) =
        (staging, multicast_address, config.sequence_origin);
    binding.orders_replays = config.graph_mixing;
    // SAFETY: `Resources` owns the arenas and the multicast binding.
    let session = unsafe { setup.device.executor().attach(binding) };
    let session = setup.bootstrap.vote("preparing the executor", session)??;
    if !setup.device.executor().limits(1).blocking {
        setup.health.status().hold(config.hold);
    }

    let shape = JobShape {
        backends: agreed.devices.iter().map(|device| device.backend.clone()).collect(),
        workers: agreed.limits.parallelism,
        network: topology.conditions().provider.clone(),
        machine: Machine::of(&topology),
    };
    let policy = Policy {
        forced: config.algorithms,
        excluded: agreed.excluded,
        timings: config.model.timings_of_job(&shape, setup.rank == Rank(0) && topology.size() > 1),
        reproducible: config.reproducible,
        model: config.model.clone(),
        multicast_reductions,
    };
    let planner =
        Planner::new(topology.clone(), setup.rank, geometry, limits_on(&topology, agreed.limits), policy);
    let (health, session, survivors) = (setup.health.clone(), session.into(), dispatcher.survivors.clone());
    let (windows, imports, device) =
        (dispatcher.windows.clone(), setup.imports.clone(), setup.device.clone());
    let memory = MemoryManager::new(
        health.clone(),
        windows,
        imports,
        device,
        topology.clone(),
        sources,
        agreed.disabled,
    );
    let (obstacles, multicast) = (reach.obstacles, has_multicast);
    Ok(Ready {
        health,
        memory,
        survivors,
        session,
        resources,
        topology,
        geometry,
        arena: own_arena,
        planner,
        forecast,
        obstacles,
        multicast,
        shape,
    })
}
